"""The private ops through which torch exposes oneDNN."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from magi_compiler._torch.names import names_in

_C: Any = torch._C
_LINEAR, _PACK = names_in("torch:ops.mkldnn", "_linear_pointwise", "_reorder_linear_weight")
_ADDRESS, _BYTES = names_in("torch:ops.mkldnn", "data_ptr", "_nbytes")
# The post-op and algorithm for each of our epilogues. ReLU is left out, because oneDNN's turns NaN into 0.
POST_OPS = {"none": ("none", ""), "gelu": ("gelu", "none"), "gelu_tanh": ("gelu", "tanh"), "silu": ("swish", "")}


def supports(dtype: torch.dtype) -> bool:
    if not (torch.backends.mkldnn.is_available() and _C._get_mkldnn_enabled()):
        return False
    return dtype is torch.float32 or (dtype is torch.bfloat16 and bool(torch.ops.mkldnn._is_mkldnn_bf16_supported()))


def linear_op() -> Callable[..., Tensor]:
    """The fused linear op: (x, weight, bias, post-op, scalars, algorithm)."""
    return _op(_LINEAR)


def pack_linear_weight(weight: Tensor) -> Tensor:
    return _op(_PACK)(weight, None)


def memory_of(packed: Tensor) -> tuple[int, int]:
    """The address and the size in bytes of a tensor in oneDNN's own layout."""
    return int(_op(_ADDRESS)(packed)), int(_op(_BYTES)(packed))


def _op(name: str) -> Callable[..., Tensor]:
    """The C++ function itself, which saves a Python frame on each call."""
    return getattr(torch.ops.mkldnn, name).default._op  # type: ignore[no-any-return]
