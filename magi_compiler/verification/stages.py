"""Finding what causes a difference: turn everything off, then turn one stage on at a time until it appears."""

import bisect
import dataclasses
import warnings
from collections.abc import Iterator
from typing import Any

from magi_compiler import backends
from magi_compiler.config import CompileConfig, CudaGraphMode
from magi_compiler.errors import MagiWarning, Uncompilable
from magi_compiler.passes import manager
from magi_compiler.report import Report
from magi_compiler.verification.judge import CallJudge
from magi_compiler.verification.result import Stage, Verification
from magi_compiler.verification.runs import Call, CompiledRun, run_compiled

_COMPILING_AFRESH = {
    "disable_cache": True,
    "assert_cache_hit": False,
    "compile_on_miss": True,
    "on_error": "raise",
    "dump_dir": None,
    "log_shapes": False,
}
_SHOWN = 3  # modules that share a piece


@dataclasses.dataclass(frozen=True)
class _Suspect:
    stage: Stage
    what: str
    remedy: str
    before: dict[str, Any]  # the settings that turn this stage off, by dotted name
    is_in_pieces: bool = False


def _suspects(config: CompileConfig) -> Iterator[_Suspect]:
    """Yield the compiler's stages in the order in which they are turned on, including any that are already off."""
    remedy = "Set reuse_layer_traces=False, and report this."
    yield _Suspect("trace", "the reuse of one layer's trace for the next", remedy, {"reuse_layer_traces": False})
    yield _Suspect(
        "cuts",
        "the cuts between pieces",
        "Set split_repeated_layers=False, or shorten splitting_ops and skip_ops.",
        {"split_repeated_layers": False, "splitting_ops": [], "pass_config.skip_ops": []},
    )
    passes = [each.name for stage in ("graph", "piece") for each in manager.active(config, stage) if each.function]
    for position, name in enumerate(passes):
        skipped = {"pass_config.skip_passes": [*config.pass_config.skip_passes, *passes[position:]]}
        yield _Suspect("pass", f"the pass {name}", "Fix it, or list it in pass_config.skip_passes.", skipped)
    remedy = "List the op at fault in pass_config.skip_ops; the report has the piece's graph."
    yield _Suspect("backend", f"the compile by the backend {config.backend!r}", remedy, {"backend": "eager"}, True)
    unquantised = [*config.pass_config.skip_passes, "quantised_kernels"]
    switches: list[tuple[Stage, str, str, Any]] = [
        ("matrix kernel", "a matrix kernel", "pass_config.matrix_kernels", False),
        ("pass", "the pass activation_fusion", "pass_config.activation_fusion", False),
        ("pass", "the pass residual_fusion", "pass_config.residual_fusion", False),
        ("pass", "the pass horizontal_fusion", "pass_config.horizontal_fusion", False),
        ("pass", "the pass norm_fusion", "pass_config.norm_fusion", False),
        ("pass", "the pass convolution_kernels", "pass_config.convolution_kernels", False),
        ("matrix kernel", "a convolution by Winograd's algorithm", "pass_config.winograd", False),
        ("pass", "the layout of images between pieces", "pass_config.channels_last", False),
        ("matrix kernel", "the attention kernel", "pass_config.fused_attention", False),
        ("pass", "the pass group_norm_kernels", "pass_config.group_norm_kernels", False),
        ("pass", "the pass quantised_weights", "pass_config.quantised_weights", False),
        ("matrix kernel", "a matrix kernel on quantised weights", "pass_config.skip_passes", unquantised),
        ("pass", "the pass shared_values", "pass_config.shared_values", False),
        ("pass", "the pass needless_masks", "pass_config.needless_masks", False),
        ("pass", "the pass shared_masks", "pass_config.shared_masks", False),
        ("pass", "the pass in_place_appends", "pass_config.in_place_appends", False),
        ("pass", "the pass padded_rows", "pass_config.padded_rows", False),
        ("pass", "the pass single_rows", "pass_config.single_rows", False),
        ("matrix kernel", "a matrix kernel on packed weights", "frozen_weights", False),
        ("runtime", "the native runner", "pass_config.native_runner", False),
        ("runtime", "the reuse of memory", "pass_config.memory_reuse", False),
        ("runtime", "the CUDA graphs", "cudagraph_mode", CudaGraphMode.NONE),
    ]
    for stage, what, name, off in switches:
        yield _Suspect(stage, what, f"Set {name}={getattr(off, 'name', off)}.", {name: off}, stage != "runtime")


def find_fault(call: Call, judge: CallJudge) -> Verification:
    """Find the first stage that makes a call differ from eager. The caller fills in the result's `differences`."""
    if not judge.is_repeatable:
        cause = "Two eager runs differ from each other. Look for uninitialised memory, a clock, or an unseeded draw."
        return Verification(call.subject.name, "eager", cause)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", MagiWarning)  # they would be about settings that the user did not choose
        return _first_wrong_suspect(call, judge)


def _first_wrong_suspect(call: Call, judge: CallJudge) -> Verification:
    name, full = call.subject.name, _changed(call.subject.config, _COMPILING_AFRESH)
    suspects = [suspect for suspect in _suspects(full) if _changed(full, suspect.before) != full]
    for count in range(len(suspects) + 1):
        config = full
        for suspect in reversed(suspects[count:]):
            config = _changed(config, suspect.before)
        if not judge.differences_in(run := run_compiled(call, config)):
            continue
        if count == 0:
            return Verification(name, "trace", _fault_of_trace(run))
        suspect = suspects[count - 1]
        piece, where = _first_wrong_piece(call, judge, config) if suspect.is_in_pieces else (None, [])
        shown = [*where[:_SHOWN], "..."] if len(where) > _SHOWN else where
        places = ", ".join(shown) or "at the top level of the target"
        located = "" if piece is None else f", in piece {piece} ({places})"
        cause = f"The first stage that differs is {suspect.what}{located}. {suspect.remedy}"
        return Verification(name, suspect.stage, cause, piece, where)
    if call.subject.config.disable_cache:
        return Verification(
            name, "runtime", "A second compile with the same settings agrees, so the fault comes and goes."
        )
    return Verification(
        name,
        "cache",
        "The first stage that differs is the cache: a fresh compile agrees with eager. "
        "Set disable_cache=True, or clear the cache.",
    )


def _fault_of_trace(run: CompiledRun) -> str:
    ops = sorted({step.op for variant in run.report.variants for step in variant.steps if step.op})
    cuts = f", or the cuts that no setting removes (at {', '.join(ops)})" if ops else ""
    return (
        f"The first stage that differs is the trace{cuts}: it differs with nothing compiled. "
        "Move the code at fault out of the target, or make it a custom op."
    )


def _first_wrong_piece(call: Call, judge: CallJudge, config: CompileConfig) -> tuple[int | None, list[str]]:
    """Bisect on how many pieces are compiled. The rest run op by op between the same cuts."""
    run, graphs = _compile_first(call, config, 0)
    if not graphs or judge.differences_in(run):
        return None, []

    def is_wrong(count: int) -> bool:
        return bool(judge.differences_in(_compile_first(call, config, count)[0]))

    count = 1 + bisect.bisect_left(range(1, len(graphs)), True, key=is_wrong)
    return _locate(run.report, graphs[:count])


def _compile_first(call: Call, config: CompileConfig, count: int) -> tuple[CompiledRun, list[str]]:
    """Run with only the first `count` pieces compiled. Also returns the graph of each piece offered to the backend."""
    offered: list[str] = []
    backend: Any = backends.find(config.backend)

    class Declining(backend):
        def compile(self, piece: Any) -> Any:
            offered.append(piece.piece.readable())
            if len(offered) > count:
                raise Uncompilable("verify is looking for the piece at fault")
            return super().compile(piece)

    name = f"{config.backend}, under verify"
    backends.register_backend(name, Declining)
    try:
        return run_compiled(call, _changed(config, {"backend": name})), offered
    finally:
        backends.forget(name)


def _locate(report: Report, graphs: list[str]) -> tuple[int | None, list[str]]:
    """Find the last of `graphs` in the report. Returns its piece number and the paths of the modules that it runs."""
    remaining = list(graphs)
    for variant in report.variants:
        for piece in variant.pieces:
            if piece.texts.get("graph") == remaining[0]:
                remaining.pop(0)
            if not remaining:
                places = (step.where for step in variant.steps if step.piece == piece.number and step.where)
                return piece.number, list(dict.fromkeys(places))
    return None, []


def _changed(config: CompileConfig, values: dict[str, Any]) -> CompileConfig:
    config = config.validated_copy()
    for name, value in values.items():
        group, _, field = name.rpartition(".")
        setattr(getattr(config, group) if group else config, field, value)
    return config
