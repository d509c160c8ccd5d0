"""Making the native runner for a piece's plan."""

import functools
import struct
from collections.abc import Callable, Mapping
from typing import Any

import torch

from magi_compiler._torch import generated
from magi_compiler.kernels.native import NativeFunction
from magi_compiler.kernels.sites.base import PieceSite
from magi_compiler.runtime import memory, plan
from magi_compiler.runtime.extensions import load_extension
from magi_compiler.runtime.functions import PieceFunction, instantiate
from magi_compiler.runtime.plan import Plan, Step, Storage

INTERFACE_VERSION = 3


@functools.cache
def native_runner() -> Any:
    """The native runner's extension module, or None if it is not available."""
    return load_extension("magi_compiler._runner", INTERFACE_VERSION, "runner")


def load_plan(
    steps: Plan,
    scope: Mapping[str, Any],
    addresses: Mapping[str, int],
    sites: Mapping[str, PieceSite],
    twin: PieceFunction,
) -> PieceFunction:
    """Make the native runner for a plan, where `scope` has the globals of the generated code.

    `twin` is that code as a Python function, the fallback for integers that a register cannot hold.
    """
    return native_runner().Runner(  # type: ignore[no-any-return]
        steps.inputs,
        tuple(scope[name] for name in steps.constants),
        steps.integers,
        list(map(_storage_row, steps.storages)),
        steps.values,
        [_step_row(step, scope, addresses, sites) for step in steps.steps],
        steps.arena_bytes,
        steps.work,
        twin,
        torch.Tensor,
        generated.DATA_POINTER_FUNCTION,
        generated.empty_strided_cpu,
        scope[generated.ALLOCATES],
        memory.LARGE_BYTES,
        generated.reinterpret_tensor,
        torch.get_num_threads,
        memory.arenas.take,
        memory.arenas.give_back,
        kernel_error,
    )


def kernel_error(message: str) -> Exception:
    """What one of Inductor's kernels threw, as the kind of error that eager raises."""
    return (IndexError if generated.INDEX_ERROR in message else RuntimeError)(message)


def _storage_row(storage: Storage) -> tuple[Any, ...]:
    dtype = storage.dtype and getattr(torch, storage.dtype)
    return dtype, dtype.itemsize if dtype else 1, storage.bytes, storage.place, storage.is_addressed


def _step_row(
    step: Step, scope: Mapping[str, Any], addresses: Mapping[str, int], sites: Mapping[str, PieceSite]
) -> tuple[Any, ...]:
    row = (step.kind, step.operands, step.results, step.allocates, step.frees, step.varying)
    if step.kind == plan.SITE:
        site = sites[step.callee]
        return *row, instantiate(step.source, {}), site.run, functools.partial(_native_choice, site.function_for), {}
    return *row, instantiate(step.source, scope) if step.kind == plan.PYTHON else addresses.get(step.callee)


def _native_choice(function_for: Callable[..., Any], *operands: Any) -> tuple[bytes, NativeFunction] | None:
    """The entry point and parameters of the site's kernel for this class of sizes. None if it needs Python."""
    function = function_for(*operands)
    if not isinstance(function, NativeFunction):
        return None
    return struct.pack("Q", function.address) + function.parameters, function
