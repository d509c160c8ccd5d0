"""What is fused with a convolution, and the layout of images between pieces."""

import json

import pytest
import torch
from support import agrees, close, compiled_and_eager, compiled_only, unstored, wave
from torch import nn
from torch.nn import functional as F

from magi_compiler import explain, magi_compile
from magi_compiler.backends.eager import EagerBackend
from magi_compiler.config import CompileConfig
from magi_compiler.graph.writer import write_graph
from magi_compiler.kernels import autotune
from magi_compiler.kernels.operations import ChannelNormOptions, ConvolutionOptions
from magi_compiler.kernels.sites.channel_norm import ChannelNormSite
from magi_compiler.kernels.sites.fused_convolution import FusedConvolutionSite
from magi_compiler.kernels.sites.group_norm import GroupNormSite
from magi_compiler.passes import convolution_kernels, group_norm_kernels, manager
from magi_compiler.passes.site_ops import site_op

pytestmark = unstored


@pytest.fixture(autouse=True)
def inference():
    with torch.no_grad():
        yield


@pytest.fixture
def sites(monkeypatch):
    """Has the eager backend run the passes, with ATen at each site. Lists the sites' epilogues, norms first."""
    found, tuner = [], autotune.Tuner(None, None)

    def rewrite(graph, config):
        convolution_kernels.rewrite(graph, config)
        group_norm_kernels.rewrite(graph, config)
        for node in graph.find_nodes(op="call_function", target=site_op("group_norm")):
            *operands, options = node.args
            found.append(f"groups {json.loads(options)[-1]}")
            node.target, node.args = running(GroupNormSite(options, {}, tuner)), tuple(operands)
        for node in graph.find_nodes(op="call_function", target=site_op("channel_norm")):
            *operands, text = node.args
            options, names = ChannelNormOptions.from_text(text), ("weight", "bias", "offset", "old")
            steps = [name for name, each in zip(names, operands[1:], strict=True) if each is not None]
            found.append(" ".join(["channels", *steps, options.activation, str(options.last_frames)]))
            node.target, node.args = running(ChannelNormSite(text, {}, tuner)), tuple(operands)
        for node in graph.find_nodes(op="call_function", target=site_op("fused_convolution")):
            *operands, options = node.args
            steps = ["norm"] * (operands[3] is not None) + ["residual"] * (operands[7] is not None)
            steps += ["margins"] * bool(ConvolutionOptions.from_text(options).margins)
            found.append(" ".join([*steps, ConvolutionOptions.from_text(options).activation]).removesuffix(" none"))
            node.target, node.args = running(FusedConvolutionSite(options, {}, tuner)), tuple(operands)

    def running(site):
        return lambda *operands: site.run(*operands)

    def compile(self, request):
        return write_graph(request.piece.module_without_meta(lambda graph: rewrite(graph, self.config)).graph).script

    monkeypatch.setattr(EagerBackend, "compile", compile)
    monkeypatch.setattr(manager, "keeps_channels_last", lambda config: True)
    return found


def convolve(x, w):
    return F.conv2d(x, w, padding=1)


def norm(x, w, **options):
    return F.batch_norm(x, w[:, 0, 0, 0], w[:, 0, 0, 1].exp(), w[:, 0, 1, 0], w[:, 0, 1, 1], **options)


def all_in_place(x, w):
    y = norm(convolve(x, w), w, eps=0.5)
    y += x
    return F.relu(y, inplace=True)


def input_written_before_the_sum(x, w):
    y = convolve(x, w)
    x.mul_(2)
    return y + x


def residual_written_before_the_activation(x, w):
    other = x * 2
    y = convolve(x, w) + other
    other.zero_()
    return y.relu(), other


def sum_into_the_input(x, w):
    x += convolve(x, w)
    return x.relu()


def written_after_it_is_padded(x, w):
    y = F.conv2d(F.pad(x, (1, 1, 1, 1)), w)
    x.mul_(2)
    return y.relu()


def read_before_it_is_overwritten(x, w):
    y = convolve(x, w)
    before = y * 2
    return y.relu_(), before


def written_between_convolutions(x, w):
    y = convolve(x, w)
    y[:, 1] = 0
    return convolve(y, w)


def overwritten_and_used_twice(x, w):
    y = convolve(x, w)
    y.relu_()
    return y + convolve(y, w), y


@pytest.mark.parametrize(
    "function, expected",
    [
        (all_in_place, ["norm residual relu"]),
        (lambda x, w: F.silu((x + convolve(x, w)) / 1.0), ["residual silu"]),
        (lambda x, w: F.gelu(F.conv2d(x, w, w[:, 0, 0, 0], padding="same"), approximate="tanh"), ["gelu_tanh"]),
        (lambda x, w: (convolve(x, w) + norm(convolve(x * 2, w), w)).relu(), ["norm", "residual relu"]),
        (lambda x, w: F.conv1d(x[:, :, 0], w[:, :, 0], stride=[2]).relu().view(-1), ["relu"]),
        (lambda x, w: F.conv3d(x[:, :, None], w[:, :, None], padding="valid", dilation=2), ["none"]),
        (lambda x, w: convolve(x.contiguous(memory_format=torch.channels_last), w).relu(), ["relu"]),
        (lambda x, w: F.interpolate(F.conv2d(x[..., :3, :3], w).relu(), scale_factor=2), ["relu"]),
        (lambda x, w: (convolve(x, w) + x[:1]).relu(), ["none"]),
        (lambda x, w: torch.add(convolve(x, w), x, alpha=2), ["none"]),
        (lambda x, w: convolve(x, w) + x.double(), ["none"]),
        (lambda x, w: convolve(x, w) / 2, ["none"]),
        (lambda x, w: (y := convolve(x, w)) + y, ["none"]),
        (lambda x, w: (y := convolve(x, w), y.relu()), ["none"]),
        (lambda x, w: F.batch_norm(convolve(x, w), None, None, training=True), ["none"]),
        (input_written_before_the_sum, ["none"]),
        (written_after_it_is_padded, ["relu"]),
        (lambda x, w: F.conv2d(F.pad(x, (0, 1, 3, 1)), w, stride=2, padding=(0, 1)).relu(), ["margins relu"]),
        (lambda x, w: F.conv2d(F.pad(x, (0, 1), value=1.0), w).relu(), ["relu"]),
        (residual_written_before_the_activation, ["residual"]),
        (sum_into_the_input, ["none"]),
        (read_before_it_is_overwritten, ["none"]),
        (written_between_convolutions, ["none", "none"]),
        (overwritten_and_used_twice, ["relu", "residual"]),
        (lambda x, w: convolve(F.silu(F.group_norm(x, 2, w[0, :, 0, 0]), inplace=True), w), ["groups silu", "none"]),
        (lambda x, w: F.group_norm(convolve(x, w), 4, eps=0.1).flatten(2), ["groups none", "none"]),
        (lambda x, w: F.group_norm(x.to(memory_format=torch.channels_last), 1).relu().flatten(), ["groups relu"]),
        (lambda x, w: F.group_norm(x, 2).relu(), []),
        (lambda x, w: F.conv2d(x, w[:, :2], groups=2), []),
        (lambda x, w: F.hardtanh(F.conv2d(9 * x, w[:, :1], groups=4), 0.0, 6.0, True), ["relu6"]),
        (lambda x, w: F.hardtanh(convolve(x, w), 0.0, 5.0), ["none"]),
        (lambda x, w: F.hardswish(F.conv2d(x.repeat(1, 8, 1, 1), w.repeat(1, 4, 1, 1), groups=2)), ["hardswish"]),
        (lambda x, w: norm(F.conv_transpose2d(x, w, w[0, :, 0, 0], 2, 1, 1), w).relu(), ["norm relu"]),
        (lambda x, w: F.conv_transpose2d(F.pad(x, (1, 1, 1, 1)), w[:, :3], stride=(3, 2), dilation=(2, 1)), ["none"]),
        (lambda x, w: F.gelu(F.conv_transpose1d(x[:, :, 0], w[:, :1, 0], stride=2, groups=4)), ["gelu"]),
        (lambda x, w: F.conv_transpose2d(x, w[:, :1], groups=2), []),
        (lambda x, w: F.conv_transpose2d(x, w, stride=(2, 4)), []),
        (lambda x, w: F.conv_transpose2d(x, w, stride=2, dilation=2), []),
        (lambda x, w: F.conv_transpose2d(x, w, output_padding=1, dilation=2), []),
        (lambda x, w: F.conv2d(x[0], w), []),
        (lambda x, w: convolve(x.double(), w.double()), []),
    ],
)
def test_what_is_fused(function, expected, sites):
    x, w = torch.randn(2, 4, 5, 6), torch.randn(4, 4, 3, 3)
    compiled = magi_compile(function)
    eager, found = function(x.clone(), w), agrees(compiled, x, w)
    close(found, eager, check_stride=True)
    assert sites == expected


def test_zeros_that_the_model_adds_make_nan_of_an_infinite_weight(sites):
    x, w = torch.rand(2, 16, 5, 6), torch.rand(16, 16, 3, 3)
    w[0, 0, 0, 0] = torch.inf
    found = agrees(magi_compile(lambda x, w: F.conv2d(F.pad(x, (1, 1, 1, 1)), w).relu()), x, w)
    assert found[:, 0, 0].isnan().all() and sites == ["margins relu"]


class Unit(nn.Sequential):
    def __init__(self, width, window, activation=nn.Identity):
        super().__init__(nn.Conv2d(width, width, window, padding=window // 2), nn.BatchNorm2d(width), activation())
        self[1].running_mean.normal_()


class Residual(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.units = nn.Sequential(Unit(width, 1, nn.ReLU), Unit(width, 3, nn.ReLU), Unit(width, 1))

    def forward(self, x):
        y = self.units(x)
        y += x
        return y.relu_()


class Network(nn.Module):
    def __init__(self, width=4, peek=lambda x: None):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, width, 3, 2), nn.GroupNorm(2, width), nn.SiLU())
        self.blocks = nn.ModuleList(Residual(width) for _ in range(3))
        self.peek = peek
        self.eval()

    def forward(self, x):
        first = self.stem(x)
        x = first
        for block in self.blocks:
            x = block(x)
        return x, self.peek(first)


def moved_images(model):
    """The images are 4 x 5 x 6, and the glue checks the shape of each that crosses a cut."""
    return explain(model).variants[0].glue.count(", 5, 6, 4)")


@pytest.mark.parametrize(
    "peek, moved",
    [
        (lambda x: None, 3),
        (lambda x: x.view(-1) * 2, 3),
        (lambda x: x, 2),
        (lambda x: x[0], 2),
        (wave, 2),
        (lambda x: x.add_(1).sum(), 2),
        (lambda x: x.as_strided((7,), (3,), 1) * 2, 2),
    ],
)
def test_only_an_image_that_nothing_else_sees_crosses_with_its_channels_last(peek, moved, sites):
    model, eager = compiled_and_eager(Network(peek=peek))
    x = torch.randn(2, 3, 11, 13)
    close(model(x), eager(x), check_stride=True)
    assert moved_images(model) == moved
    assert sites[2:5] == ["norm relu", "norm relu", "norm residual relu"]


def test_training_keeps_eagers_layout(sites):
    model, eager = compiled_and_eager(Network())
    with torch.enable_grad():
        close(model(x := torch.randn(2, 3, 11, 13)), eager(x))
    assert moved_images(model) == 0


def generated_code(model):
    return [piece.texts["generated code"] for piece in explain(model).variants[0].pieces]


def test_on_inductor_with_live_weights_and_any_size(inductor, monkeypatch):
    winners = []

    def ours(names):
        winners.append(next(name for name in ("Winograd", "direct", "two-pass") if name in names))
        return winners[-1]

    monkeypatch.setattr(autotune, "fastest", ours)
    model, eager = compiled_and_eager(Network(32), dynamic_arg_dims={"x": [0, 2, 3]})
    for shape in [(2, 3, 11, 13), (5, 3, 20, 9)]:
        close(model(x := torch.randn(shape)), eager(x), check_stride=True)
        for each in (model, eager):
            each.blocks[1].units[1][0].weight.data.mul_(2)
            each.blocks[2].units[2][1].running_var.data.add_(1)
    compiled_only(model, traces=1)
    assert {"direct", "two-pass"} <= set(winners)
    assert "Winograd" in winners or not torch.backends.mkldnn.is_available()
    _, middle, last_block = generated_code(model)
    assert "cpp_fused" not in middle and "cpp_fused" in last_block


def test_a_transposed_convolution_on_inductor_reads_the_live_weight_at_any_size(inductor, monkeypatch):
    monkeypatch.setattr(autotune, "fastest", lambda names: next(name for name in names if name == "direct"))
    layers = nn.Sequential(nn.ConvTranspose2d(16, 8, 3, 2, 1, 1), nn.BatchNorm2d(8), nn.ReLU()).eval()
    model, eager = compiled_and_eager(layers.to(memory_format=torch.channels_last), dynamic_arg_dims={"input": [2, 3]})
    for sides in [(5, 7), (90, 99)]:
        x = torch.randn(2, *sides, 16).movedim(-1, 1)
        close(model(x), eager(x), check_stride=True)
        for each in (model, eager):
            each[0].weight.data.mul_(2)
    assert set(compiled_only(model, traces=1).kernels.values()) == {"direct"}
    assert "cpp_fused" not in generated_code(model)[0]


def test_under_the_cpus_autocast(sites):
    model, eager = compiled_and_eager(Network())
    with torch.autocast("cpu"):
        close(model(x := torch.randn(2, 3, 11, 13)), eager(x), rtol=2**-6, atol=2**-7, check_stride=True)
    compiled_only(model)
    assert sites[1:4] == ["norm relu", "norm relu", "norm residual relu"]


@pytest.mark.slow
def test_our_kernel_reads_float32_statistics_under_autocast(inductor, monkeypatch):
    monkeypatch.setattr(autotune, "fastest", lambda names: next(name for name in names if name == "direct"))
    model, eager = compiled_and_eager(Unit(16, 3, nn.ReLU6).eval(), dynamic_arg_dims={"input": 0})
    x = torch.randn(2, 16, 11, 13)
    with torch.autocast("cpu"):
        found, expected = model(x), eager(x)
    assert (found.dtype, found.stride()) == (expected.dtype, expected.stride())
    assert (found - eager(x)).norm() <= 1.1 * (expected - eager(x)).norm()
    assert list(compiled_only(model).kernels.values()) == ["direct"]


@pytest.mark.parametrize("switch", ["matrix_kernels", "convolution_kernels", "channels_last"])
def test_each_switch_keeps_eagers_layout_between_pieces(switch):
    config = CompileConfig(backend="inductor")
    assert manager.keeps_channels_last(config)
    setattr(config.pass_config, switch, False)
    assert not manager.keeps_channels_last(config)


@pytest.fixture
def convolved(sites, monkeypatch):
    """Lists the sizes of the image and of the window, and the padding, of each convolution that a site runs."""
    found, run = [], FusedConvolutionSite.run

    def spy(site, x, weight, *others):
        found.append((x.shape[1:-1], weight.shape[2:], ConvolutionOptions.from_text(site.options).padding))
        return run(site, x, weight, *others)

    monkeypatch.setattr(FusedConvolutionSite, "run", spy)
    return found


@pytest.fixture
def ours_wins_on_a_gpu(monkeypatch):
    monkeypatch.setattr("magi_compiler.kernels.cuda.timing.fastest", lambda candidates, *_: list(candidates)[-1])


def causal(old, new, w):
    """A step of a video decoder, which also returns the last frames for its next step."""
    new = F.silu(F.normalize(new))
    last = new[:, :, -2:].clone()
    x = torch.cat([old, new], 2) if old.size(2) else new
    return F.conv3d(F.pad(x, (1, 1, 1, 1, 2 - old.size(2), 0)), w, w[:, 0, 0, 0, 1]), last


def written_after_padding(x, w):
    padded = F.pad(x, (1, 1, 1, 1))
    x.mul_(2)
    return F.conv2d(padded, w)


def new_rows_written(x, w, early):
    new = x.sin()
    if early:
        new.add_(1)
    y = F.conv2d(torch.cat([x, new], 2), w)
    return y, new.mul_(2)


def doubled(x):
    return F.interpolate(x.float(), scale_factor=2).type_as(x)


def with_value(x, at, value):
    return torch.where(torch.arange(x.numel(), device=x.device).view_as(x) == at, value, x)


def first_row(x, w):
    return F.conv2d(F.pad(x[:, :, :1], (0, 0, 2, 0)), w)


def under_autocast(x, w):
    with torch.autocast("cuda", torch.bfloat16):
        return F.conv2d(F.pad(x.round(), (1, 1, 1, 1)), w.round(), w[:, 0, 0, 0].round())


SQUARE, CUBE = (3, 3), (3, 3, 3)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "function, expected",
    [
        (lambda x, w: F.conv2d(F.pad(x, (2, 2, 1, 1)), w, padding=1), ((5, 6), SQUARE, (2, 3))),
        (lambda x, w: F.conv2d(F.pad(x, (1, 2, 0, 1)), w, stride=2), ((6, 7), SQUARE, (0, 1))),
        (lambda x, w: F.conv2d(F.pad(x, (1, 1), value=0.5), w), ((5, 8), SQUARE, (0, 0))),
        (lambda x, w: F.conv2d(F.pad(x, (1, 1, 1, 1), "reflect"), w), ((7, 8), SQUARE, (0, 0))),
        (lambda x, w: F.conv2d(F.pad(x, (1, 1, -1, 1)), w), ((5, 8), SQUARE, (0, 0))),
        (lambda x, w: F.conv2d(F.pad(x[:, :2], (1, 1, 1, 1, 1, 1)), w), ((7, 8), SQUARE, (0, 0))),
        (lambda x, w: F.conv2d(F.pad(x[:, :, :0], (0, 0, 2, 2)), w), ((4, 6), SQUARE, (0, 0))),
        (written_after_padding, ((7, 8), SQUARE, (0, 0))),
        (under_autocast, ((5, 6), SQUARE, (1, 1))),
        (lambda x, w: F.conv2d(F.pad(x[:, :, :2], (0, 0, 0, 1)), w), ((2, 6), (2, 3), (0, 0))),
        (lambda x, w: first_row(x, with_value(w, 37, torch.nan)), ((1, 6), (1, 3), (0, 0))),
        (lambda x, w: first_row(x, with_value(w, 37, torch.inf)), ((1, 6), (1, 3), (0, 0))),
        (lambda x, w: first_row(x, with_value(w, 43, torch.inf)), ((1, 6), (1, 3), (0, 0))),
        (lambda x, w: F.conv2d(F.pad(x[:, :, :1], (0, 0, 2, 0)), w, padding=1), ((3, 6), SQUARE, (1, 1))),
        (lambda x, w: new_rows_written(x, w, early=False), ((10, 6), SQUARE, (0, 0))),
        (lambda x, w: new_rows_written(x, w, early=True), ((10, 6), SQUARE, (0, 0))),
        (lambda x, w: (F.conv2d(torch.cat([x, y := x.sin()], -2), w), y.view(-1)), ((10, 6), SQUARE, (0, 0))),
        (lambda x, w: F.conv2d(torch.cat([x, x.sin(), x], 2), w), ((15, 6), SQUARE, (0, 0))),
        (lambda x, w: convolve(doubled(with_value(x, 37, torch.inf)), w), ((10, 12), SQUARE, (1, 1))),
    ],
)
def test_what_is_folded_into_a_convolution_on_a_gpu(function, expected, convolved):
    x, w = torch.randn(2, 4, 5, 6, device="cuda"), torch.randn(4, 4, 3, 3, device="cuda")
    close(magi_compile(function)(x.clone(), w), function(x, w), check_stride=True, equal_nan=True, atol=1e-4, rtol=1e-4)
    assert convolved[-1] == expected


@pytest.mark.gpu
@pytest.mark.parametrize(
    "old, new, frames, window", [(0, 1, 1, (1, 3, 3)), (1, 1, 3, CUBE), (1, 2, 4, CUBE), (2, 4, 6, CUBE)]
)
def test_a_causal_convolution_pads_only_its_frames(old, new, frames, window, convolved, sites):
    operands = (
        torch.randn(2, 4, old, 5, 6, device="cuda"),
        torch.randn(2, new, 4, 5, 6, device="cuda").transpose(1, 2),
        torch.randn(4, 4, *CUBE, device="cuda"),
    )
    close(magi_compile(causal)(*operands), causal(*operands))
    assert convolved[-1] == ((frames, 5, 6), window, (0, 1, 1))
    assert sites[0] == ("channels old silu " if old else "channels silu ") + str(min(new, 2))


def rms(x, w):
    return F.normalize(x.float()).to(x.dtype) * 2.0 * w[:, :1, :1, 0] + 0.0


def normalised_then_written(x, w):
    y = F.normalize(x[:, :, None])
    z = F.conv3d(y, w[:, :, None])
    y.add_(1)
    return z, y[:, :, -1:].clone()


def written_inside_the_norm(x, w):
    y = F.normalize(x)
    x.add_(1)
    return convolve(y * 2, w)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "function, expected",
    [
        (lambda x, w: F.silu(rms(F.conv2d(x, w, w[:, 0, 0, 0]), w)), "channels weight offset silu 0"),
        (lambda x, w: convolve(rms(x.bfloat16(), w.bfloat16()), w.bfloat16()), "channels weight none 0"),
        (lambda x, w: convolve((F.normalize(x) + w[:1, :, :1, :1]) * 3, w), "none"),
        (lambda x, w: (F.normalize(convolve(x, w)) + w[:1, :, :1, :1]) * 3, "channels bias none 0"),
        (
            lambda x, w: F.normalize(convolve(x, w), eps=9.0) * w[0, :, :1, :1] * w[1, :, :1, :1],
            "channels weight none 0",
        ),
        (lambda x, w: (F.normalize(convolve(x, w)) + 1).relu(), "channels none 0"),
        (lambda x, w: F.normalize(convolve(x, w)) * x[0, 0, 0], "channels none 0"),
        (lambda x, w: (y := F.normalize(convolve(x, w)), y * 2), "channels none 0"),
        (lambda x, w: F.normalize(convolve(x, w), p=1), "none"),
        (lambda x, w: F.normalize(convolve(x, w), dim=-1), "none"),
        (lambda x, w: F.normalize(convolve(x, w).half()), "none"),
        (normalised_then_written, "channels none 0"),
        (written_inside_the_norm, "none"),
    ],
)
def test_what_a_norm_over_the_channels_takes_in_on_a_gpu(function, expected, sites):
    x, w = torch.randn(2, 4, 5, 6, device="cuda"), torch.randn(4, 4, 3, 3, device="cuda")
    found, eager = magi_compile(function)(x.clone(), w), function(x, w)
    is_rounded = isinstance(eager, torch.Tensor) and eager.dtype is not torch.float32
    close(found, eager, check_stride=True, atol=0.2 if is_rounded else 1e-4, rtol=0.02 if is_rounded else 1e-4)
    assert sites[0] == expected


def bias_written_before_the_norm(x, w):
    y = F.conv2d(x, w, bias := w[:, 0, 0, 0] * 2)
    bias.zero_()
    return F.group_norm(y, 2)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "function, rows",
    [
        (lambda x, w: F.silu(F.group_norm(F.conv2d(x, w, w[:, 0, 0, 0]), 2)), 1),
        (lambda x, w: convolve(F.group_norm(F.conv2d(x, w, w[:, 0, 0, 0]) + x[:, :, :1, :1], 2), w), 2),
        (lambda x, w: (y := convolve(x, w) + x[:1, :, :1, :1], convolve(F.group_norm(y, 2), w)), 1),
        (lambda x, w: convolve(F.group_norm(convolve(x, w) + x[:, :, :1], 2), w), 0),
        (lambda x, w: F.group_norm(F.conv2d(x, w, w[:, 0, 0, 0]).mul_(x[:, :, 2:, 2:]), 2), 0),
        (bias_written_before_the_norm, 0),
    ],
)
def test_a_group_norm_on_a_gpu_takes_in_what_is_added_to_each_channel(function, rows, sites, monkeypatch):
    offsets, run = [], GroupNormSite.run
    monkeypatch.setattr(GroupNormSite, "run", lambda *given: offsets.append(given[-1]) or run(*given))
    x, w = torch.randn(2, 4, 5, 6, device="cuda"), torch.randn(4, 4, 3, 3, device="cuda")
    close(magi_compile(function)(x, w), function(x, w), check_stride=True, atol=1e-4)
    assert (0 if offsets[-1] is None else len(offsets[-1])) == rows


@pytest.mark.gpu
def test_a_group_norm_on_inductor_on_a_gpu(inductor, ours_wins_on_a_gpu):
    layers = nn.Sequential(nn.Conv2d(3, 8, 3, 2), nn.GroupNorm(2, 8), nn.SiLU(), nn.Conv2d(8, 8, 3, groups=8))
    model, eager = compiled_and_eager(layers.cuda(), dynamic_arg_dims={"input": [0, 2, 3]})
    for shape in [(2, 3, 11, 13), (5, 3, 20, 9)]:
        close(model(x := torch.randn(shape, device="cuda")), eager(x), check_stride=True, atol=1e-4)
    assert "Triton in one launch" in compiled_only(model, traces=1).kernels.values()


class VideoBlock(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(8, 8, *CUBE) / 8)

    def forward(self, x, old):
        y, last = causal(old, x, self.weight)
        return y + x, last


class VideoDecoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.grow, self.blocks = nn.Conv2d(8, 8, 3, padding=1), nn.ModuleList(VideoBlock() for _ in range(2))

    def forward(self, frames, cache):
        x = self.grow(doubled(frames))[None].transpose(1, 2)
        for at, block in enumerate(self.blocks):
            x, cache[at] = block(x, cache[at])
        return x, cache


@pytest.mark.gpu
def test_a_video_decoder_on_inductor_with_live_weights_and_any_size(inductor, ours_wins_on_a_gpu):
    dims = {"frames": [2, 3], "cache": [3, 4]}
    model, eager = compiled_and_eager(VideoDecoder().cuda(), dynamic_arg_dims=dims)
    for rows, columns in [(3, 4), (5, 2)]:
        frames = torch.randn(3, 8, rows, columns, device="cuda")
        cache = [torch.randn(1, 8, 2, 2 * rows, 2 * columns, device="cuda") for _ in range(2)]
        (found, ours), (expected, theirs) = model(frames, list(cache)), eager(frames, cache)
        close(
            [each[0] for each in (found, *ours)],
            [each[0] for each in (expected, *theirs)],
            check_stride=True,
            atol=1e-4,
        )
        for each in (model, eager):
            each.grow.weight.data.mul_(2)
    assert "Triton" in compiled_only(model, traces=1).kernels.values()
    assert explain(model).variants[0].glue.count(", 8), (") == 2  # both blocks take their images channels-last


@pytest.mark.slow
def test_a_causal_decoder_of_diffusers_serves_other_sizes_once_its_cache_is_full():
    diffusers = pytest.importorskip("diffusers")
    vae = diffusers.AutoencoderKLWan(base_dim=4, dim_mult=[1], num_res_blocks=0, temperal_downsample=[]).eval()
    latents = [torch.randn(1, 16, *sizes) for sizes in [(3, 4, 4), (4, 3, 5)]]
    expected = [vae.decode(each).sample for each in latents]
    magi_compile(vae.decoder)
    close([vae.decode(each).sample for each in latents], expected)
    report = compiled_only(vae.decoder, traces=3)
    assert report.variants[-1].dynamic_dims["feat_cache[1]"] == [3, 4]
