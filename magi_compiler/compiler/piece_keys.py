"""The cache key of one compiled subgraph (a *piece*): its graph, and all else that decides its compiled code."""

import json
import uuid
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch

from magi_compiler import cpu
from magi_compiler._torch import attributes, library_kernels, shapes, state
from magi_compiler.cache.keys import Ingredients, for_any_cpu, instruction_sets, with_extensions
from magi_compiler.compiler.obstacles import unnamed_objects
from magi_compiler.fingerprint.behaviour import PARTIAL, behaviour, gaps
from magi_compiler.fingerprint.digests import digest, is_versioned_module
from magi_compiler.fingerprint.references import BACKWARD, Dependencies, dependency_of
from magi_compiler.graph.nodes import TRACED
from magi_compiler.graph.piece import Piece


class PieceKey(NamedTuple):
    """The cache key of a compiled subgraph, with the custom code that it depends on."""

    digest: str  # equal for pieces that may share their compiled code
    dependencies: set[str]  # the custom ops, backward functions and classes that it covers
    obstacles: list[str]  # why the piece cannot be stored, if so
    host: str = ""  # for a GPU piece, the device indices and CPU level: not in the digest, as few artifacts need them


def piece_keys(pieces: Sequence[Piece], ingredients: Ingredients, dependencies: Dependencies) -> list[PieceKey]:
    """Compute each piece's cache key. A piece that cannot be stored gets a random salt, so no other trace reuses it."""
    partial = [name for name, text in ingredients.items() if f"#{PARTIAL}" in text]
    shared = [f"the {name} reads something that cannot be checked for changes" for name in partial]
    settings, salt = json.dumps(with_extensions(ingredients, ()), sort_keys=True), uuid.uuid4().hex
    level = sorted(instruction_sets(ingredients) - cpu.EXTENSIONS)
    on_any_cpu, keys = json.dumps(for_any_cpu(ingredients), sort_keys=True), []
    for content, used, own, host in (_content_key(piece, dependencies) for piece in pieces):
        name = digest(content, on_any_cpu if host else settings, salt if own or shared else "")
        keys.append(PieceKey(name, used, own + shared, host and f"{host} {level}"))
    return keys


def _content_key(piece: Piece, dependencies: Dependencies) -> PieceKey:
    fingerprint = piece.fingerprint(dependencies)
    called, subclasses = piece.dependencies(), _subclass_tensors(piece)
    classes = {dependency_of(kind) for kind, _ in subclasses}
    backwards = {BACKWARD + name for name in called if "::" in name and piece.needs_grad}
    traced = called | backwards | set(filter(None, classes))
    covered = [(name, dependencies[name]) for name in sorted(traced)]
    covered += [("a tensor subclass", behaviour(inner_state)) for _, inner_state in subclasses]
    obstacles = [
        *(unnamed_objects(piece.draft.script.live) if fingerprint is None else []),
        *(["a piece uses a tensor subclass that has no name"] if None in classes else []),
        *hidden_ops(called, piece.needs_grad),
        *gaps(covered),
    ]
    gpus = piece.gpus
    kept = "" if piece.keep is None else repr((piece.keep, shapes.hints(piece.symbols)))
    parts = [fingerprint or uuid.uuid4().hex, kept, *(found for _, found in covered), *map(state.describe_gpu, gpus)]
    return PieceKey(digest(*parts), traced, obstacles, str(gpus) if gpus else "")


def hidden_ops(names: Iterable[str], with_backward: bool) -> list[str]:
    """Give a reason not to cache for each op in `names` whose traced implementation cannot be fingerprinted."""
    hidden = (name for name in names if "::" in name and library_kernels.is_out_of_reach(name, with_backward))
    return [f"the op {name} is traced through code that cannot be checked for changes" for name in hidden]


def _subclass_tensors(piece: Piece) -> list[tuple[type, Any]]:
    """The class and metadata of each wrapper subclass tensor in the piece whose class is from outside torch."""
    found, pending = [], [*piece.examples, *(node.meta.get(TRACED) for node in piece.graph.nodes)]
    for value in pending:
        if isinstance(value, torch.Tensor) and attributes.is_wrapper_subclass(value):
            names, metadata = attributes.flatten_subclass(value)
            pending += [getattr(value, name) for name in names]
            found += [] if is_versioned_module(type(value).__module__) else [(type(value), metadata)]
    return found
