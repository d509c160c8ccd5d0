"""Each GEMM kernel against float64, beside eager's own error, and ours for each width of vector."""

import itertools
import math

import pytest
import torch
from support import close, kernel_libraries
from torch.nn import functional as F

from magi_compiler._torch.inductor import codegen
from magi_compiler.backends.inductor.cpp import toolchain
from magi_compiler.kernels import registry
from magi_compiler.kernels.cpu.gemm.in_place import InPlaceGemm
from magi_compiler.kernels.operations import Gemm

REFERENCES = {
    "none": lambda x: x,
    "relu": F.relu,
    "gelu": F.gelu,
    "gelu_tanh": lambda x: F.gelu(x, approximate="tanh"),
    "silu": F.silu,
    "relu6": F.relu6,
    "hardswish": F.hardswish,
}
dtypes = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)


def kernels_for(weight, bias, epilogue, libraries):
    gemm = Gemm.of_linear(weight, bias, epilogue)
    return gemm, registry.offered(gemm, libraries)


def never_declining(function):
    function.reference = lambda *operands: pytest.fail("our kernel declined")
    return function


def check(found, formula, *operands, case=None):
    exact = formula(*(each if each is None else each.double() for each in operands))
    eager = formula(*operands)
    assert (found.shape, found.dtype) == (eager.shape, eager.dtype) and found.is_contiguous(), case
    if exact.numel():
        rounding = torch.finfo(found.dtype).eps * (1 + exact.abs().max()) * (8 if found.dtype is torch.float32 else 0.5)
        assert (found - exact).abs().max() <= 2 * (eager - exact).abs().max() + rounding, case


def matrix(rows, columns, dtype, layout="rows"):
    """The gaps of a padded one hold NaN, which would spread if a kernel used them."""
    if layout == "columns":
        return matrix(columns, rows, dtype).T
    whole = torch.full((rows + 1, columns + 3 * (layout == "padded")), math.nan, dtype=dtype)
    return whole[:rows, :columns].copy_(torch.randn(rows, columns))


@dtypes
def test_every_kernel_is_as_accurate_as_eager(library, dtype):
    activations, layouts = itertools.cycle(REFERENCES), itertools.cycle(["rows", "rows", "columns"])
    for m, n, k in itertools.product([0, 1, 2, 4, 5, 17, 33, 50, 197, 530], [1, 16, 47, 100], [1, 6, 33, 130]):
        name, x, weight = next(activations), matrix(m, k, dtype), matrix(n, k, dtype, next(layouts))
        bias = None if (m + n) % 3 == 0 else torch.randn(n).to(dtype)
        gemm, kernels = kernels_for(weight, bias, name, library(Gemm))
        assert never_declining(kernels["in-place"].bind(gemm))(x, weight, bias).shape == (m, n)
        for kind, kernel in kernels.items() if m else ():  # a site gives an empty x to no library
            found = kernel.bind(gemm)(x, weight, bias)
            check(found, lambda *o, f=REFERENCES[name]: f(F.linear(*o)), x, weight, bias, case=(kind, m, n, k, name))


@dtypes
@pytest.mark.parametrize("sizes", [(3, 1100, 1030), (150, 210, 1030), (140, 70, 8300), (3100, 100, 20), (20, 3100, 20)])
def test_every_layout_of_a_product_of_several_blocks(library, dtype, sizes):
    m, n, k = sizes
    for layouts in itertools.product(["padded", "columns"], ["rows", "columns"]):
        left, right, bias = matrix(m, k, dtype, layouts[0]), matrix(k, n, dtype, layouts[1]), torch.randn(n).to(dtype)
        gemm, kernels = kernels_for(right.T, bias, "none", library(Gemm))
        never_declining(kernels["in-place"].bind_into(gemm))(bias, left, right, out := matrix(m, n, dtype))
        exact = torch.addmm(bias.double(), left.double(), right.double())
        assert (out - exact).abs().max() <= exact.abs().max() * (2e-6 if dtype is torch.float32 else 2**-8), layouts


@dtypes
@pytest.mark.parametrize("threads", [2, 3, 7])
def test_rows_that_threads_share_unevenly(library, dtype, threads, monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: threads)
    for (m, n, k), layout in itertools.product([(263, 41, 803), (1031, 72, 19), (259, 530, 21)], ["padded", "columns"]):
        left, right = matrix(m, k, dtype, layout), matrix(k, n, dtype)
        gemm, kernels = kernels_for(right.T, None, "none", library(Gemm))
        out = torch.full((m, n), math.nan, dtype=dtype)
        never_declining(kernels["in-place"].bind_into(gemm))(None, left, right, out)
        check(out, torch.mm, left, right, case=(m, n, k, layout))


@dtypes
@pytest.mark.parametrize(
    "rows, k, layout", [(2, 40, "rows"), (19, 40, "rows"), (300, 40, "rows"), (3, 531, "columns"), (9, 40, "columns")]
)
def test_gates_residuals_and_siblings(library, dtype, rows, k, layout):
    x, weights = matrix(rows, k, dtype), [matrix(n, k, dtype, layout) for n in (53, 8, 17)]
    biases, epilogues = [torch.randn(len(each)).to(dtype) for each in weights], ["silu", "none", "gelu"]
    gemms = list(map(Gemm.of_linear, weights, biases, epilogues))

    def gated(x, weight, bias, gate, residual):
        return F.silu(F.linear(x, weight, bias)) * (1 if gate is None else gate) + (0 if residual is None else residual)

    for name, kernel in registry.offered(gemms[0], library(Gemm)).items():
        for extras in itertools.product([None, matrix(rows, 53, dtype, "padded")], [None, matrix(rows, 53, dtype)]):
            operands = (x, weights[0], biases[0], *extras)
            check(kernel.bind_gated(gemms[0])(*operands), gated, *operands, case=name)
        some = [biases[0], None, biases[2]]
        results = kernel.bind_siblings(gemms)(x, weights, some)
        for found, weight, bias, epilogue in zip(results, weights, some, epilogues, strict=True):
            check(found, lambda *o, f=REFERENCES[epilogue]: f(F.linear(*o)), x, weight, bias, case=name)
        for given in ([], biases):
            plain = [gemm._replace(epilogue="none") for gemm in gemms]
            found = kernel.bind_side_by_side(plain, bool(given))(x, weights, given)
            check(found, F.linear, x, torch.cat(weights), torch.cat(given) if given else None, case=name)


@dtypes
@pytest.mark.parametrize(
    "rows, k, layout", [(5, 40, "rows"), (90, 7, "columns"), (700, 41, "rows"), (640, 1600, "rows")]
)
def test_dead_rows_are_not_read_and_their_sums_are_zero(library, dtype, rows, k, layout):
    weights, biases = [matrix(n, k, dtype, layout) for n in (275, 8)], [torch.randn(275).to(dtype), None]
    gemms = list(map(Gemm.of_linear, weights, biases, ["gelu", "none"]))
    gate, residual = matrix(rows, 275, dtype, "padded"), matrix(rows, 275, dtype)
    for share, (name, kernel) in itertools.product([0, 0.4, 1], registry.offered(gemms[0], library(Gemm)).items()):
        dead = torch.rand(rows, 1) < share
        x = matrix(rows, k, dtype, "padded").masked_fill_(dead, math.nan)

        def layer(x, weight, bias, dead=dead):
            return F.linear(x, weight, bias).masked_fill(dead, 0)

        both, one = (kernel.bind_masked(each) for each in (gemms, gemms[:1]))
        if name == "in-place":
            never_declining(both), never_declining(one)
        check(both(x, weights, biases, dead[:, 0], None, None)[1], layer, x, weights[1], None, case=name)
        for extras in ((gate, residual), (None, residual), (None, None)):
            (found,) = one(x, weights[:1], biases[:1], dead[:, 0], *extras)
            operands = (x, weights[0], biases[0], *extras)
            check(found, lambda *o: registry.gate_and_add(F.gelu(layer(*o[:3])), *o[3:]), *operands, case=name)


@dtypes
@pytest.mark.parametrize("ends", [[0, 1, 1, 7], [40, 45, 400, 400], [3, 3, 3, 3], [0, 0, 0, 0]], ids=str)
def test_each_expert_multiplies_its_own_rows(library, dtype, ends):
    x, ends = matrix(ends[-1] + 2, 34, dtype), torch.tensor(ends, dtype=torch.int32)
    experts = torch.bucketize(torch.arange(len(x)), ends, right=True)

    def formula(x, weights):
        return (x[:, None] @ F.pad(weights, (0, 0, 0, 0, 0, 1))[experts])[:, 0]

    for weights in (torch.randn(4, 34, 21).to(dtype), torch.randn(4, 21, 34).to(dtype).mT):
        gemm, kernels = kernels_for(weights[0].T, None, "none", library(Gemm))
        for name, kernel in kernels.items():
            function = never_declining(kernel.bind_grouped(gemm))
            check(function(x, weights, ends), formula, x, weights, case=name)


def test_operands_that_ours_declines_go_to_the_reference():
    x, weight, gate = torch.randn(9, 16)[:, ::2], torch.randn(7, 8), torch.randn(7, 9).T
    gemm, kernels = kernels_for(weight, None, "none", kernel_libraries(Gemm))
    function = kernels["in-place"].bind_gated(gemm)
    close(function(x, weight, None, None, None), x @ weight.T)
    close(function(x.contiguous(), weight, None, gate, None), x @ weight.T * gate)


def test_a_weights_gradient_over_more_tokens_than_can_be_kept_packed():
    left, right = torch.randint(3, (2**17, 50)).float().T, torch.randint(3, (2**17, 2)).float()
    gemm, kernels = kernels_for(right.T, None, "none", kernel_libraries(Gemm))
    never_declining(kernels["in-place"].bind_into(gemm))(None, left, right, out := torch.empty(50, 2))
    assert torch.equal(out, left @ right)


@dtypes
def test_few_rows_with_long_terms_on_any_number_of_threads(library, dtype):
    threads, layouts = torch.get_num_threads(), itertools.cycle(["rows", "padded", "columns"])
    try:
        for m, (n, k) in itertools.product([1, 2, 3, 8, 13, 32], [(301, 576), (9, 9001), (1100, 64), (70, 2304)]):
            x, weight = matrix(m, k, dtype, "padded"), matrix(n, k, dtype, next(layouts))
            function, found = (
                never_declining(InPlaceGemm(library(Gemm)["in_place.cpp"]).bind(Gemm(dtype, n, k, "rows"))),
                [],
            )
            for count in (1, 5):
                torch.set_num_threads(count)
                found.append(function(x, weight, None))
            torch.set_num_threads(threads)
            check(found[0], F.linear, x, weight, case=(m, n, k))
            assert torch.equal(*found), (m, n, k)
    finally:
        torch.set_num_threads(threads)


@pytest.mark.parametrize("activation", REFERENCES)
def test_extreme_values(library, activation):
    special = [math.nan, 1e30, -1e30, 100, -100, 88.5, -88.5, 9, -9, 0, 1e-30]
    x, one = torch.cat([torch.tensor(special), torch.linspace(-12, 12, 999)])[:, None], torch.ones(1, 1)
    gemm, kernels = kernels_for(one, None, activation, library(Gemm))
    for name, kernel in kernels.items():
        found, exact = kernel.bind(gemm)(x, one, None), REFERENCES[activation](x.double()).float()
        allowed = 2e-6 if name == "in-place" else 2e-5  # a library's approximation differs from CPU to CPU
        torch.testing.assert_close(found, exact, rtol=allowed / 2, atol=allowed, equal_nan=True, msg=name)


@dtypes
def test_an_infinity_reaches_only_its_own_row_and_column(library, dtype):
    for rows, k, layout in itertools.product([2, 3, 21, 40], [19, 20], ["rows", "columns"]):
        x, weight = matrix(rows, k, dtype), matrix(47, k, dtype, layout)
        x[-1, -1], x[1, 0], weight[-1, 0], weight[5, -1] = math.inf, -math.inf, math.nan, math.inf
        gemm, kernels = kernels_for(weight, None, "none", library(Gemm))
        expected = F.linear(x.double(), weight.double()).to(dtype)  # oneDNN's emulated bfloat16 turns infinities to NaN
        close(kernels["in-place"].bind(gemm)(x, weight, None), expected, rtol=0.02, atol=0.02)


def test_inductors_arithmetic_flags_do_not_reach_our_kernel():
    def built(values):
        with codegen.settings(values, trust_cpu_flags=True):
            command = codegen.compiler_command()
        return command.flags, toolchain.build_kernel_libraries(command, Gemm)

    usual_flags, usual = built({})
    flags, build = built({"cpp.enable_unsafe_math_opt_flag": True, "cpp.enable_floating_point_contract_flag": "on"})
    assert flags != usual_flags and build == usual
