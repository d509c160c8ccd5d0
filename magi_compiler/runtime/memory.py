"""CPU memory that lasts from call to call, so that a model does not pay for fresh pages each time it runs."""

import ctypes
import functools
import itertools
import math
import mmap
import operator
import sys
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import NamedTuple

import torch
from torch import Tensor

from magi_compiler._torch.generated import empty_strided_cpu, reinterpret_tensor
from magi_compiler._torch.memory import storage_users

_HUGE_PAGE = 2**21
_MADV_HUGEPAGE: int | None = getattr(mmap, "MADV_HUGEPAGE", None)
LARGE_BYTES = 2**18  # a smaller tensor costs less to allocate than to look up
_MOST_RECYCLED_BYTES = 2**30
_FREELY_RECYCLED_BYTES = 2**26  # beyond this, at most twice what has been in use at once
_MOST_OF_ONE_SIZE = 256  # looking through more for a free one would take longer than faulting in a new one
_USES_BETWEEN_REVIEWS = 256
_SECONDS_BETWEEN_REVIEWS = 5.0


class Reviews:
    """Calls its listeners, which free unused memory, once both enough uses and enough time have passed.

    Requiring both keeps the cost of new page faults small beside the work done, and lets an idle server keep its
    memory.
    """

    def __init__(self) -> None:
        self.listeners: list[Callable[[], None]] = []
        self._uses, self._last = 0, time.monotonic()

    def count(self) -> None:
        self._uses += 1
        if self._uses >= _USES_BETWEEN_REVIEWS:
            self._uses = 0
            if time.monotonic() >= self._last + _SECONDS_BETWEEN_REVIEWS:
                self._last = time.monotonic()
                for review in self.listeners:
                    review()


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
    """Scratch memory for the intermediate values of one compiled call. The C++ runner reads the first two fields."""

    address: int
    views: _Views
    size: int


class Arenas:
    """A pool of idle scratch buffers (*arenas*). A compiled graph takes one for the length of its call.

    The pool grows to the number of concurrent or nested calls. Each change to the list is one atomic operation, which
    makes it safe under threads and forks without a lock.
    """

    def __init__(self, reviews: Reviews) -> None:
        self.idle: list[Arena] = []
        self.give_back = self.idle.append
        self._count = reviews.count
        reviews.listeners.append(self._review)

    def take(self, size: int) -> Arena:
        self._count()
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
        """Unmap the arenas that have been unused, or far too large for their calls, since the last review."""
        kept = []
        with suppress(IndexError):
            while True:
                if (arena := self.idle.pop()).views.was_needed:
                    arena.views.was_needed = False
                    kept.append(arena)
        self.idle.extend(reversed(kept))


def _new_arena(size: int) -> Arena:
    """Map a new arena with 25% to spare, since sizes grow in a decoding loop. Untouched pages cost nothing."""
    unit = _HUGE_PAGE if size >= _HUGE_PAGE else 2**16
    size = -(-(size + size // 4) // unit) * unit
    try:
        block = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    except (OSError, OverflowError) as error:
        raise torch.OutOfMemoryError(f"{size} bytes for a piece's intermediate values cannot be had: {error}") from None
    address = ctypes.addressof(ctypes.c_char.from_buffer(block))
    _prefer_huge_pages(address, size)
    return Arena(address, _Views(block), size)


class _Block:
    """The storage of a tensor that `Recycler` allocated. It can be reused once nothing else refers to it."""

    def __init__(self, tensor: Tensor) -> None:
        self.tensor, self.storage = tensor, tensor.untyped_storage()
        self.size, self.address = self.storage.nbytes(), self.storage.data_ptr()
        self.was_needed = True  # since the last review
        self._own_references = self._references()

    def _references(self) -> tuple[int, int]:
        """Count the references to the storage from tensors, and those to its Python object."""
        return storage_users(self.storage), sys.getrefcount(self.storage)

    def is_free(self) -> bool:
        return self._references() == self._own_references

    def is_as_new(self) -> bool:
        """Whether the storage can be reused: not resized, moved to shared memory, or fixed in size by NumPy.

        A weak reference also rules it out, since a cache may be using one to tell whether the contents are still valid.
        """
        storage = self.storage
        is_in_place = (storage.nbytes(), storage.data_ptr()) == (self.size, self.address)
        return is_in_place and storage.resizable() and not (storage.is_shared() or weakref.getweakrefcount(storage))


class Recycler:
    """Allocates ordinary CPU tensors, and reuses for a large one the storage of a dead tensor of the same size.

    The C library returns such memory to the system, and faulting it in again often takes longer than filling it.
    """

    def __init__(self, reviews: Reviews) -> None:
        self.blocks: dict[tuple[int, torch.dtype, bool], deque[_Block]] = {}  # by size, dtype and inference mode
        self.held = 0  # bytes, whether free or not
        self._most_used = 0  # bytes in use at once, as seen since the last review
        self._lock = threading.Lock()  # never waited for, so that neither a fork nor a signal's handler can hang
        self._reviews = reviews
        reviews.listeners.append(self._review)

    def empty(self, sizes: Sequence[int], strides: Sequence[int], dtype: torch.dtype) -> Tensor:
        """Allocate a tensor. This replaces `empty_strided_cpu` in generated code."""
        self._reviews.count()
        size = math.prod(sizes) * dtype.itemsize
        if size < LARGE_BYTES or not self._lock.acquire(blocking=False):
            return empty_strided_cpu(sizes, strides, dtype)  # type: ignore[no-any-return]
        try:
            return reinterpret_tensor(self._base(sizes, strides, dtype), sizes, strides, 0)  # type: ignore[no-any-return]
        finally:
            self._lock.release()

    def _base(self, sizes: Sequence[int], strides: Sequence[int], dtype: torch.dtype) -> Tensor:
        size = (1 + sum(map(operator.mul, sizes, strides)) - sum(strides)) * dtype.itemsize
        if (blocks := self.blocks.get(kind := (size, dtype, torch.is_inference_mode_enabled()))) is None:
            self._keep(lambda block: not block.is_free())  # sizes have changed, so let the C library reuse the rest
            blocks = self.blocks[kind] = deque()
        for _ in range(len(blocks)):
            blocks.rotate(-1)
            if (block := blocks[-1]).is_free():
                if block.is_as_new():
                    block.was_needed = True
                    return block.tensor
                self.held -= blocks.pop().size
        tensor: Tensor = empty_strided_cpu(sizes, strides, dtype)
        _prefer_huge_pages(tensor.data_ptr(), size)
        if len(blocks) < _MOST_OF_ONE_SIZE and self._has_room_for(size):
            blocks.append(_Block(tensor))
            self.held += size
        return tensor

    def _has_room_for(self, size: int) -> bool:
        """Whether another block of this size may be cached. Without a limit, varying sizes would pile up memory."""
        if self.held + size > _MOST_RECYCLED_BYTES:
            return False
        used = sum(block.size for block in itertools.chain(*self.blocks.values()) if not block.is_free())
        self._most_used = max(self._most_used, used + size)
        return self.held + size <= max(2 * self._most_used, _FREELY_RECYCLED_BYTES)

    def _keep(self, is_kept: Callable[[_Block], bool]) -> None:
        self.blocks = {kind: deque(filter(is_kept, blocks)) for kind, blocks in self.blocks.items()}
        self.held = sum(kind[0] * len(blocks) for kind, blocks in self.blocks.items())

    def forget_all(self) -> None:
        """Empty the cache; live tensors keep their memory. A finaliser may call this at any point, even in `empty`."""
        if self._lock.acquire(blocking=False):
            try:
                self.blocks, self.held, self._most_used = {}, 0, 0
            finally:
                self._lock.release()

    def _review(self) -> None:
        """Drop the blocks that have not been allocated since the last review. Live tensors keep their memory."""
        if not self._lock.acquire(blocking=False):
            return
        try:
            self._keep(operator.attrgetter("was_needed"))
            self.blocks = {kind: blocks for kind, blocks in self.blocks.items() if blocks}
            for block in itertools.chain(*self.blocks.values()):
                block.was_needed = False
            self._most_used = 0
        finally:
            self._lock.release()


_reviews = Reviews()
arenas, recycler = Arenas(_reviews), Recycler(_reviews)


def give_back() -> None:
    """Free the CPU memory cached for later calls. This runs whenever a compiled graph is garbage collected."""
    arenas.idle.clear()
    recycler.forget_all()


def _prefer_huge_pages(address: int, size: int) -> None:
    start, end = -(-address // _HUGE_PAGE) * _HUGE_PAGE, (address + size) // _HUGE_PAGE * _HUGE_PAGE
    if _MADV_HUGEPAGE is not None and start < end:
        _libc().madvise(ctypes.c_void_p(start), ctypes.c_size_t(end - start), _MADV_HUGEPAGE)


@functools.cache
def _libc() -> ctypes.CDLL:
    return ctypes.CDLL(None)
