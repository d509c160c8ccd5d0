"""Making the buffers that let compiled code append to a KV cache in place (`passes/in_place_appends.py`).

The graph writes the new rows of `cat([old, new])` into a *buffer*, which already starts with `old`'s values. That is a
longer tensor on `old`'s memory, if that has room and only the call can reach it, and else a copy with spare capacity.
"""

import sys
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from magi_compiler._torch.generated import reinterpret_tensor
from magi_compiler._torch.memory import is_only_user
from magi_compiler.runtime.program import Append

_SPARE_SHARE = 8  # a new allocation has an eighth to spare,
_SPARE_ROWS, _SPARE_BYTES = 64, 2**18  # or this many rows if they are small
# The references to an old tensor during a call: the tuple of weights, the list `olds` and `getrefcount`'s own argument.
_OWN_REFERENCES = 3


@dataclass(slots=True)
class _Allocation:
    """A storage that was made with spare capacity. The storage keeps this as its attribute `magi_allocation`."""

    shape: list[int]  # with the capacity in place of the length
    layout: tuple[Any, ...]  # the address, which a resize changes, the strides, the dim that grows and the dtype
    filled: int  # the offset along that dim, in elements, from which it is all zeros


class Appends:
    """Wraps a compiled call so that its graph gets a buffer with spare capacity for each tensor that it appends to.

    `around_bytecode` wraps Dynamo's bytecode, and finds which of the old tensors have no other user. They are the last
    items of the bytecode's last argument. `around_glue` wraps the compiled graph, which that bytecode calls, and adds a
    capacity and a buffer to its inputs for each old tensor.
    """

    def __init__(self, appends: Sequence[Append]) -> None:
        self._appends = appends
        self._call = threading.local()

    def around_bytecode(self, bytecode: Callable[..., Any]) -> Callable[..., Any]:
        """Wrap the bytecode to count references to the old tensors, before its own temporaries add to them."""

        def run(*arguments: Any) -> Any:
            olds = list(arguments[-1][-len(self._appends) :])
            counts, infers = list(map(sys.getrefcount, olds)), torch.is_inference_mode_enabled()
            is_own = [_is_own(olds[at], count, infers) for at, count in enumerate(counts)]
            self._call.pending = olds, is_own
            try:
                result = bytecode(*arguments)
            finally:
                self._call.pending = None
            for at, count in enumerate(map(sys.getrefcount, olds)):
                if count > _OWN_REFERENCES and is_own[at]:  # the call has kept it, besides replacing it
                    olds[at].set_(olds[at].clone())
            return result

        return run

    def around_glue(self, glue: Callable[..., Any]) -> Callable[..., Any]:
        def run(*inputs: Any) -> Any:
            (olds, is_own), more = self._call.pending, list[Any]()
            for at, (dim, rows, rows_input) in enumerate(self._appends):
                more += _extended(olds[at], dim, rows if rows_input < 0 else inputs[rows_input], is_own[at])
            return glue(*inputs, *more)

        return run


def write_end(buffer: Tensor, rows: Tensor, dim: int) -> None:
    buffer.narrow(dim, buffer.size(dim) - rows.size(dim), rows.size(dim)).copy_(rows)


def _is_own(old: Tensor, references: int, infers: bool) -> bool:
    """Whether nothing but its one holder, such as a KV cache, can reach `old`'s memory, so that it can be reused."""
    if references != _OWN_REFERENCES + 1 or not is_only_user(old) or old.is_inference() != infers:
        return False
    storage = old.untyped_storage()  # one that wraps a NumPy array or a file is not resizable
    return storage.resizable() and not (old.is_cpu and storage.is_shared())


def _extended(old: Tensor, dim: int, rows: int, is_own: bool) -> tuple[int, Tensor]:
    """Return a capacity along `dim`, and a tensor that starts with `old`'s values and is longer by `rows`.

    The tensor is on `old`'s storage if `is_own` says that nothing else uses that storage, and it has room.
    """
    storage, shape = old.untyped_storage(), list(old.shape)
    length = shape[dim] + rows
    if is_own and (allocation := getattr(storage, "magi_allocation", None)) is not None:
        strides = old.stride()
        if allocation.layout == (storage.data_ptr(), strides, dim, old.dtype):
            shape[dim] = capacity = allocation.shape[dim]
            end = old.storage_offset() + length * strides[dim]
            # Compiled code may assume a row to spare, and no more rows than `loose_symbols._largest_capacity` gives.
            fits = end < capacity * strides[dim] and capacity <= length + length // 4 + _SPARE_ROWS
            if fits and shape == allocation.shape:
                if end < allocation.filled:  # it has been cropped
                    shape[dim] = (allocation.filled - end) // strides[dim]
                    old.as_strided(shape, strides, end).zero_()
                allocation.filled, shape[dim] = end, length
                return capacity, reinterpret_tensor(old, tuple(shape), strides, 0)
    return _copied(old, dim, length, is_own)


def _copied(old: Tensor, dim: int, length: int, is_own: bool) -> tuple[int, Tensor]:
    """Copy `old` to the start of a new allocation. Returns its capacity along `dim`, and a tensor of this length.

    With `is_own`, `old` is also pointed at the new allocation, which frees its previous memory.
    """
    shape, kept = list(old.shape), old.size(dim)
    row_bytes = max(1, old.nbytes // max(kept, 1))
    shape[dim] = capacity = length + max(1, length // _SPARE_SHARE, min(_SPARE_ROWS, _SPARE_BYTES // row_bytes))
    whole = old.new_empty(shape)
    start, rest = whole.split_with_sizes((kept, capacity - kept), dim)
    start.copy_(old)
    rest.zero_()
    storage: Any = whole.untyped_storage()
    strides = whole.stride()
    layout = (storage.data_ptr(), strides, dim, old.dtype)
    storage.magi_allocation = _Allocation(shape.copy(), layout, length * strides[dim])
    if is_own:
        old.set_(storage, 0, start.shape, strides)
    shape[dim] = length
    return capacity, reinterpret_tensor(whole, tuple(shape), strides, 0)
