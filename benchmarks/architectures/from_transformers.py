"""The base model of each of transformers' model types, from its default config with the sizes cut down."""

import functools
import inspect
import re
from collections.abc import Iterator
from typing import Any

import torch
import transformers
from torch import nn
from transformers.models.auto.modeling_auto import MODEL_MAPPING_NAMES

transformers.logging.set_verbosity_error()

_VOCABULARY = 128
# The most that a field may be, by a pattern of its name. The first that matches counts.
_LIMITS = {
    r"(.*_)?vocab_size.*": _VOCABULARY,
    r"(num|n)_(\w+_)?layers?|(en|de)coder_layers|depth|num_blocks": 2,
    r"(.*_)?(num|n)_(\w+_)?heads?|(en|de)coder_attention_heads": 2,
    r"qk_(rope|nope)_head_dim": 8,
    r".*head_(dim|size)|d_kv|d_head|kv_channels|.*_lora_rank|(ssm_)?state_size|.*d_state": 16,
    r"rotary_dim": 8,
    r".*intermediate_size.*|.*ffn_(dim|hidden_size)|d_ff|d_inner|n_inner|dff|mlp_dim|dim_feedforward": 64,
    r".*hidden_(size|dim)|d_model|n_embd|dim|.*emb(ed|edding)?_(dim|size)|d_embed|projection_dim|.*_proj_dim": 32,
    r"(moe_)?(num|n)_(local_|routed_)?experts": 4,
    r"num_experts_per_tok|moe_topk|moe_k|top_k_experts|num_selected_experts": 2,
    r"n_groups?|topk_group|first_k_dense_replace|mamba_n_groups": 1,
    r"(mamba_)?chunk_size|attention_window": 8,
    r"image_size": 64,
    r"max_position_embeddings": 512,
    r"num_frames": 4,
}


def names() -> list[str]:
    return list(MODEL_MAPPING_NAMES)


def build(name: str) -> nn.Module:
    default = transformers.AutoConfig.for_model(name)
    return transformers.AutoModel.from_config(type(default)(**_shrunk(default)))


def _shrunk(config: Any) -> dict[str, Any]:
    """Arguments for a smaller config. Fields that it derives from others are left for it to derive again."""
    changes = {}
    for field in inspect.signature(type(config)).parameters:
        value = vars(config).get(field)
        if isinstance(value, transformers.PretrainedConfig):
            changes[field] = type(value)(**{**_settings(value), **_shrunk(value)})
        elif (smaller := _smaller(field, value, config)) is not None:
            changes[field] = smaller
    return changes


def _settings(config: Any) -> dict[str, Any]:
    """What a parent has set in the config of one of its parts, such as the stages that a backbone returns."""
    return {"out_indices": list(config.out_indices)} if hasattr(config, "out_indices") else {}


def _smaller(field: str, value: Any, config: Any) -> Any:
    if type(value) is int:
        if field.endswith(("token_id", "token_index")) or field == "pad_index":
            return value if value < _VOCABULARY else _VOCABULARY - 1 - value % 16
        if field == "num_key_value_heads" and value < getattr(config, "num_attention_heads", 0):
            return 1
        return next((min(value, most) for pattern, most in _LIMITS.items() if re.fullmatch(pattern, field)), None)
    if isinstance(value, list | tuple) and value:
        if field in ("depths", "num_encoder_blocks"):
            return [1] * len(value) if type(value[0]) is int else None
        if field == "conv_dim":
            return [16] * len(value)
        if len(value) > 2 and len(value) == vars(config).get("num_hidden_layers"):  # keep two kinds of layer
            return [value[0], next((each for each in value if each != value[0]), value[0])]
    return None


def input_makers(model: nn.Module) -> Iterator[Any]:
    """A model that takes text and images is given both if it needs both, and otherwise its main input alone."""
    accepted = inspect.signature(model.forward).parameters
    known = [name for name in ("input_ids", "pixel_values", "input_values", "input_features") if name in accepted]
    known += [name for name in ("pixel_values_videos",) if name in accepted and not known]
    choices = [[name] for name in known] + ([known[:2]] if len(known) > 1 else [])
    for chosen in choices:
        for layout in range(1 if chosen == ["input_ids"] else 3):
            yield functools.partial(_inputs, model.config, [*chosen, *_companions(chosen, accepted)], layout)


def _companions(chosen: list[str], accepted: Any) -> list[str]:
    wanted = ["decoder_input_ids", *(["attention_mask"] if "input_ids" in chosen else [])]
    return [name for name in wanted if name in accepted]


def _inputs(config: Any, wanted: list[str], layout: int, batch: int, growth: int) -> dict[str, Any]:
    length = 12 + 8 * growth
    mask = torch.ones(batch, length, dtype=torch.long)
    mask[0, -3:] = 0
    makers = {
        "input_ids": lambda: torch.randint(4, 28, (batch, length)),
        "attention_mask": lambda: mask,
        "decoder_input_ids": lambda: torch.randint(4, 28, (batch, length - 5)),
        "pixel_values": lambda: _pixels(getattr(config, "vision_config", config), batch, growth, layout),
        "pixel_values_videos": lambda: _pixels(config, batch, growth, 2),
        "input_values": lambda: torch.randn(batch, *[1] * layout, 400 * length),
        "input_features": lambda: _features(config, batch, length, layout),
    }
    return {name: makers[name]() for name in wanted}


def _pixels(config: Any, batch: int, growth: int, layout: int) -> torch.Tensor:
    """Images of a varying resolution, images of the config's own, or videos."""
    side = getattr(config, "image_size", None) or 64
    sides = [64 + 32 * growth] * 2 if layout == 0 else [side, side] if isinstance(side, int) else side
    frames = [getattr(config, "num_frames", 4)] if layout == 2 else []
    return torch.randn(batch, *frames, getattr(config, "num_channels", 3), *sides)


def _features(config: Any, batch: int, length: int, layout: int) -> torch.Tensor:
    fields = ("num_mel_bins", "input_feat_per_channel", "feature_projection_input_dim")
    bins = next((getattr(config, field) for field in fields if hasattr(config, field)), 80)
    frames = 2 * getattr(config, "max_source_positions", length) if layout == 2 else 4 * length
    return torch.randn(batch, frames, bins) if layout == 0 else torch.randn(batch, bins, frames)
