"""Breaking the graph where torch's own NumPy, which Dynamo traces in place of the real one, would differ from it.

It gives other dtypes, as for `np.arange(3) / 2`, and other values, as for `a[3:0:-1]`. It has no scalars, and some of
its results are views where NumPy's are copies.
"""

import operator
import warnings
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch._dynamo import utils
from torch._dynamo.bytecode_transformation import create_binary_subscr
from torch._dynamo.codegen import PyCodegen
from torch._dynamo.source import NumpyTensorSource
from torch._dynamo.variables.tensor import NumpyNdarrayVariable
from torch.fx import Node, map_arg
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map_only

from magi_compiler._torch import arrays, fx, shapes
from magi_compiler._torch.dynamo.breaks import break_graph
from magi_compiler._torch.dynamo.dispatchers import OnBuiltin
from magi_compiler._torch.patches import WRONG_RESULT, Patches, Wrap, repair
from magi_compiler.containers import tensors_in

_IS_SCALAR = "magi_is_numpy_scalar"  # in a node's meta
_FAKE, _NUMPYS = fx.EXAMPLE_VALUE, (np.ndarray, np.generic)
_REMEDY = "Python runs it with NumPy itself."


def _run_node(original: Any, tracer: Any, node: Any, args: Any, kwargs: Any, *rest: Any) -> Any:
    result, sources = original(tracer, node, args, kwargs, *rest), node.all_input_nodes
    for each in sources:  # a 0-d input is taken for a scalar, which it nearly always is
        if type(getattr(each.meta.get("grapharg"), "source", None)) is NumpyTensorSource:
            each.meta[_IS_SCALAR] = not each.meta[_FAKE].ndim
    scalars = [each for each in sources if each.meta.get(_IS_SCALAR)]
    if (recipe := arrays.recipe_of(node.target)) is not None and recipe[0] != "attribute":
        return _checked(recipe, node, result)
    if node.target is operator.getitem and sources and _IS_SCALAR in sources[0].meta:  # as in a loop over an array
        node.meta[_IS_SCALAR] = getattr(result, "ndim", None) == 0
    elif isinstance(result, torch.Tensor) and scalars:
        # Eager takes a scalar for a Python number. A 0-d tensor may widen the result, and indexes otherwise in a list.
        given = map_arg((node.args, node.kwargs), lambda x: _made_up(x).item() if x in scalars else x.meta.get(_FAKE))
        is_widened = all(each.dtype != result.dtype for each in tensors_in(given) or [result])
        is_listed = node.target is operator.getitem and isinstance(args[1], list)
        if is_listed or (is_widened and original(tracer, node, *given, *rest).dtype != result.dtype):
            break_graph("It gives a NumPy scalar to an op, which would take it for a tensor", _REMEDY)
    return result


def _checked(recipe: arrays.Recipe, node: Node, result: Any) -> Any:
    """Run the node's call in both NumPys on made-up operands, and break if they differ. Returns its fake result."""
    (kind, name), expected, is_close = recipe, NotImplemented, False
    with suppress(Exception), _disable_current_modes(), warnings.catch_warnings(), np.errstate(all="ignore"):
        warnings.simplefilter("ignore")
        operands = map_arg((node.args, node.kwargs), lambda x: _made_up(x, x is node.all_input_nodes[0]))
        given, keywords = tree_map_only(torch.dtype, _dtype_name, operands)  # Dynamo has translated `int` and `float`
        args, kwargs = tree_map_only(_NUMPYS, lambda each: torch.from_numpy(np.array(each)), operands)
        home = given[0] if kind == "method" else operator if kind == "operator" else np
        expected = operator.attrgetter(name)(home)(*given[kind == "method" :], **keywords)
        found = arrays.as_numpy((arrays.numpy_call(recipe)(*args, **kwargs), args))
        is_close = "empty" in name or all(
            np.shape(ours) == theirs.shape and np.allclose(ours, theirs, rtol=1e-4, atol=1e-4, equal_nan=True)
            for ours, theirs in zip(tree_leaves(found), tree_leaves((expected, given)), strict=False)
            if isinstance(theirs, _NUMPYS)
        )
    if expected is NotImplemented:  # NumPy has refused the made-up operands
        return result
    if not is_close or list(map(_form, tree_leaves(result))) != list(map(_form, tree_leaves(expected))):
        break_graph(f"It calls NumPy's {name}, for which torch would give another result", _REMEDY)
    node.meta[_IS_SCALAR] = isinstance(expected, np.generic)
    if args and isinstance(args[0], torch.Tensor) and isinstance(result, torch.Tensor):
        is_view, should_be = np.may_share_memory(found[0], found[1][0]), np.may_share_memory(expected, given[0])
        if should_be and not is_view:
            break_graph("It makes a view of an array, such as `a[::-1]`, where torch would copy", _REMEDY)
        if is_view and not should_be:
            if kind == "operator" and name != "getitem":
                break_graph("It updates a NumPy scalar, which torch would do in place", _REMEDY)
            node.target, node.args, result = arrays.copy_of_result, (recipe, *node.args), result.clone()
    return result


def _made_up(node: Node, is_varied: bool = False) -> Any:
    """A made-up NumPy operand like the node's value. Unless `is_varied`, it holds ones, which can serve as indices."""
    if isinstance(value := node.meta[_FAKE], torch.Tensor):
        values = np.arange(1, 101 if is_varied else 2).astype(_dtype_name(value.dtype))
        array = np.resize(values, list(map(shapes.guess, value.shape)))
        return array[()] if node.op == "placeholder" or node.meta.get(_IS_SCALAR) else array
    if isinstance(value, torch.SymFloat):
        return 1.0
    return shapes.guess(value) if isinstance(value, torch.SymInt) else value


def _dtype_name(dtype: Any) -> str:
    return str(dtype).removeprefix("torch.")


def _form(value: Any) -> Any:
    if isinstance(value, torch.Tensor | np.ndarray | np.generic):
        return _dtype_name(value.dtype), value.ndim
    return type(value) is bool and value


def _class_tested(original: Any, builtin: Any, frame: Any, args: Any, kwargs: Any) -> Any:
    if isinstance(array := args[0].realize(), NumpyNdarrayVariable) and not array.ndim:
        scalar, classes = np.dtype(_dtype_name(array.dtype)).type(), args[1].as_python_constant()
        if isinstance(scalar, classes) != isinstance(np.asarray(scalar), classes):
            break_graph("It asks for the class of one of NumPy's scalars", _REMEDY)
    return original(builtin, frame, args, kwargs)


def _handed_on(original: Any, codegen: Any, value: Any, *args: Any, **kwargs: Any) -> None:
    """Index a NumPy scalar with `()` as it leaves the graph, or it would come out as a 0-d array."""
    original(codegen, value, *args, **kwargs)
    if type(value) is NumpyNdarrayVariable and value.source is None and value.proxy.node.meta.get(_IS_SCALAR):
        codegen.extend_output([codegen.create_load_const_unchecked(()), create_binary_subscr()])


@repair(WRONG_RESULT, "test_what_torch_would_get_wrong")
def types_and_ranks() -> Patches:
    yield Wrap(utils, "run_node", _run_node)
    yield OnBuiltin([isinstance], _class_tested)
    yield Wrap(PyCodegen, "__call__", _handed_on)
