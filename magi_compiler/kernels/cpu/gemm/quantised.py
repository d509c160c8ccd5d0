"""The kernels for linear layers on quantised weights: the formula in ATen's ops, and ours, in quantised.cpp."""

import functools
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor

from magi_compiler._torch import integer_products
from magi_compiler.kernels import quantised
from magi_compiler.kernels.native import NativeFunction, empty_matrix
from magi_compiler.kernels.operations import QuantisedGemm
from magi_compiler.kernels.registry import REFERENCE, Kernel, register


@register
class ATenQuantised(Kernel[QuantisedGemm]):
    name, operation = REFERENCE, QuantisedGemm

    def takes(self, gemm: QuantisedGemm) -> bool:
        return True

    def bind(self, gemm: QuantisedGemm) -> Callable[..., Tensor]:
        return functools.partial(quantised.linear, scheme=gemm.scheme)


@register
class NativeQuantised(Kernel[QuantisedGemm]):
    name, operation = "quantised", QuantisedGemm
    source = Path(__file__).with_suffix(".cpp")

    def takes(self, gemm: QuantisedGemm) -> bool:
        return gemm.scheme != "int4" or (packed_block() > 0 and gemm.k // gemm.groups % 16 == 0)

    def bind(self, gemm: QuantisedGemm) -> NativeFunction:
        parameters = [
            gemm.dtype == torch.bfloat16,
            gemm.scales_dtype == torch.bfloat16,
            packed_block() if gemm.scheme == "int4" else 0,
            quantised.LARGEST_ACTIVATION.get(gemm.scheme, 0),
        ]
        reference = ATenQuantised(None).bind(gemm)
        return NativeFunction(self.library, "linear", parameters, lambda x, *_: empty_matrix(x, gemm.n), reference)


@functools.cache
def packed_block() -> int:
    """The columns in a block of ATen's int4 layout, which depends on the CPU. 0 if our kernel does not know it."""
    values = torch.randint(16, (80, 4), generator=torch.Generator("cpu"), device="cpu")
    packed = integer_products.int4_packed(values)
    return next((block for block in (32, 64) if torch.equal(packed_in_blocks(values, block), packed)), 0)


def packed_in_blocks(values: Tensor, block: int) -> Tensor:
    """Pack int4 values in the layout that quantised.h describes."""
    parts = []
    for rows in values.split(block):
        low, high = rows.chunk(2) if len(rows) == block else (rows[::2], rows[1::2])
        parts.append((low + 16 * high).t().flatten())
    return torch.cat(parts).to(torch.uint8).view(len(values), -1)
