"""Loading stored Inductor code for a GPU. Each device gets its own kernels and constants on first use."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from magi_compiler import tensors
from magi_compiler._torch import cuda_launch, generated, memory
from magi_compiler.backends.inductor import printer
from magi_compiler.backends.inductor.load.triton_site import TritonSite
from magi_compiler.backends.inductor.lowered import LoweredGraph
from magi_compiler.kernels.autotune import Tuner
from magi_compiler.kernels.cuda.cubins import Cubins
from magi_compiler.kernels.registry import CUBINS
from magi_compiler.kernels.sites import site_class
from magi_compiler.runtime import plan
from magi_compiler.runtime.cuda.pool import Layout
from magi_compiler.runtime.functions import PieceFunction, instantiate
from magi_compiler.runtime.plan import Step
from magi_compiler.runtime.plan_runner import Callee, LoadedPlan

_MOST_VIEWS = 4096  # for a piece, whose layers each have a few weights


def load(graph: LoweredGraph, scope: Mapping[str, Any], files: Mapping[str, bytes], tuner: Tuner) -> PieceFunction:
    """Make a function of a stored GPU graph, by printing it as Python. `scope` has the globals for all devices."""
    gpu, source = graph.gpu, printer.source(graph)
    assert gpu is not None
    # A user's Triton kernel gets only an address, and may read the gaps between a view's elements too.
    copy = _copy_of_span if any(each.written is None for each in gpu.kernels.values()) else tensors.strided_copy

    @functools.cache
    def names_on(index: int) -> dict[str, Any]:
        device, libraries = torch.device("cuda", index), {CUBINS: Cubins(tuner, index)}
        return {
            **scope,
            **cuda_launch.wrapper_names(),
            **{name: site_class(kind)(options, libraries, tuner).run for name, (kind, options) in graph.sites.items()},
            **{name: TritonSite(name, each, files, tuner) for name, each in gpu.kernels.items()},
            **{
                name: tensors.strided_copy(scope[name], device)
                for name, each in graph.constants.items()
                if each.is_on_gpu
            },
            printer.DEVICE_INDEX: index,
        }

    @functools.cache
    def on_device(index: int) -> PieceFunction:
        own = {
            printer.REALIGNED: lambda args: _realigned(on_device(index), args, gpu, copy),
            printer.CACHED_VIEW: _view_cache(),
        }
        return instantiate(source, {**names_on(index), **own})

    exchange_device, set_device, restore_device = cuda_launch.device_switches()

    def run(args: list[Any]) -> Sequence[Any]:
        previous = exchange_device(index := args[gpu.inputs[0]].get_device() if gpu.inputs else gpu.device_index)
        try:
            set_device(index)  # which gives a new thread a CUDA context
            return on_device(index)(args)
        finally:
            restore_device(previous)

    run.plan_on = functools.cache(lambda index: _for_joining(graph, names_on(index)))  # type: ignore[attr-defined]
    return run


def _for_joining(graph: LoweredGraph, names: Mapping[str, Any]) -> LoadedPlan | None:
    """The graph's steps bound to their callees, from which `CudaGraphMode.AUTO` captures. None if any is on the CPU."""
    assert graph.gpu is not None
    if graph.obstacle or graph.kernels or any(x.layout >= 0 and x.device == "cpu" for x in graph.plan.storages):
        return None

    def callee(step: Step) -> Callee:
        if step.kind == plan.SITE:
            call, run = instantiate(step.source, {}), names[step.callee]
            return functools.partial(call, run), call, run.__self__
        return (instantiate(step.source, names) if step.kind == plan.PYTHON else names.get(step.callee),)

    steps, allocate = graph.plan, names[cuda_launch.ALLOCATES]
    constants, callees = tuple(names[name] for name in steps.constants), list(map(callee, steps.steps))
    return LoadedPlan(steps, constants, callees, allocate, graph.written, graph.contexts, graph.gpu.inputs)


def _view_cache() -> Callable[..., torch.Tensor]:
    """A cache of views by address. They own no memory, so each fits any input at its address and keeps none alive."""
    kept: dict[tuple[int, int], torch.Tensor] = {}

    def cached_view(number: int, base: torch.Tensor, sizes: Any, strides: Any, offset: int) -> torch.Tensor:
        if (view := kept.get(key := (number, base.data_ptr()))) is not None:
            return view
        view = generated.reinterpret_tensor(base, sizes, strides, offset)
        if len(kept) < _MOST_VIEWS:
            storage = memory.borrowed(
                view.data_ptr(), view.device, tensors.span(view) * view.itemsize, memory_owner=None
            )
            kept[key] = Layout.of(view, offset=0).over(storage)
        return view  # type: ignore[no-any-return]

    return cached_view


def _copy_of_span(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    return tensors.strided_copy(tensors.flat(tensor), device).as_strided(tensor.shape, tensor.stride())


def _realigned(function: PieceFunction, args: list[Any], gpu: cuda_launch.GpuWork, copy: Any) -> Sequence[Any]:
    """Call the function on aligned copies of misaligned inputs, since kernels load 16 bytes at a time."""
    given = {at: args[at] for at in gpu.inputs if args[at].data_ptr() % cuda_launch.ALIGNMENT}
    copies = {at: copy(tensor, tensor.device) for at, tensor in given.items()}
    for position, each in copies.items():
        args[position] = each
    outputs = function(args)
    with torch.no_grad():
        for position in given.keys() & gpu.written:
            tensors.unbroadcast(given[position]).copy_(tensors.unbroadcast(copies[position]))
    return outputs
