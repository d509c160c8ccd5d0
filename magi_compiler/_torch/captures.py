"""Keeping a CUDA graph's capture from being voided, and mending what torch leaves behind when one is."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch

from magi_compiler._torch.patches import replaced


@contextmanager
def refusing_waits() -> Iterator[None]:
    """Raise before CUDA sees a wait and voids the capture. Torch's own check misses `torch.cuda.synchronize`."""

    def refuse() -> None:
        raise RuntimeError("called a synchronizing CUDA operation")

    mode = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # that the check is a prototype
        torch.cuda.set_sync_debug_mode("error")
    try:
        with replaced(torch._C, "_cuda_synchronize", refuse):
            yield
    finally:
        torch.cuda.set_sync_debug_mode(mode)


def end(graph: Any, pool: Any) -> None:
    """After a voided capture, torch may still allocate from its pool, and refuse every random op."""
    try:
        graph.capture_end()
    except RuntimeError:
        with suppress(RuntimeError):  # a later release has done this
            torch._C._cuda_endAllocateToPool(torch.cuda.current_device(), pool)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # that it is empty
            (empty := torch.cuda.CUDAGraph()).capture_begin(capture_error_mode="thread_local")
            empty.capture_end()  # which resets the generator
        raise
