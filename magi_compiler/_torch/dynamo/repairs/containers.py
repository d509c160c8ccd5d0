"""Repairs that keep Dynamo from guarding more of a dict or a list than the traced code read.

Without them, a registry that gains an entry and a log that gains a line would each cost a trace.
"""

import collections
import enum
import inspect
import itertools
import operator
import sys
import types
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from torch._dynamo import variables
from torch._dynamo.bytecode_transformation import create_instruction
from torch._dynamo.guards import GuardBuilder, install_guard
from torch._dynamo.side_effects import SideEffects
from torch._dynamo.source import ConstDictKeySource
from torch._dynamo.symbolic_convert import InstructionTranslatorBase
from torch._dynamo.variables import builder as builders
from torch._dynamo.variables import dicts
from torch._dynamo.variables.lists import BaseListVariable

from magi_compiler._torch import versions
from magi_compiler._torch.dynamo import opcodes
from magi_compiler._torch.dynamo.dispatchers import OnBuiltin, OnInstruction
from magi_compiler._torch.dynamo.method_names import REPR
from magi_compiler._torch.dynamo.repairs import notes
from magi_compiler._torch.patches import SPEED, Patches, Put, Switch, Wrap, repair

_LITERAL_KEYS = (str, bytes, int, float, bool, type(None), torch.dtype, torch.device)
_SEEING_A_DICT_WHOLE = ["as_python_constant", "as_proxy", *([REPR] if versions.release() >= (2, 13) else [])]
# Up to torch 2.14, the method takes a list that holds the key.
_TESTS_HASHED_KEYS = "key" in inspect.signature(dicts.ConstDictVariable.install_dict_contains_guard).parameters


def is_simple_key(key: Any) -> bool:
    """Whether a guard can look the key up by itself, rather than by its position among the keys."""
    if isinstance(key, types.FunctionType):
        return getattr(sys.modules.get(key.__module__), key.__qualname__, None) is key
    return isinstance(key, type | enum.Enum) or _is_literal(key)


def _is_literal(key: Any) -> bool:
    return all(map(_is_literal, key)) if type(key) is tuple else type(key) in _LITERAL_KEYS and key == key


def has_simple_keys(value: Any) -> bool:
    return isinstance(value, dict) and all(map(is_simple_key, dict.keys(value)))


def _built_without_length(original: Any, builder: Any, value: Any) -> tuple[Any, bool]:
    """The value's variable, and whether Dynamo would have guarded its length."""
    withheld: list[Any] = []

    def install_guards(*guards: Any) -> Any:
        withheld.extend(each for each in guards if each is GuardBuilder.SEQUENCE_LENGTH)
        kept = (GuardBuilder.TYPE_MATCH if each is GuardBuilder.SEQUENCE_LENGTH else each for each in guards)
        return type(builder).install_guards(builder, *kept)

    builder.install_guards = install_guards
    try:
        return original(builder, value), bool(withheld)
    finally:
        vars(builder).pop("install_guards", None)


class _Lookups:
    """Makes Dynamo read and guard a dict with simple keys by key rather than by position, for one trace.

    Dynamo reads by position if the dict is a subclass or has a class for a key. It then guards the length of a
    subclass, and all the keys if one that came from a variable was absent. Code that sees the whole dict still gets a
    guard on all its keys, from Dynamo or through `notes.py`.
    """

    def __init__(self) -> None:
        self._keys: dict[Any, list[Any]] = {}  # by the source of the dict
        self._by_position: set[Any] = set()  # the sources of those that Dynamo reads by position
        self.contains = Switch()

    def built(self, original: Any, builder: Any, value: Any) -> Any:
        if not has_simple_keys(value):
            return original(builder, value)
        self._keys[builder.source] = list(dict.keys(value))
        variable, is_subclass = _built_without_length(original, builder, value)
        if is_subclass or not all(map(variables.ConstantVariable.is_literal, dict.keys(value))):
            self._by_position.add(builder.source)
            notes.read_by_key(builder.source)
        return variable

    def key_loaded(self, original: Any, source: Any, codegen: Any) -> None:
        """Load the key as a constant, so that the bytecode finds an item by key just as the guards do."""
        if source.base in self._by_position:
            codegen.append_output(codegen.create_load_const_unchecked(self._keys[source.base][source.index]))
        else:
            original(source, codegen)

    def seen_whole(self, original: Any, mapping: Any, *args: Any) -> Any:
        """Guard all the keys where Dynamo folds `bool(d)`, `any(d)` or `str([d])` to a constant with no such guard."""
        result = original(mapping, *args)
        if mapping.source in self._keys:
            mapping.install_dict_keys_match_guard()
        return result

    def negated(self, original: Any, builtin: Any, frame: Any, args: Any, kwargs: Any) -> Any:
        """Guard all the keys for `not d`, which Dynamo bakes in with no guard."""
        if isinstance(mapping := args[0].realize(), variables.ConstDictVariable):
            mapping.install_dict_keys_match_guard()
        return original(builtin, frame, args, kwargs)

    def measured(self, original: Any, mapping: Any) -> Any:
        if mapping.source in self._by_position:
            mapping.install_dict_keys_match_guard()
        return original(mapping)

    def item_read(self, original: Any, mapping: Any, frame: Any, key: Any) -> Any:
        """Guard that a key which was read is present, even if the code never uses the value."""
        if mapping.source in self._by_position and key in mapping:
            mapping.install_dict_contains_guard(frame, as_tested(key))
        return original(mapping, frame, key)

    def tested(self, original: Any, mapping: Any, frame: Any, tested: Any, *more: Any, **options: Any) -> None:
        if mapping.source in self._keys and not frame.output.side_effects.is_modified(mapping):
            key = (tested.vt if _TESTS_HASHED_KEYS else tested[0]).realize()
            constant = key.as_python_constant() if key.is_python_constant() else object()
            if not is_simple_key(constant):
                if mapping.source in self._by_position:  # such an object may still equal one of the keys
                    mapping.install_dict_keys_match_guard()
            elif key.source is not None and _is_literal(constant):
                tested = as_tested(variables.ConstantVariable.create(constant))
            elif key.source is not None:
                install_guard(key.source.make_guard(GuardBuilder.ID_MATCH))
                # Dynamo hashes some variables, such as NumPy's classes, by their source, and would not find this one.
                is_present = key in mapping
                if _TESTS_HASHED_KEYS:
                    options["key_present"] = is_present
                with self.contains.set_to(lambda *_: is_present):
                    return original(mapping, frame, as_tested(_sourceless(key)), *more, **options)  # type: ignore[no-any-return]
        original(mapping, frame, tested, *more, **options)


def _hashes_harmlessly(original: Any, key: Any) -> bool:
    """Accept `Enum` keys as safe. Torch 2.16 guards all of an OrderedDict if hashing a key runs any Python code."""
    return original(key) or (type(key).__hash__ is enum.Enum.__hash__ and type(key).__eq__ is object.__eq__)


def as_tested(key: Any) -> Any:
    """Wrap a key in the form that this torch's `install_dict_contains_guard` takes."""
    return dicts.HashableTracker(key) if _TESTS_HASHED_KEYS else [key]


def _sourceless(variable: Any) -> Any:
    copied = object.__new__(type(variable))
    vars(copied).update(vars(variable), source=None)
    return copied


class _Appends:
    """Guards the length of a list or a deque only once the trace has looked at its items.

    Dynamo guards it on sight, and replays an `append` by writing all the items again. Here, what was added to a list
    that nothing has looked at is replayed by `extend`.
    """

    def __init__(self) -> None:
        self._unread: dict[int, Any] = {}  # the variables, by their id
        self._added: collections.Counter[int] = collections.Counter()
        self._growing: Any = None

    def get_items(self, variable: Any) -> Any:
        if variable is not self._growing:
            self._read(variable)
        return vars(variable)["items"]

    def set_items(self, variable: Any, items: Any) -> None:
        if variable is not self._growing:
            self._read(variable)
        vars(variable)["items"] = items

    def _read(self, variable: Any) -> None:
        if self._unread.pop(id(variable), None) is not None:
            install_guard(variable.source.make_guard(GuardBuilder.SEQUENCE_LENGTH))

    def built(self, original: Any, builder: Any, value: Any) -> Any:
        if type(value) not in (list, collections.deque):
            return original(builder, value)
        variable, is_withheld = _built_without_length(original, builder, value)
        if is_withheld and isinstance(variable, BaseListVariable) and variable.source is not None:
            self._unread[id(variable)], self._added[id(variable)] = variable, 0
        elif is_withheld:
            builder.install_guards(GuardBuilder.SEQUENCE_LENGTH)
        return variable

    def cloned(self, original: Any, variable: Any, **changes: Any) -> Any:
        self._read(variable)
        return original(variable, **changes)

    def call(self, original: Any, frame: Any, function: Any, args: Any, kwargs: Any) -> Any:
        function = function.realize()
        owner, method = vars(function).get("obj"), notes.method_name(function)
        if method not in ("append", "extend") or owner is None or len(args) != 1 or kwargs:
            return original(frame, function, args, kwargs)
        with self._grown(owner, args if method == "append" else _items(args[0])):
            return original(frame, function, args, kwargs)

    def added_in_place(self, frame: Any, instruction: Any) -> AbstractContextManager[None] | None:
        if self._unread and opcodes.name_of(instruction) == "INPLACE_ADD":
            owner, other = frame.stack[-2:]
            if isinstance(owner.realize(), BaseListVariable):
                return self._grown(owner, _items(other))
        return None

    @contextmanager
    def _grown(self, owner: Any, added: Any) -> Iterator[None]:
        """Let Dynamo add these items to the list during the block, without counting that as a read."""
        owner = owner.realize()
        if added is None or id(owner) not in self._unread:
            yield
            return
        self._growing = owner
        try:
            yield
        finally:
            self._growing = None
        self._added[id(owner)] += len(added)

    def replayed(self, original: Any, effects: Any, codegen: Any, *args: Any, **kwargs: Any) -> Any:
        """Emit `extend` for each unread list that grew. It stays marked as changed, as Dynamo generates code twice."""
        changed = {id(each) for each in effects._get_modified_vars()}
        grown = [each for key, each in self._unread.items() if key in changed]
        for variable in grown:
            added = list(itertools.islice(reversed(vars(variable)["items"]), self._added[id(variable)]))[::-1]
            codegen(variable.source)
            codegen.load_method("extend")
            codegen.foreach(added)
            codegen.append_output(create_instruction("BUILD_TUPLE", arg=len(added)))
            codegen.call_method(1)
            codegen.append_output(create_instruction("POP_TOP"))
            variable.mutation_type.is_modified = False
        try:
            return original(effects, codegen, *args, **kwargs)
        finally:
            for variable in grown:
                variable.mutation_type.is_modified = True


def _items(variable: Any) -> list[Any] | None:
    """The items of a plain list or tuple, or None for any other iterable, which could run code as it is iterated."""
    variable = variable.realize()
    is_plain = isinstance(variable, variables.ListVariable | variables.TupleVariable)
    return list(variable.items) if is_plain else None


@repair(SPEED, "test_a_dict_that_is_only_looked_up_may_change_elsewhere")
def lookups_by_key() -> Patches:
    lookups, kind = _Lookups(), dicts.ConstDictVariable
    yield Wrap(builders.VariableBuilder, "_wrap", lookups.built)
    yield Wrap(ConstDictKeySource, "reconstruct", lookups.key_loaded)
    yield Wrap(kind, "install_dict_contains_guard", lookups.tested)
    yield Wrap(kind, "__contains__", lookups.contains)
    yield Wrap(kind, "len", lookups.measured)
    yield OnBuiltin([operator.not_], lookups.negated)
    for name in ("getitem_const", "getitem_const_raise_exception_if_absent"):
        yield Wrap(kind, name, lookups.item_read)
    for name in _SEEING_A_DICT_WHOLE:
        yield Wrap(kind, name, lookups.seen_whole)


@repair(SPEED, "test_a_dict_that_is_only_looked_up_may_change_elsewhere[OrderedDict]", since=(2, 16))
def enums_as_keys() -> Patches:
    yield Wrap(builders, "_safe_ordered_dict_key", _hashes_harmlessly)


@repair(SPEED, "test_a_list_that_is_only_appended_to_is_traced_once")
def unread_lists() -> Patches:
    """Intercept `items`, through which Dynamo does every read of a list. Its bookkeeping uses `__dict__`."""
    appends = _Appends()
    yield Put(BaseListVariable, "items", property(appends.get_items, appends.set_items))
    yield Wrap(builders.VariableBuilder, "_wrap", appends.built)
    yield Wrap(BaseListVariable, "clone", appends.cloned)
    yield Wrap(InstructionTranslatorBase, "call_function", appends.call)
    yield OnInstruction(["INPLACE_ADD", "BINARY_OP"], appends.added_in_place)
    yield Wrap(SideEffects, "codegen_update_mutated", appends.replayed)
