"""Joining the plans (`plan.py`) of a graph's compiled pieces into one, for the C++ runner or for CUDA graphs.

The glue is the script that calls the pieces. A piece's steps are copied in place of each of its calls there, and
arithmetic on sizes becomes registers. A small value that only passes between such pieces moves to the arena, the call's
scratch memory. Each run of other instructions, such as a user's op, becomes one step that calls Python.
"""

import ast
import types
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from typing import Any

from magi_compiler import tensors
from magi_compiler._torch import cuda_launch, generated
from magi_compiler.runtime import plan, plan_memory, plan_runner
from magi_compiler.runtime.functions import instantiate
from magi_compiler.runtime.integers import Integers, NotARegister
from magi_compiler.runtime.plan import Plan, Step, Storage, Value
from magi_compiler.runtime.plan_runner import Callee, LoadedPlan
from magi_compiler.runtime.script import (
    CONFORM,
    CallFunction,
    CallPiece,
    Enter,
    Evaluate,
    Free,
    Group,
    Instruction,
    Leave,
    Operand,
    Return,
    Script,
    defined_by,
    function_source,
    last_uses,
    used_by,
)

# A value between pieces of this size is still a tensor, so that results and ops' operands can reuse its memory.
_TENSOR_BYTES = 2**20

PlanOf = Callable[[CallPiece], LoadedPlan | None]  # gives None for a piece that must be called


def join(
    script: Script, scope: dict[str, Any], inputs: Sequence[Any], plan_of: PlanOf
) -> tuple[LoadedPlan, list[int]] | None:
    """Merge the plans of all the subgraphs that a script calls into one. Returns None if none can be merged.

    The second result lists the registers that must be 0 in a call for the plan to be valid. `scope` has the script's
    globals. `inputs` are those of one call, and show which inputs are integers.
    """
    result = script.instructions[-1].args[0]
    if not (isinstance(result, Group) and result.kind == "tuple"):
        return None
    joiner = _Joiner(script, scope, inputs, plan_of)
    for position, instruction in enumerate(script.instructions[:-1]):
        joiner.add(position, instruction)
    return joiner.finish(result)


class _Joiner:
    """Builds the joined plan. In here, `number` identifies a value of the script, and `Value` is one of the plan."""

    def __init__(self, script: Script, scope: dict[str, Any], inputs: Sequence[Any], plan_of: PlanOf) -> None:
        self._plan_of = plan_of
        self.script, self.scope, self.last_uses = script, scope, last_uses(script.instructions)
        self.integer_inputs = {position for position, each in enumerate(inputs) if type(each) is int}
        self.integers = Integers()
        self.zero = self.integers.constant(0)
        self.zeros: list[int] = []
        self.storages: list[Storage] = []
        self.values: list[Value] = []
        self.steps: list[tuple[Step, Callee]] = []
        self.bound = {number: self._new_object() for number in range(script.inputs)}
        self.constants: list[Any] = []
        self.first_constants: dict[int, int] = {}  # the storage of each distinct piece's first, by the id of its plan
        calls = (each for each in script.instructions if isinstance(each, CallPiece))
        for loaded in filter(None, map(self._plan_of, calls)):
            if id(loaded) not in self.first_constants:
                self.first_constants[id(loaded)] = len(self.storages)
                self.constants += loaded.constants
                self.storages += [Storage(None, self.zero)] * len(loaded.constants)
        self.inlined: list[LoadedPlan] = []
        self.arena_sizes: list[int] = []  # registers. The pieces' own buffers all share the start of the arena
        self.pending: list[Instruction] = []  # those that the next Python step will run
        self.depth = 0  # of `with` blocks, which stay whole in Python
        self.written: dict[int, dict[int, None]] = {}  # the storages whose versions go up before a step, by its index
        self.after_python = 0  # the index of the step after the last that may run a user's code
        self.kept: set[int] = set()  # the storages that a user's code has been given, or has returned
        self.aligned: set[int] = set()  # the storages that pieces take to be aligned

    def add(self, position: int, instruction: Instruction) -> None:
        if not self.depth:
            with suppress(NotARegister):
                if self._add_natively(position, instruction):
                    return
        self.depth += isinstance(instruction, Enter) - isinstance(instruction, Leave)
        if self.pending or not isinstance(instruction, Free):
            self.pending.append(instruction)

    def _add_natively(self, position: int, instruction: Instruction) -> bool:
        match instruction:
            case Evaluate(int(result), template, (_, *symbols)):
                registers = {f"n{at}": self._register(each) for at, each in enumerate(symbols)}
                tree = ast.parse(template.format("math", *registers), mode="eval").body
                self.bound[result] = Value(plan.INTEGER, 0, self.integers.of_expression(tree, registers.get))
                return True
            case CallFunction(int(result), name, (int(number), sizes, strides, dtype, _)):
                is_check = self.script.names[name] == CONFORM and self.last_uses[number] == position
                if is_check and self._has_layout(number, sizes, strides, dtype):
                    self.bound[result] = self.bound[number]
                    return True
            case CallPiece() if (loaded := self._plan_of(instruction)) is not None:
                return self._inline(position, instruction, loaded)
        return False

    # Integers

    def _register(self, operand: Operand) -> int:
        if isinstance(operand, str) and operand.removeprefix("-").isdecimal():
            return self.integers.constant(int(operand))
        if isinstance(operand, int) and operand in self.integer_inputs:
            return self.integers.input(operand)
        if isinstance(operand, int) and operand in self.bound and self.bound[operand].kind == plan.INTEGER:
            return self.bound[operand].number
        raise NotARegister

    def _registers(self, sizes: Operand) -> list[int]:
        items = sizes.items if isinstance(sizes, Group) else map(str, ast.literal_eval(str(sizes)))
        return list(map(self._register, items))

    def _has_layout(self, number: int, sizes: Operand, strides: Operand, dtype: Operand) -> bool:
        """Whether a subgraph's output has this layout. Symbolic comparisons go to `zeros`, for each call to test."""
        if (value := self.bound.get(number)) is None or value.kind < plan.WHOLE:
            return False
        storage, integers = self.storages[value.storage], self.integers
        wanted_sizes, wanted_strides = self._registers(sizes), self._registers(strides)
        is_described = value.kind == plan.VIEW or storage.layout >= 0 or bool(value.sizes)
        if not is_described or dtype != f"torch.{storage.dtype}" or len(wanted_sizes) != len(value.sizes):
            return False
        gaps = list(map(integers.difference, value.sizes, wanted_sizes))
        for size, stride, wanted in zip(value.sizes, value.strides, wanted_strides, strict=True):
            steps = integers.apply(plan.MAXIMUM, integers.difference(size, integers.constant(1)), self.zero)
            gaps.append(integers.apply(plan.MULTIPLY, steps, integers.difference(stride, wanted)))
        gaps = [gap for gap in gaps if gap != self.zero]
        if any(map(integers.is_constant, gaps)):
            return False
        self.zeros += gaps
        return True

    # Pieces

    def _inline(self, position: int, call: CallPiece, loaded: LoadedPlan) -> bool:
        """Copy a subgraph's steps into the plan. False if it must be called instead, as when it returns an input."""
        piece, (*steps, last) = loaded.plan, loaded.plan.steps
        outputs = [piece.values[index] for index in last.operands]
        if any(each.kind == plan.WHOLE and each.storage < piece.inputs for each in outputs):
            return False
        unaligned = [at for at in loaded.aligned if not self._is_aligned(call.args[at])]
        if set(unaligned) & set(loaded.written):
            return False
        registers = self.integers.copy_of(piece.integers, lambda at: self._register(call.args[at]))
        literals = {each: self._register(each) for each in call.args if not isinstance(each, int)}
        self._call_python(position)
        given = [
            self.bound[each] if isinstance(each, int) else Value(plan.INTEGER, 0, literals[each]) for each in call.args
        ]
        self.aligned.update(given[at].storage for at in loaded.aligned if at not in unaligned)
        for at in unaligned:
            before, given[at] = self._indices([given[at]]), self._new_object()
            self._add_step(Step(plan.GLUE, before, self._indices([given[at]]), keeps=True), (_aligned,))
        first = len(self.values)
        targets = self._copy_storages(loaded, given, registers, first)
        self.values += [self._copy_value(each, targets, registers) for each in piece.values]
        self._note_written(given[at].storage for at in loaded.written)
        for step, callee in zip(steps, loaded.callees, strict=False):
            operands, results = [first + each for each in step.operands], [first + each for each in step.results]
            varying = [registers[each] for each in step.varying]
            if step.kind != plan.KERNEL:
                callee = (plan_runner.within(loaded.contexts, callee[0]), *callee[1:])
            self._add_step(Step(step.kind, operands, results, varying=varying, keeps=step.keeps), callee)
        self.bound.update(zip(call.results, (self.values[first + index] for index in last.operands), strict=True))
        if piece.arena_bytes >= 0:
            self.arena_sizes.append(registers[piece.arena_bytes])
        self.inlined.append(loaded)
        return True

    def _is_aligned(self, number: Any) -> bool:
        """Whether a tensor is known to be aligned: it is at offset 0 of a storage that user code has not seen.

        The graph's own inputs count as aligned, since the caller of the plan checks them.
        """
        value = self.bound.get(number)
        return value is not None and value.number == self.zero and value.storage not in self.kept

    def _copy_storages(self, loaded: LoadedPlan, given: list[Value], registers: list[int], first: int) -> list[Value]:
        """Add a subgraph's storages to the joined plan, and return the value that stands for each.

        `first` is the index that the subgraph's first value will have in the joined plan.
        """
        start = self.first_constants[id(loaded)]
        targets = given + [Value(plan.WHOLE, start + at, self.zero) for at in range(len(loaded.constants))]
        for inner, target in zip(loaded.plan.storages, targets, strict=False):
            if inner.dtype and (outer := self.storages[target.storage]).layout < 0:
                size = self.integers.larger(outer.bytes, registers[inner.bytes])
                self.storages[target.storage] = Storage(inner.dtype, size)
        for inner in loaded.plan.storages[len(targets) :]:
            targets.append(Value(plan.WHOLE, len(self.storages), self.zero))
            place = registers[inner.place] if inner.place >= 0 else -1
            layout = first + inner.layout if inner.layout >= 0 else -1
            self.storages.append(Storage(inner.dtype, registers[inner.bytes], place, layout, inner.device))
        return targets

    def _copy_value(self, value: Value, targets: list[Value], registers: list[int]) -> Value:
        if value.kind < plan.WHOLE:
            return Value(value.kind, 0, registers[value.number])
        target = targets[value.storage]
        if value.kind == plan.WHOLE and not value.sizes:
            return target
        offset = self.integers.apply(plan.ADD, target.number, registers[value.number])
        sizes, strides = [registers[each] for each in value.sizes], [registers[each] for each in value.strides]
        return Value(max(value.kind, target.kind), target.storage, offset, sizes, strides)

    def _note_written(self, storages: Iterable[int]) -> None:
        """Have the runner bump these storages' version counters, so that the next Python step sees the writes."""
        for storage in storages:
            if self.storages[storage].layout < 0 or storage in self.kept:  # no Python code has seen the other buffers
                self.written.setdefault(self.after_python, {})[storage] = None

    # Python steps

    def _new_object(self) -> Value:
        self.storages.append(Storage(None, self.zero))
        return Value(plan.WHOLE, len(self.storages) - 1, self.zero)

    def _indices(self, values: Iterable[Value]) -> range:
        first = len(self.values)
        self.values += values
        return range(first, len(self.values))

    def _add_step(self, step: Step, callee: Callee) -> None:
        self.steps.append((step, callee))
        if step.keeps:
            self.kept.update(self.values[index].storage for index in (*step.operands, *step.results))
        if step.kind in (plan.PYTHON, plan.GLUE):
            self.after_python = len(self.steps)

    def _call_python(self, position: int, result: Group | None = None) -> list[Value]:
        """Add one step that runs the pending instructions in Python, and return the step's results.

        Those are the items of `result` if it is given, and otherwise the values still needed from `position` on.
        """
        pending, self.pending = self.pending, []
        if not pending and result is None:
            return []
        defined = dict.fromkeys(number for each in pending for number in defined_by(each))
        used = (used_by(each) for each in (*pending, Return([result or "None"])) if not isinstance(each, Free))
        taken = dict.fromkeys(number for numbers in used for number in numbers if number not in defined)
        # A view gets a new object at each use, so later steps must be given the one that this step has seen.
        views = [number for number in taken if self.bound[number].kind == plan.VIEW]
        live = [number for number in (*defined, *views) if self.last_uses.get(number, -1) >= position]
        returned = result or Group("tuple", live)
        body = [*_freeing_only({*taken, *defined}, pending), Return([returned])]
        code = instantiate(function_source(taken, body, takes_list=True), {}).__code__
        operands = self._indices([self.bound[number] for number in taken])
        results = [self._new_object() for _ in returned.items]
        self._add_step(
            Step(plan.GLUE, operands, self._indices(results), keeps=True), (types.FunctionType(code, self.scope),)
        )
        if result is None:
            self.bound.update(zip(live, results, strict=True))
        return results

    # The end

    def finish(self, result: Group) -> tuple[LoadedPlan, list[int]] | None:
        if not self.inlined:
            return None
        end, numbers = len(self.script.instructions) - 1, [each for each in result.items if isinstance(each, int)]
        if self.depth or len(set(numbers)) < len(result.items):
            outputs = self._call_python(end, result)
        else:
            self._call_python(end)
            outputs = [self.bound[number] for number in numbers]
        self._add_step(Step(plan.RETURN, self._indices(outputs), keeps=True), (None,))
        for index, storages in sorted(self.written.items(), reverse=True):
            operands = self._indices(Value(plan.WHOLE, storage, self.zero) for storage in storages)
            self.steps.insert(index, (Step(plan.GLUE, operands), (_count_writes,)))
        steps, callees = zip(*self.steps, strict=True)
        draft = Plan(self.script.inputs, (), (), self.storages, self.values, steps, -1)
        joined = plan_memory.place_buffers(draft, self.integers, self.arena_sizes, _TENSOR_BYTES)
        aligned = sorted(each for each in self.aligned if each < self.script.inputs)
        loaded = LoadedPlan(joined, tuple(self.constants), callees, self.inlined[0].empty, aligned=aligned)
        return loaded, list(set(self.zeros))


def _freeing_only(numbers: set[int], instructions: Sequence[Instruction]) -> Iterable[Instruction]:
    """Yield the instructions, with each `Free` limited to the values in `numbers`. The runner frees the others."""
    for each in instructions:
        if not isinstance(each, Free):
            yield each
        elif freed := [number for number in each.args if number in numbers]:
            yield Free(freed)


def _aligned(args: list[Any]) -> tuple[Any]:
    """Return the one tensor in `args`, copied if its address is not aligned as GPU kernels require."""
    if not (tensor := args[0]).data_ptr() % cuda_launch.ALIGNMENT:
        return (tensor,)
    return (tensors.flat(tensor.detach()).clone().as_strided(tensor.shape, tensor.stride()),)


def _count_writes(written: list[Any]) -> tuple[()]:
    generated.increment_version(written)
    return ()
