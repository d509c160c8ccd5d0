"""The tree of places that guards look at, and its flattening into steps."""

import builtins
import functools
import sys
import types
import weakref
from collections import OrderedDict, deque
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from magi_compiler._torch.guards import MEMBER_DICTS, Untranslatable
from magi_compiler.fingerprint.identity import describe, describe_scope, module_of_scope
from magi_compiler.fingerprint.literals import try_source
from magi_compiler.guards import accessors
from magi_compiler.guards.checker import ABSENCE
from magi_compiler.guards.steps import Step

# A warm start must not import these. What they hold is fixed by torch's version.
_COMPILER_MODULES = ("torch._dynamo", "torch._inductor")


class Place:
    def __init__(self, value: Any, label: str, is_internal: bool = False) -> None:
        self.value = value
        self.label = label
        self.is_internal = is_internal  # inside the compiler, where nothing is checked
        self.children: dict[tuple[str, Any], Place] = {}
        self.checks: dict[str, tuple[str, Any]] = {}
        self.register: int | None = None
        self.instance_dict: Place | None = None  # for a module's dict of members, the module's `__dict__`

    def check(self, kind: str, operand: Any = None) -> None:
        self.checks[f"{kind} {operand}"] = (kind, operand)

    def checks_kind(self, *kinds: str) -> bool:
        return any(kind in kinds for kind, _ in self.checks.values())

    @functools.cached_property
    def is_needed(self) -> bool:
        return bool(self.checks) or any(child.is_needed for child in self.children.values())


class Places:
    def __init__(self, names: Sequence[str], roots: Sequence[Any]) -> None:
        self.roots = [Place(value, name) for name, value in zip(names, roots, strict=True)]
        self.modules: dict[str, Place] = {}
        self.classes: dict[type, Place] = {}
        self.functions: dict[int, Place] = {}  # by the id of the function
        self.scopes: dict[int, Place] = {}
        self.slots: dict[int, int] = {}
        self.pinned_code: dict[int, types.CodeType] = {}
        self.live: list[Any] = []
        self.obstacles: list[str] = []  # why the guards cannot be stored
        self._descriptions: dict[int, tuple[Any, str | None]] = {}

    def module(self, module: types.ModuleType) -> Place:
        name = module.__name__
        if sys.modules.get(name) is not module:
            raise Untranslatable(f"the module {name}, which is not imported under its name")
        if name not in self.modules:
            self.modules[name] = Place(module, name, is_internal=name.startswith(_COMPILER_MODULES))
        return self.modules[name]

    def builtins(self) -> Place:
        return self.load(self.module(builtins), "attr", "__dict__")

    def load(self, base: Place, kind: str, operand: Any = None) -> Place:
        """Classes and modules get one place each, however many paths reach them, so their members are checked once."""
        if kind == "type":
            return self.type_of(base)
        if kind == "attr" and _is_plain_member(base.value, operand):
            member = self.load(members := self.load(base, "attr", "__dict__"), "dict_item", operand)
            member.instance_dict = members if operand in MEMBER_DICTS else None
            return member
        self._guard_way_to(base, kind, operand)
        if kind in ("item", "dict_item") and (operand := try_source(operand)) is None:
            raise Untranslatable(f"an item of {base.label} whose key is not a plain value")
        if (kind, operand) not in base.children:
            try:
                value = accessors.perform(*accessors.lower(kind, operand, base.value), base.value)
            except ABSENCE as error:
                raise Untranslatable(f"{base.label}: {error}") from None
            base.children[kind, operand] = Place(value, str(operand), base.is_internal)
        place = base.children[kind, operand]
        if isinstance(place.value, types.ModuleType) and sys.modules.get(place.value.__name__) is place.value:
            home = self.module(place.value)
            self.pin(place)
            self.pin(home)
            return home
        if isinstance(place.value, type) and not place.is_internal:
            self.pin(place)
            return self.classes.setdefault(place.value, place)
        return place

    def _guard_way_to(self, base: Place, kind: str, operand: Any) -> None:
        """Guard what Dynamo assumed when it chose to look here."""
        if base.instance_dict is not None and isinstance(operand, str) and operand.isidentifier():
            if operand not in base.instance_dict.value:  # Python would find it there before it asked the module
                base.instance_dict.check("contains", [repr(operand), False])
        elif kind in ("key_at", "value_at") and isinstance(base.value, OrderedDict) and len(base.value) > 1:
            order = self.load(base, "reordering")  # positions ignore `move_to_end`
            order.check("equals", repr(order.value))

    def class_place(self, kind: type) -> Place:
        if kind not in self.classes:
            module = sys.modules.get(kind.__module__)
            if module is None or getattr(module, kind.__name__, None) is not kind or self.module(module).is_internal:
                raise Untranslatable(f"no guard leads to the class {kind.__name__}")
            self.load(self.module(module), "attr", kind.__name__)
        return self.classes[kind]

    def used(self) -> Iterator[Place]:
        """Those that have been given a register."""
        pending = [*self.roots, *self.modules.values()]
        for place in pending:
            if place.register is not None:
                yield place
                pending += place.children.values()

    def type_of(self, place: Place) -> Place:
        kind = type(place.value)
        if place.is_internal:
            return Place(kind, kind.__name__, is_internal=True)
        place.check("type_is", self._slot(kind, self._describe(kind)))
        if kind not in self.classes:
            self.classes[kind] = place.children["type", None] = Place(kind, kind.__name__)
        return self.classes[kind]

    def pin(self, place: Place) -> None:
        """Require the very same object in this process, and its like in another."""
        value = place.value
        if place.is_internal or place.checks_kind("identity", "live_identity"):
            return
        if isinstance(value, types.MethodType):  # made anew on each access
            self.pin(self.load(place, "attr", "__func__"))
            self.pin(self.load(place, "attr", "__self__"))
        elif (description := self._describe(value)) is not None:
            place.check("identity", self._slot(value, description))
        else:
            self.pin_address(place)
        if isinstance(value, type):
            self.classes.setdefault(value, place)
        elif isinstance(value, types.CodeType):
            self.pinned_code[id(value)] = value

    def pin_address(self, place: Place) -> None:
        """Require the very same object, which ties the program to this process."""
        value = place.value
        if not place.checks_kind("live_identity"):
            self.obstacles.append(f"it depends on the identity of {place.label}, a {type(value).__qualname__}")
            self.live.append(weakref.ref(value) if type(value).__weakrefoffset__ else lambda: value)
            place.check("live_identity", len(self.live) - 1)

    def can_describe(self, value: Any) -> bool:
        return self._describe(value) is not None

    def pin_function(self, place: Place) -> None:
        """Require the same code and globals. The closure is checked where it is read, so a fresh lambda passes."""
        if not isinstance(place.value, types.FunctionType):
            self.pin(place)
            return
        self.type_of(place)
        self.pin(self.load(place, "attr", "__code__"))
        scope = self.load(place, "attr", "__globals__")
        if not place.is_internal:
            self.functions.setdefault(id(place.value), place)
            scope.check("scope", self._slot(scope.value, describe_scope(scope.value)))
            self.scopes.setdefault(id(scope.value), scope)
            if (module := module_of_scope(scope.value)) is not None and not self.module(module).is_internal:
                self.load(self.module(module), "attr", "__dict__").check(
                    "scope", self._slot(scope.value, describe_scope(scope.value))
                )

    def _describe(self, value: Any) -> str | None:
        if id(value) not in self._descriptions:
            self._descriptions[id(value)] = (value, describe(value))
        return self._descriptions[id(value)][1]

    def _slot(self, value: Any, description: str | None) -> list[Any]:
        return [self.slots.setdefault(id(value), len(self.slots)), description]


def _is_plain_member(owner: Any, name: str) -> bool:
    """Reading a module's `__dict__` is several times quicker than going through its `__getattr__` slot."""
    kind = type(owner)
    return (
        isinstance(owner, torch.nn.Module)
        and kind.__getattribute__ is object.__getattribute__
        and name in vars(owner)
        and not any(name in vars(base) for base in kind.__mro__)
    )


class Stages:
    """Flattens the tree: first the arguments, which tell variants apart soonest, then models and imported modules."""

    def __init__(self, places: Places) -> None:
        self.steps: list[Step] = []
        self._places = places
        self._registers = len(places.roots)
        self._later: deque[Place] = deque()
        for register, root in enumerate(places.roots):
            root.register = register

    def arguments(self) -> None:
        function, *arguments = self._places.roots
        self._later.append(function)
        for place in arguments:
            self._emit(place, defer_models=True)

    def rest(self) -> None:
        for place in self._later:
            self._emit(place, defer_models=False)
        for name, place in self._places.modules.items():
            if place.is_needed and not place.is_internal:
                self._load(place, "module", 0, name)
                self._emit(place, defer_models=False)

    def _load(self, place: Place, kind: str, base: int | None, operand: Any) -> None:
        self.steps.append([kind, base, operand])
        place.register, self._registers = self._registers, self._registers + 1

    def _emit(self, place: Place, defer_models: bool) -> None:
        if defer_models and isinstance(place.value, torch.nn.Module):
            self._later.append(place)
            return
        ordered = sorted(place.checks.values(), key=lambda check: check[0] != "type_is")
        self.steps += [[kind, place.register, operand] for kind, operand in ordered if kind != "keep"]
        for (kind, operand), child in place.children.items():
            if child.is_needed:
                self._load(child, kind, place.register, operand)
                self._emit(child, defer_models)
