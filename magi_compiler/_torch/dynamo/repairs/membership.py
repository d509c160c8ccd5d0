"""A repair for `item in sequence`, where Dynamo does not compare as Python does.

Up to torch 2.13 it looks for a constant among constants alone, so `3 in x.shape` is false once the sizes are dynamic.
Among tensors it gives the tensor that `==` makes, where Python asks for identity and then for that tensor's truth.
"""

import numbers
import operator
from typing import Any

from torch._dynamo.variables import BuiltinVariable, ConstantVariable, SymNodeVariable, TensorVariable, lists
from torch._dynamo.variables.misc import StringFormatVariable

from magi_compiler._torch.dynamo.breaks import break_graph
from magi_compiler._torch.dynamo.repairs.equality import has_own_equality
from magi_compiler._torch.patches import WRONG_RESULT, Patches, Wrap, repair


def _may_equal(member: Any, constant: Any) -> bool:
    if isinstance(member, SymNodeVariable | TensorVariable):
        return isinstance(constant, numbers.Number)
    if isinstance(member, StringFormatVariable):
        return isinstance(constant, str)
    return has_own_equality(member) or isinstance(constant, tuple | list | dict | set | frozenset | slice)


def _is_true(frame: Any, equal: Any) -> bool:
    if isinstance(equal, SymNodeVariable):
        return bool(equal.evaluate_expr(frame.output))
    if not equal.is_python_constant():
        break_graph("`in` compares with a tensor, and Python needs the result")
    return bool(equal.as_python_constant())


def _contains(original: Any, members: Any, item: Any, frame: Any, *args: Any, **kwargs: Any) -> Any:
    members = list(members)
    found = original(members, item, frame, *args, **kwargs)
    if isinstance(found, TensorVariable):
        _is_true(frame, found)
    if not (item.is_python_constant() and found.is_python_constant()) or found.as_python_constant():
        return found
    skipped = (each for each in members if not each.is_python_constant())
    rivals = (each for each in skipped if _may_equal(each, item.as_python_constant()))
    answers = (BuiltinVariable(operator.eq).call_function(frame, [each, item], {}) for each in rivals)
    return ConstantVariable.create(any(_is_true(frame, answer) for answer in answers))


@repair(WRONG_RESULT, "test_an_expression[ in ]")
def items_in_sequences() -> Patches:
    yield Wrap(lists, "iter_contains", _contains)
