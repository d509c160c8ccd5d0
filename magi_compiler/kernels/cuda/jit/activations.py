"""The activations of `operations.EPILOGUES`, on float32 values."""

import triton
import triton.language as tl


@triton.jit
def _clamped(x, low, high):
    return tl.where(x < low, low, tl.where(x > high, high, x))  # unlike `tl.clamp`, it keeps a NaN


@triton.jit
def activate(x, NAME: tl.constexpr):
    if NAME == "relu":
        x = tl.where(x < 0, 0.0, x)
    elif NAME == "relu6":
        x = _clamped(x, 0.0, 6.0)
    elif NAME == "hardswish":
        x = x * _clamped(x + 3, 0.0, 6.0) * (1 / 6)
    elif NAME == "silu":
        x = x / (1 + tl.exp(-x))
    elif NAME == "gelu":
        x = 0.5 * x * (1 + tl.erf(x * 0.7071067811865476))
    elif NAME == "gelu_tanh":
        x = x / (1 + tl.exp(-1.5957691216057308 * (x + 0.044715 * x * x * x)))
    else:
        tl.static_assert(NAME == "none")
    return x
