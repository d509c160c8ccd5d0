"""The front end's share of `model_cpu_offload`: which weights are streamed, and keeping them on the host."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from magi_compiler.errors import OffloadError
from magi_compiler.frontend.containers import tensors_in
from magi_compiler.runtime import devices, tensors
from magi_compiler.runtime.devices import Device

if TYPE_CHECKING:
    from magi_compiler.graph.plan import Plan


def device_of_call(args: Sequence[Any], kwargs: dict[str, Any]) -> Device | None:
    found = (devices.find(str(tensor.device)) for _, tensor in tensors_in((args, kwargs)))
    return next(filter(None, found), None)


def streamed(
    tag: str, weights: list[Tensor], inputs: list[Any], plan: "Plan | None", device: Device | None
) -> dict[int, str]:
    """The device for each weight that a trace met and that is to be streamed, by id."""
    if device is None:
        return {}
    if plan is not None and plan.is_training:
        raise OffloadError(
            f"{tag} computes gradients, and model_cpu_offload is for inference: backward would need every weight "
            "again. Call it under torch.no_grad(), or turn offload off."
        )
    written = {id(inputs[position]) for position in (plan.written_inputs() if plan is not None else ())}
    for weight in weights:
        if not device.holds(weight) and (id(weight) in written or not tensors.has_memory(weight)):
            why = "writes to" if id(weight) in written else f"has a {type(weight).__name__} as"
            raise OffloadError(
                f"{tag} {why} a weight or buffer of shape {tuple(weight.shape)}, which therefore cannot be streamed "
                f"from the host. Move that tensor to {device.where}."
            )
    return {id(each): str(device.where) for each in weights if id(each) not in written and tensors.has_memory(each)}


def refuse_eager(tag: str, function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Run the original, unless it would meet weights that are on the host."""
    device = device_of_call(args, kwargs)
    if device is None:
        return function(*args, **kwargs)
    problem = OffloadError(
        f"{tag} would run eagerly, but model_cpu_offload keeps its weights on the host, and only compiled code "
        "streams them. Let it compile, or turn offload off and move the model to the device."
    )
    modules = [each for each in (*args, *kwargs.values()) if isinstance(each, nn.Module)]
    if not all(device.holds(weight) for module in modules for weight in module.parameters()):
        raise problem
    try:
        return function(*args, **kwargs)
    except RuntimeError as error:  # the weights of a closure or a global
        if "cpu" in str(error) and "device" in str(error):
            raise problem from error
        raise


class KeepOnHost:
    """Stands for a module's `_apply`, so that `.cuda()` and `.to()` cast its parameters but do not move them.

    Pickles name this class.
    """

    def __init__(self, module: nn.Module) -> None:
        self.module = module

    def __call__(self, convert: Callable[[Tensor], Tensor], *args: Any, **kwargs: Any) -> nn.Module:
        return apply_on_host(type(self.module)._apply, self.module, convert, *args, **kwargs)


def apply_on_host(apply: Callable[..., Any], module: nn.Module, convert: Any, *args: Any, **kwargs: Any) -> nn.Module:
    def converted(tensor: Tensor) -> Tensor:
        if isinstance(tensor, nn.Parameter):
            probe = convert(torch.empty((0,) * tensor.dim(), dtype=tensor.dtype, device="cpu"))
            if probe.device.type != "cpu" and devices.find(str(probe.device)) is not None:
                return (
                    torch.empty_like(tensor, dtype=probe.dtype, device="cpu")
                    if tensor.is_meta
                    else tensor.to(probe.dtype)
                )
        return convert(tensor)  # type: ignore[no-any-return]

    return apply(module, converted, *args, **kwargs)  # type: ignore[no-any-return]


def keep_on_host(owner: Any) -> None:
    """`owner` is a module, or a class of modules."""
    if isinstance(owner, nn.Module):
        vars(owner)["_apply"] = KeepOnHost(owner)
    elif isinstance(owner, type) and issubclass(owner, nn.Module):
        inherited = owner._apply
        owner._apply = lambda module, *args, **kwargs: apply_on_host(inherited, module, *args, **kwargs)  # type: ignore[method-assign]
