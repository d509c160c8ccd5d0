"""CUDA graphs, on the simulator and on a CUDA device."""

import gc
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest
import torch
from simulator import Simulator
from support import Stack, close, compiled_and_eager, compiled_only, gradients, needs_stand_in, settings, wave
from torch import Tensor, nn

from magi_compiler import MagiWarning, explain, magi_compile, magi_register_custom_op
from magi_compiler.runtime.cuda import devices
from magi_compiler.runtime.cuda.pool import Pool


@pytest.fixture(params=["PIECEWISE", "FULL"])
def mode(request):
    with torch.no_grad():
        yield request.param


def graphed(mode, **more):
    return {"config_patch": settings(cudagraph_mode=mode, **more)}


def counts(target):
    variants = compiled_only(target).variants
    return sum(each.captures for each in variants), sum(each.replays for each in variants)


def test_one_capture_for_each_size_and_outputs_stay_valid(gpu, mode, backend):
    model, eager = compiled_and_eager(Stack(boundary=True).to(gpu.where), **graphed(mode))
    inputs = [torch.randn(rows, 8, device=gpu.where) for rows in (4, 4, 6, 4, 6, 6, 4)]
    originals = [x.clone() for x in inputs]
    outputs = [model(x) for x in inputs]
    close(outputs, [eager(x) for x in originals])
    close(inputs, originals, rtol=0, atol=0)
    places = explain(model).pieces if mode == "PIECEWISE" else 1
    assert counts(model) == (2 * places, 5 * places) and not explain(model).notes


def test_the_number_of_captures_is_bounded(gpu, mode):
    function = magi_compile(lambda x: x.sin() + 1, dynamic_arg_dims={"x": 0}, **graphed(mode, cudagraph_max_sizes=2))
    for size in [2, 3, 4, 5] * 3:
        close(function(x := torch.randn(size, device=gpu.where)), x.sin() + 1)
    assert counts(function) == (2, 4) and "Raise cudagraph_max_sizes" in explain(function).notes[0]


def test_weights_that_are_written_moved_or_replaced(gpu, mode):
    pair = compiled_and_eager(Stack().to(gpu.where), **graphed(mode))
    x = torch.randn(4, 8, device=gpu.where)
    changes = [
        lambda linear: linear.weight.data.mul_(2),
        lambda linear: setattr(linear.weight, "data", linear.weight.data + 1),
        lambda linear: setattr(linear, "bias", nn.Parameter(linear.bias - 1)),
    ]
    for change in changes * 4:
        for _ in range(2):
            close(pair[0](x), pair[1](x))
        for model in pair:
            change(model.layers[1].linear)
    assert counts(pair[0])[1] >= 23 and explain(pair[0]).traces == 1


def test_inputs_that_are_written(gpu, mode, backend):
    def step(cache, x):
        cache[:, 0].add_(x)
        return wave(cache * 2).sum(1)

    function = magi_compile(step, **graphed(mode))
    wide = [torch.zeros(3, 4, device=gpu.where) for _ in range(3)]
    expected = [each.clone() for each in wide]
    for index in (0, 0, 0, 1, 2, 0, 1):
        x, version = torch.randn(3, device=gpu.where), wide[index]._version
        close(function(wide[index][:, ::2], x), step(expected[index][:, ::2], x))
        close(wide, expected)
        assert wide[index]._version > version
    assert counts(function)[1] == (4 if mode == "FULL" else 8)  # all but the first call with each cache


def test_random_numbers_and_outputs_that_share_memory(gpu, mode):
    def noisy(x):
        y = x + torch.rand_like(x)
        return y, y[1:], y

    function = magi_compile(noisy, **graphed(mode))
    found = []
    for each in (function, noisy):
        torch.manual_seed(0)
        found.append([each(torch.ones(4, device=gpu.where)) for _ in range(4)])
    close(*found)
    whole, tail, same = found[0][-1]
    assert same is whole and whole.zero_() is not None and not tail.any() and counts(function)[1] == 3


@magi_register_custom_op("graphs::waits", is_subgraph_boundary=True)
def waits(x: Tensor) -> Tensor:
    return x * x.max().item()


@pytest.mark.parametrize(
    ("body", "reason"),
    [
        (lambda x: x[x > 0].sum() + x, "makes the host wait"),
        (lambda x: x + (x > 0).sum().item(), "makes the host wait"),
        (lambda x: waits(x + 1) * 2, "capture failed: called a synchronizing"),
        (lambda x: (x[1:], x + 1), "an output shares its memory with an input"),
    ],
)
@torch.no_grad()
def test_what_cannot_be_captured_runs_and_is_explained(gpu, body, reason):
    function = magi_compile(body, **graphed("FULL"))
    for _ in range(4):
        close(function(x := torch.randn(6, device=gpu.where)), body(x))
    assert counts(function) == (0, 0) and reason in explain(function).notes[0]


def test_a_boundary_op_may_wait_between_pieces(gpu):
    function = magi_compile(lambda x: waits(x + 1) * 2, **graphed("PIECEWISE"))
    for _ in range(3):
        close(function(x := torch.randn(6, device=gpu.where)), function.original(x))
    assert counts(function) == (2, 4)


def test_gradients_run_uncaptured(gpu, mode):
    model, eager = compiled_and_eager(Stack().to(gpu.where), **graphed(mode))
    with torch.enable_grad():
        for _ in range(3):
            x = torch.randn(4, 8, device=gpu.where)
            close(gradients(model, x), gradients(eager, x))
    assert counts(model) == (0, 0) and "because it computes gradients" in explain(model).notes[0]


def test_inference_mode_then_no_grad(gpu, mode):
    model, eager = compiled_and_eager(Stack().to(gpu.where), **graphed(mode))
    for context in [torch.inference_mode] * 3 + [torch.no_grad] * 3:
        with context():
            close(model(x := torch.randn(4, 8, device=gpu.where)), eager(x))
    assert counts(model)[1] >= 4


def test_threads(gpu):
    model, eager = compiled_and_eager(Stack().to(gpu.where).requires_grad_(False), **graphed("PIECEWISE"))
    inputs = [torch.randn(4, 8, device=gpu.where) for _ in range(60)]
    for x in inputs[:2]:
        model(x)
    with ThreadPoolExecutor(4) as pool:
        close(list(pool.map(model, inputs)), list(map(eager, inputs)))
    assert counts(model)[1] > 4


def test_conjugated_inputs_and_outputs(gpu, mode):
    def conjugated(z):
        return (z * 2j).conj(), (z + 1).conj().imag

    function = magi_compile(conjugated, **graphed(mode))
    for _ in range(4):
        z = torch.randn(4, dtype=torch.complex64, device=gpu.where).conj()
        close(function(z), conjugated(z))
    assert counts(function)[1] == 3


KEPT = []


@magi_register_custom_op("graphs::remembers", is_subgraph_boundary=True)
def remembers(x: Tensor) -> Tensor:
    """From its fourth call on, as a step cache might."""
    KEPT.append(x if len(KEPT) >= 3 else x.clone())
    return x + KEPT[max(len(KEPT) - 2, 0)]


def test_a_tensor_that_an_op_keeps_is_not_overwritten(gpu):
    def body(x):
        return wave(remembers(x.sin() + 1).cos() * 2).exp() - 1

    function, inputs, found = magi_compile(body, **graphed("PIECEWISE")), torch.randn(7, 6, device=gpu.where), []
    KEPT.clear()
    function(inputs[0])
    for each in (function, body):
        KEPT.clear()
        found.append([list(map(each, inputs)), [kept.clone() for kept in KEPT]])
    close(*found)
    assert counts(function)[1] >= 9 and "had kept a tensor" in explain(function).notes[0]


def test_a_cache_that_grows_is_not_captured_for_each_length(gpu, mode):
    def step(cache, x):
        return torch.cat([cache, x.sin()]) * 0.5

    function = magi_compile(step, dynamic_arg_dims={"cache": 0}, **graphed(mode))
    for _ in range(3):
        cache = expected = torch.zeros(2, 4, device=gpu.where)
        for x in torch.randn(5, 1, 4, device=gpu.where):
            close(cache := function(cache, x), expected := step(expected, x))
    assert counts(function)[0] == 1 and "Use a static cache" in explain(function).notes[0]


def test_each_requests_cache_is_used_where_it_lies(gpu, mode):
    def step(cache, x):
        cache[:, 0].add_(x)
        return wave(cache[:, :2].sum(1)) * 2

    function, caches = magi_compile(step, **graphed(mode)), torch.zeros(2, 3, 8, 4096, device=gpu.where)
    ours, expected = [each.clone() for each in caches[0]], caches[1]
    for request in (0, 0, 0, 1, 1, 2, 0, 1, 2, 2):
        close(function(ours[request], x := torch.randn(8, device=gpu.where)), step(expected[request], x))
    close(torch.stack(ours), expected)
    buffers = function.target.variants[0].glue.recorder._pool.buffers.values()
    assert counts(function)[1] == 7 * (1 if mode == "FULL" else 2) and max(each.nbytes for each in buffers) < 4096


@pytest.mark.gpu
@needs_stand_in
@torch.no_grad()
def test_pieces_hand_on_their_outputs_with_no_copy_and_share_their_memory():
    from cuda_stand_in import driver

    layers = [nn.Sequential(nn.Linear(64, 64), nn.GELU()) for _ in range(16)]
    model, eager = compiled_and_eager(nn.Sequential(*layers).cuda(), **graphed("PIECEWISE"))
    for _ in range(3):
        driver.counts.clear()
        found, copies = model(x := torch.randn(4096, 64, device="cuda")), driver.counts["copies"]
        close(found, eager(x))
    pool = tuple(model.forward.target.variants[0].glue.recorder._pool.arena.handle)
    held = sum(each["total_size"] for each in torch.cuda.memory_snapshot() if each["segment_pool_id"] == pool)
    assert counts(model) == (16, 32) and copies == 2 and held <= 4 * x.nbytes


@magi_register_custom_op("graphs::synchronises", is_subgraph_boundary=True)
def synchronises(x: Tensor, how: str) -> Tensor:
    torch.cuda.synchronize() if how == "device" else torch.cuda.current_stream().record_event().synchronize()
    return x + 1


@pytest.mark.gpu
@pytest.mark.parametrize("how", ["device", "event"])
@torch.no_grad()
def test_a_failed_capture_leaves_the_device_usable(how):
    weight, generator = torch.randn(4, 4, device="cuda"), torch.cuda.default_generators[0]
    bodies = [lambda x: x.sin() @ weight, lambda x: synchronises(x @ weight, how) * 2, lambda x: x.cos() @ weight]
    earlier, failing, later = functions = [magi_compile(body, **graphed("FULL")) for body in bodies]
    for function in (*functions, earlier):
        for _ in range(3):
            close(function(x := torch.randn(2, 4, device="cuda")), function.original(x))
    assert counts(failing) == (0, 0) and "capture failed" in explain(failing).notes[0]
    assert (counts(earlier), counts(later)) == ((1, 5), (1, 2))
    torch.ones(4).pin_memory()
    torch.cuda.empty_cache()
    offset = generator.get_offset()
    with suppress(torch.AcceleratorError):  # the stand-in leaves this op to torch, and cannot run its kernel
        torch.empty(4, device="cuda").cauchy_()
    assert generator.get_offset() > offset


def free_cublas_workspaces():
    """As `reduce-overhead` does at each capture, and torch 2.14 for its stream when a graph is destroyed."""
    torch._C._cuda_clearCublasWorkspaces()
    torch.cuda.empty_cache()


@pytest.mark.gpu
def test_graphs_outlive_the_workspaces_of_cublas(mode):
    x = torch.randn(4, 8, device="cuda")
    for _ in range(32):  # every stream that torch hands out has a workspace already
        with torch.cuda.stream(stream := torch.cuda.Stream()):
            stream.wait_stream(torch.cuda.default_stream())
            x @ x.T
    for generation in range(2):  # the second must not inherit a workspace from the pool of the first
        model, eager = compiled_and_eager(Stack(boundary=True).cuda(), **graphed(mode))
        for call in range(4):
            close(model(x), eager(x))
            if generation and call:
                free_cublas_workspaces()
        assert counts(model)[1] == 3 * counts(model)[0] > 0
        del model
        gc.collect()


@pytest.mark.gpu
def test_a_graph_outlives_another_that_is_dropped_with_its_cache(mode):
    def step(cache, x):
        cache[:, 0].add_(x[0])
        return cache[:, :8] @ x.T

    (encoder, eager), decoder = compiled_and_eager(Stack().cuda(), **graphed(mode)), magi_compile(step, **graphed(mode))
    x, expected = torch.randn(4, 8, device="cuda"), torch.zeros(8, 4096, device="cuda")
    for _ in range(3):
        cache = expected.clone()  # the last one is still there, so this lies elsewhere
        for _ in range(3):
            close(encoder(x), eager(x))
            close(decoder(cache, x), step(expected, x))
    assert counts(encoder)[1] == 8 * counts(encoder)[0] and counts(decoder) == (1, 6)


GARBAGE = []


@magi_register_custom_op("graphs::litters", is_subgraph_boundary=True)
def litters(x: Tensor) -> Tensor:
    if torch.cuda.is_current_stream_capturing():
        GARBAGE.clear()
        _ = [[] for _ in range(10 * gc.get_threshold()[0])]  # enough to start the collector
    return x + 1


@pytest.mark.gpu
@torch.no_grad()
def test_the_collector_destroys_no_graph_during_a_capture():
    function, x = magi_compile(lambda x: litters(x * 2), **graphed("FULL")), torch.randn(4, device="cuda")
    function(x)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        x + 1
    gc.collect()  # the cycle that follows is then young at the capture
    GARBAGE.append(cycle := [graph])
    cycle.append(cycle)
    del graph, cycle
    close(function(x), x * 2 + 1)
    assert counts(function) == (1, 1) and gc.isenabled()


@pytest.mark.gpu
@needs_stand_in
@torch.no_grad()
def test_each_capture_is_ordered_between_the_replays_around_it():
    """On torch 2.11, a capture zeroes the generator's offset, which the replay of the piece before it still reads."""
    from cuda_stand_in import driver

    function = magi_compile(lambda x: wave(x + torch.rand_like(x)) + torch.rand_like(x), **graphed("PIECEWISE"))
    before = driver.counter("races")
    for stream in (torch.cuda.default_stream(), torch.cuda.Stream()) * 2:
        with torch.cuda.stream(stream):
            function(torch.ones(4, device="cuda"))
    assert counts(function) == (2, 6) and driver.counter("races") == before


def test_a_view_that_reads_beyond_its_input(gpu, mode):
    def function(x):
        return x.as_strided((4,), (1,), 1).sin() + x

    compiled = magi_compile(function, **graphed(mode))
    for _ in range(4):
        close(compiled(x := torch.randn(16, device=gpu.where)[8::2]), function(x))
    assert counts(compiled)[1] == (0 if mode == "FULL" else 3)


def test_the_simulator_catches_an_output_that_is_not_copied(monkeypatch, mode):
    simulator = Simulator()
    monkeypatch.setattr(devices, "find", lambda name: simulator)
    monkeypatch.setattr(Pool, "with_owned_copies", lambda pool, values: values)
    monkeypatch.setattr(Pool, "outputs_in_use", lambda pool: set())
    function = magi_compile(lambda x: x + 1, **graphed(mode))
    outputs = [function(torch.full((2,), float(number))) for number in range(3)]
    assert outputs[1][0] != 2


@pytest.mark.parametrize("name", ["cudagraph_mode", "offload_config"])
def test_a_gpu_setting_with_cpu_tensors_warns_once(name):
    value = "piecewise" if name == "cudagraph_mode" else {"model_cpu_offload": True}
    model, eager = compiled_and_eager(Stack(), config_patch=settings(**{name: value}))
    with pytest.warns(MagiWarning, match=f"has {name}.* set, which has no effect on cpu tensors") as caught:
        for rows in (4, 1, 4):
            x = torch.randn(rows, 8)
            close(gradients(model, x), gradients(eager, x))
    assert len([each for each in caught if each.category is MagiWarning]) == 1 and counts(model) == (0, 0)


@pytest.mark.gpu
def test_decoding_with_a_static_cache_is_captured_once_for_all_lengths(mode):
    import transformers

    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2, "num_key_value_heads": 1}
    config = transformers.LlamaConfig(vocab_size=50, num_hidden_layers=3, eos_token_id=None, **sizes)
    model, eager = compiled_and_eager(transformers.LlamaForCausalLM(config).cuda().eval(), **graphed(mode))
    options = {"cache_implementation": "static", "disable_compile": True, "max_new_tokens": 8, "do_sample": False}
    options.update(output_logits=True, return_dict_in_generate=True)
    for prompt in torch.randint(50, (2, 1, 6), device="cuda"):
        close(model.generate(prompt, **options).logits, eager.generate(prompt, **options).logits)
    places = 1 if mode == "FULL" else explain(model).pieces
    captures, replays = counts(model)
    assert captures <= 2 * places and replays >= 12 * places
