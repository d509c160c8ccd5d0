"""The places in a CPU piece that multiply matrices. Each picks its kernel for each class of sizes."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from magi_compiler._torch import kernels
from magi_compiler.runtime import packed
from magi_compiler.runtime.tuning import Tuner

_MEASURED_ROWS = 512  # more rows than this rank the kernels the same
_Kernel = Callable[[Tensor, Any, Any], Tensor]  # (rows, weight, bias)


@dataclass(frozen=True)
class _Activation:
    number: int  # in matmul.cpp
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
    if kernels.has_onednn(weight.dtype):
        found["oneDNN"] = _onednn(act)
    own = getattr(library, str(weight.dtype).removeprefix("torch."), None)
    is_dense = weight.is_contiguous() and (bias is None or bias.is_contiguous())
    if own is not None and is_dense and weight.shape[1] * weight.element_size() % 4 == 0:
        found["in-place"] = _in_place(own, weight, act)
    return found


def _onednn(act: _Activation) -> _Kernel:
    linear = kernels.onednn_op("_linear_pointwise")
    if act.onednn is None:
        return lambda x, weight, bias: act.function(linear(x, weight, bias, "none", [], ""))
    post_op, algorithm = act.onednn
    return lambda x, weight, bias: linear(x, weight, bias, post_op, [], algorithm)


def _in_place(multiply: Callable[..., None], like: Tensor, act: _Activation) -> _Kernel:
    (n, k), dtype, number, threads = like.shape, like.dtype, act.number, torch.get_num_threads()
    strides, empty = (n, 1), kernels.empty_strided_cpu

    def kernel(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        rows = x.size(0)
        out = empty((rows, n), strides, dtype)
        multiply(x if x.is_contiguous() else x.contiguous(), weight, bias, out, rows, n, k, number, threads)
        return out  # type: ignore[no-any-return]

    return kernel


class Linear:
    """`activation(x @ weight.T + bias)` for a 2-d `x`. Guards fix the weight's shape, layout and dtype."""

    def __init__(self, activation: str, library: Any, tuner: Tuner) -> None:
        self.activation, self.library, self.tuner = activation, library, tuner
        self.chosen: list[_Kernel | None] = [None] * 64  # by the bit length of the row count

    def run(self, x: Tensor, weight: Any, bias: Any) -> Tensor:
        return (self.chosen[x.size(0).bit_length()] or self._choose(x, weight, bias))(x, weight, bias)

    def _choose(self, x: Tensor, weight: Any, bias: Any) -> _Kernel:
        problem, candidates = self.candidates(weight, bias)
        sample = x[:_MEASURED_ROWS]
        name = "ATen"
        if rows := len(sample):
            low = 2 ** (rows.bit_length() - 1)
            size = f"{low} or more" if low == _MEASURED_ROWS else f"{low} to {2 * low - 1}"
            trials = {name: functools.partial(kernel, sample, weight, bias) for name, kernel in candidates.items()}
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
        self.merged, self.packed = packed.Form(layout, packed.merge), packed.Form(layout, packed.pack)
        found = linear_kernels(*self._dense(weight, bias), self.activation, self.library)

        def on(prepare: Callable[..., Any], kernel: _Kernel) -> _Kernel:
            return lambda x, weights, biases: kernel(x, *prepare(weights, biases))

        forms = {name: on(self.packed.of if name == "oneDNN" else self._dense, each) for name, each in found.items()}
        return f"frozen linear {[tuple(each.shape) for each in weight]}", forms

    def _dense(self, weights: Sequence[Tensor], biases: Sequence[Tensor]) -> packed.Pair:
        return (weights[0], biases[0] if biases else None) if self.is_as_is else self.merged.of(weights, biases)

    def settle(self, name: str, weight: Any, bias: Any) -> None:
        if not any(self.chosen):
            (self.merged if name == "oneDNN" else self.packed).forget(weight, bias)


class Convolution:
    """Stands where Inductor calls `torch.convolution`, which it gives channels-last operands where that pays."""

    def __init__(self, tuner: Tuner) -> None:
        self.tuner = tuner
        self.chosen: dict[int, Callable[..., Tensor]] = {}

    def run(self, x: Tensor, weight: Tensor, bias: Tensor | None = None, **options: Any) -> Tensor:
        size = x.numel().bit_length()
        if size not in self.chosen:
            candidates = convolution_kernels(x, weight, options)
            problem = f"convolution {tuple(weight.shape)} {options}, {x.dtype}, under 2^{size} inputs"
            trials = {name: functools.partial(each, x, weight, bias, **options) for name, each in candidates.items()}
            self.chosen[size] = candidates[self.tuner.choose(problem, trials)]
        return self.chosen[size](x, weight, bias, **options)


def convolution_kernels(x: Tensor, weight: Tensor, options: dict[str, Any]) -> dict[str, Callable[..., Tensor]]:
    found: dict[str, Callable[..., Tensor]] = {"ATen": torch.convolution}
    # Only then do both return the layout that the code after them was generated for.
    is_channels_last = x.dim() == 4 and x.shape[1] > 1 and x.stride(1) == 1 and x.stride(3) == x.shape[1]
    if is_channels_last and x.numel() and not options["transposed"] and kernels.has_onednn(x.dtype):
        convolve = kernels.onednn_op("_convolution_pointwise")

        def onednn(x: Tensor, weight: Tensor, bias: Tensor | None, **given: Any) -> Tensor:
            geometry = (given["padding"], given["stride"], given["dilation"], given["groups"])
            return convolve(x, weight, bias, *geometry, "none", [], "")  # type: ignore[no-any-return]

        found["oneDNN"] = onednn
    return found
