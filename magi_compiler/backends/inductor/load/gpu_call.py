"""Loading Inductor's code for a GPU, which needs nothing but torch's core. Each device gets a copy on its first use."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from magi_compiler import tensors
from magi_compiler._torch import cuda_launch, generated, memory
from magi_compiler.backends.inductor.load import cpu_call
from magi_compiler.backends.inductor.load.triton_site import TritonSite
from magi_compiler.backends.inductor.lower.extract_gpu_call import DEVICE_INDEX, REALIGNED
from magi_compiler.backends.inductor.lower.quicker_calls import KEPT_VIEW
from magi_compiler.kernels.autotune import Tuner
from magi_compiler.runtime.cuda.pool import Layout
from magi_compiler.runtime.functions import PieceFunction, instantiate
from magi_compiler.runtime.program import Artifact

_MOST_VIEWS = 4096  # for a piece, whose layers each have a few weights


def load_gpu_call(artifact: Artifact, call: Mapping[str, Any], tuner: Tuner) -> PieceFunction:
    """Load `call`, one of the artifact's generated functions. Its C++ libraries must have been loaded."""
    gpu = call["gpu"]
    # A user's Triton kernel gets only an address, and may read the gaps between a view's elements too.
    copy = _copy_of_span if any(each["written"] is None for each in gpu["kernels"].values()) else _copy

    @functools.cache
    def on_device(index: int) -> PieceFunction:
        sites = {name: TritonSite(each, artifact.files, tuner) for name, each in gpu["kernels"].items()}
        scope = {**cpu_call.scope_of(artifact, call), **cuda_launch.wrapper_names(), **sites, DEVICE_INDEX: index}
        for name in gpu["constants"]:
            scope[name] = _copy(scope[name], torch.device("cuda", index))
        scope[REALIGNED] = lambda args: _realigned(on_device(index), args, gpu, copy)
        scope[KEPT_VIEW] = _view_keeper()
        return instantiate(call["source"], scope)

    if not gpu["inputs"]:
        return lambda args: on_device(gpu["index"])(args)
    first = gpu["inputs"][0]
    return lambda args: on_device(args[first].get_device())(args)


def _view_keeper() -> Callable[..., torch.Tensor]:
    """A cache of views by address. They own no memory, so each fits any input at its address and keeps none alive."""
    kept: dict[tuple[int, int], torch.Tensor] = {}

    def kept_view(number: int, base: torch.Tensor, sizes: Any, strides: Any, offset: int) -> torch.Tensor:
        if (view := kept.get(key := (number, base.data_ptr()))) is not None:
            return view
        view = generated.reinterpret_tensor(base, sizes, strides, offset)
        if len(kept) < _MOST_VIEWS:
            storage = memory.borrowed(
                view.data_ptr(), view.device, tensors.span(view) * view.itemsize, memory_owner=None
            )
            kept[key] = Layout.of(view, offset=0).over(storage)
        return view  # type: ignore[no-any-return]

    return kept_view


def _copy(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    copy = torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=device)
    tensors.copy_elements(copy, tensor.detach())
    return copy


def _copy_of_span(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    return _copy(tensors.flat(tensor), device).as_strided(tensor.shape, tensor.stride())


def _realigned(function: PieceFunction, args: list[Any], gpu: Mapping[str, Any], copy: Any) -> Sequence[Any]:
    """Call the function on aligned copies of misaligned inputs, since kernels load 16 bytes at a time."""
    given = {at: args[at] for at in gpu["inputs"] if args[at].data_ptr() % cuda_launch.ALIGNMENT}
    copies = {at: copy(tensor, tensor.device) for at, tensor in given.items()}
    for position, each in copies.items():
        args[position] = each
    outputs = function(args)
    with torch.no_grad():
        for position in given.keys() & gpu["written"]:
            tensors.unbroadcast(given[position]).copy_(tensors.unbroadcast(copies[position]))
    return outputs
