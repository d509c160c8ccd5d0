"""The Triton kernel for linear layers, against float64."""

import pytest
import torch
from gpu_kernels import assert_builds_without_spills, gpu_libraries
from torch.nn import functional as F

from magi_compiler.kernels import registry
from magi_compiler.kernels.cuda import projections
from magi_compiler.kernels.operations import EPILOGUES, Projections

pytestmark = pytest.mark.gpu


def layers(rows, k, widths, epilogues="none", dtype=torch.bfloat16, has_biases=False, **options):
    names = tuple(epilogues.split() * len(widths))[: len(widths)]
    return Projections(dtype, rows, k, widths, names, (has_biases,) * len(widths), **options)


def operands_for(operation, rows):
    def random(*sizes, is_wanted=True):
        return torch.randn(sizes, dtype=operation.dtype, device="cuda") if is_wanted else None

    k, n = operation.k, operation.widths[0]
    return [
        random(rows, k),
        random(k, is_wanted=operation.epsilon is not None),
        [random(width, k) * (3 / k**0.5) for width in operation.widths],
        [random(width, is_wanted=has) for width, has in zip(operation.widths, operation.has_biases, strict=True)],
        random(rows, n, is_wanted=operation.has_gate),
        random(rows, n, is_wanted=operation.has_residual),
    ]


def in_float64(operation, x, norm, weights, biases, gate, residual):
    def wide(tensor):
        return None if tensor is None else tensor.cpu().double()

    x = wide(x) if norm is None else F.rms_norm(wide(x), norm.shape, wide(norm), operation.epsilon)
    results = [
        EPILOGUES[name](F.linear(x, wide(weight), wide(bias)))
        for name, weight, bias in zip(operation.epilogues, weights, biases, strict=True)
    ]
    results = [results[0] * results[1]] if operation.is_product else results
    return [registry.gate_and_add(each, wide(gate), wide(residual)) for each in results]


def check(operation, function, operands):
    found, expected = function(*operands), in_float64(operation, *operands)
    for result, wanted in zip(found if len(expected) > 1 else [found], expected, strict=True):
        assert result.dtype == operation.dtype and result.is_contiguous()
        step = torch.finfo(operation.dtype).eps
        for row, wanted_row in zip(result.cpu().double(), wanted, strict=True):
            scale = wanted_row.nan_to_num(0, 0, 0).abs().max().item()
            torch.testing.assert_close(row, wanted_row, rtol=2 * step, atol=2 * step * scale, equal_nan=True)


def ours(operation):
    kernels = list(registry.offered(operation, gpu_libraries()).values())[1:]
    assert kernels
    return kernels


@pytest.fixture
def no_fallback(monkeypatch):
    monkeypatch.setattr(projections, "_layer_by_layer", lambda operation: None)


@pytest.mark.parametrize(
    ("operation", "variant"),
    [
        (layers(1, 2056, (9, 3, 5), has_biases=True, epsilon=1e-5), 0),
        (layers(1, 2600, (7, 7), "silu none", torch.float16, is_product=True, has_residual=True, epsilon=1e-6), 2),
        (layers(16, 264, (33, 17), "gelu", torch.float16, has_biases=True, epsilon=1e-5), 0),
        (layers(32, 520, (35, 35), "none gelu_tanh", has_biases=True, is_product=True, epsilon=1e-5), -1),
        (layers(128, 8, (19,), "hardswish", has_gate=True, has_residual=True), 1),
    ],
)
def test_odd_sizes_and_extreme_values(operation, variant, no_fallback):
    function = ours(operation)[variant].bind(operation)
    for rows in (0, 1, operation.rows - 1, operation.rows + 3):
        check(operation, function, operands_for(operation, rows))
    operands = operands_for(operation, 5)
    x, largest = operands[0], 100 if operation.dtype is torch.float16 else 1e12
    x[0], x[1], x[2], x[3, -1] = 0, x[1] * largest, x[2] / largest, torch.nan
    if operation.epsilon is not None:  # otherwise an infinite sum meets the gate and the residual, whose signs vary
        x[4, 0] = torch.inf
    check(operation, function, operands)


@pytest.mark.slow
@pytest.mark.parametrize("epilogue", ["relu", "relu6"])
def test_a_clamp_keeps_nans(epilogue, no_fallback):
    operands = operands_for(operation := layers(1, 64, (24,), epilogue), 2)
    operands[0][1, 3] = torch.nan
    check(operation, ours(operation)[0].bind(operation), operands)


def test_strided_and_misaligned_operands():
    def shifted(tensor):
        return torch.cat([tensor.new_zeros(1), tensor.flatten()])[1:].view(tensor.shape)

    def with_gaps(tensor):
        return torch.stack([tensor, tensor], -1)[..., 0]

    operation = layers(1, 64, (24,), has_biases=True, has_gate=True, has_residual=True, epsilon=1e-5)
    function = ours(operation)[0].bind(operation)
    for change in (shifted, with_gaps):
        for position in range(6):
            operands = operands_for(operation, 2)
            given = operands[position]
            operands[position] = list(map(change, given)) if isinstance(given, list) else change(given)
            check(operation, function, operands)


def test_cublaslts_epilogue():
    operation = layers(512, 72, (40,), "gelu_tanh", has_biases=True)
    kernels = registry.offered(operation, gpu_libraries())
    assert list(kernels) == ["ATen", "cuBLASLt"]
    for rows in (0, 1, 77):
        check(operation, kernels["cuBLASLt"].bind(operation), operands_for(operation, rows))
    operands = operands_for(operation, 3)
    operands[0][1, 3] = torch.nan
    check(operation, kernels["cuBLASLt"].bind(operation), operands)


def test_what_the_kernel_cannot_take_is_left_to_aten():
    plain = layers(1, 64, (24, 24))
    changes = [{"k": 60}, {"dtype": torch.float32}, {"rows": 512}, {"is_plain": False}, {"has_biases": (True, False)}]
    for change in [*changes, {"epilogues": ("relu", "none")}, {"widths": (24, 0)}]:
        assert list(registry.offered(plain._replace(**change), gpu_libraries())) == ["ATen"]


@pytest.mark.slow
@pytest.mark.parametrize("rows", [1, 32])
def test_a_llamas_kernels_do_not_spill(rows):
    for operation in (
        layers(rows, 2048, (8192, 8192), "silu none", is_product=True, epsilon=1e-5),
        layers(rows, 8192, (2048,), has_residual=True),
    ):
        for kernel in ours(operation):
            kernel.bind(operation)
            assert_builds_without_spills(kernel)
