"""Facts about the steps of a split graph: where each stands, why it is there, and what it keeps for backward."""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Node

from magi_compiler._torch import library, partition, shapes
from magi_compiler.graph import nodes
from magi_compiler.graph.nodes import value_of
from magi_compiler.graph.plan import Role
from magi_compiler.graph.split import FloatTensor, Split, Step

_PATH_PART = re.compile(r"\['([^']+)'\]|\[(\d+)\]|\.(\w+)")
_PLUMBING = ("_modules", "__dict__", "self")


@dataclass(frozen=True)
class Held:
    """A tensor that is kept for backward. Several steps may hold the same one."""

    identity: Any
    where: str
    what: str
    bytes: int


def where(step: Step) -> str:
    """The innermost module that holds most of the step, such as `layers.3`."""
    stacks = [[path for path, _ in nodes.module_calls(node).values()] for node in step.members]
    paths = [path for path in stacks[len(stacks) // 2] if 3 * sum(path in each for each in stacks) > 2 * len(stacks)]
    parts = ["".join(part) for part in _PATH_PART.findall(paths[-1] if paths else "")]
    return ".".join(part for part in parts if part not in _PLUMBING)


def describe(split: Split) -> list[dict[str, Any]]:
    """One record for each piece, and for each op that runs between pieces."""
    found: list[dict[str, Any]] = []
    for step in split.steps:
        node = step.members[0]
        if step.piece is not None:
            found.append({"op": None, "where": where(step), "why": _why_cut(found), "size": step.piece.size})
        elif not nodes.is_item_access(node) and (node in split.plan.why or nodes.tensors_in(value_of(node))):
            why = split.plan.why.get(node, "it stands in a context that cannot be cut")
            found.append(
                {"op": nodes.op_name(node) or nodes.name_of(node), "where": where(step), "why": why, "size": 1}
            )
    return found


def _why_cut(before: list[dict[str, Any]]) -> str:
    if not before:
        return "the start of the graph"
    return f"after {before[-1]['op']}" if before[-1]["op"] else "a repeat of a layer begins or ends here"


def held_by_piece(split: Split, step: Step, kept: Iterable[tuple[str, int, str, int]]) -> Iterator[Held]:
    """`kept` has (what, bytes, side, position) for each tensor, as the backend gave them."""
    place = where(step)
    for what, size, side, position in kept:
        node = None if side == "inner" else (step.inputs if side == "input" else step.outputs)[position]
        storage = split.plan.memory.storage.get(node) if isinstance(node, Node) else None
        yield Held(storage or (id(step), side, position, size), place, what, size)


def held_eagerly(split: Split, step: Step) -> Iterator[Held]:
    """What a step that runs op by op keeps."""
    place, weights = where(step), {split.plan.memory.storage.get(node) for node in split.weights}
    for node in step.members:
        operands = nodes.tensors_in([value_of(each) for each in node.all_input_nodes])
        for tensor in partition.kept_by(nodes.tensors_in(value_of(node)), operands):
            if (storage := shapes.storage_id(tensor)) not in weights and storage is not None:
                what = f"saved by {nodes.op_name(node) or nodes.name_of(node)}"
                yield Held(storage, place, what, shapes.guess(tensor.untyped_storage().nbytes()))


def distinct(held: Iterable[Held]) -> list[Held]:
    found: dict[Any, Held] = {}
    for each in held:
        found.setdefault(each.identity, each)
    return list(found.values())


def device_of(split: Split) -> str:
    values = nodes.tensors_in([value_of(node) for node in (*split.plan.inputs, *split.plan.order)])
    return next((str(tensor.device) for tensor in values if tensor.device.type != "cpu"), "cpu")


def capture_facts(split: Split, members: Sequence[Node], inputs: Sequence[Any], device: str) -> dict[str, Any]:
    """What a CUDA graph must know: which inputs outlive the call, which are written, and why it cannot capture."""
    plan = split.plan
    positions = [(position, node) for position, node in enumerate(inputs) if isinstance(node, Node)]
    obstacles = (_obstacle(split, each, device) for each in (*members, *inputs))
    return {
        "lasting": [position for position, node in positions if plan.roles[node] is Role.INPUT],
        "written": [position for position, node in positions if plan.memory.is_written(node)],
        "obstacle": next(filter(None, obstacles), ""),
    }


def _obstacle(split: Split, node: Any, device: str) -> str | None:
    value = value_of(node) if isinstance(node, Node) else None
    if isinstance(node, FloatTensor) or isinstance(value, torch.SymFloat):
        return "it uses a Python float that changes between calls"
    if not isinstance(node, Node):
        return None
    tensors, name = nodes.tensors_in(value), nodes.op_name(node) or "an input"
    if split.plan.is_training and any(tensor.requires_grad for tensor in tensors):
        return "it computes gradients"
    if (nodes.is_scalar(node) and nodes.reads_data(node)) or shapes.depends_on_data([each.shape for each in tensors]):
        return f"{name} makes the host wait for a value from the device"
    if any(str(tensor.device) != device for tensor in tensors):
        return f"{name} is a tensor that is not on {device}"
    if library.is_op(node.target) and "c10d" in name:
        return f"{name} is a collective"
    return None if all(map(shapes.is_plain_tensor, tensors)) else f"{name} is a tensor subclass"
