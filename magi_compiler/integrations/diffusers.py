"""The conventions of diffusers."""

import sys
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from typing import Any

from torch import nn

from magi_compiler.integrations.base import Hint, dims_of_media, hooked_module, is_from

_FRAME_CACHES = ("feat_cache", "conv_cache")  # the last frames that each causal convolution has seen


def is_model(value: Any) -> bool:
    """Whether the value is a denoiser, an autoencoder or the like. All its tensor arguments may vary in size."""
    return is_from(value, "diffusers.models.modeling_utils")


def is_half_of_autoencoder(value: Any) -> bool:
    """Whether the value is an autoencoder's encoder or decoder, or a block of one, which is often compiled alone."""
    return type(value).__module__.startswith("diffusers.models.autoencoders.") and not is_model(value)


def dims_of_half(arguments: Mapping[str, Any]) -> Iterator[Hint]:
    """Yield the varying dims in a call of a VAE's encoder or decoder. With a frame cache, the frames dim is static."""
    has_cache = any(arguments.get(name) is not None for name in _FRAME_CACHES)
    for hint in dims_of_media(arguments, arguments):
        if hint.tensor.dim() < 4 or hint.dim != 1:
            yield hint._replace(is_static=has_cache and hint.tensor.dim() == 5 and hint.dim == 2)


def is_pipeline(value: Any) -> bool:
    return is_from(value, "diffusers.pipelines.pipeline_utils")


def prepare_context_parallel_hooks(function: Any, arguments: Iterable[Any]) -> None:
    """Make diffusers' context-parallel hooks cache their modules' signatures now, for the models in this call.

    A hook otherwise does that in its first call, which could not be traced and would differ from all later calls.
    """
    if "diffusers.hooks.context_parallel" not in sys.modules:
        return
    models = (each for each in (hooked_module(function), *arguments) if isinstance(each, nn.Module))
    for module in (each for model in models for each in model.modules()):
        for hook in getattr(vars(module).get("_diffusers_hook"), "hooks", {}).values():
            with suppress(AttributeError, ValueError):  # it is another kind of hook; no parameter has this name
                hook.module_forward_metadata._get_parameter_from_args_kwargs("")
