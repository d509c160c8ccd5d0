"""Recognising torchao's quantised tensors and their inner tensors. torchao is not imported here.

This is only a hint. Guards check all that it reads, and before a weight is taken apart, a small one of its kind must
give torchao's own result. Any other tensor is compiled through torchao's code.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import torch

from magi_compiler._torch import attributes

# How a product is computed from a weight's inner tensors. `kernels/quantised.py` has the formula of each.
Scheme = Literal["int8", "int4", "int8 x int8", "int8 x int7"]

_SAMPLE_ROWS = 80  # whole blocks of the packed layout, and a part of one
_FLOATS = (torch.float32, torch.bfloat16)


class InnerTensors(NamedTuple):
    """A quantised weight's scheme, and the attribute names of its data, scales and zero points."""

    scheme: Scheme
    data: str
    scales: str
    zeros: str | None = None


def inner_tensors_for_linear(weight: Any) -> InnerTensors | None:
    """The scheme and inner tensors by which `F.linear` uses a quantised weight, or None if they are not known."""
    recognise = _RECOGNISERS.get(type(weight).__name__)
    if recognise is None or described_by(weight) is None or weight.dim() != 2 or not weight.numel():
        return None
    found = recognise(weight, *attributes.flatten_subclass(weight))
    is_float = found is not None and weight.dtype in _FLOATS and getattr(weight, found.scales).dtype in _FLOATS
    return found if is_float else None


def inner_tensors_for_embedding(weight: Any) -> InnerTensors | None:
    """The scheme and inner tensors by which an embedding uses the weight: always weight-only int8. None if unknown."""
    if (found := inner_tensors_for_linear(weight)) is None or found.scheme == "int4":
        return None
    has_zeros = "zero_point" in attributes.flatten_subclass(weight)[0]
    return found._replace(scheme="int8", zeros="zero_point" if has_zeros else None)


def _int8(weight: Any, inner: list[str], metadata: dict[str, Any]) -> InnerTensors | None:
    """Recognise a weight from `Int8WeightOnlyConfig` or `Int8DynamicActivationInt8WeightConfig`."""
    if set(metadata) - {"block_size", "dtype", "act_quant_kwargs", "reduce_range"} or not _is_affine(weight, inner):
        return None
    has_groups = weight.scale.shape[1] > 1
    if (activations := metadata.get("act_quant_kwargs")) is None:
        # torchao reads the zero points only if there are groups.
        return InnerTensors("int8", "qdata", "scale", "zero_point" if has_groups and "zero_point" in inner else None)
    if has_groups or not _is_symmetric_by_row(activations):
        return None
    return InnerTensors(
        "int8 x int7" if getattr(activations, "reduce_range", False) else "int8 x int8", "qdata", "scale"
    )


def _is_symmetric_by_row(activations: Any) -> bool:
    fields = vars(activations)
    granularity = fields.get("granularity")
    return (
        set(fields) <= {"granularity", "mapping_type", "reduce_range"}
        and getattr(fields.get("mapping_type"), "name", None) == "SYMMETRIC"
        and (type(granularity).__name__, getattr(granularity, "dim", -1)) == ("PerRow", -1)
    )


def _unpacked(weight: Any, inner: list[str], metadata: dict[str, Any]) -> InnerTensors | None:
    """Recognise a weight from `IntxWeightOnlyConfig`, which gives each element a byte however few bits it has."""
    others = {name for name, value in metadata.items() if value is not None} - {"target_dtype", "block_size", "dtype"}
    is_known = not others and "zero_point" in inner and _is_affine(weight, inner)
    return InnerTensors("int8", "qdata", "scale", "zero_point") if is_known else None


def _is_affine(weight: Any, inner: list[str]) -> bool:
    """Whether the weight is int8, with a scale and optional zero point per group of a row, per row or per tensor."""
    if set(inner) | {"zero_point"} != {"qdata", "scale", "zero_point"} or weight.scale.dim() != 2:
        return False
    (n, k), (rows, groups), zeros = weight.shape, weight.scale.shape, getattr(weight, "zero_point", None)
    return (
        (weight.qdata.dtype, weight.qdata.shape) == (torch.int8, weight.shape)
        and (rows == n or (rows, groups) == (1, 1))
        and (rows * weight.block_size[0], groups * weight.block_size[1]) == (n, k)
        and (zeros is None or (zeros.dtype, zeros.shape) == (torch.int8, weight.scale.shape))
    )


def _packed(weight: Any, inner: list[str], metadata: dict[str, Any]) -> InnerTensors | None:
    """Recognise a weight from `PrototypeInt4WeightOnlyConfig`, in the layout of ATen's own int4 kernel."""
    others = {name for name, value in metadata.items() if value is not None} - {"block_size", "shape"}
    if others or inner != ["qdata", "scale_and_zero"]:
        return None
    n, k = weight.shape
    is_known = (
        (weight.qdata.dtype, weight.qdata.shape) == (torch.uint8, (n, k // 2))
        and weight.scale_and_zero.shape == (k / weight.block_size[1], n, 2)
        and n % 16 == 0
    )
    return InnerTensors("int4", "qdata", "scale_and_zero") if is_known else None


_RECOGNISERS: dict[str, Callable[[Any, list[str], dict[str, Any]], InnerTensors | None]] = {
    "Int8Tensor": _int8,
    "IntxUnpackedToInt8Tensor": _unpacked,
    "Int4OpaqueTensor": _packed,
}


def sample_like(weight: Any, names: InnerTensors) -> Any:
    """Make a small real weight, quantised like this one and with random contents, to test our formula on."""
    inner, metadata = attributes.flatten_subclass(weight)
    rows, metadata, generator = min(weight.shape[0], _SAMPLE_ROWS), dict(metadata), torch.Generator("cpu")
    shape = torch.Size((rows, weight.shape[1]))
    metadata["block_size"] = [min(rows, weight.block_size[0]), weight.block_size[1]]
    metadata.update({"shape": shape} if "shape" in metadata else {})
    tensors = {}
    for name in inner:
        like = getattr(weight, name)
        sizes, dim = list(like.shape), int(names.scheme == "int4" and name == names.scales)
        sizes[dim] = min(sizes[dim], rows)
        values = torch.randint(-128, 128, sizes, generator=generator, device="cpu")
        tensors[name] = ((values + 200) / 1024 if like.is_floating_point() else values).to(like.dtype)
    return attributes.unflatten_subclass(type(weight), tensors, metadata, shape, (shape[1], 1))


class Description(NamedTuple):
    """The names of the attributes that decide what a torchao tensor's `__tensor_flatten__` returns."""

    optional_tensors: list[str]  # each is in the list unless it is None
    metadata: list[str]


def described_by(tensor: Any) -> Description | None:
    """Find the attributes that decide how a torchao tensor is flattened. None if its class flattens in its own way."""
    kind = type(tensor)
    flatten = getattr(kind, attributes.TENSOR_FLATTEN, None)
    if not kind.__module__.startswith("torchao.") or getattr(flatten, "__module__", None) != "torchao.utils":
        return None
    optional = list(getattr(kind, "optional_tensor_data_names", ()))
    present = [name for name in optional if getattr(tensor, name) is not None]
    names = [*getattr(kind, "tensor_attribute_names", ()), *getattr(kind, "optional_tensor_attribute_names", ())]
    expected = [*getattr(kind, "tensor_data_names", ()), *present], {name: getattr(tensor, name) for name in names}
    return Description(optional, names) if attributes.flatten_subclass(tensor) == expected else None


def fields_of(value: Any) -> list[str] | None:
    """The field names of one of torchao's dataclasses, as found in a tensor's metadata. None for any other value."""
    is_record = type(value).__module__.startswith("torchao.") and dataclasses.is_dataclass(value)
    return [each.name for each in dataclasses.fields(value)] if is_record else None
