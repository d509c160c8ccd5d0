"""Private attributes of torch's modules, tensors and functions. Nothing here imports Dynamo."""

import sys
from collections.abc import Iterator
from typing import Any

import torch

from magi_compiler._torch.names import name_in, names_in, word_in

# The dicts in which a module keeps its members, and those of the hooks that apply to every module.
MEMBER_DICTS = names_in("torch.nn:Module()", "_parameters", "_buffers", "_modules")
SUBMODULES = MEMBER_DICTS[-1]
MODULE_METHODS = names_in("torch.nn:Module", "__call__", "_call_impl", "__getattr__")  # Dynamo has its own for these
INNER_CALL = MODULE_METHODS[1]  # which `__call__` looks up on the instance
GLOBAL_HOOKS = names_in(
    "torch.nn.modules.module",
    "_global_forward_pre_hooks",
    "_global_forward_hooks",
    "_global_backward_pre_hooks",
    "_global_backward_hooks",
)
APPLY = name_in("torch.nn:Module", "_apply")  # through which `.to()` and `.cuda()` convert a module's tensors

INLINE = word_in("torch._dynamo.variables.builder", "_torchdynamo_inline")  # what Dynamo traces in a wrapper's place
DYNAMO_MARKS = word_in("torch._dynamo.eval_frame", "_torchdynamo")  # how the names of its marks on a function begin

_INDUCTOR_SETTINGS = "torch._inductor." + name_in("torch._inductor", "config")
# The packages of torch that a warm start must not import.
COMPILER_MODULES = tuple(f"torch.{name}" for name in names_in("torch", "_dynamo", "_inductor"))

TORCH_FUNCTION = name_in("torch:Tensor", "__torch_function__")
TORCH_DISPATCH = name_in("torch:Tensor", "__torch_dispatch__")
TENSOR_FLATTEN = name_in("torch.nested._internal.nested_tensor:NestedTensor", "__tensor_flatten__")


def is_module_plumbing(label: str) -> bool:
    """Whether the attribute of this name is one of the dicts in which a module keeps its members or hooks."""
    return (name := label.strip("'")) in MEMBER_DICTS or name == "__dict__" or "_hooks" in name


def is_wrapper_subclass(tensor: Any) -> bool:
    """Whether the tensor keeps its data in inner tensors, as a DTensor does."""
    return hasattr(tensor, TENSOR_FLATTEN)


def flatten_subclass(tensor: Any) -> tuple[list[str], Any]:
    """The names of a wrapper subclass's inner tensors, and the rest of what describes it."""
    names, metadata = getattr(tensor, TENSOR_FLATTEN)()
    return names, metadata


def unflatten_subclass(kind: Any, inner: dict[str, Any], metadata: Any, sizes: Any, strides: Any) -> Any:
    return kind.__tensor_unflatten__(inner, metadata, sizes, strides)


def chosen_compilers() -> Any:
    """The value of Inductor's setting for the C++ compiler, or None if its settings have not been imported."""
    settings = sys.modules.get(_INDUCTOR_SETTINGS)
    return settings and settings.cpp.cxx


def plain_tensors(tensor: torch.Tensor) -> list[torch.Tensor]:
    """The tensor itself, or else all those inside a wrapper such as torchao's quantised weights."""
    if type(tensor) is torch.nn.Parameter or not is_wrapper_subclass(tensor):
        return [tensor]
    inner = (getattr(tensor, name) for name in flatten_subclass(tensor)[0])
    return [part for each in inner for part in (plain_tensors(each) if isinstance(each, torch.Tensor) else [each])]


def with_plain_tensors(tensor: Any, parts: Iterator[torch.Tensor]) -> torch.Tensor:
    """Rebuild a tensor or wrapper subclass with `parts` in place of its `plain_tensors`."""
    if type(tensor) is torch.nn.Parameter or not is_wrapper_subclass(tensor):
        return next(parts)
    names, metadata = flatten_subclass(tensor)
    inner = {name: with_plain_tensors(getattr(tensor, name), parts) for name in names}
    return unflatten_subclass(type(tensor), inner, metadata, tensor.shape, tensor.stride())  # type: ignore[no-any-return]
