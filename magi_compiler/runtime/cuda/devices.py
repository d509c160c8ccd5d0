"""All that the runtime asks of a GPU. The tests put a simulator in its place."""

import functools
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, Literal

import torch
from torch import Tensor

from magi_compiler.containers import tensors_in

Stream = Literal["compute", "copy"]  # the first is whichever stream is current


@dataclass(eq=False)
class Pool:
    """The memory that a device's captures share. Any replay may overwrite what another has left there."""

    lock: threading.RLock = field(default_factory=threading.RLock)
    buffers: dict[Any, Tensor] = field(default_factory=dict)  # through which inputs reach a replay
    last_use: Any = None  # an event
    first_graph: Any = None  # held, because torch drops a pool with its last graph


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

    def pin(self, tensor: Tensor) -> Tensor:
        return tensor.pin_memory()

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

    def capture(
        self, function: Callable[[list[Any]], Sequence[Any]], inputs: list[Any], pool: Pool
    ) -> tuple[Sequence[Any], Callable[[], None]]:
        """The outputs, which hold nothing yet, and what fills them. Raises RuntimeError if the host would wait."""
        graph = torch.cuda.CUDAGraph()
        torch.cuda.synchronize(self.where)
        with torch.cuda.device(self.where), torch.cuda.stream(self._capturing):
            graph.capture_begin(pool=pool.first_graph and pool.first_graph.pool(), capture_error_mode="thread_local")
            try:
                with _nothing_from_the_host():
                    outputs = function(inputs)
            finally:
                graph.capture_end()
        pool.first_graph = pool.first_graph or graph
        return outputs, graph.replay


@contextmanager
def _nothing_from_the_host() -> Iterator[None]:
    """Refuse a wait before CUDA sees it and voids the capture. Use no cached casts, which autocast will free."""
    sync_mode, caches_casts = torch.cuda.get_sync_debug_mode(), torch.is_autocast_cache_enabled()
    torch.cuda.set_sync_debug_mode("error")
    torch.set_autocast_cache_enabled(False)
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(sync_mode)
        torch.set_autocast_cache_enabled(caches_casts)


@functools.cache
def find(name: str) -> Device | None:
    """None for a device that has neither CUDA graphs nor a copy stream."""
    return Device(torch.device(name)) if name.startswith("cuda") else None


def of_call(args: Sequence[Any], kwargs: dict[str, Any]) -> Device | None:
    """The first such device that one of the arguments is on."""
    return next(filter(None, (find(str(tensor.device)) for _, tensor in tensors_in((args, kwargs)))), None)
