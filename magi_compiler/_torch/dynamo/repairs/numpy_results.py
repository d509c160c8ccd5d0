"""Breaking the graph where torch's own NumPy, which Dynamo traces in place of the real one, would differ from it.

It gives other dtypes and ranks, as for `np.arange(3) / 2`, and has no scalars.
"""

import functools
import operator
import warnings
from typing import Any

import numpy as np
import torch
from torch._dynamo import utils
from torch._dynamo.bytecode_transformation import create_binary_subscr
from torch._dynamo.codegen import PyCodegen
from torch._dynamo.variables.tensor import NumpyNdarrayVariable
from torch.fx import Node, map_arg
from torch.utils._pytree import tree_leaves

from magi_compiler._torch import arrays, fx, shapes
from magi_compiler._torch.dynamo.breaks import break_graph
from magi_compiler._torch.dynamo.dispatchers import OnBuiltin
from magi_compiler._torch.patches import WRONG_RESULT, Patches, Wrap, repair

_IS_SCALAR = "magi_is_numpy_scalar"  # in a node's meta
_REMEDY = "Python runs it with NumPy itself."


def _run_node(original: Any, tracer: Any, node: Any, args: Any, kwargs: Any, *rest: Any) -> Any:
    result = original(tracer, node, args, kwargs, *rest)
    if (recipe := arrays.recipe_of(node.target)) is not None and recipe[0] != "attribute":
        expected = _tried(recipe, node)
        if expected is not None and list(map(_form, tree_leaves(result))) != list(map(_form, tree_leaves(expected))):
            break_graph(f"It calls NumPy's {recipe[1]}, whose result torch would give another type or rank", _REMEDY)
        node.meta[_IS_SCALAR] = isinstance(expected, np.generic)
    return result


def _tried(recipe: arrays.Recipe, node: Node) -> Any:
    """Run the node's call in real NumPy on made-up operands, and return the result. None if NumPy raises."""
    kind, name = recipe
    try:
        operands, keywords = map_arg((node.args, node.kwargs), _made_up)
        if kind == "method":
            function = getattr(operands[0], name)
        else:
            function = functools.reduce(getattr, name.split("."), operator if kind == "operator" else np)
        with warnings.catch_warnings(), np.errstate(all="ignore"):
            warnings.simplefilter("ignore")
            return function(*operands[kind == "method" :], **keywords)
    except Exception:  # NumPy raises many kinds
        return None


def _made_up(node: Node) -> Any:
    """A made-up NumPy operand like the node's value. A 0-d input is taken for a scalar, which it nearly always is."""
    if isinstance(value := node.meta[fx.EXAMPLE_VALUE], torch.Tensor):
        array = np.ones(list(map(shapes.guess, value.shape)), _dtype_name(value))
        return array[()] if node.op == "placeholder" or node.meta.get(_IS_SCALAR) else array
    if isinstance(value, torch.SymFloat):
        return 1.0
    return shapes.guess(value) if isinstance(value, torch.SymInt) else value


def _dtype_name(array: Any) -> str:
    return str(array.dtype).removeprefix("torch.")


def _form(value: Any) -> Any:
    if isinstance(value, torch.Tensor | np.ndarray | np.generic):
        return _dtype_name(value), value.ndim
    return type(value) is bool and value


def _class_tested(original: Any, builtin: Any, frame: Any, args: Any, kwargs: Any) -> Any:
    if isinstance(array := args[0].realize(), NumpyNdarrayVariable) and not array.ndim:
        scalar, classes = np.dtype(_dtype_name(array)).type(), args[1].as_python_constant()
        if isinstance(scalar, classes) != isinstance(np.asarray(scalar), classes):
            break_graph("It asks for the class of one of NumPy's scalars", _REMEDY)
    return original(builtin, frame, args, kwargs)


def _handed_on(original: Any, codegen: Any, value: Any, *args: Any, **kwargs: Any) -> None:
    """Index a NumPy scalar with `()` as it leaves the graph, or it would come out as a 0-d array."""
    original(codegen, value, *args, **kwargs)
    if type(value) is NumpyNdarrayVariable and value.proxy.node.meta.get(_IS_SCALAR):
        codegen.extend_output([codegen.create_load_const_unchecked(()), create_binary_subscr()])


@repair(WRONG_RESULT, "test_what_torch_would_get_wrong")
def types_and_ranks() -> Patches:
    yield Wrap(utils, "run_node", _run_node)
    yield OnBuiltin([isinstance], _class_tested)
    yield Wrap(PyCodegen, "__call__", _handed_on)
