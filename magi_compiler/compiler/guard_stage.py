"""The guard stage: turning a trace's guards and bytecode into data that can be stored."""

from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

from magi_compiler._torch import fx
from magi_compiler._torch.dynamo import capturing
from magi_compiler.compiler.bytecode import store_bytecode
from magi_compiler.compiler.miss import CompileContext, Miss
from magi_compiler.compiler.tracing import Trace
from magi_compiler.fingerprint.behaviour import Fingerprint
from magi_compiler.graph import nodes
from magi_compiler.graph.analysis import Analysis
from magi_compiler.graph.contexts import is_inference_mode
from magi_compiler.graph.split import Split
from magi_compiler.guards.assemble import assemble
from magi_compiler.guards.steps import Guards
from magi_compiler.guards.translate import translate
from magi_compiler.runtime.program import Append, Bytecode


class Guarded(NamedTuple):
    """The result of the guard stage: a trace's guards and bytecode as plain data."""

    guards: Guards
    bytecode: Bytecode  # it names objects by their slots in the guards
    obstacles: list[str]  # why they cannot be stored, if so
    appends: list[Append]  # the guards gather the tensors that these extend, after the weights


@capturing.preserving_state
def guard(
    miss: Miss, trace: Trace, split: Split, streamed: Mapping[int, str], used: Collection[str], context: CompileContext
) -> Guarded:
    """Translate the trace's guards and bytecode. `used` names the custom ops and functions that the code needs."""
    context.progress.stage("guarding")
    translation = translate(trace.capture, miss.signature.names, miss.roots, streamed)
    # Linking the new program need not call these again, and so cannot fail if one of them is not quite constant.
    context.dependencies.update({key: Fingerprint(call.result) for key, call in translation.constant_calls.items()})
    bytecode = store_bytecode(trace.capture, translation.tree)
    dependencies = {name: context.dependencies[name] for name in sorted(used)}
    state = _required_state(trace.state, split.graph)
    appends = [node.meta[nodes.APPEND] for node in split.graph.inputs if nodes.APPEND in node.meta]
    trace.capture.gather(old for old, _ in appends)
    guards, obstacles = assemble(translation, state, split.graph.written_inputs(), dependencies)
    return Guarded(guards, bytecode, obstacles, [append for _, append in appends])


def _required_state(traced: dict[str, Any], graph: Analysis) -> dict[str, Any]:
    """The global state of torch to guard on, given the state at the trace. A None entry accepts any value.

    One trace serves both `no_grad` and `inference_mode`, since tracing runs outside inference mode, and code that asks
    about it is a graph break. The exception is a graph that turns autograd back on, which only `no_grad` allows.
    """
    if traced["grad mode"] or capturing.sees_inference_mode() or _may_use_autograd(graph):
        return traced
    return {**traced, "inference mode": None}


def _may_use_autograd(graph: Analysis) -> bool:
    leaves_inference_mode = any(is_inference_mode(enter) and enter.args != (True,) for enter in graph.contexts.exits)
    has_forward_ad = any(node.op == "call_function" and nodes.name_of(node) in fx.DUAL_LEVEL for node in graph.order)
    return graph.toggles_grad or leaves_inference_mode or has_forward_ad
