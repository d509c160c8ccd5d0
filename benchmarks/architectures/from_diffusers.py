"""Diffusers' transformers, U-Nets and autoencoders, from their constructors' defaults with the sizes cut down."""

import functools
import inspect
import re
from collections.abc import Iterator
from typing import Any

import diffusers
import torch
from torch import nn

diffusers.logging.set_verbosity_error()

_WIDTH, _HEAD, _TOKENS = 32, 16, 7
# What an argument becomes, by a pattern of its name. The first that matches counts.
_VALUES = {
    r"(num|n)_(\w*(single|refiner|dual|mmdit)\w*)_layers|layers_per_block|num_res_blocks": 1,
    r"(num|n)_(\w+_)?layers|depth": 2,
    r"(num|n)_(\w+_)?heads": 2,
    r".*head_dim": _HEAD,
    r"norm_num_groups|.*norm_groups": 4,
    r"(cross_attention|joint_attention|caption_projection|pooled_projection|text_embed|time_embed|text|cap_feat)_dim"
    r"|caption_channels|hidden_size|dim|ffn_dim|base_dim|context_in_dim|encoder_hid_dim": _WIDTH,
    r"sample_(size|height|width)": 8,
}
_ROTARY_AXES = {2: (8, 8), 3: (4, 6, 6), 4: (4, 4, 4, 4)}  # each adds up to a head
_LAYOUTS = ("BCHW", "BCFHW", "BFCHW", "BSC", "BCS")


def names() -> list[str]:
    pattern = r".*Transformer.*Model|.*DiT.*Model|.*UNet.*|.*Autoencoder.*|VQModel|ControlNetModel"
    return [name for name in dir(diffusers.models) if re.fullmatch(pattern, name)]


def build(name: str) -> nn.Module:
    kind = getattr(diffusers.models, name)
    defaults = {name: each.default for name, each in inspect.signature(kind.__init__).parameters.items()}
    changes = {name: value for name, default in defaults.items() if (value := _smaller(name, default)) is not None}
    if "UNet" in name or name == "ControlNetModel":  # keep the two outer levels
        levels = {name: value for name, value in defaults.items() if isinstance(value, tuple) and len(value) == 4}
        for field, value in levels.items():
            value = changes.get(field, value)
            changes[field] = value[-2:] if field.startswith("up_") else value[:2]
    return kind(**changes)


def _smaller(name: str, default: Any) -> Any:
    if type(default) is int:
        return next((value for pattern, value in _VALUES.items() if re.fullmatch(pattern, name)), None)
    if isinstance(default, tuple | list):
        if re.search("axes_dim|rope_dim", name):
            return _ROTARY_AXES.get(len(default))
        if name.endswith("block_out_channels"):
            return (_WIDTH,) * len(default)
        if re.search("layers_per_block|num_(en|de)coder_blocks", name):
            return (1,) * len(default)
    return None


def input_makers(model: nn.Module) -> Iterator[Any]:
    """Each layout of the main input, at a varying and then at a fixed resolution, with and without optional inputs."""
    parameters = inspect.signature(model.forward).parameters
    main, *others = parameters
    known = [name for name in others if name in _conditions(model.config, 1, 1)]
    required = [name for name in known if parameters[name].default is inspect.Parameter.empty]
    usual = [name for name in known if name in required or name not in ("class_labels", "guidance")]
    for wanted in dict.fromkeys(map(tuple, (usual, known, required, [n for n in known if "encoder" not in n]))):
        for grows in (True, False):
            for layout in _LAYOUTS:
                yield functools.partial(_inputs, model.config, main, wanted, layout, grows)


def _inputs(
    config: Any, main: str, wanted: tuple[str, ...], layout: str, grows: bool, batch: int, growth: int
) -> dict[str, Any]:
    is_autoencoder = "timestep" not in wanted
    side = (32 if is_autoencoder else 8) * (1 + growth * grows)
    channels = config.get("in_channels") or 3
    extents = {
        "B": batch,
        "C": channels,
        "F": 1 if is_autoencoder else 2,
        "H": side,
        "W": side,
        "S": 2 * side,
    }
    conditions = _conditions(config, extents["B"], extents["S"])
    return {main: torch.randn([extents[letter] for letter in layout]), **{name: conditions[name] for name in wanted}}


def _conditions(config: Any, batch: int, length: int) -> dict[str, Any]:
    axes = len(config.get("axes_dims_rope") or range(3))
    return {
        # Small, because some models multiply it by 1000. The sine of an angle near a million is mostly rounding.
        "timestep": torch.randint(1, 10, (batch,)),
        "guidance": torch.rand(batch),
        "class_labels": torch.randint(0, 10, (batch,)),
        "encoder_hidden_states": torch.randn(batch, _TOKENS, _WIDTH),
        "encoder_attention_mask": torch.ones(batch, _TOKENS, dtype=torch.bool),
        "pooled_projections": torch.randn(batch, _WIDTH),
        "img_ids": torch.rand(length, axes),
        "txt_ids": torch.zeros(_TOKENS, axes),
        **{name: torch.full((batch, 2), 64.0) for name in ("original_size", "target_size", "crop_coords")},
    }
