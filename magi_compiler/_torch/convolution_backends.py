"""Keeping ATen's choice of a convolution backend out of the guards.

A fake convolution asks which backend eager would use, only to learn the layout of its result. That choice has
thresholds, such as a batch of 16 or an input of 20,480 elements, and each becomes a guard on the dynamic sizes. Where
every backend gives the same layout, the choice is made here on plain numbers.
"""

from typing import Any

import torch
from torch._prims_common import suggest_memory_format

from magi_compiler._torch import shapes
from magi_compiler._torch.patches import SPEED, Patches, Wrap, repair


@repair(SPEED, "test_a_convolution_trains_at_any_size_after_one_trace")
def chosen_without_guards() -> Patches:
    yield Wrap(torch._C, "_select_conv_backend", _select)


def _select(original: Any, input: Any, weight: Any, **options: Any) -> Any:
    is_dynamic = shapes.is_plain_tensor(input) and input.dim() == weight.dim() and shapes.symbols_in(input)
    if not is_dynamic or shapes.depends_on_data(input.shape) or not _backends_agree(input, weight):
        return original(input, weight, **options)
    # The meta device has no backends to choose among, so this guards only that the sizes are valid and not empty.
    original(input.new_empty(input.shape, device="meta"), weight, **options)
    return original(input.new_empty_strided(*shapes.traced_layout(input)), weight, **options)


def _backends_agree(input: torch.Tensor, weight: torch.Tensor) -> bool:
    """Whether the result has the same layout whichever backend is chosen.

    Only a channels-last operand makes a result channels-last. On the CPU, oneDNN and ATen's own 2-d kernels both keep
    that layout. ATen's 3-d kernel does not, nor does NNPACK, which is chosen only in oneDNN's absence.
    """
    onednn: Any = torch.backends.mkldnn
    if input.is_cpu and weight.dim() <= 4 and onednn.is_available() and onednn.enabled:
        return True
    operands = [weight.unsqueeze(2)] if weight.dim() == 3 else [input, weight]  # a 1-d input is made contiguous
    return all(suggest_memory_format(each) is torch.contiguous_format for each in operands)
