// A plan as the runner keeps it, and reading one from Python. `magi_compiler/runtime/plan.py` says what each part means.
//
// A model's weights push all this out of the caches between calls, so what the steps need lies in the order of use.
#pragma once
#include <Python.h>

#include <algorithm>
#include <cstdint>
#include <map>
#include <vector>

#include "abi.h"
#include "team.h"

// The module exports these, and Python refuses a build whose numbers are not those of plan.py.
#define OPERATORS(DO) DO(CONSTANT) DO(INPUT) DO(ADD) DO(MULTIPLY) DO(FLOOR_DIVIDE) DO(MODULO) DO(MINIMUM) DO(MAXIMUM)
#define VALUE_KINDS(DO) DO(NOTHING) DO(INTEGER) DO(WHOLE) DO(VIEW)
#define STEP_KINDS(DO) DO(KERNEL) DO(SITE) DO(PYTHON) DO(RETURN) DO(GLUE)

namespace {

#define AS_NUMBER(name) name,
enum Operator { OPERATORS(AS_NUMBER) };
enum ValueKind : uint8_t { VALUE_KINDS(AS_NUMBER) };
enum StepKind { STEP_KINDS(AS_NUMBER) };

using Numbers = std::vector<int32_t>;

template <typename Item> struct Span {
  Item *first, *last;

  Item* begin() const { return first; }
  Item* end() const { return last; }
  size_t size() const { return last - first; }
  Item& operator[](size_t index) const { return first[index]; }
};

struct Arithmetic {
  int op, result;
  long long left, right;
};

struct Value {
  ValueKind kind;
  uint8_t item_size;
  bool is_last_use;  // of its storage
  uint8_t rank;
  int32_t storage, number;  // `number` is the register of an integer, or of a view's offset
  int32_t dims;             // where the registers of its sizes and then its strides start in `Plan::dims`

  bool has_storage() const { return kind >= WHOLE; }
};

struct Storage {
  PyObject* dtype;
  int item_size, bytes, place, layout;  // `bytes` and `place` are registers, and `layout` is a value

  // Whether the runner must make a tensor for it. Other buffers lie in the arena.
  bool is_tensor_buffer(const int64_t* registers) const { return layout >= 0 && (place < 0 || registers[place] < 0); }
};

// A call site with the registers that decide its class of sizes. The steps of equal layers share one.
struct Site {
  PyObject *run, *choose;  // the step's function calls one of these with the operands in their places
  PyObject* choices;       // what `choose` answered, by the bit lengths of the `varying` registers
  Numbers varying;
};

struct Step {
  int kind;
  int32_t site;  // in `Plan::sites`
  Span<Value> operands, results;  // the second follows the first in memory
  PyObject* function;
  FusedEntry kernel;

  Span<Value> values() const { return {operands.first, results.last}; }
};

// What the runner needs of torch and of our Python. `_tools` in plan_runner.py gives it.
struct Tools {
  PyObject *tensor_type, *empty, *empty_large, *reinterpret, *thread_count;
  PyObject *take_arena, *return_arena, *kernel_error;
  long long large;  // bytes, from which `empty_large` makes a tensor
  void* (*data_pointer)(PyObject*);
  OpenMP openmp;  // null if torch has none
};

// The objects are borrowed from `Runner::arguments`.
struct Plan {
  Tools tools;
  Py_ssize_t inputs;
  PyObject *constants, *fallback;
  std::vector<int64_t> registers;      // with the constants filled in
  std::vector<Arithmetic> arithmetic;  // of the other registers
  Numbers zeros;                       // the registers that must be 0, or else `fallback` runs
  Numbers gated;                       // the inputs whose bit lengths must be in the set `passed`, likewise
  PyObject* passed;                    // or None
  std::vector<Storage> storages;
  Numbers given;  // those storages of the inputs and constants that some step uses
  std::vector<Value> values, step_values;
  Numbers dims;
  std::vector<Site> sites;
  std::vector<Step> steps;
  int arena_bytes;
  size_t site_steps = 0, most_operands = 0, most_dims = 0;  // the last two are those of any one step

  Span<const int32_t> sizes_of(const Value& value) const { return dims_from(value.dims, value.rank); }
  Span<const int32_t> strides_of(const Value& value) const { return dims_from(value.dims + value.rank, value.rank); }

 private:
  Span<const int32_t> dims_from(size_t start, size_t count) const {
    return {dims.data() + start, dims.data() + start + count};
  }
};

// Calls `read` on each item of a sequence. False, with an error set, as soon as it fails.
template <typename Read> bool for_each_item(PyObject* sequence, Read read) {
  PyObject* items = PySequence_Fast(sequence, "a part of a plan is not a sequence");
  bool is_sound = items != nullptr;
  for (Py_ssize_t i = 0; is_sound && i < PySequence_Fast_GET_SIZE(items); i++) {
    is_sound = read(PySequence_Fast_GET_ITEM(items, i));
  }
  Py_XDECREF(items);
  return is_sound;
}

// A converter for PyArg_Parse, which appends to a `Numbers`.
int read_numbers(PyObject* sequence, void* numbers) {
  return for_each_item(sequence, [&](PyObject* item) {
    static_cast<Numbers*>(numbers)->push_back(PyLong_AsLong(item));
    return !PyErr_Occurred();
  });
}

int read_address(PyObject* number, void* pointer) {
  *static_cast<void**>(pointer) = PyLong_AsVoidPtr(number);
  return !PyErr_Occurred();
}

int read_tools(PyObject* row, void* into) {
  Tools& tools = *static_cast<Tools*>(into);
  return PyArg_ParseTuple(row, "O!OOOOOOOLO&O&O&", &PyType_Type, &tools.tensor_type, &tools.empty, &tools.empty_large,
                          &tools.reinterpret, &tools.thread_count, &tools.take_arena, &tools.return_arena,
                          &tools.kernel_error, &tools.large, read_address, &tools.data_pointer, read_address,
                          &tools.openmp.parallel, read_address, &tools.openmp.thread_number);
}

// Fills in a plan from the arguments that `make_runner` in plan_runner.py gives.
class PlanReader {
 public:
  explicit PlanReader(Plan& plan) : plan(plan) {}

  bool read(PyObject* arguments) {
    PyObject *loaded_plan, *integers, *storages, *values, *steps;
    if (!(PyArg_ParseTuple(arguments, "OO&nO!OOOOiOO&O&O", &loaded_plan, read_tools, &plan.tools, &plan.inputs,
                           &PyTuple_Type, &plan.constants, &integers, &storages, &values, &steps, &plan.arena_bytes,
                           &plan.fallback, read_numbers, &plan.zeros, read_numbers, &plan.gated, &plan.passed) &&
          for_each_item(integers, [&](PyObject* row) { return read_arithmetic(row); }) &&
          for_each_item(storages, [&](PyObject* row) { return read_storage(row); }) &&
          for_each_item(values, [&](PyObject* row) { return read_value(row); }) &&
          for_each_item(steps, [&](PyObject* row) { return read_step(row); }))) {
      return false;
    }
    point_steps_at_values();
    find_last_uses();
    return true;
  }

 private:
  Plan& plan;
  std::map<Numbers, int32_t> known_dims;
  std::vector<std::pair<size_t, size_t>> counts;  // of each step's operands and results

  bool read_arithmetic(PyObject* row) {
    Arithmetic each{0, int(plan.registers.size())};
    if (!PyArg_ParseTuple(row, "iLL", &each.op, &each.left, &each.right)) return false;
    plan.registers.push_back(each.left);
    if (each.op != CONSTANT) plan.arithmetic.push_back(each);
    return true;
  }

  bool read_storage(PyObject* row) {
    Storage& each = plan.storages.emplace_back();
    return PyArg_ParseTuple(row, "Oiiii", &each.dtype, &each.item_size, &each.bytes, &each.place, &each.layout);
  }

  bool read_value(PyObject* row) {
    Value& each = plan.values.emplace_back();
    Numbers dims;
    if (!PyArg_ParseTuple(row, "biiO&O&", &each.kind, &each.storage, &each.number, read_numbers, &dims, read_numbers,
                          &dims)) {
      return false;
    }
    const auto [known, is_new] = known_dims.emplace(dims, plan.dims.size());
    if (is_new) plan.dims.insert(plan.dims.end(), dims.begin(), dims.end());
    each.dims = known->second, each.rank = dims.size() / 2;
    if (each.has_storage()) each.item_size = plan.storages[each.storage].item_size;
    return true;
  }

  bool read_step(PyObject* row) {
    Step& step = plan.steps.emplace_back();
    Site site{};
    Numbers operands, results;
    if (!PyArg_ParseTuple(row, "iO&O&O&O|OOO!", &step.kind, read_numbers, &operands, read_numbers, &results,
                          read_numbers, &site.varying, &step.function, &site.run, &site.choose, &PyDict_Type,
                          &site.choices)) {
      return false;
    }
    for (int32_t index : operands) plan.step_values.push_back(plan.values[index]);
    for (int32_t index : results) plan.step_values.push_back(plan.values[index]);
    counts.emplace_back(operands.size(), results.size());
    if (step.kind == SITE) step.site = number_of(site), plan.site_steps++;
    return step.kind != KERNEL || read_address(step.function, &step.kernel);
  }

  int32_t number_of(const Site& site) {
    const auto is_same = [&](const Site& other) { return other.choices == site.choices && other.varying == site.varying; };
    const size_t number = std::find_if(plan.sites.begin(), plan.sites.end(), is_same) - plan.sites.begin();
    if (number == plan.sites.size()) plan.sites.push_back(site);
    return number;
  }

  void point_steps_at_values() {
    Value* next = plan.step_values.data();
    for (size_t i = 0; i < plan.steps.size(); i++) {
      Step& step = plan.steps[i];
      step.operands = {next, next + counts[i].first};
      step.results = {step.operands.last, next = step.operands.last + counts[i].second};
      size_t dims = 0;
      for (const Value& value : step.values()) dims += value.rank;
      plan.most_operands = std::max(plan.most_operands, step.values().size());
      plan.most_dims = std::max(plan.most_dims, dims);
    }
  }

  void find_last_uses() {
    std::vector<bool> is_used(plan.storages.size());
    for (auto value = plan.step_values.rbegin(); value != plan.step_values.rend(); ++value) {
      value->is_last_use = value->has_storage() && !is_used[value->storage];
      if (value->is_last_use) is_used[value->storage] = true;
    }
    for (int32_t storage = 0; storage < plan.inputs + PyTuple_GET_SIZE(plan.constants); storage++) {
      if (is_used[storage]) plan.given.push_back(storage);
    }
  }
};

}  // namespace
