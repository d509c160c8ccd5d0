"""Inspecting torch's ops: their names, schemas and registered kernels."""

import functools
import re
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch._library import custom_ops, simple_registry, utils
from torch._ops import HigherOrderOperator, OpOverload, OpOverloadPacket

from magi_compiler._torch.undo import PerThread
from magi_compiler._torch.versions import private

CustomOpDef = custom_ops.CustomOpDef

_BUILTIN_NAMESPACES = {
    *("aten", "prim", "prims", "higher_order", "inductor", "mkldnn", "mkl", "onednn", "quantized", "_quantized"),
    *("c10d", "_c10d_functional", "_c10d_functional_autograd", "_dtensor", "profiler", "streams", "magi_compiler"),
}
_wrapped = PerThread(lambda: ("", None))  # the name of the op that `with_wrapped_kernel` is calling, and the wrapper


def is_op(value: Any) -> bool:
    return isinstance(value, OpOverload | OpOverloadPacket | HigherOrderOperator)


def is_op_definition(value: Any) -> bool:
    return isinstance(value, CustomOpDef)


def op_path(op: Any) -> str:
    """The op's dotted path under `torch.ops`."""
    return f"higher_order.{op.name()}" if isinstance(op, HigherOrderOperator) else str(op)


def qualified_name(op: Any) -> str:
    """The op's name as `namespace::name`, without the overload."""
    return op._qualname if is_op_definition(op) else "::".join(op_path(op).split(".")[:2])


def is_builtin_op(op: Any) -> bool:
    return op_path(op).partition(".")[0] in _BUILTIN_NAMESPACES


def is_users_op(value: Any) -> bool:
    return is_op(value) and not is_builtin_op(value)


def schemas_of(name: str) -> list[Any]:
    return list(torch._C._jit_get_schemas_for_operator(name))


def schema_of(op: Any) -> Any:
    """The op's schema; for a packet, its first overload's. None for anything else."""
    if isinstance(op, OpOverloadPacket):
        return next(iter(op._schemas.values()), None)
    return op._schema if isinstance(op, OpOverload) else None


def op_exists(name: str) -> bool:
    return bool(schemas_of(name))


def op_names() -> set[str]:
    return {name.partition(".")[0] for name in torch._C._dispatch_get_all_op_names()}


def definition_of(name: str) -> Any:
    return custom_ops.OPDEFS.get(name)


def defined_op_names() -> list[str]:
    return list(custom_ops.OPDEFS)


def traced_parts(name: str) -> list[Any]:
    """The schemas and functions that tracing the op bakes into compiled code. Its real kernels are not among them."""
    fake = simple_registry.singleton.find(name).fake_impl.kernel
    parts: list[Any] = [sorted(map(str, schemas_of(name))), fake and fake.func]
    if (op := definition_of(name)) is not None:
        parts += [op._abstract_fn, op._vmap_fn, _autocast_rules(op), _foreign_traced_keys(op)]
        parts += [list(op._torch_dispatch_fns.values()), getattr(op, "declaration", None)]
    return parts


def python_kernels(name: str) -> tuple[list[Any], list[str]]:
    """The functions that run the op, inside their wrappers, and the package that defines it. Empty if not known."""
    if (op := definition_of(name)) is None:
        return [], []
    return [op._init_fn, *op._backend_fns.values()], [str(op._init_fn.__module__).partition(".")[0]]


def backward_parts(name: str) -> list[Any]:
    """The op's `setup_context` and backward functions, which tracing bakes in if the call needs a gradient."""
    op = definition_of(name)
    return [] if op is None else [op._setup_context_fn, op._backward_fn]


def foreign_keys(op: Any) -> list[str]:
    """The dispatch keys at which something other than the op's own methods has registered a kernel."""
    own = {path.rpartition("/")[2] for path in op._lib._op_impls}
    listed = re.findall(r"^([A-Z]\w+)(?:\[alias\])?( \(inactive\))?: ", kernel_table(op._qualname), re.MULTILINE)
    # Torch registers these two for a mutating op and for autocast rules, and does not record them with the others.
    own |= {"ADInplaceOrView", *(key for key, _ in listed if key.startswith("Autocast") and any(_autocast_rules(op)))}
    return sorted({key for key, is_overridden in listed if is_overridden or key not in own})


def _foreign_traced_keys(op: Any) -> list[str]:
    """The `foreign_keys` whose kernels run during a trace, rather than on each call."""
    return [key for key in foreign_keys(op) if key.startswith(("Autograd", "Autocast", "CompositeImplicit", "Func"))]


kernel_table: Callable[[str], str] = private("_C._dispatch_dump")
# Grows when Python code registers a kernel for any op. Its length is far quicker to take than an op's table.
PYTHON_KERNELS: set[str] = private("library._impls")


def _autocast_rules(op: Any) -> list[Any]:
    if hasattr(op, "_autocast_dtype"):
        return list(op._autocast_dtype.items())
    return [op._autocast_cpu_dtype, op._autocast_cuda_dtype]  # this can go with torch 2.12


def registration(name: str) -> tuple[Any, ...]:
    """A cheap value that changes when the op, or a part of it that tracing bakes in, is registered again."""
    op = custom_ops.OPDEFS.get(name)
    if op is None:
        return (simple_registry.singleton.find(name).fake_impl.kernel,)
    return (op, op._abstract_fn, op._setup_context_fn, op._backward_fn, _autocast_rules(op), kernel_table(name))


def has_fake_kernel(name: str) -> bool:
    """Whether `register_fake` has been called for the op."""
    return simple_registry.singleton.find(name).fake_impl.kernel is not None


def has_hidden_parts(name: str, with_backward: bool) -> bool:
    """Whether tracing runs code of this op that `traced_parts` cannot reach, as for ops made with `Library.impl`."""
    if (op := definition_of(name)) is not None:
        return bool(_foreign_traced_keys(op))
    keys = ["CompositeImplicitAutograd", *(["Autograd", "AutogradCPU", "AutogradCUDA"] if with_backward else [])]
    if not has_fake_kernel(name):
        keys.append("Meta")
    overloads = [f"{name}.{schema.overload_name}".rstrip(".") for schema in schemas_of(name)]
    return any(torch._C._dispatch_has_kernel_for_dispatch_key(overload, key) for overload in overloads for key in keys)


def replace_kernel(op: Any, device_type: str | None, kernel: Callable[..., Any]) -> None:
    """Make a custom op call `kernel` without importing Dynamo.

    `custom_op` hides each kernel from Dynamo with a wrapper that imports it on the first call, which costs a warm
    start over a second. Where Dynamo is not loaded there is nothing to hide from. This can go when that wrapper stops
    importing Dynamo.
    """
    hidden = op._backend_fns[device_type]

    def call(*args: Any, **kwargs: Any) -> Any:
        chosen = hidden if "torch._dynamo" in sys.modules or op._disabled_kernel else kernel
        name, wrapper = _wrapped.value
        return wrapper(chosen, *args, **kwargs) if name == op._qualname else chosen(*args, **kwargs)

    op._backend_fns[device_type] = call


def with_wrapped_kernel(op: Any, wrapper: Callable[..., Any]) -> Callable[..., Any]:
    """A function that calls one of our custom ops, whose kernel then runs as `wrapper(kernel, *args, **kwargs)`."""
    return _wrapped.set_during(op, (qualified_name(op), wrapper))


def overload_of(op: Any) -> Any:
    return op._opoverload


def disabled_kernels(op: Any) -> set[str]:
    """The device types whose kernels are switched off. This is torch's own set, not a copy."""
    return op._disabled_kernel


def is_plain_function(op: Any) -> bool:
    """Whether, with autograd off, the dispatcher does nothing for this op but call its kernel."""
    return not op._opoverload._schema.is_mutable and not any(_autocast_rules(op))


def aliasing_check(op: Any) -> Callable[[Any, Any, Any], None]:
    """Torch's own check that a kernel returned new tensors."""
    return functools.partial(utils._c_check_aliasing_constraint, op._name)


def places_of_builtin(name: str | None) -> list[str]:
    """The paths at which a native function of this name may be found. Its `__module__` often does not say."""
    owners = (
        "_C._VariableFunctions",
        "_C._nn",
        "_C._fft",
        "_C._linalg",
        "_C._special",
        "_C._functorch",
        "_C",
        "Tensor",
    )
    return [f"torch:{owner}.{name}" for owner in owners]


def was_defined_in_python(name: str) -> bool:
    """Whether `custom_op` defined the name, in which case it may define it again."""
    return name in custom_ops.OPDEF_TO_LIB
