"""The guard tree, which has a node for each guarded value. A node's children are its guarded attributes and items."""

import builtins
import functools
import sys
import types
import weakref
from collections import OrderedDict
from collections.abc import Sequence
from typing import Any

import torch

from magi_compiler._torch import attributes
from magi_compiler._torch.dynamo.guards import Untranslatable
from magi_compiler.fingerprint.identity import describe, describe_scope, describe_whole, module_of_scope
from magi_compiler.fingerprint.literals import try_source
from magi_compiler.guards import accessors, steps
from magi_compiler.guards.checker import ABSENCE
from magi_compiler.guards.steps import GuardStep


class GuardNode:
    """One value that the trace saw, such as `self.norm.eps`, with the checks on it.

    Get one from `GuardTree.load`, and call `check` on it. A node with no check on or below it is left out of the steps.
    """

    def __init__(self, value: Any, label: str, is_internal: bool = False, path: str | None = None) -> None:
        self.value = value
        self.label = label
        self.path = path or label  # all the way from a root or a module
        self.is_internal = is_internal  # inside the compiler, where nothing is checked
        self.children: dict[tuple[str, Any], GuardNode] = {}
        self.checks: dict[str, GuardStep] = {}  # by their text, so that each is there once
        self.is_kept = False
        self.instance_dict: GuardNode | None = None  # for a module's dict of members, the module's `__dict__`

    def check(self, step: GuardStep) -> None:
        self.checks[repr(step)] = step

    def keep(self) -> None:
        """Load the value even if it has no check of its own, because a step or the bytecode needs its register."""
        self.is_kept = True

    def checks_kind(self, *kinds: type[GuardStep]) -> bool:
        return any(isinstance(step, kinds) for step in self.checks.values())


class GuardTree:
    """The guards of one trace while they are collected. It starts at the call's roots and at imported modules.

    Walk it with `load`, and require an object with `pin` or its type with `type_of`. `flatten.py` turns it into steps.
    """

    def __init__(self, names: Sequence[str], roots: Sequence[Any]) -> None:
        self.roots = [GuardNode(value, name) for name, value in zip(names, roots, strict=True)]
        self.modules: dict[str, GuardNode] = {}
        self.classes: dict[type, GuardNode] = {}
        self.functions: dict[int, GuardNode] = {}  # by the id of the function
        self.scopes: dict[int, GuardNode] = {}  # dicts of globals, by their id
        self.slots: dict[int, int] = {}  # by the id of the pinned object
        self.pinned_code: dict[int, types.CodeType] = {}
        self.live: list[Any] = []
        self.obstacles: list[str] = []  # why the guards cannot be stored
        self._descriptions: dict[int, tuple[Any, str | None]] = {}

    def module(self, module: types.ModuleType) -> GuardNode:
        name = module.__name__
        if sys.modules.get(name) is not module:
            raise Untranslatable(f"the module {name}, which is not imported under its name")
        if name not in self.modules:
            # A warm start must not import the compiler's modules. What they hold is fixed by torch's version.
            self.modules[name] = GuardNode(module, name, is_internal=name.startswith(attributes.COMPILER_MODULES))
        return self.modules[name]

    def builtins(self) -> GuardNode:
        return self.load(self.module(builtins), "attr", "__dict__")

    def load(self, base: GuardNode, kind: str, operand: Any = None) -> GuardNode:
        """Return the node for an attribute, item or the like of `base`, adding it if it is new.

        `kind` is an accessor, such as "attr". A class or Python module has only one node, so that it is checked once.
        """
        if kind == "type":
            return self.type_of(base)
        if kind == "generic_attr" and operand == "__dict__" and _is_plain_module(base.value):
            kind = "attr"  # which is the same here, and is loaded anyway
        if kind == "attr" and _is_plain_member(base.value, operand):
            member = self.load(members := self.load(base, "attr", "__dict__"), "dict_item", operand)
            member.instance_dict = members if operand in attributes.MEMBER_DICTS else None
            return member
        self._guard_way_to(base, kind, operand)
        if kind in ("item", "dict_item") and (operand := try_source(operand)) is None:
            raise Untranslatable(f"an item of {base.label} whose key is not a plain value")
        if (kind, operand) not in base.children:
            try:
                value = accessors.perform(*accessors.lower(kind, operand, base.value), base.value)
            except ABSENCE as error:
                raise Untranslatable(f"{base.label}: {error}") from None
            path = accessors.extended(base.path, kind, operand)
            base.children[kind, operand] = GuardNode(value, str(operand), base.is_internal, path)
        return self._shared(base.children[kind, operand])

    def load_by_open_key(self, table: GuardNode, key: GuardNode) -> GuardNode:
        """Return the node for `table[key]`, where the key is a string that may differ from call to call."""
        if (accessors.BY_KEY, key) not in table.children:
            path = accessors.extended(table.path, accessors.BY_KEY, key.path)
            table.children[accessors.BY_KEY, key] = GuardNode(table.value[key.value], key.label, path=path)
            key.keep()
        return self._shared(table.children[accessors.BY_KEY, key])

    def _shared(self, node: GuardNode) -> GuardNode:
        """Return the canonical node of a class or a Python module, so that it is checked once; or else this node."""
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
        """Guard what a load relies on: that no instance attribute shadows it, a dict's order, or an array's type."""
        if base.instance_dict is not None and isinstance(operand, str) and operand.isidentifier():
            if operand not in base.instance_dict.value:  # Python would find it there before it asked the module
                base.instance_dict.check(steps.Contains(repr(operand), False))
        elif kind in ("key_at", "value_at") and isinstance(base.value, OrderedDict) and len(base.value) > 1:
            order = self.load(base, "reordering")  # positions ignore `move_to_end`
            order.check(steps.Equals(repr(order.value)))
        elif kind == "from_numpy":  # which would convert a list or a number too
            self.type_of(base)

    def class_node(self, kind: type) -> GuardNode:
        if kind not in self.classes:
            module = sys.modules.get(kind.__module__)
            if module is builtins and not hasattr(builtins, kind.__name__):  # such as the class of None
                module, name = types, next((name for name, each in vars(types).items() if each is kind), "")
            else:
                name = kind.__name__
            if module is None or getattr(module, name, None) is not kind or self.module(module).is_internal:
                raise Untranslatable(f"no guard leads to the class {kind.__name__}")
            self.load(self.module(module), "attr", name)
        return self.classes[kind]

    def named(self, module: str, path: str) -> GuardNode:
        """Return the node for the dotted attribute `path` of an imported module."""
        node = self.module(sys.modules[module])
        for name in filter(None, path.split(".")):
            node = self.load(node, "attr", name)
        if node.is_internal:
            raise Untranslatable(f"{module}.{path}, which is inside the compiler")
        return node

    def nodes(self) -> list[GuardNode]:
        """All nodes of the tree, breadth first."""
        found = [*self.roots, *self.modules.values()]
        for node in found:
            found += node.children.values()
        return found

    def type_of(self, node: GuardNode) -> GuardNode:
        kind = type(node.value)
        if node.is_internal:
            return GuardNode(kind, kind.__name__, is_internal=True)
        node.check(steps.TypeIs(*self._slot(kind, self._describe(kind))))
        if kind not in self.classes:
            self.classes[kind] = node.children["type", None] = GuardNode(kind, kind.__name__)
        return self.classes[kind]

    def pin(self, node: GuardNode) -> None:
        """Guard an object's identity. In another process, an object with the same description passes."""
        value = node.value
        if node.is_internal or node.checks_kind(steps.Identity, steps.LiveIdentity):
            return
        if isinstance(value, types.MethodType):  # made anew on each access
            self.pin(self.load(node, "attr", "__func__"))
            self.pin(self.load(node, "attr", "__self__"))
        elif (description := self._describe(value) or describe_whole(value)) is not None:
            node.check(steps.Identity(*self._slot(value, description)))
        else:
            self.pin_address(node)
        if isinstance(value, type):
            self.classes.setdefault(value, node)
        elif isinstance(value, types.CodeType):
            self.pinned_code[id(value)] = value

    def pin_address(self, node: GuardNode) -> None:
        """Guard an object's identity with no description, which keeps the compiled code out of the disk cache."""
        value = node.value
        if not node.checks_kind(steps.LiveIdentity):
            name = accessors.without_plumbing(node.path)
            self.obstacles.append(f"it depends on the identity of {name}, a {type(value).__qualname__}")
            self.live.append(weakref.ref(value) if type(value).__weakrefoffset__ else lambda: value)
            node.check(steps.LiveIdentity(len(self.live) - 1))

    def can_describe(self, value: Any) -> bool:
        return self._describe(value) is not None

    def pin_function(self, node: GuardNode) -> None:
        """Guard a function's code and globals. Its closure is guarded where it is read, so a new lambda passes."""
        if type(node.value) is functools.partial:  # like a closure, its arguments are checked where they are read
            self.type_of(node)
            self.pin_function(self.load(node, "attr", "func"))
            return
        if not isinstance(node.value, types.FunctionType):
            self.pin(node)
            return
        self.type_of(node)
        self.pin(self.load(node, "attr", "__code__"))
        scope = self.load(node, "attr", "__globals__")
        if not node.is_internal:
            self.functions.setdefault(id(node.value), node)
            same_globals = steps.GlobalsOf(*self._slot(scope.value, describe_scope(scope.value)))
            scope.check(same_globals)
            self.scopes.setdefault(id(scope.value), scope)
            if (module := module_of_scope(scope.value)) is not None and not self.module(module).is_internal:
                self.load(self.module(module), "attr", "__dict__").check(same_globals)

    def _describe(self, value: Any) -> str | None:
        if id(value) not in self._descriptions:
            self._descriptions[id(value)] = (value, describe(value))
        return self._descriptions[id(value)][1]

    def _slot(self, value: Any, description: str | None) -> tuple[int, str | None]:
        return self.slots.setdefault(id(value), len(self.slots)), description


def _is_plain_member(owner: Any, name: str) -> bool:
    """Whether the attribute can be read from an `nn.Module`'s `__dict__`, which is much quicker than `getattr`."""
    return (
        _is_plain_module(owner) and name in vars(owner) and not any(name in vars(base) for base in type(owner).__mro__)
    )


def _is_plain_module(value: Any) -> bool:
    return isinstance(value, torch.nn.Module) and type(value).__getattribute__ is object.__getattribute__
