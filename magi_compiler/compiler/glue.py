"""Assembling the *glue*: the script that calls a graph's compiled subgraphs (*pieces*) and the ops between them."""

import functools
from collections.abc import Collection, Sequence
from typing import NamedTuple

from magi_compiler._torch import fx, python_random
from magi_compiler._torch.dynamo.capturing import Capture
from magi_compiler.cache.program_cache import IN_MEMORY_ONLY
from magi_compiler.compiler import outline
from magi_compiler.compiler.artifacts import CompiledPieces
from magi_compiler.compiler.call_terms import in_terms_of_the_call, module_path
from magi_compiler.compiler.glue_writer import write_glue
from magi_compiler.compiler.obstacles import located, unnamed_objects
from magi_compiler.compiler.piece_keys import hidden_ops
from magi_compiler.fingerprint.references import dependency_of
from magi_compiler.graph.effects import effects_of
from magi_compiler.graph.nodes import IS_INNER_TENSOR, name_of, value_of
from magi_compiler.graph.split import Split
from magi_compiler.graph.writer import callees_in
from magi_compiler.recompute import saved
from magi_compiler.runtime.program import Glue, Outline, PieceCall
from magi_compiler.runtime.script import Script
from magi_compiler.runtime.signature import Signature


class GlueScript(NamedTuple):
    script: Script
    fetches: list[list[int]]  # under offload, the weights that each fetch brings
    dependencies: set[str]  # the custom ops and functions that it calls
    obstacles: list[str]  # why it cannot be stored, if so


def write(split: Split, streamed: Collection[int]) -> GlueScript:
    """Write the script that calls the pieces, and find the custom ops and functions that it depends on.

    `streamed` has the positions of the inputs that are offloaded weights.
    """
    draft, fetches = write_glue(split, streamed)
    # No piece sees a tensor that was taken apart, but the graph holds what its class does.
    inner = (node for node in split.graph.order if node.meta.get(IS_INNER_TENSOR))
    classes = {type(value_of(node.all_input_nodes[0])) for node in inner}
    used = {name for name in map(dependency_of, [*callees_in(draft.objects), *classes]) if name is not None}
    unnamed = unnamed_objects(draft.script.live)
    return GlueScript(draft.script, fetches, used, unnamed + hidden_ops(used, with_backward=False))


def is_repeatable(split: Split, script: GlueScript, capture: Capture) -> bool:
    """Whether a call that fails inside the graph can be made again eagerly, with nothing done twice.

    That holds if the graph writes to no input, draws no random number and calls no custom op.
    """
    values = map(capture.entry.__globals__.get, capture.bytecode.co_names)
    if split.graph.written_inputs() or script.fetches or any(map(python_random.recipe_of, values)):
        return False
    effects = (effects_of(node) for node in split.graph.order if name_of(node) != fx.ASSERT)
    return not any(each.random_ops or each.changes_metadata or each.is_opaque for each in effects)


def assemble(
    split: Split,
    script: GlueScript,
    pieces: CompiledPieces,
    signature: Signature,
    reason: str,
    obstacles: Sequence[str],
) -> Glue:
    """Combine the glue script and the compiled pieces into a `Glue`.

    `reason` says why the call was traced, and `obstacles` say why the result cannot be cached, if it cannot.
    """
    device, distinct = outline.device_of(split), list(pieces.artifacts)
    where = functools.cache(functools.partial(module_path, signature=signature))
    of_pieces, whole = outline.capture_facts(split, device)
    calls = [
        PieceCall(
            piece=distinct.index(name),
            where=where(unit.where),
            capture=facts,
            owners=None if pieces.artifacts[name].backend == "eager" else unit.owners,
            visible=[at for at, node in enumerate(unit.outputs) if node not in split.feeds_a_piece],
        )
        for name, unit, facts in zip(pieces.calls, split.piece_calls, of_pieces, strict=True)
    ]
    notes = [*split.cuts.notes, *(note for artifact in pieces.artifacts.values() for note in artifact.notes)]
    if obstacle := in_terms_of_the_call(located(obstacles[0], split), signature) if obstacles else "":
        notes.append(f"This program {IN_MEMORY_ONLY}: {obstacle}.")
    kept = saved.kept_rows(split, [pieces.artifacts[name] for name in pieces.calls])
    rows = [row._replace(where=where(row.where)) for row in outline.rows(split)]
    structure = Outline(reason, rows, [row._replace(where=where(row.where)) for row in kept])
    return Glue(script.script, distinct, calls, whole, device, script.fetches, notes, structure, obstacle=obstacle)
