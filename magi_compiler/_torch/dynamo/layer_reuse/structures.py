"""Dynamo's variables, taken apart into a structure of containers and its leaves, and put together again."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from torch._dynamo.variables import (
    ConstantVariable,
    ConstDictVariable,
    ListVariable,
    SymNodeVariable,
    TensorVariable,
    TupleVariable,
)
from torch._dynamo.variables.base import ValueMutationNew
from torch._dynamo.variables.lazy import LazyVariableTracker
from torch._dynamo.variables.lists import SizeVariable

from magi_compiler._torch.dynamo.constants import is_literal
from magi_compiler._torch.dynamo.layer_reuse.paths import Unrepeatable

_IMMUTABLE = (TupleVariable, SizeVariable)
Structure = Any  # None for a leaf, or else the container's class, its keys, and the structure of each item


class Flat(NamedTuple):
    structure: Structure
    leaves: list[Any]
    containers: list[Any]


def known(variable: Any) -> Any:
    """Unwrap a lazy variable of Dynamo's if it has been realised, or else return it as it is. This adds no guard."""
    while is_lazy(variable) and variable.is_realized():
        variable = variable.unwrap()
    return variable


def is_lazy(variable: Any) -> bool:
    return issubclass(type(variable), LazyVariableTracker)


def is_constant(variable: Any) -> bool:
    return is_literal(variable) and not isinstance(variable.value, list | set | dict)


def has_node(variable: Any) -> bool:
    return type(variable) in (TensorVariable, SymNodeVariable)


def is_computed(variable: Any) -> bool:
    """Whether the variable is a tensor that the graph computes. Some have a source all the same, as `weight.T` does."""
    return type(variable) is TensorVariable and variable.proxy.node.op != "placeholder"


def flatten(variable: Any, only_immutable: bool = False) -> Flat:
    """Split a variable into structure and leaves. A container with a source is a leaf: the trace did not make it."""
    leaves: list[Any] = []
    containers: list[Any] = []

    def visit(each: Any) -> Structure:
        kind = type(each := known(each))
        is_open = kind in _IMMUTABLE or (not only_immutable and (kind is ListVariable or _is_plain_dict(each)))
        if not is_open or each.source is not None:
            leaves.append(each)
            return None
        if kind not in _IMMUTABLE and any(each is other for other in containers):
            raise Unrepeatable("one container is passed twice")
        containers.append(each)
        if kind is ConstDictVariable:
            return kind, tuple(key.vt.value for key in each.items), tuple(map(visit, each.items.values()))
        return kind, (), tuple(map(visit, each.items))

    return Flat(visit(variable), leaves, containers)


def _is_plain_dict(variable: Any) -> bool:
    if type(variable) is not ConstDictVariable or variable.python_type() is not dict:
        return False
    return all(is_constant(key.vt) and type(key.vt.value) is str for key in variable.items)


def rebuild(structure: Structure, leaves: Iterator[Any]) -> Any:
    if structure is None:
        return next(leaves)
    kind, keys, inner = structure
    items = [rebuild(each, leaves) for each in inner]
    if kind is ConstDictVariable:
        return kind(dict(zip(map(ConstantVariable.create, keys), items, strict=True)), mutation_type=ValueMutationNew())
    return kind(items) if kind in _IMMUTABLE else kind(items, mutation_type=ValueMutationNew())


def flatten_call(args: Any, kwargs: Any) -> Flat:
    flat = flatten(TupleVariable([*args, *kwargs.values()]))
    return flat._replace(structure=(flat.structure, tuple(kwargs)))


def flatten_result(value: Any) -> Flat:
    """Flatten what a stateful object, such as a KV cache, returns. Lists and dicts stay leaves: it may hold them."""
    flat = flatten(value.realize(), only_immutable=True)
    return flat._replace(leaves=[each.realize() for each in flat.leaves])


def rebuild_call(structure: Structure, leaves: Iterator[Any]) -> tuple[list[Any], dict[str, Any]]:
    items, keywords = rebuild(structure[0], leaves).items, structure[1]
    positional = len(items) - len(keywords)
    return items[:positional], dict(zip(keywords, items[positional:], strict=True))


def are_equal(one: Any, other: Any) -> bool:
    """Whether two constants are strictly equal. 1 differs from True, and 0.0 from -0.0."""
    if one is other or type(one) is not type(other):
        return one is other
    if isinstance(one, tuple | list):
        return len(one) == len(other) and all(map(are_equal, one, other))
    is_printed_whole = type(one) in (int, float, complex, str, bytes, range) or type(one).__module__ == "torch"
    return is_printed_whole and not hasattr(one, "__torch_function__") and one == other and repr(one) == repr(other)
