"""One small member of each of timm's families, with the repeats in each stage cut down to two blocks."""

import functools
import re
from collections.abc import Iterator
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
    model = timm.create_model(name, num_classes=10)
    for module in list(model.modules()):
        if isinstance(module, nn.Sequential | nn.ModuleList):
            _drop_repeats(module)
    return model


def _drop_repeats(stage: nn.Sequential | nn.ModuleList) -> None:
    layouts = [[(name, each.shape) for name, each in block.named_parameters()] for block in stage]
    for index in reversed(range(2, len(layouts))):
        if len(layouts[index]) > 2 and layouts[index] in layouts[max(index - 2, 0) : index]:
            del stage[index]


def input_makers(model: nn.Module) -> Iterator[Any]:
    channels, native, _ = model.pretrained_cfg.get("input_size", (3, 224, 224))
    for sides in ((_SIDE, _SIDE + 32, _SIDE + 64), (native,) * 3):
        yield functools.partial(_inputs, channels, sides)


def _inputs(channels: int, sides: tuple[int, ...], size: int) -> dict[str, Any]:
    return {"x": torch.randn((2, 3, 5)[size], channels, sides[size], sides[size])}
