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
from magi_compiler.guards.steps import GuardStep
from magi_compiler.guards.tree import GuardNode, GuardTree

# Other guards already tell these apart, or Python makes them anew on each access.
_NO_IDENTITY = (torch.Tensor, type, types.ModuleType, enum.Enum, types.MethodType, types.BuiltinFunctionType, tuple)


class Relations:
    def __init__(self, tree: GuardTree, find: Callable[[Any], GuardNode], bytecode: types.CodeType) -> None:
        """`find` gives the node of one of Dynamo's sources. `bytecode` is what Dynamo wrote around the graph."""
        self._tree, self._find = tree, find
        self._constants = " ".join(try_source(each) or "" for each in bytecode.co_consts)
        self._same: dict[tuple[GuardNode, GuardNode], None] = {}
        self._distinct: dict[tuple[GuardNode, GuardNode], None] = {}
        self._written: dict[GuardNode, None] = {}
        self._addressed: dict[GuardNode, None] = {}
        self._class_tests: dict[tuple[str, GuardNode, GuardNode], bool] = {}

    def add(self, note: Guard) -> None:
        """Dynamo makes some sources that lead nowhere, for values that it never guards. A note on one says nothing."""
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

    def _on_same(self, node: GuardNode, note: dict[str, Any]) -> None:
        if (first := self._find(note["first"])).value is node.value:
            self.same_object(node, first)

    def _on_called(self, node: GuardNode, note: dict[str, Any]) -> None:
        """The trace used this very function or class, without looking into it."""
        value = node.value
        if value is note["value"]:
            if isinstance(value, types.FunctionType) and not value.__closure__:
                self._tree.pin_function(node)
            elif self._tree.can_describe(value):
                self._tree.pin(node)

    def _on_method(self, node: GuardNode, note: dict[str, Any]) -> None:
        if isinstance(node.value, types.MethodType) and node.value.__self__ is note["value"].__self__:
            self._tree.pin_function(self._tree.load(node, "attr", "__func__"))
            self._tree.type_of(owner := self._tree.load(node, "attr", "__self__"))
            if isinstance(owner.value, torch.inference_mode | torch.set_grad_enabled):
                self._tree.load(owner, "attr", "mode").check("equals", repr(owner.value.mode))

    def _on_written(self, node: GuardNode, note: dict[str, Any]) -> None:
        if _has_identity(node.value):
            self._written[_kept(node)] = None
        _guard_keys(node)  # Dynamo replays some writes by filling the dict again, with the keys that it had then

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

    def _on_salted(self, node: GuardNode, note: dict[str, Any]) -> None:
        self._tree.obstacles.append("it uses the hash of a string, which differs between processes")

    def _on_iterated(self, node: GuardNode, note: dict[str, Any]) -> None:
        if isinstance(node.value, set | frozenset) and (source := try_source(tuple(node.value))) is not None:
            self._tree.load(node, "members").check("equals", source)
        _guard_keys(node)

    def _on_subclass(self, _: GuardNode, note: dict[str, Any]) -> None:
        """A class can be registered with an abstract base class at any time."""
        tested, base = note["tested"], note["base"]
        if tested is not type(None) and not (is_versioned_module(tested.__module__) and _is_versioned(base)):
            key = ("issubclass", _kept(self._tree.class_node(tested)), _kept(self._tree.class_node(base)))
            self._class_tests[key] = issubclass(tested, base)

    def _on_instance(self, node: GuardNode, note: dict[str, Any]) -> None:
        if not _is_versioned(base := note["base"]):
            key = ("isinstance", _kept(node), _kept(self._tree.class_node(base)))
            self._class_tests[key] = isinstance(node.value, base)

    def steps(self) -> list[GuardStep]:
        """Call this once the nodes have their registers."""
        same = dict(self._same)
        groups = [([one], [other]) for one, other in self._distinct] + [(list(self._addressed), [])]
        if self._written:
            kinds = {type(node.value) for node in self._written}
            alike = [each for each in self._tree.used() if type(each.value) in kinds]
            groups.append((list(self._written), [each for each in alike if not is_module_plumbing(each.label)]))
        steps: list[GuardStep] = []
        for own, others in groups:
            first: dict[int, GuardNode] = {}
            for node in (*own, *others):
                if first.setdefault(id(node.value), node) is not node and first[id(node.value)] in own:
                    same[node, first[id(node.value)]] = None
            apart = [first[key] for key in dict.fromkeys(id(node.value) for node in own)]
            rest = [node for node in others if first[id(node.value)] not in own]
            if apart and len(apart) + len(rest) > 1:
                steps.append(["distinct", 0, [[each.register for each in apart], [each.register for each in rest]]])
        steps += [["same_as", one.register, other.register] for one, other in same]
        for (test, node, base), expected in self._class_tests.items():
            steps.append(["class_test", node.register, [test, base.register, expected]])
        return steps


def _kept(node: GuardNode) -> GuardNode:
    if node.is_internal:
        raise Untranslatable(f"{node.label}, which is inside the compiler")
    node.check("keep")
    return node


def _guard_keys(node: GuardNode) -> None:
    if type(node.value) in (dict, collections.OrderedDict) and not node.checks_kind("scope"):
        if (source := try_source(tuple(node.value))) is not None and not is_module_plumbing(node.label):
            node.check("keys", [source, True])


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
