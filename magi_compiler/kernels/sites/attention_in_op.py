"""Using our attention kernel for the `scaled_dot_product_attention` calls inside a custom op between pieces.

The op's own function runs unchanged, under a torch function mode that intercepts those calls and passes on all others.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from magi_compiler._torch import library, state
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

# The mode and its checks cost up to 100 microseconds, which less attention than this does not repay.
_LEAST_WORK = 2**22  # the multiplications of queries by keys
_READING_WORK = 8  # reading the keys takes ATen as long as this many more queries would


def served(call: Callable[..., Any], libraries: Libraries, tuner: Tuner) -> Callable[..., Any]:
    """Wrap an op's function to intercept its attention calls, except at sizes where none has used our kernel."""
    if library.is_op(call):  # as in training. A mode around the op would be off by the time that its kernel runs
        return library.with_wrapped_kernel(call, served(_call_kernel, libraries, tuner))
    choices = _Choices(libraries, tuner)
    idle: set[int] = set()  # by the bit length of the number of elements in the arguments

    def serve(*args: Any, **kwargs: Any) -> Any:
        elements = 0
        for each in args:
            if type(each) is Tensor:
                elements += each.numel()
        if elements.bit_length() in idle:
            return call(*args, **kwargs)
        with _Serving(choices) as mode:
            result = call(*args, **kwargs)
        if not mode.has_served:
            idle.add(elements.bit_length())
        return result

    return serve


def _call_kernel(kernel: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    return kernel(*args, **kwargs)


class _Serving(TorchFunctionMode):
    def __init__(self, choices: "_Choices") -> None:
        super().__init__()
        self._choices, self.has_served = choices, False

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is state.ATTENTION and not torch.compiler.is_compiling():
            given = named(args, kwargs or {})
            if has_plain_options(given) and (kernel := self._choices.kernel_for(given)) is not None:
                self.has_served = True
                return kernel(*map(given.get, OPERANDS))
        return function(*args, **(kwargs or {}))


class _Choice(NamedTuple):
    """A kernel, with native checks that a call is like the one for which it was chosen."""

    kernel: NativeFunction
    options: tuple[Any, ...]
    has_same_tensors: Callable[..., bool]  # their dispatch keys show this thread's dispatch modes and tracing too
    has_same_state: Callable[[], bool]


class _Choices:
    """Finds our kernel for a call, if autotuning chose it. Layers repeat calls, so the latest choice is tried first."""

    def __init__(self, libraries: Libraries, tuner: Tuner) -> None:
        # A site takes its dtypes to be fixed, so each combination of them has its own.
        self._site = functools.lru_cache(64)(lambda options, *dtypes: AttentionSite(options, libraries, tuner))
        self._latest: _Choice | None = None

    def kernel_for(self, given: dict[str, Any]) -> NativeFunction | None:
        if not torch.backends.cuda.flash_sdp_enabled() or state.is_transforming():
            return None
        operands: list[Any] = list(map(given.get, OPERANDS))
        tensors = operands[:3] if operands[3] is None else operands
        options = (given.get("is_causal", False), given.get("scale"), given.get("enable_gqa"), len(tensors))
        latest = self._latest
        if latest and latest.options == options and latest.has_same_state() and latest.has_same_tensors(*tensors):
            return latest.kernel
        if not (_is_plain_state() and _has_plain_operands(given, *operands)):
            return None
        site = self._site(options_for(order_of(operands[0]), *options[:2]), *(each.dtype for each in tensors))
        kernel = site.function_for(*operands)
        if not isinstance(kernel, NativeFunction):
            return None
        checker = state.tensor_checker(tensors, [each.shape for each in tensors], [each.stride() for each in tensors])
        self._latest = _Choice(kernel, options, checker, state.state_checker())
        return kernel


def _is_plain_state() -> bool:
    """Whether grad, autocast, determinism, modes and transforms are all off. The op may have turned one on."""
    is_special = torch.is_grad_enabled() or torch.is_autocast_enabled("cpu") or state.interceptor() is not None
    return not (is_special or torch.are_deterministic_algorithms_enabled())


def _has_plain_operands(given: dict[str, Any], q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> bool:
    """Whether the operands are large enough to pay off, and eager would give them to its flash attention."""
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
