"""The naming and calling conventions of transformers, diffusers and similar libraries. None is imported here.

What it says of sizes is only a hint. The guards still check every call, so a wrong hint costs a trace.
"""

import re
from collections.abc import Collection, Iterator, Mapping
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
# A model of transformers with one of these parameters takes raw audio of any length, or images of any size.
_OF_ANY_SIZE = ("input_values", "pixel_mask")
# The mask of a prompt has a byte for each pair of tokens. Beyond this many tokens, that memory is worth a trace.
_LONGEST_MASKED_PROMPT = 16384
# The dicts that a library fills as it builds a model and reads as the model runs, which a pickle of the model lacks.
REGISTRIES = ("transformers.utils.output_capturing:_CAN_RECORD_REGISTRY",)


class Hint(NamedTuple):
    """A dim that is expected to vary."""

    tensor: torch.Tensor
    dim: int
    may_be_one: bool = False  # size 1 is usual, and should share the program of the larger sizes
    any_layout: bool = False  # the tensor's strides vary too, and it is only read to be copied


def varying_dims(function: Any, arguments: Mapping[str, Any]) -> list[Hint]:
    """The dims expected to vary (batch, sequence length, image size) in a call of a model that a convention covers."""
    named = dict(arguments)
    for value in arguments.values():
        if isinstance(value, Mapping):  # a tokenizer's output, passed whole
            named = {**value, **named}
    if any(named.get(name) is not None for name in (*_TOKEN_IDS, *_EMBEDDINGS)):
        return _dims_of_text(function, arguments, named)
    model = next(iter(arguments.values()), None)
    if not isinstance(model, torch.nn.Module) or (model.training and torch.is_grad_enabled()):
        return []
    # On a GPU, dynamic sizes make Inductor skip its choice of layouts for convolutions.
    return [hint for hint in _dims_of_media(model, named) if hint.tensor.is_cpu]


def _dims_of_media(model: torch.nn.Module, named: Mapping[str, Any]) -> Iterator[Hint]:
    """The varying dims of audio, image and video inputs. Channels may be included, as the first weight fixes them."""
    names: Collection[str] = ()
    if _is_from(model, "diffusers.models.modeling_utils"):
        names = named.keys()
    elif _is_from(model, "transformers.modeling_utils") and not named.keys().isdisjoint(_OF_ANY_SIZE):
        names = (*_OF_ANY_SIZE, "pixel_values", "attention_mask")
    for name in names:
        for _, tensor in containers.tensors_in(named.get(name)):
            if not (tensor.is_nested or isinstance(tensor, torch.nn.Parameter)):
                has_width = tensor.dim() in (2, 3) and name not in ("sample", "input_values") and "mask" not in name
                yield from (Hint(tensor, dim) for dim in range(tensor.dim() - has_width))


def _dims_of_text(function: Any, arguments: Mapping[str, Any], named: Mapping[str, Any]) -> list[Hint]:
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
    """The key and value tensors of a transformers KV cache, each of shape (batch, heads, tokens, width)."""
    for layer in getattr(cache, "layers", ()):
        found = (getattr(layer, name, None) for name in ("keys", "values"))
        yield from (each for each in found if isinstance(each, torch.Tensor) and each.dim() == 4)


def drops_masks(model: Any) -> bool:
    """Whether the model's `generate()` leaves out the attention mask of a batch that has no padding."""
    return _is_from(model, "transformers.generation.utils") and not _is_encoder_decoder(model)


def dropped_mask(model: Any, tokens: torch.Tensor, step: Mapping[str, Any]) -> torch.Tensor | None:
    """The mask of ones that `generate()` has left out of a step, whose keyword arguments are given.

    None if there was none, if its length is in doubt, or if attention is much better off without it. Our kernel for the
    CPU skips what a mask hides, but on a GPU a mask rules out flash attention.
    """
    if step.get("attention_mask", "absent") is not None or tokens.dim() != 2 or not tokens.is_cpu:
        return None
    if getattr(model.config, "_attn_implementation", None) not in ("sdpa", "eager"):
        return None
    embeddings, cache = step.get("inputs_embeds"), step.get("cache", step.get("past_key_values"))
    length = tokens.shape[1] + (0 if embeddings is None else embeddings.shape[1])
    if cache is not None and not _grows(cache):
        return None
    past = 0 if cache is None else cache.get_seq_length()
    if past + (step.get("next_sequence_length") or length) != length or length - past > _LONGEST_MASKED_PROMPT:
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
    """The models to compile in a pipeline. For diffusers that omits text encoders and checkers, which run once."""
    held = containers.modules_held_by(value)
    if _is_from(value, "transformers.pipelines.base"):
        return {name: each for name, each in held.items() if name == "model"}
    if _is_from(value, "diffusers.pipelines.pipeline_utils"):
        return {name: each for name, each in held.items() if _is_from(each, "diffusers.models.modeling_utils")}
    return {}


def steps_of(module: Any) -> list[str]:
    """The step methods that a Lightning module overrides. They log as they compute, and may bypass `forward`."""
    if not any(_is_from(module, home) for home in _LIGHTNING):
        return []
    return [name for name in _STEPS if getattr(type(module), name).__module__ not in _LIGHTNING]


def modules_run_by_generate(model: Any) -> list[torch.nn.Module]:
    """The inner_tensors of the model that its `generate()` calls without going through its `forward`."""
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
