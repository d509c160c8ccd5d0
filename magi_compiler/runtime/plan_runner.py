"""Making the native runner for a plan: the C++ object that calls a compiled graph's kernels in order."""

import ctypes
import functools
import struct
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import torch

from magi_compiler._torch import generated
from magi_compiler.kernels.native import NativeFunction
from magi_compiler.kernels.sites.base import Site
from magi_compiler.runtime import memory, plan
from magi_compiler.runtime.extensions import load_extension
from magi_compiler.runtime.functions import PieceFunction, instantiate
from magi_compiler.runtime.plan import Plan, Step, Storage

INTERFACE_VERSION = 5

Context = Callable[[], AbstractContextManager[Any]]
# What a step calls: a kernel's address or a Python function. A site's is followed by the rest of `Site` in plan.h.
# On a GPU, a kernel is a `TritonSite`, and a site's function is followed by its `Step.source`, loaded, and the site.
Callee = tuple[Any, ...]


class LoadedPlan(NamedTuple):
    """A plan (a graph's buffers and kernel calls, as data) with its kernels and constants loaded."""

    plan: Plan
    constants: tuple[Any, ...]
    callees: Sequence[Callee]  # of each step
    empty: Callable[..., torch.Tensor]  # allocates its large tensors
    written: Sequence[int] = ()  # the inputs whose version counters must go up before it runs
    contexts: Sequence[Context] = ()  # those in which its Python steps and call sites must run
    aligned: Sequence[int] = ()  # the inputs whose addresses a GPU's kernels take to be multiples of 16


class Conditions(NamedTuple):
    """The conditions that the native runner tests on each call. If one fails, it calls its Python fallback."""

    zeros: Sequence[int] = ()  # the registers that must be 0
    gated: Sequence[int] = ()  # the inputs whose bit lengths, as a tuple, must be in `passed`
    passed: set[tuple[int, ...]] | None = None


@functools.cache
def native_runner() -> Any:
    """The native runner's extension module, or None if it is not available."""
    return load_extension("magi_compiler._runner", INTERFACE_VERSION, "runner", numbered_like=plan)


def load_plan(
    steps: Plan, scope: Mapping[str, Any], addresses: Mapping[str, int], sites: Mapping[str, Site]
) -> LoadedPlan:
    """Resolve the kernels, call sites and constants that a plan names. `scope` has the generated code's globals."""
    callees = [_callee(step, scope, addresses, sites) for step in steps.steps]
    return LoadedPlan(steps, tuple(scope[name] for name in steps.constants), callees, scope[generated.ALLOCATES])


def piece_function(loaded: LoadedPlan, fallback: PieceFunction) -> PieceFunction:
    """Make a function that runs a subgraph's plan natively, or calls `fallback` for an int too large for 64 bits."""
    runner = make_runner(loaded, fallback, Conditions())
    if not (loaded.written or loaded.contexts):
        return runner
    in_contexts = within(loaded.contexts, runner)

    def run(args: list[Any]) -> Any:
        generated.increment_version([args[position] for position in loaded.written])
        return in_contexts(args)

    run.loaded_plan = loaded  # type: ignore[attr-defined]
    return run


def plan_of(function: PieceFunction) -> LoadedPlan | None:
    """The plan that a function follows, if it is a result of `piece_function`."""
    return getattr(function, "loaded_plan", None)


def within(contexts: Sequence[Context], function: Callable[..., Any]) -> Callable[..., Any]:
    if not contexts:
        return function
    context, inner = contexts[0], within(contexts[1:], function)

    def call(*args: Any) -> Any:
        with context():
            return inner(*args)

    return call


def make_runner(loaded: LoadedPlan, fallback: Callable[[Any], Any], conditions: Conditions) -> Callable[[Any], Any]:
    """Make a function that runs the plan on a list or tuple of inputs, or calls `fallback` if a condition fails.

    The caller must bump the version counters of `loaded.written`, and enter `loaded.contexts`.
    """
    steps = loaded.plan
    callees = zip(steps.steps, loaded.callees, strict=True)
    return native_runner().Runner(  # type: ignore[no-any-return]
        loaded,
        _tools(loaded.empty),
        steps.inputs,
        loaded.constants,
        steps.integers,
        list(map(_storage_row, steps.storages)),
        steps.values,
        [(step.kind, step.operands, step.results, step.varying, *callee) for step, callee in callees],
        steps.arena_bytes,
        fallback,
        *conditions,
    )


def _tools(empty_large: Callable[..., torch.Tensor]) -> tuple[Any, ...]:
    return (
        torch.Tensor,
        generated.empty_strided_cpu,
        empty_large,
        generated.reinterpret_tensor,
        torch.get_num_threads,
        memory.arenas.take,
        memory.arenas.give_back,
        kernel_error,
        memory.LARGE_BYTES,
        generated.DATA_POINTER_FUNCTION,
        *_openmp_addresses(),
    )


@functools.cache
def _openmp_addresses() -> tuple[int, ...]:
    """The fields of `OpenMP` in team.h, from the libraries that torch is linked to. They are 0 if it has no OpenMP."""
    try:
        linked = ctypes.CDLL(generated.NATIVE_MODULE.__file__)
        functions = (linked.GOMP_parallel, linked.omp_get_thread_num)
    except (OSError, AttributeError):
        return 0, 0
    return tuple(ctypes.cast(each, ctypes.c_void_p).value or 0 for each in functions)


def kernel_error(message: str) -> Exception:
    """Turn the message of an exception in an Inductor kernel into the type of error that eager would raise."""
    return (IndexError if generated.INDEX_ERROR in message else RuntimeError)(message)


def _storage_row(storage: Storage) -> tuple[Any, ...]:
    dtype = storage.dtype and getattr(torch, storage.dtype)
    return dtype, dtype.itemsize if dtype else 1, storage.bytes, storage.place, storage.layout


def _callee(step: Step, scope: Mapping[str, Any], addresses: Mapping[str, int], sites: Mapping[str, Site]) -> Callee:
    if step.kind == plan.SITE:
        site = sites[step.callee]
        return instantiate(step.source, {}), site.run, functools.partial(_native_choice, site.function_for), {}
    return (instantiate(step.source, scope) if step.kind == plan.PYTHON else addresses.get(step.callee),)


def _native_choice(function_for: Callable[..., Any], *operands: Any) -> tuple[bytes, NativeFunction] | None:
    """Pack the address and parameters of the kernel that a call site picks for these operands. None if not native."""
    function = function_for(*operands)
    if not isinstance(function, NativeFunction):
        return None
    return struct.pack("Q", function.address) + function.parameters, function
