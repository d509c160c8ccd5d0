"""Removing needless views from Inductor's lowered wrapper. Each costs a microsecond, which a small GPU step feels.

Inductor gives a buffer the shape that its kernel was written for, and makes a view of it for each matrix product. But
a kernel takes only an address. So it is passed the buffer itself, which is allocated in the shape that a product needs.
"""

import math
from collections import defaultdict
from typing import Any

import sympy

from magi_compiler.runtime import plan
from magi_compiler.runtime.integers import Integers
from magi_compiler.runtime.plan import Plan, Step, Value


def rewrite(draft: Plan, integers: Integers) -> Plan:
    results = {index for step in draft.steps for index in step.results}
    shape_matters = {index for step in draft.steps if step.kind != plan.KERNEL for index in step.operands}
    allocated = {storage.layout for storage in draft.storages} - results
    alike = defaultdict(list)  # the buffers and views that cover the same memory. A buffer comes before its views
    for index, value in enumerate(draft.values):
        if value.kind == plan.VIEW or index in allocated:
            alike[value.storage, value.number, _extent(value, integers)].append(index)
    values, for_kernels, for_others = list(draft.values), {}, {}
    for group in alike.values():
        chosen = next((index for index in group if index in shape_matters), group[0])
        if group[0] in allocated:
            values[group[0]] = values[chosen]._replace(kind=plan.WHOLE)
            for_others[chosen] = group[0]
        for_kernels.update(dict.fromkeys(group, for_others.get(chosen, chosen)))

    def rewritten(step: Step) -> Step:
        replacements = for_kernels if step.kind == plan.KERNEL else for_others
        return step._replace(operands=[replacements.get(index, index) for index in step.operands])

    return draft._replace(values=values, steps=list(map(rewritten, draft.steps)))


def _extent(tensor: Value, integers: Integers) -> tuple[Any, Any]:
    """A tensor's number of elements (an empty one has no address) and the offset of its last, as polynomials."""
    sizes, strides = ([_polynomial(register, integers) for register in each] for each in (tensor.sizes, tensor.strides))
    last = sum((size - 1) * stride for size, stride in zip(sizes, strides, strict=True))
    return sympy.expand(math.prod(sizes)), sympy.expand(last)


def _polynomial(register: int, integers: Integers) -> Any:
    """The register as a sympy polynomial, in which inputs and the results of other operators are symbols."""
    op, left, right = integers.arithmetic[register]
    if op in (plan.ADD, plan.MULTIPLY):
        terms = [_polynomial(left, integers), _polynomial(right, integers)]
        return sum(terms) if op == plan.ADD else math.prod(terms)
    return left if op == plan.CONSTANT else sympy.Symbol(f"n{register}")
