"""Loading stored C++ binaries: Inductor's fused kernels, and the libraries of our own kernels."""

import ctypes
import functools
import importlib.machinery
import importlib.util
import os
import tempfile
from collections.abc import Callable, Sequence
from typing import Any

from magi_compiler._torch.generated import DATA_POINTER_FUNCTION
from magi_compiler.errors import CompileError
from magi_compiler.kernels.registry import Libraries
from magi_compiler.runtime.program import Artifact

LIBRARY_MODULE = "magi_kernels"
KERNEL_LIBRARY = "kernel library "  # prefix of the name of a kernel library among an artifact's files
# `perf record COMMAND` sets the first, and the second is Python's own switch for `perf`.
_PERF_VARIABLES = ("PERF_BUILDID_DIR", "PYTHONPERFSUPPORT")
_CLOSE_ON_EXEC = 1  # Linux's MFD_CLOEXEC

_kernels: dict[str, Callable[..., None]] = {}  # by the digest of their source and build flags
_addresses: dict[str, int] = {}  # of the kernels' entry points for native callers, by the same key


def kernel_libraries(artifact: Artifact) -> Libraries:
    sources = [name.removeprefix(KERNEL_LIBRARY) for name in artifact.files if name.startswith(KERNEL_LIBRARY)]
    return {source: kernel_library(artifact.files[KERNEL_LIBRARY + source], source) for source in sources}


@functools.cache
def kernel_library(binary: bytes, source: str) -> Any:
    return _import_binary(binary, source.partition(".")[0])


def kernel(key: str) -> Callable[..., None]:
    return _kernels[key]


def address(key: str) -> int:
    return _addresses[key]


def load_libraries(artifact: Artifact, libraries: Sequence[Sequence[str]]) -> None:
    """Load the stored C++ modules of fused kernels. `libraries` lists the keys of the kernels in each module."""
    for number, keys in enumerate(libraries):
        if not all(key in _kernels for key in keys):
            module = _import_binary(artifact.files[f"library {number}"], "fused")
            _addresses.update({key: module.address(number) for number, key in enumerate(keys)})
            _kernels.update({key: getattr(module, f"k{key}") for key in keys})


def _import_binary(binary: bytes, name: str) -> Any:
    """Load a private copy of the checked bytes, so that nothing can change them between the check and the load.

    The copy is deleted at once, unless `perf` will need it to find the names of functions.
    """
    is_kept = any(os.environ.get(variable, "0") not in ("", "0") for variable in _PERF_VARIABLES)
    try:
        with tempfile.NamedTemporaryFile(prefix=f"magi-{name}-", suffix=".so", delete=not is_kept) as file:
            file.write(binary)
            file.flush()
            return _import_file(file.name)
    except (OSError, ImportError) as error:  # the folder may be full, read-only or mounted noexec
        create = getattr(ctypes.CDLL(None), "memfd_create", None)  # conda's Python has none in `os`
        if create is None or (descriptor := create(f"magi-{name}".encode(), _CLOSE_ON_EXEC)) < 0:
            raise CompileError(
                f"A kernel cannot be loaded: {error}. Set TMPDIR to a folder that can hold code."
            ) from None
    # The descriptor stays open: the dynamic loader knows a library by its path, so the number must not be used again.
    with open(descriptor, "wb", closefd=False) as memory:
        memory.write(binary)
    return _import_file(f"/proc/self/fd/{descriptor}")


def _import_file(path: str) -> Any:
    loader = importlib.machinery.ExtensionFileLoader(LIBRARY_MODULE, path)
    module = importlib.util.module_from_spec(importlib.machinery.ModuleSpec(LIBRARY_MODULE, loader, origin=path))
    module.set_data_pointer_function(DATA_POINTER_FUNCTION)
    return module
