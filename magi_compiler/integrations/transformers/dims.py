"""Which dims vary between the calls of a model that names its arguments as transformers does."""

from collections.abc import Mapping
from typing import Any

import torch

from magi_compiler import containers
from magi_compiler.integrations.base import Hint, is_from, library_of
from magi_compiler.integrations.transformers import kv_cache

_TOKEN_IDS = ("input_ids", "decoder_input_ids")
_EMBEDDINGS = ("inputs_embeds", "decoder_inputs_embeds", "encoder_outputs")
_PER_TOKEN = ("attention_mask", "decoder_attention_mask", "position_ids", "token_type_ids")
# A model with one of these parameters takes raw audio of any length, or images of any size.
_OF_ANY_SIZE = ("input_values", "pixel_mask")


def takes_text(named: Mapping[str, Any]) -> bool:
    return any(named.get(name) is not None for name in (*_TOKEN_IDS, *_EMBEDDINGS))


def varying_media(model: torch.nn.Module, named: Mapping[str, Any]) -> tuple[str, ...]:
    """The names of the audio and image arguments that the model takes in any size."""
    if is_from(model, "transformers.modeling_utils") and not named.keys().isdisjoint(_OF_ANY_SIZE):
        return (*_OF_ANY_SIZE, "pixel_values", "attention_mask")
    return ()


def dims_of_text(function: Any, arguments: Mapping[str, Any], named: Mapping[str, Any]) -> list[Hint]:
    """List the batch and sequence dims of tokens, masks and KV caches.

    `named` is `arguments` plus the items of any dict among them, such as a tokenizer's output.
    """
    # Sharing size 1 and layouts is for transformers' own code, which does not rely on whether a reshape copies.
    is_stock = library_of(function) == "transformers"
    reads_encoder = is_stock and named.get("encoder_outputs") is not None
    hints = []
    for name in (*_TOKEN_IDS, *_PER_TOKEN, *_EMBEDDINGS):
        is_encoded = reads_encoder and name in ("encoder_outputs", "attention_mask")
        for tensor in containers.tensors_in(named.get(name)):
            dims = range(0 if tensor.is_nested else tensor.dim() - (name in _EMBEDDINGS))
            hints += [Hint(tensor, dim, is_encoded and dim == 1) for dim in dims]
    for cache in filter(kv_cache.is_cache, arguments.values()):
        own = getattr(cache, "self_attention_cache", cache)
        for half in (own, getattr(cache, "cross_attention_cache", None)):
            any_layout = is_stock and half is own and kv_cache.grows(own)
            for tensor in kv_cache.keys_and_values(half):
                hints += [Hint(tensor, 0), Hint(tensor, 2, is_stock, any_layout)]
    return hints
