"""The tree of nodes that guards look at, and its flattening into steps."""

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
from magi_compiler.guards.steps import GuardStep

# A warm start must not import these. What they hold is fixed by torch's version.
_COMPILER_MODULES = ("torch._dynamo", "torch._inductor")


class GuardNode:
    def __init__(self, value: Any, label: str, is_internal: bool = False) -> None:
        self.value = value
        self.label = label
        self.is_internal = is_internal  # inside the compiler, where nothing is checked
        self.children: dict[tuple[str, Any], GuardNode] = {}
        self.checks: dict[str, tuple[str, Any]] = {}
        self.register: int | None = None
        self.instance_dict: GuardNode | None = None  # for a module's dict of members, the module's `__dict__`

    def check(self, kind: str, operand: Any = None) -> None:
        self.checks[f"{kind} {operand}"] = (kind, operand)

    def checks_kind(self, *kinds: str) -> bool:
        return any(kind in kinds for kind, _ in self.checks.values())

    @functools.cached_property
    def is_needed(self) -> bool:
        return bool(self.checks) or any(child.is_needed for child in self.children.values())


class GuardTree:
    def __init__(self, names: Sequence[str], roots: Sequence[Any]) -> None:
        self.roots = [GuardNode(value, name) for name, value in zip(names, roots, strict=True)]
        self.modules: dict[str, GuardNode] = {}
        self.classes: dict[type, GuardNode] = {}
        self.functions: dict[int, GuardNode] = {}  # by the id of the function
        self.scopes: dict[int, GuardNode] = {}
        self.slots: dict[int, int] = {}
        self.pinned_code: dict[int, types.CodeType] = {}
        self.live: list[Any] = []
        self.obstacles: list[str] = []  # why the guards cannot be stored
        self._descriptions: dict[int, tuple[Any, str | None]] = {}

    def module(self, module: types.ModuleType) -> GuardNode:
        name = module.__name__
        if sys.modules.get(name) is not module:
            raise Untranslatable(f"the module {name}, which is not imported under its name")
        if name not in self.modules:
            self.modules[name] = GuardNode(module, name, is_internal=name.startswith(_COMPILER_MODULES))
        return self.modules[name]

    def builtins(self) -> GuardNode:
        return self.load(self.module(builtins), "attr", "__dict__")

    def load(self, base: GuardNode, kind: str, operand: Any = None) -> GuardNode:
        """Classes and modules get one node each, however many paths reach them, so their members are checked once."""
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
            base.children[kind, operand] = GuardNode(value, str(operand), base.is_internal)
        node = base.children[kind, operand]
        if isinstance(node.value, types.ModuleType) and sys.modules.get(node.value.__name__) is node.value:
            home = self.module(node.value)
            self.pin(node)
            self.pin(home)
            return home
        if isinstance(node.value, type) and not node.is_internal:
            self.pin(node)
            return self.classes.setdefault(node.value, node)
        return node

    def _guard_way_to(self, base: GuardNode, kind: str, operand: Any) -> None:
        """Guard what Dynamo assumed when it chose to look here."""
        if base.instance_dict is not None and isinstance(operand, str) and operand.isidentifier():
            if operand not in base.instance_dict.value:  # Python would find it there before it asked the module
                base.instance_dict.check("contains", [repr(operand), False])
        elif kind in ("key_at", "value_at") and isinstance(base.value, OrderedDict) and len(base.value) > 1:
            order = self.load(base, "reordering")  # positions ignore `move_to_end`
            order.check("equals", repr(order.value))

    def class_node(self, kind: type) -> GuardNode:
        if kind not in self.classes:
            module = sys.modules.get(kind.__module__)
            if module is None or getattr(module, kind.__name__, None) is not kind or self.module(module).is_internal:
                raise Untranslatable(f"no guard leads to the class {kind.__name__}")
            self.load(self.module(module), "attr", kind.__name__)
        return self.classes[kind]

    def used(self) -> Iterator[GuardNode]:
        """Those that have been given a register."""
        pending = [*self.roots, *self.modules.values()]
        for node in pending:
            if node.register is not None:
                yield node
                pending += node.children.values()

    def type_of(self, node: GuardNode) -> GuardNode:
        kind = type(node.value)
        if node.is_internal:
            return GuardNode(kind, kind.__name__, is_internal=True)
        node.check("type_is", self._slot(kind, self._describe(kind)))
        if kind not in self.classes:
            self.classes[kind] = node.children["type", None] = GuardNode(kind, kind.__name__)
        return self.classes[kind]

    def pin(self, node: GuardNode) -> None:
        """Require the very same object in this process, and its like in another."""
        value = node.value
        if node.is_internal or node.checks_kind("identity", "live_identity"):
            return
        if isinstance(value, types.MethodType):  # made anew on each access
            self.pin(self.load(node, "attr", "__func__"))
            self.pin(self.load(node, "attr", "__self__"))
        elif (description := self._describe(value)) is not None:
            node.check("identity", self._slot(value, description))
        else:
            self.pin_address(node)
        if isinstance(value, type):
            self.classes.setdefault(value, node)
        elif isinstance(value, types.CodeType):
            self.pinned_code[id(value)] = value

    def pin_address(self, node: GuardNode) -> None:
        """Require the very same object, which ties the program to this process."""
        value = node.value
        if not node.checks_kind("live_identity"):
            self.obstacles.append(f"it depends on the identity of {node.label}, a {type(value).__qualname__}")
            self.live.append(weakref.ref(value) if type(value).__weakrefoffset__ else lambda: value)
            node.check("live_identity", len(self.live) - 1)

    def can_describe(self, value: Any) -> bool:
        return self._describe(value) is not None

    def pin_function(self, node: GuardNode) -> None:
        """Require the same code and globals. The closure is checked where it is read, so a fresh lambda passes."""
        if not isinstance(node.value, types.FunctionType):
            self.pin(node)
            return
        self.type_of(node)
        self.pin(self.load(node, "attr", "__code__"))
        scope = self.load(node, "attr", "__globals__")
        if not node.is_internal:
            self.functions.setdefault(id(node.value), node)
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


class Flattener:
    """Flattens the tree: first the arguments, which tell variants apart soonest, then models and imported modules."""

    def __init__(self, tree: GuardTree) -> None:
        self.steps: list[GuardStep] = []
        self._tree = tree
        self._registers = len(tree.roots)
        self._later: deque[GuardNode] = deque()
        for register, root in enumerate(tree.roots):
            root.register = register

    def arguments(self) -> None:
        function, *arguments = self._tree.roots
        self._later.append(function)
        for node in arguments:
            self._emit(node, defer_models=True)

    def rest(self) -> None:
        for node in self._later:
            self._emit(node, defer_models=False)
        for name, node in self._tree.modules.items():
            if node.is_needed and not node.is_internal:
                self._load(node, "module", 0, name)
                self._emit(node, defer_models=False)

    def _load(self, node: GuardNode, kind: str, base: int | None, operand: Any) -> None:
        self.steps.append([kind, base, operand])
        node.register, self._registers = self._registers, self._registers + 1

    def _emit(self, node: GuardNode, defer_models: bool) -> None:
        if defer_models and isinstance(node.value, torch.nn.Module):
            self._later.append(node)
            return
        ordered = sorted(node.checks.values(), key=lambda check: check[0] != "type_is")
        self.steps += [[kind, node.register, operand] for kind, operand in ordered if kind != "keep"]
        for (kind, operand), child in node.children.items():
            if child.is_needed:
                self._load(child, kind, node.register, operand)
                self._emit(child, defer_models)
