"""Carrying the guards on one traced layer, or on one of its arguments, over to a later layer that is not traced.

The values on their paths are compared whole where that is cheap: the types, the keys of each dict, the length of each
list. That settles most kinds of guard, and leaves nothing to Dynamo having guarded all that it should.
"""

import copy
import dataclasses
import functools
import types
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import torch
from torch._dynamo import pgo, trace_rules
from torch._guards import Guard, Source

from magi_compiler._torch.dynamo import guards
from magi_compiler._torch.dynamo.layer_reuse import paths
from magi_compiler._torch.dynamo.layer_reuse.paths import Unrepeatable, Values
from magi_compiler._torch.dynamo.layer_reuse.structures import are_equal

# Types whose identity no code depends on. Some are made anew on each access.
_WITHOUT_IDENTITY = (
    int,
    float,
    str,
    bytes,
    tuple,
    types.NoneType,
    types.MethodType,
    types.MappingProxyType,
    torch.device,
)
_SETTLED_BY_LIKENESS = {"type", "length", "keys", "contains", "lacks", "absent from dict", "not none", "tensor"}
_NOTES_SETTLED_BY_LIKENESS = {"iterated", "keyed", "key", "written"}


class _Access(NamedTuple):
    source: Any
    above: int  # the step of its base
    loads: list[tuple[Any, Any]]
    fields: dict[str, Any]  # those of the source, apart from its base
    value: Any


class Anchor:
    """The values that a trace read through one source, such as `self.layers[0]`, and their guards.

    `move` finds their counterparts under another source, or raises `Unrepeatable`.
    """

    def __init__(self, source: Any, values: Values, found: Sequence[Guard], free: Collection[str]) -> None:
        """Index the guards `found` below the source. The values of the sources named in `free` may differ."""
        self.name, self._values = source.name, values
        self.steps = [_Access(source, -1, [], {}, values[source])]
        self._places = {source: 0}
        self.guards = [(self.place(each.originating_source), each) for each in found if each.name not in free]
        for _, guard in self.guards:
            for other in sources_in(guard):
                if paths.is_below(other, self.name):
                    self.place(other)

    def place(self, source: Any) -> int:
        """The index of the source in `steps`, to which it is added if it is new."""
        if source.name == self.name:
            return 0
        if source not in self._places:
            if not paths.starts_with_any(source, (self.name,)):
                raise Unrepeatable(f"it finds an item by {source.name}")
            fields = {each.name: getattr(source, each.name) for each in dataclasses.fields(source) if each.init}
            above = self.place(fields.pop("base"))
            fields.update({name: _Place(self.place(each)) for name, each in fields.items() if isinstance(each, Source)})
            self.steps.append(_Access(source, above, paths.loads(source), fields, self._values[source]))
            self._places[source] = len(self.steps) - 1
        return self._places[source]

    def move(self, source: Any, pairs: dict[int, tuple[Any, Any]]) -> "Moved":
        """Find and check the counterparts below another source. `pairs` collects each object with its counterpart."""
        found = [self._values[source]]
        for step in self.steps[1:]:
            found.append(paths.follow(found[step.above], step.loads))
        for step, new in zip(self.steps, found, strict=True):
            if step.value is not new and not _are_alike(step.value, new):
                raise Unrepeatable(f"{step.source.name} differs")
            if (
                not isinstance(new, _WITHOUT_IDENTITY)
                and pairs.setdefault(id(step.value), (step.value, new))[1] is not new
            ):
                raise Unrepeatable(f"{step.source.name} is shared in another way")
        sources = [source]
        for step in self.steps[1:]:
            fields = {name: sources[each] if type(each) is _Place else each for name, each in step.fields.items()}
            sources.append(type(step.source)(base=sources[step.above], **fields))
        moved = Moved(self, sources, found, self._values)
        for number, guard in self.guards:
            if not _holds(guard, self.steps[number].value, found[number], moved):
                raise Unrepeatable(f"{guard.name} differs")
        return moved


class _Place(int):
    """A reference from one source's fields to another source, as an index into `steps`."""


class Moved(NamedTuple):
    """The values and sources that correspond to an `Anchor`'s, under another source such as `self.layers[1]`."""

    anchor: Anchor
    sources: list[Any]
    found: list[Any]
    values: Values

    def source_for(self, old: Any) -> Any:
        return self.sources[self.anchor.place(old)] if paths.is_below(old, self.anchor.name) else old

    def value_for(self, old: Any) -> Any:
        return self.found[self.anchor.place(old)] if paths.is_below(old, self.anchor.name) else self.values[old]

    def histories(self, frame: Any) -> dict[str, Any]:
        """Dynamo's `automatic_dynamic` entries for the new layer's numbers, by which one that changes turns dynamic."""
        seen = pgo.get_code_state()[pgo.CodeId.make(frame.output.root_tx.f_code)].automatic_dynamic
        entries = {}
        for number, guard in self.anchor.guards:
            if type(self.found[number]) in (int, float) and (entry := seen.get(guard.name)) is not None:
                if seen.get(name := self.sources[number].name, entry) != entry:
                    raise Unrepeatable(f"{name} has changed before")
                entries[name] = copy.copy(entry)
        return entries

    def install(self, frame: Any, histories: dict[str, Any]) -> None:
        """Install the guards on the new sources, except tensors', which are installed as they become graph inputs."""
        output = frame.output
        pgo.get_code_state()[pgo.CodeId.make(output.root_tx.f_code)].automatic_dynamic.update(histories)
        for number, guard in self.anchor.guards:
            if guards.meaning_of(guard) != "tensor":
                create = self._with_new_options(guard.create_fn, self.found[number])
                new = Guard(self.sources[number], create, user_stack=guard.user_stack)
                output.guards.add(new, collect_debug_stack=False)
        for step, source in zip(self.anchor.steps, self.sources, strict=True):
            if isinstance(step.value, dict) and step.source in output.guard_on_key_order:
                output.guard_on_key_order.add(source)

    def _with_new_options(self, create: Any, value: Any) -> Any:
        options = create.keywords if isinstance(create, functools.partial) else {}
        changed = {name: self.source_for(each) for name, each in options.items() if isinstance(each, Source)}
        if "value" in options:
            changed["value"] = value
        return functools.partial(create, **changed) if changed else create


def sources_in(guard: Guard) -> list[Any]:
    """The other sources that the guard relates its own to."""
    options = guard.create_fn.keywords if isinstance(guard.create_fn, functools.partial) else {}
    arguments = [source for _, source in options.get("arguments", ())]
    return [each for each in (*options.values(), *arguments) if isinstance(each, Source)]


def _are_alike(old: Any, new: Any) -> bool:
    if type(old) is not type(new):
        return False
    if isinstance(old, dict):
        return len(old) == len(new) and all(map(are_equal, dict.keys(old), dict.keys(new))) and _in_one_order(old, new)
    if isinstance(old, set | frozenset):
        return are_equal(list(old), list(new))
    if isinstance(old, list | tuple) and len(old) != len(new):
        return False
    if isinstance(old, types.FunctionType):
        return _are_one_function(old, new) and vars(old).keys() == vars(new).keys()
    if isinstance(old, torch.Tensor | int | float | str | tuple):
        return True
    if isinstance(old, type | types.ModuleType):
        return False
    return not type(old).__dictoffset__ or _attributes(old).keys() == _attributes(new).keys()


def _attributes(value: Any) -> dict[str, Any]:
    return object.__getattribute__(value, "__dict__")  # type: ignore[no-any-return]


def _in_one_order(old: Any, new: Any) -> bool:
    """Whether two dicts iterate in the same order. An `OrderedDict` keeps an order of its own."""
    return type(old) is dict or not old or are_equal(list(old), list(new))


def _are_one_function(old: Any, new: Any) -> bool:
    """Whether two functions are interchangeable, like two lambdas from one line. Closures are guarded separately."""
    if not (isinstance(old, types.FunctionType) and isinstance(new, types.FunctionType)):
        return old is new
    return (
        old.__code__ is new.__code__
        and old.__globals__ is new.__globals__
        and (len(old.__defaults__ or ()), list(old.__kwdefaults__ or ()))
        == (len(new.__defaults__ or ()), list(new.__kwdefaults__ or ()))
        and trace_rules.lookup_callable(old) is trace_rules.lookup_callable(new)
    )


def _holds(guard: Guard, old: Any, new: Any, moved: Moved) -> bool:
    """Whether a guard on the traced layer's value `old` also holds for `new`, the same value in a later layer."""
    meaning = guards.meaning_of(guard)
    options = guard.create_fn.keywords if isinstance(guard.create_fn, functools.partial) else {}
    if meaning == "same object" or options.get("what") in ("same", "compared"):
        [other] = sources_in(guard)
        return (old is moved.values[other]) == (new is moved.value_for(other))
    if meaning == "open key":  # the two dicts have equal keys, if they are below the anchor too
        return paths.is_below(options["table"], moved.anchor.name) and old == new
    if old is new:
        return True
    if meaning in _SETTLED_BY_LIKENESS:
        is_known = isinstance(old, dict | list | tuple | set | frozenset)
        return meaning not in ("length", "keys", "contains", "lacks") or is_known
    if meaning == "note" and options["what"] in _NOTES_SETTLED_BY_LIKENESS:
        return True
    check = _CHECKS.get(options["what"] if meaning == "note" else meaning)
    return check is not None and check(old, new, options)


def _are_one_method(old: Any, new: Any, options: dict[str, Any]) -> bool:
    is_method = isinstance(old, types.MethodType) and isinstance(old.__self__, torch.nn.Module)
    return is_method and old.__func__ is new.__func__ and type(old.__self__) is type(new.__self__)


_CHECKS: dict[str | None, Callable[[Any, Any, dict[str, Any]], bool]] = {
    "constant": lambda old, new, _: are_equal(old, new),
    "function": lambda old, new, _: _are_one_function(old, new),
    "method": _are_one_method,
    "has attribute": lambda old, new, given: (
        "attr" in given and hasattr(old, given["attr"]) == hasattr(new, given["attr"])
    ),
    "instance": lambda old, new, given: isinstance(old, given["base"]) == isinstance(new, given["base"]),
}
