"""The KV caches of transformers."""

from collections.abc import Iterator
from typing import Any

import torch

from magi_compiler.integrations.base import is_from


def is_cache(value: Any) -> bool:
    return is_from(value, "transformers.cache_utils")


def keys_and_values(cache: Any) -> Iterator[torch.Tensor]:
    """The key and value tensors of a cache, each of shape (batch, heads, tokens, width)."""
    for layer in getattr(cache, "layers", ()):
        found = (getattr(layer, name, None) for name in ("keys", "values"))
        yield from (each for each in found if isinstance(each, torch.Tensor) and each.dim() == 4)


def grows(cache: Any) -> bool:
    """Whether each layer of the cache gets longer with each token, as opposed to having a fixed size."""
    layers = getattr(cache, "layers", None)
    return layers is not None and all(type(layer).__name__.startswith("Dynamic") for layer in layers)
