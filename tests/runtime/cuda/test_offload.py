"""Weight offload, on the simulator and on a CUDA device."""

import copy
import gc
import pickle
import random

import pytest
import torch
from simulator import Simulator, Violation
from support import Block, Stack, close, compiled_only, needs_stand_in, settings, wave
from torch import Tensor, nn

from magi_compiler import MagiError, MagiWarning, disabled, explain, magi_compile, magi_register_custom_op
from magi_compiler.runtime.cuda import devices, schedule

POLICIES = ["BASE", "COST_EFFECTIVE", "HEURISTIC"]


def offloaded(policy="COST_EFFECTIVE", ratio=0.3, budget=None, **more):
    config = {"model_cpu_offload": True, "offload_policy": policy, "gpu_resident_weight_ratio": ratio}
    config["gpu_resident_weight_bytes"] = budget
    return {"config_patch": settings(offload_config=config, **more)}


@pytest.fixture(autouse=True)
def inference():
    with torch.no_grad():
        yield


@pytest.fixture
def gpu(gpu):
    gpu.weights_on_host = True
    return gpu


def simulate(monkeypatch, kind=Simulator, where="cpu"):
    simulator = kind(where, weights_on_host=True)
    monkeypatch.setattr(devices, "find", lambda name: simulator if name == where else None)
    return simulator


def pair(model, gpu, **options):
    eager = copy.deepcopy(model).to(gpu.where)
    return magi_compile(model, **options), eager


def weight_bytes(model, where=lambda weight: True):
    return sum(weight.nbytes for weight in model.parameters() if where(weight))


@pytest.mark.parametrize("policy", POLICIES)
def test_each_policy_streams_and_sees_updates(gpu, policy, backend):
    model, eager = pair(Stack(depth=12, boundary=True), gpu, **offloaded(policy))
    for rows in (4, 6, 4, 9, 4, 5):
        close(model(x := torch.randn(rows, 8, device=gpu.where)), eager(x))
        for weight in (*model.parameters(), *eager.parameters()):
            weight.data.mul_(0.9)
    assert compiled_only(model, traces=1).notes == []
    resident = weight_bytes(model, gpu.holds) / weight_bytes(model)
    assert resident == 0 if policy == "BASE" else 0.15 < resident <= 0.3
    assert all(gpu.holds(weight) or gpu.is_pinned(weight) for weight in model.parameters())
    if isinstance(gpu, Simulator):
        assert gpu.bytes == weight_bytes(model, gpu.holds) and gpu.peak_bytes < 0.8 * weight_bytes(model)


@pytest.mark.parametrize(("budget", "blocks"), [(0, 0), ("1 KB", 3), ("2kib", 7)])
def test_a_budget_in_bytes_takes_the_place_of_the_ratio(gpu, budget, blocks):
    layers = [nn.Sequential(nn.Linear(8, 8), nn.GELU()) for _ in range(12)]
    model, eager = pair(nn.Sequential(*layers), gpu, **offloaded(ratio=0.9, budget=budget))
    for _ in range(3):
        close(model(x := torch.randn(4, 8, device=gpu.where)), eager(x))
    assert weight_bytes(model, gpu.holds) == blocks * weight_bytes(layers[0])


@pytest.mark.gpu
@needs_stand_in
def test_just_the_weights_bytes_are_pinned_and_only_while_they_live():
    from cuda_stand_in import driver

    gc.collect()
    before, model = driver.counter("pinned_bytes"), magi_compile(Stack(width=33), **offloaded("BASE"))
    model(torch.randn(4, 33, device="cuda"))
    assert driver.counter("pinned_bytes") - before == weight_bytes(model)
    del model
    gc.collect()
    assert driver.counter("pinned_bytes") == before


def test_weights_that_cannot_be_pinned_are_still_streamed(monkeypatch):
    class Limited(Simulator):
        def pin(self, tensor):
            return not super().pin(tensor)

        def upload(self, buffer, source):
            self.pin(source), super().upload(buffer, source)

    model, eager = pair(Stack(), simulate(monkeypatch, Limited), **offloaded())
    with pytest.warns(MagiWarning, match="cannot pin") as caught:
        close(model(x := torch.randn(4, 8)), eager(x))
    assert sum(each.category is MagiWarning for each in caught) == 1


def test_parameters_that_share_a_storage_go_on_sharing_it(gpu):
    model, eager = pair(Stack(), gpu, **offloaded(ratio=1))
    flat = nn.utils.parameters_to_vector(model.parameters())
    nn.utils.vector_to_parameters(flat, model.parameters())
    for _ in range(4):
        close(model(x := torch.randn(4, 8, device=gpu.where)), eager(x))
        for each in (flat, *eager.parameters()):
            each.mul_(0.9)
    compiled_only(model, traces=1)


@pytest.mark.parametrize("function", [torch.batch_norm, torch.native_batch_norm, torch.instance_norm])
def test_statistics_that_an_op_updates_must_be_on_the_device(gpu, function):
    class Norm(nn.BatchNorm1d):
        def forward(self, x):
            more = () if function is torch.native_batch_norm else (False,)
            return function(x, self.weight, self.bias, self.running_mean, self.running_var, True, 0.1, 1e-5, *more)[0]

    with pytest.raises(MagiError, match="writes to a weight or buffer"):
        magi_compile(Norm(8), **offloaded())(torch.randn(4, 8, 3, device=gpu.where))


@pytest.mark.gpu
def test_quantised_weights_are_streamed(backend):
    from torchao.quantization import Int8WeightOnlyConfig, quantize_

    model, gpu = Stack(width=32), devices.find("cuda:0")
    quantize_(model, Int8WeightOnlyConfig(set_inductor_config=False))
    model, eager = pair(model, gpu, **offloaded())
    for _ in range(3):
        close(model(x := torch.randn(4, 32, device="cuda")), eager(x))
    assert compiled_only(model, traces=1).notes == [] and all(each.linear.weight.is_cpu for each in model.layers)


@pytest.mark.parametrize("is_frozen", [False, True])
def test_the_next_calls_first_copies_start_early_only_if_weights_are_frozen(monkeypatch, is_frozen):
    simulator = simulate(monkeypatch)
    model, eager = pair(Stack(depth=6), simulator, **offloaded("BASE", frozen_weights=is_frozen))
    sent = []
    for call in range(4):
        if call == 3:
            model.layers[0].linear.bias, eager.layers[0].linear.bias = (nn.Parameter(torch.ones(8)) for _ in range(2))
        before = simulator.uploaded_bytes
        close(model(x := torch.randn(4, 8)), eager(x))
        sent.append(simulator.uploaded_bytes - before)
    assert sent[1:3] == [weight_bytes(model)] * 2 and simulator.bytes == sent[0] - sent[1]
    assert (simulator.bytes > 0) == is_frozen


def test_copies_that_started_early_serve_only_the_stream_that_allocated_them(monkeypatch):
    simulator = simulate(monkeypatch)
    model, eager = pair(Stack(depth=6), simulator, **offloaded("BASE", frozen_weights=True))
    sent = []
    for simulator.stream in (0, 0, 1, 1):
        before = simulator.uploaded_bytes
        close(model(x := torch.randn(4, 8)), eager(x))
        sent.append(simulator.uploaded_bytes - before)
    assert sent[0] == sent[2] > sent[1] == sent[3] == weight_bytes(model)


def test_a_restart_and_a_replaced_weight(gpu):
    for traces in (1, 0):
        model, eager = pair(Stack(), gpu, **offloaded())
        for _ in range(4):
            close(model(x := torch.randn(4, 8, device=gpu.where)), eager(x))
            model.head.weight = nn.Parameter(torch.randn(2, 8))
            eager.head.weight = nn.Parameter(model.head.weight.to(gpu.where, copy=True))
        compiled_only(model, traces=traces)


@magi_register_custom_op("offload::project", infer_output_meta_fn=["x"], is_subgraph_boundary=True)
def project(x: Tensor, weight: Tensor) -> Tensor:
    return x @ weight


class Awkward(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(Block() for _ in range(3))
        self.layers[2].linear.weight = self.layers[0].linear.weight
        self.columns = nn.Parameter(torch.randn(8, 8).t())
        self.gain = nn.Parameter(torch.tensor(2.0))
        self.register_buffer("offset", torch.randn(1, 8).expand(8, 8))

    def forward(self, x: Tensor):
        turned = self.columns.t()
        x = project(x + self.offset[0] + torch.ones(8, device=self.gain.device), turned)
        for layer in self.layers:
            x = layer(x)
        return project(x * self.gain, turned), self.columns[1], self.gain


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_tied_weights_views_buffers_and_weights_of_boundary_ops(gpu, mode):
    model, eager = pair(Awkward(), gpu, **offloaded())
    with mode():
        inputs = [torch.randn(4, 8, device=gpu.where) for _ in range(4)]
        close([model(x)[:2] for x in inputs], [eager(x)[:2] for x in inputs])
    assert model.layers[2].linear.weight is model.layers[0].linear.weight
    compiled_only(model, traces=1)


def every_kind_of_target():
    @magi_compile(**offloaded())
    class Decorated(Stack):
        pass

    class WithMethod(Stack):
        @magi_compile(**offloaded())
        def forward(self, x: Tensor):
            return super().forward(x)

    bound, closed = Stack(), Stack()
    bound.forward = magi_compile(bound.forward, **offloaded())
    models = [Decorated(), WithMethod(), magi_compile(Stack(), **offloaded()), bound]
    return [*zip(models, models, strict=True), (magi_compile(lambda x: closed(x), **offloaded()), closed)]


def test_every_kind_of_target(gpu):
    for target, model in every_kind_of_target():
        eager = Stack().to(gpu.where)
        eager.load_state_dict(model.state_dict())
        for _ in range(3):
            close(target(x := torch.randn(4, 8, device=gpu.where)), eager(x))
        assert not all(map(gpu.holds, model.parameters()))
        compiled_only(target)


def test_weights_stay_on_the_host_while_inputs_are_on_another_device(monkeypatch):
    """The meta device stands for one that is truly not the host."""
    simulate(monkeypatch, where="meta")
    for target, model in every_kind_of_target():
        if target is model:
            nn.Sequential(model).to("meta", torch.float64).float()
        assert all(weight.is_cpu for weight in model.parameters())
        output = target(torch.randn(4, 8, device="meta"))
        assert output.is_meta and output.shape == (4, 2) and "weights offloaded" in explain(target).variants[0].mode
    copied = pickle.loads(pickle.dumps(magi_compile(Awkward(), **offloaded()))).to("meta", torch.float64)
    assert (copied.gain.device.type, copied.gain.dtype, copied.offset.device.type) == ("cpu", torch.float64, "meta")
    with disabled(), pytest.raises(MagiError, match="would run eagerly"):
        target(torch.randn(4, 8, device="meta"))


def test_shards_of_different_sizes_under_one_tag(gpu):
    for width in (8, 12):
        model, eager = pair(Stack(width=width), gpu, **offloaded())
        close(model(x := torch.randn(4, width, device=gpu.where)), eager(x))
        compiled_only(model, traces=1)


def test_what_is_not_supported(gpu):
    model, x = magi_compile(Stack(), **offloaded()), torch.randn(4, 8, device=gpu.where)
    with torch.enable_grad(), pytest.raises(MagiError, match="is for inference.*no_grad"):
        model(x)
    with disabled(), pytest.raises(MagiError, match="would run eagerly"):
        model(x)
    with pytest.raises(MagiError, match="writes to a weight or buffer"):
        magi_compile(nn.BatchNorm1d(8), **offloaded())(x)
    with pytest.raises(MagiError, match="cannot be combined with cudagraph_mode"):
        magi_compile(Stack(), **offloaded(cudagraph_mode="FULL"))
    assert model(x).shape == (4, 2)


def test_an_error_leaves_nothing_on_the_device(monkeypatch):
    simulator = simulate(monkeypatch)
    model = magi_compile(Stack(depth=5, boundary=True), **offloaded())
    model(torch.ones(4, 8))
    monkeypatch.setitem(wave.kernels, None, lambda x: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        model(torch.ones(4, 8))
    assert simulator.bytes == 0 and simulator.landed == len(simulator.copies)


@pytest.mark.parametrize("skipped", ["compute", "copy"])
def test_the_simulator_catches_a_missing_wait(monkeypatch, skipped):
    class Careless(Simulator):
        def wait(self, stream, event):
            if stream != skipped:
                super().wait(stream, event)

    simulate(monkeypatch, Careless)
    with pytest.raises(Violation, match="under way" if skipped == "compute" else "did not wait"):
        magi_compile(Stack(), **offloaded())(torch.ones(4, 8))


def test_the_simulator_lands_copies_late_and_poisons_what_is_freed():
    device = Simulator(weights_on_host=True)
    source, buffer = torch.ones(2), device.allocate(2, torch.float32)
    device.pin(source)
    device.wait("copy", device.record("compute"))
    device.upload(buffer, source)
    source.add_(1)
    assert buffer.isnan().all()
    device.wait("compute", device.record("copy"))
    assert buffer.tolist() == [2, 2]
    device.free(buffer)
    assert buffer.isnan().all()


def held(starts, sizes):
    return max(sum(size for unit, size in enumerate(sizes) if starts[unit] <= now <= unit) for now in range(len(sizes)))


@pytest.mark.parametrize("seed", range(30))
def test_schedules(seed):
    draw = random.Random(seed)
    sizes = [draw.choice([0, 10, 10, 30]) for _ in range(draw.randint(1, 40))] + [10, 10]
    seconds = [draw.uniform(0.1, 30) for _ in sizes]
    fixed, latest = schedule.fixed_starts(sizes), schedule.latest_starts(sizes, seconds, 1)
    for starts in (fixed, latest):
        issued = [start for start, size in zip(starts, sizes, strict=True) if size]
        assert issued == sorted(issued) and all(0 <= start <= unit for unit, start in enumerate(starts))
        assert held(starts, sizes) < sum(sizes) and held(starts, sizes) <= 6 * max(sizes)
    begins = schedule.timeline(latest, sizes, seconds, 1)
    assert begins[-1] <= schedule.timeline(fixed, sizes, seconds, 1)[-1] + 1e-6


def test_a_copy_starts_no_earlier_than_it_must():
    assert schedule.latest_starts([0, 0, 0, 25, 5, 1], [10] * 6, bandwidth=1)[3:5] == [0, 3]
    assert schedule.latest_starts([0, 0, 0, 5, 5, 1], [10] * 6, bandwidth=1)[3:5] == [2, 3]


def test_residents_are_the_densest_and_spread_out():
    fetches = [[number] for number in range(8)]
    assert schedule.residents(fetches, [10] * 8, [9, 9, 1, 9, 9, 9, 2, 9], (), 20) == {2, 6}
    assert schedule.residents(fetches, [10] * 8, [1] * 8, (), 20) == {1, 5}
    assert schedule.residents(fetches, [10] * 8, [1] * 8, {0, 7}, 20) == {0, 7}
