"""ATen's private ops for int4 weights."""

import torch
from torch import Tensor


def int4_product(x: Tensor, packed: Tensor, group: int, scales_and_offsets: Tensor) -> Tensor:
    return torch._weight_int4pack_mm_for_cpu(x, packed, group, scales_and_offsets)


def int4_packed(values: Tensor) -> Tensor:
    """Pack int4 weights for `int4_product`. The layout depends on the instruction set that ATen has chosen."""
    return torch._convert_weight_to_int4pack_for_cpu(values.to(torch.int32).contiguous(), 1)
