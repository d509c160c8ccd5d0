"""Avoiding the atomic adds and gathers with which Inductor's CPU code is several times slower than eager."""

from typing import Any

import torch
from torch import Tensor
from torch._C import DispatchKey
from torch.fx.experimental.proxy_tensor import get_proxy_mode, get_proxy_slot

from magi_compiler._torch import shapes
from magi_compiler._torch.inductor.repairs.overrides import decomposed, in_aten
from magi_compiler._torch.patches import SPEED, Patches, Put, repair

aten = torch.ops.aten

_PADS = [getattr(aten, f"{mode}_pad{rank}d").default for mode in ("reflection", "replication") for rank in (1, 2, 3)]
_LONG_ROW, _MANY_ELEMENTS = 32, 2**16  # below these, ATen's cost for each row or each call outweighs its faster copy


@repair(SPEED, "test_the_cpu_adds_nothing_atomically")
def slow_on_a_cpu() -> Patches:
    yield from in_aten([aten.embedding_dense_backward.default, aten.grid_sampler_2d.default], lambda x, *_: x.is_cpu)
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


@repair(SPEED, "test_long_rows_are_not_rearranged_element_by_element")
def rearranged_rows() -> Patches:
    """Copy whole runs where an op moves elements along the last dim. Inductor's loop would not be vectorised."""
    yield from in_aten(_PADS, lambda x, widths: _is_input_with_long_rows(x))
    yield from in_aten([aten.flip.default], lambda x, dims: _moves_last_dim(x, dims))
    yield from in_aten([aten.roll.default], lambda x, shifts, dims=(-1,): _moves_last_dim(x, dims))
    op = aten._pad_circular.default
    yield Put(op.py_kernels, DispatchKey.CompositeImplicitAutograd, _padded_circularly, op._dispatch_cache.clear)


def _moves_last_dim(x: Tensor, dims: list[int]) -> bool:
    return _is_input_with_long_rows(x) and (-1 in dims or x.dim() - 1 in dims)


def _is_input_with_long_rows(x: Tensor) -> bool:
    """Whether x is a large input of the graph. Other values are fused, and may get a layout that vectorises well."""
    traced = get_proxy_slot(x, get_proxy_mode().tracer, None)  # type: ignore[union-attr]
    return traced is not None and traced.proxy.node.op == "placeholder" and _has_long_rows(x)


def _has_long_rows(x: Tensor) -> bool:
    is_large = x.is_cpu and shapes.guess(x.numel()) >= _MANY_ELEMENTS
    return is_large and shapes.guess(x.size(-1)) >= _LONG_ROW and shapes.is_plainly_contiguous(x)


def _padded_circularly(x: Tensor, widths: list[int]) -> Any:
    """Circular padding as a `cat` for each dim. ATen's is a chain of writes to slices, which become nested masks."""
    dims = list(zip(range(-1, -x.dim() - 1, -1), widths[::2], widths[1::2], strict=False))
    fits = (type(each) is int and 0 <= each <= x.size(dim) for dim, *pair in dims for each in pair)
    if not (_has_long_rows(x) and len(widths) in (2 * x.dim() - 2, 2 * x.dim() - 4) and all(fits)):
        return aten._pad_circular.default._op_dk(DispatchKey.CompositeImplicitAutograd, x, widths)
    with torch.autocast("cpu", enabled=False):  # under which `cat` would refuse the other 16-bit type
        for dim, before, after in reversed(dims):
            x = torch.cat([x.narrow(dim, x.size(dim) - before, before), x, x.narrow(dim, 0, after)], dim)
    return x
