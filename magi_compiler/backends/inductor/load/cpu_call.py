"""Loading the C++ binaries of a piece: Inductor's fused kernels, and the libraries of our own kernels."""

import ctypes
import functools
import importlib.machinery
import importlib.util
import tempfile
from collections.abc import Callable, Sequence
from typing import Any

from magi_compiler._torch.generated import DATA_POINTER_FUNCTION
from magi_compiler.errors import CompileError
from magi_compiler.kernels.registry import Libraries
from magi_compiler.runtime.program import Artifact

LIBRARY_MODULE = "magi_kernels"
KERNEL_LIBRARY = "kernel library "  # prefix of the name of a kernel library among an artifact's files
_CLOSE_ON_EXEC = 1  # Linux's MFD_CLOEXEC

_kernels: dict[str, Callable[..., None]] = {}  # by the digest of their source and build flags
_addresses: dict[str, int] = {}  # of the kernels' entry points for native callers, by the same key


def kernel_libraries(artifact: Artifact) -> Libraries:
    return {
        name.removeprefix(KERNEL_LIBRARY): kernel_library(binary)
        for name, binary in artifact.files.items()
        if name.startswith(KERNEL_LIBRARY)
    }


@functools.cache
def kernel_library(binary: bytes) -> Any:
    return _import_binary(binary)


def kernel(key: str) -> Callable[..., None]:
    return _kernels[key]


def address(key: str) -> int:
    return _addresses[key]


def load_libraries(artifact: Artifact, libraries: Sequence[Sequence[str]]) -> None:
    """Load the artifact's fused kernels. `libraries` has the keys of those in each of its files."""
    for number, keys in enumerate(libraries):
        if not all(key in _kernels for key in keys):
            module = _import_binary(artifact.files[f"library {number}"])
            _addresses.update({key: module.address(number) for number, key in enumerate(keys)})
            _kernels.update({key: getattr(module, f"k{key}") for key in keys})


def _import_binary(binary: bytes) -> Any:
    """Load a private copy of the checked bytes, so that nothing can change them between the check and the load."""
    try:
        with tempfile.NamedTemporaryFile(prefix="magi-", suffix=".so") as file:
            file.write(binary)
            file.flush()
            return _import_file(file.name)
    except (OSError, ImportError) as error:  # the folder may be full, read-only or mounted noexec
        create = getattr(ctypes.CDLL(None), "memfd_create", None)  # conda's Python has none in `os`
        if create is None or (descriptor := create(LIBRARY_MODULE.encode(), _CLOSE_ON_EXEC)) < 0:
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
