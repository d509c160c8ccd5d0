"""Indexing a tensor with an int that changes between calls, as in `cache[layer_idx, 0]`.

Torch's indexing takes such an int by its value, which pins it, so each layer would be traced again. `select` takes the
symbol. It is also what indexing does with an int, before it looks at any index tensors, so selecting first gives the
same result.
"""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._dynamo.variables import ConstantVariable, SliceVariable, TensorVariable, TupleVariable
from torch._dynamo.variables.tensor import SymNodeVariable
from torch.overrides import TorchFunctionMode

from magi_compiler._torch.dynamo.dispatchers import OnBuiltin
from magi_compiler._torch.patches import SPEED, Patches, Wrap, repair

_UNKNOWN = object()


def _selections(index: Sequence[Any]) -> list[tuple[int, int]]:
    """The position in the index and the dim of each symbol, in an order in which they can be selected one by one."""
    widths = list(map(_dims_taken, index))
    ellipses = [position for position, each in enumerate(index) if each is ...]
    if min(widths, default=0) < 0 or len(ellipses) > 1:
        return []
    middle = ellipses[0] if ellipses else len(index)
    symbols = [position for position, each in enumerate(index) if _is_symbol(each)]
    # Dims before an ellipsis count from the front, and those after it from the back. Inner ones go first.
    front = [(position, sum(widths[:position])) for position in reversed(symbols) if position < middle]
    return front + [(position, -sum(widths[position:])) for position in symbols if position > middle]


def _is_symbol(value: Any) -> bool:
    return isinstance(value, torch.SymInt) and value.node.has_hint() and not value.node.expr.is_Integer


def _dims_taken(entry: Any) -> int:
    """The number of dims that an index entry consumes, or -1 for one, such as a list, that we leave to torch."""
    if entry is None or entry is ...:
        return 0
    if isinstance(entry, torch.Tensor):
        return entry.dim() if entry.dtype in (torch.bool, torch.uint8) else 1
    return 1 if type(entry) in (int, slice, torch.SymInt) else -1


def _without(index: Sequence[Any], selections: list[tuple[int, int]], ellipsis: Any) -> list[Any]:
    taken = {position for position, _ in selections}
    return [each for position, each in enumerate(index) if position not in taken] or [ellipsis]


class SelectingSymbols(TorchFunctionMode):
    """A function mode that turns symbolic int indices into `select`, for untraced code such as a fake kernel."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function in (torch.Tensor.__getitem__, torch.Tensor.__setitem__):
            tensor, index = args[0], args[1] if type(args[1]) is tuple else (args[1],)
            if selections := _selections(index):
                for position, dim in selections:
                    tensor = tensor.select(dim, index[position])
                args = (tensor, tuple(_without(index, selections, ...)), *args[2:])
        return function(*args, **(kwargs or {}))


def _example(variable: Any) -> Any:
    if isinstance(variable, SymNodeVariable):
        return variable.sym_num
    if isinstance(variable, SliceVariable):
        return slice(None)
    if type(variable) is TensorVariable:
        return variable.as_proxy().node.meta["example_value"]
    return variable.value if isinstance(variable, ConstantVariable) else _UNKNOWN


def _selected(frame: Any, tensor: Any, key: Any) -> tuple[Any, Any]:
    """Trace the selections. Returns the tensor that is left, and the rest of its index."""
    if type(tensor.realize()) is not TensorVariable or tensor.python_type() not in (torch.Tensor, torch.nn.Parameter):
        return tensor, key
    index = [each.realize() for each in key.items] if isinstance(key, TupleVariable) else []
    if not (selections := _selections(list(map(_example, index)))):
        return tensor, key
    for position, dim in selections:
        tensor = tensor.call_method(frame, "select", [ConstantVariable.create(dim), index[position]], {})
    return tensor, TupleVariable(_without(index, selections, ConstantVariable.create(...)))


def _get_item(original: Callable[..., Any], function: Any, frame: Any, args: Any, kwargs: Any) -> Any:
    if len(args) == 2:
        args = list(_selected(frame, *args))
    return original(function, frame, args, kwargs)


def _set_item(original: Callable[..., Any], tensor: Any, frame: Any, key: Any, value: Any) -> Any:
    """Trace `tensor[key] = value` through `select`. The base is synchronised, since it may now need gradients."""
    view, key = _selected(frame, tensor, key)
    result = original(view, frame, key, value)
    if view is not tensor:
        tensor.synchronize_attributes(frame)
    return result


@repair(SPEED, "test_each_index_gives_eagers_answer_with_no_trace_of_its_own")
def dynamic_indices() -> Patches:
    yield OnBuiltin([operator.getitem], _get_item)
    yield Wrap(TensorVariable, "method___setitem__", _set_item)
