"""Run under torchrun by test_distributed.py. Each case trains a compiled model beside an eager copy."""

import copy
import json
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed import _functional_collectives as collectives
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel

from magi_compiler import explain, magi_compile


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(8, 16), nn.Linear(16, 8)

    def forward(self, x: Tensor):
        return x + self.down(self.up(x).tanh())


@magi_compile
class CompiledBlock(Block):
    pass


class Stack(nn.Sequential):
    def forward(self, x: Tensor):
        return super().forward(x)


def stack(kind=Block):
    torch.manual_seed(0)
    return Stack(kind(), kind(), kind())


def train_alike(model, eager, tolerance=1e-5, same_data=False):
    losses = []
    for each in (model, eager):
        optimizer = torch.optim.SGD(each.parameters(), lr=0.05, foreach=False)
        torch.manual_seed(0 if same_data else dist.get_rank())
        for rows in (4, 7, 5, 12):
            loss = each(torch.randn(rows, 8)).float().square().mean()
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            losses.append(loss.detach())
    torch.testing.assert_close(losses[:4], losses[4:], rtol=tolerance, atol=tolerance)


def ddp():
    model = magi_compile(stack(), model_tag="ddp")
    train_alike(DistributedDataParallel(model), DistributedDataParallel(stack()))
    return model


def sharded(model, wrap=lambda block: block, **options):
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    for index, block in enumerate(model):
        model[index] = fully_shard(wrap(block), mesh=mesh, **options)
    return fully_shard(model, mesh=mesh, **options)


def fsdp():
    train_alike(sharded(stack(CompiledBlock)), sharded(stack()))
    options = {"wrap": checkpoint_wrapper, "mp_policy": MixedPrecisionPolicy(torch.bfloat16, torch.float32)}
    train_alike(sharded(stack(CompiledBlock), **options), sharded(stack(), **options), tolerance=3e-2)
    return CompiledBlock


def fsdp_instances():
    model = sharded(stack())
    for block in model:
        magi_compile(block, model_tag="sharded")
    train_alike(model, sharded(stack()))
    above = magi_compile(sharded(stack()), config_patch=lambda config: setattr(config, "fullgraph", False))
    train_alike(above, sharded(stack()))
    report = explain(above)
    assert "Decorate the blocks" in report.breaks[0].remedy and report.pieces >= 3 and not report.eager_calls, report
    return model[2]


def tensor_parallel():
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    model, eager = stack(), stack()
    for block in (*model, *eager):
        parallelize_module(block, mesh, {"up": ColwiseParallel(), "down": RowwiseParallel()})
    train_alike(magi_compile(model, model_tag="tp"), eager, same_data=True)
    with torch.no_grad():
        torch.testing.assert_close(model(x := torch.ones(3, 8)), eager(x))
    return model


class Talker(Block):
    group = None

    def forward(self, x: Tensor):
        mean = x.mean(0)
        dist.all_reduce(mean, group=self.group)
        largest = collectives.all_reduce(x.amax(0), "max", self.group or dist.group.WORLD)
        return super().forward(x + mean * 0.1) * (1 + dist.get_rank(self.group)) + largest / dist.get_world_size(
            self.group
        )


def groups():
    """Group names are only a count, so this order gives the same names to other groups."""
    made = {tuple(ranks): dist.new_group(ranks) for ranks in ([0], [1], [0, 1])[:: -1 if "reversed" in sys.argv else 1]}
    torch.manual_seed(0)
    eager = Talker()
    model = magi_compile(copy.deepcopy(eager))
    for group in (None, made[dist.get_rank(),], made[0, 1], None):
        model.group = eager.group = group
        train_alike(model, eager, tolerance=1e-4)
    return model


def own_shards():
    """Widths and constants that differ by rank, under one tag."""
    rank = dist.get_rank()
    torch.manual_seed(rank)
    eager = nn.Sequential(nn.Linear(8, 4 + rank), nn.LeakyReLU(0.1 + rank))
    model = magi_compile(copy.deepcopy(eager), dynamic_arg_dims={"input": 0})
    train_alike(model, eager)
    return model


if __name__ == "__main__":
    dist.init_process_group("gloo")
    found = {name: explain(globals()[name]()).to_dict() for name in sys.argv[2:] if name != "reversed"}
    Path(sys.argv[1], f"{dist.get_rank()}.json").write_text(json.dumps(found))
    dist.barrier()
    dist.destroy_process_group()
