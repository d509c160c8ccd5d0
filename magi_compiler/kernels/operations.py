"""The operations that kernels compute. Each is a record of what is known of the operands at one call site.

A record's `device` is the type of the device that holds the operands, such as "cpu" or "cuda".
"""

import functools
import json
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from magi_compiler.integrations.torchao import Scheme
from magi_compiler.kernels import constants

Layout = Literal["rows", "columns", "other"]  # row-major, column-major, or not dense

# The reference implementation of each epilogue. Some overwrite their argument.
EPILOGUES: dict[str, Callable[[Tensor], Tensor]] = {
    "none": lambda x: x,
    "relu": torch.relu_,
    "gelu": F.gelu,
    "gelu_tanh": functools.partial(F.gelu, approximate="tanh"),
    "silu": functools.partial(F.silu, inplace=True),
    "relu6": functools.partial(F.relu6, inplace=True),
    "hardswish": functools.partial(F.hardswish, inplace=True),
}
EPILOGUE_NUMBERS = constants.enum("Activation")
MAX_SIBLINGS = constants.number("MAX_SIBLINGS")
MAX_PROJECTIONS = 3  # the weights that one launch on a GPU takes


class Gemm(NamedTuple):
    """`epilogue(x @ weight.T + bias)`, where `x` is m by k and `weight` is n by k.

    A kernel's function is called as `function(x, weight, bias)`, and returns a new row-major matrix. It must take any
    m, including 0, and a bias that is either None or a dense vector.
    """

    dtype: torch.dtype
    n: int
    k: int
    weight: Layout
    epilogue: str = "none"
    x: Layout = "rows"
    out: Layout = "rows"  # of the matrix that a training piece wants the result in
    has_strided_bias: bool = False
    device: str = "cpu"

    @classmethod
    def of_linear(cls, weight: Tensor, bias: Tensor | None, epilogue: str) -> "Gemm":
        n, k = weight.shape
        is_strided = bias is not None and (bias.stride() != (1,) or bias.is_neg())
        return cls(
            weight.dtype, n, k, layout_of(weight), epilogue, has_strided_bias=is_strided, device=weight.device.type
        )

    @property
    def is_plain(self) -> bool:
        """Whether the operands are fit for a kernel that reads memory directly."""
        return not self.has_strided_bias and "other" not in (self.x, self.weight, self.out)


class Projections(NamedTuple):
    """Linear layers that share their input, on a GPU: `epilogue(rms_norm(x, norm) @ weight.T + bias)` for each.

    A kernel's function is called as `function(x, norm, weights, biases, gate, residual)`, where the lists have an item
    for each layer, and all but x and the weights may be None. It returns a list of new row-major matrices or, if there
    is only one, that matrix times the gate plus the residual. It must take any number of rows, including 0.
    """

    dtype: torch.dtype
    rows: int  # that it is tuned for
    k: int
    widths: tuple[int, ...]
    epilogues: tuple[str, ...]
    has_biases: tuple[bool, ...]
    is_product: bool = False  # whether the results of two layers are multiplied, as in SwiGLU
    has_gate: bool = False
    has_residual: bool = False
    epsilon: float | None = None  # of the norm, if there is one
    is_plain: bool = True  # whether the weights, the biases and the norm's weight are contiguous
    device: str = "cuda"

    @property
    def result_widths(self) -> tuple[int, ...]:
        return self.widths[:1] if self.is_product else self.widths


class QuantisedLayer(NamedTuple):
    n: int
    k: int
    groups: int  # in each row of the weight
    scales_dtype: torch.dtype
    epilogue: str


class QuantisedGemm(NamedTuple):
    """`epilogue(quantised.linear(x, ...)) * gate + residual`, for each of some layers that share x.

    A kernel's function is called as `function(x, data, scales, zeros, biases, gate, residual)`, where the four lists
    have an item for each layer, and returns a new row-major matrix, or a list of them if there are several layers.
    Only a single layer may have a gate or a residual.
    """

    scheme: Scheme
    dtype: torch.dtype
    layers: tuple[QuantisedLayer, ...]
    is_plain: bool  # whether all the tensors in the lists are contiguous
    device: str = "cpu"

    @classmethod
    def of(cls, scheme: Any, dtype: torch.dtype, epilogues: Sequence[str], *lists: Sequence[Any]) -> "QuantisedGemm":
        layers = []
        for data, scales, epilogue in zip(*lists[:2], epilogues, strict=True):
            n, width = data.shape
            k, groups = (2 * width, scales.shape[0]) if scheme == "int4" else (width, scales.shape[1])
            layers.append(QuantisedLayer(n, k, groups, scales.dtype, epilogue))
        given = [each for tensors in lists for each in tensors if each is not None]
        is_plain = all(each.is_contiguous() and not each.is_neg() for each in given)
        return cls(scheme, dtype, tuple(layers), is_plain, given[0].device.type)


class ConvolutionOptions(NamedTuple):
    """The constant options of a convolution and its epilogue. Each tuple has a number for each spatial dim."""

    stride: tuple[int, ...]
    padding: tuple[int, ...]
    dilation: tuple[int, ...]
    epsilon: float = 0.0  # of the batch norm
    activation: str = "none"
    allows_winograd: bool = True
    margins: Sequence[Sequence[int]] = ()  # on the CPU, the zeros before and after each dim besides `padding`, if any
    has_wide_statistics: bool = False  # whether the batch norm's vectors are float32 beside bfloat16, as under autocast
    output_padding: Sequence[int] = ()  # of a transposed convolution, and empty for any other

    @property
    def is_transposed(self) -> bool:
        return bool(self.output_padding)

    def to_text(self) -> str:
        return json.dumps(self)

    @classmethod
    def from_text(cls, text: str) -> "ConvolutionOptions":
        stride, padding, dilation, *others = json.loads(text)
        return cls(tuple(stride), tuple(padding), tuple(dilation), *others)

    def with_margins(self, x_shape: Sequence[int]) -> tuple[int, ...]:
        added = [0, *map(sum, self.margins), 0] if self.margins else [0] * len(x_shape)
        return tuple(size + more for size, more in zip(x_shape, added, strict=True))

    def result_shape(self, x_shape: Sequence[int], weight_shape: Sequence[int]) -> tuple[int, ...]:
        sizes = self.with_margins(x_shape)[1:-1]
        dims = zip(weight_shape[2:], self.padding, self.dilation, strict=True)
        lost = [gap * (taps - 1) - 2 * pad for taps, pad, gap in dims]  # by a window that moves by 1
        steps = zip(sizes, self.stride, lost, self.output_padding or [0] * len(sizes), strict=True)
        if self.is_transposed:
            sides = [(size - 1) * stride + 1 + gained + more for size, stride, gained, more in steps]
        else:
            sides = [(size - 1 - fewer) // stride + 1 for size, stride, fewer, _ in steps]
        return x_shape[0], *sides, weight_shape[0]


class FusedConvolution(NamedTuple):
    """`activation(batch_norm(convolution(x, weight, bias)) + residual)`.

    A kernel's function is called as `function(x, weight, bias, mean, variance, scale, shift, residual)`, where all but
    the first two may be None. In x, the residual and the new, contiguous result, the channels are the last dim.
    On a GPU they all are None and there is no activation, since Inductor fuses those steps with what follows.

    A transposed convolution has one group or is depthwise, and its weight too is viewed with the filters in dim 0.
    """

    dtype: torch.dtype
    x_shape: tuple[int, ...]
    weight_shape: tuple[int, ...]
    weight_strides: tuple[int, ...]
    options: ConvolutionOptions
    device: str = "cpu"

    @property
    def is_plain(self) -> bool:
        """Whether neither operand is empty."""
        return all(self.x_shape) and all(self.weight_shape)

    @property
    def result_shape(self) -> tuple[int, ...]:
        return self.options.result_shape(self.x_shape, self.weight_shape)

    @property
    def groups(self) -> int:
        return self.x_shape[-1] // self.weight_shape[1]

    @property
    def is_usual(self) -> bool:
        """Whether oneDNN is safe to use: the window fits in x, no window lies in the padding alone, no single tap is
        dilated, and the channels fill a vector.

        Otherwise some of oneDNN's kernels for channels-last images read stray memory, even when ATen calls them.
        """
        filters, channels = self.weight_shape[:2]
        is_depthwise = channels == 1 and self.groups == filters
        if (filters if is_depthwise else channels) < 16:
            return False
        dims = zip(self.x_shape[1:-1], self.weight_shape[2:], self.options.padding, self.options.dilation, strict=True)
        return all(padding <= gap * (taps - 1) < size and (taps > 1 or gap == 1) for size, taps, padding, gap in dims)

    @property
    def geometry(self) -> tuple[Any, ...]:
        """The arguments of `torch.convolution` that follow the bias."""
        options = self.options
        added = options.output_padding or (0,) * len(options.stride)
        return options.stride, options.padding, options.dilation, options.is_transposed, added, self.groups


class Attention(NamedTuple):
    """`scaled_dot_product_attention` with no dropout, where k and v may have fewer heads than q.

    A kernel's function is called as `function(q, k, v, mask)`, and must take any sizes and strides. It returns a new
    dense tensor, whose dims lie in memory in `order`.
    """

    dtype: torch.dtype
    mask_dtype: torch.dtype | None
    order: tuple[int, ...]  # from the outermost to the innermost
    is_causal: bool
    scale: float | None
    device: str = "cpu"

    @property
    def is_plain(self) -> bool:
        return len(self.order) <= 4 and self.order[-1] == len(self.order) - 1

    def layout(self, q: Tensor, v: Tensor) -> tuple[list[int], list[int]]:
        """The sizes and strides of the result."""
        sizes = [*q.shape[:-1], v.size(-1)]
        return sizes, dense_strides(sizes, self.order)


class GpuAttention(NamedTuple):
    """Attention in inference on a GPU, where each operand has four dims."""

    attention: Attention
    widths: tuple[int, int]  # of a head of k, and of v
    queries: int  # the start of their class of sizes
    false_bias: float  # what eager adds to a score where a boolean mask is False
    capability: int = 90  # the GPU's architecture, such as 90 for sm_90
    backend: int = 0  # eager's kernel, as the value of an `SDPBackend`
    group: int = 1  # the heads of q that share one of k
    device: str = "cuda"

    @property
    def is_plain(self) -> bool:
        return self.attention.is_plain


class GpuAttentionForward(GpuAttention):
    """The same in training, with a mask. The function also gives each row's logsumexp, contiguous."""


class GpuAttentionBackward(GpuAttention):
    """Its backward: `function(q, k, v, mask, gradient, result, logsumexp)` gives q, k and v's gradients."""


class AttentionForward(NamedTuple):
    """Attention in training, on four dims. The function also gives the logsumexp of each row, in ATen's layout."""

    attention: Attention

    @property
    def is_plain(self) -> bool:
        return self.attention.is_plain

    @property
    def device(self) -> str:
        return self.attention.device


class AttentionBackward(NamedTuple):
    """Attention's backward: `function(q, k, v, mask, gradient, result, logsumexp)` gives q, k and v's gradients."""

    attention: Attention

    @property
    def is_plain(self) -> bool:
        return self.attention.is_plain

    @property
    def device(self) -> str:
        return self.attention.device


def dense_strides(sizes: Sequence[int], order: Sequence[int]) -> list[int]:
    strides, stride = [0] * len(sizes), 1
    for dim in reversed(order):
        strides[dim] = stride
        stride = stride * sizes[dim]
    return strides


class NormInputs(NamedTuple):
    """What a norm's kernel for a GPU is bound to: x, whose last dim is the channels, a weight, a bias and an offset."""

    shape: tuple[int, ...]  # of x
    dtypes: tuple[Any, ...]  # of all four, with None for an absent one
    offset_stride: int  # from one image's row to the next
    is_plain: bool  # whether all are contiguous, and x is not empty

    @classmethod
    def of(cls, x: Tensor, weight: Tensor | None, bias: Tensor | None, offset: Tensor | None) -> "NormInputs":
        tensors = (x, weight, bias, offset)
        dtypes = tuple(None if each is None else each.dtype for each in tensors)
        is_plain = x.numel() > 0 and all(each is None or each.is_contiguous() for each in tensors)
        return cls(tuple(x.shape), dtypes, x.size(-1) if offset is not None and len(offset) > 1 else 0, is_plain)


class GroupNorm(NamedTuple):
    """`activation(group_norm(x + offset, groups, weight, bias, epsilon))`.

    A kernel's function is called as `function(x, weight, bias, offset)`, where the last three may be None. In x and in
    the new, contiguous result, the channels are the last dim. The offset has one row of them, or one for each image.
    """

    dtype: torch.dtype
    groups: int
    epsilon: float
    activation: str
    device: str = "cpu"
    inputs: NormInputs | None = None  # on a GPU. A kernel for the CPU takes any

    @property
    def is_plain(self) -> bool:
        return True


class ChannelNormOptions(NamedTuple):
    """The constant options of a `ChannelNorm`."""

    epsilon: float
    scale: float = 1.0
    activation: str = "none"
    zero_frames: int = 0
    last_frames: int = 0
    last_order: Sequence[int] = ()  # of the dims of those frames in memory, if there are any

    def to_text(self) -> str:
        return json.dumps(self)

    @classmethod
    def from_text(cls, text: str) -> "ChannelNormOptions":
        return cls(*json.loads(text))

    def result_layouts(self, x_shape: Sequence[int], old_frames: int) -> list[tuple[tuple[int, ...], tuple[int, ...]]]:
        """The sizes and strides of the two results."""
        (images, frames, *sides, channels), row_major = x_shape, range(len(x_shape))
        whole = (images, self.zero_frames + old_frames + frames, *sides, channels)
        last = (images, channels, self.last_frames, *sides)
        orders = ((whole, row_major), (last, self.last_order or row_major))
        return [(sizes, tuple(dense_strides(sizes, order))) for sizes, order in orders]


class ChannelNorm(NamedTuple):
    """`y = activation(normalize(x + offset, dim=-1) * scale * weight + bias)`, on a GPU.

    A kernel's function is called as `function(x, weight, bias, offset, old)`, where all but x may be None. The offset
    is as for `GroupNorm`. The function returns two new tensors, in the layouts of `options.result_layouts`:

    - Frames of zeros, the old frames and those of y, in that order along dim 1. As in x, the channels are the last dim.
    - The last frames of y. As in the old frames, the channels are dim 1.
    """

    inputs: NormInputs
    old_frames: int
    old_strides: tuple[int, ...] | None
    options: ChannelNormOptions
    device: str = "cuda"

    @classmethod
    def of(cls, options: ChannelNormOptions, *operands: Any) -> "ChannelNorm":
        *others, old = operands
        old_frames, old_strides = (0, None) if old is None else (old.size(2), old.stride())
        return cls(NormInputs.of(*others), old_frames, old_strides, options)

    @property
    def is_plain(self) -> bool:
        return self.inputs.is_plain


def layout_of(matrix: Tensor) -> Layout:
    """Classify a matrix's layout. Strides of size-1 dims count, as oneDNN uses them; a negative view is "other"."""
    (rows, columns), strides = matrix.shape, matrix.stride()
    if matrix.is_neg():
        return "other"
    return "rows" if strides == (columns, 1) else "columns" if strides == (1, rows) else "other"
