"""Hints about a model from its library's conventions: which dims vary, and which methods to compile."""

import re
from collections.abc import Mapping
from typing import Any

import torch

from magi_compiler import containers
from magi_compiler.integrations import diffusers, peft
from magi_compiler.integrations.base import Hint, dims_of_media, hooked_module, library_of
from magi_compiler.integrations.transformers import dims, generation

# Methods that users call in place of `forward`: those of autoencoders, of models with a tower for each modality, and
# of timm's backbones.
_ENTRY_METHOD = re.compile(r"(en|de)code(_\w+)?|get_\w+_features|forward_(features|head|intermediates)")


def varying_dims(function: Any, arguments: Mapping[str, Any]) -> list[Hint]:
    """List the dims of a call that are expected to vary (batch, length, image size), by its library's conventions."""
    named = dict(arguments)
    for value in arguments.values():
        if isinstance(value, Mapping):  # a tokenizer's output, passed whole
            named = {**value, **named}
    if dims.takes_text(named):
        return dims.dims_of_text(function, arguments, named)
    if (model := hooked_module(function)) is None:
        model = next(iter(arguments.values()), None)
    if not isinstance(model, torch.nn.Module) or (model.training and torch.is_grad_enabled()):
        return []
    if diffusers.is_half_of_autoencoder(model):
        return list(diffusers.dims_of_half(named))
    return list(dims_of_media(named, named if diffusers.is_model(model) else dims.varying_media(model, named)))


def is_entry_method(kind: type, name: str) -> bool:
    """Whether users call this method of a module class in place of `forward`, so that it is worth compiling."""
    # Those of sentence-transformers take text, and call `forward`.
    return bool(_ENTRY_METHOD.fullmatch(name)) and library_of(getattr(kind, name)) != "sentence_transformers"


def is_loop_around_forward(instance: Any, name: str) -> bool:
    """Whether the method is a library's Python code that prepares batches or steps, and calls `forward` on each."""
    if name == "generate":
        return generation.can_generate(instance) or peft.is_model(instance)
    return name.startswith("encode") and library_of(getattr(type(instance), name, None)) == "sentence_transformers"


def models_of_pipeline(value: Any) -> dict[str, torch.nn.Module]:
    """The models to compile in a pipeline. For diffusers that omits text encoders and checkers, which run once."""
    held = containers.modules_held_by(value)
    if generation.is_pipeline(value):
        return {name: each for name, each in held.items() if name == "model"}
    if diffusers.is_pipeline(value):
        return {name: each for name, each in held.items() if diffusers.is_model(each)}
    return {}


def modules_run_by_generate(model: Any) -> list[torch.nn.Module]:
    """The submodules that the model's `generate()` calls without going through its `forward`."""
    if peft.is_model(model):
        inner = model.get_base_model()
        return [inner, *modules_run_by_generate(inner)]
    return generation.separate_encoders(model)
