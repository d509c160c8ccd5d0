"""The kernel for quantised weights, against float64 and beside the error of the formula in ATen's ops."""

import itertools
from typing import NamedTuple

import pytest
import torch
from support import kernel_libraries

from magi_compiler._torch import integer_products
from magi_compiler.kernels import quantised, registry
from magi_compiler.kernels.cpu.gemm import quantised as implementation
from magi_compiler.kernels.operations import QuantisedGemm

DTYPES = (torch.float32, torch.bfloat16)
ROWS = (0, 1, 2, 3, 8, 9, 13, 33, 140)

needs_known_layout = pytest.mark.skipif(not implementation.packed_block(), reason="int4 is left to ATen on this CPU")


class Layer(NamedTuple):
    scheme: str
    dtype: torch.dtype
    operands: tuple  # data, scales, zeros and bias
    exact: torch.Tensor  # the weight in float64
    integers: torch.Tensor

    def reference(self, x):
        return quantised.linear(x, *self.operands, self.scheme)

    def kernel(self, libraries):
        """The function of (x, data, scales, zeros, bias)."""
        function = kernels_for([self], ["none"], libraries)["quantised"]
        return lambda x, *operands: function(x, *([each] for each in operands), None, None)

    def native(self, libraries, x):
        """None if the kernel declines."""
        return self.kernel(libraries)(x, *self.operands)


def lists_of(layers):
    return list(map(list, zip(*(layer.operands for layer in layers), strict=True)))


def kernels_for(layers, epilogues, libraries):
    gemm = QuantisedGemm.of(layers[0].scheme, layers[0].dtype, epilogues, *lists_of(layers))
    functions = {name: kernel.bind(gemm) for name, kernel in registry.offered(gemm, libraries).items()}
    functions["quantised"].reference = lambda *_: None
    return functions


def bytes_layer(n, k, dtype, groups=1, scheme="int8", has_zeros=False, is_shared=False, scales_dtype=torch.float32):
    data = torch.randint(-128, 128, (n, k), dtype=torch.int8)
    scales = (torch.rand(1 if is_shared else n, groups) / 100 + 1e-3).to(scales_dtype)
    zeros = torch.randint(-128, 128, scales.shape, dtype=torch.int8) if has_zeros else None
    centred = data.double().view(n, groups, -1) - (zeros[..., None] if has_zeros else 0)
    bias = torch.randn(n, dtype=dtype) if n % 2 else None
    return Layer(scheme, dtype, (data, scales, zeros, bias), (centred * scales[..., None]).view(n, k), data)


def packed_layer(n, k, group, dtype):
    values = torch.randint(16, (n, k))
    scales = torch.stack([torch.rand(k // group, n) / 10 + 0.01, torch.randn(k // group, n) / 20], 2).to(dtype)
    scale, offset = scales.double().permute(2, 1, 0).repeat_interleave(group, 2)
    operands = (integer_products.int4_packed(values), scales, None, torch.randn(n, dtype=dtype) if n % 32 else None)
    return Layer("int4", dtype, operands, (values - 8) * scale + offset, values)


def check_against_float64(layer, x, found):
    bias = layer.operands[3]
    exact = x.double() @ layer.exact.T + (0 if bias is None else bias)
    expected = layer.reference(x)
    assert (found.dtype, found.shape) == (expected.dtype, expected.shape) and found.is_contiguous()
    if len(x):
        ours, atens = ((each - exact).abs().max() for each in (found, expected))
        rounding = torch.finfo(torch.float32).eps * (x.double().abs() @ layer.exact.abs().T).max()
        assert ours <= max(4 * atens, 4 * rounding), (x.shape, layer.exact.shape, layer.dtype)


def test_byte_weights(library):
    geometries = [
        *({"n": n, "k": k} for n, k in [(1, 1), (3, 7), (33, 65), (70, 1601), (200, 64)]),
        {"n": 37, "k": 50, "is_shared": True, "has_zeros": True},
        {"n": 41, "k": 45, "has_zeros": True, "scales_dtype": torch.bfloat16},
        {"n": 67, "k": 96, "groups": 3},
        {"n": 67, "k": 1600, "groups": 50, "has_zeros": True, "scales_dtype": torch.bfloat16},
        {"n": 9, "k": 1005, "groups": 335, "has_zeros": True},
    ]
    for geometry, dtype in itertools.product(geometries, DTYPES):
        layer = bytes_layer(dtype=dtype, **geometry)
        for rows in ROWS:
            x = (torch.randn(rows, geometry["k"] + 3) + 0.5).to(dtype)[:, 3:]
            check_against_float64(layer, x, layer.native(library(QuantisedGemm), x))


@needs_known_layout
@pytest.mark.parametrize("block", [32, 64], ids=["the layout of AVX2", "the layout of AVX-512"])
def test_packed_weights(library, monkeypatch, block):
    monkeypatch.setattr(implementation, "packed_block", lambda: block)
    geometries = [(16, 32, 32), (64, 128, 128), (112, 192, 64), (160, 1600, 32)]
    for (n, k, group), dtype in itertools.product(geometries, DTYPES):
        layer = packed_layer(n, k, group, dtype)
        data = implementation.packed_in_blocks(layer.integers, block)
        for rows in ROWS:
            x = (torch.randn(rows, k) + 0.5).to(dtype)
            check_against_float64(layer, x, layer.kernel(library(QuantisedGemm))(x, data, *layer.operands[1:]))


@pytest.mark.parametrize("scheme", ["int8 x int8", "int8 x int7"])
def test_rounded_activations_give_the_very_same_numbers(library, scheme):
    for (n, k), dtype, rows in itertools.product([(2, 1), (4, 7), (34, 65), (70, 3201)], DTYPES, ROWS):
        layer = bytes_layer(n, k, dtype, scheme=scheme, is_shared=n == 34)
        x = (torch.randn(rows, k) * torch.logspace(-9, 9, rows)[:, None]).to(dtype)
        x[1:2] = (torch.arange(k) % 256 - 127.5).to(dtype)  # each lies half-way between two steps
        x[2:3] = 0
        assert torch.equal(layer.native(library(QuantisedGemm), x), layer.reference(x)), (n, k, dtype, rows)


@pytest.mark.parametrize("rows", [2, 10])
def test_the_largest_integers_do_not_saturate(library, rows):
    layer = bytes_layer(2, 4096, torch.float32, scheme="int8 x int8")
    data, scales, *_ = layer.operands
    data[0], data[1], scales[:] = -128, 127, 1
    x = torch.tensor([[-127.5], [127.5]]).repeat(rows // 2, 4096)
    expected = 4096 * torch.tensor([[128 * 128, -128 * 127], [-128 * 127, 127 * 127]]).repeat(rows // 2, 1)
    assert torch.equal(layer.native(library(QuantisedGemm), x), expected.float())


def one_of_each(n=80, k=64):
    yield bytes_layer(n + 1, k, torch.float32)
    yield bytes_layer(n + 1, k, torch.float32, groups=2, has_zeros=True)
    yield bytes_layer(n + 1, k, torch.float32, scheme="int8 x int8")
    if implementation.packed_block():
        yield packed_layer(n, k, 32, torch.float32)


def test_extreme_values(library):
    for layer, rows, value in itertools.product(one_of_each(), (2, 9), (torch.nan, torch.inf, -torch.inf, 1e37)):
        x = torch.randn(rows, 64)
        x[1, 40] = value
        found, expected = layer.native(library(QuantisedGemm), x), layer.reference(x)
        torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4, equal_nan=True)


def test_siblings_gates_and_residuals(library):
    for layers, rows in itertools.product(zip(*map(one_of_each, (80, 16, 144)), strict=True), (1, 5, 40, 150)):
        x, extras = torch.randn(rows, 64), torch.randn(2, rows, len(layers[0].exact))
        for group, epilogues, others in [
            (layers, ["silu", "none", "gelu"], [None, None]),
            (layers[:1], ["relu"], extras),
        ]:
            functions = kernels_for(group, epilogues, library(QuantisedGemm))
            expected, found = (function(x, *lists_of(group), *others) for function in functions.values())
            torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)


def test_an_x_that_is_rounded_in_several_batches():
    layer, x = bytes_layer(3, 8192, torch.float32, scheme="int8 x int8"), torch.randn(600, 8192)
    functions, extras = kernels_for([layer], ["none"], kernel_libraries(QuantisedGemm)), torch.randn(2, 600, 3)
    torch.testing.assert_close(
        *(function(x, *lists_of([layer]), *extras) for function in functions.values()), rtol=1e-4, atol=1e-4
    )


def test_several_batches_on_any_number_of_threads(library):
    threads = torch.get_num_threads()
    for layer, rows in itertools.product(one_of_each(400, 128), (1, 801)):
        x, found = torch.randn(rows, 128), []
        try:
            for count in (1, 7):
                torch.set_num_threads(count)
                found.append(layer.native(library(QuantisedGemm), x))
        finally:
            torch.set_num_threads(threads)
        assert torch.equal(*found)
        torch.testing.assert_close(found[0], layer.reference(x), rtol=1e-4, atol=1e-4)


def test_strided_operands_are_declined(library):
    layer = bytes_layer(9, 64, torch.float32, groups=2, has_zeros=True)
    operands, kernel = [torch.randn(3, 64), *layer.operands], layer.kernel(library(QuantisedGemm))
    for position, operand in enumerate(operands):
        strided = [*operands[:position], torch.stack([operand, operand], -1)[..., 0], *operands[position + 1 :]]
        assert kernel(*strided) is None
        torch.testing.assert_close(quantised.linear(*strided, "int8"), kernel(*operands), rtol=1e-4, atol=1e-4)
