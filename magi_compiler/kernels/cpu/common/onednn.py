"""The matrix product of oneDNN, which comes with torch."""

from collections.abc import Callable

from torch import Tensor

from magi_compiler._torch import onednn
from magi_compiler.kernels.operations import EPILOGUES, Gemm
from magi_compiler.kernels.registry import GemmKernel, register


@register
class OneDnnGemm(GemmKernel):
    name = "oneDNN"
    pack = staticmethod(onednn.pack_linear_weight)

    def takes(self, gemm: Gemm) -> bool:
        return onednn.supports(gemm.dtype)

    def bind(self, gemm: Gemm) -> Callable[..., Tensor]:
        linear = onednn.linear_op()
        if gemm.epilogue not in onednn.POST_OPS:
            epilogue = EPILOGUES[gemm.epilogue]
            return lambda x, weight, bias: epilogue(linear(x, weight, bias, "none", [], ""))
        post_op, algorithm = onednn.POST_OPS[gemm.epilogue]
        return lambda x, weight, bias: linear(x, weight, bias, post_op, [], algorithm)
