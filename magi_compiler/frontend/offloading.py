"""The front end's part of `model_cpu_offload`: keeping weights on the host, and refusing eager calls on them."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from magi_compiler._torch import attributes
from magi_compiler.errors import OffloadError
from magi_compiler.runtime.cuda import devices


def refuse_eager(tag: str, function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Run the function eagerly, or raise `OffloadError` if it would mix device inputs with weights on the host."""
    device = devices.of_call(args, kwargs)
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
    """Replaces a module's `_apply`, so that `.cuda()` and `.to()` cast its parameters but do not move them.

    Pickles name this class.
    """

    def __init__(self, module: nn.Module) -> None:
        self.module = module

    def __call__(self, convert: Callable[[Tensor], Tensor], *args: Any, **kwargs: Any) -> nn.Module:
        return apply_on_host(getattr(type(self.module), attributes.APPLY), self.module, convert, *args, **kwargs)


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
    """Stop `.cuda()` and `.to()` from moving the parameters of a module, or of every instance of a module class."""
    if isinstance(owner, nn.Module):
        vars(owner)[attributes.APPLY] = KeepOnHost(owner)
    elif isinstance(owner, type) and issubclass(owner, nn.Module):
        inherited = getattr(owner, attributes.APPLY)
        setattr(
            owner, attributes.APPLY, lambda module, *args, **kwargs: apply_on_host(inherited, module, *args, **kwargs)
        )
