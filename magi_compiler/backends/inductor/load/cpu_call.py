"""Loading Inductor's code for CPU inference, which needs nothing but torch's core."""

import ctypes
import functools
import importlib.machinery
import importlib.util
import tempfile
from collections.abc import Callable, Mapping
from typing import Any

import torch

from magi_compiler._torch.generated import ALLOCATES, DATA_POINTER_FUNCTION, WRAPPER_NAMES
from magi_compiler.errors import CompileError
from magi_compiler.fingerprint.literals import from_source
from magi_compiler.kernels.autotune import Tuner
from magi_compiler.kernels.registry import Libraries
from magi_compiler.kernels.sites import site_class
from magi_compiler.runtime import memory, plan_runner
from magi_compiler.runtime.functions import PieceFunction, instantiate
from magi_compiler.runtime.plan import Plan
from magi_compiler.runtime.program import Artifact

LIBRARY_MODULE = "magi_kernels"
KERNEL_LIBRARY = "kernel library "  # prefix of the name of a kernel library among an artifact's files
_CLOSE_ON_EXEC = 1  # Linux's MFD_CLOEXEC

_kernels: dict[str, Callable[..., None]] = {}  # by the digest of their source and build flags
_addresses: dict[str, int] = {}  # of the kernels' entry points for native callers, by the same key


def load_call(artifact: Artifact, tuner: Tuner) -> PieceFunction:
    code = artifact.code
    load_libraries(artifact)
    scope = scope_of(artifact, code)
    libraries = kernel_libraries(artifact)
    sites = {name: site_class(kind)(options, libraries, tuner) for name, (kind, options) in code["sites"].items()}
    scope.update({name: site.run for name, site in sites.items()})
    if code["plan"] is None or plan_runner.native_runner() is None:
        return instantiate(code["source"], scope)
    twin = functools.cache(functools.partial(instantiate, code["source"], scope))
    addresses = {name: _addresses[key] for name, key in code["kernels"].items()}
    planned = plan_runner.load_plan(Plan.from_json(code["plan"]), scope, addresses, sites, lambda args: twin()(args))
    return instantiate(code["around_plan"], {**scope, "planned": planned}) if code["around_plan"] else planned


def scope_of(artifact: Artifact, call: Mapping[str, Any]) -> dict[str, Any]:
    """The globals of one of the artifact's generated functions. Its libraries must have been loaded."""
    scope = {**WRAPPER_NAMES, **{name: kernel(key) for name, key in call["kernels"].items()}}
    if artifact.code["reuses_memory"]:
        scope[ALLOCATES] = memory.recycler.empty
    for name, (file, layout) in call["constants"].items():
        dtype, sizes, strides = from_source(layout)
        storage = torch.UntypedStorage.from_buffer(artifact.files[file], dtype=torch.uint8)
        scope[name] = torch.empty(0, dtype=dtype, device="cpu").set_(storage, 0, sizes, strides)
    return scope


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


def load_libraries(artifact: Artifact) -> None:
    for number, keys in enumerate(artifact.code["libraries"]):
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
