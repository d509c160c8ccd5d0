"""Choosing the weights that `model_cpu_offload` keeps on the host, and copies to the GPU for each use."""

from typing import NamedTuple

from magi_compiler import tensors
from magi_compiler._torch import attributes
from magi_compiler.compiler.tracing import Trace
from magi_compiler.errors import OffloadError
from magi_compiler.graph.split import Split


class Streamed(NamedTuple):
    devices: dict[int, str]  # where each weight goes, by its id
    positions: list[int]  # of those weights among the graph's inputs


def choose(trace: Trace, split: Split, tag: str) -> Streamed:
    if (device := trace.offload_to) is None:
        return Streamed({}, [])
    if split.graph.is_training:
        raise OffloadError(
            f"{tag} computes gradients, and model_cpu_offload is for inference: backward would need every weight "
            "again. Call it under torch.no_grad(), or turn offload off."
        )
    written = {id(trace.inputs[position]) for position in split.graph.written_inputs()}
    found = {}
    for weight in trace.weights:
        if id(weight) not in written and all(map(tensors.has_memory, attributes.plain_tensors(weight))):
            found[id(weight)] = str(device.where)
        elif not device.holds(weight):
            why = "writes to" if id(weight) in written else f"has a {type(weight).__name__} as"
            raise OffloadError(
                f"{tag} {why} a weight or buffer of shape {tuple(weight.shape)}, which therefore cannot be streamed "
                f"from the host. Move that tensor to {device.where}."
            )
    return Streamed(found, [position for position, value in enumerate(trace.inputs) if id(value) in found])
