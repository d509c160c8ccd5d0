"""Breaking the graph at a `for` loop whose count follows a tensor's size, so that its body is compiled only once.

Dynamo unrolls every loop, and pins the size that gave its count. Such a loop is left to Python if its count has changed
since an earlier trace, or follows a dim that the user asked to be dynamic, or if it would unroll to very many ops. A
static size is a plain constant to Dynamo, so the values that come of a size are followed here, by identity.

Every answer here is only a matter of speed: a loop gives the same result unrolled or not.
"""

import collections
import contextlib
import dataclasses
import linecache
import math
from collections.abc import Collection, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import nn
from torch._dynamo import source, variables
from torch._dynamo.symbolic_convert import InstructionTranslatorBase
from torch._dynamo.variables.functions import BaseUserFunctionVariable
from torch._dynamo.variables.lists import SizeVariable

from magi_compiler._torch import frames, state
from magi_compiler._torch.dynamo.breaks import break_graph
from magi_compiler._torch.dynamo.dispatchers import OnInstruction, afterwards
from magi_compiler._torch.dynamo.dynamic_dims import SeenSizes
from magi_compiler._torch.patches import SPEED, Patches, Wrap, repair
from magi_compiler._torch.versions import is_versioned_file

_SHORT_COUNT = 4  # a loop of a static count that is no more than this is unrolled whatever its body
_MANY_NODES = 1000  # and so is any other that adds no more than these to the graph
_KEEP_THE_COUNT = (enumerate, zip, reversed, iter, list, tuple)
_SIZES = "magi_loop_sizes"  # an attribute of the error that stops the trace
_NUMBERS = (variables.ConstantVariable, variables.SymNodeVariable)


class Known(NamedTuple):
    """Hints, from earlier traces and the user's settings, of which loops depend on sizes that vary."""

    lines: Collection[tuple[str, int]]  # the file and line of each loop that another trace has left to Python
    varying: Collection[int]  # the sizes that gave those loops their counts
    named: Collection[int]  # the sizes of the dims that the user asked to be dynamic


class _Count(NamedTuple):
    """An int that was computed from tensor sizes, or such a length of an iterable, with the sizes it depends on."""

    number: int
    sizes: frozenset[int]
    is_dynamic: bool


@dataclasses.dataclass(eq=False)
class _Loop:
    iterator: Any
    count: _Count
    nodes_before: int
    first_item: Any = None  # None until the first iteration has begun


@repair(SPEED, "test_no_length_after_the_third_needs_a_trace")
def left_to_python(seen: SeenSizes, known: Known, is_part: bool) -> Patches:
    """Break the graph, during one trace, at each loop over a size that is better left to Python."""
    finder = _Finder(seen, known, is_part)
    yield OnInstruction(["LOAD_ATTR"], finder.attribute)
    yield OnInstruction(["BINARY_*"], finder.operator)
    yield OnInstruction(["GET_ITER"], finder.start)
    yield OnInstruction(["FOR_ITER"], finder.iteration)
    yield Wrap(InstructionTranslatorBase, "call_function", finder.call)


def sizes_behind(error: Exception) -> tuple[int, ...]:
    """The sizes that gave the loop its count, if the error is a graph break at a loop over a size."""
    return getattr(error, _SIZES, ())


class _Finder:
    def __init__(self, seen: SeenSizes, known: Known, is_part: bool) -> None:
        self._seen, self._known, self._is_part = seen, known, is_part
        self._followed: dict[int, tuple[Any, _Count]] = {}  # by the id of the variable
        self._loops: dict[int, _Loop] = {}  # by the id of the iterator
        self._undecided: list[_Loop] = []
        self._visits: collections.Counter[Any] = collections.Counter()  # Dynamo may start again, with a new output

    def _count_of(self, value: Any) -> _Count | None:
        """The size-dependent count that a value stands for, if any: an int's value, or else its length."""
        value = value.unwrap()
        if id(value) in self._followed:
            return self._followed[id(value)][1]
        if _is_tensor(value):
            example = value.as_proxy().node.meta["example_value"]
            is_data = example.dim() and not (issubclass(value.python_type(), nn.Parameter) or example.is_nested)
            return _as_count(example.shape[0]) if is_data else None
        if self._is_part and type(vars(value).get("source")) is source.LocalSource:
            return _as_count(_number(value))
        return None

    def _follow(self, value: Any, count: _Count | None) -> None:
        if count is not None:
            self._followed[id(value)] = value, count

    def _follow_sizes(self, result: Any) -> None:
        """Track the sizes that a tensor's attribute or method returned, or the length of a tuple of its chunks."""
        if type(result) in (variables.TupleVariable, variables.ListVariable):
            if all(map(_is_tensor, result.items)):
                self._follow(result, _as_count(len(result.items)))
        else:
            for each in result.items if type(result) is SizeVariable else [result]:
                self._follow(each, _as_count(_number(each)))

    def _follow_arithmetic(self, result: Any, operands: Sequence[Any]) -> None:
        """Track a number or a range that was computed from tracked sizes."""
        if not (counts := list(filter(None, map(self._count_of, operands)))):
            return
        is_range = type(result) is variables.RangeVariable
        found = [_as_count(_number(each)) for each in (result.items if is_range else [result])]
        if all(found):
            numbers = [each.number for each in found if each]
            sizes = frozenset(size for each in counts for size in each.sizes)
            is_dynamic = any(each.is_dynamic for each in counts)
            self._follow(result, _Count(len(range(*numbers)) if is_range else numbers[0], sizes, is_dynamic))

    def attribute(self, frame: Any, instruction: Any) -> contextlib.ExitStack | None:
        if instruction.argval != "shape":
            return None
        owner = frame.stack[-1]
        return afterwards(lambda: self._follow_sizes(frame.stack[-1]) if self._count_of(owner) else None)

    def operator(self, frame: Any, _: Any) -> contextlib.ExitStack | None:
        operands = frame.stack[-2:]
        left, right = (each.unwrap() for each in operands)
        if self._undecided and _is_module(left):  # a loop over layers has other weights in each iteration
            self._undecided = [loop for loop in self._undecided if loop.first_item is not right]
        if not (self._is_part or id(left) in self._followed or id(right) in self._followed):
            return None
        return afterwards(lambda: self._follow_arithmetic(frame.stack[-1], operands))

    def call(self, original: Any, frame: Any, function: Any, args: Any, kwargs: Any) -> Any:
        outcome = original(frame, function, args, kwargs)
        callee, result = function.realize(), frame.stack[-1].unwrap()
        builtin = vars(callee).get("fn") or vars(callee).get("value")
        if any(builtin is each for each in _KEEP_THE_COUNT):
            counts = [self._count_of(each) for each in args if _number(each) is None]
            self._follow(result, min(filter(None, counts)) if counts and all(counts) else None)
        elif not (_is_tensor(result) or isinstance(callee, BaseUserFunctionVariable)):
            if any(_is_tensor(each) and self._count_of(each) for each in (vars(callee).get("obj"), *args)):
                self._follow_sizes(result)
            else:
                self._follow_arithmetic(result, args)
        return outcome

    def start(self, frame: Any, _: Any) -> contextlib.ExitStack:
        iterable = frame.stack[-1]

        def note() -> None:
            iterator = frame.stack[-1]
            if (count := self._count_of(iterable)) is not None and count.number > 1:
                self._loops[id(iterator)] = loop = _Loop(iterator, count, len(frame.output.graph.nodes))
                self._undecided.append(loop)

        return afterwards(note)

    def iteration(self, frame: Any, instruction: Any) -> contextlib.ExitStack | None:
        """Decide whether to break at a loop, once its first iteration has been traced."""
        if (frame.f_code.co_filename, _line(frame, instruction)) in self._known.lines:
            return afterwards(lambda: _break_if_possible(frame, ()))
        if (loop := self._loops.get(id(frame.stack[-1]))) is None or loop not in self._undecided:
            return None
        if loop.first_item is None:
            return afterwards(lambda: setattr(loop, "first_item", frame.stack[-1]))
        self._undecided.remove(loop)
        if self._is_worth_a_break(loop, frame, instruction):
            return afterwards(lambda: _break_if_possible(frame, loop.count.sizes))
        return None

    def _is_worth_a_break(self, loop: _Loop, frame: Any, instruction: Any) -> bool:
        if not (nodes := len(frame.output.graph.nodes) - loop.nodes_before):
            return False
        site = f"loop {frame.f_code.co_name}+{_line(frame, instruction) - frame.f_code.co_firstlineno}"
        self._visits[id(frame.output), site] += 1
        if self._seen.has_changed(f"{site}, visit {self._visits[id(frame.output), site]}", loop.count.number):
            return True
        open_loops = (self._loops.get(id(value)) for each in _frames(frame) for value in each.stack)
        count = math.prod(each.count.number for each in open_loops if each is not None)
        is_long = (count > _SHORT_COUNT or loop.count.is_dynamic) and count * nodes > _MANY_NODES
        is_named = loop.count.is_dynamic and not loop.count.sizes.isdisjoint(self._known.named)
        return is_long or is_named or not loop.count.sizes.isdisjoint(self._known.varying)


def _number(value: Any) -> Any:
    """The int or the symbol that a variable stands for, or None."""
    value = value.unwrap()
    if not issubclass(type(value), _NUMBERS):
        return None
    number = value.sym_num if type(value) is variables.SymNodeVariable else value.value
    return number if type(number) in (int, torch.SymInt) else None


def _as_count(number: Any) -> _Count | None:
    if not isinstance(number, torch.SymInt):
        return None if number is None else _Count(number, frozenset([number]), False)
    return _Count(hint := int(number.node.hint), frozenset([hint]), True) if number.node.has_hint() else None


def _is_tensor(value: Any) -> bool:
    return issubclass(type(value), variables.VariableTracker) and issubclass(
        type(value.unwrap()), variables.TensorVariable
    )


def _is_module(value: Any) -> bool:
    """Whether the variable holds a module. A lazy one is only peeked at, since reading its type would guard it."""
    held = vars(value).get("value") if value.is_realized() else value.peek_value()
    return issubclass(type(held), nn.Module)


def _line(frame: Any, instruction: Any) -> int:
    return int(getattr(instruction.positions, "lineno", None) or instruction.starts_line or frame.lineno)


def _frames(frame: Any) -> Iterator[Any]:
    """The frame and its callers, up to the function that is being compiled."""
    while frame.parent is not None:
        yield frame
        frame = frame.parent


def _break_if_possible(frame: Any, sizes: Collection[int]) -> None:
    """Break at the loop, unless a function on the stack cannot be split and so would run wholly in Python."""
    is_nested = frame.output.current_tracer.parent is not None or state.is_transforming()
    if not (is_nested or is_versioned_file(frame.f_code.co_filename)) and all(map(_can_be_split, _frames(frame))):
        try:
            break_graph(frames.SIZE_LOOP, "Python runs the loop, and one compile of its body serves every count.")
        except Exception as error:
            setattr(error, _SIZES, tuple(size for size in sizes if size > 1))
            raise


def _can_be_split(frame: Any) -> bool:
    code = frame.f_code
    is_called = frame.parent.current_instruction.opname.startswith("CALL") and code.co_name != "__init__"
    if frames.suspends(code) or not is_called:
        return False
    if is_versioned_file(code.co_filename):
        is_wrapper = frame.f_globals.get("__package__") == "magi_compiler.frontend"
        return is_wrapper or frames.treatment_of_torchs(code) is not frames.Treatment.CALL
    return bool(linecache.getline(code.co_filename, code.co_firstlineno, frame.f_globals))
