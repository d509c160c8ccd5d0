"""Building the *baseline* of a subgraph: a script that runs it op by op, to check its compiled code against."""

import json
from collections import Counter
from typing import Any

from torch.fx import Node

from magi_compiler._torch import shapes
from magi_compiler.fingerprint.digests import digest
from magi_compiler.graph import nodes
from magi_compiler.graph.effects import storages_of
from magi_compiler.graph.nodes import value_of
from magi_compiler.graph.piece import Piece
from magi_compiler.runtime.program import Artifact, Baseline

_LIVE_AT_ONCE = 4  # in inference, about this many copies of the largest tensor are alive at once
_OUTCOMES = 3  # sets of results held at once: the baseline's, the compiled one, and one to measure rounding error with


def describe(piece: Piece) -> Baseline:
    """Build a subgraph's baseline. `for_artifact` later adds the digest of the compiled code that it checks."""
    inputs, written = piece.graph.find_nodes(op="placeholder"), piece.written_inputs()
    working_bytes = _working_bytes(piece, [inputs[position] for position in written])
    return Baseline(piece.draft.script, len(piece.symbols), written, piece.needs_grad, bool(piece.gpus), working_bytes)


def for_artifact(baseline: Baseline, saved: Artifact) -> Baseline:
    """Add a digest of the compiled code to the baseline, so that a check's stored result holds only for that code."""
    binaries = (each.hex() for each in (*saved.files.values(), *saved.blobs))
    return baseline._replace(subject=digest(json.dumps([baseline.script.to_json(), saved.code]), *binaries))


def _working_bytes(piece: Piece, written: list[Node]) -> str:
    """An overestimate of the bytes that a check takes, as a formula in the piece's symbolic sizes t0, t1, ..."""
    computed = [node for node in piece.graph.nodes if node.op not in ("placeholder", "output") and _allocates(node)]
    inner = [size for node in computed for size in _sizes(node, piece)]
    kept = [*piece.outputs, *written]
    if piece.needs_grad:
        kept += [node for node in piece.graph.find_nodes(op="placeholder") if nodes.needs_grad(node)]
    outcome = _sum([size for node in kept for size in _sizes(node, piece)])
    largest = f"max([{', '.join(dict.fromkeys(['0', *inner]))}])"
    return f"{_OUTCOMES} * ({outcome}) + {_LIVE_AT_ONCE} * {largest} + {_sum(inner) if piece.needs_grad else 0}"


def _allocates(node: Node) -> bool:
    return not any(storages_of(node) & storages_of(source) for source in node.all_input_nodes)


def _sizes(node: Node, piece: Piece) -> list[str]:
    """A formula for the bytes of each tensor that the node makes."""
    made = [(each.dtype.itemsize, *each.shape) for each in nodes.tensors_in(value_of(node)) if not each.is_nested]
    if nodes.name_of(node) == "flex_attention":  # run op by op, it materialises all its scores in float32
        operands: Any = node.args
        query, key = map(value_of, operands[:2])
        made.append((4, *query.shape[:-1], key.shape[-2]))
    return [" * ".join(_formula(size, piece) for size in sizes) for sizes in made]


def _formula(size: Any, piece: Piece) -> str:
    return str(size) if isinstance(size, int) else f"({shapes.formula(size, piece.symbols)})"


def _sum(sizes: list[str]) -> str:
    return f"sum([{', '.join(f'{count} * {size}' for size, count in Counter(sizes).items())}])"
