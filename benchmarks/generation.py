"""transformers' generate() with a static KV cache: python benchmarks/generation.py [--json FILE]

A prompt of 32 tokens and 32 new ones, greedily. The systems take turns, and must all give eager's tokens.
"""

import copy
import statistics
import time
from typing import Any

import torch
from common import arguments, finish, private_caches
from systems import DEVICE

from magi_compiler import explain, magi_compile
from magi_compiler.demo import workloads

NEW_TOKENS, ROUNDS = 32, 7


class Clock(list[float]):
    """A streamer. It is handed the prompt first, and then each token."""

    def put(self, tokens: torch.Tensor) -> None:
        self.append(time.perf_counter())

    def end(self) -> None:
        pass


def generate(model: Any, prompt: torch.Tensor) -> tuple[torch.Tensor, dict[str, float]]:
    clock, started = Clock(), time.perf_counter()
    lengths = {"min_new_tokens": NEW_TOKENS, "max_new_tokens": NEW_TOKENS}
    tokens = model.generate(
        prompt, do_sample=False, cache_implementation="static", disable_compile=True, streamer=clock, **lengths
    )
    return tokens, {
        "first_token_ms": (clock[1] - started) * 1e3,
        "tokens_per_s": (NEW_TOKENS - 1) / (clock[-1] - clock[1]),
    }


def measure() -> dict[str, dict[str, float]]:
    workload = workloads.pretrained("HuggingFaceTB/SmolLM2-135M-Instruct").to(DEVICE)
    prompt = workload.inputs["input_ids"]
    models = {name: copy.deepcopy(workload.model) for name in ("eager", "magi", "compile")}
    models["compile"].forward = torch.compile(models["compile"].forward, fullgraph=True)
    magi_compile(models["magi"], dynamic_arg_dims={"input_ids": 1})
    expected, samples = generate(workload.model, prompt)[0], {name: [] for name in models}
    for _ in range(ROUNDS + 1):
        for name, model in models.items():
            tokens, figures = generate(model, prompt)
            assert torch.equal(tokens, expected), name
            samples[name].append(figures)
    assert explain(models["magi"]).eager_calls == 0
    return {
        name: {key: statistics.median(each[key] for each in found[1:]) for key in found[0]}
        for name, found in samples.items()
    }


if __name__ == "__main__":
    given = arguments(__doc__, ["smol"])
    with private_caches():
        finish({"smol": measure()}, given.json)
