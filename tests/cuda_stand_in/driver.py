"""The Python side of `driver.c`: what it counts, where its memory lies, and the work that a capture records."""

import collections
import ctypes
import dataclasses
import functools
import traceback
import weakref
from collections.abc import Callable
from contextlib import contextmanager

HOST = -1
_ILLEGAL_ADDRESS, _CAPTURE_UNSUPPORTED = 700, 900
_hooks = []  # held, since C has only their addresses
_SCRIBBLED_BYTES = 512  # no block of the allocator is smaller
library = ctypes.CDLL("libcuda.so.1")
counts = collections.Counter()  # "aten" kernels, "copies" and "replays"
graphs = {}  # the work of each graph that was made through the driver's API, by its handle


@dataclasses.dataclass
class Work:
    """One node of a graph."""

    run: Callable[[], None]
    addresses: set[int]  # those that it reads or writes
    is_enabled: bool = True


class State:
    recorded = None  # the work of the capture that is under way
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
    """Triton's `launches`, `updates` and `modules`; `device_bytes`, `pinned_bytes`, or `races` between graphs."""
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
    State.recorded.append(Work(work, set(filter(None, addresses))))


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


def _freed(torch, addresses, is_held):
    """The addresses that lie neither in a block that is in use nor in a pool whose id `is_held` accepts."""
    held = []
    for segment in torch.cuda.memory_snapshot():
        if is_held(tuple(segment["segment_pool_id"])):
            held.append((segment["address"], segment["total_size"]))
        else:
            held += [(each["address"], each["size"]) for each in segment["blocks"] if each["state"] != "inactive"]
    on_device = (each for each in addresses if (block := block_at(each)) is None or block.device != HOST)
    return [each for each in on_device if not any(start <= each < start + size for start, size in held)]


def _replay(torch, works, is_held):
    counts["replays"] += 1
    if State.computes:
        works = [each for each in works if each.is_enabled]
        if freed := _freed(torch, set().union(*(each.addresses for each in works)), is_held):
            raise RuntimeError(f"an illegal memory access: a replay uses {freed[0]:#x}, which has been freed")
        with torch.inference_mode():
            for each in works:
                each.run()


def record_graphs(torch):
    """A CUDA graph becomes a list of work, which reads and writes the addresses that it saw at its capture."""
    graph, pools = torch.cuda.CUDAGraph, weakref.WeakKeyDictionary()  # of each graph that is alive
    begin, end, replay = graph.capture_begin, graph.capture_end, graph.replay

    def capture_begin(self, *args, **kwargs):
        begin(self, *args, **kwargs)
        State.recorded = self.work = []

    def capture_end(self):
        State.recorded = None
        end(self)
        pools[self] = tuple(self.pool())

    def replay_work(self):
        replay(self)
        _replay(torch, self.work, set(pools.values()).__contains__)

    graph.capture_begin, graph.capture_end, graph.replay = capture_begin, capture_end, replay_work
    set_hook("record_copy", record_copy)
    _record_drivers_graphs(torch)


def _record_drivers_graphs(torch):
    """The same for graphs that are made through the driver's API. They may use the freed blocks of any private pool."""

    def hook(name, result, *arguments):
        def install(function):
            _hooks.append(ctypes.CFUNCTYPE(result, *arguments)(function))
            set_hook(name, _hooks[-1])

        return install

    hook("work_recorded", ctypes.c_long)(lambda: len(State.recorded or ()))

    @hook("begin", ctypes.c_int)
    def begin():
        State.recorded = []
        return 0

    @hook("end", ctypes.c_int, ctypes.c_void_p)
    def end(graph):
        graphs[graph], State.recorded = State.recorded, None
        return 0

    @hook("enable", ctypes.c_int, ctypes.c_void_p, ctypes.c_long, ctypes.c_uint)
    def enable(graph, position, is_on):
        graphs[graph][position].is_enabled = bool(is_on)
        return 0

    @hook("replay", ctypes.c_int, ctypes.c_void_p, ctypes.c_void_p)
    def replay(graph, stream):
        if is_capturing(stream):
            return _CAPTURE_UNSUPPORTED
        try:
            _replay(torch, graphs[graph], any)
        except Exception:
            traceback.print_exc()
            return _ILLEGAL_ADDRESS
        return 0
