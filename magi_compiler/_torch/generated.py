"""What the code that Inductor and Dynamo generate expects to find, without importing either."""

import importlib
import math
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any

import torch

from magi_compiler._torch.arrays import as_numpy
from magi_compiler._torch.names import name_in, names_in, word_in
from magi_compiler._torch.versions import private

NATIVE_MODULE = private("_C")
DATA_POINTER_FUNCTION: int = private("_C._dynamo.guards._torchinductor_pyobject_tensor_data_ptr")
assert_size_stride: Callable[..., Any] = private("_C._dynamo.guards.assert_size_stride")
increment_version: Callable[..., Any] = private("_C._increment_version")
empty_strided_cpu: Callable[..., Any] = private("_C._dynamo.guards._empty_strided_cpu")
reinterpret_tensor: Callable[..., Any] = private("_C._dynamo.guards._reinterpret_tensor")
# ATen's flash attention for the CPU, which generated code calls by these names.
ATTENTION_FORWARD, ATTENTION_BACKWARD = names_in(
    "torch:ops.aten",
    "_scaled_dot_product_flash_attention_for_cpu",
    "_scaled_dot_product_flash_attention_for_cpu_backward",
)


def assert_tensor_metadata(tensor: Any, sizes: Any, strides: Any, dtype: torch.dtype, op: str | None = None) -> None:
    """Check the sizes, strides and dtype of an op's result. Generated code calls this from torch 2.14."""
    if tensor is not None:
        assert_size_stride(tensor, sizes, strides, op)
        if tensor.dtype != dtype:
            raise AssertionError(f"{op} returned {tensor.dtype}, and its meta function promised {dtype}")


# Names in the Python module that Inductor generates.
_WRAPPER = "torch._inductor.codegen.wrapper"
_ASYNC_COMPILE = "torch._inductor.async_compile:AsyncCompile"
ENTRY_POINT = word_in(_WRAPPER, "def call(").removeprefix("def ").removesuffix("(")
DEFINES_CPP_KERNEL = name_in(_ASYNC_COMPILE, "cpp_pybinding")
DEFINES_TRITON_KERNEL = f"{word_in(_WRAPPER, 'async_compile')}.{name_in(_ASYNC_COMPILE, 'triton')}("
EXTERNS = name_in("torch._inductor.select_algorithm", "extern_kernels")
CONVOLUTION = f"{EXTERNS}.{word_in('torch._inductor.kernel.conv', 'convolution')}"
ALLOCATES, REINTERPRETS = word_in(_WRAPPER, "empty_strided_cpu"), word_in(_WRAPPER, "reinterpret_tensor")
LAYOUT_CHECKS = (
    *names_in("torch._C._dynamo.guards", "assert_size_stride", "assert_alignment"),
    name_in("torch._inductor.runtime.runtime_utils", "assert_tensor_metadata", since=(2, 14)),
)
GROUPED_LAYOUT_CHECK = name_in("torch._C._dynamo.guards", "assert_size_stride_grouped", since=(2, 14))
INDUCTORS_OPS = f"{word_in(_WRAPPER, 'inductor_ops')}."  # one of them resizes a storage, and has no tag to say so
# What lies under these paths may exist only once Inductor has been imported.
NEEDS_INDUCTOR = (
    *(f"torch.ops.{namespace}" for namespace in names_in("torch:ops", "inductor", "prims")),
    f"torch.ops.{word_in('torch._ops', 'higher_order')}",
    *(f"torch.{package}" for package in names_in("torch", "_inductor", "_dynamo")),
)

# Names in Inductor's C++ kernels, and in the command that builds them.
CPP_HEADER = word_in("torch._inductor.codecache", "torch/csrc/inductor/cpp_prefix.h")
CPP_CHECK = word_in("torch._inductor.codegen.cpp", "TORCH_CHECK")
DIVISION_FLAG = word_in("torch._inductor.codegen.cpp", "inductor_cpu_integer_div_error_flag", since=(2, 13))
# The flex attention template sizes its buffers by this, and then lets ATen run as many threads as there are.
FIXED_THREAD_COUNT = word_in("torch._inductor.codegen.cpp_flex_attention_template", "int64_t num_thread = ")
INDEX_ERROR = word_in("torch._inductor.codegen.common", "index out of bounds")
PYTHON_LIBRARY = word_in("torch._inductor.cpp_builder", "torch_python")

EXTERN_KERNELS = SimpleNamespace(
    mm=torch.mm,
    bmm=torch.bmm,
    addmm=torch.addmm,
    baddbmm=torch.baddbmm,
    convolution=torch.convolution,
    _int_mm=private("_int_mm"),
)

WRAPPER_NAMES: dict[str, Any] = {
    "torch": torch,
    "aten": torch.ops.aten,
    "math": math,
    "inf": math.inf,
    "nan": math.nan,
    "device": torch.device,
    "empty_strided": torch.empty_strided,
    EXTERNS: EXTERN_KERNELS,
    word_in(_WRAPPER, "assert_size_stride"): assert_size_stride,
    word_in(_WRAPPER, "assert_tensor_metadata", since=(2, 14)): assert_tensor_metadata,
    word_in(_WRAPPER, "assert_alignment"): private("_C._dynamo.guards.assert_alignment"),
    GROUPED_LAYOUT_CHECK: getattr(private("_C._dynamo.guards"), GROUPED_LAYOUT_CHECK, None),
    ALLOCATES: empty_strided_cpu,
    REINTERPRETS: reinterpret_tensor,
    "autocast_disabled": private("_C._DisableAutocast"),
    "increment_version": increment_version,
}


def release_saved(context: Any) -> None:
    """Free an autograd function's saved tensors during its backward, unless the graph is to be retained."""
    context.maybe_clear_saved_tensors()


def is_graph_retained() -> bool:
    """Whether the backward that is running keeps its graph for another."""
    return torch._C._autograd._get_current_graph_task_keep_graph()


def is_batched(tensor: torch.Tensor) -> bool:
    """Whether the tensor is batched by either of torch's two kinds of vmap."""
    return torch._C._functorch.is_batchedtensor(tensor) or torch._C._functorch.is_legacy_batchedtensor(tensor)


def versions(tensors: Sequence[torch.Tensor]) -> list[int]:
    """The version counter of each tensor, or 0 for an inference tensor, which has none."""
    try:
        return [tensor._version for tensor in tensors]
    except RuntimeError:
        return [0 if tensor.is_inference() else tensor._version for tensor in tensors]


def uncount_write(tensor: torch.Tensor) -> torch.Tensor:
    """Undo the version bump of the write that implements `tensor.data = ...`, which eager does not count."""
    torch._C._autograd._unsafe_set_version_counter((tensor,), (max(tensor._version - 1, 0),))
    return tensor


def float_as_tensor(value: float) -> torch.Tensor:
    return torch._as_tensor_fullprec(value)  # type: ignore[no-any-return]


class _DynamoUtils:
    """Stands in for `torch._dynamo.utils` in Dynamo's bytecode, and imports it only for a helper not known here."""

    object_new = staticmethod(object.__new__)
    dict_getitem = staticmethod(dict.__getitem__)
    list_getitem = staticmethod(list.__getitem__)
    to_numpy_helper = staticmethod(as_numpy)
    call_size = staticmethod(torch.Tensor.size)
    call_stride = staticmethod(torch.Tensor.stride)
    call_storage_offset = staticmethod(torch.Tensor.storage_offset)

    @staticmethod
    def object_setattr_ignore_descriptor(owner: Any, name: str, value: Any) -> None:
        try:
            members = object.__getattribute__(owner, "__dict__")
        except AttributeError:  # threading.local hides its dict from `object`
            members = vars(owner)
        members[name] = value

    @staticmethod
    def dict_keys_getitem(mapping: dict[Any, Any], index: int) -> Any:
        return list(dict.keys(mapping))[index]  # as the guards count, whatever `move_to_end` or a subclass does

    def __getattr__(self, name: str) -> Any:
        return getattr(importlib.import_module("torch._dynamo.utils"), name)


SUBSTITUTE_MODULES = {f"torch._dynamo.{name_in('torch._dynamo', 'utils')}:": _DynamoUtils()}
