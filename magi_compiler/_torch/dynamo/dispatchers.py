"""The one wrapper around Dynamo's handling of a bytecode instruction, and the one around its handling of a builtin.

A patch of either is a rule that names its instructions or builtins. All others go straight to Dynamo. Of two rules for
one instruction or builtin, the one that was applied later runs first.
"""

import fnmatch
import functools
import operator
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any, NamedTuple

from torch._dynamo.symbolic_convert import InstructionTranslatorBase
from torch._dynamo.variables import builtin as builtins

from magi_compiler._torch.patches import HOOK, Patches, Repair, Wrap, repair
from magi_compiler._torch.undo import assigned

COMPARISONS = (operator.eq, operator.ne, operator.lt, operator.le, operator.gt, operator.ge)
IDENTITY_TESTS = (operator.is_, operator.is_not)


class OnInstruction(NamedTuple):
    """A rule that runs before each instruction whose name matches a pattern, such as "BINARY_*".

    `run(frame, instruction)` may change the frame's stack or break the graph. If it returns a context manager, the
    instruction is traced inside that.
    """

    patterns: Collection[str]
    run: Callable[[Any, Any], AbstractContextManager[Any] | None]

    @property
    def target(self) -> str:
        return " ".join(sorted(self.patterns))

    def applied(self, row: Repair) -> AbstractContextManager[None]:
        return _in_force(self)


class OnBuiltin(NamedTuple):
    """A rule that wraps each call of these builtins or operators: `run(original, builtin, frame, args, kwargs)`."""

    functions: Collection[Any]
    run: Callable[..., Any]

    @property
    def target(self) -> str:
        return " ".join(f"{each.__name__}()" for each in self.functions)

    def applied(self, row: Repair) -> AbstractContextManager[None]:
        return _in_force(self)


Rule = OnInstruction | OnBuiltin


def on_comparisons(operators: Sequence[Any], replace: Callable[[Any, Sequence[Any]], list[Any]]) -> list[Rule]:
    """Rules that put `replace(frame, operands)` in place of the two operands of these comparisons.

    Two rules are needed, since Dynamo's instructions for these do not go through `BuiltinVariable.call_function`.
    """

    def instruction(frame: Any, _: Any) -> None:
        frame.stack[-2:] = replace(frame, frame.stack[-2:])

    def call(original: Any, builtin: Any, frame: Any, args: Any, kwargs: Any) -> Any:
        return original(builtin, frame, replace(frame, args) if len(args) == 2 else args, kwargs)

    names = {"IS_OP" if each in IDENTITY_TESTS else "COMPARE_OP" for each in operators}
    return [OnInstruction(names, instruction), OnBuiltin(operators, call)]


def on_attribute_reads(check: Callable[[Any, Any, str, bool], None]) -> list[Rule]:
    """Rules that call `check(frame, owner, name, is_test)` before each read. `hasattr` is a test."""

    def instruction(frame: Any, step: Any) -> None:
        check(frame, frame.stack[-1], step.argval, step.opname == "LOAD_SUPER_ATTR")

    def call(original: Any, builtin: Any, frame: Any, args: Any, kwargs: Any) -> Any:
        if len(args) > 1 and args[1].is_python_constant():
            is_test = len(args) > 2 or builtin.as_python_constant() is hasattr
            check(frame, args[0], args[1].as_python_constant(), is_test)
        return original(builtin, frame, args, kwargs)

    return [
        OnInstruction(["LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR"], instruction),
        OnBuiltin([getattr, hasattr], call),
    ]


def afterwards(action: Callable[[], Any]) -> ExitStack:
    """A context manager that calls `action` once a rule's instruction has been traced, unless that has raised."""
    stack = ExitStack()

    def leave(kind: Any, *_: Any) -> None:
        if kind is None:
            action()

    stack.push(leave)
    return stack


class _RuleTable:
    """The rules in force, in the order in which they run."""

    current: "_RuleTable"

    def __init__(self, rules: Sequence[Rule]) -> None:
        self.rules = rules
        self._by_instruction: dict[str, list[Any]] = {}
        self.by_builtin: dict[int, list[Any]] = {}  # by the id of the function
        for rule in rules:
            for function in rule.functions if isinstance(rule, OnBuiltin) else ():
                self.by_builtin.setdefault(id(function), []).append(rule.run)

    def for_instruction(self, name: str) -> list[Any]:
        if name not in self._by_instruction:
            rules = (rule for rule in self.rules if isinstance(rule, OnInstruction))
            fits = functools.partial(fnmatch.fnmatchcase, name)
            self._by_instruction[name] = [rule.run for rule in rules if any(map(fits, rule.patterns))]
        return self._by_instruction[name]


_RuleTable.current = _RuleTable(())


@contextmanager
def _in_force(rule: Rule) -> Iterator[None]:
    outer = _RuleTable.current.rules
    with ExitStack() as stack:
        if not outer:
            stack.enter_context(_instructions_and_builtins())
            stack.enter_context(_attribute_builtins())
        stack.enter_context(assigned(_RuleTable, "current", _RuleTable([rule, *outer])))
        yield


@repair(HOOK, "test_an_expression[round(]")
def _instructions_and_builtins() -> Patches:
    yield Wrap(InstructionTranslatorBase, "step", _step)
    yield Wrap(builtins.BuiltinVariable, "call_function", _call_builtin)


@repair(HOOK, "test_a_case[a class's new attribute]", since=(2, 13))
def _attribute_builtins() -> Patches:
    yield Wrap(builtins.GetAttrBuiltinVariable, "call_function", _call_builtin)
    yield Wrap(builtins.HasAttrBuiltinVariable, "call_function", _call_builtin)
    yield Wrap(builtins.SetAttrBuiltinVariable, "call_function", _call_builtin)


def _step(original: Any, frame: Any) -> Any:
    if frame.instruction_pointer is None:
        return original(frame)
    instruction = frame.instructions[frame.instruction_pointer]
    if not (rules := _RuleTable.current.for_instruction(instruction.opname)):
        return original(frame)
    with ExitStack() as stack:
        for run in rules:
            if (context := run(frame, instruction)) is not None:
                stack.enter_context(context)
        return original(frame)


def _call_builtin(original: Any, builtin: Any, frame: Any, args: Any, kwargs: Any) -> Any:
    for run in reversed(_RuleTable.current.by_builtin.get(id(builtin.as_python_constant()), ())):
        original = functools.partial(run, original)
    return original(builtin, frame, args, kwargs)
