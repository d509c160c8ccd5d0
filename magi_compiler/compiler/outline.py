"""Describing a graph's compiled subgraphs (*pieces*) and eager ops, for `explain` and for CUDA graph capture."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch.fx import Node

from magi_compiler._torch import fx, library, shapes
from magi_compiler.graph import gathers, nodes
from magi_compiler.graph.effects import storages_of
from magi_compiler.graph.nodes import value_of
from magi_compiler.graph.roles import Role, counts_from_the_storage
from magi_compiler.graph.split import FloatTensor, Split
from magi_compiler.runtime.program import CaptureFacts, OutlineRow


def rows(split: Split) -> list[OutlineRow]:
    """List the rows that `explain` shows: one for each compiled piece, and one for each op between pieces."""
    found: list[OutlineRow] = []
    for unit in split.units:
        node = unit.members[0]
        if unit.piece is not None:
            found.append(
                OutlineRow(None, unit.where, _why_cut(found, node in split.cuts.after_output_cuts), unit.piece.size)
            )
        elif not nodes.is_item_access(node) and (node in split.cuts.why or nodes.tensors_in(value_of(node))):
            why = split.cuts.why.get(node, "it stands in a context that cannot be cut")
            found.append(OutlineRow(nodes.op_name(node) or nodes.name_of(node), unit.where, why, 1))
    return found


def _why_cut(before: list[OutlineRow], separates_outputs: bool) -> str:
    if not before:
        return "the start of the graph"
    if separates_outputs:
        return "from here on, gradients come from other outputs"
    return f"after {before[-1].op}" if before[-1].op else "a repeat of a layer begins or ends here"


def device_of(split: Split) -> str:
    values = nodes.tensors_in([value_of(node) for node in (*split.graph.inputs, *split.graph.order)])
    return next((str(tensor.device) for tensor in values if tensor.device.type != "cpu"), "cpu")


def capture_facts(split: Split, device: str) -> tuple[list[CaptureFacts], CaptureFacts]:
    """Describe each piece, and the whole graph, for CUDA graph capture: static and mutated inputs, and obstacles."""
    obstacle = functools.cache(lambda node: _obstacle(split, node, device))

    def facts(members: Sequence[Node], inputs: Sequence[Any]) -> CaptureFacts:
        positions = [(position, node) for position, node in enumerate(inputs) if isinstance(node, Node)]
        return CaptureFacts(
            lasting=[position for position, node in positions if split.cuts.roles[node] is Role.INPUT],
            written=[position for position, node in positions if split.graph.memory.is_written(node)],
            obstacle=next(filter(None, map(obstacle, (*members, *inputs))), "") or _storage_obstacle(split, members),
        )

    of_pieces = [facts(unit.members, unit.inputs) for unit in split.piece_calls]
    return of_pieces, facts(split.graph.order, split.graph.inputs)


def _storage_obstacle(split: Split, members: Sequence[Node]) -> str:
    """Give a reason not to capture a CUDA graph if an op such as `as_strided` may read outside an input.

    A capture copies only the input's own elements, and not the rest of its storage.
    """
    for node in filter(counts_from_the_storage, members):
        if any(storages_of(node.all_input_nodes[0]) & storages_of(each) for each in split.graph.inputs):
            return f"{nodes.name_of(node)} may read more of an input's storage than the input itself"
    return ""


def _obstacle(split: Split, node: Any, device: str) -> str | None:
    value = value_of(node) if isinstance(node, Node) else None
    if isinstance(node, FloatTensor) or isinstance(value, torch.SymFloat):
        return "it uses a Python float that changes between calls"
    if not isinstance(node, Node):
        return None
    tensors, name = nodes.tensors_in(value), nodes.op_name(node) or "an input"
    if split.graph.is_training and any(tensor.requires_grad for tensor in tensors):
        return "it computes gradients"
    if (nodes.is_scalar(node) and nodes.reads_data(node)) or shapes.depends_on_data([each.shape for each in tensors]):
        return f"{name} makes the host wait for a value from the device"
    if any(str(tensor.device) != device for tensor in tensors):
        return f"{name} is a tensor that is not on {device}"
    if library.is_op(node.target) and fx.is_collective(name):
        return f"{name} is a collective"
    if split.cuts.roles[node] is Role.HOST and gathers.method_of(node):
        return "it takes a gathered weight, of which a graph would keep a copy"
    return None if all(map(shapes.is_plain_tensor, tensors)) else f"{name} is a tensor subclass"
