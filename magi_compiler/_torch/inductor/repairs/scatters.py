"""Leaving to ATen, on a CPU, the ops that Inductor makes several times slower with atomic adds or gathers."""

from typing import Any

import torch
from torch import Tensor

from magi_compiler._torch.inductor.repairs.overrides import decomposed, in_aten
from magi_compiler._torch.patches import SPEED, Patches, repair

aten = torch.ops.aten


@repair(SPEED, "test_the_cpu_adds_nothing_atomically")
def slow_on_a_cpu() -> Patches:
    yield from in_aten([aten.embedding_dense_backward.default, aten.grid_sampler_2d.default], only_on_cpu=True)
    yield from decomposed({aten.index_add.default: _added_rows})


def _added_rows(table: Tensor, dim: int, index: Tensor, rows: Tensor, alpha: Any = 1) -> Any:
    """`index_add` as a `scatter_add`, for which Inductor calls ATen with no copy of the table."""
    is_plain = table.is_cpu and table.is_floating_point() and type(alpha) is int and alpha == 1
    if not (is_plain and dim == 0 and index.dim() == 1 and table.dim() == rows.dim() == 2):
        return NotImplemented
    # A scatter would take narrower rows, and one index for many.
    torch._check(rows.size(1) == table.size(1), lambda: "index_add: the source's rows must be as long as the tensor's")
    torch._check(rows.size(0) == index.size(0), lambda: "index_add: there must be one index for each row of the source")
    return table.scatter_add(0, index.long()[:, None].expand_as(rows), rows)
