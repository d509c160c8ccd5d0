"""Triton kernels that traced code launches. Dynamo's graph names them by their place in a table of this process."""

import sys
from typing import Any

from magi_compiler._torch.names import name_in

LAUNCH = name_in("torch._higher_order_ops.triton_kernel_wrap", "triton_kernel_wrapper_mutation")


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
