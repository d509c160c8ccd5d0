"""Tracing a class's own `__getattribute__` once for each name.

A transformers config has one that takes ten milliseconds to trace, and the code around the layers asks it the same
questions for each layer.
"""

from collections.abc import Callable
from typing import Any

from torch._dynamo.variables import TensorVariable, UserDefinedObjectVariable

from magi_compiler._torch.dynamo.layer_reuse import changes
from magi_compiler._torch.dynamo.layer_reuse.paths import Unrepeatable
from magi_compiler._torch.dynamo.layer_reuse.structures import is_constant, known
from magi_compiler._torch.dynamo.layer_reuse.template import ambient_state


class Lookups:
    """A cache of attribute lookups. The first installs the guards, and any change that one could see clears it."""

    def __init__(self, output: Any) -> None:
        self._output = output
        self._answers: dict[Any, tuple[Any, Any]] = {}  # each with the ambient state
        self._stored: dict[int, Any] | None = None
        self._pushed: list[Any] | None = None  # while a lookup is traced

    def note_push(self, variable: Any) -> None:
        if self._pushed is not None:
            self._pushed.append(variable)

    def note_change(self, variable: Any) -> None:
        if changes.is_callers(variable) or id(variable) in (self._stored or ()):
            self._answers, self._stored = {}, None

    def answer(self, frame: Any, key: Any, trace: Callable[[], None]) -> None:
        """Push a lookup's result on the frame's stack, from the cache or else by calling `trace`."""
        try:
            ambient = ambient_state(frame)
        except Unrepeatable:
            return trace()
        if key in self._answers and self._answers[key][1] == ambient:
            return frame.push(self._answers[key][0])  # type: ignore[no-any-return]
        if self._stored is None:
            self._stored = changes.stored_in_callers_objects(self._output.side_effects)
        answers, before = self._answers, self._effects()
        has_read_tensor = self._reads_tensor(trace)  # whose shape, say, an op in place may change
        result = known(frame.stack[-1])
        if not has_read_tensor and self._effects() == before and (result.source is not None or is_constant(result)):
            answers[key] = (result, ambient)  # a change meanwhile has put another dict in its place

    def _reads_tensor(self, trace: Callable[[], None]) -> bool:
        outer, pushed = self._pushed, [] if self._pushed is None else self._pushed
        self._pushed, start = pushed, len(pushed)
        try:
            trace()
        finally:
            self._pushed = outer
        return any(type(known(each)) is TensorVariable for each in pushed[start:])

    def _effects(self) -> Any:
        return len(self._output.current_tracer.graph.nodes), changes.other_effects(self._output)


def key_of(how: Any, owner: Any, *operands: Any) -> Any:
    """A lookup's cache key, or None unless the owner is the caller's and has a `__getattribute__` in Python."""
    owner = known(owner)
    if type(owner) is not UserDefinedObjectVariable or owner.source is None:
        return None
    is_slow = hasattr(type(owner.value).__getattribute__, "__code__")
    return (how, owner, *((type(each), each) for each in operands)) if is_slow else None


def key_of_call(function: Any, args: Any, kwargs: Any) -> Any:
    """The cache key of a `getattr` or `hasattr` call whose name and default are plain constants, or else None."""
    if kwargs or len(args) not in (2, 3) or key_of(None, args[0]) is None:
        return None
    if not all(is_constant(each) and isinstance(each.value, str | int | None) for each in map(known, args[1:])):
        return None
    function = function.realize()
    how = function.as_python_constant() if function.is_python_constant() else None
    return key_of(how, args[0], *(each.value for each in args[1:])) if how is getattr or how is hasattr else None
