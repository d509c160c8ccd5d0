"""The places in a CPU piece that multiply matrices. Each picks its kernel for each class of sizes."""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from magi_compiler._torch import generated
from magi_compiler.kernels import packed_weights
from magi_compiler.kernels.autotune import Tuner, probe

_MEASURED_ROWS = 512  # more rows than this rank the kernels the same
_REMEMBERED_GEOMETRIES = 1024  # for each convolution
_Kernel = Callable[[Tensor, Any, Any], Tensor]  # (rows, weight, bias)


@dataclass(frozen=True)
class _Activation:
    number: int  # in gemm.cpp
    onednn: tuple[str, str] | None  # its post-op and algorithm
    function: Callable[[Tensor], Tensor]


ACTIVATIONS = {
    "none": _Activation(0, ("none", ""), lambda x: x),
    "relu": _Activation(1, None, torch.relu_),  # oneDNN's would turn NaN into 0
    "gelu": _Activation(2, ("gelu", "none"), F.gelu),
    "gelu_tanh": _Activation(3, ("gelu", "tanh"), functools.partial(F.gelu, approximate="tanh")),
    "silu": _Activation(4, ("swish", ""), functools.partial(F.silu, inplace=True)),
}


def linear_kernels(weight: Tensor, bias: Tensor | None, activation: str, library: Any) -> dict[str, _Kernel]:
    """Every kernel that can take weights like this one. ATen's comes first."""
    act = ACTIVATIONS[activation]
    found: dict[str, _Kernel] = {"ATen": lambda x, weight, bias: act.function(F.linear(x, weight, bias))}
    # The others read memory directly. oneDNN ignores a bias's stride, and takes a weight by rows or by columns.
    if weight.is_neg() or not (bias is None or (bias.stride() == (1,) and not bias.is_neg())):
        return found
    n, k = weight.shape
    if generated.has_onednn(weight.dtype) and weight.stride() in ((k, 1), (1, n)):
        found["oneDNN"] = _onednn(act)
    own = getattr(library, str(weight.dtype).removeprefix("torch."), None)
    if own is not None and weight.is_contiguous() and k * weight.element_size() % 4 == 0:
        found["in-place"] = _in_place(own, weight, act)
    return found


def _onednn(act: _Activation) -> _Kernel:
    linear = generated.onednn_op("_linear_pointwise")
    if act.onednn is None:
        return lambda x, weight, bias: act.function(linear(x, weight, bias, "none", [], ""))
    post_op, algorithm = act.onednn
    return lambda x, weight, bias: linear(x, weight, bias, post_op, [], algorithm)


def _in_place(multiply: Callable[..., None], like: Tensor, act: _Activation) -> _Kernel:
    (n, k), dtype, number, threads = like.shape, like.dtype, act.number, torch.get_num_threads()
    strides, empty = (n, 1), generated.empty_strided_cpu

    def kernel(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        rows = x.size(0)
        out = empty((rows, n), strides, dtype)
        multiply(x if x.is_contiguous() else x.contiguous(), weight, bias, out, rows, n, k, number, threads)
        return out  # type: ignore[no-any-return]

    return kernel


def _trials(
    candidates: Mapping[str, Callable[..., Tensor]], form: tuple[Any, Any, torch.dtype], *others: Any, **options: Any
) -> dict[str, Callable[[], Tensor]]:
    """Each candidate, ready to run on an input of these sizes, strides and dtype. It is made only if one is run."""
    sample = functools.cache(lambda: probe(*form))

    def run(kernel: Callable[..., Tensor]) -> Tensor:
        return kernel(sample(), *others, **options)

    return {name: functools.partial(run, kernel) for name, kernel in candidates.items()}


class Linear:
    """`activation(x @ weight.T + bias)` for a 2-d `x`. Guards fix the weight's shape, layout and dtype."""

    def __init__(self, activation: str, library: Any, tuner: Tuner) -> None:
        self.activation, self.library, self.tuner = activation, library, tuner
        self.chosen: list[_Kernel | None] = [None] * 64  # by the bit length of the row count

    def run(self, x: Tensor, weight: Any, bias: Any) -> Tensor:
        return (self.chosen[x.size(0).bit_length()] or self._choose(x, weight, bias))(x, weight, bias)

    def _choose(self, x: Tensor, weight: Any, bias: Any) -> _Kernel:
        problem, candidates = self.candidates(weight, bias)
        name = "ATen"
        if rows := min(len(x), _MEASURED_ROWS):
            low = 2 ** (rows.bit_length() - 1)
            size = f"{low} or more" if low == _MEASURED_ROWS else f"{low} to {2 * low - 1}"
            trials = _trials(candidates, ((rows, x.size(1)), (x.size(1), 1), x.dtype), weight, bias)
            name = self.tuner.choose(f"{problem}, {x.dtype}, {self.activation}, {size} rows", trials)
            self.settle(name, weight, bias)
        self.chosen[len(x).bit_length()] = candidates[name]
        return candidates[name]

    def candidates(self, weight: Any, bias: Any) -> tuple[str, dict[str, _Kernel]]:
        problem = f"linear {tuple(weight.shape)} by {weight.stride()}"
        return problem, linear_kernels(weight, bias, self.activation, self.library)

    def settle(self, name: str, weight: Any, bias: Any) -> None:
        """Let go of what only the losers needed."""


class FrozenLinear(Linear):
    """Takes lists of weights and biases, and gives their outputs side by side from one merged or packed copy."""

    def candidates(self, weight: Sequence[Tensor], bias: Sequence[Tensor]) -> tuple[str, dict[str, _Kernel]]:
        layout = str([(tuple(each.shape), each.stride(), each.dtype) for each in weight])
        self.is_as_is = len(weight) == 1 and weight[0].is_contiguous() and all(b.is_contiguous() for b in bias)
        self.merged, self.packed = (
            packed_weights.Form(layout, packed_weights.merge),
            packed_weights.Form(layout, packed_weights.pack),
        )
        found = linear_kernels(*self._dense(weight, bias), self.activation, self.library)

        def on(prepare: Callable[..., Any], kernel: _Kernel) -> _Kernel:
            return lambda x, weights, biases: kernel(x, *prepare(weights, biases))

        forms = {name: on(self.packed.of if name == "oneDNN" else self._dense, each) for name, each in found.items()}
        return f"frozen linear {[tuple(each.shape) for each in weight]}", forms

    def _dense(self, weights: Sequence[Tensor], biases: Sequence[Tensor]) -> packed_weights.Pair:
        return (weights[0], biases[0] if biases else None) if self.is_as_is else self.merged.of(weights, biases)

    def settle(self, name: str, weight: Any, bias: Any) -> None:
        if not any(self.chosen):
            (self.merged if name == "oneDNN" else self.packed).forget(weight, bias)


class Convolution:
    """Stands where Inductor calls `torch.convolution`, which it gives channels-last operands where that pays.

    One measurement serves a class of sizes, but which kernels are fit is decided for each geometry in the class.
    """

    def __init__(self, tuner: Tuner) -> None:
        self.tuner = tuner
        self.chosen: dict[tuple[Any, ...], Callable[..., Tensor]] = {}

    def run(self, x: Tensor, weight: Tensor, bias: Tensor | None = None, **options: Any) -> Tensor:
        geometry = (x.shape, x.stride(), weight.shape, weight.stride(), *options.values())
        if (kernel := self.chosen.get(geometry)) is None:
            if len(self.chosen) >= _REMEMBERED_GEOMETRIES:
                self.chosen.clear()
            kernel = self.chosen[geometry] = self._choose(x, weight, bias, options)
        return kernel(x, weight, bias, **options)

    def _choose(self, x: Tensor, weight: Tensor, bias: Any, options: dict[str, Any]) -> Callable[..., Tensor]:
        candidates = convolution_kernels(x, weight, options)
        problem = f"convolution {tuple(weight.shape)} {options}, {x.dtype}, under 2^{x.numel().bit_length()} inputs"
        trials = _trials(candidates, (x.shape, x.stride(), x.dtype), weight, bias, **options)
        return candidates[self.tuner.choose(problem, trials)]


def convolution_kernels(x: Tensor, weight: Tensor, options: dict[str, Any]) -> dict[str, Callable[..., Tensor]]:
    """Every kernel that can take exactly these operands. ATen's comes first."""
    found: dict[str, Callable[..., Tensor]] = {"ATen": torch.convolution}
    if _is_channels_last(x) and _is_usual_convolution(x, weight, options) and generated.has_onednn(x.dtype):
        convolve = generated.onednn_op("_convolution_pointwise")

        def onednn(x: Tensor, weight: Tensor, bias: Tensor | None, **given: Any) -> Tensor:
            geometry = (given["padding"], given["stride"], given["dilation"], given["groups"])
            dense = None if bias is None else bias.contiguous()  # oneDNN ignores a bias's stride
            return convolve(x, weight, dense, *geometry, "none", [], "")  # type: ignore[no-any-return]

        found["oneDNN"] = onednn
    return found


def _is_channels_last(x: Tensor) -> bool:
    """Whether the strides say so beyond doubt. Only then does ATen return channels-last, as oneDNN always does."""
    if x.dim() != 4 or not x.numel():
        return False
    _, channels, height, width = x.shape
    strides = (height * width * channels, 1, width * channels, channels)
    return channels > 1 and height * width > 1 and x.stride() == strides


def _is_usual_convolution(x: Tensor, weight: Tensor, options: dict[str, Any]) -> bool:
    """Whether the weight is dense, its window fits in the input, and no window lies in the padding alone.

    Outside these bounds some of oneDNN's kernels read out of bounds and crash the process, as for a padded and
    dilated 1 x 1 window.
    """
    _, inputs, height, width = weight.shape
    each_filter = inputs * height * width  # oneDNN believes even the stride of a dim of size 1
    dense_strides = ((each_filter, height * width, width, 1), (each_filter, 1, width * inputs, inputs))
    is_dense = weight.stride() in dense_strides
    steps = (options["padding"], options["dilation"], options["stride"])
    if options["transposed"] or not (is_dense and weight.numel()) or any(len(each) != 2 for each in steps):
        return False
    for size, taps, padding, dilation, _ in zip(x.shape[2:], weight.shape[2:], *steps, strict=True):
        window = dilation * (taps - 1) + 1
        if not (padding < window <= size and (taps > 1 or dilation == 1)):
            return False
    return True
