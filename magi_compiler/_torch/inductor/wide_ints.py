"""Telling whether arithmetic on symbolic ints fits in the 64 bits that generated code computes it in."""

from collections.abc import Iterator
from typing import Any

import sympy
import torch
from torch._dynamo.source import TensorPropertySource

from magi_compiler._torch import shapes

_LIMIT = 2**63
_SMALL_FACTOR = 2**31


def fits_in_64_bits(number: Any) -> bool:
    """Whether a SymInt fits in 64 bits in the traced call. If so, and other values might not, guards are added."""
    shape_env = number.node.shape_env
    values = [shape_env.create_symintnode(part, hint=None) for part in _parts_in_doubt(number.node.expr, shape_env)]
    known = [each for each in values if isinstance(each, int) or not shapes.depends_on_data(each)]
    if not all(-_LIMIT <= shapes.guess(each) < _LIMIT for each in known):
        return False
    for each in known:
        torch._check(each >= -_LIMIT)
        torch._check(each < _LIMIT)
    return True


def _parts_in_doubt(whole: Any, shape_env: Any) -> Iterator[Any]:
    """The subexpressions to check: the whole, and the operands of functions such as `//`. Sums may wrap harmlessly."""
    if whole.is_integer and not _is_plain_sum(whole) and not _is_of_modest_sizes(whole, shape_env):
        yield whole
    for function in whole.atoms(sympy.Function, sympy.Max, sympy.Min):
        yield from (each for each in function.args if each.is_integer and not _is_of_modest_sizes(each, shape_env))


def _is_plain_sum(expression: Any) -> bool:
    """Whether the expression only adds and subtracts terms, like decoding's position plus length. It needs no guard."""
    terms = [each.as_coeff_Mul() for each in sympy.Add.make_args(expression) if not each.is_number]
    return all(abs(factor) == 1 and not (rest.is_Mul or rest.is_Pow) for factor, rest in terms)


def _is_of_modest_sizes(expression: Any, shape_env: Any) -> bool:
    """Whether the expression has only tensor sizes, small constants and at most squares, and so is taken to fit."""
    sources = [shape_env.var_to_sources.get(each, ()) for each in expression.free_symbols]
    are_sizes = all(any(isinstance(source, TensorPropertySource) for source in each) for each in sources)
    has_small_powers = all(each.exp.is_Integer and each.exp <= 2 for each in expression.atoms(sympy.Pow))
    return are_sizes and has_small_powers and all(abs(each) < _SMALL_FACTOR for each in expression.atoms(sympy.Integer))
