"""Keeping a CUDA graph capture from being invalidated, cleaning up after one that was, and its memory pool."""

import functools
import warnings
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from magi_compiler._torch.patches import HOOK, Patches, Put, Wrap, repair
from magi_compiler._torch.undo import collector_paused

_C: Any = torch._C
# Until torch 2.14, the allocator of pinned memory keeps a pointer to a graph whose capture was invalidated.
_voided_graphs: list[Any] = []


@contextmanager
def undisturbed() -> Iterator[None]:
    """Forbid device synchronisation and pause the garbage collector, since either can invalidate a capture.

    A synchronisation raises before CUDA sees it. The collector could destroy an older graph (pytorch#161037).
    """
    mode = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # that the check is a prototype
        torch.cuda.set_sync_debug_mode("error")  # it misses `torch.cuda.synchronize`
    try:
        with _refusing_to_synchronise(), collector_paused():
            yield
    finally:
        torch.cuda.set_sync_debug_mode(mode)


@repair(HOOK, "test_a_failed_capture_leaves_the_device_usable[device]")
def _refusing_to_synchronise() -> Patches:
    def refuse(original: Any) -> None:
        raise RuntimeError("called a synchronizing CUDA operation")

    if torch.backends.cuda.is_built():
        yield Wrap(torch._C, "_cuda_synchronize", refuse)


@repair(HOOK, "test_other_threads_may_do_anything_during_a_capture")
def deferring_synchronisation(lock: Any) -> Patches:
    """Make a thread that synchronises with the device wait for `lock`. During a capture, CUDA would fail them both."""

    def waiting(original: Any, *args: Any) -> Any:
        with lock:
            return original(*args)

    if torch.backends.cuda.is_built():
        for name in ("_cuda_synchronize", "_accelerator_synchronizeDevice"):
            yield Put(torch._C, name, functools.partial(waiting, getattr(torch._C, name)))


class PrivatePool:
    """A pool of torch's allocator whose freed blocks stay reserved, for no one else, for as long as this object lives.

    `torch.cuda.MemPool` is that too, but its destructor frees memory, which is an error during a capture.
    """

    def __init__(self, device: int) -> None:
        self._key: tuple[int, tuple[int, int]] = (device, torch.cuda.graph_pool_handle())
        _C._cuda_beginAllocateCurrentThreadToPool(*self._key)  # takes a reference to the pool
        _C._cuda_endAllocateToPool(*self._key)
        weakref.finalize(self, _C._cuda_releasePool, device, self._key[1]).atexit = False

    @contextmanager
    def allocating(self) -> Iterator[None]:
        """Take this thread's allocations from the pool."""
        _C._cuda_beginAllocateCurrentThreadToPool(*self._key)
        try:
            yield
        finally:
            _C._cuda_endAllocateToPool(*self._key)
            _C._cuda_releasePool(*self._key)

    def segments(self) -> list[range]:
        """The address range of each block of device memory that the pool has reserved."""
        found = torch.cuda.memory_snapshot(self._key[1], include_traces=False)
        return [range(each["address"], each["address"] + each["total_size"]) for each in found]


def end(graph: Any, pool: Any) -> None:
    """End the capture. If it was invalidated, this raises RuntimeError, and `pool` can take no further capture."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # that a graph is empty
        try:
            graph.capture_end()
        except RuntimeError:
            _abandon(graph, pool)
            raise


def _abandon(graph: Any, pool: Any) -> None:
    """Clean up a failed capture. Before 2.14, torch keeps using the pool, never frees it, and refuses random ops."""
    device = torch.cuda.current_device()
    try:
        torch._C._cuda_endAllocateToPool(device, pool)
    except RuntimeError:  # this release cleans up by itself
        return
    _voided_graphs.append(graph)
    torch._C._cuda_releasePool(device, pool)
    (empty := torch.cuda.CUDAGraph()).capture_begin(capture_error_mode="thread_local")
    empty.capture_end()  # which takes the generator out of its capturing state
