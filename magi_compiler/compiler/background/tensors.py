"""Releasing the memory of large tensors in a forked worker. A trace needs only their sizes.

A fork shares each page until one side writes to it. So once the parent has updated its weights, as a training step
does, the worker's pages would be a second copy of them.
"""

import ctypes
import mmap
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

import torch

from magi_compiler.tensors import has_memory

LARGE_BYTES = 2**16
_MOST = 8192  # each splits a mapping, and a process may have only so many of those
_NO_ACCESS = 0


def release(objects: Iterable[Any]) -> list[torch.UntypedStorage]:
    """Drop and protect the pages of large CPU tensors, so that a read gives SIGSEGV and not wrong values.

    Returns the storages, which must be kept so that their memory is not used for anything else.
    """
    large = {}
    for each in filter(has_memory, objects):
        with suppress(RuntimeError):  # it may be one of torch's wrappers, which has no memory of its own
            if each.is_cpu and (storage := each.untyped_storage()).nbytes() >= LARGE_BYTES and storage.data_ptr():
                large[storage.data_ptr()] = storage
    storages = sorted(large.values(), key=torch.UntypedStorage.nbytes)[-_MOST:]
    libc = ctypes.CDLL(None)
    for storage in storages:
        start = -(-storage.data_ptr() // mmap.PAGESIZE) * mmap.PAGESIZE
        end = (storage.data_ptr() + storage.nbytes()) // mmap.PAGESIZE * mmap.PAGESIZE
        pages = ctypes.c_void_p(start), ctypes.c_size_t(max(end - start, 0))
        if libc.mprotect(*pages, _NO_ACCESS) == 0:
            libc.madvise(*pages, mmap.MADV_DONTNEED)
    return storages
