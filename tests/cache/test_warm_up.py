"""After a warm-up, calls that differ from it only in ways that the code cannot see need no trace."""

import math

import pytest
import torch
from support import Stack, agrees, close, compiled_and_eager, compiled_only, settings
from torch import nn

from magi_compiler import explain, magi_compile

MODES = (torch.no_grad, torch.inference_mode)


# Grad modes


@pytest.mark.parametrize("modes", [MODES, MODES[::-1]], ids=["no_grad first", "inference_mode first"])
def test_no_grad_and_inference_mode_share_a_stored_program(modes, backend):
    def scaled(model, x, total):
        with torch.no_grad():
            total += 1
        return model(x) * total, x.t()

    model = Stack(2)
    for traces, mode in zip((1, 0), modes, strict=True):
        compiled = magi_compile(scaled)
        for each in (mode, *modes):
            with each():
                found, _ = agrees(compiled, model, torch.randn(3, 8), torch.ones(()))
                assert found.is_inference() == (each is torch.inference_mode) and not found.requires_grad
        compiled_only(compiled, traces=traces)


def with_gradients(layer, x):
    with torch.enable_grad():
        return layer(x)


def outside_inference_mode(layer, x):
    with torch.inference_mode(False):
        return layer(x)


@pytest.mark.parametrize("function", [with_gradients, outside_inference_mode])
def test_code_that_turns_autograd_on_has_a_program_for_each_mode(function):
    compiled, layer, x = magi_compile(function), nn.Linear(8, 8), torch.randn(3, 8)
    for mode in MODES:
        with mode():
            found, expected = compiled(layer, x), function(layer, x)
        close(found, expected)
        assert (found.requires_grad, found.is_inference()) == (expected.requires_grad, expected.is_inference())
    compiled_only(compiled, traces=2)


@pytest.mark.filterwarnings("ignore:.*has a graph break")
@pytest.mark.parametrize("is_on", [lambda x: torch.is_inference_mode_enabled(), lambda x: (x + 1).is_inference()])
def test_code_that_asks_about_inference_mode_gets_the_answer(is_on):
    compiled = magi_compile(lambda x: x.sin() * (2 if is_on(x) else 3))
    for mode in MODES * 2:
        with mode():
            agrees(compiled, torch.ones(3))


# Convolutions


@pytest.fixture
def one_thread():
    """ATen's choice of a convolution has the most thresholds there."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


def convolutions(rank):
    plain, transposed = getattr(nn, f"Conv{rank}d"), getattr(nn, f"ConvTranspose{rank}d")
    return nn.Sequential(plain(8, 8, 3, padding=1), plain(8, 8, 1), plain(8, 8, 3, groups=8), transposed(8, 8, 2))


SIZES = {1: [(9,), (3000,)], 2: [(5, 6), (60, 50)], 3: [(4, 5, 6), (60, 50, 4)]}


@pytest.mark.parametrize(
    "rank, layout, is_trained, backend",
    [
        *((rank, torch.contiguous_format, False, "eager") for rank in SIZES),
        (2, torch.channels_last, False, "eager"),
        (2, torch.contiguous_format, False, "inductor"),
        pytest.param(2, torch.channels_last, True, "inductor", marks=pytest.mark.slow),
        pytest.param(3, torch.contiguous_format, False, "inductor", marks=pytest.mark.slow),
    ],
    indirect=["backend"],
)
def test_a_convolution_serves_every_batch_and_size(rank, layout, is_trained, backend, one_thread):
    model, eager = compiled_and_eager(convolutions(rank), dynamic_arg_dims={"input": [0, *range(2, 2 + rank)]})
    small, large = SIZES[rank]
    for batch, sizes in [(2, small), (17, small), (2, large), (1, large), (1, small)]:
        x = torch.randn(batch, 8, *sizes).contiguous(memory_format=layout).requires_grad_(is_trained)
        with torch.set_grad_enabled(is_trained):
            found, expected = model(x), eager(x)
        close(found, expected)
        if is_trained:
            close(*(torch.autograd.grad(each.square().sum(), x) for each in (found, expected)))
    compiled_only(model, traces=2)  # the second is for a batch of 1


def test_a_threshold_that_changes_the_layout_is_still_guarded(one_thread):
    layer = nn.Conv3d(8, 8, 3)
    compiled = magi_compile(lambda x: layer(x) * layer(x).is_contiguous(), dynamic_arg_dims={"x": [2, 3, 4]})
    for sizes in SIZES[3]:
        with torch.no_grad():
            agrees(compiled, torch.randn(1, 8, *sizes).contiguous(memory_format=torch.channels_last_3d))
    compiled_only(compiled, traces=2)


def test_an_image_that_is_smaller_than_the_kernel_is_still_an_error():
    model = magi_compile(nn.Sequential(nn.Conv2d(2, 2, 5), nn.ReLU()), dynamic_arg_dims={"input": [2, 3]})
    model(torch.randn(1, 2, 9, 8))
    with pytest.raises(RuntimeError, match="Kernel size"):
        model(torch.randn(1, 2, 4, 8))
    assert explain(model).eager_calls == 1


def test_a_sum_serves_short_and_long_inputs(inductor):
    compiled = magi_compile(lambda x: (x.exp().mean((2, 3)), x.softmax(2), x.sum(2)), dynamic_arg_dims={"x": [2, 3]})
    for sizes in [(7, 9), (2, 2), (17, 33), (300, 300), (5000, 3)]:
        agrees(compiled, torch.rand(2, 3, *sizes))
    compiled_only(compiled, traces=1)


# Orders of calls


def breaks_if_long(x, scale):
    y = x.sin()
    if len(x) > 4:
        print(end="")
    return y * scale


def pins_a_float(x, scale):
    return x.sin() * math.log(scale)


@pytest.mark.parametrize(
    "function, calls",
    [(breaks_if_long, [(1, 2.0), (3, 2.0), (5, 2.0), (7, 2.0)]), (pins_a_float, [(3, n + 0.5) for n in range(1, 6)])],
)
def test_calls_with_and_without_a_break_hit_in_any_order(function, calls):
    for order in (calls, calls[::-1]):
        compiled = magi_compile(function, config_patch=settings(fullgraph=False, assert_cache_hit=order is not calls))
        for rows, scale in order:
            agrees(compiled, torch.randn(rows, 4), scale)
    assert compiled_only(compiled, traces=0).breaks


# Sizes from float arithmetic


class FittedToABox(nn.Module):
    """Scales and pads an image as detection models do."""

    def __init__(self):
        super().__init__()
        self.stages = nn.Sequential(*(nn.Sequential(nn.Conv2d(2, 2, 3, 2, 1), nn.ReLU()) for _ in range(2)))

    def forward(self, image):
        scale = min(24 / min(image.shape[2:]), 50 / max(image.shape[2:]))
        image = nn.functional.interpolate(image, scale_factor=scale, mode="bilinear", recompute_scale_factor=True)
        padded = image.new_zeros(1, 2, *(math.ceil(size / 16) * 16 for size in image.shape[2:]))
        padded[..., : image.shape[2], : image.shape[3]] = image
        return self.stages(padded)


@pytest.mark.parametrize("backend", ["eager", pytest.param("inductor", marks=pytest.mark.slow)], indirect=True)
def test_pieces_take_a_size_from_long_float_arithmetic_as_a_plain_symbol(backend):
    model, eager = compiled_and_eager(FittedToABox(), dynamic_arg_dims={"image": [2, 3]})
    for sizes in [(30, 44), (45, 31), (20, 31), (9, 90)]:
        with torch.no_grad():
            close(model(image := torch.rand(1, 2, *sizes)), eager(image))
    pieces = [piece.texts["graph"] for variant in compiled_only(model).variants for piece in variant.pieces]
    assert len(pieces) > 1 and not any("ToInt" in text for text in pieces)
