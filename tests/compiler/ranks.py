"""Run under torchrun by test_distributed.py. Each case runs a compiled model beside an eager copy."""

import copy
import functools
import json
import sys
from pathlib import Path
from unittest import mock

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

sys.path.append(str(Path(__file__).parent.parent))
from sharding import EARLY_GATHERS, gathered_on_use
from support import close, settings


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


class Exchanging(Block):
    def forward(self, x: Tensor):
        """Its own collective is on the group of the gathers, and comes between two of them."""
        hidden = self.up(x).tanh()
        return x + self.down(hidden + collectives.all_reduce(hidden.detach().mean(0), "sum", dist.group.WORLD))


def gathers(**options):
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    model, eager = (gathered_on_use(stack(Exchanging), mesh) for _ in range(2))
    train_alike(magi_compile(model, model_tag="gathers", **options), eager)
    assert {type(each.grad.to_local()) for each in model.parameters()} == {Tensor}
    with torch.no_grad():
        for rows in (3, 3, 3, 9):
            close(model(x := torch.randn(rows, 8)), eager(x))
    return model


def early_gathers():
    model = gathers(config_patch=settings(**EARLY_GATHERS))
    for variant in explain(model).variants:
        assert not any("DTensor" in piece.texts["graph"] for piece in variant.pieces), variant
    return model


def context_parallel(degree, shard=lambda model: model, **options):
    """Wan's transformer. Diffusers asks torch for an accelerator, so the CPU is made to pass for one."""
    from diffusers import ContextParallelConfig, WanTransformer3DModel

    models = []
    for _ in range(2):
        torch.manual_seed(0)
        sizes = {"num_attention_heads": 2, "attention_head_dim": 12, "text_dim": 8, "freq_dim": 8, "ffn_dim": 16}
        models.append(model := shard(WanTransformer3DModel(num_layers=2, rope_max_seq_len=16, **sizes).eval()))
        model.set_attention_backend("_native_flash" if degree == "ring_degree" else "native")
        with mock.patch("torch._C._get_accelerator", lambda: torch.device("cpu")):
            with mock.patch("torch.accelerator.device_count", lambda: 1):
                model.enable_parallelism(config=ContextParallelConfig(**{degree: 2}))
    model, eager = magi_compile(models[0], model_tag=degree, **options), models[1]
    with torch.no_grad():
        for frames in (2, 3):
            inputs = (torch.randn(1, 16, frames, 4, 4 * frames), torch.ones(1), torch.randn(1, 6, 8))
            close(model(*inputs, return_dict=False), eager(*inputs, return_dict=False), atol=1e-4)
    return model


def ulysses_with_early_gathers():
    shard = functools.partial(gathered_on_use, mesh=init_device_mesh("cpu", (dist.get_world_size(),)))
    return context_parallel("ulysses_degree", shard, config_patch=settings(**EARLY_GATHERS))


def ring():
    """Ring attention calls an op that has no kernel for the CPU, so this gives it one."""

    def flash(query, key, value, *args, scale=None):
        output, sums = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(query, key, value, scale=scale)
        seed, offset = (torch.empty(shape, dtype=torch.uint64) for shape in ((2,), ()))
        return output, sums.contiguous(), None, None, query.size(2), key.size(2), seed, offset, query.new_empty(0)

    library = torch.library.Library("aten", "IMPL")
    library.impl("_scaled_dot_product_flash_attention", flash, "CPU")
    return context_parallel("ring_degree")


if __name__ == "__main__":
    dist.init_process_group("gloo")
    found = {name: explain(globals()[name]()).to_dict() for name in sys.argv[2:] if name != "reversed"}
    Path(sys.argv[1], f"{dist.get_rank()}.json").write_text(json.dumps(found))
    dist.barrier()
    dist.destroy_process_group()
