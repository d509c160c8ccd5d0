"""Tracing `table[name]` and `name in table` without fixing the name, so that one trace serves every LoRA adapter.

Dynamo guards a string on its value as soon as code uses it. An open key is one that has so far only been looked up in
dicts from outside the call. The item then gets a source that holds the key's own source, so the guards and the bytecode
look it up by whatever the key is in each call. Any other use of the string makes Dynamo guard its value as usual.
"""

import dataclasses
import functools
import re
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

from torch._dynamo import source as sources
from torch._dynamo.bytecode_transformation import create_binary_subscr
from torch._dynamo.guards import GuardBuilder, install_guard
from torch._dynamo.symbolic_convert import InstructionTranslator, InstructionTranslatorBase
from torch._dynamo.variables import ConstantVariable, ConstDictVariable, TupleVariable, VariableTracker, lazy
from torch._dynamo.variables.functions import UserMethodVariable
from torch.nn import ModuleDict, ParameterDict

from magi_compiler._torch import attributes
from magi_compiler._torch.dynamo import opcodes
from magi_compiler._torch.dynamo.dispatchers import OnInstruction
from magi_compiler._torch.names import name_in
from magi_compiler._torch.patches import SPEED, Patches, Wrap, renamed, repair

_LAZY = (lazy.LazyVariableTracker, getattr(lazy, "LazyConstantVariable", None))
_LIST_KEYS = (ModuleDict.keys.__code__, ParameterDict.keys.__code__)
# The dicts in which torch's containers keep their items, and those in which they keep their keys.
_ITEMS = {ModuleDict: attributes.SUBMODULES, ParameterDict: attributes.MEMBER_DICTS[0]}
_KEYS = {ModuleDict: attributes.SUBMODULES, ParameterDict: name_in("torch.nn:ParameterDict()", "_keys")}


@dataclasses.dataclass(frozen=True)
class ItemByKey(sources.ChainedSource):
    """The item of the dict `base` whose key is found at the source `key`."""

    key: Any
    traced_key: str

    def reconstruct(self, codegen: Any) -> None:
        codegen(self.base)
        codegen(self.key)
        codegen.append_output(create_binary_subscr())

    @functools.cached_property
    def _name_template(self) -> str:
        return "{0}[" + self.key.name.replace("{", "{{").replace("}", "}}") + "]"


def OPEN_KEY(builder: Any, guard: Any, table: Any, is_present: bool) -> None:
    """Guard that a string is, or is not, a key of `table`. Dynamo's own checker pins the string and all the keys."""
    builder.CONSTANT_MATCH(guard)
    builder.DICT_KEYS_MATCH(table.make_guard(GuardBuilder.DICT_KEYS_MATCH))


@repair(SPEED, "test_each_layer_finds_its_adapter_by_its_own_name")
def unguarded_keys(names: Collection[str]) -> Patches:
    """Leave open the strings in attributes of these names, alone or in a list."""
    if not names:
        return
    pattern = re.compile(rf"\.({'|'.join(names)})(\[\d+\])?$")
    yield OnInstruction(["BINARY_SUBSCR", "BINARY_OP"], functools.partial(_subscript, pattern))
    yield OnInstruction(["CONTAINS_OP"], functools.partial(_membership, pattern))
    yield Wrap(InstructionTranslatorBase, "call_function", _deferring_keys)


class _Table(NamedTuple):
    """A plain dict from outside the call."""

    source: Any
    value: dict[Any, Any]


def _subscript(pattern: re.Pattern[str], frame: Any, instruction: Any) -> None:
    container, key = frame.stack[-2:]
    if opcodes.name_of(instruction) != "BINARY_SUBSCR" or not _is_open(key, pattern):
        return
    if (table := _table_of(frame, container, _ITEMS)) is not None and _note_lookup(table, key):
        name = key.peek_value()
        item = VariableTracker.build(frame, table.value[name], ItemByKey(table.source, key.source, name))
        frame.stack[-2:] = [TupleVariable([item]), ConstantVariable.create(0)]  # from which Dynamo takes the item


def _membership(pattern: re.Pattern[str], frame: Any, instruction: Any) -> None:
    key, container = frame.stack[-2:]
    if _is_open(key, pattern):
        if isinstance(keys := vars(container).get("_cache"), _DeferredKeys):
            table = _if_unchanged(frame, keys.table)
        else:
            table = _table_of(frame, container, _KEYS)
        if table is not None:
            members = [ConstantVariable.create(0)] if _note_lookup(table, key) else []
            frame.stack[-2:] = [ConstantVariable.create(0), TupleVariable(members)]  # which gives the same answer


def _is_open(key: Any, pattern: re.Pattern[str]) -> bool:
    is_unread = type(key) in _LAZY and not key.is_realized() and key.peek_type() is str
    return is_unread and _is_from_the_call(key.source) and bool(pattern.search(key.source.name))


def _is_from_the_call(source: Any) -> bool:
    return source is not None and sources.is_from_local_source(source)


def _note_lookup(table: _Table, key: Any) -> bool:
    """Guard whether the key is in the table, and return that."""
    is_present = key.peek_value() in table.value
    install_guard(key.source.make_guard(functools.partial(OPEN_KEY, table=table.source, is_present=is_present)))
    return is_present


def _table_of(frame: Any, container: Any, members: Mapping[Any, str]) -> _Table | None:
    """The dict itself, or a container's dict among `members`. None for anything else, or if the trace changed it."""
    container = container.realize()
    member = members.get(type(vars(container).get("value")))
    if not (member or type(container) is ConstDictVariable) or not _is_from_the_call(container.source):
        return None
    if frame.output.side_effects.is_modified(container):
        return None
    source = sources.AttrSource(container.source, member) if member else container.source
    value = source.get_value({"L": frame.output.local_scope}, {}, {})
    return _if_unchanged(frame, _Table(source, value)) if type(value) is dict else None


def _if_unchanged(frame: Any, table: _Table) -> _Table | None:
    effects = frame.output.side_effects
    return None if table.value in effects and effects.is_modified(effects[table.value]) else table


def _deferring_keys(original: Any, frame: Any, function: Any, args: Any, kwargs: Any) -> Any:
    """Defer `keys()` of a `ModuleDict` or `ParameterDict`. Dynamo would guard all the keys, even for an `in` test."""
    method = function.realize()
    if isinstance(method, UserMethodVariable) and not (args or kwargs) and method.get_code() in _LIST_KEYS:
        if (table := _table_of(frame, getattr(method, renamed(method, "im_self", "obj")), _KEYS)) is not None:
            return frame.push(lazy.LazyVariableTracker(_DeferredKeys(table)))
    return original(frame, function, args, kwargs)


class _DeferredKeys(lazy.LazyCache):
    """A lazy `table.keys()`, made when Dynamo needs it. A view is live, so it may be made at any later time."""

    def __init__(self, table: _Table) -> None:
        super().__init__(table.value.keys(), table.source)
        self.table = table

    def realize(self) -> None:
        frame = InstructionTranslator.current_tx()
        self.vt = VariableTracker.build(frame, self.table.value, self.table.source).call_method(frame, "keys", [], {})
