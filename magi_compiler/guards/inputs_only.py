"""`guard_mode="unsafe_inputs_only"`: dropping the checks of everything but a call's arguments and torch's modes."""

from collections.abc import Sequence
from typing import Any

import torch

from magi_compiler._torch import state
from magi_compiler.guards.checker import LOADS, Instruction, Op


def prune(
    instructions: Sequence[Instruction], values: Sequence[Any], roots: int, weights: Sequence[int]
) -> tuple[list[Instruction], list[int]]:
    """Keep only the checks of arguments and of torch's modes. Returns them, and the weights' new registers."""
    loads = dict(enumerate((each for each in instructions if each[0] in LOADS), roots))
    of_arguments = {register for register in range(1, roots) if not isinstance(values[register], torch.nn.Module)}
    for register, (op, base, _) in loads.items():
        if op is not Op.CONST and base in of_arguments and not isinstance(values[register], torch.nn.Module):
            of_arguments.add(register)
    needed = {*of_arguments, *weights}
    for register, (op, base, operand) in reversed(loads.items()):
        if register in needed:
            needed.update([base, operand] if op is Op.ITEM_AT else [base])
    renamed = {old: new for new, old in enumerate(sorted({*range(roots), *needed}))}
    kept, filled = [], iter(loads)
    for op, register, operand in instructions:
        if op in LOADS:
            if next(filled) in needed:
                kept.append((op, renamed[register], renamed[operand] if op is Op.ITEM_AT else operand))
        elif op is Op.PROBE:
            if any(operand[0] is probe for probe in state.PROBES.values()):
                kept.append((op, 0, operand))
        elif op is Op.CALL:
            if of_arguments.issuperset(operand[1]):
                kept.append((op, 0, (operand[0], tuple(renamed[each] for each in operand[1]))))
        elif register in of_arguments and (op is not Op.SAME_AS or operand in of_arguments):
            kept.append((op, renamed[register], renamed[operand] if op is Op.SAME_AS else operand))
    return kept, [renamed[register] for register in weights]
