"""Symbols with fewer guards than torch's: a size that may be 1, and a stride that may belong to any layout.

Torch gives size 1 and each layout a trace of its own, because many ops have a short cut for them. They ask with
`guard_or_false` or `guard_or_true`, whose default is the way that is always right. Here such a question gets that
default, with no guard. Every other question, such as a branch in the model, is guarded as usual.

This can go when torch's `backed_size_oblivious` can be set for single dims.
"""

import itertools
import sys
import traceback
from typing import Any, Literal

import sympy
from torch._dynamo.utils import get_current_node
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.utils._sympy.numbers import int_oo
from torch.utils._sympy.value_ranges import ValueRanges

from magi_compiler._torch.names import name_in

Kind = Literal["size from 1", "any stride"]
_KINDS = "magi_loose_symbols"
_SORT_STRIDES = name_in("torch._inductor.utils", "argsort_sym")


def loosen(shape_env: Any, symbol: sympy.Symbol, kind: Kind) -> None:
    """Mark a symbol as loose. It must just have been made with `do_not_specialize_zero_one`."""
    shape_env.var_to_range[symbol] = ValueRanges(1, int_oo)
    vars(shape_env).setdefault(_KINDS, {})[symbol] = kind
    shape_env.__class__ = _ShapeEnv


def kind_of(shape_env: Any, symbol: sympy.Symbol) -> Kind | None:
    """How the symbol is loose. Returns None for an ordinary symbol, or a size for which a guard has excluded 1."""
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
        """Whether the answer is unknown only because of a layout, or because a size may be 1."""
        question = self.replace(sympy.sympify(question))
        kinds = {kind_of(self, each) for each in question.free_symbols}
        if not any(kinds) or self._maybe_evaluate_static(question) is not None:
            return False
        return "any stride" in kinds or self._answer_from_two(question) is not None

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
