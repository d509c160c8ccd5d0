"""The kernels for linear layers on quantised weights: the formula in ATen's ops, and ours, in quantised.cpp."""

import functools
import itertools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from magi_compiler._torch import integer_products
from magi_compiler.kernels import quantised
from magi_compiler.kernels.cpu.gemm.in_place import Product, parameters_of
from magi_compiler.kernels.native import NativeFunction, empty_matrix
from magi_compiler.kernels.operations import EPILOGUE_NUMBERS, EPILOGUES, MAX_SIBLINGS, QuantisedGemm
from magi_compiler.kernels.registry import REFERENCE, Kernel, gate_and_add, register


@register
class ATenQuantised(Kernel[QuantisedGemm]):
    name, operation = REFERENCE, QuantisedGemm

    def takes(self, gemm: QuantisedGemm) -> bool:
        return True

    def bind(self, gemm: QuantisedGemm) -> Callable[..., Any]:
        def function(x: Tensor, *others: Any) -> Any:
            *lists, gate, residual = others
            results = (
                EPILOGUES[layer.epilogue](quantised.linear(x, data, scales, zeros, bias, gemm.scheme))
                for layer, data, scales, zeros, bias in zip(gemm.layers, *lists, strict=True)
            )
            return _one_or_all([gate_and_add(result, gate, residual) for result in results])

        return function


@register
class NativeQuantised(Kernel[QuantisedGemm]):
    name, operation = "quantised", QuantisedGemm
    source = Path(__file__).with_suffix(".cpp")

    def takes(self, gemm: QuantisedGemm) -> bool:
        has_whole_vectors = all(each.k // each.groups % 16 == 0 for each in gemm.layers)
        return gemm.scheme != "int4" or (packed_block() > 0 and has_whole_vectors)

    def bind(self, gemm: QuantisedGemm) -> NativeFunction:
        def results(x: Tensor, *others: Any) -> Any:
            return _one_or_all([empty_matrix(x, each.n) for each in gemm.layers])

        return NativeFunction(self.library, "linear", _parameters(gemm), results, ATenQuantised(None).bind(gemm))


def _one_or_all(results: list[Tensor]) -> Tensor | list[Tensor]:
    return results[0] if len(results) == 1 else results


def _parameters(gemm: QuantisedGemm) -> list[int]:
    """The native kernel's parameters, in the order of `QuantisedParameters` in quantised.cpp."""
    count = len(gemm.layers)
    data, scales, zeros, biases, gate = range(1, 2 + 4 * count, count)
    residual, results = gate + 1, gate + 2
    weights, products = [(0, 0, False)] * MAX_SIBLINGS, []
    for i, layer in enumerate(gemm.layers):
        weights[i] = scales + i, zeros + i, layer.scales_dtype == torch.bfloat16
        products.append(Product(data + i, biases + i, gate, residual, results + i, 0, EPILOGUE_NUMBERS[layer.epilogue]))
    return [
        gemm.dtype == torch.bfloat16,
        packed_block() if gemm.scheme == "int4" else 0,
        quantised.LARGEST_ACTIVATION.get(gemm.scheme, 0),
        *itertools.chain(*weights),
        *parameters_of(products),
    ]


@functools.cache
def packed_block() -> int:
    """The columns in a block of ATen's int4 layout, which depends on the CPU. 0 if our kernel does not know it."""
    values = torch.randint(16, (80, 4), generator=torch.Generator("cpu"), device="cpu")
    packed = integer_products.int4_packed(values)
    return next((block for block in (32, 64) if torch.equal(packed_in_blocks(values, block), packed)), 0)


def packed_in_blocks(values: Tensor, block: int) -> Tensor:
    """Pack int4 values in the layout that int4.h describes."""
    parts = []
    for rows in values.split(block):
        low, high = rows.chunk(2) if len(rows) == block else (rows[::2], rows[1::2])
        parts.append((low + 16 * high).t().flatten())
    return torch.cat(parts).to(torch.uint8).view(len(values), -1)
