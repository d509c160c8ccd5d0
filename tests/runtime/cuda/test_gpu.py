"""Compiling for a CUDA device, and running there."""

import threading
from functools import partial

import pytest
import torch
from support import Stack, close, compiled_and_eager, compiled_only, gradients, needs_stand_in, settings, wave
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._python_dispatch import TorchDispatchMode

from magi_compiler import explain, magi_compile, magi_register_custom_op, tensors
from magi_compiler._torch import generated
from magi_compiler.cache import keys

pytestmark = pytest.mark.gpu
two_devices = pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two CUDA devices")


@pytest.mark.parametrize("boundary", [False, True])
def test_inference_and_gradients(boundary, backend):
    model, eager = compiled_and_eager(Stack(boundary=boundary).cuda())
    for rows in (4, 9):
        x = torch.randn(rows, 8, device="cuda")
        close(gradients(model, x), gradients(eager, x))
        with torch.no_grad():
            close(model(x), eager(x))
    compiled_only(model, traces=2)


def test_moving_to_the_device_and_back_with_random_numbers(backend):
    model, eager = compiled_and_eager(nn.Sequential(nn.Linear(8, 8), nn.Dropout(0.5)))
    for device in ("cpu", "cuda", "cpu"):
        x = torch.randn(4, 8, device=device)
        close(gradients(model.to(device), x), gradients(eager.to(device), x))
    compiled_only(model, traces=2)


@torch.no_grad()
def test_a_cpu_model_gets_the_cpus_kernels_and_no_gpu_memory(inductor):
    torch.cuda.init()
    before, (model, eager) = torch.cuda.memory_stats()["allocation.all.allocated"], compiled_and_eager(Stack(width=64))
    close(model(x := torch.randn(4, 64)), eager(x))
    assert compiled_only(model).kernels and torch.cuda.memory_stats()["allocation.all.allocated"] == before


@torch.no_grad()
def test_kernels_are_tuned_on_real_operands_and_write_once(inductor):
    def look_up(table, times, total):
        return total.add_(table[(times * 999).long()].sum(-1))

    table, times = torch.randn(1000, 64, device="cuda"), torch.rand(2048, device="cuda")
    function, totals = magi_compile(look_up), torch.ones(2, 2048, device="cuda")
    close(function(table, times, totals[0]), look_up(table, times, totals[1]))
    assert compiled_only(function).kernels


def test_views_that_start_at_any_address(inductor):
    def step(x, total):
        total.add_(x.detach())
        return (x * 2).sin() + torch.tensor([1.0, 2, 3, 4] * 32, device=x.device)

    function, source, totals = magi_compile(step), torch.randn(200, device="cuda"), torch.zeros(2, 200, device="cuda")
    for needs_grad in (False, True):
        for start in (0, 1):
            found = []
            for each, total in zip((function, step), totals, strict=True):
                x = source[start : start + 128].requires_grad_(needs_grad)
                y = each(x, total[start : start + 128])
                found.append([y, total, torch.autograd.grad(y, x, source[start : start + 128]) if needs_grad else ()])
            close(*found)
    compiled_only(function, traces=2)


@torch.no_grad()
def test_a_misaligned_view_with_gaps_is_copied_without_them(inductor, monkeypatch):
    copied, copy = [], tensors.strided_copy

    class Counting(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            if op in (torch.ops.aten.copy_.default, torch.ops.aten._to_copy.default):
                copied.append(args[0].numel())
            return op(*args, **(kwargs or {}))

    def counted(*args):
        with Counting():
            return copy(*args)

    def body(column, repeated, windows):
        return column.mul_(2).sum() + repeated.sum() + windows.sum()

    def views(table, row):
        return table[:, 1:3], row[1:5].expand(32, 4), row[1:].unfold(0, 8, 1)

    function, tables = magi_compile(body), torch.randn(64, 1024, device="cuda").repeat(2, 1, 1)
    row = torch.randn(17, device="cuda")
    monkeypatch.setattr(tensors, "strided_copy", counted)
    for _ in range(2):
        copied.clear()
        close(function(*views(tables[0], row)), body(*views(tables[1], row)), atol=1e-3)
    close(*tables)
    assert sorted(copied) == [4, 16, 128] and compiled_only(function, traces=1)


@pytest.mark.parametrize("is_autotuned", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_the_call_that_compiles_draws_as_eager_does_beside_another_thread(inductor, is_autotuned):
    def function(a, b):
        return (a @ b).sum(), torch.rand(3, device="cuda")

    # Inductor times this product with and without padding, on random operands.
    a, b, done = torch.ones(256, 255, device="cuda"), torch.ones(255, 257, device="cuda"), threading.Event()
    options = {"max_autotune": is_autotuned, "test_configs.max_mm_configs": 1}
    compiled, found = magi_compile(function, config_patch=settings(inductor_options=options)), []
    threading.Thread(target=done.wait, daemon=True).start()
    for each in (compiled, function):
        torch.manual_seed(0)
        found.append([each(a, b), torch.get_rng_state(), torch.cuda.get_rng_state()])
    done.set()
    close(*found)
    compiled_only(compiled)


@torch.no_grad()
def test_the_switches_of_cudnn_and_cublas_are_guarded():
    model, eager = compiled_and_eager(nn.Conv1d(2, 2, 1).cuda())
    cudnn, matmul, x = torch.backends.cudnn, torch.backends.cuda.matmul, torch.randn(1, 2, 4, device="cuda")
    switches = [
        (cudnn, "allow_tf32"),
        (cudnn, "deterministic"),
        (cudnn, "enabled"),
        (matmul, "allow_fp16_accumulation"),
    ]
    model(x)
    for traces, (owner, name) in enumerate(switches, 2):
        setattr(owner, name, not getattr(owner, name))
        try:
            close(model(x), eager(x), rtol=1e-2, atol=1e-2)
        finally:
            setattr(owner, name, not getattr(owner, name))
        model(x)
        compiled_only(model, traces=traces)


class Island(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.convolution = nn.Linear(16, 16), nn.Conv1d(4, 4, 1)

    def forward(self, x):
        x = self.linear(x)
        with torch.autocast("cuda", enabled=False):
            return self.convolution(x.float()) + 1


class Mixed(nn.ModuleList):
    def forward(self, x):
        with torch.autocast("cuda", dtype=torch.bfloat16):
            return self[1](self[0](x))


@pytest.mark.parametrize("is_bundle", [False, True])
@torch.no_grad()
def test_float32_inside_autocast(inductor, is_bundle):
    patch = settings(inductor_options={"use_static_cuda_launcher": False} if is_bundle else {})
    model, eager = compiled_and_eager(Mixed([Island(), Island()]).cuda(), config_patch=patch)
    close(model(x := torch.randn(2, 4, 16, device="cuda")), eager(x), rtol=1e-2, atol=1e-2)
    compiled_only(model)


@magi_register_custom_op("gpu::marks_side_stream")
def marks_side_stream(x: Tensor) -> Tensor:
    return x + (torch.cuda.current_stream() != torch.cuda.default_stream())


def test_code_runs_on_the_stream_that_it_asks_for(backend):
    side = torch.cuda.Stream()

    def body(x):
        x = marks_side_stream(x.sin())
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            y = marks_side_stream(x * 2)
        torch.cuda.current_stream().wait_stream(side)
        return marks_side_stream(y + x)

    for traces in (3, 0):
        function = magi_compile(body, config_patch=settings(fullgraph=False))
        close(function(x := torch.randn(4, device="cuda")), body(x))
        assert min(explain(function).traces, 3) == traces and "stream" in explain(function).breaks[0].cause


def with_positions(x):
    return (
        wave((x + torch.arange(x.shape[0], device=x.device)).sin()).softmax(0) * torch.tensor([2.0] * 9).to(x.device)[0]
    )


@two_devices
def test_a_piece_serves_every_device(inductor):
    for index, compiles in ((0, 2), (1, 0)):
        function = magi_compile(with_positions)
        for needs_grad in (False, True):
            x = torch.randn(6, device=f"cuda:{index}", requires_grad=needs_grad)
            close(function(x), with_positions(x))
        close(*(torch.autograd.grad(each(x)[0], x) for each in (function, with_positions)))
        compiled_only(function, traces=2, piece_compiles=2 * compiles)


@two_devices
@pytest.mark.parametrize(
    "body", [lambda x, to: (x * 2).to(to).sin() + 1, lambda x, to: torch.ones(6, device=to).cos() * x.shape[0]]
)
def test_a_piece_that_names_its_devices_serves_only_those(backend, body):
    for source, to in ((0, "cuda:1"), (1, "cuda:0"), (1, "cuda:1")):
        close((function := magi_compile(body))(x := torch.randn(6, device=source), to), body(x, to))
        compiled_only(function)


@pytest.mark.parametrize("uses_the_cpu", [False, True])
@torch.no_grad()
def test_a_program_serves_any_cpu_unless_it_has_code_for_one(inductor, monkeypatch, uses_the_cpu):
    def body(x):
        return (x.sin() * 2).cpu().cos() + 1 if uses_the_cpu else x.sin() * 2

    magi_compile(body)(x := torch.randn(4096, device="cuda"))
    monkeypatch.setitem(keys.machine_ingredients(), "CPU features", "other")
    close((function := magi_compile(body))(x), body(x))
    compiled_only(function, traces=uses_the_cpu, piece_compiles=uses_the_cpu)


class Residual(nn.Module):
    def __init__(self, has_boundary):
        super().__init__()
        self.norm, self.up, self.down, self.has_boundary = (
            nn.LayerNorm(8),
            nn.Linear(8, 16),
            nn.Linear(16, 8),
            has_boundary,
        )

    def forward(self, x):
        y = self.up(self.norm(x))
        return x + self.down(wave(y) if self.has_boundary else y.relu()) * 0.5


@needs_stand_in
@pytest.mark.parametrize("has_boundary", [False, True])
@torch.no_grad()
def test_cuts_cost_no_launches(inductor, has_boundary):
    from cuda_stand_in import driver

    eager, x = nn.Sequential(*(Residual(has_boundary) for _ in range(5))).cuda(), torch.randn(4, 8, device="cuda")
    ours, launches = magi_compile(lambda x: eager(x)), []
    for each in (ours, torch.compile(eager, fullgraph=True)):
        close(each(x), eager(x))
        before = driver.counter("launches") + driver.counts["aten"]
        each(x)
        launches.append(driver.counter("launches") + driver.counts["aten"] - before)
    assert launches[0] <= launches[1] and compiled_only(ours).unique_pieces == 3


@torch.no_grad()
def test_products_follow_their_weights_and_keep_none_alive(inductor, monkeypatch):
    views, make_view = [], generated.reinterpret_tensor
    monkeypatch.setattr(
        generated, "reinterpret_tensor", lambda *args: views.append(args[0].data_ptr()) or make_view(*args)
    )
    eager, x = nn.Sequential(*(Residual(False) for _ in range(3))).cuda(), torch.randn(2, 4, 8, device="cuda")
    function, weight, room = magi_compile(lambda x: eager(x)), eager[1].up.weight, torch.randn(400, device="cuda")
    close(function(x), eager(x))
    weights = {each.data_ptr() for each in eager.parameters()}  # an activation may lie elsewhere in each call
    assert len(weights.intersection(views)) >= 6
    views.clear()
    close(function(x), eager(x))
    assert weights.isdisjoint(views)

    def move_to(start):
        weight.data = room[start : start + 128].view(16, 8)

    for change in (*(partial(move_to, start) for start in (0, 4, 1, 0)), lambda: weight.mul_(2)):
        change()
        for _ in range(2):
            close(function(x), eager(x))
    held = torch.cuda.memory_allocated()
    weight.data, room = torch.randn_like(weight), None
    assert torch.cuda.memory_allocated() < held
    close(function(x), eager(x))
    compiled_only(function, traces=1)


def test_a_view_kept_in_inference_mode_serves_outside_it(inductor):
    model, eager = compiled_and_eager(Residual(False).cuda())
    for mode in (torch.inference_mode, torch.no_grad) * 2:
        with mode():
            close(model(x := torch.randn(4, 8, device="cuda")), eager(x))
    compiled_only(model)


@pytest.mark.parametrize("kind", ["efficient", "flash", "cudnn"])
@torch.no_grad()
def test_each_of_atens_attention_kernels(inductor, kind):
    def attend(x):
        return F.scaled_dot_product_attention(x, x * 2, x + 1, is_causal=True, scale=0.1)

    function, x = magi_compile(attend), torch.randn(2, 2, 8, 16, device="cuda", dtype=torch.float16)
    with sdpa_kernel(getattr(SDPBackend, f"{kind.upper()}_ATTENTION")):
        close(function(x), attend(x), rtol=1e-2, atol=1e-2)
    (piece,) = compiled_only(function).variants[0].pieces
    assert f"_scaled_dot_product_{kind}_attention" in piece.texts["generated code"]


@pytest.mark.parametrize("dim, used, fills", [(0, (0, 1), 0), (1, (2,), 0), (1, (1, 3), 1)])
def test_unused_chunks_at_the_ends_need_no_zeros_in_backward(inductor, dim, used, fills):
    def function(x, y):
        chunks = x.chunk(5, dim)
        return sum((chunks[each].unsqueeze(2) * y).sin() for each in used)

    x, y = torch.randn(10, 15, device="cuda", requires_grad=True), torch.randn(40, device="cuda")
    compiled = magi_compile(function, dynamic_arg_dims={})
    close(*(torch.autograd.grad(each(x, y).sum(), x) for each in (compiled, function)), atol=1e-4)
    (piece,) = compiled_only(compiled).variants[0].pieces
    assert piece.texts["generated backward"].count("aten.full.default") == fills


class Attending(nn.Linear):
    def forward(self, x, mask):
        y = super().forward(x)
        return x + F.scaled_dot_product_attention(y, y, x, mask)


@pytest.mark.parametrize("is_written", [False, True])
def test_layers_share_the_bias_of_a_mask_unless_it_changes(backend, is_written):
    layers = nn.ModuleList(Attending(8, 8) for _ in range(3)).cuda()

    def function(x, mask):
        mask = mask.clone() if is_written else mask
        for layer in layers:
            x = layer(x, mask)
            if is_written:
                mask.logical_not_()
        return x

    compiled = magi_compile(function, dynamic_arg_dims={"x": 2, "mask": [0, 1]})
    for tokens in (5, 8, 11):
        x, mask = torch.randn(2, 2, tokens, 8, device="cuda"), torch.rand(tokens, tokens, device="cuda") > 0.5
        mask[0] = False
        with torch.no_grad():
            close(compiled(x, mask), function(x, mask))
    graphs = "".join(each.texts["graph"] for each in compiled_only(compiled, traces=1).variants[0].pieces)
    assert graphs.count("attention_bias(") == (not is_written)
    if backend == "inductor" and not is_written:  # no layer makes a copy of it
        codes = [each.texts["generated code"] for each in explain(compiled).variants[0].pieces]
        assert sum("constant_pad_nd" in code for code in codes) == 1
    close(*(torch.autograd.grad(each(x, mask.T)[:, :, 1:].sum(), layers[0].weight) for each in (compiled, function)))


def written_between(x):
    first = x.exp() * 2
    x.add_(1)
    return first + x.exp()


def under_autocast(x):
    low = x.bfloat16()
    with torch.autocast("cuda"):
        first = low.exp() + 1
    return first, low.exp() + 1


REPEATS = {
    "equal": (lambda x: x.exp() * 2 + x.exp() * 3, 1),
    "operand is written": (written_between, 2),
    "result is written": (lambda x: x.exp().add_(1) * x.exp(), 2),
    "both are returned": (lambda x: (x.exp(), x.exp()), 2),
    "views are returned": (lambda x: (x.exp()[1:], x.exp()[1:]), 2),
    "under autocast": (under_autocast, 2),
    "given to an op": (lambda x: marks_side_stream(x.exp()) + marks_side_stream(x.exp()), 2),
    "of an int and a float": (lambda x: ((n := x.long()) * 2).exp() + (n * 2.0).exp(), 2),
}


@pytest.mark.parametrize(("body", "times"), REPEATS.values(), ids=REPEATS)
def test_a_repeated_op_runs_once_where_nothing_could_tell(body, times):
    x = torch.randn(8, device="cuda")
    close((function := magi_compile(body))(x.clone()), body(x.clone()))
    assert sum(each.texts["graph"].count(".exp(") for each in compiled_only(function).variants[0].pieces) == times
