"""Serialisable descriptions of the NumPy calls in a graph.

Dynamo turns each into a call of torch's own NumPy, wrapped in an object that it makes on the spot. Such an object has
no name by which another process could find it, and its class lives in Dynamo, which a warm start must not import. So
stored code holds a recipe, from which `numpy_call` builds an equivalent function. This can go when Dynamo puts ops in
the graph.
"""

import functools
import importlib
import operator
from collections.abc import Callable
from typing import Any

import torch

from magi_compiler._torch.names import name_in

_UTILS = "torch._dynamo.utils"
_FUNCTION = name_in(_UTILS, "numpy_to_tensor_wrapper")
_METHOD = name_in(_UTILS, "numpy_method_wrapper")
_OPERATOR = name_in(_UTILS, "numpy_operator_wrapper")
_ATTRIBUTE = name_in(_UTILS, "numpy_attr_wrapper")
_PACKAGE = "torch._numpy"

Recipe = tuple[str, str]  # the kind of call, and the name of what is called


def recipe_of(callee: Any) -> Recipe | None:
    """Describe one of Dynamo's NumPy wrappers by kind and name. Returns None for any other callee."""
    if getattr(callee, "__module__", None) != _UTILS:
        return None
    kind = type(callee).__name__
    if kind == _FUNCTION:
        return next((("function", path) for path, function in _functions().items() if function is callee.f), None)
    if kind == _METHOD:
        return "method", callee.method
    if kind == _OPERATOR:
        name = callee.op.__name__
        return ("operator", name) if getattr(operator, name, None) is callee.op else None
    return ("attribute", "") if getattr(callee, "__name__", None) == _ATTRIBUTE else None


def numpy_call(recipe: Recipe) -> Callable[..., Any]:
    """Build the function that a recipe describes. It takes and returns tensors where NumPy would have arrays."""
    kind, name = recipe
    array = _with_default_dtypes().ndarray

    def lift(value: Any) -> Any:
        return array(value) if isinstance(value, torch.Tensor) else value

    def lower(value: Any) -> Any:
        if isinstance(value, tuple | list):
            return type(value)(map(lower, value))
        return value.tensor if isinstance(value, array) else value

    if kind == "function":
        return lambda *args, **kwargs: lower(_functions()[name](*args, **kwargs))
    if kind == "method":
        return lambda owner, *args, **kwargs: lower(getattr(lift(owner), name)(*args, **kwargs))
    if kind == "operator":
        return lambda *operands: lower(getattr(operator, name)(*map(lift, operands)))
    return lambda owner, attribute: lower(getattr(lift(owner), attribute))


def copy_of_result(recipe: Recipe, /, *args: Any, **kwargs: Any) -> Any:
    """Make a call that gives a copy in NumPy and a view in torch's, such as `flatten()` or `array[0]`."""
    return numpy_call(recipe)(*args, **kwargs).clone()


def as_numpy(value: Any) -> Any:
    """Convert graph outputs to NumPy arrays, as Dynamo's bytecode does where the traced code held arrays."""
    if isinstance(value, tuple | list):
        return type(value)(map(as_numpy, value))
    return value.numpy(force=True) if isinstance(value, torch.Tensor) else value


@functools.cache
def _functions() -> dict[str, Any]:
    package = importlib.import_module(_PACKAGE)
    homes = {"": package, **{f"{name}.": getattr(package, name) for name in ("fft", "linalg", "random")}}
    return {path + name: each for path, home in homes.items() for name, each in vars(home).items() if callable(each)}


def _with_default_dtypes() -> Any:
    """Import `torch._numpy` with NumPy's default dtypes, which our traces use. It would import Dynamo to get them."""
    dtypes: Any = importlib.import_module(f"{_PACKAGE}._dtypes_impl")
    if dtypes._default_dtypes is None:
        dtypes._default_dtypes = dtypes.DefaultDTypes(torch.float64, torch.complex128, torch.int64)
    return importlib.import_module(_PACKAGE)
