"""Keeping the operands of ATen's attention on a GPU aligned, since its kernels load 16 bytes at a time."""

from collections.abc import Callable
from typing import Any

import torch
from torch._inductor import ir, lowering
from torch._inductor.virtualized import V

from magi_compiler._torch.patches import WRONG_RESULT, Patches, Wrap, repair

_STEP = 8  # elements


@repair(WRONG_RESULT, "test_copies_that_align_operands_and_gradients_are_kept")
def operands_of_attention() -> Patches:
    """Copy attention's misaligned operands. Inductor drops a copy that only moves a tensor, and checks only strides."""
    for kind in ("cudnn", "efficient", "flash"):
        for direction in ("", "_backward"):
            op = getattr(torch.ops.aten, f"_scaled_dot_product_{kind}_attention{direction}").default
            yield Wrap(lowering._maybe_layout_constraints, op, _with_aligned_offsets)


def _with_aligned_offsets(constrain: Callable[..., Any], node: Any, *args: Any, **kwargs: Any) -> Any:
    constrained = constrain(node, *args, **kwargs)
    if not any(misaligned := list(map(_is_misaligned, constrained[0]))):
        return constrained
    copies = (ir.ExternKernel.copy_input(x) if is_needed else x for x, is_needed in zip(args, misaligned, strict=True))
    return constrain(node, *copies, **kwargs)


def _is_misaligned(operand: Any) -> bool:
    if not isinstance(operand, ir.IRNode) or len(operand.get_size()) < 2:
        return False
    offset = ir.ExternKernel.realize_input(operand).get_layout().offset
    return not V.graph.sizevars.statically_known_multiple_of(offset, _STEP)
