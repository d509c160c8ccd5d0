"""Guards on every piece of code that a trace ran.

Dynamo guards the functions that it reached through a variable. It trusts most methods, which a monkey-patch or an
edit between two processes would change unnoticed. So each traced code object is found again, in a class or a module,
and pinned there.
"""

import functools
import sys
import types
from collections.abc import Iterable, Iterator
from typing import Any

from magi_compiler._torch.dynamo.guards import Untranslatable
from magi_compiler._torch.versions import is_versioned_file
from magi_compiler.code_names import cell_values, nested_code
from magi_compiler.fingerprint.literals import try_source
from magi_compiler.guards import steps
from magi_compiler.guards.tree import GuardNode, GuardTree

_Path = tuple[tuple[str, Any], ...]
_MAX_WRAPPERS = 12


def guard_traced_code(tree: GuardTree, traced: Iterable[types.CodeType]) -> list[str]:
    """Find and guard each traced code object. Returns a message for each one that could not be found."""
    search = _Search(tree, traced)
    search.in_classes()
    for filename in {code.co_filename for code in search.unguarded()}:
        for module in list(sys.modules.values()):
            if isinstance(module, types.ModuleType) and vars(module).get("__file__") == filename:
                search.in_scope(tree.load(tree.module(module), "attr", "__dict__"))
    for scope in list(tree.scopes.values()):
        if search.unguarded():
            search.in_scope(scope)
        search.guard_builtins(scope)
    return [f"the traced function {code.co_name} cannot be found from its module" for code in search.unguarded()]


class _Search:
    def __init__(self, tree: GuardTree, traced: Iterable[types.CodeType]) -> None:
        self.tree = tree
        self.traced = {id(code): code for code in traced}

    def unguarded(self) -> list[types.CodeType]:
        guarded = {id(inner) for code in self.tree.pinned_code.values() for inner in nested_code(code)}
        return [
            code for key, code in self.traced.items() if key not in guarded and not is_versioned_file(code.co_filename)
        ]

    def in_classes(self) -> None:
        for kind, node in list(self.tree.classes.items()):
            self._in_class(kind, node, self.traced)

    def _in_class(self, kind: type, node: GuardNode, wanted: dict[int, Any]) -> None:
        seen = set()
        for depth, base in enumerate(kind.__mro__):
            for name, member in list(vars(base).items()):
                for path in _paths(member, wanted):
                    # The first definition is also looked up by name, which notices a subclass gaining an override.
                    if name not in seen and getattr(kind, name, None) is member:
                        self._pin(node, (("attr", name), *path))
                    else:
                        self._pin(
                            node, (("attr", "__mro__"), ("item", depth), ("attr", "__dict__"), ("item", name), *path)
                        )
                seen.add(name)

    def in_scope(self, scope: GuardNode) -> None:
        wanted = {id(code): code for code in self.unguarded()}
        for name, member in list(scope.value.items()):
            if isinstance(member, type):
                if any(True for base in member.__mro__ for item in vars(base).values() for _ in _paths(item, wanted)):
                    self._in_class(member, self.tree.load(scope, "dict_item", name), wanted)
            else:
                for path in _paths(member, wanted):
                    self._pin(scope, (("dict_item", name), *path))

    def guard_builtins(self, scope: GuardNode) -> None:
        """Guard that no global is added under the name of a builtin that the traced code used."""
        filename = scope.value.get("__file__")
        if filename is not None and is_versioned_file(filename):
            return
        names = {
            name for code in self.traced.values() if filename in (None, code.co_filename) for name in code.co_names
        }
        for name in sorted(names - scope.value.keys()):
            if ("dict_item", repr(name)) in self.tree.builtins().children:
                scope.check(steps.Contains(repr(name), False))

    def _pin(self, node: GuardNode, path: _Path) -> None:
        try:
            for kind, operand in path:
                node = self.tree.load(node, kind, operand)
        except Untranslatable:
            return
        self.tree.pin_function(node)
        if not is_versioned_file(node.value.__code__.co_filename):
            for name in ("__defaults__", "__kwdefaults__"):  # Dynamo does not guard a constructor's defaults
                if (defaults := getattr(node.value, name)) and (source := try_source(defaults)) is not None:
                    self.tree.load(node, "attr", name).check(steps.Equals(source))


def _paths(value: Any, wanted: dict[int, Any], seen: frozenset[int] = frozenset()) -> Iterator[_Path]:
    """Yield each chain of accessors that leads from `value`, through decorators, to a function with `wanted` code."""
    if type(value) is types.FunctionType and id(value.__code__) in wanted:
        yield ()
    if id(value) not in seen and len(seen) < _MAX_WRAPPERS:
        for path, inner in _wrapped_by(value):
            yield from ((*path, *rest) for rest in _paths(inner, wanted, seen | {id(value)}))


def _wrapped_by(value: Any) -> Iterator[tuple[_Path, Any]]:
    kind = type(value)
    names: tuple[str, ...] = ()
    if kind is types.FunctionType:
        for index, inner in enumerate(cell_values(value)):
            yield (("attr", "__closure__"), ("item", index), ("attr", "cell_contents")), inner
    elif issubclass(kind, property):
        names = ("fget", "fset")
    elif issubclass(kind, staticmethod | classmethod | types.MethodType):
        names = ("__func__",)
    elif issubclass(kind, functools.partial | functools.partialmethod | functools.cached_property):
        names = ("func",)
    elif kind is functools._lru_cache_wrapper or vars(kind).get("stands_for_a_function") is True:
        names = ("__wrapped__",)
    yield from (((("attr", name),), getattr(value, name)) for name in names)
