"""`CudaGraphMode.AUTO`, on a CUDA device or its stand-in."""

import copy
import functools
import gc
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest
import torch
from support import Stack, close, compiled_and_eager, compiled_only, gradients, needs_stand_in, settings
from torch import Tensor, nn
from torch.utils.flop_counter import FlopCounterMode

from magi_compiler import MagiWarning, explain, magi_compile, magi_register_custom_op, waits
from magi_compiler.kernels.cuda import timing
from magi_compiler.runtime.cuda import auto, stream_pools
from magi_compiler.runtime.cuda.capture import PlanCapture

pytestmark = pytest.mark.gpu
AUTO = {"config_patch": settings(backend="inductor", cudagraph_mode="AUTO")}
WARM_UP = 3  # the calls before a capture: one that is checked against eager, and two that are watched


@pytest.fixture(scope="module")
def shared_cache(tmp_path_factory):
    return tmp_path_factory.mktemp("auto")


@pytest.fixture(autouse=True)
def host_is_the_limit(monkeypatch, shared_cache):
    """Other processes may slow the GPU down, so that timings are no guide. The tests share their compiled pieces."""
    monkeypatch.setattr(auto._Call, "is_host_bound", lambda call: True)
    monkeypatch.setattr(timing, "fastest", lambda candidates, *_: list(candidates)[-1])  # ours, where there is one
    monkeypatch.setitem(
        AUTO, "config_patch", settings(backend="inductor", cudagraph_mode="AUTO", cache_root_dir=shared_cache)
    )
    with torch.no_grad():
        yield


def counts(target):
    variants = compiled_only(target).variants
    return sum(each.captures for each in variants), sum(each.replays for each in variants)


def stack():
    return compiled_and_eager(Stack().cuda(), dynamic_arg_dims={"x": 0}, **AUTO)


def agree(pair, calls=1, rows=4):
    for _ in range(calls):
        close(pair[0](x := torch.randn(rows, 8, device="cuda")), pair[1](x))


def captured_stack():
    agree(pair := stack(), WARM_UP + 1)
    assert counts(pair[0]) == (1, 1)
    return pair


def test_a_call_is_one_replay_and_its_outputs_stay_valid():
    (model, eager), inputs = stack(), list(torch.randn(12, 4, 8, device="cuda"))
    close([model(x) for x in inputs], [eager(x) for x in inputs])
    assert counts(model) == (1, 12 - WARM_UP) and not explain(model).notes


def test_sizes_that_alternate_are_each_captured_up_to_the_limit(shared_cache):
    patch = settings(backend="inductor", cudagraph_mode="AUTO", cudagraph_max_sizes=2, cache_root_dir=shared_cache)
    pair = compiled_and_eager(Stack().cuda(), dynamic_arg_dims={"x": 0}, config_patch=patch)
    for rows in [4, 5, 6] * 6:
        agree(pair, rows=rows)
    assert counts(pair[0]) == (2, 8) and not explain(pair[0]).notes


def test_weights_that_are_written_moved_or_replaced():
    pair = captured_stack()
    changes = [
        lambda linear: linear.weight.data.mul_(2),
        lambda linear: setattr(linear.weight, "data", linear.weight.data + 1),
        lambda linear: setattr(linear, "bias", nn.Parameter(linear.bias - 1)),
        lambda linear: torch.utils.swap_tensors(linear.weight, nn.Parameter(linear.weight * 0.1)),
    ]
    for change in changes:
        for model in pair:
            change(model.layers[1].linear)
        before = counts(pair[0])[1]
        agree(pair, WARM_UP)
        assert counts(pair[0])[1] > before
    assert counts(pair[0])[0] == 1 and len(explain(pair[0]).variants) == 1


def test_an_input_that_stays_for_a_while_is_captured_again_only_once():
    model, eager = stack()
    for x in torch.randn(4, 4, 8, device="cuda"):
        for _ in range(WARM_UP + 1):
            close(model(x.add_(1)), eager(x))
    misaligned = torch.randn(33, device="cuda")[1:].view(4, 8)
    close(model(misaligned), eager(misaligned))
    assert counts(model) == (2, 13)


def test_two_models_share_a_pool_which_goes_with_them():
    gc.collect()
    first, second = captured_stack(), captured_stack()
    x = torch.randn(4, 8, device="cuda")
    close([first[0](x), second[0](x)], [first[1](x), second[1](x)])
    torch._C._cuda_clearCublasWorkspaces()  # as `reduce-overhead` does
    torch.cuda.empty_cache()
    agree(first)
    assert len(stream_pools._pools) == 1 and counts(first[0]) == (1, 3)
    del first, second
    for _ in range(2):
        gc.collect()
    assert not stream_pools._pools


def test_streams_threads_and_inference_mode():
    model, eager = pair = captured_stack()
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        stream.wait_stream(torch.cuda.default_stream())
        agree(pair, WARM_UP)
    assert counts(model) == (2, 2)
    inputs = list(torch.randn(40, 4, 8, device="cuda"))
    with ThreadPoolExecutor(4) as threads:
        close(list(threads.map(torch.no_grad()(model), inputs)), list(map(eager, inputs)))
    assert counts(model)[0] == 2 and (before := counts(model)[1]) > 2
    with torch.inference_mode():
        agree(pair, WARM_UP + 1)
    assert not model(inputs[0]).is_inference() and counts(model)[1] > before + 1


def test_a_profiler_a_dispatch_mode_and_a_callers_capture_see_the_ops():
    model, eager = captured_stack()
    x = torch.randn(4, 8, device="cuda")
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        model(x)
    assert any(event.name.startswith("piece 1") for event in profile.events())
    with FlopCounterMode(display=False) as counter, pytest.warns(MagiWarning, match="must see each op"):
        model(x)
    assert counter.get_total_flops() > 0
    for _ in range(WARM_UP + 1):
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            output = model(x)
    x.add_(1)
    graph.replay()
    close(output, eager(x))
    assert sum(each.replays for each in explain(model).variants) == 1


def test_other_threads_may_do_anything_during_a_capture(monkeypatch):
    done, visit, synchronised = [], PlanCapture._visit, threading.Thread(target=torch.cuda.synchronize)

    def work():
        with suppress(torch.AcceleratorError):  # the stand-in takes its numbers from the generator, but cannot run it
            torch.empty(4, device="cuda").cauchy_()
        done.append(torch.ones(2**20, device="cuda").sum().item())
        torch.cuda.empty_cache()

    def visit_beside_others(capture, number, graph):
        if graph is not None and not done:
            (other := threading.Thread(target=work)).start()
            other.join()
            synchronised.start()
            synchronised.join(0.2)
        visit(capture, number, graph)

    monkeypatch.setattr(PlanCapture, "_visit", visit_beside_others)
    pair = captured_stack()
    synchronised.join()
    assert done == [2**20] and not explain(pair[0]).notes


@pytest.mark.parametrize("failure", ["memory", "synchronisation"])
def test_a_failed_capture_changes_nothing(monkeypatch, failure):
    visit = PlanCapture._visit

    def fail(capture, number, graph):
        if graph is not None and number > 2:
            if failure == "memory":
                raise torch.OutOfMemoryError("CUDA out of memory")
            torch.cuda.current_stream().synchronize()
        visit(capture, number, graph)

    with monkeypatch.context() as patch:
        patch.setattr(PlanCapture, "_visit", fail)
        agree(pair := stack(), WARM_UP + 2)
    assert counts(pair[0]) == (0, 0) and "a capture failed" in explain(pair[0]).notes[0]
    captured_stack()


def test_nothing_is_captured_where_it_would_not_help(monkeypatch):
    model, eager = pair = stack()
    with torch.enable_grad():
        for x in torch.randn(WARM_UP + 2, 4, 8, device="cuda"):
            close(gradients(model, x), gradients(eager, x))
    with monkeypatch.context() as patch:
        patch.setattr(stream_pools, "MOST_BYTES", 64)
        agree(pair, WARM_UP + 2)
    monkeypatch.undo()
    monkeypatch.setattr(auto, "HOST_SHARE", 1e6)
    agree(pair, 2 * auto._WATCHED_CALLS)
    assert counts(model) == (0, 0) and not explain(model).notes
    monkeypatch.setattr(auto, "HOST_SHARE", 1e-6)
    for _ in range(auto._WATCHED_CALLS):
        agree(pair)
    assert counts(model)[0] == 1


class Around(nn.Module):
    """Three layers before an op, and three after."""

    def __init__(self, op):
        super().__init__()
        self.before, self.after, self.op = Stack().layers, Stack(), op

    def forward(self, x: Tensor):
        for layer in self.before:
            x = layer(x)
        return self.after(self.op(x))


KEPT, HOOKS = [], []


@magi_register_custom_op("auto::meddles", is_subgraph_boundary=True)
def meddles(x: Tensor) -> Tensor:
    """Keeps its operand, reads a value on the host, and returns a tensor that is not aligned."""
    assert not torch.cuda.is_current_stream_capturing()
    KEPT.append((x, x.clone()))
    for hook in HOOKS:
        hook()
    return x.new_empty(x.numel() + 1)[1:].view_as(x).copy_(x / (x.abs().max().item() + 1))


def test_a_users_op_runs_between_replays_and_may_do_anything():
    model, _ = pair = compiled_and_eager(Around(meddles).cuda(), **AUTO)
    inner = captured_stack()
    agree(pair, WARM_UP + 1)
    KEPT.clear()
    agree(pair, 2)
    assert len(KEPT) == 4 and counts(model) == (2, 6)

    def move_a_weight():
        weight = model.after.layers[1].linear.weight
        weight.data, old = weight.data.clone(), weight.data
        KEPT.append((old.zero_(), old))

    for hook in (lambda: agree(inner), move_a_weight):
        HOOKS[:] = [hook]
        agree(pair)
    HOOKS.clear()
    close(*zip(*KEPT, strict=True), rtol=0, atol=0)
    assert counts(model) == (2, 10)


def test_random_numbers_are_eagers():
    pair, found = compiled_and_eager(Around(nn.Dropout()).cuda(), **AUTO), []
    x = torch.randn(4, 8, device="cuda")
    for model in pair:
        torch.manual_seed(0)
        found.append([model(x) for _ in range(WARM_UP + 3)])
    close(*found)
    assert counts(pair[0])[1] >= 3


def test_written_inputs_convolutions_attention_and_outputs_that_share_memory():
    convolutions = [nn.Conv1d(8, 8, 3, padding=1).cuda() for _ in range(5)]

    def step(state, x):
        for convolution in convolutions:
            x = convolution(x).relu()
        y = nn.functional.scaled_dot_product_attention(x[None], x[None], x[None]).sin()
        state[:, 0].add_(y.sum((0, 1, 2)))
        return y, y[0, 1:], y, y.cos()

    function, states = magi_compile(step, **AUTO), torch.zeros(2, 2, 8, 4, device="cuda")
    ours, expected = [each.clone() for each in states[0]], states[1]
    for index in [0] * 5 + [1, 0, 1, 1]:
        x, version = torch.randn(2, 8, 8, device="cuda"), ours[index]._version
        close(found := function(ours[index], x), step(expected[index], x), rtol=1e-2, atol=1e-2)
        assert ours[index]._version > version
    assert found[0] is found[2] and found[0].zero_() is not None and not found[1].any()
    assert counts(function)[1] >= 6


def test_a_node_whose_grid_is_sometimes_empty():
    from magi_compiler.runtime.cuda import driver

    def step(log):
        log.add_(1)

    function, log = magi_compile(step, dynamic_arg_dims={"log": 0}, **AUTO), torch.zeros(600, device="cuda")
    function(log)
    glue = function.target.variants[0].glue
    ((site,), *_), stream = glue._scope["piece0"].plan_on(0).callees, driver.new_stream()
    with (graph := driver.CudaGraph()).capturing(stream):
        update = site.launching_through(lambda *cubin: driver.KernelNode(graph, stream, *cubin).update)
    for count in (2, 0, 500):
        pointers = site._candidates[site._chosen].launch[3].count("O")
        update(*[log.data_ptr()] * pointers, count, stream=None)
        graph.replay(0)
    assert log.tolist() == [3] * 2 + [2] * 498 + [1] * 100


LAYERS = 4


@pytest.fixture(scope="module")
def llamas():
    import transformers

    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2, "num_key_value_heads": 1}
    config = transformers.LlamaConfig(vocab_size=50, num_hidden_layers=LAYERS, eos_token_id=None, **sizes)
    torch.manual_seed(0)
    return compiled_and_eager(transformers.LlamaForCausalLM(config).cuda().eval(), **AUTO)


def generate_alike(llamas, batch, length, **options):
    options = {"max_new_tokens": 6, "do_sample": False, "output_logits": True, **options}
    prompt = torch.randint(1, 50, (batch, length), device="cuda")
    ours, eagers = (each.generate(prompt, return_dict_in_generate=True, pad_token_id=0, **options) for each in llamas)
    close(ours.logits, eagers.logits)
    return ours, eagers


def test_new_lengths_and_new_requests_are_not_captured_again(llamas):
    generate_alike(llamas, 2, 17)
    captures, replays = counts(llamas[0])
    for length in (19, 21):
        generate_alike(llamas, 2, length)
    assert captures == 1 and counts(llamas[0]) == (captures, replays + 10)


def test_attention_is_a_node_until_its_site_chooses_another_kernel(monkeypatch):
    class Decoder(nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = nn.ModuleList(
                nn.Sequential(nn.Linear(16, 16), nn.Tanh(), nn.Linear(16, 16)) for _ in range(7)
            )

        def forward(self, x, cache):
            for layer in self.layers:
                x = x + layer(nn.functional.scaled_dot_product_attention(layer(x), cache, cache))
            return x

    def step(keys):
        x, cache = torch.randn(1, 1, 1, 16, device="cuda"), torch.randn(1, 1, keys, 16, device="cuda")
        before = sum(each.replays for each in explain(model).variants)
        close(model(x, cache), eager(x, cache), rtol=1e-3, atol=1e-3)
        return counts(model)[1] - before

    model, eager = compiled_and_eager(Decoder().cuda(), dynamic_arg_dims={"cache": 2}, **AUTO)
    assert [step(keys) for keys in range(20, 26)] == [0, 0, 0, 1, 1, 1]
    assert [step(keys) for keys in (300, 301)] == [0, 1]  # these keys are split, which takes scratch memory
    monkeypatch.setattr(timing, "fastest", lambda candidates, *_: next(iter(candidates)))
    assert [step(keys) for keys in range(40, 46)][-1] >= 7


def test_the_stop_check_comes_just_before_a_replay(llamas, monkeypatch):
    tokens, callers, defer = generate_alike(llamas, 2, 17)[1].sequences, [], waits.defer

    def noting(wait):
        callers.append(sys._getframe(2).f_globals.keys() >= {"settle", "fill"})
        wait()

    for pool in stream_pools._pools.values():  # which may have outlived a test of threads
        pool.is_contended = False
    monkeypatch.setattr(waits, "defer", lambda wait: defer(wait and functools.partial(noting, wait)))
    options = {"eos_token_id": tokens[:, 20].tolist(), "pad_token_id": 0, "max_new_tokens": 6}
    before, calls = counts(llamas[0])[1], explain(llamas[0]).compiled_calls
    ours, eagers = (each.generate(tokens[:, :17], **options) for each in llamas)
    assert torch.equal(ours, eagers) and explain(llamas[0]).compiled_calls - calls == ours.size(1) - 17
    assert callers == [True] * (ours.size(1) - 17) and counts(llamas[0])[1] > before


def test_other_batches_beams_and_caches_that_are_cropped_or_shared(llamas):
    generate_alike(llamas, 2, 17)
    results = generate_alike(llamas, 3, 18)
    generate_alike(llamas, 1, 17, num_beams=3)
    before, token, found = counts(llamas[0])[1], torch.ones(3, 1, dtype=torch.long, device="cuda"), []
    for model, result in zip(llamas, results, strict=True):
        cache = result.past_key_values
        cache.crop(-3)
        forked = copy.copy(cache)
        forked.layers = list(map(copy.copy, cache.layers))
        steps = enumerate([cache, forked] * 3)
        found.append([model(token + step, past_key_values=each).logits for step, each in steps])
    close(*found)
    assert counts(llamas[0])[1] > before


@needs_stand_in
def test_launches_in_a_step_at_a_new_length(llamas):
    from cuda_stand_in import driver

    def launches():
        return driver.counter("launches") + sum(driver.counts.values())

    results, _ = generate_alike(llamas, 2, 17)
    token, cache = results.sequences[:, -1:], results.past_key_values
    for _ in range(WARM_UP + 2):
        before = launches()
        llamas[0](token, past_key_values=cache)
    assert launches() - before <= 3  # a replay, the mask, and the copy of the logits

    def note(tokens, scores):
        totals.append(launches())
        return scores

    totals, prompt = [], torch.randint(1, 50, (2, 26), device="cuda")
    llamas[0].generate(prompt, max_new_tokens=5, pad_token_id=0, logits_processor=[note])
    assert totals[-1] - totals[-2] <= 3 * LAYERS + 8  # with the 16 of transformers' own loop
