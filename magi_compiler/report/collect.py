"""Filling in a report from live targets."""

from collections.abc import Iterator, Sequence

from magi_compiler.cache.program_cache import ProgramCache
from magi_compiler.diagnostics.dump import readable_glue
from magi_compiler.diagnostics.stats import Stats
from magi_compiler.frontend.decoration import Decoration
from magi_compiler.frontend.target import Target
from magi_compiler.guards import accessors
from magi_compiler.guards.steps import Guards, TensorMatch, TensorsEnd
from magi_compiler.report.data import KeptReport, PieceReport, StepReport, VariantReport
from magi_compiler.report.model import Report
from magi_compiler.runtime.glue import LinkedGlue
from magi_compiler.runtime.program import Glue


def report_of(sources: Sequence[Decoration | Target]) -> Report:
    total = Stats()
    for source in sources:
        total.absorb(source.stats)
    decorations = [source if isinstance(source, Decoration) else source.decoration for source in sources]
    targets = [
        each for source in sources for each in (list(source.targets) if isinstance(source, Decoration) else [source])
    ]
    uses: dict[int, tuple[ProgramCache, Guards | None, list[LinkedGlue]]] = {}  # instances share programs
    for target in targets:
        with_breaks = [(None, linked) for linked in target.graphs]
        for guards, linked in (*with_breaks, *((each.program.guards, each.glue) for each in reversed(target.variants))):
            uses.setdefault(id(linked.glue), (target.cache, guards, []))[2].append(linked)
            total.absorb(Stats(notes=linked.notes))
    variants = [_variant(*use) for use in uses.values()]
    choices = [
        item
        for decoration in decorations
        for cache in decoration.caches.values()
        for item in cache.tuner.choices.items()
    ]
    return Report(
        name=decorations[0].name,
        tag=decorations[0].options.tag,
        kept_bytes=next((each.kept_bytes for each in reversed(variants) if each.kept), 0),
        kernels={question.rpartition(":")[0]: choice for question, choice in choices},
        variants=variants,
        **vars(total),
    )


def _variant(cache: ProgramCache, guards: Guards | None, linked: list[LinkedGlue]) -> VariantReport:
    glue = linked[0].glue
    called = [call.piece + 1 for call in glue.calls]
    numbers = iter(called)
    artifacts = dict(enumerate(map(cache.artifact, glue.pieces), 1))
    kept = [KeptReport(*fields) for fields in glue.outline.kept]
    recorders = [recorder for each in linked for recorder in each.recorders]
    arguments = {} if guards is None else dict(_tensor_arguments(guards))
    dynamic = {name: [dim for dim, size in enumerate(each.sizes) if size is None] for name, each in arguments.items()}
    return VariantReport(
        reason=glue.outline.reason,
        mode=_mode(glue, guards),
        inputs={name: f"{each.dtype}{each.sizes}".replace("None", "*") for name, each in arguments.items()},
        dynamic_dims={name: dims for name, dims in dynamic.items() if dims},
        steps=[StepReport(None if row.op else next(numbers), *row) for row in glue.outline.rows],
        pieces=[PieceReport(n, called.count(n), each.backend, dict(each.texts)) for n, each in artifacts.items()],
        kept=kept,
        kept_bytes=sum(each.bytes for each in kept),
        captures=sum(len(recorder.captures) for recorder in recorders),
        replays=sum(recorder.replays for recorder in recorders),
        glue=readable_glue(glue),
    )


def _tensor_arguments(guards: Guards) -> Iterator[tuple[str, TensorMatch]]:
    """Also any other tensor that has a dynamic dim. The guards on arguments end with the first `TensorsEnd`."""
    is_argument = True
    for step in guards.steps:
        is_argument = is_argument and not isinstance(step, TensorsEnd)
        if isinstance(step, TensorMatch) and (is_argument or None in step.sizes):
            yield accessors.spell(step.register, guards.roots, guards.steps), step


def _mode(glue: Glue, guards: Guards | None) -> str:
    if guards is None:
        return glue.device
    state = guards.torch_state
    gradients = "inference_mode" if state["inference mode"] else "grad mode" if state["grad mode"] else "no_grad"
    autocast = [
        f"autocast to {value}" for name, value in state.items() if name.startswith("autocast on") and value != "off"
    ]
    return ", ".join([glue.device, gradients, *autocast, *["weights offloaded"] * bool(glue.turns)])
