"""NCCL with one rank, which has the streams and the watchdog thread of a real job. The stand-in takes gloo instead."""

import sys

import pytest
import torch
import torch.distributed as dist
from sharding import EARLY_GATHERS, gathered_on_use
from support import Stack, close, compiled_and_eager, compiled_only, settings
from torch import Tensor
from torch.distributed import _functional_collectives as collectives
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel

from magi_compiler import magi_compile
from magi_compiler._torch.distributed import finish_gather

pytestmark = [pytest.mark.gpu, pytest.mark.slow]


@pytest.fixture(scope="module")
def mesh():
    with pytest.MonkeyPatch.context() as patch:
        for name in ("NCCL_SOCKET_IFNAME", "GLOO_SOCKET_IFNAME"):
            patch.setenv(name, "lo")
        backend = "gloo" if "cuda_stand_in" in sys.modules else "nccl"
        dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
        yield init_device_mesh("cuda", (1,))
        dist.destroy_process_group()


def stacks():
    return [(torch.manual_seed(0), Stack(boundary=True).cuda())[1] for _ in range(2)]


def trained(model):
    """The losses of a few steps, and the weights after them."""
    optimizer, losses = torch.optim.SGD(model.parameters(), lr=0.05, foreach=False), []
    torch.manual_seed(1)
    for rows in (4, 7, 5):
        optimizer.zero_grad()
        losses.append(model(torch.randn(rows, 8, device="cuda")).square().mean())
        losses[-1].backward()
        optimizer.step()
    return losses, [each.to_local() if isinstance(each, DTensor) else each for each in model.parameters()]


def test_data_parallel(mesh, inductor):
    model, eager = stacks()
    close(trained(DistributedDataParallel(magi_compile(model))), trained(DistributedDataParallel(eager)))
    compiled_only(model)


def test_fully_sharded(mesh, inductor):
    model, eager = stacks()
    for each in (*model.layers, model, *eager.layers, eager):
        fully_shard(each, mesh=mesh)
    for layer in model.layers:
        magi_compile(layer)
    close(trained(model), trained(eager))
    compiled_only(model.layers[-1])


@pytest.mark.filterwarnings("ignore:A program of .* is kept in memory only")  # before torch 2.13
def test_tensor_parallel(mesh, inductor):
    model, eager = stacks()
    for layer in (*model.layers, *eager.layers):
        parallelize_module(layer, mesh, {"linear": RowwiseParallel()})
    close(trained(magi_compile(model)), trained(eager))
    compiled_only(model)


def test_gathers_that_start_early(mesh, inductor):
    """With one rank, DTensor skips the collective. So this shows the glue, and that no CUDA graph copies a weight."""
    model, eager = (gathered_on_use(each, mesh) for each in stacks())
    magi_compile(model, config_patch=settings(**EARLY_GATHERS, cudagraph_mode="PIECEWISE"))
    close(trained(model), trained(eager))
    with torch.no_grad():
        for _ in range(3):
            close(model(x := torch.randn(4, 8, device="cuda")), eager(x))
    report = compiled_only(model)
    assert all("start_gather" in variant.glue for variant in report.variants)
    assert any("takes a gathered weight" in note for note in report.notes), report


def test_a_gather_that_is_waited_for_late(mesh):
    """NCCL's stream fills the buffer, while the compute stream has other work."""
    shard = torch.randn(64, 64, device="cuda")
    for _ in range(3):
        pending = collectives.all_gather_tensor(shard * 2, 0, mesh)
        started = DTensor.from_local(pending, mesh)
        shard @ torch.zeros_like(shard)
        gathered = finish_gather(started).to_local()
        assert type(gathered) is Tensor and torch.equal(gathered, shard * 2)


class Reducing(Stack):
    def forward(self, x: Tensor):
        total = self.layers[0](x)
        dist.all_reduce(total)
        return super().forward(collectives.all_reduce(self.layers[1](total), "max", dist.group.WORLD))


@torch.no_grad()
def test_collectives_between_cuda_graphs(mesh, inductor):
    model, eager = compiled_and_eager(Reducing(boundary=True).cuda(), config_patch=settings(cudagraph_mode="PIECEWISE"))
    for _ in range(4):
        close(model(x := torch.randn(4, 8, device="cuda")), eager(x))
    assert compiled_only(model).variants[0].replays
