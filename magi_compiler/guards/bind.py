"""Binding a program's stored guards to the objects of one call.

A step is [kind, register, operand]. The kinds in `loads` fill the next register; each other kind is a method of
`_Binder`. Binding checks every step against its description, so it works across processes and can say what differs.
It yields instructions that check the same by identity, which is what later calls run.
"""

import collections
import copy
import enum
import functools
import importlib
import math
import operator
import re
import sys
import types
import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from magi_compiler import tensors
from magi_compiler._torch import distributed, library, state
from magi_compiler.errors import Malformed
from magi_compiler.fingerprint import literals
from magi_compiler.fingerprint.contents import contents
from magi_compiler.fingerprint.digests import is_versioned_module
from magi_compiler.fingerprint.identity import describe, describe_scope, own_bases
from magi_compiler.fingerprint.references import BACKWARD, reference_to
from magi_compiler.guards import accessors, tensor_checks
from magi_compiler.guards.checker import ABSENCE, Instruction, Op, compiled
from magi_compiler.guards.steps import Guards

_NOT_IMPORTED = object()
_PERMANENT = (type, types.CodeType, types.ModuleType, types.BuiltinFunctionType, enum.Enum)
SHAPE_NAMES = {"math": math, "torch": torch, "inf": math.inf}


class Mismatch(Exception):
    """A guard does not hold. `progress` ranks programs by how near they came."""

    def __init__(self, progress: int, reason: str) -> None:
        super().__init__(reason)
        self.progress = progress
        self.reason = reason


@dataclass
class Binding:
    instructions: list[Instruction]
    objects: dict[int, Any]  # what each identity slot of the program stands for here
    values: list[Any]  # what each register held


def bind(guards: Guards, roots: Sequence[Any], dependencies: Mapping[str, str]) -> Binding:
    binder = _Binder(guards, roots, dependencies)
    binder.run()
    if binder.not_imported:
        # The traced code imports these as it runs. Everything else matches, so an eager call would import them too.
        for name in binder.not_imported:
            try:
                importlib.import_module(name)
            except ImportError:
                raise Mismatch(len(guards.steps), f"module {name}: cannot be imported") from None
        return bind(guards, roots, dependencies)
    return Binding(binder.instructions, binder.objects, binder.values)


def show(value: Any) -> str:
    text = literals.try_source(value) or describe(value) or f"a {type(value).__name__}"
    return text if len(text) <= 120 else f"{text[:117]}..."


def _keys(mapping: Any) -> tuple[Any, ...]:
    if isinstance(mapping, collections.OrderedDict):
        return tuple(collections.OrderedDict.keys(mapping))
    return tuple(dict.keys(mapping) if isinstance(mapping, dict) else mapping)


class _Binder:
    def __init__(self, guards: Guards, roots: Sequence[Any], dependencies: Mapping[str, str]) -> None:
        self.guards = guards
        self.dependencies = dependencies
        self.values = list(roots)
        self.instructions: list[Instruction] = []
        self.objects: dict[int, Any] = {}
        self.slots: dict[int, int] = {}
        self.counted: set[type] = set()
        self.tensors: dict[int, list[Any]] = {}
        self.not_imported: list[str] = []
        self.position = 0
        self.resized: Mismatch | None = None

    def run(self) -> None:
        if len(self.values) != len(self.guards.roots):
            raise Mismatch(0, "the function's parameters changed")
        for position, (kind, register, operand) in enumerate(self.guards.steps):
            self.position, value = position, self.values[register]
            if kind in accessors.KINDS:
                self.values.append(self._load(kind, register, value, operand))
            elif value is not _NOT_IMPORTED:
                if (check := getattr(self, f"check_{kind}", None)) is None:
                    raise Malformed
                check(register, value, operand)

    def _load(self, kind: str, register: int, base: Any, operand: Any) -> Any:
        if kind == "module":
            module = sys.modules.get(operand, _NOT_IMPORTED)
            if module is _NOT_IMPORTED:
                self.not_imported.append(operand)
            self.emit(Op.CONST, 0, module)
            return module
        if base is _NOT_IMPORTED:
            return base
        op, operand = accessors.lower(kind, operand, base)
        self.emit(op, register, operand)
        try:
            return accessors.perform(op, operand, base)
        except ABSENCE:
            raise Mismatch(self.position, f"{self.name(len(self.values))}: present -> absent") from None

    def emit(self, op: Op, register: int, operand: Any) -> None:
        self.instructions.append((op, register, operand))

    def emit_call(self, predicate: Callable[..., Any], *registers: int) -> None:
        self.emit(Op.CALL, 0, (predicate, registers))

    def name(self, register: int) -> str:
        return accessors.spell(register, self.guards.roots, self.guards.steps)

    def changed(self, register: int, old: Any, new: Any, pattern: str = "{}") -> Mismatch:
        return Mismatch(self.position, f"{pattern.format(self.name(register))}: {old} -> {new}")

    def available(self, registers: Sequence[int]) -> bool:
        return all(self.values[register] is not _NOT_IMPORTED for register in registers)

    def _fill_slot(self, register: int, value: Any, operand: list[Any], describer: Any, pattern: str = "{}") -> None:
        """Objects that were one in the trace must be one now, and two must be two, even if they look alike."""
        slot, expected = operand
        if slot in self.objects and self.objects[slot] is value:
            return
        if (found := describer(value)) != expected:
            raise self.changed(register, expected, found or show(value), pattern)
        if slot in self.objects or id(value) in self.slots:
            raise self.changed(register, expected, "another object like it", pattern)
        self.objects[slot], self.slots[id(value)] = value, slot
        if isinstance(value, type):  # a class that gains a member is described again
            for base in set(own_bases(value)) - self.counted:
                self.counted.add(base)
                self.emit(Op.PROBE, 0, (vars(base).__len__, len(vars(base))))

    def _emit_identity(self, register: int, value: Any) -> None:
        is_torchs = (
            isinstance(value, types.FunctionType) and reference_to(value) and is_versioned_module(value.__module__)
        )
        if is_torchs or isinstance(value, _PERMANENT) or not type(value).__weakrefoffset__:
            self.emit(Op.IS, register, value)
        else:  # a guard must not keep a model alive
            alive = weakref.ref(value)
            self.emit_call(lambda found: found is alive() and found is not None, register)

    def check_state(self, register: int, value: Any, expected: dict[str, Any]) -> None:
        for name, found in state.describe_state().items():
            if found != expected.get(name):
                raise Mismatch(self.position, f"{name}: {expected.get(name)} -> {found}")
        self.emit_call(state.state_checker())
        for probe in [*state.PROBES.values(), *([state.function_modes] if expected["function modes"] else [])]:
            self.emit(Op.PROBE, 0, (probe, probe()))
        for setting in state.dynamo_setting_probes():  # they are in the key, so the program was traced with them
            self.emit(Op.PROBE, 0, setting)

    def check_gpu(self, register: int, value: Any, operand: list[Any]) -> None:
        index, expected = operand
        if (found := state.describe_gpu(index)) != expected:
            raise Mismatch(self.position, f"GPU {index}: {expected} -> {found}")

    def check_dependency(self, register: int, value: Any, operand: list[str]) -> None:
        name, expected = operand
        if self.not_imported:  # such a module may register the op
            return
        if self.dependencies[name] != expected:
            raise Mismatch(
                self.position, f"{name}: its declaration, its fake or backward function, or their code changed"
            )
        if "::" in name and not name.startswith(BACKWARD):
            self.emit(Op.PROBE, 0, (functools.partial(library.registration, name), library.registration(name)))

    def check_identity(self, register: int, value: Any, operand: list[Any]) -> None:
        self._fill_slot(register, value, operand, describe)
        self._emit_identity(register, value)

    def check_scope(self, register: int, value: Any, operand: list[Any]) -> None:
        self._fill_slot(register, value, operand, describe_scope)
        self.emit(Op.IS, register, value)

    def check_type_is(self, register: int, value: Any, operand: list[Any]) -> None:
        self._fill_slot(register, type(value), operand, describe, "type({})")
        self.emit(Op.TYPE_IS, register, type(value))

    def check_live_identity(self, register: int, value: Any, index: int) -> None:
        if self.guards.live[index]() is not value or value is None:
            raise self.changed(register, "one object", "another")
        self._emit_identity(register, value)

    def check_live_predicate(self, register: int, value: Any, index: int) -> None:
        """Dynamo's own checker, for the guards that have no step."""
        if reason := self.guards.live[index].explain(*self.values[: len(self.guards.roots)]):
            raise Mismatch(self.position, reason)
        self.emit_call(self.guards.live[index], *range(len(self.guards.roots)))

    def check_equals(self, register: int, value: Any, source: str) -> None:
        expected = literals.from_source(source)
        if not literals.same_value(value, expected):
            raise self.changed(register, show(expected), show(value))
        if value is None or type(value) is bool:
            self.emit(Op.IS, register, value)
        else:  # the live value, where it is immutable, passes on identity alone
            self.emit(Op.SAME_VALUE, register, value if type(value) in (int, float, str) else expected)

    def check_contents(self, register: int, value: Any, expected: str) -> None:
        if (found := contents(value)) != expected:
            raise self.changed(register, expected, found or show(value))
        if distributed.describe(value) is None:
            twin = copy.deepcopy(value)
            self.emit_call(lambda found: found == twin or contents(found) == expected, register)
        else:  # these never change, and a guard must not keep a group alive
            bound = weakref.ref(value)
            self.emit_call(lambda found: found is bound() or contents(found) == expected, register)

    def check_not_none(self, register: int, value: Any, operand: None) -> None:
        if value is None:
            raise self.changed(register, "a value", None)
        self.emit_call(lambda found: found is not None, register)

    def check_length(self, register: int, value: Any, expected: int) -> None:
        found = len(value) if hasattr(value, "__len__") else None
        if found != expected:
            raise self.changed(register, expected, found, "len({})")
        self.emit(Op.LENGTH, register, expected)

    def check_keys(self, register: int, value: Any, operand: list[Any]) -> None:
        source, ordered = operand
        expected, found = literals.from_source(source), _keys(value) if isinstance(value, Mapping) else None
        if found is None or not (literals.same_value(found, expected) if ordered else set(found) == set(expected)):
            raise self.changed(register, show(expected), show(found), "keys of {}")
        if any(type(key) is not str for key in expected):  # 1, 1.0 and True are equal keys
            self.emit_call(lambda mapping: literals.same_value(_keys(mapping), expected), register)
            return
        if type(value) not in accessors.PLAIN_CONTAINERS:
            self.emit_call(lambda mapping: _keys(mapping) == found, register)
            return
        if ordered and len(found) > 1:
            self.emit_call(lambda mapping: tuple(mapping) == found, register)
            return
        self.emit(Op.LENGTH, register, len(found))
        for key in found:
            self.emit(Op.CONTAINS, register, key)

    def check_contains(self, register: int, value: Any, operand: list[Any]) -> None:
        key, expected = literals.from_source(operand[0]), operand[1]
        base: Any = next((kind for kind in accessors.PLAIN_CONTAINERS if isinstance(value, kind)), None)
        if base is None or base.__contains__(value, key) != expected:
            raise Mismatch(self.position, f"{operand[0]} in {self.name(register)}: {expected} -> {not expected}")
        if type(value) in accessors.PLAIN_CONTAINERS:
            self.emit(Op.CONTAINS if expected else Op.LACKS, register, key)
        else:
            self.emit_call(lambda found: base.__contains__(found, key) == expected, register)

    def check_has_member(self, register: int, value: Any, operand: list[Any]) -> None:
        key, expected = operand
        if self.available([key]) and (self.values[key] in value) != expected:
            raise Mismatch(
                self.position, f"{show(self.values[key])} in {self.name(register)}: {expected} -> {not expected}"
            )
        self.emit_call(lambda members, member: (member in members) == expected, register, key)

    def check_has_attr(self, register: int, value: Any, operand: list[Any]) -> None:
        name, expected = operand
        if hasattr(value, name) != expected:
            old, new = ("present", "absent") if expected else ("absent", "present")
            raise Mismatch(self.position, f"{self.name(register)}.{name}: {old} -> {new}")
        self.emit(Op.HAS_ATTR if expected else Op.LACKS_ATTR, register, name)

    def check_same_as(self, register: int, value: Any, other: int) -> None:
        if self.available([other]) and value is not self.values[other]:
            raise Mismatch(self.position, f"{self.name(register)} is no longer the same object as {self.name(other)}")
        self.emit(Op.SAME_AS, register, other)

    def check_distinct(self, register: int, value: Any, operand: list[list[int]]) -> None:
        """Each of the first registers holds an object that none of the others holds. The rest may share objects."""
        apart, rest = ([each for each in part if self.available([each])] for part in operand)
        first: dict[int, int] = {}
        for each in (*apart, *rest):
            if (other := first.setdefault(id(self.values[each]), each)) != each and other in apart:
                raise Mismatch(self.position, f"{self.name(each)} is now the same object as {self.name(other)}")
        count = len(apart)

        def are_distinct(*found: Any) -> bool:
            own = set(map(id, found[:count]))
            return len(own) == count and own.isdisjoint(map(id, found[count:]))

        self.emit_call(operator.is_not if count + len(rest) == 2 else are_distinct, *apart, *rest)

    def check_class_test(self, register: int, value: Any, operand: list[Any]) -> None:
        name, base, expected = operand
        test: Any = isinstance if name == "isinstance" else issubclass
        if self.available([base]) and test(value, self.values[base]) != expected:
            asked = f"{name}({self.name(register)}, {self.name(base)})"
            raise Mismatch(self.position, f"{asked}: {expected} -> {not expected}")
        self.emit_call(lambda tested, kind: test(tested, kind) == expected, register, base)

    def check_tensor(self, register: int, value: Any, expected: list[Any]) -> None:
        if difference := tensor_checks.difference(expected, value):
            suffix, old, new = difference
            mismatch = self.changed(register, old, new, "{}" + suffix)
            if suffix != ".shape":
                raise mismatch
            self.resized = self.resized or mismatch  # a program that differs in sizes alone is the nearest
        self.tensors[register] = expected

    def check_tensors(self, register: int, value: Any, operand: None) -> None:
        """All the tensors so far are distinct objects. One native call then checks that and each one's description."""
        if self.resized is not None:
            raise Mismatch(self.position, self.resized.reason)
        first: dict[int, int] = {}
        for each in self.tensors:
            if (other := first.setdefault(id(self.values[each]), each)) != each:
                raise Mismatch(self.position, f"{self.name(each)} is now the same tensor as {self.name(other)}")
        if self.tensors:
            self.emit_call(
                tensor_checks.checker([self.values[r] for r in self.tensors], self.tensors.values()), *self.tensors
            )

    def check_shapes(self, register: int, value: Any, operand: list[Any]) -> None:
        conditions, registers = operand
        if not self.available(registers):
            return
        parameters = ", ".join(f"r{each}" for each in registers)
        scope: dict[str, Any] = dict(SHAPE_NAMES)
        exec(compiled(f"def holds({parameters}): return {' and '.join(f'({c})' for c in conditions)}", "shapes"), scope)
        holds = scope.pop("holds")
        if not holds(*(self.values[each] for each in registers)):
            scope = {**scope, **{f"r{each}": self.values[each] for each in registers}}
            raise self._failed_condition(next(c for c in conditions if not eval(c, scope)), scope)
        self.emit_call(holds, *registers)

    def _failed_condition(self, condition: str, scope: dict[str, Any]) -> Mismatch:
        terms = dict.fromkeys(re.findall(r"\br\d+(?:\.\w+\(\d*\))?", condition))
        text = f"{condition} no longer holds: {', '.join(f'{term} is {eval(term, scope)}' for term in terms)}"
        return Mismatch(self.position, re.sub(r"\br(\d+)", lambda match: self.name(int(match[1])), text))

    def check_overlaps(self, register: int, value: Any, operand: list[Any]) -> None:
        registers, written, pairs = operand
        if not self.available(registers):
            return
        expected = {tuple(pair) for pair in pairs}
        for pair in expected ^ tensors.overlaps([self.values[each] for each in registers], written):
            one, other = (self.name(registers[index]) for index in pair)
            raise Mismatch(
                self.position, f"{one} and {other} {'no longer' if pair in expected else 'now'} share memory"
            )
        self.emit_call(lambda *found: tensors.overlaps(found, written) == expected, *registers)
