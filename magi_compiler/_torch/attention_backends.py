"""Asking which GPU kernel eager's `scaled_dot_product_attention` would choose, and how that kernel reads a mask."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.backends.cuda import SDPAParams, SDPBackend, can_use_cudnn_attention, can_use_efficient_attention
from torch.nn import functional as F

from magi_compiler._torch.versions import private, release

_CHOOSE = private("_fused_sdp_choice")
FLASH = private("_scaled_dot_product_flash_attention")  # its causal mask ends, not starts, at the corner
CUDNN, EFFICIENT, MATH = SDPBackend.CUDNN_ATTENTION.value, SDPBackend.EFFICIENT_ATTENTION.value, SDPBackend.MATH.value
_CUDNN_FORWARD, _CUDNN_BACKWARD, _EFFICIENT_FORWARD, _EFFICIENT_BACKWARD = (
    private(f"ops.aten._scaled_dot_product_{kind}_attention{direction}.default")
    for kind in ("cudnn", "efficient")
    for direction in ("", "_backward")
)
BIASED = {_CUDNN_FORWARD: CUDNN, _EFFICIENT_FORWARD: EFFICIENT}  # the ops that take a mask
_FIRST_SOUND_CUDNN = 91501
_LOGSUMEXP_STEP = 32  # efficient attention pads the queries of its logsumexp to a multiple of this


def backend_for(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, is_causal: bool) -> int:
    """The `SDPBackend` value that eager would choose for these operands. k and v may have fewer heads than q."""
    return _CHOOSE(q, k, v, mask, 0.0, is_causal, enable_gqa=q.size(1) != k.size(1))  # type: ignore[no-any-return]


def is_enabled(backend: int) -> bool:
    """Whether cuDNN or efficient attention may be chosen. Like torch, this avoids a fault of cuDNN's before 9.15.1."""
    if backend == EFFICIENT:
        return bool(torch.backends.cuda.mem_efficient_sdp_enabled())
    return torch.backends.cuda.cudnn_sdp_enabled() and (torch.backends.cudnn.version() or 0) >= _FIRST_SOUND_CUDNN


def unmasked(backend: int, q: Tensor, k: Tensor, v: Tensor, is_causal: bool, scale: float | None) -> Tensor | None:
    """Run cuDNN or efficient attention with no mask. Returns None if torch would not give it these operands."""
    can_use = can_use_cudnn_attention if backend == CUDNN else can_use_efficient_attention
    if not can_use(SDPAParams(q, k, v, None, 0.0, is_causal, q.size(1) != k.size(1))):
        return None
    op = _CUDNN_FORWARD if backend == CUDNN else _EFFICIENT_FORWARD
    return op(q, k, v, None, False, 0.0, is_causal, scale=scale)[0]  # type: ignore[no-any-return]


def false_bias(backend: int, dtype: torch.dtype) -> float:
    """The bias that a backend adds to a score where the mask is False. If finite, an all-False row sees every key."""
    if backend != CUDNN or release() >= (2, 12):
        return -math.inf
    return -65536.0 if dtype is torch.bfloat16 else -65504.0  # the same number, rounded


def hiding_bias(backend: int) -> float:
    """The highest bias that counts as -inf. Efficient attention multiplies it by log2(e), which may overflow."""
    return torch.finfo(torch.float32).min * math.log(2) if backend == EFFICIENT else -math.inf


def forward(backend: int, q: Tensor, k: Tensor, v: Tensor, bias: Tensor, scale: float | None) -> tuple[Tensor, Tensor]:
    """Run cuDNN or efficient attention with a bias. Returns the result and each row's logsumexp, with 0 for -inf."""
    op = _CUDNN_FORWARD if backend == CUDNN else _EFFICIENT_FORWARD
    result, logsumexp, *_ = op(q, k, v, bias, True, scale=scale)
    return result, logsumexp.flatten(2)[..., : q.size(2)].nan_to_num(math.nan, math.inf, 0)


def backward(backend: int, operands: Sequence[Tensor], kept: Sequence[Tensor], scale: float | None) -> Sequence[Tensor]:
    """The gradients of q, k and v. `operands` is (q, k, v, bias), and `kept` is (gradient, result, logsumexp)."""
    (q, k, v, bias), (gradient, result, logsumexp) = operands, kept
    seeds = [q.new_empty((), dtype=torch.int64)] * 2  # only dropout reads them
    if backend == CUDNN:
        given = (gradient, q, k, v, result, logsumexp[..., None], *seeds, bias, None, None, q.size(2), k.size(2))
        return _CUDNN_BACKWARD(*given, 0.0, False, scale=scale)  # type: ignore[no-any-return]
    logsumexp = F.pad(logsumexp, (0, -q.size(2) % _LOGSUMEXP_STEP), value=math.inf)
    tensors, wanted = (gradient, q, k, v, bias, result, logsumexp, *seeds), [True, True, True, False]
    return _EFFICIENT_BACKWARD(*tensors, 0.0, wanted, scale=scale)[:3]  # type: ignore[no-any-return]
