"""A loop whose count follows a size runs in Python with its body compiled once. Other loops are unrolled."""

import runpy

import pytest
import torch
from support import agrees, close, compiled_and_eager, compiled_only, gradients, settings
from torch import nn
from torch.utils.checkpoint import checkpoint

from magi_compiler import explain, magi_compile

W = torch.linspace(-1, 1, 16).reshape(4, 4)


def recurrent(x):
    state, states = torch.zeros(2, 4), []
    for step in range(x.shape[1]):
        state = torch.tanh(x[:, step] + state @ W)
        states.append(state)
    return torch.stack(states, 1) * 2


def over_unbound(x):
    total = ()
    for step, column in enumerate(x.unbind(1)):
        total += ((column @ W).sin() + step,)
    return torch.cat(total).cos()


def over_a_tensor(x):
    total = x.new_zeros(2, 4)
    for column in x.transpose(0, 1):
        total = (total @ W + column).tanh()
    return total


def into_a_buffer(x):
    out, (_, length, _) = torch.empty_like(x), x.size()
    for step in reversed(range(1 + (length * 2 - 1) // 2)):
        out[:, step] = (x[:, step] @ W).relu()
    return out + 1


def project(x):
    return (x @ W).tanh()


def comprehension(x):
    return torch.stack([project(x[:, step]) for step in range(x.size(1))]).sum(0) + 1


def in_a_callee(x):
    return recurrent(x.sin()).mean(1) + over_a_tensor(x)


def tiles(x):
    image, rows = x[0, :, :1] * x[1, :, 0], []
    height, width = image.shape
    for top in range(0, height, 1):
        row = []
        for left in range(0, width, 1):
            row.append(image[top : top + 1, left : left + 1].sin() * 2)
        rows.append(row)
    joined = []
    for row in rows:
        joined.append(torch.cat(row, 1))
    return torch.cat(joined) + 1


@pytest.mark.parametrize(
    "function", [recurrent, over_unbound, over_a_tensor, into_a_buffer, comprehension, in_a_callee, tiles]
)
def test_no_length_after_the_third_needs_a_trace(function):
    compiled, traces = magi_compile(function), []
    for length in (3, 4, 5, 6, 9):
        agrees(compiled, torch.randn(2, length, 4))
        traces.append(compiled_only(compiled).traces)
    assert traces[0] == 1 and traces[2] == traces[-1], explain(compiled)
    restarted = magi_compile(function)
    for length in (7, 4, 3):
        agrees(restarted, torch.randn(2, length, 4))
    assert all("loop" in each.cause for each in compiled_only(restarted, traces=0).breaks)


def test_a_warm_cache_serves_an_unrolled_length_after_a_split_one():
    for lengths in ((3, 4), (4, 3)):
        compiled = magi_compile(recurrent)
        for length in lengths:
            agrees(compiled, torch.randn(2, length, 4))
    compiled_only(compiled, traces=0)


@pytest.mark.parametrize("length, dims", [(300, None), (3, {"x": 1})])
def test_a_long_loop_or_one_over_a_dynamic_dim_is_never_unrolled(length, dims):
    agrees(compiled := magi_compile(recurrent, dynamic_arg_dims=dims), torch.randn(2, length, 4))
    pieces = [piece for variant in compiled_only(compiled).variants for piece in variant.pieces]
    assert max(piece.texts["graph"].count("tanh") for piece in pieces) == 1


def test_a_few_iterations_of_a_large_body_are_not_unrolled_if_their_count_may_vary(monkeypatch):
    monkeypatch.setattr("magi_compiler._torch.dynamo.size_loops._MANY_NODES", 5)

    def frame_by_frame(x: torch.Tensor):
        return over_a_tensor(x.transpose(0, 1))

    def with_static_frames(x: torch.Tensor):
        return over_a_tensor(x)

    agrees(compiled := magi_compile(frame_by_frame), torch.randn(3, 2, 4))
    assert compiled_only(compiled).breaks
    agrees(compiled := magi_compile(with_static_frames), torch.randn(2, 3, 4))
    assert not compiled_only(compiled).breaks


class Cell(nn.Module):
    def __init__(self):
        super().__init__()
        self.cells, self.head = nn.ModuleList(nn.GRUCell(4, 4) for _ in range(2)), nn.Linear(4, 2)

    def forward(self, x):
        states = [torch.zeros(2, 4) for _ in self.cells]
        for step in range(x.shape[1]):
            value = x[:, step]
            for depth, cell in enumerate(self.cells):
                value = states[depth] = cell(value, states[depth])
        return self.head(value)


def test_a_recurrent_cell_trains(backend):
    model, eager = compiled_and_eager(Cell(), dynamic_arg_dims={"x": 1})
    traces = []
    for length in (3, 6):
        x = torch.randn(2, length, 4)
        close(gradients(model, x), gradients(eager, x))
        traces.append(compiled_only(model).traces)
    assert traces == [4, 4]  # the zeros, the first step, whose state needs no gradient, the others, and the head


class Layered(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(4, 4) for _ in range(4))

    def forward(self, x):
        total = 0
        for depth in range(x.shape[1]):
            total = total + self.layers[depth](x[:, depth])
        for layer, column in zip(self.layers, x.unbind(1), strict=False):
            total = total + layer(column)
        for part in x.chunk(2, -1):
            total = total + part.sum()
        return total


def under_a_checkpoint(x):
    return checkpoint(over_a_tensor, x, use_reentrant=False)


@pytest.mark.parametrize(
    "function, options", [(Layered(), {}), (under_a_checkpoint, {}), (recurrent, {"fullgraph": True})]
)
def test_other_loops_are_unrolled(function, options):
    compiled = magi_compile(lambda x: function(x), config_patch=settings(**options))
    for length in (2, 3, 4):
        agrees(compiled, torch.randn(2, length, 4))
    assert not compiled_only(compiled, traces=3).breaks


def test_a_loop_with_no_source_is_unrolled(tmp_path):
    (path := tmp_path / "gone.py").write_text("def f(x):\n    for row in x:\n        x = x + row\n    return x")
    compiled = magi_compile(runpy.run_path(str(path))["f"])
    path.unlink()
    for length in (2, 3):
        agrees(compiled, torch.randn(length, 4))
    assert not compiled_only(compiled, traces=2).breaks


def test_a_fixed_count_stays_unrolled_when_other_sizes_change():
    compiled = magi_compile(over_unbound)
    for rows in (2, 3, 4):
        agrees(compiled, torch.randn(rows, 6, 4))
    assert not compiled_only(compiled, traces=2).breaks


@pytest.mark.slow
@pytest.mark.parametrize("is_tiled", [False, True])
def test_a_video_decoder_stops_tracing_as_clips_get_longer(is_tiled):
    diffusers = pytest.importorskip("diffusers")
    vae = diffusers.AutoencoderKLWan(base_dim=8, dim_mult=[1, 1, 1, 1], num_res_blocks=1).eval()
    if is_tiled:
        vae.enable_tiling(16, 32, 16, 16)
    (vae, eager), traces = compiled_and_eager(vae), []
    for frames in (3, 4, 5, 7):
        latents = torch.randn(1, 16, frames, 4, 2 if is_tiled else 4)
        with torch.no_grad():
            close(vae.decode(latents).sample, eager.decode(latents).sample, rtol=1e-3, atol=1e-3)
        traces.append(compiled_only(vae).traces)
    assert traces[2] == traces[3], explain(vae)


class Caching(nn.Module):
    """As diffusers' autoencoders do, it looks in its `__dict__` and gains an attribute in its first call."""

    def forward(self, x):
        self.last = x.shape[0]
        return recurrent(x) * (self.scale if "scale" in self.__dict__ else 1)


def test_a_model_that_gains_attributes_needs_no_second_trace():
    model, eager = compiled_and_eager(Caching())
    for _ in range(2):
        close(model(x := torch.randn(2, 3, 4)), eager(x))
    compiled_only(model, traces=1)
    model.scale = eager.scale = 2
    close(model(x), eager(x))
    del model.scale, eager.scale
    close(model(x), eager(x))
