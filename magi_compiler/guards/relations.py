"""Guards for what Dynamo leaves unguarded, made from the notes of `_torch/dynamo/repairs/notes.py`.

Most concern how objects relate: which are one and which are two, and in what order a container holds them.
"""

import collections
import enum
import types
from collections.abc import Callable, Mapping
from typing import Any

import torch

from magi_compiler._torch.attributes import is_module_plumbing
from magi_compiler._torch.dynamo.guards import Guard, Untranslatable
from magi_compiler.fingerprint.behaviour import behaviour
from magi_compiler.fingerprint.digests import is_versioned_module
from magi_compiler.fingerprint.literals import try_source
from magi_compiler.guards import steps
from magi_compiler.guards.mappings import guard_simple_keys
from magi_compiler.guards.steps import GuardStep
from magi_compiler.guards.tree import GuardNode, GuardTree

# Other guards already tell these apart, or Python makes them anew on each access.
_NO_IDENTITY = (torch.Tensor, type, types.ModuleType, enum.Enum, types.MethodType, types.BuiltinFunctionType, tuple)


class Relations:
    """Collects the checks that involve several nodes of the guard tree, and so belong to none.

    `add` takes each note, and passes it to the `_on_` method of its kind. `to_steps` writes the checks down.
    """

    def __init__(self, tree: GuardTree, find: Callable[[Any], GuardNode], bytecode: types.CodeType) -> None:
        """Start with no checks. `find` maps a Dynamo source to its node, and `bytecode` is Dynamo's output."""
        self._tree, self._find = tree, find
        self._constants = " ".join(try_source(each) or "" for each in bytecode.co_consts)
        self._same: dict[tuple[GuardNode, GuardNode], None] = {}
        self._distinct: dict[tuple[GuardNode, GuardNode], None] = {}
        self._written: dict[GuardNode, None] = {}
        self._addressed: dict[GuardNode, None] = {}
        self._members: list[tuple[GuardNode, GuardNode, bool]] = []
        self._class_tests: dict[tuple[str, GuardNode, GuardNode], bool] = {}

    def add(self, note: Guard) -> None:
        """Turn one note from the trace into checks. A note on a value that no guard can reach is skipped."""
        try:
            node = self._find(note.source)
        except Untranslatable:
            return
        if not node.is_internal:
            try:
                getattr(self, f"_on_{note.options['what']}")(node, note.options)
            except Untranslatable as error:
                self._tree.obstacles.append(f"a guard cannot be written down ({error})")

    def same_object(self, one: GuardNode, other: GuardNode) -> None:
        if one.is_internal or other.is_internal or isinstance(one.value, types.MethodType):
            self._tree.pin(one)
            self._tree.pin(other)
        elif one is not other:
            self._same[_kept(one), _kept(other)] = None

    def has_member(self, container: GuardNode, member: GuardNode, expected: bool) -> None:
        self._members.append((container, member, expected))
        container.keep()
        member.keep()

    def _on_same(self, node: GuardNode, note: dict[str, Any]) -> None:
        if (first := self._find(note["first"])).value is node.value:
            self.same_object(node, first)

    def _on_called(self, node: GuardNode, note: dict[str, Any]) -> None:
        """Guard the identity of a function or class that the trace used without looking into it."""
        value = node.value
        if value is note["value"]:
            if isinstance(value, types.FunctionType) and not value.__closure__:
                self._tree.pin_function(node)
            elif self._tree.can_describe(value):
                self._tree.pin(node)

    def _on_trusted(self, node: GuardNode, note: dict[str, Any]) -> None:
        if self._tree.can_describe(node.value):
            self._tree.pin(node)

    def _on_method(self, node: GuardNode, note: dict[str, Any]) -> None:
        if isinstance(node.value, types.MethodType) and node.value.__self__ is note["value"].__self__:
            self._tree.pin_function(self._tree.load(node, "attr", "__func__"))
            self._tree.type_of(owner := self._tree.load(node, "attr", "__self__"))
            if isinstance(owner.value, torch.inference_mode | torch.set_grad_enabled):
                self._tree.load(owner, "attr", "mode").check(steps.Equals(repr(owner.value.mode)))

    def _on_written(self, node: GuardNode, note: dict[str, Any]) -> None:
        if _has_identity(node.value):
            self._written[_kept(node)] = None
        self._guard_keys(node)  # Dynamo replays some writes by filling the dict again, with the keys that it had then

    def _on_viewed(self, node: GuardNode, note: dict[str, Any]) -> None:
        self._tree.type_of(self._tree.load(node, "viewed_mapping"))  # `to_steps` then tells it from the written dicts

    def _on_key(self, node: GuardNode, note: dict[str, Any]) -> None:
        if type(node.value).__hash__ is object.__hash__ and _has_identity(node.value):
            self._addressed[_kept(node)] = None

    def _on_compared(self, node: GuardNode, note: dict[str, Any]) -> None:
        other = self._find(note["other"])
        if type(node.value) is type(other.value) and _has_identity(node.value) and not other.is_internal:
            if node.value is other.value:
                self.same_object(node, other)
            else:
                self._distinct[_kept(node), _kept(other)] = None

    def _on_address(self, node: GuardNode, note: dict[str, Any]) -> None:
        if str(note["number"]) in self._constants:  # it is returned, or stored in something that outlives the call
            self._tree.pin_address(node)
        elif _has_identity(node.value):
            self._addressed[_kept(node)] = None

    def _on_escaped(self, node: GuardNode, note: dict[str, Any]) -> None:
        self._tree.pin_address(node)

    def _on_untraced(self, node: GuardNode, note: dict[str, Any]) -> None:
        self._tree.pin_address(node)
        node.check(steps.SameBehaviour(behaviour(node.value)))

    def _on_salted(self, node: GuardNode, note: dict[str, Any]) -> None:
        self._tree.obstacles.append("it uses the hash of a string or of an object, which may differ between processes")

    def _on_iterated(self, node: GuardNode, note: dict[str, Any]) -> None:
        if isinstance(node.value, set | frozenset) and (source := try_source(tuple(node.value))) is not None:
            self._tree.load(node, "members").check(steps.Equals(source))
        self._guard_keys(node)

    def _guard_keys(self, node: GuardNode) -> None:
        if isinstance(node.value, dict) and not node.checks_kind(steps.GlobalsOf):
            if not is_module_plumbing(node.label):
                guard_simple_keys(self._tree, node)

    def _on_subclass(self, _: GuardNode, note: dict[str, Any]) -> None:
        """Guard an `issubclass` result, since a class can be registered with an abstract base class at any time."""
        tested, base = note["tested"], note["base"]
        if tested is not type(None) and not (_is_versioned(tested) and _is_versioned(base)):
            key = ("issubclass", _kept(self._tree.class_node(tested)), _kept(self._tree.class_node(base)))
            self._class_tests[key] = issubclass(tested, base)

    def _on_instance(self, node: GuardNode, note: dict[str, Any]) -> None:
        if not _is_versioned(base := note["base"]):
            key = ("isinstance", _kept(node), _kept(self._tree.class_node(base)))
            self._class_tests[key] = isinstance(node.value, base)

    def to_steps(self, registers: Mapping[GuardNode, int]) -> list[GuardStep]:
        same = dict(self._same)
        groups = [([one], [other]) for one, other in self._distinct] + [(list(self._addressed), [])]
        if self._written:
            kinds = {type(node.value) for node in self._written}
            alike = [each for each in self._tree.nodes() if each in registers and type(each.value) in kinds]
            groups.append((list(self._written), [each for each in alike if not is_module_plumbing(each.label)]))
        found: list[GuardStep] = []
        for own, others in groups:
            first: dict[int, GuardNode] = {}
            for node in (*own, *others):
                if first.setdefault(id(node.value), node) is not node and first[id(node.value)] in own:
                    same[node, first[id(node.value)]] = None
            apart = [first[key] for key in dict.fromkeys(id(node.value) for node in own)]
            rest = [node for node in others if first[id(node.value)] not in own]
            if apart and len(apart) + len(rest) > 1:
                found.append(steps.Distinct([registers[each] for each in apart], [registers[each] for each in rest]))
        found += [steps.SameAs(registers[other]).at(registers[one]) for one, other in same]
        for (test, node, base), expected in self._class_tests.items():
            found.append(steps.ClassTest(test, registers[base], expected).at(registers[node]))
        for node, member, expected in self._members:
            found.append(steps.HasMember(registers[member], expected).at(registers[node]))
        return found


def _kept(node: GuardNode) -> GuardNode:
    if node.is_internal:
        raise Untranslatable(f"{node.label}, which is inside the compiler")
    node.keep()
    return node


def _is_versioned(kind: type) -> bool:
    return is_versioned_module(kind.__module__)


def _has_identity(value: Any) -> bool:
    is_mutable = isinstance(value, list | dict | set | collections.deque)
    return is_mutable or (not isinstance(value, _NO_IDENTITY) and try_source(value) is None)
