"""The measured matrix kernels, in the place of those that a training piece's generated code calls."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from magi_compiler._torch import generated
from magi_compiler.kernels import matrix
from magi_compiler.kernels.autotune import Tuner, probe

_Product = Callable[[Tensor | None, Tensor, Tensor, Tensor], Any]  # (bias, left, right, out)
_SMALL = 2**16  # multiplications; the choice is then not worth its time
_MEASURED = 512, 2048  # rows, and the other two sizes: larger products rank the kernels the same


class Products:
    """Stands for Inductor's `extern_kernels`. Backward transposes operands, so layouts are part of a class."""

    def __init__(self, others: Any, library: Any, tuner: Tuner) -> None:
        self._others, self._library, self._tuner = others, library, tuner
        self._chosen: dict[tuple[Any, ...], _Product] = {}

    def __getattr__(self, name: str) -> Any:
        return getattr(self._others, name)

    def mm(self, left: Tensor, right: Tensor, *, out: Tensor) -> None:
        self._multiply(None, left, right, out)

    def addmm(self, bias: Tensor, left: Tensor, right: Tensor, *, out: Tensor, alpha: Any = 1, beta: Any = 1) -> None:
        if alpha == beta == 1 and bias.shape == out.shape[1:] and bias.is_contiguous():
            self._multiply(bias, left, right, out)
        else:
            torch.addmm(bias, left, right, alpha=alpha, beta=beta, out=out)

    def _multiply(self, bias: Tensor | None, left: Tensor, right: Tensor, out: Tensor) -> None:
        (m, k), n = left.shape, right.shape[1]
        layouts = (_layout(left), _layout(right), _layout(out))
        key = (m.bit_length(), k.bit_length(), n.bit_length(), k % 2, layouts, out.dtype, out.is_cpu)
        if key not in self._chosen:  # the key holds all that decides which kernels are fit
            is_usual = out.is_cpu and "other" not in layouts and m * k * n >= _SMALL
            is_usual = is_usual and min(k, n) > 1  # a dim of size 1 may have any stride, which oneDNN would believe
            self._chosen[key] = self._choose(left, right, layouts) if is_usual else _aten
        self._chosen[key](bias, left, right, out)

    def _choose(self, left: Tensor, right: Tensor, layouts: tuple[str, ...]) -> _Product:
        candidates = product_kernels(left.dtype, left.shape[1], layouts, self._library)
        limits = (_MEASURED[0], _MEASURED[1], _MEASURED[1])
        m, k, n = sizes = list(map(min, (*left.shape, right.shape[1]), limits))

        def made(rows: int, columns: int, layout: str) -> Tensor:
            return probe((rows, columns), (columns, 1) if layout == "rows" else (1, rows), left.dtype)

        operands = functools.cache(lambda: (made(1, n, "rows")[0], made(m, k, layouts[0]), made(k, n, layouts[1])))
        result_of = functools.cache(lambda name: made(m, n, layouts[2]))  # apart, so that they can be compared

        def trial(name: str) -> Tensor:
            candidates[name](*operands(), result_of(name))
            return result_of(name)

        bounds = " x ".join(str(2 ** (size.bit_length() - 1)) for size in sizes)
        trials = {name: functools.partial(trial, name) for name in candidates}
        return candidates[self._tuner.choose(f"product from {bounds}, by {', '.join(layouts)}, {left.dtype}", trials)]


def _layout(matrix: Tensor) -> str:
    if matrix.is_contiguous():
        return "rows"
    return "columns" if matrix.stride() == (1, matrix.shape[0]) else "other"


def _aten(bias: Tensor | None, left: Tensor, right: Tensor, out: Tensor) -> None:
    torch.mm(left, right, out=out) if bias is None else torch.addmm(bias, left, right, out=out)


def product_kernels(dtype: torch.dtype, depth: int, layouts: tuple[str, ...], library: Any) -> dict[str, _Product]:
    """Every kernel that can take operands like these. ATen's comes first."""
    found: dict[str, _Product] = {"ATen": _aten}
    if generated.has_onednn(dtype):
        linear = generated.onednn_op("_linear_pointwise")
        found["oneDNN"] = lambda bias, left, right, out: out.copy_(linear(left, right.t(), bias, "none", [], ""))
    own = getattr(library, str(dtype).removeprefix("torch."), None)
    if own is not None and layouts == ("rows", "columns", "rows") and depth * dtype.itemsize % 4 == 0:
        number, threads = matrix.ACTIVATIONS["none"].number, torch.get_num_threads()
        found["in-place"] = lambda bias, left, right, out: own(
            left, right, bias, out, *out.shape, left.shape[1], number, threads
        )
    return found
