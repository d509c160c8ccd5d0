"""Each convolution kernel against float64, beside eager's own error, for each width of vector."""

import itertools
import math
import random

import pytest
import torch
from support import close, kernel_libraries
from torch.nn import functional as F

from magi_compiler.kernels import registry
from magi_compiler.kernels.native import NativeFunction
from magi_compiler.kernels.operations import EPILOGUES, ConvolutionOptions, FusedConvolution
from magi_compiler.kernels.sites.fused_convolution import FusedConvolutionSite

CONVOLVE = {1: F.conv1d, 2: F.conv2d, 3: F.conv3d}
CONVOLVE_TRANSPOSED = {1: F.conv_transpose1d, 2: F.conv_transpose2d, 3: F.conv_transpose3d}
PLAIN = ConvolutionOptions((1, 1), (1, 1), (1, 1))
NO_EPILOGUE = [None] * 6
dtypes = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
needs_onednn = pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="Winograd is offered with oneDNN")


def convolved(options, image, weight, bias):
    """oneDNN can crash on odd padding, so the zeros are written out."""
    image = F.pad(image, [width for width in options.padding[::-1] for _ in range(2)])
    image = F.pad(image, [width for pair in options.margins[::-1] for width in pair])
    image, weight = (each.clone(memory_format=torch.contiguous_format) for each in (image, weight))
    dilation = [gap if taps > 1 else 1 for gap, taps in zip(options.dilation, weight.shape[2:], strict=True)]
    return CONVOLVE[len(dilation)](image, weight, bias, options.stride, 0, dilation, image.size(1) // weight.size(1))


def convolved_transposed(options, image, weight, bias):
    groups = image.size(1) // weight.size(1)
    weight = weight.transpose(0, 1) if groups == 1 else weight
    image, weight = (each.clone(memory_format=torch.contiguous_format) for each in (image, weight))
    geometry = options.stride, options.padding, options.output_padding, groups, options.dilation
    return CONVOLVE_TRANSPOSED[image.dim() - 2](image, weight, bias, *geometry)


def formula(options, x, weight, bias, mean, variance, scale, shift, residual):
    """As a model runs it, on a contiguous image with its channels first."""
    image = (convolved_transposed if options.is_transposed else convolved)(options, x.movedim(-1, 1), weight, bias)
    if mean is not None:
        image = F.batch_norm(image, mean, variance, scale, shift, eps=options.epsilon)
    result = image.movedim(1, -1)
    return EPILOGUES[options.activation](result if residual is None else result + residual)


def functions_for(libraries, options, x, weight):
    convolution = FusedConvolution(x.dtype, tuple(x.shape), tuple(weight.shape), weight.stride(), options)
    functions = {name: kernel.bind(convolution) for name, kernel in registry.offered(convolution, libraries).items()}
    for function in functions.values():
        if isinstance(function, NativeFunction):
            function.reference = lambda *operands: pytest.fail("our kernel declined")
    return functions


def check(libraries, options, *operands):
    """Returns the result of each kernel that takes the operands."""
    exact = formula(options, *(each if each is None else each.double() for each in operands))
    eager_error = (formula(options, *operands) - exact).abs().max()
    rounding = torch.finfo(operands[0].dtype).eps * (1 + exact.abs().max())
    results = {name: f(*operands) for name, f in functions_for(libraries, options, *operands[:2]).items()}
    for name, found in results.items():
        case = (name, options, [each if each is None else (each.shape, each.stride()) for each in operands])
        assert (found.shape, found.dtype) == (exact.shape, operands[0].dtype) and found.is_contiguous(), case
        assert (found - exact).abs().max() <= 4 * eager_error + 4 * rounding, case
    return results


def with_gaps(tensor, dims):
    """The gaps hold NaN, which would spread if a kernel used them."""
    whole = tensor.new_full([2 * size if dim in dims else size for dim, size in enumerate(tensor.shape)], math.nan)
    return whole[tuple(slice(None, None, 1 + (dim in dims)) for dim in range(tensor.dim()))].copy_(tensor)


def random_operands(pick, dtype, x_shape, weight_shape, options):
    def vector(low=-1.0):
        return with_gaps(torch.empty(weight_shape[0], dtype=dtype).uniform_(low, 2), pick([(), (0,)]))

    x = with_gaps(torch.randn(x_shape).to(dtype), pick([(), (), (0,), (len(x_shape) - 2,)]))
    weight = (torch.randn(weight_shape) / math.prod(weight_shape[1:]) ** 0.5).to(dtype)
    layouts = [
        *(weight, weight, weight.movedim(1, -1).contiguous().movedim(-1, 1)),
        *(weight.transpose(0, -1).contiguous().transpose(0, -1), with_gaps(weight, (0,)), with_gaps(weight, (1, 2))),
    ]
    statistics = pick([[None] * 4, [vector(), vector(0.5), None, None], [vector(), vector(0.5), vector(), vector()]])
    residual = pick([None, torch.randn(options.result_shape(x_shape, weight_shape)).to(dtype)])
    return x, pick(layouts), pick([None, vector()]), *statistics, residual


@dtypes
def test_every_kernel_on_random_geometries_and_layouts(library, dtype):
    pick, ran = random.Random(0).choice, set()
    for rank, activation in itertools.product([1, 2, 2, 3] * 3, EPILOGUES):
        window, stride, padding, dilation = (
            tuple(pick(values) for _ in range(rank)) for values in ([1, 2, 3, 5], [1, 1, 2, 3], [0, 1, 4], [1, 1, 2])
        )
        spans = zip(window, padding, dilation, strict=True)
        sides = [max(1, gap * (taps - 1) + 1 - 2 * pad) + pick([0, 1, 6]) for taps, pad, gap in spans]
        channels, filters = pick([1, 3, 16, 21, 300 // rank**2]), pick([1, 5, 32, 41, 100])
        options = ConvolutionOptions(stride, padding, dilation, 1e-3, activation)
        shapes = (pick([1, 3]), *sides, channels), (filters, channels, *window)
        ran.update(check(library(FusedConvolution), options, *random_operands(pick, dtype, *shapes, options)))
    assert "direct" in ran


@dtypes
def test_more_zeros_at_one_end_than_at_the_other(library, dtype):
    pick, ran = random.Random(0).choice, set()
    for rank, (channels, groups), stride in itertools.product([1, 2, 3], [(3, 1), (32, 1), (1, 32)], [1, 2]):
        margins = [pick([(0, 1), (2, 0), (0, 5)]) for _ in range(rank)]
        options = ConvolutionOptions((stride,) * rank, (pick([0, 1]),) * rank, (1,) * rank, 1e-3, margins=margins)
        sizes = (2, *[pick([4, 18 // rank])] * rank, groups * channels), (32, channels, *[3] * rank)
        ran.update(check(library(FusedConvolution), options, *random_operands(pick, dtype, *sizes, options)))
    assert "direct" in ran


@dtypes
def test_grouped_and_depthwise_convolutions(library, dtype):
    pick = random.Random(0).choice
    shapes = [(1, 1, 1), (5, 1, 1), (32, 1, 1), (83, 1, 1), (1000, 1, 1), (2, 16, 5), (3, 17, 32), (2, 18, 70)]
    for (groups, channels, filters), rank in itertools.product(shapes, [1, 2, 2, 3]):
        window, stride, padding, dilation = (
            tuple(pick(values) for _ in range(rank)) for values in ([1, 3, 3, 4], [1, 1, 2], [0, 1, 2], [1, 1, 2])
        )
        sides = [gap * (taps - 1) + pick([1, 2, 24 // rank]) for taps, gap in zip(window, dilation, strict=True)]
        options = ConvolutionOptions(stride, padding, dilation, 1e-3, pick(list(EPILOGUES)))
        sizes = (pick([1, 2]), *sides, groups * channels), (groups * filters, channels, *window)
        assert "direct" in check(library(FusedConvolution), options, *random_operands(pick, dtype, *sizes, options))


def random_transposed(pick, dtype, rank):
    """Options and operands for which each phase has a tap, and the result is not empty."""
    dims = []
    while len(dims) < rank:
        stride, dilation, size = pick([1, 2, 2, 3, 4]), pick([1, 1, 2, 3]), pick([1, 2, 5, 30 // rank**2])
        taps, padding, added = stride + pick([0, 1, stride]), pick([0, 1, 2, 7]), pick(range(stride))
        if math.gcd(stride, dilation) == 1 and (size - 1) * stride + dilation * (taps - 1) + added >= 2 * padding:
            dims.append((size, taps, stride, padding, dilation, added))
    sides, window, *geometry, added = zip(*dims, strict=True)
    options = ConvolutionOptions(*geometry, 1e-3, pick(["none", "relu", *EPILOGUES]), output_padding=added)
    groups, channels, filters = pick([(1, 1, 1), (1, 3, 41), (1, 18, 32), (1, 141 // rank, 16), (37, 1, 1)])
    sizes = (pick([1, 2]), *sides, groups * channels), (groups * filters, channels, *window)
    x, weight, *others = random_operands(pick, dtype, *sizes, options)
    return options, x, pick([weight, weight.transpose(0, 1).contiguous().transpose(0, 1)]), *others


@dtypes
def test_transposed_convolutions(library, dtype):
    pick = random.Random(0).choice
    for rank in [1, 2] * 20 + [3] * 3:
        assert list(check(library(FusedConvolution), *random_transposed(pick, dtype, rank))) == ["ATen", "direct"]


@pytest.mark.parametrize("operand", range(2), ids=["x", "weight"])
def test_an_extreme_value_in_a_transposed_convolution_goes_where_it_does_in_eager(operand):
    pick, libraries = random.Random(0).choice, kernel_libraries(FusedConvolution)
    for rank, extreme in itertools.product([1, 2] * 10, [math.nan, math.inf]):
        options, x, weight, *_ = random_transposed(pick, torch.float32, rank)
        options, spoilt = options._replace(activation="none"), (x, weight)[operand]
        spoilt[tuple(pick([0, size // 2, -1]) for size in spoilt.shape)] = extreme
        convolution = FusedConvolution(x.dtype, tuple(x.shape), tuple(weight.shape), weight.stride(), options)
        expected = formula(options, x, weight, *NO_EPILOGUE)
        for kernel in registry.offered(convolution, libraries).values():
            close(kernel.bind(convolution)(x, weight, *NO_EPILOGUE), expected, atol=1e-4)


def test_long_lines_of_whole_tiles(library):
    pick = random.Random(0).choice
    shapes = [(1, 3, 16, 3), (1, 24, 48, 1), (1, 301, 80, 1), (1, 600, 112, 1), (32, 1, 1, 3), (72, 1, 1, 5)]
    for (groups, channels, filters, taps), stride in itertools.product(shapes, [1, 2]):
        options = ConvolutionOptions((stride,) * 2, (taps // 2,) * 2, (1, 1), 1e-3, pick(["none", "relu", "relu6"]))
        sizes = (2, 13, 47, groups * channels), (groups * filters, channels, taps, taps)
        operands = random_operands(pick, torch.float32, *sizes, options)
        assert "direct" in check(library(FusedConvolution), options, *operands)


@dtypes
@pytest.mark.parametrize("channels", [1, 16], ids=["depthwise", "dense"])
def test_a_weight_that_is_not_finite_is_declined(dtype, channels):
    x, weight = torch.randn(1, 5, 5, 16, dtype=dtype), torch.randn(16, channels, 3, 3, dtype=dtype)
    function = functions_for(kernel_libraries(FusedConvolution), PLAIN, x, weight)["direct"]
    function.reference = lambda *operands: "declined"
    for channel in {0, channels - 1}:
        spoilt = weight.clone()
        spoilt[3, channel, 0, 0] = math.inf
        assert function(x, spoilt, *NO_EPILOGUE) == "declined"


@dtypes
@needs_onednn
def test_winograd_on_random_geometries_and_layouts(library, dtype):
    pick = random.Random(0).choice
    for rank, activation in itertools.product([2, 2, 3], EPILOGUES):
        depth = [(5, pick([1, 2, 3]), pick([1, 2]), pick([0, 1]), pick([1, 2]))] * (rank - 2)
        plane = [(pick([3, 4, 9, 26 // rank]), 3, 1, pick([0, 1, 3]), 1) for _ in range(2)]
        sides, window, *geometry = zip(*depth, *plane, strict=True)
        channels, filters = pick([32, 37, 64, 131]), pick([3, 32, 41])
        options = ConvolutionOptions(*geometry, 1e-3, activation)
        operands = random_operands(pick, dtype, (pick([2, 5]), *sides, channels), (filters, channels, *window), options)
        assert "Winograd" in check(library(FusedConvolution), options, *operands)


@pytest.mark.parametrize("threads", [1, 3, 7])
@pytest.mark.parametrize("weight", [(70, 40, 3, 3), (48, 8, 3, 3), (48, 300, 1, 1)], ids=str)
def test_the_result_does_not_depend_on_the_threads(threads, weight):
    operands = torch.randn(3, 30, 30, weight[1]), torch.randn(weight), *NO_EPILOGUE
    functions, before = functions_for(kernel_libraries(FusedConvolution), PLAIN, *operands[:2]), torch.get_num_threads()
    for function in (each for each in functions.values() if isinstance(each, NativeFunction)):
        expected = function(*operands)
        torch.set_num_threads(threads)
        try:
            assert torch.equal(function(*operands), expected)
        finally:
            torch.set_num_threads(before)


@needs_onednn
@pytest.mark.parametrize("shape", [(2, 28, 28, 32), (1, 20, 20, 64), (2, 7, 7, 256), (1, 7, 7, 256)], ids=str)
def test_winograd_rounds_at_most_four_times_as_much_as_eager(shape):
    noise, weight = torch.randn(shape), torch.randn(32, shape[-1], 3, 3)
    winograd = functions_for(kernel_libraries(FusedConvolution), PLAIN, noise, weight)["Winograd"]
    for x, filters in [(noise, weight), (noise.relu(), weight), (noise + 100, weight), (noise.relu(), weight + 1)]:
        exact = formula(PLAIN, x.double(), filters.double(), *NO_EPILOGUE)
        eager_error = (formula(PLAIN, x, filters, *NO_EPILOGUE) - exact).norm()
        assert (winograd(x, filters, *NO_EPILOGUE) - exact).norm() <= 4 * eager_error


@needs_onednn
@pytest.mark.parametrize("library", [16], indirect=True)
@pytest.mark.parametrize("shape", [(2, 28, 28, 32), (1, 20, 20, 64), (2, 7, 7, 256)], ids=str)
def test_winograd_stays_as_near_to_the_shorter_sums_that_eager_has_with_avx512(library, shape):
    x, weight = torch.randn(shape).relu(), torch.randn(32, shape[-1], 3, 3)
    winograd = functions_for(library(FusedConvolution), PLAIN, x, weight)["Winograd"]
    exact = formula(PLAIN, x.double(), weight.double(), *NO_EPILOGUE)
    eager = sum(formula(PLAIN, *part, *NO_EPILOGUE) for part in zip(x.split(16, -1), weight.split(16, 1), strict=True))
    assert (winograd(x, weight, *NO_EPILOGUE) - exact).norm() <= 4 * (eager - exact).norm()


@needs_onednn
@pytest.mark.parametrize("extreme", [math.nan, math.inf, -math.inf, 3e38, -1e9])
def test_an_extreme_value_reaches_only_the_outputs_that_it_does_in_eager(library, extreme):
    x, weight, options = torch.randn(2, 9, 9, 32), torch.randn(32, 32, 3, 3) / 9, PLAIN._replace(activation="relu")
    functions = functions_for(library(FusedConvolution), options, x, weight)
    assert not torch.equal(*(functions[name](x, weight, *NO_EPILOGUE) for name in ("Winograd", "direct")))
    x[1, 4, 5, 7] = extreme
    for function in functions.values():
        close(function(x, weight, *NO_EPILOGUE), formula(options, x, weight, *NO_EPILOGUE))


@needs_onednn
def test_winograd_keeps_exact_zeros(library):
    dense, weight = torch.randn(2, 54, 54, 32), torch.randn(41, 32, 3, 3)
    functions = functions_for(library(FusedConvolution), PLAIN, dense, weight)
    one_window, hole, one_pixel, flat = dense.clone(), dense.clone(), torch.zeros_like(dense), dense.clone()
    one_window[1, 5:8, 6:9], hole[:, 3:19, 2:21], one_pixel[0, 7, 8], flat[0, 9:12, 9:12] = 0, 0, dense[0, 0, 0], 3
    edges = torch.stack([weight[..., 0], torch.zeros(41, 32, 3), -weight[..., 0]], -1).mul(64).round() / 64
    for x, filters, by_winograd in [
        (one_window, weight, True),
        (hole, weight, False),
        (one_pixel, weight, False),
        (flat, edges, True),
    ]:
        found, direct = (functions[name](x, filters, *NO_EPILOGUE) for name in ("Winograd", "direct"))
        close(found, direct, atol=1e-3)
        assert (direct == 0).any() and torch.equal(found == 0, direct == 0)
        assert torch.equal(found, direct) != by_winograd
    mask, ones = (dense > 0).float(), torch.ones_like(weight)
    assert torch.equal(functions["Winograd"](mask, ones, *NO_EPILOGUE), formula(PLAIN, mask, ones, *NO_EPILOGUE))


def test_a_weight_that_is_not_finite_meets_the_padding_as_in_eager():
    x, weight = torch.rand(2, 9, 9, 32) + 1, torch.randn(41, 32, 3, 3)
    weight[35, 4, 0, 0] = math.inf
    convolution = FusedConvolution(x.dtype, tuple(x.shape), tuple(weight.shape), weight.stride(), PLAIN)
    expected = F.conv2d(x.movedim(-1, 1).contiguous(), weight, padding=1).movedim(1, -1)
    for kernel in registry.offered(convolution, kernel_libraries(FusedConvolution)).values():
        close(kernel.bind(convolution)(x, weight, *NO_EPILOGUE), expected, atol=1e-3)


@pytest.mark.parametrize("options", [PLAIN._replace(allows_winograd=False), PLAIN._replace(stride=(1, 2))])
def test_winograd_is_not_offered(options):
    x, weight = torch.ones(2, 9, 9, 32), torch.ones(8, 32, 3, 3)
    offered = functions_for(kernel_libraries(FusedConvolution), options, x, weight)
    assert "direct" in offered and "Winograd" not in offered


def test_torchs_kernels_never_get_a_window_that_lies_in_the_padding(monkeypatch):
    x, weight, options = torch.randn(1, 8, 1, 16), torch.randn(5, 16, 1, 1), ConvolutionOptions((2, 2), (1, 1), (2, 2))
    given, convolve = [], torch.convolution
    monkeypatch.setattr(torch, "convolution", lambda *args: given.append(args[4:6]) or convolve(*args))
    assert list(check(kernel_libraries(FusedConvolution), options, x, weight, *NO_EPILOGUE)) == ["ATen", "direct"]
    assert given == [([0, 0], [1, 1])]


@pytest.mark.parametrize("channels", [1, 3])
def test_torchs_kernels_get_an_image_of_few_channels_with_the_channels_first(monkeypatch, channels):
    x, weight = torch.randn(3, 6, 5, channels), torch.randn(41, 3, 2, channels).movedim(-1, 1)
    given, convolve = [], torch.convolution
    monkeypatch.setattr(torch, "convolution", lambda *args: given.append(args[:2]) or convolve(*args))
    options = ConvolutionOptions((1, 2), (0, 0), (2, 1))
    assert list(check(kernel_libraries(FusedConvolution), options, x, weight, *NO_EPILOGUE)) == ["ATen", "direct"]
    assert [each.stride() for each in given[0]] == [(30 * channels, 30, 5, 1), (6 * channels, 6, 2, 1)]


class Picks:
    def __init__(self, winner):
        self.winner, self.results = winner, []

    def choose(self, problem, candidates):
        self.results += [candidates[self.winner]() for _ in range(2)]
        return self.winner


def test_operands_that_our_kernel_declines_go_to_aten():
    site = FusedConvolutionSite(PLAIN.to_text(), kernel_libraries(FusedConvolution), Picks("direct"))
    x, weight, residual = torch.randn(2, 5, 5, 4), torch.randn(6, 4, 3, 3), torch.randn(2, 5, 5, 6)
    function = site.function_for(x, weight, *NO_EPILOGUE[1:], residual)
    for image, addend in [(with_gaps(x, (3,)), residual), (x, with_gaps(residual, (1,))), (x[:0], residual[:0])]:
        operands = image, weight, *NO_EPILOGUE[1:], addend
        close(function(*operands), formula(PLAIN, *operands))
        close(site.run(*operands), formula(PLAIN, *operands))


def test_autotuning_is_run_on_a_part_of_a_large_input_and_allocates_once():
    tuner = Picks("direct")
    site = FusedConvolutionSite(PLAIN.to_text(), kernel_libraries(FusedConvolution), tuner)
    site.function_for(torch.empty(1).expand(4, 256, 256, 128), torch.randn(128, 128, 3, 3), *NO_EPILOGUE)
    first, second = tuner.results
    assert first.shape == (1, 8, 114, 128) and second is first
