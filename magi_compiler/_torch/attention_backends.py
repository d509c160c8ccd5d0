"""Which of its kernels eager's `scaled_dot_product_attention` takes on a GPU, and how that one reads a boolean mask."""

import math

from torch import Tensor
from torch.backends.cuda import SDPBackend

from magi_compiler._torch.versions import private, release

_CHOOSE = private("_fused_sdp_choice")
CUDNN, MATH = SDPBackend.CUDNN_ATTENTION.value, SDPBackend.MATH.value


def backend_for(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, is_causal: bool) -> int:
    """The kernel for these operands, of which k and v may have fewer heads than q."""
    return _CHOOSE(q, k, v, mask, 0.0, is_causal, enable_gqa=q.size(1) != k.size(1))  # type: ignore[no-any-return]


def false_bias(backend: int) -> float:
    """What is added to a score where the mask is False. If it is finite, a row that is all False sees every key."""
    return -65504.0 if backend == CUDNN and release() < (2, 12) else -math.inf
