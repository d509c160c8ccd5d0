"""One small member of each of timm's families, with most of its repeated blocks left out."""

import copy
import functools
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import timm
import torch
from torch import nn

# Words that mark a family's small members, the smallest first.
_SMALL = ("^test_", "atto", "femto", "pico", "nano", "xxs", "tiny", "_ti?(_|$)", "xs", "[a-z_]0(_|$)", "small", "_s")
_SIDE = 64


def names() -> list[str]:
    return [min(members, key=_rank) for family in timm.list_modules() if (members := timm.list_models(module=family))]


def _rank(name: str) -> int:
    return next((rank for rank, word in enumerate(_SMALL) if re.search(word, name)), len(_SMALL))


def build(name: str) -> nn.Module:
    """Those that are made for one resolution are made for a smaller one, if they allow it."""
    if timm.get_pretrained_cfg_value(name, "fixed_input_size"):
        with suppress(Exception):
            model = _shortened(timm.create_model(name, num_classes=10, img_size=_SIDE))
            copy.deepcopy(model).eval()(**_inputs(3, _SIDE, 2, 0))
            return model
    return _shortened(timm.create_model(name, num_classes=10))


def _shortened(model: nn.Module) -> nn.Module:
    """A model of one stage keeps two equal blocks, and a model of several keeps one in each."""
    stages = [each for each in model.modules() if isinstance(each, nn.Sequential | nn.ModuleList) and _repeats(each)]
    for stage in stages:
        for index in reversed(_repeats(stage)[1 if len(stages) == 1 else 0 :]):
            del stage[index]
    return model


def _repeats(stage: nn.Sequential | nn.ModuleList) -> list[int]:
    layouts = [[(name, each.shape) for name, each in block.named_parameters()] for block in stage]
    return [index for index, layout in enumerate(layouts) if len(layout) > 2 and layout in layouts[:index]]


def input_makers(model: nn.Module) -> Iterator[Any]:
    """Only the batch size varies."""
    channels, native, _ = model.pretrained_cfg.get("input_size", (3, 224, 224))
    for side in (_SIDE, native):
        yield functools.partial(_inputs, channels, side)


def _inputs(channels: int, side: int, batch: int, growth: int) -> dict[str, Any]:
    return {"x": torch.randn(batch, channels, side, side)}
