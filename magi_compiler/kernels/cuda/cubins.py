"""Building our Triton kernels into cubins on first need, storing those beside the tuner's choices, and launching."""

import base64
import functools
import os
from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple, TypeVar

import torch

from magi_compiler import machine
from magi_compiler._torch import cuda_launch, triton
from magi_compiler.errors import first_line
from magi_compiler.kernels.autotune import ON_GPU, Tuner
from magi_compiler.kernels.registry import CUBINS, Kernel, Operation

_TYPE_NAMES = {
    torch.bfloat16: "bf16",
    torch.float16: "fp16",
    torch.float32: "fp32",
    torch.float64: "fp64",
    torch.bool: "i1",
    torch.uint8: "u8",
    torch.int32: "i32",
    torch.int64: "i64",
}
_Operation = TypeVar("_Operation", bound=Operation)


def pointer(dtype: torch.dtype, is_aligned: bool = True) -> str:
    """The type of a tensor argument. If it is aligned, the caller must see to it that 16 divides the address."""
    return f"*{_TYPE_NAMES[dtype]}" + (f":{cuda_launch.ALIGNMENT}" if is_aligned else "")


class Build(NamedTuple):
    """All that determines a cubin, apart from the GPU's architecture."""

    function: str  # "file.function", in `jit/`
    # The type of each parameter that a launch passes, in the function's order: from `pointer`, or such as "i32", "i64"
    # or "fp32". An ending such as ":8" promises that the value is a multiple of 8.
    types: Mapping[str, str]
    constants: Mapping[str, Any]  # the other parameters: numbers, strings, or None for an absent tensor
    warps: int = 4
    stages: int = 3
    registers: int | None = None  # the most for a thread, so that a certain number of blocks fit on a multiprocessor

    def compile(self, capability: int) -> cuda_launch.Cubin:
        file, name = self.function.split(".")
        return triton.compile_kernel(f"{__package__}.jit.{file}", name, *self[1:], capability)


class Cubins:
    """The cubins of one device. They come from the cache, or else are built on other threads and then stored."""

    def __init__(self, tuner: Tuner, device_index: int) -> None:
        self.device_index, self._tuner = device_index, tuner
        self._started: dict[str, Future[cuda_launch.Cubin]] = {}
        self._unstored: set[str] = set()

    @functools.cached_property
    def properties(self) -> Any:
        return torch.cuda.get_device_properties(self.device_index)

    @property
    def capability(self) -> int:
        """The device's architecture, such as 90 for sm_90."""
        return int(10 * self.properties.major + self.properties.minor)

    def start(self, build: Build) -> str:
        """Read the cubin, or start building it. Returns its key."""
        if (key := f"{ON_GPU}cubin for sm_{self.capability} of {build}") not in self._started:
            match self._tuner.read(key):
                case [str(binary), *launch]:
                    self._started[key] = Future()
                    self._started[key].set_result(cuda_launch.Cubin(base64.b64decode(binary), *launch))
                case _:
                    self._started[key] = _builders(os.getpid()).submit(key, build, self.capability)
                    self._unstored.add(key)
        return key

    def cubin(self, build: Build) -> cuda_launch.Cubin:
        return self._started[self.start(build)].result()

    def load(self, build: Build) -> Callable[..., None]:
        """The cubin's launcher, as `cuda_launch.load` gives it. Raises RuntimeError if it cannot be built or loaded."""
        key = self.start(build)
        if (error := self._started[key].exception()) is not None:
            raise RuntimeError(f"Triton cannot build {build.function} ({first_line(error)}).") from error
        cubin = self._started[key].result()
        if key in self._unstored:
            self._unstored.discard(key)
            self._tuner.write(key, [base64.b64encode(cubin.binary).decode(), *cubin[1:]])
        return _loaded(cubin, self.device_index)


class _Builders:
    """The threads that build cubins, each only once in a process. Triton's passes and ptxas run without the GIL."""

    def __init__(self) -> None:
        self._pool = ThreadPoolExecutor(machine.cores(), "magi-triton")
        self._builds: dict[str, Future[cuda_launch.Cubin]] = {}

    def submit(self, key: str, build: Build, capability: int) -> "Future[cuda_launch.Cubin]":
        if key not in self._builds:
            self._builds[key] = self._pool.submit(build.compile, capability)
        return self._builds[key]


@functools.cache
def _builders(pid: int) -> _Builders:
    """The builders of the process with this id. A forked child has none of its parent's threads."""
    return _Builders()


@functools.cache
def _loaded(cubin: cuda_launch.Cubin, device_index: int) -> Callable[..., None]:
    with torch.cuda.device(device_index):
        return cuda_launch.load(*cubin)


class Launcher:
    """Launches one cubin on its device's current stream: `launcher(x, y, z, *arguments)`, where x, y, z is the grid."""

    def __init__(self, cubins: Cubins, build: Build) -> None:
        self.build, self._cubins, self._device_index = build, cubins, cubins.device_index
        self._stream = cuda_launch.wrapper_names()[cuda_launch.GETS_STREAM]
        self._launch: Callable[..., None] | None = None

    def load(self) -> Callable[..., None]:
        self._launch = cuda_launch.for_gpu_tensors(launch := self._cubins.load(self.build))
        return launch

    @property
    def cubin(self) -> cuda_launch.Cubin:
        return self._cubins.cubin(self.build)

    def __call__(self, x: int, y: int, z: int, *arguments: Any) -> None:
        (self._launch or self.load())(x, y, z, self._stream(self._device_index), *arguments)


class OneLaunch(NamedTuple):
    """The attribute `one_launch` of a kernel's function that only allocates its result and launches one cubin.

    A CUDA graph can then hold that launch, and change its arguments for each call. `function` takes replacements for
    Inductor's allocator and for the launcher, and then the operands. It returns None if they need another kernel.
    """

    launcher: Launcher
    function: Callable[..., torch.Tensor | None]


class TritonKernel(Kernel[_Operation]):
    """A kernel whose function launches cubins of ours. Its `library` is the `Cubins` of the device."""

    device = "cuda"
    library: Cubins

    def __init__(self, library: Cubins, variant: Any = None) -> None:
        super().__init__(library, variant)
        self.launchers: list[Launcher] = []

    @classmethod
    def library_name(cls) -> str:
        return CUBINS

    def launcher(self, build: Build) -> Launcher:
        """A launcher for `bind`'s function. Nothing is built until the autotuner or a call needs it."""
        self.launchers.append(Launcher(self.library, build))
        return self.launchers[-1]

    def start_loading(self) -> None:
        for each in self.launchers:
            self.library.start(each.build)

    def load(self) -> bool:
        try:
            for each in self.launchers:
                each.load()
        except RuntimeError:
            return False
        return True
