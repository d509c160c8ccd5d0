"""How our Triton kernels are built, stored, checked and chosen."""

import sys
from typing import NamedTuple

import pytest
import torch
from gpu_kernels import assert_builds_without_spills, gpu_libraries
from support import needs_stand_in

from magi_compiler.kernels import registry
from magi_compiler.kernels.autotune import Tuner, probe
from magi_compiler.kernels.cuda import cubins, jit, timing
from magi_compiler.kernels.sites.base import Site

pytestmark = pytest.mark.gpu

SOURCE = """
import triton
import triton.language as tl

@triton.jit
def scale(x, out, size, factor, VARIANT: tl.constexpr):
    tl.static_assert(VARIANT != "broken")
    at = tl.program_id(0) * 64 + tl.arange(0, 64)
    tl.store(out + at, tl.load(x + at, at < size) * factor + (VARIANT == "wrong"), at < size)
"""


class Doubling(NamedTuple):
    device: str = "cuda"
    is_plain: bool = True


class Reference(registry.Kernel):
    name, operation = registry.REFERENCE, Doubling

    def takes(self, doubling):
        return True

    def bind(self, doubling):
        return lambda x: x * 2


class Ours(cubins.TritonKernel):
    name, operation = "ours", Doubling

    @classmethod
    def variants(cls, doubling):
        return ["right", "wrong", "broken"]

    def takes(self, doubling):
        return True

    def bind(self, doubling):
        floats = cubins.pointer(torch.float32)
        types = {"x": floats, "out": floats, "size": "i32", "factor": "fp32"}
        launch = self.launcher(cubins.Build("sample.scale", types, {"VARIANT": self.variant}))

        def function(x):
            launch(-(-len(x) // 64), 1, 1, x, out := torch.empty_like(x), len(x), 2.0)
            return out

        return function


class DoublingSite(Site):
    def __init__(self, stored):
        tuner = Tuner(stored.get, stored.__setitem__)
        super().__init__("", gpu_libraries(tuner), tuner)
        self.kernels = registry.offered(Doubling(), self.libraries)
        self.functions = {name: kernel.bind(Doubling()) for name, kernel in self.kernels.items()}

    def function_for(self, x):
        operands = [100], [1], x.dtype, x.device
        self.name = self.autotune_on_gpu("doubling", self.kernels, self.functions, lambda: [probe(*operands)])
        return self.functions[self.name or registry.REFERENCE]


@pytest.fixture
def timed(tmp_path, monkeypatch):
    """Registers the kernels, makes the last candidate win, and lists the candidates of each timing."""
    (tmp_path / "sample.py").write_text(SOURCE)
    monkeypatch.setattr(jit, "__path__", [str(tmp_path)])
    registry.offered(Doubling(), {})  # ours must be in the table before it is copied
    monkeypatch.setattr(registry, "_registered", dict(registry._registered))
    registry.register(Reference), registry.register(Ours)
    found, fastest = [], timing.fastest
    monkeypatch.setattr(
        timing, "fastest", lambda given, _: fastest(given) and found.append(list(given)) or list(given)[-1]
    )
    yield found
    sys.modules.pop(f"{jit.__name__}.sample", None)


def test_only_right_kernels_are_timed_and_the_winner_is_stored(timed, monkeypatch):
    stored, x = {}, torch.randn(70, device="cuda")
    states = torch.get_rng_state(), torch.cuda.get_rng_state()
    assert torch.equal((site := DoublingSite(stored)).run(x), x * 2) and timed == [["ATen", "ours right"]]
    assert all(map(torch.equal, states, (torch.get_rng_state(), torch.cuda.get_rng_state())))
    assert_builds_without_spills(site.kernels["ours right"])

    cubins._builders.cache_clear()
    monkeypatch.setitem(sys.modules, "triton", None)
    assert torch.equal((site := DoublingSite(stored)).run(x), x * 2) and (site.name, len(timed)) == ("ours right", 1)
    assert site.run(x[:0]).shape == (0,)

    without_cubins = {question: each for question, each in stored.items() if "cubin" not in question}
    assert torch.equal((site := DoublingSite(without_cubins)).run(x), x * 2) and site.name == "ATen"
    cubins._builders.cache_clear()


def test_a_lack_of_memory_is_not_stored_as_a_choice(timed, monkeypatch):
    def fail(*arguments):
        raise torch.OutOfMemoryError("CUDA out of memory")

    stored, x = {}, torch.randn(70, device="cuda")
    with monkeypatch.context() as patch:
        patch.setattr(timing, "fastest", fail)
        assert torch.equal((site := DoublingSite(stored)).run(x), x * 2)
    assert torch.equal(site.run(x), x * 2) and (site.name, timed) == ("ATen", [])
    assert torch.equal((site := DoublingSite(stored)).run(x), x * 2) and site.name == "ours right"


@needs_stand_in
def test_the_stand_in_stops_a_kernel_that_strays_from_its_tensors(timed):
    (launch,), x = DoublingSite({}).kernels["ours right"].launchers, torch.zeros(70, device="cuda")
    with pytest.raises(RuntimeError, match="CUDA driver error"):
        launch(2, 1, 1, x, x, 71, 2.0)


def test_nothing_is_timed_during_a_capture(timed):
    site, x = DoublingSite({}), torch.randn(70, device="cuda")
    expected = x * 2
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        result = site.run(x)
    graph.replay()
    assert torch.equal(result, expected) and (site.name, timed) == (None, [])
    assert torch.equal(site.run(x), expected) and site.name == "ours right"
