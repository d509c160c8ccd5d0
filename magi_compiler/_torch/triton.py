"""Compiling our own Triton kernels, and reading those that traced code launches.

Dynamo's graph names the latter by their place in a table of this process.
"""

import importlib
import sys
import threading
from collections.abc import Mapping
from typing import Any

from magi_compiler._torch.cuda_launch import Cubin
from magi_compiler._torch.names import name_in

LAUNCH = name_in("torch._higher_order_ops.triton_kernel_wrap", "triton_kernel_wrapper_mutation")
_TYPE_LETTERS = {"i32": "i", "i64": "l", "fp32": "f", "fp64": "d"}  # as torch's launcher knows them
_SCRATCH_SIZES = ("global_scratch_size", "profile_scratch_size")  # each stands for a pointer after the arguments
_importing = threading.Lock()  # Triton's modules import each other in circles, which two threads must not enter at once


def compile_kernel(
    module: str,
    name: str,
    types: Mapping[str, str],
    constants: Mapping[str, Any],
    warps: int,
    stages: int,
    registers: int | None,
    capability: int,
) -> Cubin:
    """Compile a module's `triton.jit` function, with no GPU and no C compiler. See `Build` for the arguments."""
    with _importing:
        import triton
        from triton.backends.compiler import GPUTarget

        function = getattr(importlib.import_module(module), name)
    if [each for each in function.arg_names if each not in constants] != list(types):
        raise TypeError(f"{name} takes {function.arg_names}, but was given {list(types)} and {list(constants)}.")
    signature, hints = {}, {}
    for position, parameter in enumerate(function.arg_names):
        signature[parameter], _, divisor = types.get(parameter, "constexpr").partition(":")
        if divisor:
            hints[(position,)] = [["tt.divisibility", int(divisor)]]
    source = triton.compiler.ASTSource(function, signature, dict(constants), hints)
    options = {"num_warps": warps, "num_stages": stages, "maxnreg": registers}
    compiled = triton.compile(source, GPUTarget("cuda", capability, 32), options)
    metadata = compiled.metadata
    scratch = [getattr(metadata, each) for each in _SCRATCH_SIZES if hasattr(metadata, each)]
    if any(scratch):
        raise NotImplementedError(f"{name} needs scratch memory, which torch's launcher cannot give it.")
    letters = "".join("O" if signature[each][0] == "*" else _TYPE_LETTERS[signature[each]] for each in types)
    return Cubin(compiled.asm["cubin"], metadata.name, metadata.num_warps, metadata.shared, letters, len(scratch))


def is_kernel(value: Any) -> bool:
    return isinstance(value, getattr(sys.modules.get("triton.runtime.jit"), "KernelInterface", ()))


def function_of(kernel: Any) -> Any:
    """The Python function under `jit`, `autotune` and `heuristics`."""
    return function_of(kernel.fn) if is_kernel(kernel) else kernel


def parts_of(kernel: Any) -> list[Any]:
    """The attributes that determine a kernel's code, without the caches that fill as it runs."""
    configs = [str(each) for each in getattr(kernel, "configs", ())]
    return [
        kernel.fn,
        configs,
        *(getattr(kernel, name, None) for name in ("src", "keys", "values", "reset_to_zero", "restore_value")),
    ]


def _table() -> Any:
    from torch._higher_order_ops.triton_kernel_wrap import kernel_side_table

    return kernel_side_table


def kernel_at(index: int) -> Any:
    return _table().get_kernel(index)


def constants_at(index: int) -> dict[str, Any]:
    return dict(_table().get_constant_args(index))


def index_of_kernel(kernel: Any) -> int:
    return int(_table().add_kernel(kernel))


def index_of_constants(constants: dict[str, Any]) -> int:
    return int(_table().add_constant_args(constants))
