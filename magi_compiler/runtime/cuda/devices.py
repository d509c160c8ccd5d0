"""`Device`, through which weight offload and the forced CUDA graph modes use a GPU. Tests use a simulator instead."""

import functools
import os
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any, Literal

import torch
from torch import Tensor

from magi_compiler._torch import captures
from magi_compiler.containers import tensors_in
from magi_compiler.runtime.cuda import driver
from magi_compiler.runtime.cuda.pool import CapturePool, Pool

Stream = Literal["compute", "copy"]  # "compute" is whichever stream is current
_FOR_EVERY_DEVICE = 1  # cudaHostRegisterPortable

# One capture at a time, on whichever device, since each changes settings of the whole process.
capture_lock = threading.RLock()


class Device:
    """One GPU's compute and copy streams, memory and graph capture. Get one from `find`."""

    def __init__(self, where: torch.device) -> None:
        self.where = where

    @functools.cached_property
    def _side(self) -> Any:
        return torch.cuda.Stream(self.where)

    def _stream(self, name: Stream) -> Any:
        return self._side if name == "copy" else torch.cuda.current_stream(self.where)

    def compute_stream(self) -> Any:
        """The current stream, as a value that compares equal for two calls on the same stream."""
        return self._stream("compute")

    def holds(self, tensor: Tensor) -> bool:
        return tensor.device == self.where

    def is_pinned(self, tensor: Tensor) -> bool:
        return tensor.is_pinned()

    def pin(self, tensor: Tensor) -> bool:
        """Pin the tensor's storage in place, and return whether the driver allowed that.

        `pin_memory` would copy it, away from the tensors that share it, into a size rounded up to a power of two.
        """
        storage, runtime = tensor.untyped_storage(), torch.cuda.cudart()
        if int(runtime.cudaHostRegister(storage.data_ptr(), storage.nbytes(), _FOR_EVERY_DEVICE)):
            with suppress(RuntimeError):  # CUDA keeps the error for the next launch
                torch.zeros(1, device=self.where).add_(1)
            return False
        weakref.finalize(storage, _unpin, storage.data_ptr(), os.getpid()).atexit = False
        return True

    def allocate(self, count: int, dtype: torch.dtype) -> Tensor:
        """Allocate a buffer on the compute stream, whose earlier work may still be using that memory."""
        return torch.empty(count, dtype=dtype, device=self.where)

    def free(self, buffer: Tensor) -> None:
        """Mark a buffer's last use. Torch frees it, in the compute stream's order, when the last reference goes."""

    def upload(self, buffer: Tensor, pinned: Tensor) -> None:
        """Start an asynchronous copy from pinned memory, on the copy stream."""
        with torch.cuda.stream(self._side):
            buffer.copy_(pinned, non_blocking=True)

    def record(self, stream: Stream, timed: bool = False) -> Any:
        event = torch.cuda.Event(enable_timing=timed)
        event.record(self._stream(stream))
        return event

    def wait(self, stream: Stream, event: Any) -> None:
        self._stream(stream).wait_event(event)

    def wait_on_host(self, event: Any) -> None:
        event.synchronize()

    def seconds(self, start: Any, end: Any) -> float:
        end.synchronize()
        return float(start.elapsed_time(end)) / 1e3

    def is_capturing(self) -> bool:
        return torch.cuda.is_current_stream_capturing()

    def warm_up(self, function: Callable[[list[Any]], Sequence[Any]], inputs: list[Any]) -> Sequence[Any]:
        """Run the function uncaptured on the current stream, with autocast's cache off as it will be in the capture."""
        with _without_cached_casts():
            return function(inputs)

    def prepare_to_capture(self) -> None:
        """Empty the allocator's cache, since a capture cannot use the memory that the warm-up left there."""
        with capture_lock:
            torch.cuda.synchronize(self.where)
            torch.cuda.empty_cache()

    def capture(
        self, function: Callable[[list[Any]], Sequence[Any]], inputs: list[Any], pool: Pool
    ) -> tuple[Sequence[Any], Callable[[], None]]:
        """Capture the function as a CUDA graph. Returns its outputs, not yet computed, and a function that replays it.

        Raises RuntimeError if the function synchronises with the host.
        """
        with capture_lock, torch.cuda.device(self.where):
            arena, pool.arena = pool.arena or CapturePool(_new_stream(), torch.cuda.graph_pool_handle()), None
            graph = torch.cuda.CUDAGraph()
            with _in_order_on(arena.stream), captures.undisturbed(), _without_cached_casts():
                graph.capture_begin(pool=arena.handle, capture_error_mode="thread_local")
                try:
                    outputs = function(inputs)
                finally:
                    captures.end(graph, arena.handle)  # if this raises, the next capture starts a new arena
                    arena.first_graph, pool.arena = arena.first_graph or graph, arena
        return outputs, graph.replay


def _new_stream() -> Any:
    """Create a stream that nothing else uses. `torch.cuda.Stream` is only a fallback, as it reuses a pool of 32."""
    with suppress(OSError, RuntimeError):  # ROCm has no such library
        if torch.version.cuda:
            return torch.cuda.ExternalStream(driver.new_stream())
    return torch.cuda.Stream()


@contextmanager
def _in_order_on(stream: Any) -> Iterator[None]:
    """Make the stream current, with its work ordered after the caller's earlier work and before its later work.

    On torch 2.11, the start of a capture zeroes the offset of the generator, which the replays around it read.
    """
    callers = torch.cuda.current_stream()
    stream.wait_stream(callers)
    try:
        with torch.cuda.stream(stream):
            yield
    finally:
        callers.wait_stream(stream)


def _unpin(address: int, owner: int) -> None:
    if os.getpid() == owner:  # a forked child cannot use CUDA
        torch.cuda.cudart().cudaHostUnregister(address)


@contextmanager
def _without_cached_casts() -> Iterator[None]:
    """Turn off autocast's cache of cast weights. Leaving autocast would free them while a CUDA graph reads them."""
    caches_casts = torch.is_autocast_cache_enabled()
    torch.set_autocast_cache_enabled(False)
    try:
        yield
    finally:
        torch.set_autocast_cache_enabled(caches_casts)


@functools.cache
def find(name: str) -> Device | None:
    """The `Device` for a device name, or None if it is not CUDA and so has neither graphs nor a copy stream."""
    return Device(torch.device(name)) if name.startswith("cuda") else None


def of_call(args: Sequence[Any], kwargs: dict[str, Any]) -> Device | None:
    """The `Device` of the first CUDA tensor among the arguments, if there is one."""
    return next(filter(None, (find(str(tensor.device)) for tensor in tensors_in((args, kwargs)))), None)
