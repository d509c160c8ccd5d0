"""Numbers that the graph holds only approximately, and the graph breaks where that would show.

Torch keeps arithmetic on a dynamic size as a formula and simplifies it, so `n * 0.1 * 3` becomes
`n * 0.30000000000000004`. As a factor of a tensor that is rounding, but its `ceil` can be off by one. Likewise,
`max(total, 1)` is always a tensor in the graph, where Python may give the int.
"""

import math
import operator
from typing import Any

import torch
from torch._dynamo import utils
from torch._dynamo.codegen import PyCodegen
from torch._dynamo.variables import SymNodeVariable, TensorVariable
from torch.fx import Node

from magi_compiler._torch import fx, shapes
from magi_compiler._torch.break_sites import prefers_break
from magi_compiler._torch.dynamo.breaks import break_graph, current_stack
from magi_compiler._torch.dynamo.dispatchers import COMPARISONS
from magi_compiler._torch.patches import WRONG_RESULT, Patches, Wrap, repair

# Keys in a node's meta. Each holds the site of the expression that made the value inexact.
_REGROUPED, _MAY_BE_NUMBER = "magi_regrouped", "magi_may_be_number"
_PRODUCTS = (operator.mul, operator.imul)
_SUMS = (operator.add, operator.iadd, operator.sub, operator.isub)
_FLOORED = (operator.floordiv, operator.ifloordiv, operator.mod, operator.imod)


def _is_scaling(factor: Any) -> bool:
    """Whether the factor is a power of two, by which a float can be multiplied in any order."""
    is_number = isinstance(factor, int | float) or getattr(factor, "is_Number", False)
    return is_number and abs(math.frexp(factor)[0]) == 0.5


def _is_product(formula: Any) -> bool:
    return formula.is_Mul and sum(not _is_scaling(each) for each in formula.args) > 1  # type: ignore[no-any-return]


def _is_regrouped(function: Any, args: Any, result: Any) -> bool:
    """Whether SymPy may have reordered this float operation, so that its formula rounds differently from Python."""
    formulas = [each.node.expr for each in args if isinstance(each, torch.SymFloat)]
    if function in _PRODUCTS and not any(map(_is_scaling, args)):
        return any(each.is_Add or _is_product(each) for each in formulas)
    if function in _SUMS:
        return any(each.is_Add for each in formulas) or (len(formulas) == 2 and not result.node.expr.is_Add)
    return function in _FLOORED


def _is_from_sizes(number: Any) -> bool:
    """Whether a symbolic float depends on an int. One that comes from floats alone is computed by Python itself."""
    return any(symbol.is_integer for symbol in number.node.expr.free_symbols)


def _needs_exact_value(node: Node, source: Node, args: Any, result: Any) -> bool:
    number = source.meta[fx.EXAMPLE_VALUE]
    if isinstance(result, torch.SymInt | torch.SymBool | int):
        tests_sign = node.target in COMPARISONS and any(type(each) in (int, float) and each == 0 for each in args)
        return not (tests_sign and number.node.expr.is_Mul)
    if not isinstance(result, torch.Tensor) or not _is_from_sizes(number):
        return False
    tensors = [each for each in args if isinstance(each, torch.Tensor)]
    sizes = list(map(shapes.expression, result.shape))  # it may decide them, as in `arange` and `interpolate`
    return not any(list(map(shapes.expression, each.shape)) == sizes for each in tensors)


def _refuse_regrouped(node: Node) -> None:
    break_graph(
        "Float arithmetic on a dynamic number would be regrouped, and its exact result is needed",
        "Python computes it. One multiplication by a constant, and one addition, are traced exactly.",
        node.meta[_REGROUPED],
    )


def _run_node(original: Any, output: Any, node: Node, args: Any, kwargs: Any, *rest: Any) -> Any:
    result = original(output, node, args, kwargs, *rest)
    sources = node.all_input_nodes
    for source in (each for each in sources if _REGROUPED in each.meta):
        if isinstance(result, torch.SymFloat):
            node.meta[_REGROUPED] = source.meta[_REGROUPED]
        elif _needs_exact_value(node, source, args, result):
            _refuse_regrouped(source)
    if isinstance(result, torch.SymFloat) and _is_regrouped(node.target, args, result):
        node.meta.setdefault(_REGROUPED, current_stack())
    if getattr(node.target, "__module__", None) == operator.add.__module__:
        tensors = [each for each in sources if isinstance(each.meta.get(fx.EXAMPLE_VALUE), torch.Tensor)]
        if tensors and all(_MAY_BE_NUMBER in each.meta for each in tensors):
            node.meta[_MAY_BE_NUMBER] = tensors[0].meta[_MAY_BE_NUMBER]
    return result


def _evaluated(original: Any, number: Any, *args: Any, **kwargs: Any) -> Any:
    if _REGROUPED in number.proxy.node.meta:
        _refuse_regrouped(number.proxy.node)
    return original(number, *args, **kwargs)


def note_choice(frame: Any, candidates: list[Any], chosen: Any) -> None:
    """Note the result of `min` or `max` among tensors, which Dynamo computes as `clamp` or `maximum` would."""
    if prefers_break(frame.f_code) and type(chosen) is TensorVariable:
        fakes = [each.proxy.node.meta[fx.EXAMPLE_VALUE] for each in candidates if isinstance(each, TensorVariable)]
        if any(shapes.expression(each.numel()) != 1 for each in fakes) or len({each.dtype for each in fakes}) > 1:
            break_graph("`min` or `max` compares tensors that are not single numbers of one dtype")
        if len(fakes) < len(candidates):
            chosen.proxy.node.meta[_MAY_BE_NUMBER] = current_stack()


def _handed_on(original: Any, codegen: Any, value: Any, *args: Any, **kwargs: Any) -> Any:
    if type(value) is SymNodeVariable and _REGROUPED in value.proxy.node.meta and _is_from_sizes(value.sym_num):
        _refuse_regrouped(value.proxy.node)
    if type(value) is TensorVariable and (site := value.proxy.node.meta.get(_MAY_BE_NUMBER)):
        break_graph("`min` or `max` of a tensor and a number may be either, and Python needs the result", at=site)
    return original(codegen, value, *args, **kwargs)


@repair(WRONG_RESULT, "test_a_case[a share of a share]")
def inexact_values() -> Patches:
    yield Wrap(utils, "run_node", _run_node)
    yield Wrap(SymNodeVariable, "evaluate_expr", _evaluated)
    yield Wrap(PyCodegen, "__call__", _handed_on)
