"""`enable_fsdp` on the simulator. test_distributed.py runs it on two real ranks."""

import pytest
import torch
import torch.distributed as dist
from sharding import EARLY_GATHERS, gathered_on_use, redistributed
from simulator import Ranks
from support import Stack, close, compiled_only, settings
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils.checkpoint import checkpoint

from magi_compiler import MagiError, magi_compile, magi_register_custom_op

if torch.__version__ < "2.13":  # which cannot store most pieces that take a DTensor
    pytestmark = pytest.mark.filterwarnings("ignore:A program of .* is kept in memory only")

WORK = []  # what `working` calls


@pytest.fixture(scope="module")
def mesh():
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=2)
    yield init_device_mesh("cpu", (2,))
    dist.destroy_process_group()


@pytest.fixture
def ranks():
    simulator = Ranks()
    with torch.library._scoped_library("_c10d_functional", "IMPL") as library:
        for name in ("all_gather_into_tensor", "reduce_scatter_tensor", "wait_tensor"):
            library.impl(name, getattr(simulator, name), "CPU")
        yield simulator
    assert not simulator.gathers, "a gather was never waited for"


def pair(make, mesh, *args, **options):
    model, eager = (gathered_on_use((torch.manual_seed(0), make())[1], mesh, *args, **options) for _ in range(2))
    return magi_compile(model, config_patch=settings(**EARLY_GATHERS)), eager


def early(model):
    """How many gathers the glue starts, in the program that ran last."""
    glue = compiled_only(model).variants[0].glue
    names = [line.split()[1] for line in glue.splitlines() if line.endswith(":start_gather")]
    return sum(glue.count(f"{name}(") for name in names)


@magi_register_custom_op("gathers::working", infer_output_meta_fn=["x"])
def working(x: Tensor) -> Tensor:
    WORK[-1]()
    return x.tanh()


class Timed(nn.Linear):
    def forward(self, x: Tensor):
        return working(super().forward(x))


@torch.no_grad()
def test_gathers_overlap_compute_and_are_freed(mesh, ranks, backend):
    layers, layer_bytes = 12, 4 * (8 * 8 + 8)
    seconds = layer_bytes / ranks.bandwidth  # a layer's compute takes as long as its gathers
    WORK[:] = [lambda: ranks.work(seconds)]
    model, eager = pair(lambda: nn.Sequential(*(Timed(8, 8) for _ in range(layers))), mesh)

    def timed(function, x):
        started = ranks.clock["compute"]
        return function(x), (ranks.clock["compute"] - started) / seconds

    for _ in range(3):
        close(timed(model, x := torch.randn(4, 8)), (eager(x), layers + 1.0))
        assert ranks.bytes == 0 and ranks.peak_bytes == 3 * layer_bytes
    assert timed(eager, x)[1] == pytest.approx(2 * layers)
    compiled_only(model, traces=1, unique_pieces=1)


def in_half_precision(weight):
    return weight.redistribute(weight.device_mesh, [Replicate()], forward_dtype=torch.bfloat16).to_local().float()


def wrapped_again(weight):
    """As SimpleFSDP does under tensor parallelism."""
    return redistributed(DTensor.from_local(weight.to_local(), weight.device_mesh, [Shard(0)]))


def used_as_a_dtensor(weight):
    return (weight.redistribute(placements=[Replicate()]) * 2).to_local()


def gathered_in_vain_too(weight):
    redistributed(weight)
    return redistributed(weight)


@pytest.mark.parametrize(
    ("gather", "dim", "count"),
    [
        (lambda weight: weight.full_tensor(), 0, 1),
        (redistributed, 1, 1),
        (in_half_precision, 0, 1),
        (wrapped_again, 0, 1),
        (used_as_a_dtensor, 0, 1),
        (gathered_in_vain_too, 0, 2),
        (lambda weight: redistributed(weight * 2), 0, 0),
        (lambda weight: redistributed(weight.mul_(0.9)), 0, 0),
        (lambda weight: (weight.to_local().mul_(0.9), redistributed(weight))[1], 0, 0),
    ],
)
@torch.no_grad()
def test_ways_to_gather(mesh, ranks, gather, dim, count):
    model, eager = pair(lambda: Stack(depth=2, boundary=True), mesh, gather, dim)
    for rows in (4, 6):
        close(model(x := torch.randn(rows, 8)), eager(x))
    assert early(model) == count * len(list(model.parameters()))


class PartlyFrozen(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(7, 7) for _ in range(5))  # in uneven shards

    def forward(self, x: Tensor):
        x = self.layers[0](x)
        with torch.no_grad():
            fixed, bias = self.layers[1](x), self.layers[1].bias
        x = checkpoint(self.layers[2], x + fixed, use_reentrant=False)
        return self.layers[4](self.layers[3](x)), bias


def test_gathers_keep_their_grad_mode_and_stay_in_a_checkpoint(mesh, ranks):
    model, eager = pair(PartlyFrozen, mesh)
    results = []
    for each in (model, eager):
        output, bias = each(torch.ones(4, 7))
        output.sum().backward()
        gradients = [weight.grad if weight.grad is None else weight.grad.to_local() for weight in each.parameters()]
        results.append((output, bias, bias.requires_grad, gradients))
    close(*results)
    assert early(model) == 9


@pytest.mark.parametrize(
    "other", [{"compile_on_miss": "background"}, {"on_error": "eager"}, {"offload_config": {"model_cpu_offload": True}}]
)
def test_settings_that_clash(other):
    with pytest.raises(MagiError, match="cannot be combined"):
        magi_compile(Stack(), config_patch=settings(**EARLY_GATHERS, **other))
