"""Measured kernels, frozen weights, direct calls and static sizes give eager's answer."""

import copy
import gc

import pytest
import torch
from support import agrees, close, compiled_and_eager, compiled_only, kernel_libraries, settings
from torch import Tensor, nn
from torch.nn import functional as F

from magi_compiler import MagiError, explain, magi_compile, magi_register_custom_op
from magi_compiler._torch import versions
from magi_compiler._torch.inductor import codegen as torch_inductor
from magi_compiler.backends.inductor.lower import call_sites
from magi_compiler.demo import dit
from magi_compiler.kernels import autotune, packed_weights
from magi_compiler.kernels.operations import Gemm
from magi_compiler.kernels.sites.linear import LinearSite


@pytest.fixture(autouse=True)
def no_grad():
    with torch.no_grad():
        yield


def error_of(actual, exact):
    return (actual.double() - exact).abs().max().item()


class Mixer(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(6, 16, 3, padding=1, groups=2)
        self.q, self.k, self.v = nn.Linear(16, 16), nn.Linear(16, 8), nn.Linear(16, 8, bias=False)
        self.up, self.weight, self.bias = (
            nn.Linear(16, 32),
            nn.Parameter(torch.randn(32, 6)),
            nn.Parameter(torch.randn(6)),
        )

    def forward(self, x: Tensor):
        x = self.conv(x.repeat(1, 2, 1, 1)).flatten(2).transpose(1, 2)
        x = self.q(x).view(-1, 16) * torch.cat([self.k(x), self.v(x)], -1).view(-1, 16)
        return torch.addmm(self.bias, F.gelu(self.up(x)), self.weight)


@pytest.fixture
def tunings(monkeypatch):
    """The candidates of each measurement that is made."""
    held, real = [], autotune.fastest
    monkeypatch.setattr(autotune, "fastest", lambda candidates: held.append(list(candidates)) or real(candidates))
    return held


def run(model, eager, batches=(2,)):
    for batch in batches:
        close(model(x := torch.randn(batch, 3, 5, 5)), eager(x))
    return compiled_only(model)


@pytest.mark.parametrize("frozen", [False, True])
def test_whichever_kernel_wins_is_right(frozen, inductor, monkeypatch, cache):
    for winner in ("ATen", "oneDNN", "in-place"):
        monkeypatch.setattr(autotune, "fastest", lambda names, w=winner: w if w in names else "ATen")
        run(*compiled_and_eager(Mixer(), config_patch=settings(frozen_weights=frozen)), batches=(2, 40, 0))
        stored = list(cache.glob("tuning/*"))
        assert any(winner.encode() in path.read_bytes() for path in stored)
        for path in stored:
            path.unlink()


def test_kernels_are_measured_once_for_each_class_and_machine(inductor, tunings):
    run(*compiled_and_eager(Mixer()), batches=(3, 4))
    assert ["ATen", "oneDNN", "in-place"] in tunings
    tunings.clear()
    assert run(*compiled_and_eager(Mixer(), model_tag="another"), batches=(4, 3)).piece_compiles == 0 and not tunings
    run(*compiled_and_eager(Mixer()), batches=(64,))
    assert tunings


@pytest.fixture
def taking(monkeypatch):
    """Makes candidates that advance a false clock by the given milliseconds, one figure for each call."""
    clock = [0.0]
    monkeypatch.setattr(autotune.time, "perf_counter", lambda: clock[0])
    return lambda *costs: lambda left=[*costs]: clock.append(clock.pop() + left.pop(0) / 1000)


def test_the_fastest_candidate_wins(taking):
    trials = {"slow": taking(9, 9), "slow to start": taking(99, 2, 2, 2), "steady": taking(*[2.5] * 4)}
    assert autotune.fastest(trials) == "slow to start"


def test_a_candidate_that_is_disturbed_gets_more_turns(taking):
    trials = {"disturbed": taking(30, 19, 45, 12, 27, 2, 2), "steady": taking(*[2.5] * 7)}
    assert autotune.fastest(trials) == "disturbed"


def test_long_autotuning_ends_early(taking):
    assert autotune.fastest({"far behind": taking(900), "close": taking(510, 500), "best": taking(520, 490)}) == "best"


def test_preparing_is_not_timed_and_a_native_kernel_wins_a_tie(taking):
    native = autotune.TimedCandidate(taking(*[1.01] * 4), prepare=taking(*[50] * 4), is_native=True)
    assert autotune.fastest({"library": taking(*[1] * 4), "native": native}) == "native"


def test_a_busy_machine_does_not_decide_the_kernels_of_decoding(monkeypatch):
    monkeypatch.setattr(autotune.TimedCandidate, "seconds", lambda self: 9 if self.is_native else 1)
    tuner = autotune.Tuner(lambda question: None, lambda question, choice: None)
    site, weight = LinearSite("none", kernel_libraries(Gemm), tuner), torch.randn(24, 16)
    for rows in (1, 3, 4):
        close(site.run(x := torch.randn(rows, 16), weight, None, None, None), x @ weight.T)
    assert list(tuner.choices.values()) == ["in-place", "in-place", "ATen"]


def test_autotuning_has_the_real_rows_and_a_cold_weight_in_each_class(monkeypatch):
    library, rows, evicted = kernel_libraries(Gemm)["in_place.cpp"], set(), []
    run_kernel, weight = library.run, torch.randn(6, 8)
    monkeypatch.setattr(library, "run", lambda *given: rows.add(len(given[3])) or run_kernel(*given))
    monkeypatch.setattr(library, "evict", lambda *span: evicted.append(span))
    site = LinearSite("none", {"in_place.cpp": library}, autotune.Tuner(lambda question: None, lambda *choice: None))
    for count in (4, 5, 700, 3000, 9000, 20000):
        site.function_for(torch.empty(count, 8), weight, None, None, None)
    assert rows == {4, 700, 3000, 4096} and set(evicted) == {(weight.data_ptr(), weight.nbytes)}


def test_nothing_is_timed_under_deterministic_algorithms(inductor, tunings):
    torch.use_deterministic_algorithms(True)
    try:
        run(*compiled_and_eager(Mixer()))
    finally:
        torch.use_deterministic_algorithms(False)
    assert not tunings


def test_by_default_no_weight_is_copied(inductor):
    gc.collect()
    model, eager = compiled_and_eager(Mixer())
    run(model, eager)
    for each in (model, eager):
        each.q.weight.data.mul_(2)
    assert run(model, eager).traces == 1 and not packed_weights._copies


@pytest.mark.parametrize(
    "switch, sites",
    [
        (None, [("frozen_linear", act) for act in ("gelu", "none", "none", "none")]),
        ("horizontal_fusion", [("frozen_linear", act) for act in ("gelu", *["none"] * 4)]),
        ("activation_fusion", [("frozen_linear", "none")] * 4),
        ("matrix_kernels", []),
    ],
)
def test_each_pass_has_a_switch(switch, sites, inductor, monkeypatch):
    found, real = [], call_sites.as_site
    monkeypatch.setattr(call_sites, "as_site", lambda *given: found.append(real(*given)) or found[-1])
    if switch:
        monkeypatch.setenv(f"MAGI_COMPILE_PASS_CONFIG__{switch.upper()}", "off")
    run(*compiled_and_eager(Mixer(), config_patch=settings(frozen_weights=True, splitting_ops=[])))
    assert sorted(filter(None, found)) == sites


def fused_step(*weights):
    """It leaves the weights' versions as they were."""
    for weight in weights:
        weight.grad = torch.ones_like(weight)
    torch.optim.AdamW(weights, lr=0.1, fused=True).step()


VISIBLE_CHANGES = [
    lambda m: m.q.weight.mul_(2),
    lambda m: m.k.bias.add_(1),
    lambda m: setattr(m.k, "weight", nn.Parameter(m.k.weight * 3)),
    lambda m: setattr(m.up.weight, "data", m.up.weight * 0.5),
    lambda m: m.load_state_dict({name: value * 0.5 for name, value in m.state_dict().items()}),
    lambda m: torch.utils.swap_tensors(m.q.weight, nn.Parameter(torch.eye(16))),
    lambda m: fused_step(m.q.weight),
    lambda m: fused_step(m.k.bias, m.weight),
]


@pytest.mark.parametrize("winner", ["oneDNN", "in-place"])
def test_frozen_weights_are_packed_again_after_a_visible_change(winner, inductor, monkeypatch):
    monkeypatch.setattr(autotune, "fastest", lambda names: winner if winner in names else "ATen")
    model, eager = compiled_and_eager(Mixer(), config_patch=settings(frozen_weights=True))
    run(model, eager)
    copies = len(packed_weights._copies)
    for change in VISIBLE_CHANGES:
        change(model), change(eager)
        assert run(model, eager).traces == 1
    assert len(packed_weights._copies) == copies and bool(copies) == (winner == "oneDNN")  # ours needs no copy
    del model
    gc.collect()
    assert not packed_weights._copies


@pytest.mark.parametrize("frozen", [False, True])
def test_bfloat16_layers_share_pieces_restart_and_are_as_accurate_as_eager(frozen, inductor):
    eager = dit.DiT(4, 32, 2).bfloat16()
    inputs = {name: value.bfloat16() for name, value in eager.example(2, 9).items()}
    exact = copy.deepcopy(eager).double()(**{name: value.double() for name, value in inputs.items()})
    for traces in (1, 0):
        model = magi_compile(copy.deepcopy(eager), config_patch=settings(frozen_weights=frozen))
        assert error_of(model(**inputs), exact) <= 1.5 * error_of(eager(**inputs), exact)
        compiled_only(model, traces=traces, pieces=5, unique_pieces=2)


def test_a_boundarys_kernel_is_called_directly_with_the_dispatchers_arguments():
    seen = []

    @magi_register_custom_op("t::direct", is_subgraph_boundary=True)
    def direct(x: Tensor, scale: float, dims: list[int], other: Tensor | None = None, *, name: str = "a") -> Tensor:
        seen.append((repr((scale, dims, other, name)), torch._C._dispatch_tls_local_exclude_set()))
        return x if name == "alias" else x[:1] if name == "short" else (x * scale).T.contiguous().T

    fn = magi_compile(
        lambda x, name: direct(x + 1, dims=(1, x.shape[0]), scale=2, name=name) + 1, dynamic_arg_dims={"x": 0}
    )
    agrees(fn, torch.randn(3, 4), "a")
    (eager_arguments, below_autograd), (arguments, plain) = seen
    assert arguments == eager_arguments and plain == torch._C._dispatch_tls_local_exclude_set() != below_autograd
    with pytest.raises(RuntimeError, match="must not also be an input"):
        fn(torch.randn(3, 4), "alias")
    with pytest.raises((MagiError, RuntimeError), match="direct"):
        fn(torch.randn(3, 4), "short")
    direct.register_kernel("cpu")(lambda x, *args, **kwargs: -x)
    close(fn(torch.ones(3, 4), "a"), -torch.ones(3, 4))
    with direct.set_kernel_enabled("cpu", False):
        close(fn(torch.ones(3, 4), "a"), torch.full((3, 4), 5.0))


def test_values_are_freed_after_their_last_use(backend):
    from torch.multiprocessing.reductions import StorageWeakRef

    earlier, alive = [], []

    @magi_register_custom_op("t::watch", is_subgraph_boundary=True)
    def watch(x: Tensor) -> Tensor:
        alive.append(sum(not each.expired() for each in earlier))
        earlier.append(StorageWeakRef(x.untyped_storage()))
        return x + 1

    magi_compile(lambda x: watch(watch(watch(x.sin()).sin()).sin()))(torch.randn(4))
    assert alive == [0, 0, 0]


@pytest.mark.parametrize("order", [1, -1])
def test_compile_sizes_with_several_dynamic_dims(order, backend):
    def function(x):
        return x.softmax(1) * x.shape[0]

    options = {"dynamic_arg_dims": {"x": [0, 1]}, "config_patch": settings(compile_sizes=[8])}
    for traces in (4, 0):
        fn = magi_compile(function, **options)
        for shape in [(3, 5), (3, 8), (6, 8), (8, 8), (8, 3), (8, 6), (7, 9)][::order]:
            agrees(fn, torch.randn(shape))
        compiled_only(fn, traces=traces, piece_compiles=traces)


def test_inductors_settings_reach_it(inductor, monkeypatch):
    from torch._inductor import config

    seen, real = [], torch_inductor.compile_module

    def compile_module(*args):
        seen.append((config.max_autotune, config.coordinate_descent_tuning, config.unroll_reductions_threshold))
        return real(*args)

    monkeypatch.setattr(torch_inductor, "compile_module", compile_module)
    for values in (
        {"enable_inductor_coordinate_descent_tuning": True, "inductor_options": {"unroll_reductions_threshold": 3}},
        {"enable_inductor_max_autotune": True},
        {"inductor_options": "max-autotune-no-cudagraphs"},
    ):
        agrees(magi_compile(lambda x: x.sum(1), config_patch=settings(**values)), torch.randn(3, 4))
    assert seen == [(False, True, 3), (True, False, 8), (True, True, 8)]


def test_a_costly_value_is_computed_once_before_it_is_broadcast(inductor):
    def biased(scores, table, index):
        region = sum((torch.arange(49) >= start).long() for start in (9, 20, 45))
        return scores + table[index] + torch.where(region[:, None] == region, 0.0, -100.0)

    fn = magi_compile(biased, dynamic_arg_dims={"scores": 0})
    agrees(fn, torch.randn(40, 49, 49), torch.randn(169), torch.randint(169, (49, 49)))
    compiled_only(fn, traces=1)
    if versions.release() >= (2, 13):
        assert explain(fn).variants[0].pieces[0].texts["generated code"].count("empty_strided_cpu((49, 49)") == 2


def test_a_row_of_a_gather_of_data_dependent_size_is_broadcast(inductor):
    def shifted(x, table, is_kept):
        rows = table[is_kept.nonzero()[:, 0]]
        torch._check(rows.size(0) > 0)
        return x + rows[0]

    fn = magi_compile(shifted)
    agrees(fn, torch.randn(40, 8), torch.randn(20, 8), torch.arange(20) > 4)
    compiled_only(fn)
