"""Changing how an op is compiled, for the length of a `with` block."""

from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from torch._inductor import decomposition, lowering
from torch.fx.experimental.proxy_tensor import get_proxy_mode

from magi_compiler._torch.patches import undone, updated


@contextmanager
def overriding(ours: Mapping[Any, Callable[..., Any]], only_as_called: bool = False) -> Iterator[None]:
    """Put these decompositions ahead of Inductor's. Where one returns `NotImplemented`, the op is treated as before.

    With `only_as_called`, they serve the program's own calls, and not those that another op decomposes into. They may
    then call their own op.
    """

    def chained(first: Callable[..., Any], second: Callable[..., Any] | None) -> Callable[..., Any]:
        def decomposed(*args: Any, **kwargs: Any) -> Any:
            is_skipped = only_as_called and getattr(get_proxy_mode(), "decomp_layers", 0) != 1
            result = NotImplemented if is_skipped else first(*args, **kwargs)
            return second(*args, **kwargs) if result is NotImplemented and second is not None else result

        return decomposed

    table = decomposition.decompositions
    with updated(table, {op: chained(each, table.get(op)) for op, each in ours.items()}):
        yield


@contextmanager
def in_aten(ops: Collection[Any]) -> Iterator[None]:
    """Have the generated code call ATen's kernels for these ops."""
    calls = {op: lowering.fallback_handler(op, add_to_fallback_set=False) for op in ops}
    with updated(decomposition.decompositions, dict.fromkeys(ops)), updated(lowering.lowerings, calls):
        yield


@contextmanager
def python_kernels(op: Any, kernels: dict[Any, Any]) -> Iterator[None]:
    """Replace, by dispatch key, the Python kernels that decompose an op before Inductor sees it. None removes one."""
    with undone(op._dispatch_cache.clear), updated(op.py_kernels, kernels):
        op._dispatch_cache.clear()
        yield
