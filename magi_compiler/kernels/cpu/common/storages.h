// Keeping a tensor's memory alive while a kernel runs without the GIL, and refusing one whose memory has gone.
//
// Holding the tensor is not enough: another thread may assign to its `.data`, which frees the old storage. And code that
// offloads weights resizes a storage to nothing, which no guard sees.
#include <Python.h>

#include <cstdint>

namespace {

// Whether this may be a tensor's offset from a null pointer. No process has memory in its first few megabytes.
inline bool looks_freed(const void* address) { return reinterpret_cast<uintptr_t>(address) < (1u << 22); }

// Calls a method without arguments. One that torch defines in C skips the object's dict, which is seldom in the cache.
inline PyObject* call_method(PyObject* owner, PyObject* name) {
  PyObject* method = _PyType_Lookup(Py_TYPE(owner), name);
  const bool is_native = method && Py_IS_TYPE(method, &PyMethodDescr_Type);
  return is_native ? PyObject_CallOneArg(method, owner) : PyObject_CallMethodNoArgs(owner, name);
}

// What a method without arguments returns, or -1 after an error.
inline int64_t ask_for_count(PyObject* owner, PyObject* name) {
  PyObject* answer = call_method(owner, name);
  const int64_t count = answer ? PyLong_AsLongLong(answer) : -1;
  Py_XDECREF(answer);
  return count;
}

// A new reference to the tensor's storage. Null, with an error set, if it has fewer bytes than are needed.
inline PyObject* checked_storage(PyObject* tensor, int64_t needed = 1) {
  static PyObject* const storage_name = PyUnicode_InternFromString("untyped_storage");
  static PyObject* const bytes_name = PyUnicode_InternFromString("nbytes");
  static PyObject* const elements_name = PyUnicode_InternFromString("numel");
  PyObject* storage = call_method(tensor, storage_name);
  const int64_t bytes = storage ? ask_for_count(storage, bytes_name) : -1;
  if (bytes > 0 && bytes >= needed) return storage;
  const int64_t elements = bytes < 0 ? -1 : ask_for_count(tensor, elements_name);
  if (elements == 0) return storage;
  Py_XDECREF(storage);
  if (elements < 0) return nullptr;
  return PyErr_Format(PyExc_RuntimeError,
                      "A tensor of %lld elements has a storage of only %lld bytes, which was freed or replaced. "
                      "Restore the storage before compiled code uses the tensor.",
                      (long long)elements, (long long)bytes);
}

// A new list of the storages of a kernel's arguments, which are tensors, numbers or None. Null after an error.
inline PyObject* hold_storages(PyObject* const* arguments, Py_ssize_t count) {
  PyObject* held = PyList_New(0);
  for (Py_ssize_t i = 0; held && i < count; i++) {
    if (arguments[i] == Py_None || PyLong_Check(arguments[i]) || PyFloat_Check(arguments[i])) continue;
    PyObject* storage = checked_storage(arguments[i]);
    if (!storage || PyList_Append(held, storage) < 0) Py_CLEAR(held);
    Py_XDECREF(storage);
  }
  return held;
}

}  // namespace
