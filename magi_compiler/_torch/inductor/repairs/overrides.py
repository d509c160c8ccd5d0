"""Helpers for patching how Inductor compiles an op: by a decomposition of ours, or by falling back to ATen."""

import functools
from collections.abc import Callable, Collection, Mapping
from typing import Any

from torch._inductor import decomposition, lowering
from torch.fx.experimental.proxy_tensor import get_proxy_mode

from magi_compiler._torch.patches import Patches, Put, Wrap


def decomposed(ours: Mapping[Any, Callable[..., Any]], only_as_called: bool = False) -> Patches:
    """Put these decompositions ahead of Inductor's. Where one returns `NotImplemented`, the op is treated as before.

    With `only_as_called`, they serve the model's own calls, and not those that another op decomposes into. They may
    then call their own op.
    """

    def decompose(first: Callable[..., Any], original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        is_skipped = only_as_called and getattr(get_proxy_mode(), "decomp_layers", 0) != 1
        result = NotImplemented if is_skipped else first(*args, **kwargs)
        return original(*args, **kwargs) if result is NotImplemented else result

    for op, each in ours.items():
        yield _decomposition(op, functools.partial(decompose, each))


def in_aten(ops: Collection[Any], condition: Callable[..., bool] = lambda *args, **kwargs: True) -> Patches:
    """Have the generated code call ATen's kernels for these ops. Calls that fail the condition stay decomposed."""

    def decompose(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        return NotImplemented if condition(*args, **kwargs) else original(*args, **kwargs)

    for op in ops:
        yield _decomposition(op, decompose)
        yield Put(lowering.lowerings, op, lowering.fallback_handler(op, add_to_fallback_set=False))


def in_aten_if(op: Any, condition: Callable[..., bool]) -> Wrap:
    """Have the generated code call ATen's kernel where the condition holds of the op's lowered arguments."""

    def lowered(lower: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if condition(*args, **kwargs):
            lower = lowering.fallback_handler(op, add_to_fallback_set=False)
        return lower(*args, **kwargs)

    return Wrap(lowering.lowerings, op, lowered)


def _decomposition(op: Any, hook: Callable[..., Any]) -> Wrap:
    return Wrap(decomposition.decompositions, op, hook, _declined, decomposition.fast_random_decomps.cache_clear)


def _declined(*args: Any, **kwargs: Any) -> Any:
    return NotImplemented
