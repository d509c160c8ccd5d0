"""Free room in glibc's heap for the tensors that ATen allocates during a call, so that they cost no page faults.

Neither an arena nor the recycler can serve those: a library's kernel or a user's op allocates its own. glibc returns
free memory at the top of its heap to the system, often after each layer, but keeps what lies below a block in use. So
we hold one small block above some free room. No setting of malloc's changes, and the room goes when that block does.
"""

import ctypes
import functools
import itertools
import threading
from dataclasses import dataclass
from typing import Any

_BLOCK = 120 * 2**10  # below the least size for which glibc maps memory apart from its heap
_BLOCK_WITH_HEADER = _BLOCK + 2 * ctypes.sizeof(ctypes.c_size_t)
_MOST_BYTES = 2**26
_TENSORS = 16  # there is room for this many of the largest that compiled code has made


@dataclass
class _Room:
    largest: int = 0  # bytes
    uses: int = 0  # since `largest` last doubled
    top: int | None = None  # the address of the block that is held


class HeapReserve:
    """Keeps free room in each thread's glibc heap. It does nothing with other C libraries."""

    def __init__(self) -> None:
        self.rooms: dict[int, _Room] = {}

    def note(self, size: int) -> None:
        """Count a large allocation. The room is remade at doubling intervals, as long-lived tensors may fill it."""
        if (room := self.rooms.get(thread := threading.get_ident())) is None:
            room = self.rooms[thread] = _Room()
        if (size := min(size, _MOST_BYTES // _TENSORS)) >= 2 * room.largest:
            room.uses = 0
        room.largest, room.uses = max(room.largest, size), room.uses + 1
        if room.uses.bit_count() == 1 and room.uses > 1 and _glibc() is not None:
            earlier, room.top = room.top, _make_room(room.largest)
            _glibc().free(earlier)

    def release(self) -> None:
        rooms, self.rooms = self.rooms, {}
        if tops := [room.top for room in rooms.values() if room.top is not None]:
            for top in tops:
                _glibc().free(top)
            _glibc().malloc_trim(0)  # other blocks may lie above the room by now


def _make_room(largest: int) -> int | None:
    """Make free room in the heap for tensors of `largest` bytes. Returns the block that stops glibc trimming it."""
    libc, blocks = _glibc(), list[int]()
    count, least_run = _TENSORS * largest // _BLOCK, largest // _BLOCK
    while len(blocks) < 4 * count and (missing := count - _blocks_in_runs(blocks, least_run)) > 0:
        taken = list(filter(None, (libc.malloc(_BLOCK) for _ in range(max(missing, least_run)))))
        if not taken:
            break
        blocks = sorted(blocks + taken)
    for block in blocks[:-1]:
        libc.free(block)
    return blocks[-1] if blocks else None


def _blocks_in_runs(blocks: list[int], least_run: int) -> int:
    """How many of the sorted blocks lie in unbroken runs of at least this many."""
    starts = (block - index * _BLOCK_WITH_HEADER for index, block in enumerate(blocks))
    lengths = (len(list(run)) for _, run in itertools.groupby(starts))
    return sum(length for length in lengths if length >= least_run)


@functools.cache
def _glibc() -> Any:
    """The C library if it is glibc, or else None. Calls keep the GIL, as they are short and many."""
    libc = ctypes.PyDLL(None)
    if not hasattr(libc, "malloc_trim"):
        return None
    libc.malloc.argtypes, libc.malloc.restype = [ctypes.c_size_t], ctypes.c_void_p
    libc.free.argtypes, libc.free.restype = [ctypes.c_void_p], None
    libc.malloc_trim.argtypes = [ctypes.c_size_t]
    return libc
