"""Mapping Dynamo's `Source` objects, which say where a traced value came from, to nodes of the guard tree."""

import builtins
import types
from collections.abc import Collection
from typing import Any

from magi_compiler._torch import state
from magi_compiler._torch.dynamo import guards as dynamo_guards
from magi_compiler._torch.dynamo.capturing import Capture
from magi_compiler._torch.dynamo.guards import Untranslatable
from magi_compiler.guards.mappings import HashedKey, is_named_key, key_node, load_by_key
from magi_compiler.guards.scope import Scope
from magi_compiler.guards.tree import GuardNode, GuardTree


class SourceNodes:
    """Maps Dynamo's sources (chains that say where a value came from) to guard nodes, adding them to the tree.

    `node` raises `Untranslatable` for a chain that another process could not follow.
    """

    def __init__(self, capture: Capture, tree: GuardTree, keyed: Collection[Any]) -> None:
        """Start from the call's arguments. `keyed` has the sources of dicts to index by key instead of by position."""
        self.tree, self._keyed = tree, keyed
        self._globals = capture.entry.__globals__
        self._locals = dict(zip(capture.entry.__code__.co_varnames, tree.roots, strict=False))
        self._by_source: dict[int, tuple[Any, GuardNode]] = {}

    def node(self, source: Any) -> GuardNode:
        if id(source) not in self._by_source:
            self._by_source[id(source)] = (source, self._find(source))
        return self._by_source[id(source)][1]

    def _find(self, source: Any) -> GuardNode:
        if (root := dynamo_guards.root_of(source)) is not None:
            return self._root(*root)
        node = self.node(source.base)
        if (key := dynamo_guards.open_key_of(source)) is not None:
            return self.tree.load_by_open_key(node, self.node(key))
        for kind, operand in dynamo_guards.loads_of(source):
            if isinstance(node, HashedKey) and is_named_key(node.value):
                node = key_node(self.tree, node.value)
            if isinstance(node.value, Scope) and kind in ("attr", "generic_attr"):
                scope = self._scope(vars(node.value))
                node = scope if operand == "__dict__" else self.tree.load(scope, "dict_item", operand)
            elif kind in ("key_at", "value_at") and source.base in self._keyed:
                node = load_by_key(self.tree, node, kind, operand)
            else:
                node = self.tree.load(node, kind, operand)
        return node

    def _root(self, kind: str, name: Any) -> GuardNode:
        if kind == "local":
            return self._locals.get(name) or GuardNode(None, name, is_internal=True)  # the entry's last parameter
        if kind == "mode":  # only a default device gets this far, and the state step checks that
            return GuardNode(state.function_mode_at(name), "mode", is_internal=True)
        value = __import__(name, fromlist=["_"]) if kind == "module" else self._globals[name]
        if isinstance(value, types.ModuleType):
            return self.tree.module(value)
        if isinstance(value, Scope):
            return GuardNode(value, "globals", is_internal=True)
        if isinstance(value, types.FunctionType):  # one that Dynamo reached with no source, such as a constructor
            if id(value) not in self.tree.functions:
                raise Untranslatable(f"no guard leads to the function {value.__qualname__}")
            return self.tree.functions[id(value)]
        if value is vars(builtins):
            return self.tree.builtins()
        if isinstance(value, dict) and str(value.get("__name__")).startswith("namedtuple_"):
            return GuardNode(value, "namedtuple", is_internal=True)
        return self._scope(value)

    def _scope(self, names: Any) -> GuardNode:
        if id(names) not in self.tree.scopes:
            raise Untranslatable("globals that no guarded function leads to")
        return self.tree.scopes[id(names)]
