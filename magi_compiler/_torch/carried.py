"""Copying torch's global state, custom ops and tensor metadata to a background compile's process, with no CUDA call."""

import ctypes
import importlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import torch
from torch._library import custom_ops, simple_registry
from torch.utils._device import DeviceContext

from magi_compiler._torch import state
from magi_compiler._torch.autocast import AutocastState

_C: Any = torch._C
# Flags with a getter and a setter in `torch._C`. They include all that `state.describe_state` names.
_FLAGS = (
    *("float32_matmul_precision", "cudnn_allow_tf32"),  # the older way to choose among `_PRECISIONS`
    *("cudnn_enabled", "cudnn_benchmark", "cudnn_deterministic", "mkldnn_enabled", "cublas_allow_fp16_accumulation"),
    *("cublas_allow_fp16_reduced_precision_reduction", "cublas_allow_bf16_reduced_precision_reduction"),
)
# The values of `fp32_precision`, by backend and op. Each falls back on one that comes before it.
_PRECISIONS = (
    ("generic", "all"),
    *((backend, op) for backend in ("cuda", "mkldnn") for op in ("all", "matmul", "conv", "rnn")),
)
_ATTENTION_FLAGS = ("flash", "mem_efficient", "math", "cudnn")
# No process can map an address with this bit, so a read of such a tensor is a fault and never a wrong value.
_NOWHERE = 1 << 62
_OWN_TO_A_PROCESS = ("_lib", "_opoverload", "_autocast_dtype", "_autocast_cpu_dtype", "_autocast_cuda_dtype")


def current_state() -> dict[str, Any]:
    modes = map(state.function_mode_at, range(_C._len_torch_function_stack()))
    has_ranks = torch.distributed.is_available() and torch.distributed.is_initialized()
    return {
        "rank": (torch.distributed.get_rank(), torch.distributed.get_world_size()) if has_ranks else None,
        "grad": torch.is_grad_enabled(),
        "inference": torch.is_inference_mode_enabled(),
        "autocast": AutocastState(),
        "dtype": torch.get_default_dtype(),
        "devices": [mode.device for mode in modes if isinstance(mode, DeviceContext)],
        "threads": torch.get_num_threads(),
        "deterministic": torch.get_deterministic_debug_mode(),
        "flags": _flags(),
        "precisions": {key: _C._get_fp32_precision_getter(*key) for key in _PRECISIONS},
        "attention": {name: getattr(_C, f"_get_{name}_sdp_enabled")() for name in _ATTENTION_FLAGS},
        "settings": state.changed_settings(),
    }


def _flags() -> dict[str, Any]:
    found = {}
    for name in _FLAGS:
        with suppress(RuntimeError):  # torch refuses to read an older flag that `fp32_precision` contradicts
            found[name] = getattr(_C, f"_get_{name}")()
    return found


@contextmanager
def in_state(wanted: dict[str, Any]) -> Iterator[None]:
    """Apply a state from `current_state`. Not all of it is undone, so the process should end after the block."""
    if wanted["rank"] is not None:
        _pose_as_rank(*wanted["rank"])
    for module, values in wanted["settings"].items():
        for name, value in values.items():
            setattr(importlib.import_module(module), name, value)
    for name, value in wanted["flags"].items():
        if value != _flags().get(name):
            getattr(_C, f"_set_{name}")(*(value if isinstance(value, tuple) else [value]))
    for key, value in wanted["precisions"].items():
        if value != _C._get_fp32_precision_getter(*key):
            _C._set_fp32_precision_setter(*key, value)
    for name, value in wanted["attention"].items():
        getattr(_C, f"_set_sdp_use_{name}")(value)
    wanted["autocast"].restore()
    torch.set_default_dtype(wanted["dtype"])
    torch.set_num_threads(wanted["threads"])
    if wanted["deterministic"]:
        torch.set_deterministic_debug_mode(wanted["deterministic"])
    with ExitStack() as stack:
        for device in wanted["devices"]:
            stack.enter_context(device)
        stack.enter_context(torch.inference_mode(wanted["inference"]))
        stack.enter_context(torch.set_grad_enabled(wanted["grad"]))
        yield


def _pose_as_rank(rank: int, world_size: int) -> None:
    """Start a fake process group. A program that uses it is guarded on its backend, and so fits no real rank."""
    from torch.testing._internal.distributed.fake_pg import FakeStore

    torch.distributed.init_process_group("fake", store=FakeStore(), rank=rank, world_size=world_size)


def untyped(storage: Any) -> torch.UntypedStorage:
    return storage._untyped_storage  # type: ignore[no-any-return]


def typed(storage: torch.UntypedStorage, dtype: torch.dtype) -> torch.TypedStorage:
    return torch.TypedStorage(wrap_storage=storage, dtype=dtype, _internal=True)


def bytes_in(storage: torch.UntypedStorage) -> bytes:
    return ctypes.string_at(storage.data_ptr(), storage.nbytes())


def hollow_storage(address: int, size: int, device: torch.device) -> torch.UntypedStorage:
    """A storage with no memory behind it. Such storages overlap and are aligned as those at the given addresses."""
    return _C._construct_storage_from_data_pointer(address and address | _NOWHERE, device, size)  # type: ignore[no-any-return]


def users_ops() -> list[Any]:
    """The definitions that `custom_op` has made, apart from torch's own."""
    return [op for op in custom_ops.OPDEFS.values() if not str(op._init_fn.__module__).startswith("torch.")]


def reduced_op(op: Any) -> tuple[Any, ...]:
    """The `__reduce__` value of a `custom_op` definition. Kernels are not registered again: a trace runs none."""
    members = {name: value for name, value in vars(op).items() if name not in _OWN_TO_A_PROCESS}
    casts = getattr(op, "_autocast_dtype", None)
    if casts is None:  # this can go with torch 2.12
        casts = {"cpu": op._autocast_cpu_dtype, "cuda": op._autocast_cuda_dtype}
    names = {name: cell.cell_contents for name, cell in _cells_of_fake(op) if type(cell.cell_contents) is str}
    return _op, (type(op), op._qualname, op._schema, op._tags), (members, casts, names), None, None, _fill_op


def _cells_of_fake(op: Any) -> Iterator[tuple[str, Any]]:
    """The closure cells of torch's wrapper of the fake kernel. One names the op's module, which is fingerprinted."""
    wrapper: Any = simple_registry.singleton.find(op._qualname).fake_impl.kernel
    return zip(wrapper.func.__code__.co_freevars, wrapper.func.__closure__ or (), strict=True)


def _op(kind: type[Any], name: str, schema: str, tags: Any) -> Any:
    if name in custom_ops.OPDEFS:  # an import has defined it
        return custom_ops.OPDEFS[name]
    op, (namespace, _, short_name) = object.__new__(kind), name.partition("::")
    custom_ops.CustomOpDef.__init__(op, namespace, short_name, schema, _is_unfilled, tags)
    return op


def _is_unfilled() -> None:
    """Placeholder for an op's function until that has been unpickled."""


def _fill_op(op: Any, contents: tuple[dict[str, Any], ...]) -> None:
    members, casts, names = contents
    if op._init_fn is not _is_unfilled or custom_ops.OPDEFS[op._qualname] is not op:
        return
    vars(op).update(members)
    for name, cell in _cells_of_fake(op):
        if name in names:
            cell.cell_contents = names[name]
    for device, dtype in casts.items():
        if dtype is not None:
            op.register_autocast(device, dtype)
    # These are registered with the dispatcher as well. Without them, the op's fingerprint is not the caller's.
    op._vmap_fn, op._torch_dispatch_fns = None, {}


def home_of_op(op: Any) -> Callable[..., Any]:
    return op._init_fn  # type: ignore[no-any-return]
