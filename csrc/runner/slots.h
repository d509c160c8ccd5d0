// What each storage of a plan is during one call, and the Python objects for values.
//
// All but `data_of` need the GIL. A method that returns false or null has set a Python error.
#pragma once
#include <exception>
#include <utility>

#include "plan.h"
#include "storages.h"

namespace {

// Takes over the arguments, any of which is null after an error.
PyObject* call(PyObject* function, std::initializer_list<PyObject*> given) {
  const bool is_whole = std::find(given.begin(), given.end(), nullptr) == given.end();
  PyObject* result = is_whole ? PyObject_Vectorcall(function, given.begin(), given.size(), nullptr) : nullptr;
  for (PyObject* each : given) Py_XDECREF(each);
  return result;
}

// Fills a new tuple or list, which it takes over, with `make(i)`.
template <typename Make> PyObject* filled(PyObject* sequence, Make make) {
  for (Py_ssize_t i = 0; sequence && i < Py_SIZE(sequence); i++) {
    if (!(PySequence_Fast_ITEMS(sequence)[i] = make(i))) Py_CLEAR(sequence);
  }
  return sequence;
}

class Slots {
 public:
  Slots(const Plan& plan, const int64_t* registers) : plan(plan), registers(registers), slots(plan.storages.size()) {}

  // Takes the inputs, the constants and an arena.
  bool fill(PyObject* const* inputs) {
    for (int32_t storage : plan.given) {
      PyObject* object = storage < plan.inputs ? inputs[storage] : PyTuple_GET_ITEM(plan.constants, storage - plan.inputs);
      put(storage, Py_NewRef(object));
    }
    if (plan.arena_bytes < 0) return true;
    if (!(arena = call(plan.tools.take_arena, {PyLong_FromLongLong(registers[plan.arena_bytes])}))) return false;
    arena_start = static_cast<char*>(PyLong_AsVoidPtr(PyTuple_GET_ITEM(arena, 0)));
    return true;
  }

  void return_arena() {
    if (!arena) return;
    PyObject* returned = call(plan.tools.return_arena, {std::exchange(arena, nullptr)});
    Py_XDECREF(returned);
    if (!returned) PyErr_Clear();  // the arena is then freed
  }

  // Takes over `object`, and returns whether there is one. `is_shared` says that Python code may know of it.
  bool put(int32_t storage, PyObject* object, bool is_shared = true) {
    slots[storage].is_shared = is_shared;
    Py_XSETREF(slots[storage].object, object);
    return object;
  }

  void clear(int32_t storage) {
    Py_CLEAR(slots[storage].object);
    Py_CLEAR(slots[storage].held);
  }

  // Whether the storage is an object that nothing else refers to.
  bool is_only_owner(int32_t storage) const { return slots[storage].object && Py_REFCNT(slots[storage].object) == 1; }

  bool needs_tensor(const Value& value) const {
    return value.has_storage() && plan.storages[value.storage].is_tensor_buffer(registers) &&
           !slots[value.storage].object;
  }

  bool make_tensors(Span<Value> values) {
    for (const Value& value : values) {
      if (!needs_tensor(value)) continue;
      const Storage& storage = plan.storages[value.storage];
      const Value& layout = plan.values[storage.layout];
      PyObject* empty = registers[storage.bytes] < plan.tools.large ? plan.tools.empty : plan.tools.empty_large;
      PyObject* tensor =
          call(empty, {integers(plan.sizes_of(layout)), integers(plan.strides_of(layout)), Py_NewRef(storage.dtype)});
      if (!put(value.storage, tensor, false)) return false;
    }
    return true;
  }

  // Whether this is the first time that the storage is asked about with this `stamp`.
  bool is_new_to(uint64_t stamp, int32_t storage) { return std::exchange(slots[storage].stamp, stamp) != stamp; }

  // Finds the storage's address.
  bool locate(int32_t number) {
    Slot& slot = slots[number];
    const Storage& storage = plan.storages[number];
    if (!slot.object) {
      slot.data = arena_start + registers[storage.place];
      return true;
    }
    if (!PyObject_TypeCheck(slot.object, reinterpret_cast<PyTypeObject*>(plan.tools.tensor_type))) {
      return PyErr_Format(PyExc_TypeError, "a kernel needs a tensor, and was given %R", slot.object);
    }
    try {
      slot.data = static_cast<char*>(plan.tools.data_pointer(slot.object));
    } catch (const std::exception& error) {  // it has no storage
      return PyErr_Format(PyExc_RuntimeError, "%s", error.what());
    }
    if (slot.last_held) __builtin_prefetch(slot.last_held);
    return true;
  }

  // Refuses memory that has been freed. With `others_may_run`, it stays where it is even if they assign to `.data`.
  bool secure(int32_t number, bool others_may_run) {
    Slot& slot = slots[number];
    if (!slot.object || !(looks_freed(slot.data) || (others_may_run && slot.is_shared))) return true;
    Py_XSETREF(slot.held, checked_storage(slot.object, registers[plan.storages[number].bytes]));
    return (slot.last_held = slot.held);
  }

  void* data_of(const Value& value) const { return slots[value.storage].data + registers[value.number] * value.item_size; }

  PyObject* object_of(const Value& value) {
    if (value.kind == NOTHING) return Py_NewRef(Py_None);
    int64_t number = registers[value.number];
    if (value.kind == INTEGER) return PyLong_FromLongLong(number);
    Slot& slot = slots[value.storage];
    slot.is_shared = true;
    PyObject* base = Py_XNewRef(slot.object);
    if (base && value.kind == WHOLE) return base;
    if (!base) {
      const Storage& storage = plan.storages[value.storage];
      if (!(base = PyObject_GetItem(PyTuple_GET_ITEM(arena, 1), storage.dtype))) return nullptr;
      number += registers[storage.place] / storage.item_size;
    }
    return call(plan.tools.reinterpret,
                {base, integers(plan.sizes_of(value)), integers(plan.strides_of(value)), PyLong_FromLongLong(number)});
  }

 private:
  struct Slot {
    PyObject* object;  // null while the storage is in the arena
    char* data;
    PyObject* held;  // torch's storage, into which `data` points
    const void* last_held;  // only ever prefetched, as it may be gone
    uint64_t stamp;
    bool is_shared;
  };

  const Plan& plan;
  const int64_t* registers;
  std::vector<Slot> slots;
  PyObject* arena = nullptr;  // (address, tensors by dtype, ...)
  char* arena_start = nullptr;

  PyObject* integers(Span<const int32_t> numbers) const {
    return filled(PyTuple_New(numbers.size()), [&](size_t i) { return PyLong_FromLongLong(registers[numbers[i]]); });
  }
};

}  // namespace
