"""Building the report of `explain` from the counters and compiled code of live decorated functions."""

from collections.abc import Sequence

from magi_compiler._torch.versions import is_versioned_file
from magi_compiler.backends.inductor.load.piece import why_in_python
from magi_compiler.backends.inductor.lowered import Lowered
from magi_compiler.cache import summary
from magi_compiler.compiler.call_terms import in_terms_of_the_call
from magi_compiler.config import CompileConfig
from magi_compiler.diagnostics.dump import readable_glue
from magi_compiler.diagnostics.stats import Stats
from magi_compiler.frontend.decoration import Decoration
from magi_compiler.frontend.target import Target
from magi_compiler.guards.steps import Guards
from magi_compiler.report.data import BreakReport, KeptReport, PieceReport, StepReport, VariantReport
from magi_compiler.report.model import Report
from magi_compiler.runtime import plan
from magi_compiler.runtime.glue import LinkedGlue
from magi_compiler.runtime.program import Artifact


def report_of(sources: Sequence[Decoration | Target]) -> Report:
    total = Stats()
    for source in sources:
        total.absorb(source.stats)
    decorations = [source if isinstance(source, Decoration) else source.decoration for source in sources]
    total.absorb(Stats(notes=[note for each in decorations for note in each.inlining.notes]))
    targets = [
        each for source in sources for each in (list(source.targets) if isinstance(source, Decoration) else [source])
    ]
    uses: dict[int, tuple[Target, Guards, list[LinkedGlue]]] = {}  # instances share programs
    for target in (each for whole in targets for each in (whole, *whole.parts)):
        for variant in reversed(target.variants):
            uses.setdefault(id(variant.program), (target, variant.program.guards, []))[2].append(variant.glue)
            total.absorb(Stats(notes=variant.glue.notes))
    if latest := [part.variants[0].program.glue for whole in targets[-1:] for part in whole.parts if part.variants]:
        total.pieces = sum(len(glue.calls) for glue in latest)
        total.unique_pieces = len({name for glue in latest for name in glue.pieces})
    variants = [_variant(*use) for use in uses.values()]
    caches = {cache: None for decoration in decorations for cache in decoration.caches.values()}
    if verdicts := [each for cache in caches for each in cache.verdicts.values() if each.checks]:
        total.seconds["check"] = sum(each.seconds for each in verdicts)
    if autotuning := sum(sum(cache.tuner.seconds.values()) for cache in caches):
        total.seconds["autotuning"] = autotuning
    choices = [item for cache in caches for item in cache.tuner.choices.items()]
    return Report(
        name=decorations[0].name,
        tag=decorations[0].options.tag,
        kept_bytes=next((each.kept_bytes for each in reversed(variants) if each.kept), 0),
        kernels={question.rpartition(":")[0]: choice for question, choice in choices},
        piece_checks=sum(each.checks for each in verdicts),
        variants=variants,
        breaks=_breaks(targets),
        **vars(total),
    )


def _breaks(targets: Sequence[Target]) -> list[BreakReport]:
    """Report each source line with a graph break once, although every function on the call stack records it."""
    reports: dict[tuple[str, int], BreakReport] = {}
    for found, in_python in (each for target in targets for each in target.breaks):
        file, line = (found.stack[-1].file, found.stack[-1].line) if found.stack else ("", 0)
        same_cause = [each for each in reports.values() if each.cause == found.cause]
        if same_cause and is_versioned_file(file):  # it has been listed under the line that called into torch
            report = same_cause[-1]
        else:
            report = reports.setdefault((file, line), BreakReport(file, line, found.cause, found.remedy, []))
        if in_python and in_python not in report.in_python:
            report.in_python.append(in_python)
    return list(reports.values())


def _piece(number: int, calls: int, name: str, target: Target) -> PieceReport:
    artifact = target.cache.artifact(name)
    lowered = Lowered.from_json(artifact.code) if artifact.backend == "inductor" else Lowered(graphs=[])
    python_steps = [step.callee for graph in lowered.graphs for step in graph.plan.steps if step.kind == plan.PYTHON]
    verdicts = target.cache.verdicts_on(name) if target.config.check_pieces else None
    if verdicts is not None and verdicts.is_refused:
        form, why, python_steps = "op by op", "it differed from eager", []
    else:
        form, why = _form(artifact, lowered, target.config)
    return PieceReport(number, calls, artifact.backend, form, why, python_steps, dict(artifact.texts))


def _form(artifact: Artifact, lowered: Lowered, config: CompileConfig) -> tuple[str, str]:
    """Say how a compiled subgraph runs, such as "native runner", and why it does not run in a faster way."""
    if artifact.backend == "eager":
        if artifact.notes:
            return "op by op", artifact.notes[0].partition("because ")[2].removesuffix(".")
        return "op by op", "the backend is 'eager'" if config.backend == "eager" else "singleton_fusion is off"
    if artifact.backend != "inductor":
        return artifact.backend, ""
    if lowered.loader is not None:
        return "torch's loader", lowered.loader.reason
    why = next(filter(None, (why_in_python(graph, config) for graph in lowered.graphs)), "")
    return "Python" if why else "native runner", why


def _variant(target: Target, guards: Guards, linked: list[LinkedGlue]) -> VariantReport:
    glue = linked[0].glue
    called = [call.piece + 1 for call in glue.calls]
    numbers = iter(called)
    kept = [KeptReport(*fields) for fields in glue.outline.kept]
    recorders = [found for each in linked if (found := each.recorder or each.auto_graphs) is not None]
    assert target.signature is not None
    arguments = {in_terms_of_the_call(name, target.signature): each for name, each in summary.tensor_arguments(guards)}
    dynamic = {name: [dim for dim, size in enumerate(each.sizes) if size is None] for name, each in arguments.items()}
    return VariantReport(
        reason=glue.outline.reason,
        mode=summary.mode_of(glue, guards),
        inputs={name: summary.shape_of(each) for name, each in arguments.items()},
        dynamic_dims={name: dims for name, dims in dynamic.items() if dims},
        steps=[StepReport(None if row.op else next(numbers), *row) for row in glue.outline.rows],
        pieces=[_piece(number, called.count(number), name, target) for number, name in enumerate(glue.pieces, 1)],
        kept=kept,
        kept_bytes=sum(each.bytes for each in kept),
        captures=sum(recorder.captures for recorder in recorders),
        replays=sum(recorder.replays for recorder in recorders),
        glue=readable_glue(glue),
    )
