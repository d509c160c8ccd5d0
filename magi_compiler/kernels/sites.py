"""Call sites: the places where generated code runs a GEMM or a convolution, through the kernel that won there.

Which kernels are fit is decided for the exact operands, while one measurement serves a whole class of sizes. The
methods that generated code calls run hundreds of times in a call of a model, so they only look up and call.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from magi_compiler.kernels import registry
from magi_compiler.kernels.autotune import Tuner, probe
from magi_compiler.kernels.implementations.aten import multiply_into
from magi_compiler.kernels.operations import Convolution, Gemm, Layout, layout_of
from magi_compiler.kernels.packed_weights import Form, Pair
from magi_compiler.kernels.registry import REFERENCE, IntoFunction, Libraries

_MEASURED_ROWS, _MEASURED_WIDTH = 512, 2048  # larger GEMMs rank the kernels the same
_SMALL = 2**16  # multiplications; in training, a choice for fewer is not worth its time
_REMEMBERED_GEOMETRIES = 1024  # at each site

_Function = Callable[..., Tensor]


class Site:
    """What all call sites share. A loader makes them for each piece, with the libraries that were stored with it."""

    def __init__(self, libraries: Libraries, tuner: Tuner) -> None:
        self.libraries, self.tuner = libraries, tuner
        self.by_geometry: dict[tuple[Any, ...], Any] = {}

    def autotune(
        self, size_class: str, functions: Mapping[str, _Function], make_operands: Callable[[], Sequence[Any]]
    ) -> str:
        """The name of the winner among functions that are all fit. The operands are made only if there is a race."""
        operands = functools.cache(make_operands)

        def trial(function: _Function) -> Tensor:
            return function(*operands())

        return self.tuner.choose(size_class, {name: functools.partial(trial, f) for name, f in functions.items()})

    def remember(self, geometry: tuple[Any, ...], function: Any) -> Any:
        if len(self.by_geometry) >= _REMEMBERED_GEOMETRIES:
            self.by_geometry.clear()
        self.by_geometry[geometry] = function
        return function


class LinearSite(Site):
    """One linear layer in an inference piece. Guards fix the weight's shape, layout and dtype, so only rows vary."""

    def __init__(self, epilogue: str, libraries: Libraries, tuner: Tuner) -> None:
        super().__init__(libraries, tuner)
        self.epilogue = epilogue
        self.chosen: list[_Function | None] = [None] * 64  # by the bit length of the row count

    def run(self, x: Tensor, weight: Any, bias: Any) -> Tensor:
        return (self.chosen[x.size(0).bit_length()] or self._choose(x, weight, bias))(x, weight, bias)

    def _choose(self, x: Tensor, weight: Any, bias: Any) -> _Function:
        layer, functions = self.candidates(weight, bias)
        name = REFERENCE
        if rows := min(len(x), _MEASURED_ROWS):
            low = _class_of(rows)
            span = f"{low} or more" if low == _MEASURED_ROWS else f"{low} to {2 * low - 1}"
            size_class = f"{layer}, {x.dtype}, {self.epilogue}, {span} rows"
            name = self.autotune(size_class, functions, lambda: (_matrix(rows, x.size(1), "rows", x), weight, bias))
            self.settle(name, weight, bias)
        self.chosen[len(x).bit_length()] = functions[name]
        return functions[name]

    def candidates(self, weight: Any, bias: Any) -> tuple[str, dict[str, _Function]]:
        """A description of the layer, and the function of each kernel that takes it."""
        gemm = Gemm.of_linear(weight, bias, self.epilogue)
        functions = {name: kernel.bind(gemm) for name, kernel in registry.offered(gemm, self.libraries).items()}
        return f"linear {tuple(weight.shape)} by {weight.stride()}", functions

    def settle(self, winner: str, weight: Any, bias: Any) -> None:
        """Let go of what only the losers needed."""


class FrozenLinearSite(LinearSite):
    """Takes lists of weights and biases, and gives their outputs side by side from one merged or packed copy."""

    def candidates(self, weight: Sequence[Tensor], bias: Sequence[Tensor]) -> tuple[str, dict[str, _Function]]:
        layout = str([(tuple(each.shape), each.stride(), each.dtype) for each in weight])
        merged = Form(f"merged {layout}")
        is_as_is = len(weight) == 1 and weight[0].is_contiguous() and all(b.is_contiguous() for b in bias)
        dense = _as_is if is_as_is else merged.of
        gemm = Gemm.of_linear(*dense(weight, bias), self.epilogue)
        forms, functions = {}, {}
        for name, kernel in registry.offered(gemm, self.libraries).items():
            forms[name] = merged if kernel.pack is None else Form(f"{name} {layout}", kernel.pack)
            functions[name] = _on_copy(dense if kernel.pack is None else forms[name].of, kernel.bind(gemm))
        self.forms = forms
        return f"frozen linear {[tuple(each.shape) for each in weight]}", functions

    def settle(self, winner: str, weight: Any, bias: Any) -> None:
        if not any(self.chosen):
            forms = self.forms
            for form in set(forms.values()) - {forms[winner]}:
                form.forget(weight, bias)


def _as_is(weights: Sequence[Tensor], biases: Sequence[Tensor]) -> Pair:
    return weights[0], biases[0] if biases else None


def _on_copy(copy_of: Callable[..., Pair], function: _Function) -> _Function:
    return lambda x, weights, biases: function(x, *copy_of(weights, biases))


class MatmulSite(Site):
    """All the `mm` and `addmm` calls of a training piece. Backward transposes operands, so a class includes layouts."""

    def mm(self, left: Tensor, right: Tensor, *, out: Tensor) -> None:
        self._multiply(None, left, right, out)

    def addmm(self, bias: Tensor, left: Tensor, right: Tensor, *, out: Tensor, alpha: Any = 1, beta: Any = 1) -> None:
        if alpha == beta == 1 and bias.shape == out.shape[1:] and bias.is_contiguous():
            self._multiply(bias, left, right, out)
        else:
            torch.addmm(bias, left, right, alpha=alpha, beta=beta, out=out)

    def _multiply(self, bias: Tensor | None, left: Tensor, right: Tensor, out: Tensor) -> None:
        geometry = (left.shape, right.shape, left.stride(), right.stride(), out.stride(), out.dtype, out.is_cpu)
        function = self.by_geometry.get(geometry) or self.remember(geometry, self._choose(left, right, out))
        function(bias, left, right, out)

    def _choose(self, left: Tensor, right: Tensor, out: Tensor) -> IntoFunction:
        (m, k), n = left.shape, right.shape[1]
        if not out.is_cpu or m * k * n < _SMALL or min(k, n) == 1:
            return multiply_into
        gemm = Gemm(out.dtype, n, k, layout_of(right.t()), x=layout_of(left), out=layout_of(out))
        kernels = registry.offered(gemm, self.libraries)

        # The race is run on a GEMM of limited size, which the kernels must take as well.
        m, k, n = min(m, _MEASURED_ROWS), min(k, _MEASURED_WIDTH), min(n, _MEASURED_WIDTH)
        sample, layouts = gemm._replace(n=n, k=k), (gemm.x, layout_of(right), gemm.out)
        functions = {
            name: _with_own_result(kernel.bind_into(sample), lambda: _matrix(m, n, gemm.out, out))
            for name, kernel in kernels.items()
            if kernel.takes(sample)
        }
        bounds = " x ".join(str(_class_of(size)) for size in (m, k, n))
        name = self.autotune(
            f"product from {bounds}, by {', '.join(layouts)}, {out.dtype}",
            functions,
            lambda: (_matrix(1, n, "rows", out)[0], _matrix(m, k, layouts[0], out), _matrix(k, n, layouts[1], out)),
        )
        return kernels[name].bind_into(gemm)  # type: ignore[no-any-return]


def _with_own_result(function: IntoFunction, make_result: Callable[[], Tensor]) -> _Function:
    """In a race each kernel writes into a matrix of its own, so that the results can be compared."""
    result = functools.cache(make_result)

    def run(bias: Tensor, left: Tensor, right: Tensor) -> Tensor:
        function(bias, left, right, result())
        return result()

    return run


class ConvolutionSite(Site):
    """One convolution in an inference piece. Inductor gives it channels-last operands where that pays."""

    def run(self, x: Tensor, weight: Tensor, bias: Tensor | None = None, **options: Any) -> Tensor:
        geometry = (x.shape, x.stride(), weight.shape, weight.stride(), *options.values())
        function = self.by_geometry.get(geometry) or self.remember(geometry, self._choose(x, weight, bias, options))
        return function(x, weight, bias, **options)  # type: ignore[no-any-return]

    def _choose(self, x: Tensor, weight: Tensor, bias: Tensor | None, options: dict[str, Any]) -> _Function:
        convolution = Convolution.of(x, weight, options)
        kernels = registry.offered(convolution, self.libraries)
        functions: dict[str, _Function] = {name: kernel.bind(convolution) for name, kernel in kernels.items()}
        name = self.autotune(
            f"convolution {tuple(weight.shape)} {options}, {x.dtype}, under 2^{x.numel().bit_length()} inputs",
            {name: functools.partial(function, **options) for name, function in functions.items()},
            lambda: (probe(x.shape, x.stride(), x.dtype), weight, bias),
        )
        return functions[name]


def _class_of(size: int) -> int:
    """The power of two at which this size's class begins."""
    return 1 << (size.bit_length() - 1)


def _matrix(rows: int, columns: int, layout: Layout, like: Tensor) -> Tensor:
    return probe((rows, columns), (columns, 1) if layout == "rows" else (1, rows), like.dtype)
