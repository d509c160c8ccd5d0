"""Loading and launching a cubin with torch's own launcher, which needs neither Inductor, Triton nor a C compiler."""

import tempfile
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

import torch

from magi_compiler._torch.names import names_in, word_in

_C: Any = torch._C
_WRAPPER = "torch._inductor.codegen.wrapper"
_FOR_TENSORS = "for_gpu_tensors"  # an attribute of a launcher
ALIGNMENT = 16  # the bytes to which Inductor takes each input of a GPU kernel to be aligned
ALLOCATES, GETS_STREAM = word_in(_WRAPPER, "empty_strided_cuda"), word_in(_WRAPPER, "get_raw_stream")
ALIGNS = (
    word_in(_WRAPPER, "copy_misaligned", since=(2, 12), until=(2, 12)),
    word_in(_WRAPPER, "copy_if_misaligned", since=(2, 13)),
)
_DEVICE_OPS = "torch._inductor.codegen.cuda.device_op_overrides"
GUARDS_DEVICE = word_in(_DEVICE_OPS, "torch.cuda._DeviceGuard")
SETS_DEVICE = word_in(_DEVICE_OPS, "torch.cuda.set_device")
# How generated code calls ATen's attention, and the name in `torch` of a binding that parses its arguments sooner.
ATTENTION_BINDINGS = {
    f"torch.ops.aten.{name}.default": name
    for name in names_in(
        "torch", *(f"_scaled_dot_product_{kind}_attention" for kind in ("efficient", "flash", "cudnn"))
    )
}


class Candidate(NamedTuple):
    """One of the configurations that a Triton kernel was compiled in, among which autotuning chooses."""

    name: str  # its block sizes and warps
    cubin: str  # the name of its file, which has a digest of its contents
    source: str  # of a function `run` that takes what generated code passes, and calls `__launch`
    launch: list[Any]  # the arguments of `load` that follow the cubin


class Cubin(NamedTuple):
    """A compiled kernel of ours, as the arguments of `load`."""

    binary: bytes
    name: str
    warps: int
    shared: int
    types: str
    scratch: int


class KernelCandidates(NamedTuple):
    candidates: list[Candidate]
    written: list[int] | None  # the arguments that it both reads and writes. None for a user's, which may write to any


class GpuWork(NamedTuple):
    """The device, GPU inputs and Triton kernels of one compiled graph, as plain data. Inputs are given by position."""

    device_index: int
    inputs: list[int]  # those on the device
    written: list[int]
    kernels: dict[str, KernelCandidates]

    @classmethod
    def from_json(cls, data: Any) -> "GpuWork":
        work = cls(*data)
        kernels = {
            name: KernelCandidates([Candidate(*row) for row in candidates], written)
            for name, (candidates, written) in work.kernels.items()
        }
        return work._replace(kernels=kernels)


def wrapper_names() -> dict[str, Any]:
    """The extra globals that Inductor's wrapper code needs on CUDA. A CPU build of torch lacks them."""
    return {ALLOCATES: _C._dynamo.guards._empty_strided_cuda, GETS_STREAM: _C._cuda_getCurrentRawStream}


def device_switches() -> tuple[Callable[[int], Any], ...]:
    """The native functions behind entering `torch.cuda.device`, `torch.cuda.set_device`, and leaving the former."""
    return _C._cuda_exchangeDevice, _C._cuda_setDevice, _C._cuda_maybeExchangeDevice


def linear_with_tanh_gelu(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor) -> torch.Tensor:
    """One call of cuBLASLt, whose GELU is the approximation by tanh. On the CPU, this op has the exact one."""
    return torch._addmm_activation(bias, x, weight.t(), use_gelu=True)


def load(cubin: bytes, name: str, warps: int, shared: int, types: str, scratch: int) -> Callable[..., None]:
    """Load a cubin on the current device. Returns a launcher that takes the grid, the stream and the arguments.

    `types` has a letter for each argument, and `scratch` counts the null pointers that Triton wants after them.
    """
    with tempfile.NamedTemporaryFile(prefix="magi-", suffix=".cubin") as file:
        file.write(cubin)
        file.flush()
        *_, function, _, _ = _C._StaticCudaLauncher._load_kernel(file.name, name, shared, torch.cuda.current_device())
    with suppress(AttributeError, ValueError):  # an older torch, or too many arguments
        return _C._FastCudaLauncher(function, warps, shared, types, scratch)  # type: ignore[no-any-return]
    launch, all_types, nulls = _C._StaticCudaLauncher._launch_kernel, types + "O" * scratch, (None,) * scratch

    def launcher(x: int, y: int, z: int, stream: int, *args: Any) -> None:
        launch(function, x, y, z, warps, shared, all_types, args + nulls, stream)

    names = [f"a{at}" for at in range(len(types))]
    values = [f"{each}.data_ptr()" if letter == "O" else each for each, letter in zip(names, types, strict=True)]
    arguments = "".join(f"{each}, " for each in (*values, *nulls))
    call = f"launch({function}, x, y, z, {warps}, {shared}, {all_types!r}, ({arguments}), stream)"
    vars(launcher)[_FOR_TENSORS] = eval(f"lambda x, y, z, stream, {', '.join(names)}: {call}", {"launch": launch})
    return launcher


def for_gpu_tensors(launcher: Callable[..., None]) -> Callable[..., None]:
    """A launcher's quickest form, for callers whose pointers are all tensors on the GPU.

    Torch's older launcher asks the driver about each tensor, which takes longer than the rest of its work.
    """
    return getattr(launcher, _FOR_TENSORS, launcher)
