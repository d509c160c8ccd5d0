"""Reference implementations of linear layers and embeddings on quantised weights, in ATen ops on plain tensors.

Graphs call these functions in place of a tensor subclass's code, and a native kernel must match `linear`.

| Scheme | `data` | `scales` | A weight is |
|---|---|---|---|
| int8 | n by k | n by groups, or 1 by 1 | `(data - zeros) * scales` |
| int4 | n by k / 2, packed by ATen | groups by n by 2: a scale and an offset | `(data - 8) * scale + offset` |
| int8 x int8 | n by k | n by 1, or 1 by 1 | `data * scales`, and each row of `x` is first rounded to 8 bits |
| int8 x int7 | the same | the same | the same, with 7 bits |
"""

import torch
from torch import Tensor
from torch.nn import functional as F

from magi_compiler._torch import integer_products
from magi_compiler.integrations.torchao import Scheme

LARGEST_ACTIVATION = {"int8 x int8": 127, "int8 x int7": 63}
_EXACT_DEPTH = 1024  # float32 holds any sum of this many products of two bytes


def linear(
    x: Tensor, data: Tensor, scales: Tensor, zeros: Tensor | None, bias: Tensor | None, scheme: Scheme
) -> Tensor:
    if scheme == "int8":
        return F.linear(x.contiguous(), _dequantised(data, scales, zeros, x.dtype), bias).to(x.dtype)
    rows = x.reshape(-1, x.shape[-1]).contiguous()
    if scheme == "int4":
        result = integer_products.int4_product(rows, data, rows.shape[1] // scales.shape[0], scales)
    else:
        rounded, steps = _quantised_rows(rows, LARGEST_ACTIVATION[scheme])
        result = (_exact_product(rounded, data) * steps).to(x.dtype) * scales.flatten()
    return (result if bias is None else result + bias).to(x.dtype).view(*x.shape[:-1], data.shape[0])


def embedding(indices: Tensor, data: Tensor, scales: Tensor, zeros: Tensor | None, dtype: torch.dtype) -> Tensor:
    """Look up rows of a quantised table, dequantising only those rows."""

    def rows_of(table: Tensor) -> Tensor:
        return F.embedding(indices, table.expand(data.shape[0], -1))

    return _dequantised(rows_of(data), rows_of(scales), None if zeros is None else rows_of(zeros), dtype)


def _dequantised(data: Tensor, scales: Tensor, zeros: Tensor | None, dtype: torch.dtype) -> Tensor:
    groups = data.unflatten(-1, (scales.shape[-1], data.shape[-1] // scales.shape[-1])).float()
    if zeros is not None:
        groups.sub_(zeros.unsqueeze(-1))
    return groups.mul_(scales.unsqueeze(-1)).flatten(-2).to(dtype)


def _quantised_rows(rows: Tensor, largest: int) -> tuple[Tensor, Tensor]:
    """Quantise each row, and return the integers and the rows' scales. It rounds exactly as torchao does."""
    steps = (rows.abs().amax(1, keepdim=True) / (largest + 0.5)).clamp(min=torch.finfo(torch.float32).eps).float()
    return (rows * steps.reciprocal()).round().clamp(-largest - 1, largest).nan_to_num(), steps


def _exact_product(left: Tensor, right: Tensor) -> Tensor:
    """Compute `left @ right.T` exactly for whole numbers, in floats: ATen's integer product is slow without VNNI."""
    with torch.autocast("cpu", enabled=False):
        pairs = zip(left.split(_EXACT_DEPTH, 1), right.split(_EXACT_DEPTH, 1), strict=True)
        first, *rest = (F.linear(one, other.float()) for one, other in pairs)
    return sum((each.int() for each in rest), first.int()).float() if rest else first
