"""CUDA graphs through the driver's own API.

Unlike `torch.cuda.CUDAGraph`, a capture here leaves the random generator alone, so other threads can go on using it,
and a captured kernel's grid and arguments can be changed between replays.
"""

import ctypes
import functools
import os
import struct
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from ctypes import POINTER, byref, c_int, c_size_t, c_uint, c_ulonglong, c_void_p
from typing import Any

_NON_BLOCKING = 1  # CU_STREAM_NON_BLOCKING
_RELAXED = 2  # CU_STREAM_CAPTURE_MODE_RELAXED
_SLOT_BYTES = 8
# How an argument fills its slot, by its letter in torch's launcher. Any integer fits the low bytes of a 64-bit one.
_FORMATS = {"O": "Q", "f": "f4x", "d": "d"}
_GRID = struct.Struct("<3I")


@functools.cache
def _library() -> Any:
    return ctypes.CDLL("libcuda.so.1")


def _call(name: str, *args: Any) -> None:
    if status := getattr(_library(), name)(*args):
        raise _error(status)


def _error(status: int) -> RuntimeError:
    _library().cuGetErrorString(status, byref(text := ctypes.c_char_p()))
    return RuntimeError(f"CUDA error: {(text.value or b'unknown').decode()}")


def new_stream() -> int:
    """A stream on the current device that does not synchronise with the default one. Raises OSError on ROCm."""
    _call("cuStreamCreate", byref(handle := c_void_p()), _NON_BLOCKING)
    return handle.value or 0


@contextmanager
def beside_other_captures() -> Iterator[None]:
    """Let this thread query events and destroy graphs, which would otherwise invalidate a capture in any thread."""
    mode = c_int(_RELAXED)
    _call("cuThreadExchangeStreamCaptureMode", byref(mode))
    try:
        yield
    finally:
        _call("cuThreadExchangeStreamCaptureMode", byref(mode))


class CudaGraph:
    """One CUDA graph. It holds what is launched on a stream during `capturing`."""

    def __init__(self) -> None:
        self.handle, self.executable = c_void_p(), c_void_p()
        self._launch = _library().cuGraphLaunch
        weakref.finalize(self, _destroy, self.handle, self.executable, os.getpid()).atexit = False

    @contextmanager
    def capturing(self, stream: int) -> Iterator[None]:
        _call("cuStreamBeginCapture_v2", c_void_p(stream), _RELAXED)
        try:
            yield
        finally:
            _call("cuStreamEndCapture", c_void_p(stream), byref(self.handle))
        _call("cuGraphInstantiateWithFlags", byref(self.executable), self.handle, c_ulonglong(0))

    def replay(self, stream: int) -> None:
        if status := self._launch(self.executable, c_void_p(stream)):
            raise _error(status)


def _destroy(handle: c_void_p, executable: c_void_p, owner: int) -> None:
    if os.getpid() == owner:  # a forked child cannot use CUDA
        with beside_other_captures():
            if executable:
                _library().cuGraphExecDestroy(executable)
            if handle:
                _library().cuGraphDestroy(handle)


class _NodeParameters(ctypes.Structure):
    """CUDA_KERNEL_NODE_PARAMS_v1."""

    _fields_ = (
        ("function", c_void_p),
        ("grid", c_uint * 3),
        ("block", c_uint * 3),
        ("shared_bytes", c_uint),
        ("arguments", POINTER(c_void_p)),
        ("extra", c_void_p),
    )


class KernelNode:
    """A kernel node in a CUDA graph. `update` must set its grid and arguments before a replay.

    Create it during the capture. `launch` launches the kernel, `types` has a letter for the type of each argument, and
    `scratch` counts the null pointers that Triton wants after the arguments.
    """

    def __init__(self, graph: CudaGraph, stream: int, launch: Callable[..., None], types: str, scratch: int) -> None:
        launch(1, 1, 1, stream, *(0 for _ in types))
        status, latest, count = c_int(), POINTER(c_void_p)(), c_size_t()
        _call("cuStreamGetCaptureInfo_v2", c_void_p(stream), byref(status), None, None, byref(latest), byref(count))
        if count.value != 1:
            raise RuntimeError("a launch was not captured as one node")
        self._graph, self._node, self._parameters = graph, c_void_p(latest[0]), _NodeParameters()
        _call("cuGraphKernelNodeGetParams", self._node, byref(self._parameters))
        slots = len(types) + scratch
        self._values = ctypes.create_string_buffer(slots * _SLOT_BYTES)
        addresses = (ctypes.addressof(self._values) + slot * _SLOT_BYTES for slot in range(slots))
        self._parameters.arguments, self._parameters.extra = (c_void_p * slots)(*addresses), None
        self._pack = struct.Struct("<" + "".join(_FORMATS.get(letter, "q") for letter in types)).pack_into
        set_parameters = _library().cuGraphExecKernelNodeSetParams
        self._send = functools.partial(set_parameters, graph.executable, self._node, byref(self._parameters))
        self._is_enabled = True

    def update(self, x: int, y: int, z: int, stream: Any, *arguments: Any) -> None:
        """Set the grid and arguments for later replays. Tensors are given as addresses, and `stream` is ignored."""
        if (has_blocks := x * y * z > 0) is not self._is_enabled:
            _call("cuGraphNodeSetEnabled", self._graph.executable, self._node, has_blocks)
            self._is_enabled = has_blocks
        if has_blocks:
            _GRID.pack_into(self._parameters, _NodeParameters.grid.offset, x, y, z)
            self._pack(self._values, 0, *arguments)
            if status := self._send():
                raise _error(status)
