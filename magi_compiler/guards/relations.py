"""Guards for what Dynamo leaves unguarded, made from the notes that `_torch/notes.py` took during the trace.

Most concern how objects relate: which are one and which are two, and in what order a container holds them.
"""

import collections
import dis
import enum
import inspect
import types
from collections.abc import Callable, Iterable
from typing import Any

import torch

from magi_compiler._torch.guards import Guard, Untranslatable, is_module_plumbing
from magi_compiler.fingerprint.digests import is_versioned_module
from magi_compiler.fingerprint.literals import try_source
from magi_compiler.guards.steps import Step
from magi_compiler.guards.tree import Place, Places

# Other guards already tell these apart, or Python makes them anew on each access.
_NO_IDENTITY = (torch.Tensor, type, types.ModuleType, enum.Enum, types.MethodType, types.BuiltinFunctionType, tuple)


class Relations:
    def __init__(self, places: Places, find: Callable[[Any], Place], bytecode: types.CodeType) -> None:
        """`find` gives the place of one of Dynamo's sources. `bytecode` is what Dynamo wrote around the graph."""
        self._places, self._find = places, find
        self._constants = " ".join(try_source(each) or "" for each in bytecode.co_consts)
        self._same: dict[tuple[Place, Place], None] = {}
        self._distinct: dict[tuple[Place, Place], None] = {}
        self._written: dict[Place, None] = {}
        self._addressed: dict[Place, None] = {}
        self._class_tests: dict[tuple[str, Place, Place], bool] = {}

    def add(self, note: Guard) -> None:
        """Dynamo makes some sources that lead nowhere, for values that it never guards. A note on one says nothing."""
        try:
            place = self._find(note.source)
        except Untranslatable:
            return
        if not place.is_internal:
            try:
                getattr(self, f"_on_{note.options['what']}")(place, note.options)
            except Untranslatable as error:
                self._places.obstacles.append(f"a guard cannot be written down ({error})")

    def same_object(self, one: Place, other: Place) -> None:
        if one.is_internal or other.is_internal or isinstance(one.value, types.MethodType):
            self._places.pin(one)
            self._places.pin(other)
        elif one is not other:
            self._same[_kept(one), _kept(other)] = None

    def _on_same(self, place: Place, note: dict[str, Any]) -> None:
        if (first := self._find(note["first"])).value is place.value:
            self.same_object(place, first)

    def _on_called(self, place: Place, note: dict[str, Any]) -> None:
        """The trace used this very function or class, without looking into it."""
        value = place.value
        if value is note["value"]:
            if isinstance(value, types.FunctionType) and not value.__closure__:
                self._places.pin_function(place)
            elif self._places.can_describe(value):
                self._places.pin(place)

    def _on_method(self, place: Place, note: dict[str, Any]) -> None:
        if isinstance(place.value, types.MethodType) and place.value.__self__ is note["value"].__self__:
            self._places.pin_function(self._places.load(place, "attr", "__func__"))
            self._places.type_of(owner := self._places.load(place, "attr", "__self__"))
            if isinstance(owner.value, torch.inference_mode | torch.set_grad_enabled):
                self._places.load(owner, "attr", "mode").check("equals", repr(owner.value.mode))

    def _on_written(self, place: Place, note: dict[str, Any]) -> None:
        if _has_identity(place.value):
            self._written[_kept(place)] = None
        _guard_keys(place)  # Dynamo replays some writes by filling the dict again, with the keys that it had then

    def _on_key(self, place: Place, note: dict[str, Any]) -> None:
        if type(place.value).__hash__ is object.__hash__ and _has_identity(place.value):
            self._addressed[_kept(place)] = None

    def _on_compared(self, place: Place, note: dict[str, Any]) -> None:
        other = self._find(note["other"])
        if type(place.value) is type(other.value) and _has_identity(place.value) and not other.is_internal:
            if place.value is other.value:
                self.same_object(place, other)
            else:
                self._distinct[_kept(place), _kept(other)] = None

    def _on_address(self, place: Place, note: dict[str, Any]) -> None:
        if str(note["number"]) in self._constants:  # it is returned, or stored in something that outlives the call
            self._places.pin_address(place)
        elif _has_identity(place.value):
            self._addressed[_kept(place)] = None

    def _on_escaped(self, place: Place, note: dict[str, Any]) -> None:
        self._places.pin_address(place)

    def _on_salted(self, place: Place, note: dict[str, Any]) -> None:
        self._places.obstacles.append("it uses the hash of a string, which differs between processes")

    def _on_iterated(self, place: Place, note: dict[str, Any]) -> None:
        if isinstance(place.value, set | frozenset) and (source := try_source(tuple(place.value))) is not None:
            self._places.load(place, "members").check("equals", source)
        _guard_keys(place)

    def _on_subclass(self, _: Place, note: dict[str, Any]) -> None:
        """A class can be registered with an abstract base class at any time."""
        tested, base = note["tested"], note["base"]
        if tested is not type(None) and not (is_versioned_module(tested.__module__) and _is_versioned(base)):
            key = ("issubclass", _kept(self._places.class_place(tested)), _kept(self._places.class_place(base)))
            self._class_tests[key] = issubclass(tested, base)

    def _on_instance(self, place: Place, note: dict[str, Any]) -> None:
        if not _is_versioned(base := note["base"]):
            key = ("isinstance", _kept(place), _kept(self._places.class_place(base)))
            self._class_tests[key] = isinstance(place.value, base)

    def steps(self) -> list[Step]:
        """Call this once the places have their registers."""
        same = dict(self._same)
        groups = [([one], [other]) for one, other in self._distinct] + [(list(self._addressed), [])]
        if self._written:
            kinds = {type(place.value) for place in self._written}
            alike = [each for each in self._places.used() if type(each.value) in kinds]
            groups.append((list(self._written), [each for each in alike if not is_module_plumbing(each.label)]))
        steps: list[Step] = []
        for own, others in groups:
            first: dict[int, Place] = {}
            for place in (*own, *others):
                if first.setdefault(id(place.value), place) is not place and first[id(place.value)] in own:
                    same[place, first[id(place.value)]] = None
            apart = [first[key] for key in dict.fromkeys(id(place.value) for place in own)]
            rest = [place for place in others if first[id(place.value)] not in own]
            if apart and len(apart) + len(rest) > 1:
                steps.append(["distinct", 0, [[each.register for each in apart], [each.register for each in rest]]])
        steps += [["same_as", one.register, other.register] for one, other in same]
        for (test, place, base), expected in self._class_tests.items():
            steps.append(["class_test", place.register, [test, base.register, expected]])
        return steps


def _kept(place: Place) -> Place:
    if place.is_internal:
        raise Untranslatable(f"{place.label}, which is inside the compiler")
    place.check("keep")
    return place


def _guard_keys(place: Place) -> None:
    if type(place.value) in (dict, collections.OrderedDict) and not place.checks_kind("scope"):
        if (source := try_source(tuple(place.value))) is not None and not is_module_plumbing(place.label):
            place.check("keys", [source, True])


def _is_versioned(kind: type) -> bool:
    return is_versioned_module(kind.__module__)


def _has_identity(value: Any) -> bool:
    is_mutable = isinstance(value, list | dict | set | collections.deque)
    return is_mutable or (not isinstance(value, _NO_IDENTITY) and try_source(value) is None)


def sees_keyword_order(traced: Iterable[types.CodeType]) -> bool:
    """Whether any function does more with its `**kwargs` than look up single keys or pass them on."""
    for code in set(traced):
        if code.co_flags & inspect.CO_VARKEYWORDS:
            name = code.co_varnames[
                code.co_argcount + code.co_kwonlyargcount + bool(code.co_flags & inspect.CO_VARARGS)
            ]
            steps = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
            uses = (index for index, step in enumerate(steps) if _loads(step, name))
            if name in code.co_cellvars or not all(_ignores_order(steps[index:][:3], name) for index in uses):
                return True
    return False


def _loads(step: dis.Instruction, name: str) -> bool:
    """From Python 3.13, one instruction may load two variables."""
    return "LOAD_FAST" in step.opname and name in (step.argval if isinstance(step.argval, tuple) else [step.argval])


def _ignores_order(steps: list[dis.Instruction], name: str) -> bool:
    """`steps` are the load of the variable and the instructions that follow it."""
    load, use, last = steps[0], steps[1], steps[-1]
    if isinstance(load.argval, tuple) and load.argval[0] == name:
        return False
    if use.opname == "LOAD_CONST":
        return last.opname == "BINARY_SUBSCR" or last.argrepr == "[]"
    if use.opname in ("LOAD_ATTR", "LOAD_METHOD"):
        return use.argval in ("get", "pop", "setdefault")
    return use.opname in ("DICT_MERGE", "CONTAINS_OP", "TO_BOOL") or use.opname.endswith(("_IF_FALSE", "_IF_TRUE"))
