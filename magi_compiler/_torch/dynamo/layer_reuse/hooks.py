"""Intercepting Dynamo's calls of modules, to trace a repeated layer once and copy that trace for its repeats.

A layer's trace is *recorded* as a template, and *replayed* for a later layer by copying its nodes. A *stand-in* wraps
an object, such as a KV cache, whose operations are traced again for each layer.
"""

import collections
import functools
import logging
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import dataclass, field
from typing import Any

import torch
from torch._dynamo import config
from torch._dynamo.exc import ObservedException
from torch._dynamo.side_effects import SideEffects
from torch._dynamo.symbolic_convert import InstructionTranslatorBase
from torch._dynamo.variables import (
    BuiltinVariable,
    ConstantVariable,
    ConstDictVariable,
    ListVariable,
    UnspecializedNNModuleVariable,
    UserDefinedObjectVariable,
)
from torch._dynamo.variables import builtin as builtin_variables

from magi_compiler._torch.dynamo import handlers
from magi_compiler._torch.dynamo.capturing import Capture
from magi_compiler._torch.dynamo.dispatchers import OnInstruction
from magi_compiler._torch.dynamo.layer_reuse import changes, lookups, operations, paths, structures
from magi_compiler._torch.dynamo.layer_reuse.census import Census
from magi_compiler._torch.dynamo.layer_reuse.paths import Diverged, Unrepeatable, Values
from magi_compiler._torch.dynamo.layer_reuse.recording import Recording
from magi_compiler._torch.dynamo.layer_reuse.replay import InputFakes, LayerReplay
from magi_compiler._torch.dynamo.layer_reuse.stand_ins import StandIn
from magi_compiler._torch.dynamo.layer_reuse.template import Template, ambient_state
from magi_compiler._torch.patches import SPEED, Patches, Wrap, repair
from magi_compiler._torch.undo import assigned

log = logging.getLogger("magi_compiler.layers")
_BUILTIN = getattr(builtin_variables, "BaseBuiltinVariable", BuiltinVariable)
_READ_IN_HAND = (UserDefinedObjectVariable, ListVariable, ConstDictVariable)  # unlike a class, a cell or a global
_IDLE_RECORDINGS = 3  # after this many more recordings than replays, the modules inside a layer are tried instead


def reusing_layers(trace: Callable[[AbstractContextManager[None]], Capture]) -> tuple[Capture, int]:
    """Trace with layer reuse, and retry with less if it diverges. Returns the capture and the number of reuses.

    `trace` must enter the context manager that it is given inside all other repairs.
    """
    try:
        layers = _Hooks(retraces_calls=True)
        return trace(layers.hooked()), layers.count
    except Diverged:
        layers = _Hooks(retraces_calls=False)
    try:
        return trace(layers.hooked()), layers.count
    except Diverged:
        return trace(nullcontext()), 0


@dataclass
class _Kind:
    """The recorded traces and call counts of the modules of one class whose weights have the same shapes."""

    templates: list[Template] = field(default_factory=list)
    calls: int = 0
    idle: int = 0
    retraces_calls: bool = True


class _Known:
    """The state of layer reuse during one attempt at a trace. Dynamo may restart, which begins a new one."""

    def __init__(self, output: Any) -> None:
        self.output, self.values, self.inputs = output, Values(output), InputFakes(output)
        self.census, self.lookups = Census(), lookups.Lookups(output)
        self.kinds: dict[Any, _Kind] = collections.defaultdict(_Kind)  # by the module's kind and what is caught there

    def outdates(self, variable: Any, template: Template) -> bool:
        """Whether changing the variable invalidates a recorded layer trace, because that layer may have read it."""
        if not changes.is_callers(variable):
            return id(variable) in template.stored
        is_plain = variable.source is not None and isinstance(variable, _READ_IN_HAND)
        return not is_plain or template.may_read(variable.source, self.values)

    def note_change(self, variable: Any, attribute: str | None) -> None:
        self.lookups.note_change(variable)
        for kind in self.kinds.values():
            kind.templates = [
                each
                for each in kind.templates
                if not self.outdates(variable, each) or each.attributes.add(variable, attribute)
            ]

    def match(self, kind: _Kind, frame: Any, args: Any, kwargs: Any) -> LayerReplay | None:
        for template in reversed(kind.templates):
            try:
                if ambient_state(frame) == template.ambient:
                    return LayerReplay(template, frame, self.values, structures.flatten_call(args, kwargs), self.inputs)
            except Unrepeatable as error:
                log.debug("%s does not fit an earlier trace: %s", args[0].source.name, error)
        return None

    def is_worth_recording(self, kind: _Kind, module: Any) -> bool:
        with suppress(Unrepeatable):
            for source in paths.chain(module.source):
                self.census.add(self.values[source])
        return kind.idle < _IDLE_RECORDINGS and self.census.is_layer(module.value, kind.calls)


class _Hooks:
    def __init__(self, retraces_calls: bool) -> None:
        self.count, self._retraces_calls = 0, retraces_calls
        self._so_far: _Known | None = None
        self._recording: Recording | None = None
        self._replay: LayerReplay | None = None

    def _known(self, frame: Any) -> "_Known":
        if self._so_far is None or self._so_far.output is not frame.output:  # Dynamo may start its trace again
            self.count, self._so_far = 0, _Known(frame.output)
        return self._so_far

    @contextmanager
    def hooked(self) -> Iterator[None]:
        try:
            with _recording_and_replay(self):
                yield
        finally:
            self._so_far = None  # it refers to the real weights

    def _is_busy(self) -> bool:
        return self._replay is not None or (self._recording is not None and self._recording.failure is None)

    def _watching(self) -> Recording | None:
        current = self._recording
        return None if current is None or current.is_retracing or current.failure else current

    def _call_module(self, original: Any, module: Any, frame: Any, args: Any, kwargs: Any) -> Any:
        is_at_top = frame.output.current_tracer.parent is None  # not in a checkpoint, say
        follows_histories = getattr(config, "trace_autograd_ops", False)  # which copied tensors lack
        if self._is_busy() or module.source is None or not is_at_top or follows_histories:
            return original(module, frame, args, kwargs)
        args, kwargs = [_real(each) for each in args], {name: _real(each) for name, each in kwargs.items()}
        known = self._known(frame)
        kind = known.kinds[known.census.kind_of(module.value), handlers.caught(frame.output)]
        kind.calls += 1
        if (replay := known.match(kind, frame, [module, *args], kwargs)) is not None:
            kind.idle = max(0, kind.idle - 1)
            return self._run(replay)
        if known.is_worth_recording(kind, module):
            kind.idle += 1
            try:
                started = Recording(
                    frame, known.values, [module, *args], kwargs, self._retraces_calls and kind.retraces_calls
                )
            except Unrepeatable as error:
                log.debug("%s cannot be recorded: %s", module.source.name, error)
            else:
                return self._record(kind, started, functools.partial(original, module, frame))
        return original(module, frame, args, kwargs)

    def _run(self, replay: LayerReplay) -> Any:
        self._replay = replay
        try:
            result = replay.run()
        except (Unrepeatable, ObservedException) as error:
            log.debug("a layer diverged from the earlier trace: %s", error)
            raise Diverged from None
        finally:
            self._replay = None
        self.count += 1
        return result

    def _record(self, kind: _Kind, started: Recording, trace: Any) -> Any:
        outer, self._recording = self._recording, started
        try:
            result = trace(started.args[1:], started.kwargs)
            try:
                kind.templates.append(started.finish(result))
            except Unrepeatable as error:
                log.debug("%s cannot be repeated: %s", started.args[0].source.name, error)
                kind.retraces_calls &= not started.has_opened_object
            return result
        finally:
            self._recording = outer
            started.close()

    def _push(self, original: Any, frame: Any, variable: Any) -> None:
        if (replay := self._replay) is not None:
            replay.seen_while_retracing[id(variable)] = variable
        elif (current := self._recording) is not None:
            (current.seen_while_retracing if current.is_retracing else current.seen)[id(variable)] = variable
        if self._so_far is not None:
            self._so_far.lookups.note_push(variable)
        original(frame, variable)

    def _load_attr(self, original: Any, frame: Any, name: str) -> None:
        if not self._is_busy() and (key := lookups.key_of(name, owner := frame.stack[-1])):
            frame.pop()
            self._known(frame).lookups.answer(frame, key, lambda: (frame.push(owner), original(frame, name))[1])
        elif (current := self._watching()) is None or not current.retraces_calls:
            original(frame, name)
        elif current.stand_ins.is_object(frame.stack[-1]):
            frame.push(current.retrace(frame, functools.partial(operations.load_attribute, name), [frame.pop()], {}))
        elif _is_modules_int(frame.stack[-1], name):
            current.is_retracing = True  # so that only the stand-in counts as seen
            try:
                original(frame, name)
            finally:
                current.is_retracing = False
            frame.push(current.stand_ins.for_int(frame.pop()))
        else:
            original(frame, name)

    def _call(self, original: Any, frame: Any, function: Any, args: Any, kwargs: Any) -> None:
        if not self._is_busy() and (key := lookups.key_of_call(function, args, kwargs)):
            self._known(frame).lookups.answer(frame, key, functools.partial(original, frame, function, args, kwargs))
        elif (current := self._watching()) is None or not current.retraces_calls:
            original(frame, function, args, kwargs)
        elif current.stand_ins.is_object(function):
            frame.push(current.retrace(frame, operations.call_first, [function, *args], kwargs))
        elif any(map(current.stand_ins.is_object, args)) and isinstance(builtin := function.realize(), _BUILTIN):
            frame.push(current.retrace(frame, functools.partial(operations.call, builtin), args, kwargs))
        else:
            original(frame, function, args, kwargs)

    def _operator(self, frame: Any, instruction: Any) -> AbstractContextManager[None] | None:
        """Record an operator such as `is` or `[]` on a stand-in, to be traced again for each layer."""
        if (current := self._watching()) is None or not current.retraces_calls:
            return None
        found = operations.for_instruction(instruction)
        if found is None or not any(map(current.stand_ins.is_object, operands := frame.stack[-found.operands :])):
            return None
        usual = frame.dispatch_table[instruction.opcode]

        def handle(*_: Any) -> None:
            frame.popn(found.operands)
            result = current.retrace(frame, found.operation, operands, {})
            if found.has_result:
                frame.push(result)
            if found.goes_on:
                usual(frame, instruction)

        frame.stack[-found.operands :] = [ConstantVariable.create(None)] * found.operands  # hidden from the repairs
        return assigned(frame, "dispatch_table", {instruction.opcode: handle})

    def _set_attribute(self, original: Any, effects: Any, variable: Any, name: str, *args: Any, **kwargs: Any) -> Any:
        self._note_change(variable, name)
        return original(effects, variable, name, *args, **kwargs)

    def _change_contents(self, original: Any, effects: Any, variable: Any) -> Any:
        self._note_change(variable, None)
        return original(effects, variable)

    def _note_change(self, variable: Any, attribute: str | None) -> None:
        """Invalidate the recording, the replay or any template that may have read the changed variable."""
        if self._recording is not None:
            self._recording.changed(variable, attribute)
        if (known := self._so_far) is not None:
            if (replay := self._replay) and (
                id(variable) in replay.protected or known.outdates(variable, replay.template)
            ):
                raise Diverged
            known.note_change(variable, attribute)


@repair(SPEED, "test_the_program_is_that_of_a_whole_trace")
def _recording_and_replay(hooks: _Hooks) -> Patches:
    yield OnInstruction(operations.INSTRUCTIONS, hooks._operator)
    yield Wrap(UnspecializedNNModuleVariable, "call_function", hooks._call_module)
    yield Wrap(InstructionTranslatorBase, "push", hooks._push)
    yield Wrap(InstructionTranslatorBase, "_load_attr", hooks._load_attr)
    yield Wrap(InstructionTranslatorBase, "call_function", hooks._call)
    yield Wrap(SideEffects, "mutation", hooks._change_contents)
    yield Wrap(SideEffects, "store_attr", hooks._set_attribute)


def _real(variable: Any) -> Any:
    """Unwrap a stand-in that a failed recording has left behind."""
    return variable.realize() if type(variable) is StandIn else variable


def _is_modules_int(owner: Any, name: str) -> bool:
    owner = structures.known(owner)
    if not issubclass(type(owner), UnspecializedNNModuleVariable) or owner.source is None:
        return False
    is_plain = type(owner.value).__getattribute__ is torch.nn.Module.__getattribute__
    return is_plain and type(vars(owner.value).get(name)) is int and not hasattr(type(owner.value), name)
