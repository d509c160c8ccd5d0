"""Serving the calls of `scaled_dot_product_attention` that a custom op makes while it runs between pieces.

The op's own function runs as ever, under a torch function mode that answers those calls and passes on all others.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from magi_compiler._torch import state
from magi_compiler.kernels.autotune import Tuner
from magi_compiler.kernels.native import NativeFunction
from magi_compiler.kernels.registry import Libraries
from magi_compiler.kernels.sites.attention import (
    OPERANDS,
    AttentionSite,
    has_plain_options,
    named,
    options_for,
    order_of,
)

# The mode and its checks cost some tens of microseconds, which less attention than this does not repay.
_LEAST_WORK = 2**22  # the multiplications of queries by keys
_READING_WORK = 8  # reading the keys takes ATen as long as this many more queries would


class ServedOp:
    """Stands for the function by which the glue calls an op. At sizes where it served nothing, it stays out."""

    def __init__(self, call: Callable[..., Any], libraries: Libraries, tuner: Tuner) -> None:
        self._call = call
        self._idle: set[int] = set()  # the bit lengths of the number of elements in the arguments
        self._site = functools.lru_cache(64)(lambda *options: AttentionSite(options_for(*options), libraries, tuner))

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        elements = 0
        for each in args:
            if isinstance(each, Tensor):
                elements += each.numel()
        if elements.bit_length() in self._idle:
            return self._call(*args, **kwargs)
        with _Serving(self._site) as mode:
            result = self._call(*args, **kwargs)
        if not mode.has_served:
            self._idle.add(elements.bit_length())
        return result


class _Serving(TorchFunctionMode):
    def __init__(self, site: Callable[..., AttentionSite]) -> None:
        super().__init__()
        self._site, self.has_served = site, False

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is state.ATTENTION and not torch.compiler.is_compiling():
            given = named(args, kwargs or {})
            operands: list[Any] = list(map(given.get, OPERANDS))
            if has_plain_options(given) and _is_plain_state() and _has_plain_operands(given, *operands):
                site = self._site(order_of(operands[0]), given.get("is_causal", False), given.get("scale"))
                if isinstance(winner := site.function_for(*operands), NativeFunction):
                    self.has_served = True
                    return winner(*operands)
        return function(*args, **(kwargs or {}))


def _is_plain_state() -> bool:
    """The op's function may have changed what the guards checked."""
    is_special = torch.is_grad_enabled() or torch.is_autocast_enabled("cpu") or state.interceptor() is not None
    return not (is_special or torch.are_deterministic_algorithms_enabled()) and torch.backends.cuda.flash_sdp_enabled()


def _has_plain_operands(given: dict[str, Any], q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> bool:
    """Whether they are enough work, and eager would give them to its flash attention."""
    tensors = (q, k, v) if mask is None else (q, k, v, mask)
    if not all(type(each) is Tensor and state.tensor_kind(each) == "CPU" for each in tensors):
        return False
    return (
        q.dim() == k.dim() == 4
        and q.size(0) * q.size(1) * (q.size(2) + _READING_WORK) * q.size(3) * k.size(2) >= _LEAST_WORK
        and k.shape == v.shape
        and (q.size(0), q.size(3)) == (k.size(0), k.size(3))
        and (q.size(1) == k.size(1) or given.get("enable_gqa") is True)
        and q.dtype == k.dtype == v.dtype
        and q.stride(3) == k.stride(3) == v.stride(3) == 1
        and all(q.stride())
        and (mask is None or (mask.dim() in (2, 4) and mask.dtype in (torch.bool, q.dtype)))
    )
