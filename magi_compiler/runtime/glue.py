"""Loading the *glue*: the function that runs a graph by calling its compiled subgraphs (*pieces*) and other ops.

CUDA graphs, weight offload and profiler ranges are wrapped around the pieces here.
"""

import functools
import weakref
from collections.abc import Callable
from typing import Any

from torch.autograd.profiler import record_function

from magi_compiler.config import CompileConfig, CudaGraphMode
from magi_compiler.fingerprint import references
from magi_compiler.runtime import aliasing, garbage, memory, plan_runner
from magi_compiler.runtime.check.gate import Gate
from magi_compiler.runtime.check.verdicts import Checks
from magi_compiler.runtime.cuda import auto, devices
from magi_compiler.runtime.cuda.graphs import Recorder
from magi_compiler.runtime.cuda.streamer import Streamer
from magi_compiler.runtime.failures import IS_REPEATABLE
from magi_compiler.runtime.functions import PieceFunction, instantiate, taking_list
from magi_compiler.runtime.program import Glue
from magi_compiler.runtime.script import STREAM, Script


class LinkedGlue:
    """A graph with its compiled subgraphs loaded. `run` takes the graph's inputs and returns its outputs."""

    def __init__(
        self,
        glue: Glue,
        load_piece: Callable[[str], PieceFunction],
        config: CompileConfig,
        checks: Checks | None,
        appends: bool,
    ) -> None:
        self.glue = glue
        self._notes: list[str] = []  # added to as it runs
        self.recorder: Recorder | None = None
        self.auto_graphs: auto.AutoGraphs | None = None
        self.streamer: Streamer | None = None
        self._is_one_graph = config.cudagraph_mode is CudaGraphMode.FULL
        self._scope: dict[str, Any] = {}  # the globals of `run`
        loaded = [load_piece(name) for name in glue.pieces]
        self._calls = [self._checked(index, loaded[call.piece]) for index, call in enumerate(glue.calls)]
        self._gate = Gate(glue, loaded, checks, config.dump_dir)
        self._gated_calls = self._gate.around(self._calls)
        self._ops = {} if glue.served is None else self._served(glue.served.ops, load_piece(glue.served.entry))
        # Only AUTO's graphs can replay a call whose KV cache grows in place, so they serve it in the other modes too.
        mode = config.cudagraph_mode
        is_auto = mode is CudaGraphMode.AUTO or (appends and mode.is_forced and _are_for_gpu(loaded))
        if (device := devices.find(glue.device)) is not None:
            if glue.fetches:
                self.streamer = Streamer(glue.fetches, device, config.offload_config, config.frozen_weights)
            if mode.is_forced and not is_auto:
                self._record(device, config)
        self.run = self._function(with_ranges=False)
        if device is None and any(map(plan_runner.plan_of, loaded)):
            self.run = _joining(glue.script, self.run, self._gate)
        if is_auto and not glue.fetches and _are_for_gpu(loaded):
            limit = config.cudagraph_max_sizes
            self.auto_graphs = auto.AutoGraphs(glue, self.run, self._gate, limit, self._notes.append)
            self.run = self.auto_graphs.run
        self._ranged: Callable[..., Any] | None = None
        weakref.finalize(self, memory.give_back).atexit = False

    @property
    def notes(self) -> list[str]:
        return [*self._notes, *self._gate.notes]

    def _served(self, ops: list[str], serve: PieceFunction) -> dict[str, Any]:
        """Wrap these custom ops so that attention inside them uses our kernel. Returns the wrappers by global name."""
        script = self.glue.script
        dispatched = [references.Reference("name", f"torch:ops.{op.replace('::', '.')}.default") for op in ops]
        chosen = {
            name: each
            for name, each in script.names.items()
            if each in dispatched or references.op_called_by(each) in ops
        }
        distinct = {repr(each): each for each in chosen.values()}  # so that layers share what is learnt about an op
        served = {key: serve([references.resolve(each, script.live)])[0] for key, each in distinct.items()}
        return {name: served[repr(each)] for name, each in chosen.items()}

    def _checked(self, index: int, function: PieceFunction) -> PieceFunction:
        """Wrap a subgraph to check its outputs' aliasing on the first call, after which the wrapper removes itself."""
        call, name = self.glue.calls[index], f"piece{index}"
        if call.owners is None:
            return function

        def settle(settled: PieceFunction) -> None:
            if self._scope.get(name) is checked:
                self._scope[name] = settled

        checked = aliasing.checked_once(function, call.owners, f"Piece {call.piece + 1}", settle)
        return checked

    def _record(self, device: devices.Device, config: CompileConfig) -> None:
        pieces = [(f"Piece {call.piece + 1}", call.capture) for call in self.glue.calls]
        steps = [("The call", self.glue.capture)] if self._is_one_graph else pieces
        self.recorder = Recorder(self.glue.capture, steps, device, config.cudagraph_max_sizes, self._notes)
        if not self._is_one_graph:
            for calls in (self._calls, self._gated_calls):
                calls[:] = [functools.partial(self.recorder.step, *each) for each in enumerate(calls)]

    def run_with_ranges(self, *inputs: Any) -> Any:
        self._ranged = self._ranged or self._function(with_ranges=True)
        return self._ranged(*inputs)

    def _pieces(self, functions: list[PieceFunction], with_ranges: bool) -> dict[str, Any]:
        """Name the subgraphs' functions `piece0`, `piece1`, ... for the script, in profiler ranges if asked."""
        labels = [f"piece {call.piece + 1} {call.where}".strip() for call in self.glue.calls]
        functions = list(map(_in_range, labels, functions)) if with_ranges else functions
        return {f"piece{index}": function for index, function in enumerate(functions)}

    def _function(self, with_ranges: bool) -> Callable[..., Any]:
        script = self.glue.script
        scope = {**self._ops, **self._pieces(self._calls, with_ranges), STREAM: self.streamer and self.streamer.begin}
        scope[IS_REPEATABLE] = self.glue.is_repeatable
        for name, reference in script.names.items() if with_ranges else ():
            if (op := references.op_called_by(reference)) is not None:  # torch's dispatcher adds the other ops' ranges
                scope[name] = _in_range(op, self._ops.get(name) or references.resolve(reference, script.live))
        function = self._gate.load(scope, self._pieces(self._gated_calls, with_ranges))
        if not with_ranges:
            self._scope = function.__globals__
        if (recorder := self.recorder) is None:
            return function
        if not self._is_one_graph:
            return functools.partial(recorder.call, function)
        return functools.partial(recorder.call, lambda *inputs: recorder.step(0, taking_list(function), list(inputs)))


def _are_for_gpu(pieces: list[PieceFunction]) -> bool:
    """Whether there is at least one subgraph, and all were compiled to plans for GPU inference."""
    return bool(pieces) and all(hasattr(each, "plan_on") for each in pieces)


def _joining(script: Script, in_python: Callable[..., Any], gate: Gate) -> Callable[..., Any]:
    """Wrap a graph's function so that calls after the first run in the C++ runner, with the subgraphs' plans joined.

    The first call runs in Python, since it checks each subgraph and should not wait for the join. So does a call with
    sizes that `gate` has not yet compared with eager.
    """

    def fallback(inputs: tuple[Any, ...]) -> Any:
        return in_python(*inputs)

    def first_call(inputs: tuple[Any, ...]) -> Any:
        outputs, names["follow"] = fallback(inputs), second_call
        return outputs

    def second_call(inputs: tuple[Any, ...]) -> Any:
        from magi_compiler.runtime.joined_plan import join

        follow: Callable[[Any], Any] = fallback
        with garbage.uncollected():  # a full collection, which loading has often made due, takes far longer than this
            pieces = in_python.__globals__
            found = join(script, pieces, inputs, lambda call: plan_runner.plan_of(pieces[f"piece{call.call}"]))
            if found is not None:
                follow = plan_runner.make_runner(found[0], fallback, plan_runner.Conditions(found[1], *gate.condition))
        names["follow"] = follow
        return follow(inputs)

    # A native kernel's error has no frame but this one, in whose globals `failures.py` looks.
    scope = {IS_REPEATABLE: in_python.__globals__[IS_REPEATABLE], "follow": first_call}
    run = instantiate("def run(*inputs):\n    return follow(inputs)\n", scope)
    names = run.__globals__
    return run


def _in_range(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    def call(*args: Any, **kwargs: Any) -> Any:
        with record_function(name):
            return function(*args, **kwargs)

    return call
