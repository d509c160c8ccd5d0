"""The C++ source of one extension module that holds several of Inductor's kernels.

Inductor builds a module for each kernel, and so parses torch's headers once for each. Here each kernel gets an entry
point that needs no GIL, which the native runner calls by its address, and Python through a function of the module.
"""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from magi_compiler._torch import generated
from magi_compiler.backends.inductor.cpp.parallel_regions import for_any_thread_count, starts_a_region, threaded_by_size
from magi_compiler.backends.inductor.load.binaries import LIBRARY_MODULE

# Torch's header reports an integer division by zero through a global pointer, which kernels that run side by side would
# overwrite. Declared ahead of it under another name, that pointer becomes one for each thread.
HEADER = f"""\
#include <atomic>
#define {generated.DIVISION_FLAG} magi_division_flag
extern std::atomic<int>* magi_division_flag;
#pragma omp threadprivate(magi_division_flag)
#include <{generated.CPP_HEADER}>
#include <Python.h>
#include <cstring>
#include <exception>
"""

LIGHT_FOLDER = Path(__file__).with_name("light_prefix")
_LIGHT_HEADER = HEADER.replace(f"<{generated.CPP_HEADER}>", '"prefix.h"')
_COMMON = Path(__file__).parents[3] / "kernels" / "cpu" / "common"
_PASTED_HEADERS = (
    _COMMON / "abi.h",
    _COMMON / "storages.h",
    _COMMON / "threads.h",
    Path(__file__).with_name("parts.h"),
)
# The standard headers that few kernels need, each with the names that call for it.
_STANDARD_HEADERS = {
    "algorithm": ("std::min({", "std::max({"),
    "memory": ("std::make_unique", "std::unique_ptr"),
    "vector": ("std::vector",),
}

_SUPPORT = """
#ifdef __clang__
#include <ATen/Parallel.h>
#endif
namespace {
void* (*data_pointer)(PyObject*);
std::exception_ptr* worker_error;  // points into the thread that called the kernel
#pragma omp threadprivate(worker_error)

void keep_worker_error() {
  #pragma omp critical(magi_worker_error)
  if (!*worker_error) *worker_error = std::current_exception();
}

[[gnu::noinline]] int guarded(void (*body)(const Argument*), bool starts_a_region, const Argument* arguments,
                              Team* team, const char** message) {
  if (starts_a_region && team && team->is_open) return NEEDS_OWN_REGION;
  current_team = starts_a_region ? nullptr : team;
  std::exception_ptr kept;
  worker_error = &kept;
#ifdef __clang__  // its OpenMP is not the one that torch tells how many threads to use
  omp_set_num_threads(at::get_num_threads());
#endif
  try {
    body(arguments);
    if (kept) std::rethrow_exception(kept);
    return DONE;
  } catch (const std::exception& error) {
    static thread_local char text[4096];
    *message = std::strncpy(text, error.what(), sizeof text - 1);
    return FAILED;
  }
}

// `kinds` has a letter for each argument: pointer, integer or real.
[[gnu::noinline]] PyObject* call_from_python(FusedEntry entry, const char* kinds, Argument* arguments,
                                             PyObject* const* given, Py_ssize_t count) {
  if (size_t(count) != std::strlen(kinds)) {
    return PyErr_Format(PyExc_RuntimeError, "a kernel was given the wrong number of arguments");
  }
  try {
    for (Py_ssize_t i = 0; i < count; i++) {
      if (kinds[i] == 'p') arguments[i].pointer = data_pointer(given[i]);
      if (kinds[i] == 'i') arguments[i].integer = PyLong_AsLongLong(given[i]);
      if (kinds[i] == 'r') arguments[i].real = PyFloat_AsDouble(given[i]);
      if (kinds[i] != 'p' && PyErr_Occurred()) return nullptr;
    }
  } catch (const std::exception& error) {
    return PyErr_Format(PyExc_RuntimeError, "%s", error.what());
  }
  PyObject* held = hold_storages(given, count);
  if (!held) return nullptr;
  PyThreadState* released = PyEval_SaveThread();
  const char* message = nullptr;
  entry(arguments, nullptr, &message);
  PyEval_RestoreThread(released);
  Py_DECREF(held);
  if (!message) Py_RETURN_NONE;
  return PyErr_Format(std::strstr(message, INDEX_ERROR) ? PyExc_IndexError : PyExc_RuntimeError, "%s", message);
}

PyObject* set_data_pointer_function(PyObject*, PyObject* address) {
  data_pointer = reinterpret_cast<decltype(data_pointer)>(PyLong_AsVoidPtr(address));
  Py_RETURN_NONE;
}
}
""".replace("INDEX_ERROR", f'"{generated.INDEX_ERROR}"')

_KERNEL = """
namespace space_{key} {{
#define kernel {name}_{key}
{source}
#undef kernel
static void body(const Argument* arguments) {{ {name}_{key}({arguments}); }}
static int entry(const Argument* arguments, Team* team, const char** message) {{
  return guarded(body, {starts_a_region:d}, arguments, team, message);
}}
static PyObject* call(PyObject*, PyObject* const* given, Py_ssize_t count) {{
  Argument arguments[sizeof "{kinds}"];
  return call_from_python(entry, "{kinds}", arguments, given, count);
}}
}}
"""

_MODULE = """
static PyObject* address(PyObject*, PyObject* number) {{
  static const FusedEntry entries[] = {{{entries}}};
  return PyLong_FromVoidPtr((void*)entries[PyLong_AsSize_t(number)]);
}}
static PyMethodDef methods[] = {{
{methods}
  {{"address", address, METH_O, nullptr}},
  {{"set_data_pointer_function", set_data_pointer_function, METH_O, nullptr}},
  {{nullptr, nullptr, 0, nullptr}}}};
static PyModuleDef definition = {{PyModuleDef_HEAD_INIT, "{name}", nullptr, 0, methods}};
PyMODINIT_FUNC PyInit_{name}() {{ return PyModuleDef_Init(&definition); }}
"""

_INCLUDE = re.compile(r"^[ \t]*#include.*$", re.MULTILINE)
_OWN_INCLUDE = re.compile(r'^(#include ".*"|#pragma once)$', re.MULTILINE)
_PARALLEL = re.compile(r"^[ \t]*#pragma omp parallel\b.*$", re.MULTILINE)
_WORKSHARE = re.compile(r"\s*#pragma omp (?:parallel for|for|single)\b(?:.*collapse\((\d+)\))?")


class GeneratedKernel(NamedTuple):
    """A C++ function that Inductor generated. Its key is a digest of its source and of the flags that build it."""

    key: str
    argument_types: tuple[str, ...]
    source: str
    name: str = "kernel"  # for profilers, which show it followed by the key


def module_source(kernels: Sequence[GeneratedKernel]) -> str:
    return "\n".join([HEADER, *_includes(kernels), _definitions(kernels)])


def light_module_source(kernels: Sequence[GeneratedKernel]) -> str | None:
    """The source of a module of kernels, with our light header in place of torch's. None if a kernel needs more."""
    if any(generated.CPP_HEADER not in line for line in _includes(kernels)):
        return None
    body = _definitions(kernels)
    standard = [f"#include <{name}>" for name, uses in _STANDARD_HEADERS.items() if any(use in body for use in uses)]
    return "\n".join([_LIGHT_HEADER, *standard, body])


def _includes(kernels: Sequence[GeneratedKernel]) -> list[str]:
    return list(dict.fromkeys(line for kernel in kernels for line in _INCLUDE.findall(kernel.source)))


def _definitions(kernels: Sequence[GeneratedKernel]) -> str:
    methods = "\n".join(
        f'  {{"k{k.key}", (PyCFunction)(void*)space_{k.key}::call, METH_FASTCALL, nullptr}},' for k in kernels
    )
    entries = ", ".join(f"space_{kernel.key}::entry" for kernel in kernels)
    module = _MODULE.format(methods=methods, entries=entries, name=LIBRARY_MODULE)
    headers = _OWN_INCLUDE.sub("", "\n".join(path.read_text() for path in _PASTED_HEADERS))
    if any(generated.DIVISION_FLAG in kernel.source for kernel in kernels):
        headers = f"#define MAGI_DIVISION_FLAG {generated.DIVISION_FLAG}\n{headers}"
    return "\n".join([headers, _SUPPORT, *map(_bound, kernels), module])


def _bound(kernel: GeneratedKernel) -> str:
    fields = list(map(_field, kernel.argument_types))
    arguments = ", ".join(
        f"static_cast<{kind}>(arguments[{index}].{field})"
        for index, (kind, field) in enumerate(zip(kernel.argument_types, fields, strict=True))
    )
    source = for_any_thread_count(_INCLUDE.sub("", kernel.source))
    source = _sharing_errors(catch_in_workers(threaded_by_size(source)))
    kinds, has_region = "".join(each[0] for each in fields), starts_a_region(source)
    return _KERNEL.format(
        key=kernel.key, name=kernel.name, source=source, kinds=kinds, arguments=arguments, starts_a_region=has_region
    )


def _field(argument_type: str) -> str:
    """The field of an `Argument` that holds a value of this type."""
    if argument_type.endswith("*"):
        return "pointer"
    return "real" if argument_type.endswith(("float", "double")) else "integer"


def _sharing_errors(source: str) -> str:
    """Add `copyin` to each OpenMP region, so that its workers report errors to the thread that started it."""
    variables = {generated.CPP_CHECK: "worker_error", generated.DIVISION_FLAG: "magi_division_flag"}
    names = [name for text, name in variables.items() if text in source]
    return _PARALLEL.sub(rf"\g<0> copyin({', '.join(names)})", source) if names else source


def catch_in_workers(source: str) -> str:
    """Catch exceptions, as from a failed bounds check, inside each OpenMP loop. One that escapes kills the process."""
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
