"""What is known of how transformers, diffusers and their kin name and call things. No library is imported here.

What it says of sizes is only a hint. The guards still check every call, so a wrong hint costs a trace.
"""

import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch

from magi_compiler import containers

# Methods that users call in place of `forward`: those of autoencoders, of models with a tower for each modality, and
# of timm's backbones.
_ENTRY_METHOD = re.compile(r"(en|de)code(_\w+)?|get_\w+_features|forward_(features|head|intermediates)")
_LIGHTNING = ("lightning.pytorch.core.module", "pytorch_lightning.core.module")
_STEPS = ("training_step", "validation_step", "test_step", "predict_step")
_TOKEN_IDS = ("input_ids", "decoder_input_ids")
_EMBEDDINGS = ("inputs_embeds", "decoder_inputs_embeds", "encoder_outputs")
_PER_TOKEN = ("attention_mask", "decoder_attention_mask", "position_ids", "token_type_ids")
# From this length on, attention gains more from having no mask than another trace costs.
_LONG_SEQUENCE = 2048
# The dicts that a library fills as it builds a model and reads as the model runs, which a pickle of the model lacks.
REGISTRIES = ("transformers.utils.output_capturing:_CAN_RECORD_REGISTRY",)


class Hint(NamedTuple):
    """A dim that is expected to vary."""

    tensor: torch.Tensor
    dim: int
    may_be_one: bool = False  # size 1 is usual, and should share the program of the larger sizes
    any_layout: bool = False  # the tensor's strides vary too, and it is only read to be copied


def varying_dims(function: Any, arguments: Mapping[str, Any]) -> list[Hint]:
    """The batch and the lengths in a call of a model of text. Empty for any other call."""
    named = dict(arguments)
    for value in arguments.values():
        if isinstance(value, Mapping):  # a tokenizer's output, passed whole
            named = {**value, **named}
    if all(named.get(name) is None for name in (*_TOKEN_IDS, *_EMBEDDINGS)):
        return []
    # Sharing size 1 and layouts is for transformers' own code, which does not rely on whether a reshape copies.
    is_stock = _library(function) == "transformers"
    reads_encoder = is_stock and named.get("encoder_outputs") is not None
    hints = []
    for name in (*_TOKEN_IDS, *_PER_TOKEN, *_EMBEDDINGS):
        is_encoded = reads_encoder and name in ("encoder_outputs", "attention_mask")
        for _, tensor in containers.tensors_in(named.get(name)):
            dims = range(0 if tensor.is_nested else tensor.dim() - (name in _EMBEDDINGS))
            hints += [Hint(tensor, dim, is_encoded and dim == 1) for dim in dims]
    for cache in (each for each in arguments.values() if _is_from(each, "transformers.cache_utils")):
        own = getattr(cache, "self_attention_cache", cache)
        for half in (own, getattr(cache, "cross_attention_cache", None)):
            any_layout = is_stock and half is own and _grows(own)
            for tensor in _keys_and_values(half):
                hints += [Hint(tensor, 0), Hint(tensor, 2, is_stock, any_layout)]
    return hints


def _keys_and_values(cache: Any) -> Iterator[torch.Tensor]:
    """Each is of shape (batch, heads, tokens, width)."""
    for layer in getattr(cache, "layers", ()):
        found = (getattr(layer, name, None) for name in ("keys", "values"))
        yield from (each for each in found if isinstance(each, torch.Tensor) and each.dim() == 4)


def drops_masks(model: Any) -> bool:
    """Whether the model's `generate()` leaves out the attention mask of a batch that has no padding."""
    return _is_from(model, "transformers.generation.utils") and not _is_encoder_decoder(model)


def dropped_mask(model: Any, tokens: torch.Tensor, step: Mapping[str, Any]) -> torch.Tensor | None:
    """The mask of ones that `generate()` has left out of a step, whose keyword arguments are given.

    None if there was none, if its length is in doubt, or if attention is much faster without it.
    """
    if step.get("attention_mask", "absent") is not None or tokens.dim() != 2:
        return None
    if getattr(model.config, "_attn_implementation", None) not in ("sdpa", "eager"):
        return None
    embeddings, cache = step.get("inputs_embeds"), step.get("cache", step.get("past_key_values"))
    length = tokens.shape[1] + (0 if embeddings is None else embeddings.shape[1])
    if length >= _LONG_SEQUENCE or (cache is not None and not _grows(cache)):
        return None
    past = 0 if cache is None else cache.get_seq_length()
    if past + (step.get("next_sequence_length") or length) != length:
        return None
    return torch.ones((tokens.shape[0], length), dtype=torch.long, device=tokens.device)


def _grows(cache: Any) -> bool:
    layers = getattr(cache, "layers", None)
    return layers is not None and all(type(layer).__name__.startswith("Dynamic") for layer in layers)


def is_entry_method(kind: type, name: str) -> bool:
    # Those of sentence-transformers take text, and call `forward`.
    return bool(_ENTRY_METHOD.fullmatch(name)) and _library(getattr(kind, name)) != "sentence_transformers"


def is_loop_around_forward(instance: Any, name: str) -> bool:
    """Whether the method is a library's Python code that prepares batches or steps, and calls `forward` on each."""
    if name == "generate":
        return _is_from(instance, "transformers.generation.utils") or _is_from(instance, "peft.peft_model")
    return name.startswith("encode") and _library(getattr(type(instance), name, None)) == "sentence_transformers"


def models_of_pipeline(value: Any) -> dict[str, torch.nn.Module]:
    """What does a pipeline's work. In diffusers, that leaves out text encoders and checkers, which run once."""
    held = containers.modules_held_by(value)
    if _is_from(value, "transformers.pipelines.base"):
        return {name: each for name, each in held.items() if name == "model"}
    if _is_from(value, "diffusers.pipelines.pipeline_utils"):
        return {name: each for name, each in held.items() if _is_from(each, "diffusers.models.modeling_utils")}
    return {}


def steps_of(module: Any) -> list[str]:
    """The module's own methods that a trainer calls. They log as they compute, and need not go through `forward`."""
    if not any(_is_from(module, home) for home in _LIGHTNING):
        return []
    return [name for name in _STEPS if getattr(type(module), name).__module__ not in _LIGHTNING]


def modules_run_by_generate(model: Any) -> list[torch.nn.Module]:
    """The parts of the model that its `generate()` calls without going through its `forward`."""
    if _is_from(model, "peft.peft_model"):
        inner = model.get_base_model()
        return [inner, *modules_run_by_generate(inner)]
    if _is_from(model, "transformers.generation.utils") and _is_encoder_decoder(model):
        return [encoder] if (encoder := model.get_encoder()) is not model else []
    return []


def _is_encoder_decoder(model: Any) -> bool:
    return bool(getattr(getattr(model, "config", None), "is_encoder_decoder", False))


def _is_from(value: Any, module: str) -> bool:
    return any(base.__module__ == module for base in type(value).__mro__)


def _library(function: Any) -> str:
    return str(getattr(function, "__module__", "")).partition(".")[0]
