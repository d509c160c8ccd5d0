"""The steps that check the process around a call: torch's state, the GPUs and what is registered."""

import functools
from collections.abc import Sequence
from typing import Any

from magi_compiler._torch import library, state
from magi_compiler._torch.named_state import NamedState
from magi_compiler.contrast import contrast
from magi_compiler.fingerprint.behaviour import behaviour
from magi_compiler.fingerprint.identity import describe_whole
from magi_compiler.fingerprint.literals import from_source, same_value, try_source
from magi_compiler.fingerprint.references import BACKWARD, code_behind
from magi_compiler.guards.checker import Op
from magi_compiler.guards.steps.base import GuardStep
from magi_compiler.guards.steps.context import BindContext
from magi_compiler.guards.steps.objects import emit_identity


class TorchState(GuardStep):
    """Checks that grad mode, autocast and torch's other global state are as traced. It is always the first step."""

    expected: dict[str, Any]  # None stands for any value

    def check(self, context: BindContext, value: Any) -> None:
        expected = self.expected
        for name, found in state.describe_state().items():
            is_free = name in expected and expected[name] is None
            if found != expected.get(name) and not is_free:
                raise context.mismatch(f"{name}: {contrast(expected.get(name), found)}")
        context.emit_call(state.state_checker())
        for probe in [*state.PROBES.values(), *([state.function_modes] if expected["function modes"] else [])]:
            context.emit(Op.PROBE, 0, (probe, probe()))
        for setting in state.dynamo_setting_probes():  # they are in the key, so the program was traced with them
            context.emit(Op.PROBE, 0, setting)


class Gpu(GuardStep):
    """Checks that the GPU with this index is of the model for which the code was compiled."""

    number: int
    description: str

    def check(self, context: BindContext, value: Any) -> None:
        if (found := state.describe_gpu(self.number)) != self.description:
            raise context.mismatch(f"GPU {self.number}: {self.description} -> {found}")


class Dependency(GuardStep):
    """Checks that a custom op or function that the compiled code calls still has the same fingerprint."""

    name: str
    fingerprint: str

    def check(self, context: BindContext, value: Any) -> None:
        name, expected = self.name, self.fingerprint
        if context.not_imported:  # such a module may register the op
            return
        if context.dependencies[name] != expected:
            raise context.mismatch(f"{name}: its declaration, its fake or backward function, or their code changed")
        if "::" in name and not name.startswith(BACKWARD):
            context.emit(Op.PROBE, 0, (functools.partial(library.registration, name), library.registration(name)))
        _guard_named_variables(context, code_behind(name))


class SameBehaviour(GuardStep):
    """Checks the fingerprint of a class whose code is compiled in, although Dynamo did not trace it."""

    fingerprint: str

    def check(self, context: BindContext, value: Any) -> None:
        if behaviour(value) != self.fingerprint:
            raise context.mismatch(f"{context.name(self.register)}: its code, or a value that it reads, changed")
        _guard_named_variables(context, [value])


def _guard_named_variables(context: BindContext, code: Sequence[Any]) -> None:
    """Emit a check that no variable read by `code` is rebound, since a fingerprint is too slow for every call."""
    named = NamedState(code)
    found = [(each.reader(), each.value) for each in named.places if each.name and not named.is_written(each)]

    def are_unchanged() -> bool:
        for read, value in found:
            if (now := read()) is not value and not (isinstance(value, int | float | str) and same_value(now, value)):
                return False
        return True

    if found:
        context.emit(Op.PROBE, 0, (are_unchanged, True))


class ConstantResult(GuardStep):
    """Checks that a function that Dynamo assumed constant returns the same. It is called only at load time."""

    arguments: list[int | str]  # an object's register or a literal's source, with the keyword arguments last
    keywords: list[str]
    result: str

    def check(self, context: BindContext, value: Any) -> None:
        objects = [each for each in self.arguments if isinstance(each, int)]
        if not context.available(objects):
            return
        given = [context.values[each] if isinstance(each, int) else from_source(each) for each in self.arguments]
        # The result is known if a trace has just made the call.
        found = context.dependencies.get(call_key(value, given, self.keywords))
        if found is None:
            count = len(given) - len(self.keywords)
            try:
                found = describe_result(value(*given[:count], **dict(zip(self.keywords, given[count:], strict=True))))
            except Exception as error:  # the user's function may raise anything, and the next trace will meet it too
                found = type(error).__name__
        if found != self.result:
            raise context.mismatch(f"the result of {value.__qualname__}: {contrast(self.result, found)}")
        for each in (self.register, *objects):  # another closure or another object may give another result
            emit_identity(context, each, context.values[each])


def call_key(function: Any, arguments: Sequence[Any], keywords: Sequence[str]) -> str:
    """A key for one call of a function that is assumed constant. It uses ids, so is valid only during one compile."""
    return f"call of {id(function)} with {[try_source(each) or id(each) for each in arguments]} {list(keywords)}"


def describe_result(result: Any) -> str | None:
    """Describe all of a constant function's result, since Dynamo guards nothing that it reads from it."""
    return try_source(result) or describe_whole(result)


class DynamoCheck(GuardStep):
    """Runs Dynamo's own guard checker, for guards that we cannot translate. Code with it is not cached on disk."""

    position: int  # in `Guards.live`

    def check(self, context: BindContext, value: Any) -> None:
        checker = context.live[self.position]
        if reason := checker.explain(*context.roots):
            raise context.mismatch(reason)
        context.emit_call(checker, *range(len(context.roots)))
