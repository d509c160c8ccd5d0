"""CPU memory that lasts from call to call, so that a model does not pay for fresh pages each time it runs."""

import ctypes
import functools
import mmap
import time
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

import torch
from torch import Tensor

from magi_compiler._torch.generated import empty_strided_cpu

_HUGE_PAGE = 2**21
_MADV_HUGEPAGE: int | None = getattr(mmap, "MADV_HUGEPAGE", None)
LARGE_BYTES = 2 * _HUGE_PAGE  # a tensor of this size holds a whole huge page, wherever it begins

# Arenas are reviewed when both this many have been taken and this much time has passed. So faulting one in again costs
# little beside the work that was done meanwhile, and a server that is seldom called does not lose its arena each time.
_TAKES_BETWEEN_REVIEWS = 256
_SECONDS_BETWEEN_REVIEWS = 1.0


class _Views(dict[torch.dtype, Tensor]):
    """A block of memory as a flat tensor of each dtype. The block is unmapped when the last of them is gone."""

    def __init__(self, block: mmap.mmap) -> None:
        self.block = block
        self.was_needed = True  # since the last review

    def __missing__(self, dtype: torch.dtype) -> Tensor:
        with torch.inference_mode(False):  # or ops could write to it only in that mode
            self[dtype] = torch.frombuffer(self.block, dtype=dtype)
        return self[dtype]


class Arena(NamedTuple):
    """Room for all the intermediate values of one piece. The native runner reads the first two fields."""

    address: int
    views: _Views
    size: int


class Arenas:
    """The arenas that no piece is using. A piece takes one for the length of its call.

    So there are as many as there have lately been calls at once, whether from threads or from inside one another. Each
    change to the list is one atomic operation, which makes it safe under threads and forks without a lock.
    """

    def __init__(self) -> None:
        self.idle: list[Arena] = []
        self.give_back = self.idle.append
        self._takes, self._reviewed = 0, time.monotonic()

    def take(self, size: int) -> Arena:
        self._takes += 1
        if self._takes >= _TAKES_BETWEEN_REVIEWS:
            self._review()
        try:
            arena = self.idle.pop()
        except IndexError:
            return _new_arena(size)
        if arena.size < size:
            del arena  # before its successor is made
            return _new_arena(size)
        if arena.size <= max(4 * size, _HUGE_PAGE):
            arena.views.was_needed = True
        return arena

    def _review(self) -> None:
        """Give back the arenas that have been idle, or far too large, since the last review."""
        if time.monotonic() < self._reviewed + _SECONDS_BETWEEN_REVIEWS:
            return
        self._takes, self._reviewed = 0, time.monotonic()
        kept = []
        with suppress(IndexError):
            while True:
                if (arena := self.idle.pop()).views.was_needed:
                    arena.views.was_needed = False
                    kept.append(arena)
        self.idle.extend(reversed(kept))


arenas = Arenas()


def _new_arena(size: int) -> Arena:
    """It has room to grow, as the next call of a decoding loop needs. Pages that are never touched cost nothing."""
    unit = _HUGE_PAGE if size >= _HUGE_PAGE else 2**16
    size = -(-(size + size // 4) // unit) * unit
    try:
        block = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    except (OSError, OverflowError) as error:
        raise torch.OutOfMemoryError(f"{size} bytes for a piece's intermediate values cannot be had: {error}") from None
    address = ctypes.addressof(ctypes.c_char.from_buffer(block))
    _prefer_huge_pages(address, size)
    return Arena(address, _Views(block), size)


def empty_large(sizes: Sequence[int], strides: Sequence[int], dtype: torch.dtype) -> Tensor:
    """An ordinary tensor, whose pages fault in 512 at a time where the system allows that."""
    tensor: Tensor = empty_strided_cpu(sizes, strides, dtype)
    _prefer_huge_pages(tensor.data_ptr(), tensor.numel() * dtype.itemsize if all(strides) else 0)
    return tensor


def _prefer_huge_pages(address: int, size: int) -> None:
    start, end = -(-address // _HUGE_PAGE) * _HUGE_PAGE, (address + size) // _HUGE_PAGE * _HUGE_PAGE
    if _MADV_HUGEPAGE is not None and start < end:
        _libc().madvise(ctypes.c_void_p(start), ctypes.c_size_t(end - start), _MADV_HUGEPAGE)


@functools.cache
def _libc() -> ctypes.CDLL:
    return ctypes.CDLL(None)
