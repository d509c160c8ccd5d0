"""The step that checks conditions on dynamic sizes and scalars."""

import math
import re
import string
from typing import Any

import torch

from magi_compiler.guards.checker import ABSENCE, compiled
from magi_compiler.guards.steps.base import GuardStep
from magi_compiler.guards.steps.context import BindContext

# What a condition may use besides its terms and Python's builtins.
SHAPE_NAMES = {"math": math, "torch": torch, "inf": math.inf}
_OF_ONE_DIM = re.compile(r"\.(size|stride)\((\d+)\)")


def fields_of(condition: str) -> list[str]:
    return list(dict.fromkeys(field for _, field, _, _ in string.Formatter().parse(condition) if field))


class Shapes(GuardStep):
    """Checks the conditions on symbolic sizes and scalars, such as `x.size(0) % 8 == 0`."""

    conditions: list[str]  # Python with a field for each term, such as "{t0} % 8 == 0"
    terms: dict[str, tuple[int, str]]  # for each field a register and what to ask its value, such as (1, ".size(0)")

    def check(self, context: BindContext, value: Any) -> None:
        registers = list(dict.fromkeys(each for each, _ in self.terms.values()))
        if not context.available(registers):
            return
        code = {field: f"r{each}{query}" for field, (each, query) in self.terms.items()}
        variables = {f"r{each}": context.values[each] for each in registers}
        scope: dict[str, Any] = dict(SHAPE_NAMES)
        exec(compiled(_source(self, list(variables)), "shapes"), scope)
        holds = scope.pop("holds")
        try:
            is_held = holds(*variables.values())
        except ABSENCE:  # a term may be a size of a view's base, which no other step checks
            raise context.mismatch("a tensor that was a view has no base now, or one with fewer dims") from None
        if not is_held:
            # A size that has changed also changes strides, and is the better reason.
            conditions = sorted(self.conditions, key=lambda each: ".stride(" in each.format_map(code))
            failed = next(each for each in conditions if not eval(each.format_map(code), scope, variables))
            names = {field: context.name(each) + query for field, (each, query) in self.terms.items()}
            found = ", ".join(f"{names[field]} is {eval(code[field], scope, variables)}" for field in fields_of(failed))
            raise context.mismatch(f"{failed.format_map(names)} no longer holds: {found}")
        context.emit_call(holds, *registers)


def _source(step: Shapes, parameters: list[str]) -> str:
    """Generate the source of `holds`, a function that tests a step's conditions on sizes.

    It calls `size()` or `stride()` once for each tensor, which is faster than asking for a single dim.
    """
    code, reads = {}, {}
    for field, (register, query) in step.terms.items():
        if match := _OF_ONE_DIM.fullmatch(query):
            name = f"{match[1]}s{register}"
            reads[name] = f"    {name} = r{register}.{match[1]}()\n"
            code[field] = f"{name}[{match[2]}]"
        else:
            code[field] = f"r{register}{query}"
    body = " and ".join(f"({condition.format_map(code)})" for condition in step.conditions)
    return f"def holds({', '.join(parameters)}):\n{''.join(reads.values())}    return {body}\n"
