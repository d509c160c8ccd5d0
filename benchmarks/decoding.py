"""Decoding as a workload: under transformers' `generate()`, and in a minimal loop for exported models."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy
import torch
from torch import Tensor

from magi_compiler.demo.workloads import Workload

NEW_TOKENS = 64


class Clock(list[float]):
    """A streamer for `generate()`, which hands it the prompt and then each new token."""

    def put(self, tokens: Any) -> None:
        self.append(time.perf_counter())

    def end(self) -> None:
        pass

    def seconds_per_token(self) -> float:
        """The first new token is left out, because its step reads the whole prompt."""
        return (self[-1] - self[1]) / (len(self) - 2)


@dataclass
class Decoding(Workload):
    """One call generates all the new tokens. `clocks` has an entry for each call so far."""

    clocks: list[Clock] = field(default_factory=list)
    options: dict[str, Any] = field(default_factory=dict)  # more for `generate()`

    def run(self, model: Any = None) -> Tensor:
        self.clocks.append(Clock())
        options = {"min_new_tokens": NEW_TOKENS, "max_new_tokens": NEW_TOKENS, "streamer": self.clocks[-1]}
        options = {**options, "do_sample": False, **self.options}
        if options["do_sample"]:
            torch.manual_seed(0)
        return (self.model if model is None else model).generate(**self.inputs, **options)

    def to(self, device: str, dtype: torch.dtype = torch.float32) -> "Decoding":
        return Decoding(**vars(super().to(device, dtype)), options=self.options)

    def magi_compile(self, **options: Any) -> Any:
        from magi_compiler import magi_compile

        return magi_compile(self.model, **options)


def cache_tensors(cache: Any) -> list[Tensor]:
    return [tensor for layer in cache.layers for tensor in (layer.keys, layer.values)]


def blank_cache(config: Any, tokens: int, batch: int = 1) -> list[Tensor]:
    shape = (batch, config.num_key_value_heads, tokens, config.head_dim)
    return [torch.zeros(shape) for _ in range(2 * config.num_hidden_layers)]


class Step(torch.nn.Module):
    """What is exported. It takes tokens and the KV cache, and gives the last token's logits and the longer cache."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def forward(self, tokens: Tensor, *past: Tensor) -> tuple[Tensor, ...]:
        from transformers import DynamicCache

        cache = DynamicCache(config=self.model.config)
        for layer, keys, values in zip(cache.layers, past[::2], past[1::2], strict=True):
            layer.lazy_initialization(keys, values)
            layer.keys, layer.values = keys, values
        seen = past[0].shape[2]
        positions = torch.arange(tokens.shape[1]) + seen
        mask = torch.where(torch.arange(seen + tokens.shape[1]) <= positions[:, None], 0.0, -torch.inf)
        output = self.model(tokens, mask[None, None], positions[None], cache, logits_to_keep=1)
        return output.logits, *cache_tensors(cache)


class GreedyLoop:
    """Decodes with an exported `Step`. It stands in for the model, and does far less for a token than transformers."""

    def __init__(self, step: Callable[[Sequence[numpy.ndarray]], Sequence[numpy.ndarray]], model: Any) -> None:
        self.step, self.config = step, model.config
        self.end_of_text = model.generation_config.eos_token_id

    def generate(self, input_ids: Tensor, max_new_tokens: int, streamer: Clock, **_: Any) -> Tensor:
        tokens, cache = [input_ids.numpy()], [each.numpy() for each in blank_cache(self.config, 0, len(input_ids))]
        streamer.put(tokens[-1])
        for _token in range(max_new_tokens):
            logits, *cache = self.step([tokens[-1], *cache])
            logits[..., self.end_of_text] = -numpy.inf  # as `min_new_tokens` does
            tokens.append(logits.argmax(-1))
            streamer.put(tokens[-1])
        return torch.from_numpy(numpy.concatenate(tokens, axis=1))
