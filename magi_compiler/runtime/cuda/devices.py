"""All that the runtime asks of a GPU. The tests put a simulator in its place."""

import functools
import os
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any, Literal

import torch
from torch import Tensor

from magi_compiler._torch import captures
from magi_compiler.containers import tensors_in
from magi_compiler.runtime.cuda.pool import Pool

Stream = Literal["compute", "copy"]  # the first is whichever stream is current
_FOR_EVERY_DEVICE = 1  # cudaHostRegisterPortable


class Device:
    """One GPU: its two streams, its memory and its graph capture. `find` gives the one for a device's name."""

    def __init__(self, where: torch.device) -> None:
        self.where = where

    @functools.cached_property
    def _side(self) -> Any:
        return torch.cuda.Stream(self.where)

    @functools.cached_property
    def _capturing(self) -> Any:
        return torch.cuda.Stream(self.where)

    def _stream(self, name: Stream) -> Any:
        return self._side if name == "copy" else torch.cuda.current_stream(self.where)

    def holds(self, tensor: Tensor) -> bool:
        return tensor.device == self.where

    def is_pinned(self, tensor: Tensor) -> bool:
        return tensor.is_pinned()

    def pin(self, tensor: Tensor) -> bool:
        """Pin its storage where it lies, and say whether the driver allowed that.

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
        """In the order of the compute stream: its earlier work may still be using the memory."""
        return torch.empty(count, dtype=dtype, device=self.where)

    def free(self, buffer: Tensor) -> None:
        """Marks the last use. Torch takes the memory back, in that same order, when the last reference goes."""

    def upload(self, buffer: Tensor, pinned: Tensor) -> None:
        """On the copy stream."""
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
        """Run it on the stream that captures, as libraries such as cuBLAS set themselves up for each stream.

        The caller must hold the inputs until this returns.
        """
        current = self._stream("compute")
        self._capturing.wait_stream(current)
        try:
            with torch.cuda.stream(self._capturing), _without_cached_casts():
                outputs = function(inputs)
        finally:
            current.wait_stream(self._capturing)
        for each in outputs:
            if isinstance(each, Tensor) and self.holds(each):
                # Through a plain tensor, as torch corrupts its heap if this is called on a conjugated one.
                torch.empty(0, dtype=torch.uint8, device=self.where).set_(each.untyped_storage()).record_stream(current)
        return outputs

    def prepare_to_capture(self) -> None:
        """A capture cannot use the memory that the warm-up has left free."""
        torch.cuda.synchronize(self.where)
        torch.cuda.empty_cache()

    def capture(
        self, function: Callable[[list[Any]], Sequence[Any]], inputs: list[Any], pool: Pool
    ) -> tuple[Sequence[Any], Callable[[], None]]:
        """The outputs, which hold nothing yet, and what fills them. Raises RuntimeError if the host would wait."""
        graph = torch.cuda.CUDAGraph()
        handle = pool.first_graph.pool() if pool.first_graph else torch.cuda.graph_pool_handle()
        with torch.cuda.device(self.where), torch.cuda.stream(self._capturing):
            graph.capture_begin(pool=handle, capture_error_mode="thread_local")
            try:
                with captures.refusing_waits(), _without_cached_casts():
                    outputs = function(inputs)
            finally:
                captures.end(graph, handle)
        pool.first_graph = pool.first_graph or graph
        return outputs, graph.replay


def _unpin(address: int, owner: int) -> None:
    if os.getpid() == owner:  # a forked child cannot use CUDA
        torch.cuda.cudart().cudaHostUnregister(address)


@contextmanager
def _without_cached_casts() -> Iterator[None]:
    """Autocast would free those of its weights as its block ends."""
    caches_casts = torch.is_autocast_cache_enabled()
    torch.set_autocast_cache_enabled(False)
    try:
        yield
    finally:
        torch.set_autocast_cache_enabled(caches_casts)


@functools.cache
def find(name: str) -> Device | None:
    """None for a device that has neither CUDA graphs nor a copy stream."""
    return Device(torch.device(name)) if name.startswith("cuda") else None


def of_call(args: Sequence[Any], kwargs: dict[str, Any]) -> Device | None:
    """The first such device that one of the arguments is on."""
    return next(filter(None, (find(str(tensor.device)) for _, tensor in tensors_in((args, kwargs)))), None)
