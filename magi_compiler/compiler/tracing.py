"""The trace stage: running a call under Dynamo, with the right dims dynamic."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Graph, GraphModule

from magi_compiler._torch import state, versions
from magi_compiler._torch.break_sites import accepting_breaks
from magi_compiler._torch.dynamo import capturing, guards, lifetimes, replaced_inputs, size_loops, watch
from magi_compiler._torch.dynamo.capturing import Capture
from magi_compiler._torch.dynamo.dynamic_dims import SeenSizes
from magi_compiler.cache.break_cache import GraphBreak
from magi_compiler.cache.keys import Ingredients
from magi_compiler.compiler import graph_breaks
from magi_compiler.compiler.dims import dim_choice
from magi_compiler.compiler.graph_breaks import BrokenGraph
from magi_compiler.compiler.miss import CompileContext, Miss
from magi_compiler.dims import DimSpec, Mark
from magi_compiler.errors import MagiError, warn
from magi_compiler.graph import nodes
from magi_compiler.guards.scope import Scope
from magi_compiler.integrations import einops, peft
from magi_compiler.integrations.base import Hint
from magi_compiler.passes import in_place_appends, manager
from magi_compiler.runtime.cuda import devices

_TRACES_FOR_A_FLOAT = 3  # a float that takes only a few values is best compiled in


@dataclass(frozen=True)
class Trace:
    """The result of tracing one call with Dynamo. It refers to the real weights, so must not outlive the compile."""

    capture: Capture  # Dynamo's guards and bytecode
    module: GraphModule  # the graph, which is empty if the call does no tensor work
    inputs: list[Any]  # the real value of each of its inputs
    state: dict[str, Any]  # grad mode, autocast and so on, as they were at the call
    offload_to: devices.Device | None
    weights: list[torch.Tensor]  # under offload, the weights that were traced as if they were on that device


@contextmanager
def traced(miss: Miss, marks: Sequence[Mark], key: Ingredients, context: CompileContext) -> Iterator[Trace]:
    """Trace the call and yield the result. On exit, warn of dims that were specialised, and release the weights."""
    context.progress.stage("tracing")
    is_offloaded, ambient = context.config.offload_config.model_cpu_offload, state.describe_state()
    device = devices.of_call(miss.args, miss.kwargs) if is_offloaded else None
    weights: list[torch.Tensor] = []
    moved = capturing.weights_seen_on(device.where, weights) if device else nullcontext()
    with moved, versions.explaining_missing_names():
        capture = _capture(miss, marks, key, context)
        if more := _marks_for_appends(capture, context):
            capture.release()
            capture = _capture(miss, [*marks, *more], key, context)
    if (found := _voluntary_break(capture, miss, len(context.cache.known_programs(key)))) is not None:
        capture.release()
        raise BrokenGraph(context.cache.tag, found)
    context.stats.traces += 1
    context.stats.reasons.append(context.reason)
    try:
        module = _empty_module() if capture.module is None else capture.module
        yield Trace(capture, module, [value for _, value in capture.inputs()], ambient, device, weights)
        _warn_of_pinned_dims(marks, capture, context.cache.tag)
    finally:
        capture.release()


def _capture(miss: Miss, marks: Sequence[Mark], key: Ingredients, context: CompileContext) -> Capture:
    histories = [program.history for program in context.cache.known_programs(key)]
    keys = peft.adapter_name_attributes()
    einops.fill_backend_cache()

    @capturing.preserving_state
    def trace(hooks: AbstractContextManager[None]) -> Capture:
        with dim_choice.chosen(miss, marks, context, histories) as seen, watch.watching(), replaced_inputs.noted():
            leaves = capturing.breaking_at_new_leaves() if miss.accepts_breaks else nullcontext()
            with leaves, lifetimes.respected(miss.accepts_breaks), _loops_left_to_python(miss, marks, seen):
                with accepting_breaks(miss.accepts_breaks):
                    return capturing.capture(
                        miss.signature.entry, miss.roots, seen, Scope, guards.is_plain_path, keys, hooks
                    )

    try:
        # Layer reuse is sound only if it knows every way in which Dynamo reads a value or records an effect.
        if context.config.reuse_layer_traces and versions.is_tested():
            from magi_compiler._torch.dynamo.layer_reuse.hooks import reusing_layers  # another torch may lack its names

            capture, reused = reusing_layers(trace)
            context.stats.reused_layers += reused
        else:
            capture = trace(nullcontext())
    except MagiError:
        raise
    except Exception as error:
        raise _explained(error, miss, context.cache.tag) from error
    for mark in marks:
        capture.exclude_sizes(mark.tensor, mark.dim, context.config.compile_sizes)  # they have static versions
    return capture


def _marks_for_appends(capture: Capture, context: CompileContext) -> list[Mark]:
    """Find the KV caches that need a second trace with dynamic strides, so that they can grow in place.

    These are the growing inputs whose strides the first trace has tied to their length. Returns a mark for each.
    """
    if capture.module is None or not manager.appends_in_place(context.config):
        return []
    values = dict(zip(capture.module.graph.nodes, (value for _, value in capture.inputs()), strict=False))
    cats = (cat for cat in in_place_appends.find_cats(capture.module.graph) if cat.grows and not cat.takes_any_capacity)
    hints = (Hint(values[cat.old], cat.dim, any_layout=True) for cat in cats)
    return [Mark(DimSpec("", (hint.dim,), named=False), hint.tensor, hint.dim, hint) for hint in hints]


def _loops_left_to_python(miss: Miss, marks: Sequence[Mark], seen: SeenSizes) -> AbstractContextManager[None]:
    if not miss.accepts_breaks or miss.dynamic is False:
        return nullcontext()
    known = size_loops.Known(
        lines={(found.stack[-1].file, found.stack[-1].line) for found in miss.loop_breaks},
        varying={size for found in miss.loop_breaks for size in found.loop_sizes},
        named={mark.tensor.shape[mark.dim] for mark in marks if mark.spec.named},
    )
    return size_loops.left_to_python(seen, known, bool(miss.part))


def _explained(error: Exception, miss: Miss, tag: str) -> BrokenGraph:
    cause, stack = capturing.cause_of(error), capturing.traced_stack(error)
    found = graph_breaks.describe(miss.signature.code, cause, stack, capturing.met_fsdp(error))
    is_raised = capturing.may_be_users_error(error)
    is_lasting = not (is_raised and graph_breaks.is_transient(error))
    failure = BrokenGraph(tag, found._replace(is_lasting=is_lasting, loop_sizes=size_loops.sizes_behind(error)))
    failure.eager_may_fail_too = is_raised
    return failure


def _voluntary_break(capture: Capture, miss: Miss, earlier_traces: int) -> GraphBreak | None:
    """Return a graph break if the traced function is better split, although the trace succeeded.

    That is so if it does no tensor work, or if it is specialised on a float that keeps changing.
    """
    if miss.part and not _has_tensor_work(capture.module):
        return graph_breaks.NO_TENSOR_WORK
    if miss.accepts_breaks and earlier_traces >= _TRACES_FOR_A_FLOAT and (stack := capture.float_pinned_at()):
        cause = "It needs the value of a float that keeps changing, and would be traced again for each."
        return graph_breaks.describe(miss.signature.code, cause, stack, is_sharded=False)
    return None


def _has_tensor_work(module: GraphModule | None) -> bool:
    calls = (node for node in (module.graph.nodes if module else ()) if node.op.startswith("call"))
    return any(not nodes.is_scalar(node) or nodes.reads_data(node) for node in calls)


def _empty_module() -> GraphModule:
    graph = Graph()
    graph.output(())
    return GraphModule(torch.nn.Module(), graph)


def _warn_of_pinned_dims(marks: Sequence[Mark], capture: Capture, tag: str) -> None:
    for mark in marks:
        size = mark.tensor.shape[mark.dim]
        if mark.spec.named and size > 1 and (line := capture.pinned_at(mark.tensor, mark.dim)):
            warn(
                f"{tag}: dim {mark.dim} of {mark.spec.path!r} was asked to be dynamic, but is fixed to {size} by "
                f"{line}. Each other size will compile again."
            )
