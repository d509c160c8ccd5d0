"""Objects that Dynamo compares otherwise than Python does."""

import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch._dynamo.variables import BuiltinVariable, ConstantVariable, UserDefinedObjectVariable, UserMethodVariable
from torch._dynamo.variables.base import VariableTracker
from torch._dynamo.variables.tensor import NumpyNdarrayVariable, TensorVariable

from magi_compiler._torch import versions
from magi_compiler._torch.breaks import break_graph
from magi_compiler._torch.dispatchers import on_comparisons

# The methods through which this release of torch hashes and compares a variable.
if versions.release() < (2, 13):
    HASHING, COMPARING = ["get_python_hash"], []
else:
    HASHING = ["is_hashable", "tp_hash_impl" if hasattr(VariableTracker, "tp_hash_impl") else "hash_impl"]
    COMPARING = ["richcompare_impl" if versions.release() < (2, 14) else "tp_richcompare_impl"]


def has_own_equality(variable: Any) -> bool:
    return isinstance(variable, UserDefinedObjectVariable) and variable.python_type().__eq__ is not object.__eq__


def _compare_methods(original: Any, method: Any, frame: Any, other: Any, name: str) -> Any:
    """Up to torch 2.14, Dynamo looks at the function alone, and not at the object to which it is bound."""
    if name in ("__eq__", "__ne__") and isinstance(other, UserMethodVariable):
        is_same = BuiltinVariable(operator.is_).call_function(frame, [method.obj, other.obj], {})
        if not is_same.as_python_constant():
            return ConstantVariable.create(name == "__ne__")
    return original(method, frame, other, name)


def _hash_of_array(*args: Any) -> None:
    """Dynamo holds NumPy's scalars as tensors, which are keys by their identity."""
    break_graph("It uses one of NumPy's scalars as a key")


def _compare_keys(original: Any, key: Any, other: Any) -> Any:
    """Torch 2.13 compares keys of equal hashes by identity."""
    if not (is_equal := original(key, other)) and has_own_equality(key):
        break_graph(f"It uses a {key.python_type().__name__} as a key, which has an __eq__ of its own")
    return is_equal


def _tensor_beside_text(frame: Any, operands: Sequence[Any]) -> list[Any]:
    """A tensor is unequal to any string, just as None is. Before torch 2.13, Dynamo breaks the graph there.

    The autoencoders of Wan in diffusers keep either a tensor or a string in each slot of their cache.
    """
    operands = [each.realize() for each in operands]
    if not any(type(each) is ConstantVariable and type(each.value) is str for each in operands):
        return list(operands)
    plain = (torch.Tensor, torch.nn.Parameter)
    return [
        ConstantVariable.create(None) if type(x) is TensorVariable and x.class_type in plain else x for x in operands
    ]


def repairs() -> list[Any]:
    return [
        *(on_comparisons(_tensor_beside_text) if versions.release() < (2, 13) else ()),
        *((UserMethodVariable, name, _compare_methods) for name in COMPARING if versions.release() <= (2, 14)),
        *((NumpyNdarrayVariable, name, _hash_of_array) for name in HASHING),
        *[(UserDefinedObjectVariable, "is_python_equal", _compare_keys)] * (versions.release() == (2, 13)),
    ]
