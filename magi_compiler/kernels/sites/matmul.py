"""The call site of a matrix product in a training piece."""

import functools
from collections.abc import Callable
from typing import Any

from torch import Tensor

from magi_compiler._torch.state import dispatch_mode_count
from magi_compiler.kernels import registry
from magi_compiler.kernels.cpu.common.aten import multiply_into
from magi_compiler.kernels.operations import Gemm, layout_of
from magi_compiler.kernels.registry import IntoFunction
from magi_compiler.kernels.sites.base import Function, Site, class_of, probe_matrix

_MEASURED_SIZE = 2048  # along each dim; larger GEMMs rank the kernels the same
_SMALL = 2**16  # multiplications; a choice for fewer is not worth its time


class MatmulSite(Site):
    """Replaces Inductor's `mm` or `addmm`. Its operands are (bias, left, right, out), and it has no result.

    Each layout is tuned apart, since backward transposes.
    """

    operation, yields_to_modes = Gemm, True

    def run(self, *operands: Any) -> tuple[()]:
        (multiply_into if dispatch_mode_count() else self.function_for(*operands))(*operands)
        return ()

    def function_for(self, bias: Tensor | None, left: Tensor, right: Tensor, out: Tensor) -> Function:  # type: ignore[override]
        if bias is not None and not (bias.shape == out.shape[1:] and bias.is_contiguous()):
            return multiply_into
        geometry = (left.shape, right.shape, left.stride(), right.stride(), out.stride(), out.dtype)
        return self.by_geometry.get(geometry) or self.remember(geometry, self._choose(left, right, out))  # type: ignore[no-any-return]

    def _choose(self, left: Tensor, right: Tensor, out: Tensor) -> IntoFunction:
        (m, k), n = left.shape, right.shape[1]
        if m * k * n < _SMALL or min(k, n) == 1:
            return multiply_into
        gemm = Gemm(
            out.dtype, n, k, layout_of(right.t()), x=layout_of(left), out=layout_of(out), device=out.device.type
        )
        kernels = registry.offered(gemm, self.libraries)

        # Autotuning uses a GEMM of limited size, which the kernels must take as well.
        m, k, n = (min(size, _MEASURED_SIZE) for size in (m, k, n))
        sample, layouts = gemm._replace(n=n, k=k), (gemm.x, layout_of(right), gemm.out)
        functions = {
            name: _with_own_result(kernel.bind_into(sample), lambda: probe_matrix(m, n, gemm.out, out))
            for name, kernel in kernels.items()
            if kernel.takes(sample)
        }

        @functools.cache
        def operands() -> tuple[Tensor, Tensor, Tensor]:
            bias = probe_matrix(1, n, "rows", out)[0]
            return bias, probe_matrix(m, k, layouts[0], out), probe_matrix(k, n, layouts[1], out)

        bounds = " x ".join(str(class_of(size)) for size in (m, k, n))
        problem = f"product from {bounds}, by {', '.join(layouts)}, {out.dtype}"
        name = self.autotune(problem, functions, operands, lambda name: operands()[2:])  # a weight, or a saved tensor
        return kernels[name].bind_into(gemm)  # type: ignore[no-any-return]


def _with_own_result(function: IntoFunction, make_result: Callable[[], Tensor]) -> Function:
    """Give a candidate an output matrix of its own for autotuning, so that the results can be compared."""
    result = functools.cache(make_result)

    @functools.wraps(function, assigned=(), updated=())  # so that `autotune` sees whether it is native
    def run(bias: Tensor, left: Tensor, right: Tensor) -> Tensor:
        function(bias, left, right, result())
        return result()

    return run
