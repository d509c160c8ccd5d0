"""Symbols with fewer guards than torch's: a size that may be 1, and a stride that may belong to any layout.

Torch gives size 1 and each layout a trace of its own, because many ops have a short cut for them. They ask with
`guard_or_false` or `guard_or_true`, whose default is the way that is always right. Here such a question gets that
default, with no guard. Every other question, such as a branch in the model, is guarded as usual.

This can go when torch's `backed_size_oblivious` can be set for single dims.
"""

import functools
import itertools
import sys
import traceback
from typing import Any, Literal

import sympy
import torch
from torch._dynamo.source import LocalSource
from torch._dynamo.utils import get_current_node
from torch._subclasses.fake_tensor import FakeTensor, in_kernel_invocation_manager
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv
from torch.utils._sympy.numbers import int_oo
from torch.utils._sympy.value_ranges import ValueRanges

from magi_compiler._torch.memory import INTENDED, Intended, storage_of
from magi_compiler._torch.names import name_in
from magi_compiler.errors import Uncompilable

Kind = Literal["size from 1", "any stride", "capacity"]
_KINDS = "magi_loose_symbols"
_SORT_STRIDES = name_in("torch._inductor.utils", "argsort_sym")


def loosen(shape_env: Any, symbol: sympy.Symbol, kind: Kind) -> None:
    """Let a new symbol be 1, or any stride, with no guard. It must be made with `do_not_specialize_zero_one`."""
    shape_env.var_to_range[symbol] = ValueRanges(1, int_oo)
    vars(shape_env).setdefault(_KINDS, {})[symbol] = kind
    shape_env.__class__ = _ShapeEnv


def _largest_capacity(length: Any) -> Any:
    """The most rows that `runtime/appends.py` ever allocates for a KV cache of this length."""
    return 2 * length + 65


def new_capacity(shape_env: Any, length: int) -> torch.SymInt:
    """A symbol for the rows allocated to a KV cache of this length. It exceeds the length, and cannot be guarded."""
    source, hint = LocalSource(f"capacity{len(shape_env.var_to_range)}"), _largest_capacity(length)
    symbol = shape_env.create_symbol(hint, source, DimDynamic.DYNAMIC, do_not_specialize_zero_one=True)
    loosen(shape_env, symbol, "capacity")
    return shape_env.create_symintnode(symbol, hint=hint, source=source)  # type: ignore[no-any-return]


def with_capacity(view: Any, whole: Any, dim: int, capacity: torch.SymInt) -> torch.Tensor:
    """A fake view of the contiguous `whole`, as it would be if that had this capacity along `dim`.

    Only the strides change: those that step over all of that dim. Running the view's op again would take far longer.
    """
    shape_env, length = capacity.node.shape_env, sympy.sympify(whole.size(dim))
    span = sympy.sympify(whole.stride(dim)) * length
    strides = [
        shape_env.create_symintnode(_quotient(sympy.sympify(stride), length) * capacity.node.expr, hint=None)
        if dim > 0 and _quotient(sympy.sympify(stride), span)
        else stride
        for stride in view.stride()
    ]
    with in_kernel_invocation_manager(view.fake_mode), shape_env.suppress_guards():
        meta = torch.empty_strided(view.shape, strides, dtype=view.dtype, device="meta")
    new: torch.Tensor = FakeTensor(view.fake_mode, meta, view.device)
    vars(new)[INTENDED] = Intended(storage_of(view), is_view=view is not whole)
    return new


@functools.lru_cache(maxsize=256)
def _quotient(stride: Any, divisor: Any) -> Any:
    """The stride over the divisor, or 0 if that leaves a remainder."""
    quotient = sympy.cancel(stride / divisor)
    return quotient if sympy.denom(quotient) == 1 else 0


def discharge_capacities(shape_env: Any, inputs: list[Any]) -> None:
    """Drop the guards on capacities, which must follow from the lengths in `inputs`. Raises `Uncompilable` if not."""
    capacities = {symbol for symbol, kind in vars(shape_env).get(_KINDS, {}).items() if kind == "capacity"}
    lengths = {}
    for tensor in (each for each in inputs if capacities and isinstance(each, torch.Tensor)):
        for stride, length in zip(tensor.stride(), tensor.shape[1:], strict=False):  # the innermost one comes last
            lengths.update(dict.fromkeys(sympy.sympify(stride).free_symbols & capacities, sympy.sympify(length)))
    found = [each.expr for each in shape_env.guards if each.expr.free_symbols & capacities]
    shape_env.guards[:] = [each for each in shape_env.guards if each.expr not in found]
    shape_env.var_to_range.update(dict.fromkeys(capacities, ValueRanges(1, int_oo)))  # those guards narrowed them
    is_fixed = any(shape_env.replace(each) != each for each in capacities)
    if is_fixed or not all(_holds_for_any_capacity(shape_env, guard, lengths) for guard in found):
        raise Uncompilable("its code would serve only some capacities of a tensor that grows in place")


def _holds_for_any_capacity(shape_env: Any, guard: Any, lengths: dict[Any, Any]) -> bool:
    """Whether the guard holds at every capacity. An upper bound, as for 32-bit indices, is guarded on the length."""
    with_spare = guard.xreplace({symbol: length + symbol for symbol, length in lengths.items()})
    if shape_env._maybe_evaluate_static(sympy.expand(with_spare), axioms=()):
        return True
    if not (isinstance(guard, sympy.Le | sympy.Lt) and (excess := guard.lhs - guard.rhs).is_polynomial()):
        return False
    if not all(shape_env._maybe_evaluate_static(excess.diff(each) >= 0, axioms=()) for each in lengths):
        return False  # the largest capacity may not be the worst
    at_most = guard.xreplace({symbol: _largest_capacity(length) for symbol, length in lengths.items()})
    return bool(shape_env.evaluate_expr(sympy.expand(at_most)))


def is_any_stride(stride: Any) -> bool:
    return isinstance(stride, torch.SymInt) and kind_of(stride.node.shape_env, stride.node.expr) == "any stride"


def kind_of(shape_env: Any, symbol: sympy.Symbol) -> Kind | None:
    """Whether the symbol is a size that may be 1, or a free stride. None if neither, or if a guard has excluded 1."""
    kind: Kind | None = vars(shape_env).get(_KINDS, {}).get(symbol)
    return None if kind == "size from 1" and shape_env.var_to_range[symbol].lower > 1 else kind


class _ShapeEnv(ShapeEnv):
    def evaluate_expr(self, orig_expr: Any, *args: Any, **kwargs: Any) -> Any:
        fallback_value = kwargs.get("fallback_value")  # the other parameters differ between releases
        if fallback_value is not None and self._seeks_short_cut(orig_expr) and not _is_squeezing():
            return sympy.true if fallback_value else sympy.false
        if _is_sorting_strides() and (answer := self._answer_from_two(orig_expr)) is not None:
            return answer
        return super().evaluate_expr(orig_expr, *args, **kwargs)

    def _seeks_short_cut(self, question: Any) -> bool:
        """Whether a condition is undecided only because a stride is free, or because a size may be 1."""
        question = self.replace(sympy.sympify(question))
        kinds = {kind_of(self, each) for each in question.free_symbols}
        if not any(kinds) or self._maybe_evaluate_static(question) is not None:
            return False
        return bool(kinds & {"any stride", "capacity"}) or self._answer_from_two(question) is not None

    def _answer_from_two(self, question: Any) -> Any:
        """Evaluate a condition statically with each loose symbol at least 2. Returns None if it is still unknown."""
        question = self.replace(sympy.sympify(question))
        ranges: Any = tuple(
            (each, ValueRanges(2, int_oo) if kind_of(self, each) else self.var_to_range[each])
            for each in question.free_symbols
        )
        return self._maybe_evaluate_static(question, var_to_range=ranges)


def _is_sorting_strides() -> bool:
    """Whether Inductor is sorting strides to choose a layout. Strides that tie at size 1 may go in either order."""
    callers = itertools.islice(traceback.walk_stack(sys._getframe()), 6)
    return any(frame.f_code.co_name == _SORT_STRIDES for frame, _ in callers)


def _is_squeezing() -> bool:
    """Whether the current node is a `squeeze`, which needs a guard because its result has another shape at size 1."""
    target = getattr(get_current_node(), "target", "")
    return str(getattr(target, "__name__", target)).startswith("squeeze")
