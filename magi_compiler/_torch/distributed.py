"""Process groups, meshes, placements and gathers. Nothing here imports torch.distributed's heavier parts."""

import inspect
import sys
from typing import Any

import torch

from magi_compiler._torch.names import name_in, word_in

_SPEC = name_in("torch.distributed.tensor._dtensor_spec", "DTensorSpec")

_GROUP_NAMES = word_in("torch.distributed.device_mesh", "_dim_group_names")

# Torch 2.11 puts a closure in the graph for these methods of DTensor. By its name, the method that it calls.
_CLOSURES = {
    word_in("torch._dynamo.variables.tensor", f"prim_{method}", until=(2, 11)): method
    for method in ("redistribute", "to_local")
}


def _is(value: Any, module: str, name: str) -> bool:
    return isinstance(value, getattr(sys.modules.get(f"torch.distributed{module}"), name, ()))


def is_group_or_mesh(value: Any) -> bool:
    return _is(value, "", "ProcessGroup") or _is(value, ".device_mesh", "DeviceMesh")


def is_dtensor(value: Any) -> bool:
    return type(value) is getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", None)


def is_placement(value: Any) -> bool:
    return _is(value, ".tensor.placement_types", "Placement")


def placement_source(value: Any) -> str | None:
    """An expression for one of torch's own plain placements."""
    kind, home = type(value), sys.modules.get("torch.distributed.tensor.placement_types")
    fields = {"Replicate": (), "Shard": ("dim",), "Partial": ("reduce_op",)}.get(kind.__name__)
    if fields is None or kind is not getattr(home, kind.__name__, None):
        return None
    arguments = ", ".join(repr(getattr(value, name)) for name in fields)
    return f"__import__('torch.distributed.tensor', fromlist='_').{kind.__name__}({arguments})"


def describe_group(group: Any) -> str:
    """Describe a process group by name, ranks and backend. The name alone only counts the groups made before it."""
    try:
        ranks = torch.distributed.get_process_group_ranks(group)
    except (KeyError, ValueError, RuntimeError):
        return "a process group that is gone"
    return f"process group {group.group_name!r} of ranks {ranks} on {torch.distributed.get_backend(group)}"


def describe_named_group(name: str) -> str:
    try:
        return describe_group(torch._C._distributed_c10d._resolve_process_group(name))  # type: ignore[arg-type]
    except RuntimeError:
        return "no group"


def describe(value: Any) -> str | None:
    """Describe a process group, a device mesh or a DTensor's layout, as fully as traced code can see it. Else None."""
    if _is(value, "", "ProcessGroup"):
        return describe_group(value)
    if _is(value, ".device_mesh", "DeviceMesh"):
        with torch._subclasses.fake_tensor.unset_fake_temporarily():
            ranks = value.mesh.tolist()
        groups = ", ".join(map(describe_named_group, getattr(value, _GROUP_NAMES, ())))
        return f"{value.device_type} mesh {ranks} named {value.mesh_dim_names}, at {value.get_coordinate()}: {groups}"
    if _is(value, ".tensor._dtensor_spec", _SPEC):
        dtype, mesh = value.tensor_meta and value.tensor_meta.dtype, getattr(value.mesh, "real_obj", value.mesh)
        return f"{dtype} as {value.placements} in order {value.shard_order} on {describe(mesh)}"
    return None


def method_call(node: Any) -> tuple[str | None, Any, Any]:
    """The name of the method that a node of Dynamo's graph calls on its first argument, and the other arguments."""
    if node.op == "call_method":
        return node.target, node.args[1:], node.kwargs
    if (method := _CLOSURES.get(getattr(node.target, "__name__", ""))) is None:
        return None, (), {}
    held = inspect.getclosurevars(node.target).nonlocals
    return method, held["args_as_value"], held["kwargs_as_value"]


def start_gather(tensor: Any, *args: Any, **kwargs: Any) -> Any:
    """Call `redistribute` without waiting for its collective. With no arguments, gather the whole tensor."""
    if not (args or kwargs):
        kwargs = {"placements": [sys.modules["torch.distributed.tensor"].Replicate()] * tensor.device_mesh.ndim}
    started = tensor.redistribute(*args, **{**kwargs, "async_op": True})
    if started.grad_fn is not None:  # or backward would not wait either, and `.grad` would hold a pending collective
        started.grad_fn.async_op = kwargs.get("async_op", False)
    return started


def finish_gather(started: Any) -> Any:
    """Wait for the collective of `start_gather`. On a GPU it is the current stream that waits, and not the host."""
    if _is(started._local_tensor, "._functional_collectives", "AsyncCollectiveTensor"):
        started._local_tensor = started._local_tensor.wait()
    return started
