"""Finding the tensors that eager's autograd saves for backward at each node, from the trace's fake tensors.

The caller is free to write to any other tensor between forward and backward, also through NumPy or `.data`, where
autograd cannot notice. So a compiled backward must not read those.
"""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import torch
from torch.fx import Node

from magi_compiler._torch import blocks, history, memory
from magi_compiler.graph import nodes
from magi_compiler.graph.effects import storages_of, written_by


class SavedTensor(NamedTuple):
    tensor: torch.Tensor
    storage: int
    is_borrowed: bool  # the storage id belongs to the layer whose trace was reused, as for a norm's statistics


def saved_by(node: Node) -> Iterator[SavedTensor]:
    result, operands, counterparts = nodes.as_traced(node)
    for tensor in history.saved_between(nodes.tensors_in(result), nodes.tensors_in(operands)):
        # A view of a tensor subclass has a storage of its own.
        if (storage := memory.storage_id(history.base_of(tensor))) in counterparts:
            yield SavedTensor(tensor, memory.id_of(counterparts[storage]), False)
        elif storage is not None:
            yield SavedTensor(tensor, storage, bool(counterparts))


def unsaved(storages: set[int | None], members: Iterable[Node]) -> set[int | None]:
    """Return those of `storages` that eager's autograd does not save for the backward of any node in `members`."""
    remaining = storages - {None}
    for node in members:
        operands = {storage for source in node.all_input_nodes for storage in _roots(source)}
        if blocks.is_checkpoint(node.target):  # backward runs it again
            remaining -= operands
        elif not remaining.isdisjoint(operands | storages_of(node)):
            # The `grad_fn` of an in-place op is found on the node whose value it changed.
            remaining -= {saved.storage for each in (node, *written_by(node)) for saved in saved_by(each)}
    return remaining


def _roots(node: Node) -> set[int | None]:
    """The ids of the storages behind a node's tensors, after unwrapping transforms and going from views to bases."""
    tensors = map(history.unwrapped, nodes.tensors_in(nodes.value_of(node)))
    return {memory.storage_id(history.base_of(each)) for each in tensors}
