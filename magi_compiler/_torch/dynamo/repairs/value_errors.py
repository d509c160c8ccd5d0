"""Errors that depend on values, which a trace does not have: a failed factorisation, a bad index, a division by zero.

Dynamo traces only the path on which nothing is raised. So an op that can fail is a graph break where the code would
catch its error, and it stays in the graph even if its result is unused.
"""

import operator
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch._dynamo import config, utils
from torch._dynamo.output_graph import OutputGraph
from torch._dynamo.variables import SymNodeVariable, TensorVariable
from torch.fx import Node
from torch.utils._pytree import tree_leaves

from magi_compiler._torch import fx, library, shapes
from magi_compiler._torch.break_sites import is_users, prefers_break
from magi_compiler._torch.dynamo import handlers, watch
from magi_compiler._torch.dynamo.breaks import break_graph
from magi_compiler._torch.dynamo.dispatchers import OnInstruction
from magi_compiler._torch.names import name_in, names_in
from magi_compiler._torch.patches import WRONG_RESULT, Patches, Wrap, repair

_FROM_OPS = (torch.linalg.LinAlgError, IndexError)  # the first is a RuntimeError
_FROM_NUMBERS = (ZeroDivisionError, OverflowError, ValueError)
_CHECKS_FACTORISATION = name_in("torch:ops.aten", "_linalg_check_errors")
_SAFE_TAGS = {torch.Tag.pointwise, torch.Tag.data_dependent_output, getattr(torch.Tag, "reduction", None)}
# No schema or tag says whether an op checks its operands' values. These are known not to, and any other may.
_SAFE_OPS = names_in(
    "torch:ops.aten",
    *("mm", "addmm", "bmm", "baddbmm", "mv", "dot", "convolution", "sum", "mean", "amax", "amin", "var", "cumsum"),
    *("_softmax", "_log_softmax", "native_layer_norm", "native_group_norm", "native_batch_norm", "native_dropout"),
    *("_native_batch_norm_legit", "_native_batch_norm_legit_no_training", "gelu", "silu", "sort", "topk"),
    "log_sigmoid_forward",
    *("_scaled_dot_product_flash_attention_for_cpu", "_scaled_dot_product_flash_attention"),
    *("_scaled_dot_product_efficient_attention", "_scaled_dot_product_cudnn_attention"),
    *("max_pool2d_with_indices", "avg_pool2d", "_adaptive_avg_pool2d", "linalg_vector_norm", "nonzero", "tril", "triu"),
    *("cat", "stack", "repeat", "flip", "roll", "constant_pad_nd", "_to_copy", "copy_", "_unsafe_view", "masked_fill_"),
    *("fill_", "zero_", "zeros_like", "ones_like", "full_like", "empty_like", "new_zeros", "new_ones", "new_empty"),
)
_FAILS_ON_INTEGERS = ("div", "div_", "remainder", "remainder_", "fmod", "fmod_")  # pointwise ops, at a divisor of zero
_DIVISIONS = [getattr(operator, prefix + name) for name in ("truediv", "floordiv", "mod") for prefix in ("", "i")]
_NEVER_FAIL = [getattr(operator, prefix + name) for name in ("add", "sub", "mul") for prefix in ("", "i")]


def _run_node(original: Any, output: Any, node: Node, args: Any, kwargs: Any, *rest: Any) -> Any:
    result = original(output, node, args, kwargs, *rest)
    frame, operands = output.current_tx, tree_leaves((args, kwargs))
    ops = getattr(node.meta.get(watch.OBSERVED), "ops", ())
    if not ops and isinstance(result, torch.SymInt | torch.SymFloat):
        if not any(isinstance(each, torch.Tensor) for each in operands):
            _check_arithmetic(frame, node.target, args)
    elif _checks_values(node, ops, result):
        is_foreign = any(map(library.is_users_op, ops))
        _break_if_caught(frame, None if is_foreign else _FROM_OPS)
        if (
            prefers_break(frame.f_code)
            and any(_name(op) == _CHECKS_FACTORISATION for op in ops)
            and _has_effects(output)
        ):
            break_graph("A factorisation may fail after Python side effects", "Python runs it, so that they are kept.")
        node.meta[fx.MUST_RUN] = True
    elif any(shapes.depends_on_data(each.shape if isinstance(each, torch.Tensor) else each) for each in operands):
        _break_if_caught(frame, _FROM_OPS)  # as `x[mask].max()` fails if nothing is left
    return result


def _name(op: Any) -> str:
    return library.qualified_name(op).partition("::")[2]


def _checks_values(node: Node, ops: Any, result: Any) -> bool:
    if node.target is torch.nn.functional.one_hot:  # on fake tensors it is a comparison, without its checks
        return True
    is_integer = isinstance(result, torch.Tensor) and not (result.is_floating_point() or result.is_complex())
    for op in ops:
        if (schema := library.schema_of(op)) is None or op.namespace == "prim":
            continue  # the nodes inside a higher-order op are judged as they are traced
        if op.namespace != "aten" or (is_integer and _name(op) in _FAILS_ON_INTEGERS):
            return True
        has_operands = any("Tensor" in str(each.type) for each in schema.arguments)
        if has_operands and not (op.is_view or _SAFE_TAGS.intersection(op.tags) or _name(op) in _SAFE_OPS):
            return True
    return False


def _is_caught(frame: Any, errors: tuple[type, ...] | None) -> bool:
    """Whether the traced code would catch one of `errors` here. None means an error of any class."""
    classes = handlers.caught(frame.output)
    return bool(classes) and (errors is None or any(issubclass(each, classes) for each in errors))


def _break_if_caught(frame: Any, errors: tuple[type, ...] | None) -> None:
    if _is_caught(frame, errors):
        break_graph(
            "An op that can fail on its operands' values is inside a `try` or a `with` that would catch the error",
            "Python runs it, so that the handler does.",
        )


def _has_effects(output: Any) -> bool:
    effects = output.side_effects
    return any(each.source is not None and effects.is_modified(each) for each in effects.id_to_variable.values())


def _check_arithmetic(frame: Any, function: Any, args: Any) -> None:
    """Guard or break where arithmetic on dynamic numbers may raise in Python. A kernel would give infinity instead."""
    if function in _DIVISIONS:
        if not shapes.depends_on_data(divisor := args[1]):
            bool(divisor != 0)  # which guards it
            return
        if prefers_break(frame.f_code) and isinstance(divisor, torch.SymInt):
            break_graph("It divides a number by a count that depends on data", "Python raises if that is zero.")
    if function not in _NEVER_FAIL:
        _break_if_caught(frame, _FROM_NUMBERS)


def _branch(frame: Any, instruction: Any) -> AbstractContextManager[Any] | None:
    """Trace `assert` on a tensor as a plain branch. Dynamo would turn it into an op that raises RuntimeError."""
    if type(frame.stack[-1].unwrap()) in (TensorVariable, SymNodeVariable):
        if (is_users(frame.f_code) and prefers_break(frame.f_code)) or _is_caught(frame, (AssertionError,)):
            return config.patch(rewrite_assert_with_torch_assert=False)  # type: ignore[no-any-return]
    return None


def _remove_node(original: Any, output: Any, node: Node) -> None:
    """Keep a node that must run for its checks. Dynamo itself would drop an unused `x[index]`."""
    if not node.meta.get(fx.MUST_RUN):
        original(output, node)


@repair(WRONG_RESULT, "test_a_case[a failed factorisation]")
def ops_that_may_fail() -> Patches:
    yield Wrap(utils, "run_node", _run_node)
    yield Wrap(OutputGraph, "remove_node", _remove_node)


@repair(WRONG_RESULT, "test_a_case[an assertion]")
def assertions_on_tensors() -> Patches:
    yield OnInstruction(["POP_JUMP*_IF_TRUE"], _branch)
