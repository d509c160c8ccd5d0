"""The Python side of `driver.c`: what it counts, where its memory lies, and the work that a capture records."""

import collections
import ctypes
import functools
from contextlib import contextmanager

HOST = -1
library = ctypes.CDLL("libcuda.so.1")
counts = collections.Counter()  # "aten" kernels, "copies" and "replays"


class State:
    recorded = None  # the work of the capture that is under way
    computes = True


class Block(ctypes.Structure):
    _fields_ = (("start", ctypes.c_uint64), ("bytes", ctypes.c_size_t), ("device", ctypes.c_int))


library.stand_in_block.argtypes, library.stand_in_block.restype = [ctypes.c_uint64], ctypes.POINTER(Block)


def block_at(address):
    found = library.stand_in_block(address)
    return found.contents if found else None


def current_device():
    library.cudaGetDevice(ctypes.byref(index := ctypes.c_int()))
    return index.value


def counter(name):
    """`launches` and `modules` of Triton's, `device_bytes` or `pinned_bytes`."""
    return ctypes.c_long.in_dll(library, f"stand_in_{name}").value


def set_hook(name, function):
    ctypes.c_void_p.in_dll(library, f"stand_in_{name}").value = ctypes.cast(function, ctypes.c_void_p).value


def is_capturing(stream):
    library.cudaStreamIsCapturing(ctypes.c_void_p(stream), ctypes.byref(status := ctypes.c_int()))
    return bool(status.value)


def issue(work, stream):
    if State.recorded is not None and is_capturing(stream):
        State.recorded.append(work)
    elif State.computes:
        work()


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
    State.recorded.append(functools.partial(ctypes.memmove, to, source, count))


def record_graphs(torch):
    """A CUDA graph becomes a list of work, which reads and writes the addresses that it saw at its capture."""
    graph = torch.cuda.CUDAGraph
    begin, end, replay = graph.capture_begin, graph.capture_end, graph.replay

    def capture_begin(self, *args, **kwargs):
        begin(self, *args, **kwargs)
        State.recorded = self.work = []

    def capture_end(self):
        State.recorded = None
        end(self)

    def replay_work(self):
        replay(self)
        counts["replays"] += 1
        if State.computes:
            with torch.inference_mode():
                for work in self.work:
                    work()

    graph.capture_begin, graph.capture_end, graph.replay = capture_begin, capture_end, replay_work
    set_hook("record_copy", record_copy)
