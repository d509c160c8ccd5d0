"""The C++ source of one extension module that holds several of Inductor's kernels.

Inductor builds a module for each kernel, and so parses torch's headers once for each.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from magi_compiler._torch import generated
from magi_compiler.backends.inductor.load_call import LIBRARY_MODULE

HEADER = f"""\
#include <{generated.CPP_HEADER}>
#include <Python.h>
#include <cstring>
#include <exception>
"""

_SUPPORT = """
namespace {
void* (*data_pointer)(PyObject*);
std::exception_ptr worker_error;  // kernels hold the GIL, so only one runs at a time

void keep_worker_error() {
  #pragma omp critical(magi_worker_error)
  if (!worker_error) worker_error = std::current_exception();
}

template <typename T> T argument(PyObject* object) {
  if constexpr (std::is_pointer_v<T>) {
    return static_cast<T>(data_pointer(object));
  } else {
    T value = std::is_floating_point_v<T> ? T(PyFloat_AsDouble(object)) : T(PyLong_AsLongLong(object));
    if (value == T(-1) && PyErr_Occurred()) throw std::runtime_error("a kernel's argument is not a number");
    return value;
  }
}

template <typename Body> PyObject* guarded(bool arguments_fit, Body body) {
  try {
    if (!arguments_fit) throw std::runtime_error("a kernel was given the wrong number of arguments");
    worker_error = nullptr;
    body();
    if (worker_error) std::rethrow_exception(worker_error);
    Py_RETURN_NONE;
  } catch (const std::exception& error) {
    const bool is_index = std::strstr(error.what(), INDEX_ERROR);
    PyErr_SetString(is_index ? PyExc_IndexError : PyExc_RuntimeError, error.what());
    return nullptr;
  }
}

PyObject* set_data_pointer_function(PyObject*, PyObject* address) {
  data_pointer = reinterpret_cast<decltype(data_pointer)>(PyLong_AsVoidPtr(address));
  Py_RETURN_NONE;
}
}
""".replace("INDEX_ERROR", f'"{generated.INDEX_ERROR}"')

_KERNEL = """
namespace space_{key} {{
#define kernel kernel_{key}
{source}
#undef kernel
static PyObject* call(PyObject*, PyObject* const* args, Py_ssize_t count) {{
  return guarded(count == {count}, [&] {{ kernel_{key}({arguments}); }});
}}
}}
"""

_MODULE = """
static PyMethodDef methods[] = {{
{methods}
  {{"set_data_pointer_function", set_data_pointer_function, METH_O, nullptr}},
  {{nullptr, nullptr, 0, nullptr}}}};
static PyModuleDef definition = {{PyModuleDef_HEAD_INIT, "{name}", nullptr, 0, methods}};
PyMODINIT_FUNC PyInit_{name}() {{ return PyModuleDef_Init(&definition); }}
"""

_INCLUDE = re.compile(r"^[ \t]*#include.*$", re.MULTILINE)
_WORKSHARE = re.compile(r"\s*#pragma omp (?:parallel for|for|single)\b(?:.*collapse\((\d+)\))?")


@dataclass(frozen=True)
class Kernel:
    """A C++ function that Inductor generated. Its key is a digest of its source and of the flags that build it."""

    key: str
    argument_types: tuple[str, ...]
    source: str


def module_source(kernels: Sequence[Kernel]) -> str:
    includes = dict.fromkeys(line for kernel in kernels for line in _INCLUDE.findall(kernel.source))
    methods = "\n".join(
        f'  {{"k{k.key}", (PyCFunction)(void*)space_{k.key}::call, METH_FASTCALL, nullptr}},' for k in kernels
    )
    return "\n".join(
        [HEADER, *includes, _SUPPORT, *map(_bound, kernels), _MODULE.format(methods=methods, name=LIBRARY_MODULE)]
    )


def _bound(kernel: Kernel) -> str:
    types = [name.replace("const ", "") for name in kernel.argument_types]
    arguments = ", ".join(f"argument<{name}>(args[{index}])" for index, name in enumerate(types))
    source = catch_in_workers(_INCLUDE.sub("", kernel.source))
    return _KERNEL.format(key=kernel.key, source=source, count=len(types), arguments=arguments)


def catch_in_workers(source: str) -> str:
    """A failed bounds check throws, and an exception that leaves an OpenMP loop kills the process. Catch it inside."""
    if generated.CPP_CHECK not in source:
        return source
    lines = source.split("\n")
    for start, line in enumerate(lines):
        if match := _WORKSHARE.match(line):
            braces = [index for index in range(start, len(lines)) if lines[index].strip() == "{"]
            depth = int(match[1] or 1)
            if (
                len(braces) >= depth
                and (closer := lines[braces[depth - 1]].replace("{", "}")) in lines[braces[depth - 1] :]
            ):
                opening = braces[depth - 1]
                lines[lines.index(closer, opening)] = "} catch (...) { keep_worker_error(); } }"
                lines[opening] += " try {"
    return "\n".join(lines)
