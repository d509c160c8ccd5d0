// The Python module around a library of native kernels. A source ends with `MAGI_MODULE({"name", entry}, ...)`.
#pragma once
#include <Python.h>

#if defined(__x86_64__)
#include <cpuid.h>
#endif

#include <utility>

#include "abi.h"
#include "storages.h"
#include "threads.h"

namespace {

constexpr int MAX_OPERANDS = 48, MAX_RANK = 8;  // kernels/native.py has the same limit on operands
constexpr int64_t LONG_CALL = 1 << 14;          // elements in all operands, from which the GIL is released

struct NamedEntry {
  const char* name;
  Entry entry;
};

template <Entry entry> int with_team(const Call* call) {
  current_team = call->team;
  return entry(call);
}

// The source's entry points, each behind `with_team`. They end with an empty one.
template <const NamedEntry* ENTRIES, size_t... I> const NamedEntry* entries_with_team(std::index_sequence<I...>) {
  static const NamedEntry entries[] = {{ENTRIES[I].name, with_team<ENTRIES[I].entry>}..., {nullptr, nullptr}};
  return entries;
}

const NamedEntry* named_entries();
void* (*data_pointer)(PyObject*);
PyObject *shape_name, *stride_name;

// Takes over the reference to a tuple of integers. Returns its length, or -1 after an error.
int64_t read_integers(PyObject* tuple, int64_t* into) {
  if (!tuple) return -1;
  const Py_ssize_t count = PyTuple_Size(tuple);
  for (Py_ssize_t i = 0; i < count && i < MAX_RANK; i++) into[i] = PyLong_AsLongLong(PyTuple_GET_ITEM(tuple, i));
  Py_DECREF(tuple);
  return count;
}

// `args` starts with the entry point's address, its parameters and the number of threads. The operands' tensors follow.
PyObject* call_entry(PyObject* const* args, const Operand* operands, int64_t count, bool may_be_freed) {
  int64_t elements = 0;
  for (int64_t i = 0; i < count; i++) {
    int64_t size = operands[i].data != nullptr;
    for (int64_t dim = 0; dim < operands[i].rank; dim++) size *= operands[i].sizes[dim];
    elements += size;
  }
  const Entry entry = reinterpret_cast<Entry>(PyLong_AsVoidPtr(args[0]));
  const Call call{operands, count, (const int64_t*)PyBytes_AS_STRING(args[1]), PyLong_AsLongLong(args[2]), nullptr};
  if (PyErr_Occurred()) return nullptr;
  PyObject* held = nullptr;
  if ((may_be_freed || elements >= LONG_CALL) && !(held = hold_storages(args + 3, count))) return nullptr;
  PyThreadState* released = elements < LONG_CALL ? nullptr : PyEval_SaveThread();
  const int status = entry(&call);
  if (released) PyEval_RestoreThread(released);
  Py_XDECREF(held);
  return status == NO_MEMORY ? PyErr_NoMemory() : PyBool_FromLong(status == DONE);
}

// run(address, parameters, threads, *operands) calls an entry point, and returns whether it took the operands.
PyObject* run(PyObject*, PyObject* const* args, Py_ssize_t count) {
  if (count < 3 || !PyBytes_Check(args[1])) return PyErr_Format(PyExc_TypeError, "a kernel was called wrongly");
  if (count - 3 > MAX_OPERANDS) Py_RETURN_FALSE;
  Operand operands[MAX_OPERANDS];
  int64_t sizes[MAX_OPERANDS][MAX_RANK], strides[MAX_OPERANDS][MAX_RANK];
  bool may_be_freed = false;
  for (Py_ssize_t i = 0; i < count - 3; i++) {
    PyObject* tensor = args[i + 3];
    operands[i] = {nullptr, 0, sizes[i], strides[i]};
    if (tensor == Py_None) continue;
    const int64_t rank = read_integers(PyObject_GetAttr(tensor, shape_name), sizes[i]);
    if (rank < 0 || read_integers(PyObject_CallMethodNoArgs(tensor, stride_name), strides[i]) < 0) return nullptr;
    if (rank > MAX_RANK) Py_RETURN_FALSE;
    operands[i].data = data_pointer(tensor);
    operands[i].rank = rank;
    may_be_freed |= looks_freed(operands[i].data);
  }
  return call_entry(args, operands, count - 3, may_be_freed);
}

// address(name) is that of an entry point, or None if this build has none of that name.
PyObject* address(PyObject*, PyObject* name) {
  for (const NamedEntry* each = named_entries(); each->name; each++) {
    if (PyUnicode_CompareWithASCIIString(name, each->name) == 0) return PyLong_FromVoidPtr((void*)each->entry);
  }
  Py_RETURN_NONE;
}

// evict(address, bytes) drops memory from the caches, so that the autotuner can time a kernel on a cold weight.
PyObject* evict(PyObject*, PyObject* args) {
  unsigned long long start, bytes;
  if (!PyArg_ParseTuple(args, "KK", &start, &bytes)) return nullptr;
#if defined(__x86_64__)
  static const bool has_clflushopt = [] {  // it is in no standard level, but unlike clflush need not wait
    unsigned a, b, c, d;
    return __get_cpuid_count(7, 0, &a, &b, &c, &d) && (b & bit_CLFLUSHOPT);
  }();
#endif
  for (unsigned long long at = start; at < start + bytes; at += 64) {
#if defined(__x86_64__)
    if (has_clflushopt) asm volatile("clflushopt (%0)" ::"r"(at) : "memory");
    else asm volatile("clflush (%0)" ::"r"(at) : "memory");
#elif defined(__aarch64__) && defined(__linux__)
    asm volatile("dc civac, %0" ::"r"(at) : "memory");
#endif
  }
  __atomic_thread_fence(__ATOMIC_SEQ_CST);
  Py_RETURN_NONE;
}

PyObject* set_data_pointer_function(PyObject*, PyObject* address) {
  data_pointer = reinterpret_cast<decltype(data_pointer)>(PyLong_AsVoidPtr(address));
  shape_name = PyUnicode_InternFromString("shape");
  stride_name = PyUnicode_InternFromString("stride");
  if (PyErr_Occurred()) return nullptr;
  Py_RETURN_NONE;
}

PyMethodDef methods[] = {{"run", (PyCFunction)(void*)run, METH_FASTCALL, nullptr},
                         {"address", address, METH_O, nullptr},
                         {"evict", evict, METH_VARARGS, nullptr},
                         {"set_data_pointer_function", set_data_pointer_function, METH_O, nullptr},
                         {nullptr, nullptr, 0, nullptr}};
PyModuleDef definition = {PyModuleDef_HEAD_INIT, "magi_kernels", nullptr, 0, methods};

}  // namespace

#define MAGI_MODULE(...)                                                                            \
  namespace {                                                                                       \
  constexpr NamedEntry given_entries[] = {__VA_ARGS__};                                             \
  const NamedEntry* named_entries() {                                                               \
    constexpr size_t count = sizeof given_entries / sizeof(NamedEntry);                             \
    return entries_with_team<given_entries>(std::make_index_sequence<count>());                     \
  }                                                                                                 \
  }                                                                                                 \
  PyMODINIT_FUNC PyInit_magi_kernels() { return PyModuleDef_Init(&definition); }
