"""How transformers' `generate()` and pipelines call a model."""

from collections.abc import Mapping
from typing import Any

import torch

from magi_compiler.integrations.base import is_from
from magi_compiler.integrations.transformers import kv_cache

PREPARE_STEP = "prepare_inputs_for_generation"  # the method that makes the arguments of each call of `forward`
# The mask of a prompt has a byte for each pair of tokens. Beyond this many tokens, that memory is worth a trace.
_LONGEST_MASKED_PROMPT = 16384


def can_generate(model: Any) -> bool:
    return is_from(model, "transformers.generation.utils")


def is_pipeline(value: Any) -> bool:
    return is_from(value, "transformers.pipelines.base")


def separate_encoders(model: Any) -> list[torch.nn.Module]:
    """The encoder of an encoder-decoder model, which `generate()` calls without going through `forward`."""
    if can_generate(model) and _is_encoder_decoder(model):
        return [encoder] if (encoder := model.get_encoder()) is not model else []
    return []


def drops_masks(model: Any) -> bool:
    """Whether the model's `generate()` leaves out the attention mask of a batch that has no padding."""
    return can_generate(model) and not _is_encoder_decoder(model)


def cache_name(arguments: Mapping[str, Any]) -> str:
    """The keyword by which this release of transformers passes the KV cache."""
    return "cache" if "cache" in arguments else "past_key_values"


def with_dropped_mask(model: Any, tokens: torch.Tensor, step: dict[str, Any]) -> dict[str, Any]:
    """Return the keywords for `prepare_inputs_for_generation`, with a mask of ones if `generate()` dropped it."""
    mask = _dropped_mask(model, tokens, step)
    return step if mask is None else {**step, "attention_mask": mask}


def _dropped_mask(model: Any, tokens: torch.Tensor, step: Mapping[str, Any]) -> torch.Tensor | None:
    """Rebuild the attention mask of ones that `generate()` dropped from `step`, the keywords of one decoding step.

    Returns None if no mask was dropped, if its length is uncertain, or if attention is much faster without one. Our CPU
    kernel skips what a mask hides, but on a GPU a mask rules out flash attention.
    """
    if step.get("attention_mask", "absent") is not None or tokens.dim() != 2 or not tokens.is_cpu:
        return None
    if getattr(model.config, "_attn_implementation", None) not in ("sdpa", "eager"):
        return None
    embeddings = step.get("inputs_embeds")
    cache: Any = step.get(cache_name(step))
    length = tokens.shape[1] + (0 if embeddings is None else embeddings.shape[1])
    if not kv_cache.grows(cache):  # with no cache and no mask, the positions may mark texts that are packed together
        return None
    past = cache.get_seq_length()
    if past + (step.get("next_sequence_length") or length) != length or length - past > _LONGEST_MASKED_PROMPT:
        return None
    return torch.ones((tokens.shape[0], length), dtype=torch.long, device=tokens.device)


def _is_encoder_decoder(model: Any) -> bool:
    return bool(getattr(getattr(model, "config", None), "is_encoder_decoder", False))
