"""Working out the elements of a tensor that the graph makes from sizes alone, such as a causal mask.

An element is a SymPy expression of its indices and of the dynamic sizes. It is asked for within a region, such as the
lower triangle, where each comparison must have one answer at all sizes. The rules are for ATen's ops, so they serve
however the model spells them. Nothing here adds a guard.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import sympy
import torch
from torch import Tensor
from torch.fx import Graph, Node

from magi_compiler._torch import fx, library, shapes
from magi_compiler.graph import nodes
from magi_compiler.graph.effects import effects_of
from magi_compiler.graph.memory import find_memory
from magi_compiler.graph.nodes import value_of
from magi_compiler.passes import fake_values

_MOST_STEPS = 200  # for one element. That bounds both the time and the recursion
_LARGEST = 2**40  # of a constant, so that no sum overflows
_FILLS = {
    **dict.fromkeys(("ones", "ones_like", "new_ones"), 1),
    **dict.fromkeys(("zeros", "zeros_like", "new_zeros"), 0),
}
_COPIES = (fx.CAST.overloadpacket.__name__, "clone", "alias", "detach", "expand")
_RESHAPES = ("view", fx.UNSAFE_VIEW.overloadpacket.__name__, "unsqueeze", "squeeze")

Index = Sequence[Any]
Region = Sequence[tuple[sympy.Symbol, Any]]  # symbols from 0 to a last value, which may mention the earlier symbols


class Unknown(Exception):
    """An element depends on data, on an op with no rule, or on where in the region it lies."""


class _Call(NamedTuple):
    name: str
    given: dict[str, Any]  # by the names in the op's schema
    result: Tensor


def new_index() -> sympy.Symbol:
    return sympy.Dummy(integer=True, nonnegative=True)


def broadcast(index: Index, sizes: Sequence[Any], operand: Tensor) -> Index:
    """The index into an operand that is broadcast to these sizes."""
    own = shapes.sizes_of(operand)
    skipped = len(sizes) - len(own)
    if skipped < 0 or any(size not in (1, whole) for size, whole in zip(own, sizes[skipped:], strict=True)):
        raise Unknown
    return [0 if size == 1 else at for size, at in zip(own, index[skipped:], strict=True)]


class Elements:
    """The elements of one graph's tensors. No node of the graph may change a tensor's metadata."""

    def __init__(self, graph: Graph) -> None:
        self._memory = find_memory(graph)
        self._makers = {id(value_of(node)): node for node in reversed(graph.nodes) if nodes.is_tensor(node)}
        self._calls: dict[int, _Call] = {}  # by the id of the result
        self._region: Region = ()
        self._steps = 0

    def within(self, region: Region, tensor: Tensor, index: Index) -> Any:
        """The fake tensor's element at this index, anywhere in the region. Raises `Unknown`."""
        self._region, self._steps = region, 0
        return self._element(tensor, index)

    def _element(self, tensor: Tensor, index: Index) -> Any:
        self._steps += 1
        if self._steps > _MOST_STEPS or not shapes.is_plain_tensor(tensor) or shapes.depends_on_data(tensor.shape):
            raise Unknown
        call = self._calls.get(id(tensor)) or self._call_for(tensor)
        value = sympy.sympify(self._apply(call, index))
        if not _is_exact(value, tensor.dtype):
            raise Unknown
        return value

    def _call_for(self, tensor: Tensor) -> _Call:
        """Run the tensor's node again, to learn the arguments of the ops that it dispatches."""
        node = self._makers.get(id(tensor))
        if node is None or self._memory.is_written(node) or not _is_atens(node):
            raise Unknown
        try:
            again, calls = fake_values.dispatched_by(node)
        except fake_values.RefusedCall as error:
            raise Unknown from error
        for op, args, kwargs, result in calls:
            schema = library.schema_of(op)
            if schema is None or schema.is_mutable or op.namespace != "aten":  # it may fill a new tensor through a view
                raise Unknown
            defaults = {each.name: each.default_value for each in schema.arguments}
            given = {**defaults, **dict(zip(defaults, args, strict=False)), **kwargs}
            self._calls[id(result)] = _Call(op.overloadpacket.__name__, given, result)
        if id(again) not in self._calls or (again.dtype, shapes.sizes_of(again)) != (
            tensor.dtype,
            nodes.sizes_of(node),
        ):
            raise Unknown
        return self._calls.setdefault(id(tensor), self._calls[id(again)])

    def _apply(self, call: _Call, index: Index) -> Any:
        name, given, sizes = call.name, call.given, shapes.sizes_of(call.result)

        def operand(key: str) -> Any:
            each = given[key]
            return self._element(each, broadcast(index, sizes, each)) if isinstance(each, Tensor) else _number(each)

        match name:
            case _ if name in _FILLS:
                return _FILLS[name]
            case _ if name in _COPIES:
                return operand("self")
            case "full" | "full_like" | "new_full":
                return operand("fill_value")
            case "scalar_tensor":
                return operand("s")
            case "arange":
                return _number(given.get("start", 0)) + index[0] * _number(given.get("step", 1))
            case "add" | "sub" if given["alpha"] == 1:
                return operand("self") + (operand("other") if name == "add" else -operand("other"))
            case "eq" | "ne" | "lt" | "le" | "gt" | "ge":
                return int(self._compare(name, operand("self") - operand("other")))
            case "bitwise_and" | "logical_and" if call.result.dtype is torch.bool:
                return int(self._is_true(operand("self")) and self._is_true(operand("other")))
            case "bitwise_or" | "logical_or" if call.result.dtype is torch.bool:
                return int(self._is_true(operand("self")) or self._is_true(operand("other")))
            case "bitwise_not" | "logical_not" if call.result.dtype is torch.bool:
                return int(not self._is_true(operand("self")))
            case "where":
                return operand("self" if self._is_true(operand("condition")) else "other")
            case "masked_fill":
                return operand("value" if self._is_true(operand("mask")) else "self")
            case "tril" | "triu":
                is_kept = self._compare("le" if name == "tril" else "ge", index[-1] - index[-2] - operand("diagonal"))
                return operand("self") if is_kept else 0
            case "cumsum" if self._element(given["self"], [new_index() for _ in index]) == 0:
                return 0
            case "cat":
                return self._joined(given["tensors"], given["dim"], index)
        source = self._source_index(name, given, index, sizes)
        return self._element(given["self"], source)

    def _source_index(self, name: str, given: dict[str, Any], index: Index, sizes: Sequence[Any]) -> Index:
        """For an op that only moves elements, where it finds this one."""
        moved = list(index)
        is_reshape = name in _RESHAPES and "dtype" not in given
        if is_reshape and _without_ones(own := shapes.sizes_of(given["self"])) == _without_ones(sizes):
            kept = (at for at, size in zip(index, sizes, strict=True) if size != 1)
            return [0 if size == 1 else next(kept) for size in own]
        if name == "t":
            return moved[::-1]
        if name == "transpose" and index:
            moved[given["dim0"]], moved[given["dim1"]] = index[given["dim1"]], index[given["dim0"]]
            return moved
        if name == "slice":
            start = _number(0 if given["start"] is None else given["start"])
            if self._compare("lt", start):
                start = self._position(start + shapes.sizes_of(given["self"])[given["dim"]])
            moved[given["dim"]] = start + index[given["dim"]] * _number(given["step"])
            return moved
        if (
            name == "index"
            and [getattr(x, "dtype", None) for x in given["indices"]] == [torch.long] * given["self"].dim()
        ):
            return [self._position(self._element(each, broadcast(index, sizes, each))) for each in given["indices"]]
        raise Unknown

    def _joined(self, parts: Sequence[Tensor], dim: int, index: Index) -> Any:
        """An element of a `cat` whose first part is one element that continues the second backward, as in `diff`."""
        if [each.dim() for each in parts] != [len(index)] * 2 or shapes.sizes_of(parts[0])[dim] != 1:
            raise Unknown
        first, second, at = list(index), list(index), new_index()
        first[dim], second[dim] = 0, at
        formula = self._element(parts[1], second)
        if formula.subs(at, -1) != self._element(parts[0], first):
            raise Unknown
        return formula.subs(at, index[dim] - 1)

    def _position(self, value: Any) -> Any:
        if self._compare("lt", value):
            raise Unknown
        return value

    def _is_true(self, value: Any) -> bool:
        return self._compare("ne", value)

    def _compare(self, name: str, difference: Any) -> bool:
        """How an integer compares with 0, if that is the same in all of the region."""
        if not difference.is_integer:
            raise Unknown
        if name in ("eq", "ne"):
            return (self._compare("ge", difference) and self._compare("le", difference)) == (name == "eq")
        margin = {"ge": difference, "gt": difference - 1, "le": -difference, "lt": -difference - 1}[name]
        if self._least(margin).is_nonnegative:
            return True
        if self._least(-margin - 1).is_nonnegative:
            return False
        raise Unknown

    def _least(self, value: Any) -> Any:
        """A lower bound in the region, for a value that is linear in its symbols."""
        for symbol, last in reversed(self._region):
            if not (slope := value.diff(symbol)).is_number:
                raise Unknown
            value = value.subs(symbol, last if slope < 0 else 0)
        return value


def _is_atens(node: Node) -> bool:
    """Whether the node is a pure call of torch's, and so does nothing but dispatch its ops."""
    return bool(effects_of(node).ops) and effects_of(node).is_pure and nodes.op_name(node) is not None


def _number(value: Any) -> Any:
    if isinstance(value, torch.SymInt) and not shapes.depends_on_data(value):
        return sympy.sympify(shapes.expression(value))
    if isinstance(value, float) and value == -math.inf:
        return -sympy.oo
    if (isinstance(value, int) and abs(value) < _LARGEST) or (isinstance(value, float) and value in (0, 1)):
        return sympy.Integer(int(value))
    raise Unknown


def _is_exact(value: Any, dtype: torch.dtype) -> bool:
    """Whether the dtype holds the value with no rounding or wrapping."""
    if dtype is torch.int64:
        return bool(value.is_integer)
    if dtype.is_floating_point and dtype.itemsize > 1:
        return value in (0, 1, -sympy.oo)
    return dtype is torch.bool and value in (0, 1)


def _without_ones(sizes: Sequence[Any]) -> list[Any]:
    return [size for size in sizes if size != 1]
