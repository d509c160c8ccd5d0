"""The machine's limits, as calls that take turns with the systems': multiply-adds, and one read of some weights."""

import ctypes
import functools
import os
import subprocess
import tempfile
from collections.abc import Callable, Iterable
from pathlib import Path

import torch


@functools.cache
def _library() -> ctypes.CDLL:
    flags = ["-O2", "-march=native", "-ffp-contract=fast", "-fopenmp", "-shared", "-fPIC"]
    with tempfile.TemporaryDirectory() as folder:
        binary = Path(folder, "limits.so")
        subprocess.run([os.getenv("CXX", "g++"), *flags, Path(__file__).with_suffix(".cpp"), "-o", binary], check=True)
        library = ctypes.CDLL(str(binary))
    library.read_buffers.restype = None
    return library


def multiply_adds(dtype: torch.dtype = torch.float32) -> tuple[Callable[[], int], int]:
    """A call that does multiply-adds on all of torch's threads for some milliseconds, and its FLOPs.

    They are in float32, unless the CPU has vector instructions for `dtype`.
    """
    has_pairs = dtype is torch.bfloat16 and hasattr(_library(), "multiply_add_pairs")
    function = _library().multiply_add_pairs if has_pairs else _library().multiply_add
    function.restype = ctypes.c_int64
    call = functools.partial(function, ctypes.c_int64(5_000_000), ctypes.c_float(0.5), torch.get_num_threads())
    return call, call()


def one_read(weights: Iterable[torch.Tensor]) -> tuple[Callable[[], None], int]:
    """A call that reads the weights where they lie, on all of torch's threads, and their bytes."""
    storages = list({each.untyped_storage().data_ptr(): each.untyped_storage() for each in weights}.values())
    addresses = (ctypes.c_void_p * len(storages))(*(storage.data_ptr() for storage in storages))
    sizes = (ctypes.c_int64 * len(storages))(*(storage.nbytes() for storage in storages))
    read = _library().read_buffers
    return lambda: read(addresses, sizes, ctypes.c_int64(len(storages)), torch.get_num_threads()), sum(sizes)
