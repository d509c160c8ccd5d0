"""The Python side of `driver.c`: what it counts, where its memory lies, and the work that a capture records."""

import collections
import ctypes
import functools
import weakref
from contextlib import contextmanager

HOST = -1
_SCRIBBLED_BYTES = 512  # no block of the allocator is smaller
library = ctypes.CDLL("libcuda.so.1")
counts = collections.Counter()  # "aten" kernels, "copies" and "replays"


class State:
    recorded = None  # the work of the capture that is under way
    addresses = None  # those that this work reads or writes
    computes = True


class Block(ctypes.Structure):
    _fields_ = (("start", ctypes.c_uint64), ("bytes", ctypes.c_size_t), ("device", ctypes.c_int))


library.stand_in_block.argtypes, library.stand_in_block.restype = [ctypes.c_uint64], ctypes.POINTER(Block)
library.stand_in_workspace.restype = ctypes.c_void_p


def block_at(address):
    found = library.stand_in_block(address)
    return found.contents if found else None


def current_device():
    library.cudaGetDevice(ctypes.byref(index := ctypes.c_int()))
    return index.value


def counter(name):
    """`launches` and `modules` of Triton's, `device_bytes`, `pinned_bytes`, or `races` between graphs."""
    return ctypes.c_long.in_dll(library, f"stand_in_{name}").value


def set_hook(name, function):
    ctypes.c_void_p.in_dll(library, f"stand_in_{name}").value = ctypes.cast(function, ctypes.c_void_p).value


def is_capturing(stream):
    library.cudaStreamIsCapturing(ctypes.c_void_p(stream), ctypes.byref(status := ctypes.c_int()))
    return bool(status.value)


def issue(work, stream, addresses):
    """Do the work now, or record it if the stream is capturing. `addresses` gives those of the memory that it uses."""
    if State.recorded is not None and is_capturing(stream):
        record(work, addresses)
    elif State.computes:
        work()


def record(work, addresses):
    State.recorded.append(work)
    State.addresses.update(filter(None, addresses))


def use_workspace(torch, device):
    """Take cuBLAS's handle as a product does, and overwrite the workspace that torch gives it."""
    with torch.cuda.device(device):
        torch.cuda.current_blas_handle()
        address, stream = library.stand_in_workspace(), torch.cuda.current_stream().cuda_stream
    issue(functools.partial(ctypes.memset, address, 255, _SCRIBBLED_BYTES), stream, [address])


@contextmanager
def idle():
    """Launches do nothing, so that the host's own time can be measured. Results are then garbage."""
    hook = ctypes.c_void_p.in_dll(library, "stand_in_interpret")
    before, hook.value, State.computes = hook.value, None, False
    try:
        yield
    finally:
        hook.value, State.computes = before, True


@ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t)
def record_copy(to, source, count):
    record(functools.partial(ctypes.memmove, to, source, count), [to, source])


def _freed(torch, addresses, pools):
    """The addresses that lie neither in a block that is in use nor in one of these pools."""
    held = []
    for segment in torch.cuda.memory_snapshot():
        if tuple(segment["segment_pool_id"]) in pools:
            held.append((segment["address"], segment["total_size"]))
        else:
            held += [(each["address"], each["size"]) for each in segment["blocks"] if each["state"] != "inactive"]
    on_device = (each for each in addresses if (block := block_at(each)) is None or block.device != HOST)
    return [each for each in on_device if not any(start <= each < start + size for start, size in held)]


def record_graphs(torch):
    """A CUDA graph becomes a list of work, which reads and writes the addresses that it saw at its capture."""
    graph, pools = torch.cuda.CUDAGraph, weakref.WeakKeyDictionary()  # of each graph that is alive
    begin, end, replay = graph.capture_begin, graph.capture_end, graph.replay

    def capture_begin(self, *args, **kwargs):
        begin(self, *args, **kwargs)
        State.recorded, State.addresses = self.work, self.addresses = [], set()

    def capture_end(self):
        State.recorded = None
        end(self)
        pools[self] = tuple(self.pool())

    def replay_work(self):
        replay(self)
        counts["replays"] += 1
        if State.computes:
            if freed := _freed(torch, self.addresses, set(pools.values())):
                raise RuntimeError(f"an illegal memory access: a replay uses {freed[0]:#x}, which has been freed")
            with torch.inference_mode():
                for work in self.work:
                    work()

    graph.capture_begin, graph.capture_end, graph.replay = capture_begin, capture_end, replay_work
    set_hook("record_copy", record_copy)
