"""Weights that are sharded DTensors, and are gathered each time that they are read, in the manner of SimpleFSDP."""

from torch import nn
from torch.distributed.tensor import Partial, Replicate, Shard, distribute_tensor

EARLY_GATHERS = {"fsdp_config": {"enable_fsdp": True}}
_WHOLE, _SUMMED = [Replicate()], [Partial("avg")]


def redistributed(weight):
    return weight.redistribute(placements=_WHOLE).to_local(grad_placements=_SUMMED)


def gathered_on_use(model, mesh, gather=redistributed, dim=0):
    """Shard the parameters, and give each module a class of its own in which they are properties."""
    for number, module in enumerate(model.modules()):
        properties = {}
        for name, weight in list(module.named_parameters(recurse=False)):
            placements = [Replicate()] * (mesh.ndim - 1) + [Shard(min(dim, weight.dim() - 1))]
            setattr(module, name, nn.Parameter(distribute_tensor(weight, mesh, placements, src_data_rank=None)))
            properties[name] = property(lambda self, name=name: gather(self._parameters[name]))
        module.__class__ = type(f"Sharded{type(module).__name__}{number}", (type(module),), properties)
    return model
