"""Repairs for objects that Dynamo compares differently from Python."""

import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch._dynamo.variables import (
    BuiltinVariable,
    ConstantVariable,
    TupleVariable,
    UserDefinedObjectVariable,
    UserMethodVariable,
)
from torch._dynamo.variables.tensor import NumpyNdarrayVariable, TensorVariable

from magi_compiler._torch import versions
from magi_compiler._torch.dynamo.breaks import break_graph
from magi_compiler._torch.dynamo.constants import is_literal
from magi_compiler._torch.dynamo.dispatchers import COMPARISONS, IDENTITY_TESTS, on_comparisons
from magi_compiler._torch.dynamo.method_names import COMPARE, HASHING
from magi_compiler._torch.patches import SPEED, WRONG_RESULT, Patches, Wrap, repair

_SHARED_INTS = range(-5, 257)  # Python has one object for each of these
_COPYABLE = (int, float, str, bytes, tuple)


def has_own_equality(variable: Any) -> bool:
    return isinstance(variable, UserDefinedObjectVariable) and variable.python_type().__eq__ is not object.__eq__


def _compare_methods(original: Any, method: Any, frame: Any, other: Any, name: str) -> Any:
    """Compare bound methods by their objects too. Up to torch 2.14, Dynamo compares only the functions."""
    if name in ("__eq__", "__ne__") and isinstance(other, UserMethodVariable):
        is_same = BuiltinVariable(operator.is_).call_function(frame, [method.obj, other.obj], {})
        if not is_same.as_python_constant():
            return ConstantVariable.create(name == "__ne__")
    return original(method, frame, other, name)


def _identity_tested(frame: Any, pair: Sequence[Any]) -> list[Any]:
    """Break at `is` between equal numbers, strings or bound methods, whose identity depends on how they were made."""
    one, other = (each.unwrap() for each in pair)
    is_none = any(is_literal(each) and each.value is None for each in (one, other))
    if one is not other and not is_none and not versions.is_versioned_file(frame.f_code.co_filename):
        one, other = one.realize(), other.realize()
        if one is not other and _may_be_either(one, other):
            break_graph("It asks with `is` whether two equal values are one object", "`==` needs no break.")
    return list(pair)


def _is_literal_or_tuple(variable: Any) -> bool:
    return (is_literal(variable) or type(variable) is TupleVariable) and variable.is_python_constant()


def _may_be_either(one: Any, other: Any) -> bool:
    if isinstance(one, UserMethodVariable) and isinstance(other, UserMethodVariable):
        return one.fn is other.fn
    if not all(map(_is_literal_or_tuple, (one, other))):
        return False
    first, second = one.as_python_constant(), other.as_python_constant()
    is_unique = (type(first) is int and first in _SHARED_INTS) or first in ((), "")
    return type(first) is type(second) and type(first) in _COPYABLE and first == second and not is_unique


def _hash_of_array(*args: Any) -> None:
    """Break where a NumPy scalar is hashed. Dynamo holds it as a tensor, which hashes by identity."""
    break_graph("It uses one of NumPy's scalars as a key")


def _compare_keys(original: Any, key: Any, other: Any) -> Any:
    """Break at a key with its own `__eq__` that Dynamo finds unequal. Torch 2.13 compares such keys by identity."""
    if not (is_equal := original(key, other)) and has_own_equality(key):
        break_graph(f"It uses a {key.python_type().__name__} as a key, which has an __eq__ of its own")
    return is_equal


def _tensor_beside_text(frame: Any, operands: Sequence[Any]) -> list[Any]:
    """Compare a string with None in place of a tensor, for the same answer. Before 2.13, Dynamo breaks the graph.

    The autoencoders of Wan in diffusers keep either a tensor or a string in each slot of their cache.
    """
    operands = [each.realize() for each in operands]
    if not any(is_literal(each) and type(each.value) is str for each in operands):
        return list(operands)
    plain = (torch.Tensor, torch.nn.Parameter)
    return [
        ConstantVariable.create(None) if type(x) is TensorVariable and x.class_type in plain else x for x in operands
    ]


@repair(SPEED, "test_a_tensor_is_unequal_to_a_string_in_one_graph", until=(2, 12))
def tensors_beside_strings() -> Patches:
    yield from on_comparisons(COMPARISONS, _tensor_beside_text)


@repair(WRONG_RESULT, "test_a_case[two large ints]")
def identity_of_equal_values() -> Patches:
    yield from on_comparisons(IDENTITY_TESTS, _identity_tested)


@repair(WRONG_RESULT, "test_an_expression[THREE.read ==]", since=(2, 13), until=(2, 14))
def bound_methods() -> Patches:
    yield Wrap(UserMethodVariable, COMPARE, _compare_methods)


@repair(WRONG_RESULT, "test_an_expression[ARRAY]")
def numpy_scalars_as_keys() -> Patches:
    for name in HASHING:
        yield Wrap(NumpyNdarrayVariable, name, _hash_of_array)


@repair(WRONG_RESULT, "test_an_expression[.get(Named(3))]", since=(2, 13), until=(2, 13))
def keys_with_own_equality() -> Patches:
    yield Wrap(UserDefinedObjectVariable, "is_python_equal", _compare_keys)
