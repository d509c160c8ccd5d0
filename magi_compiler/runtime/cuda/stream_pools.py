"""The memory pools of `CudaGraphMode.AUTO`. Graphs that replay on one stream never overlap, so they share a pool."""

import functools
import threading
import weakref
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from magi_compiler._torch import captures
from magi_compiler.runtime.cuda import devices, driver

MOST_BYTES = 2**28  # for the buffers of one capture. A device whose pools have this much takes no further capture
_SPARE_BYTES = 4 * MOST_BYTES  # that a device must have free, since nothing else can use a pool's memory

_pools: "weakref.WeakValueDictionary[tuple[int, int], StreamPool]" = weakref.WeakValueDictionary()


def pool_for(device: int, stream: int) -> "StreamPool":
    return _pools.setdefault((device, stream), StreamPool(device, stream))


class StreamPool:
    """A private pool of torch's allocator. Its memory is released with the last capture that uses it."""

    def __init__(self, device: int, stream: int) -> None:
        self.lock = threading.Lock()  # held by the call that is using the memory
        self.is_contended = False  # whether a call has ever found the lock taken
        self._device, self._stream, self._pool = device, stream, captures.PrivatePool(device)
        self._bytes = 0

    @contextmanager
    def allocating(self) -> Iterator[int | None]:
        """Make a stream for capturing current, and yield it. This thread's allocations go to the pool meanwhile.

        Yields None if there is no memory to spare, or if another capture is under way.
        """
        held = sum(pool._bytes for (device, _), pool in list(_pools.items()) if device == self._device)
        is_tight = held >= MOST_BYTES or torch.cuda.mem_get_info(self._device)[0] < _SPARE_BYTES
        if is_tight or torch.cuda.get_allocator_backend() != "native" or not devices.capture_lock.acquire(False):
            yield None
            return
        try:
            side, workspaces = _capture_stream_for(self._device, self._stream)
            with torch.cuda.stream(side), captures.deferring_synchronisation(devices.capture_lock):
                with workspaces.allocating():
                    _allocate_workspaces(side.cuda_stream)
                with self._pool.allocating():
                    yield side.cuda_stream
        finally:
            devices.capture_lock.release()

    def check(self, buffers: Iterable[Tensor]) -> None:
        """Raise if a capture has made the pool too large, or if one of its buffers was allocated outside the pool.

        The latter happens when the caching allocator is off, and may happen when the caller has a pool of its own.
        """
        segments = self._pool.segments()
        self._bytes = sum(map(len, segments))
        if self._bytes > 2 * MOST_BYTES:
            raise RuntimeError(f"the graphs would hold {self._bytes >> 20} MiB")
        if not all(any(each.data_ptr() in segment for segment in segments) for each in buffers if each.numel()):
            raise RuntimeError("the allocator does not keep memory for graphs")


@functools.cache
def _capture_stream_for(device: int, stream: int) -> tuple[Any, captures.PrivatePool]:
    """The stream on which captures for a caller's stream are made, and the pool for its cuBLAS workspaces.

    Both last as long as the process, as those workspaces do. Torch may free a workspace that graphs still use
    (pytorch#193402), whose memory then stays in this pool.
    """
    return torch.cuda.ExternalStream(driver.new_stream()), captures.PrivatePool(device)


def _allocate_workspaces(stream: int) -> None:
    """Have cuBLAS and cuBLASLt take their workspaces for the current stream, in a capture that is never replayed."""
    torch.cuda.current_blas_handle()  # a thread that has run no product creates it here, which a capture may not
    matrix = torch.empty(16, 16, device="cuda", dtype=torch.float32)
    with driver.CudaGraph().capturing(stream):
        torch.addmm(matrix[0], torch.mm(matrix, matrix), matrix)
