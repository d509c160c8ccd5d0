"""Listing the tensors that a split graph saves for backward. A *unit* is a compiled subgraph or an eager op."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from torch.fx import Node

from magi_compiler._torch import shapes
from magi_compiler.graph import nodes, saved_in_eager
from magi_compiler.graph.split import Split, Unit
from magi_compiler.runtime.program import Artifact, KeptRow


@dataclass(frozen=True)
class Held:
    """A tensor that is kept for backward. Several units may hold the same one."""

    identity: Any
    what: str
    bytes: int


def kept_rows(split: Split, artifacts: Sequence[Artifact]) -> list[KeptRow]:
    """List the saved tensors, other than weights, for the report. `artifacts` has one for each subgraph call."""
    found: dict[Any, KeptRow] = {}
    remaining = iter(artifacts)
    for unit in split.units if split.graph.is_training else ():
        if unit.piece is None or (artifact := next(remaining)).backend == "eager":
            held = held_eagerly(split, unit)
        else:
            symbols = unit.piece.symbols
            kept = [(what, shapes.evaluate_formula(size, symbols), side, at) for what, size, side, at in artifact.kept]
            held = held_by_piece(split, unit, kept)
        for each in held:
            found.setdefault(each.identity, KeptRow(unit.where, each.what, each.bytes))
    return list(found.values())


def held_by_piece(split: Split, unit: Unit, kept: Iterable[tuple[str, int, str, int]]) -> Iterator[Held]:
    """Yield the tensors that a compiled subgraph saves. `kept` has the backend's description of each."""
    for what, size, side, position in kept:
        node = None if side == "inner" else (unit.inputs if side == "input" else unit.outputs)[position]
        storage = split.graph.memory.storage.get(node) if isinstance(node, Node) else None
        yield Held(storage or (id(unit), side, position, size), what, size)


def held_eagerly(split: Split, unit: Unit) -> Iterator[Held]:
    """Yield the tensors, other than weights, that autograd saves for a subgraph or op that runs eagerly."""
    for node in unit.members:
        for saved in saved_in_eager.saved_by(node):
            if saved.storage not in split.weight_storages:
                what = f"saved by {nodes.op_name(node) or nodes.name_of(node)}"
                size = shapes.guess(saved.tensor.untyped_storage().nbytes())
                yield Held((node, saved.storage) if saved.is_borrowed else saved.storage, what, size)
