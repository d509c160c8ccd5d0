"""Checking a custom op's results against their declared shape and dtype, and copying them into the declared layout."""

import typing
from collections.abc import Callable, Sequence
from typing import Any

import torch

from magi_compiler._torch.generated import assert_size_stride
from magi_compiler.errors import OpError
from magi_compiler.ops.signature import OpSignature


def conform(value: Any, sizes: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype, origin: str) -> Any:
    """Return a tensor with the given strides, copying `value` only if it has others.

    Raises `OpError` if its shape or dtype is wrong. `origin` names the value in that message.
    """
    try:
        if value.dtype is dtype:
            assert_size_stride(value, sizes, strides)
            return value
    except AssertionError:
        if value.shape == sizes:
            return value.new_empty_strided(sizes, strides).copy_(value)
    except AttributeError:
        raise OpError(f"{origin} is {value!r}, but a tensor was declared. Return a tensor.") from None
    raise OpError(
        f"{origin} has shape {tuple(value.shape)} and dtype {value.dtype}, but was declared with shape {sizes} and "
        f"dtype {dtype}. Fix the kernel, or pass an infer_output_meta_fn that describes what it returns."
    )


class LikeInputs:
    """A custom op's output metadata when it has no fake function: each output is laid out like one input."""

    def __init__(self, signature: OpSignature, names: Sequence[str] | None) -> None:
        self.name = signature.op_name
        self.is_tuple = typing.get_origin(signature.returns) is tuple
        outputs = typing.get_args(signature.returns) if self.is_tuple else [signature.returns]
        if names is None:
            models = [leaf for leaf in signature.leaves if leaf.holds_tensors][: len(outputs)]
        else:
            models = [leaf for name in names for leaf in signature.tensor_leaves("infer_output_meta_fn", name)]
        if len(models) != len(outputs):
            raise OpError(
                f"{self.name} has {len(outputs)} outputs but {len(models)} tensor parameters to model them on. "
                "Give infer_output_meta_fn one parameter name for each output, or a function."
            )
        if any(output in (int, float, bool, ...) for output in outputs):
            raise OpError(
                f"{self.name} returns {signature.returns}. Describe that with a function as infer_output_meta_fn."
            )
        self.positions = [signature.leaves.index(leaf) for leaf in models]
        self.are_lists = [typing.get_origin(output) is list for output in outputs]
        self.origins = [f"Output {index} of {self.name}" for index in range(len(outputs))]

    def _models(self, args: Sequence[Any]) -> list[Any]:
        models = [args[position] if position < len(args) else None for position in self.positions]
        for index, model in enumerate(models):
            if model is None:
                raise OpError(
                    f"{self.origins[index]} is modelled on an argument that is None. "
                    "Name another in infer_output_meta_fn."
                )
            if isinstance(model, torch.Tensor) == self.are_lists[index]:
                models[index] = [model] if self.are_lists[index] else model[0]
        return models

    def fake(self, *args: Any, **kwargs: Any) -> Any:
        outputs = [
            [torch.empty_like(item) for item in model] if is_list else torch.empty_like(model)
            for model, is_list in zip(self._models(args), self.are_lists, strict=True)
        ]
        return tuple(outputs) if self.is_tuple else outputs[0]

    def checked(self, kernel: Callable[..., Any]) -> Callable[..., Any]:
        def call(*args: Any, **kwargs: Any) -> Any:
            result = kernel(*args, **kwargs)
            models = self._models(args)
            if self.is_tuple:
                return tuple(_fit_all(result, models, self.origins, f"The result of {self.name}"))
            return _fit(result, models[0], self.origins[0])

        return call


def _fit(value: Any, model: Any, origin: str) -> Any:
    if not isinstance(model, torch.Tensor):
        return _fit_all(value, model, [origin] * len(model), origin)
    strides = model.stride() if model.is_contiguous() else torch.empty_like(model).stride()
    return conform(value, tuple(model.shape), strides, model.dtype, origin)


def _fit_all(values: Any, models: Sequence[Any], origins: Sequence[str], whole: str) -> list[Any]:
    if not isinstance(values, tuple | list) or len(values) != len(models):
        found = f"{len(values)} values" if isinstance(values, tuple | list) else f"a {type(values).__name__}"
        raise OpError(f"{whole} is {found}, but {len(models)} tensors were declared. Fix the kernel or its annotation.")
    return list(map(_fit, values, models, origins))
