"""The conventions of diffusers."""

import sys
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

from torch import nn

from magi_compiler.integrations.base import hooked_module, is_from


def is_model(value: Any) -> bool:
    """Whether the value is a denoiser, an autoencoder or the like. All its tensor arguments may vary in size."""
    return is_from(value, "diffusers.models.modeling_utils")


def is_pipeline(value: Any) -> bool:
    return is_from(value, "diffusers.pipelines.pipeline_utils")


def prepare_context_parallel_hooks(function: Any, arguments: Iterable[Any]) -> None:
    """Have the hooks that split inputs among ranks read their modules' signatures, in the models of this call.

    A hook does that in its first call, which cannot be traced. It would also make that call unlike all later ones.
    """
    if "diffusers.hooks.context_parallel" not in sys.modules:
        return
    models = (each for each in (hooked_module(function), *arguments) if isinstance(each, nn.Module))
    for module in (each for model in models for each in model.modules()):
        for hook in getattr(vars(module).get("_diffusers_hook"), "hooks", {}).values():
            with suppress(AttributeError, ValueError):  # it is another kind of hook; no parameter has this name
                hook.module_forward_metadata._get_parameter_from_args_kwargs("")
