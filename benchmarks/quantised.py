"""torchao's quantised models beside float32: python benchmarks/quantised.py [NAME ...] [--json FILE]

SmolLM2-135M, decoding 64 tokens after a prompt of 32 under a plain generate(), and reading a prompt of 256 tokens.
The compiled models take turns. Each is checked against its own eager model, which is slow, and so is timed only once.
"""

import copy
import statistics
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from common import arguments, finish, private_caches
from torchao.prototype.quantization.int4 import PrototypeInt4WeightOnlyConfig
from torchao.quantization import Int8DynamicActivationInt8WeightConfig, Int8WeightOnlyConfig, quantize_

from magi_compiler import explain, magi_compile
from magi_compiler.demo import workloads

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
NEW_TOKENS, ROUNDS = 64, 5
FLOAT32, INT8, INT4, DYNAMIC = "float32", "int8 weights", "int4 weights", "int8 weights and activations"
CONFIGS = {  # left to themselves, these would lower the precision of float32 products in the whole process
    INT8: Int8WeightOnlyConfig(set_inductor_config=False),
    INT4: PrototypeInt4WeightOnlyConfig(group_size=64, set_inductor_config=False),
    DYNAMIC: Int8DynamicActivationInt8WeightConfig(set_inductor_config=False),
}


class Run(NamedTuple):
    logits: torch.Tensor
    tokens_per_s: float


class Clock(list[float]):
    """A streamer. It is handed the prompt first, and then each token."""

    def put(self, tokens: torch.Tensor) -> None:
        self.append(time.perf_counter())

    def end(self) -> None:
        pass


def decode(model: Any, prompt: torch.Tensor) -> Run:
    clock, lengths = Clock(), {"min_new_tokens": NEW_TOKENS, "max_new_tokens": NEW_TOKENS}
    found = model.generate(
        prompt, do_sample=False, streamer=clock, output_logits=True, return_dict_in_generate=True, **lengths
    )
    return Run(torch.stack(found.logits), (NEW_TOKENS - 1) / (clock[-1] - clock[1]))


@torch.no_grad()
def prefill(model: Any, prompt: torch.Tensor) -> Run:
    started = time.perf_counter()
    logits = model(input_ids=prompt, use_cache=False).logits
    return Run(logits, prompt.shape[1] / (time.perf_counter() - started))


class Workload(NamedTuple):
    run: Callable[[Any, torch.Tensor], Run]
    prompt_length: int
    kinds: tuple[str, ...]  # float32 comes first


WORKLOADS = {
    "decode": Workload(decode, 32, (FLOAT32, INT8, INT4)),
    "smol-256": Workload(prefill, 256, (FLOAT32, INT8, DYNAMIC)),
}


def distance(found: Run, expected: Run) -> float:
    return ((found.logits - expected.logits).norm() / expected.logits.norm()).item()


def check(kind: str, found: Run, eager: dict[str, Run]) -> None:
    """Where activations are rounded, a last bit can move one by a whole step, and the next layers amplify that.

    Such a model is only required to be nearer to its eager self than quantising it left that to float32.
    """
    limit = distance(eager[kind], eager[FLOAT32]) if kind == DYNAMIC else 1e-4
    assert distance(found, eager[kind]) < limit, f"{kind} is {distance(found, eager[kind]):.2g} from eager"


def measure(workload: Workload) -> dict[str, dict[str, float]]:
    original = workloads.pretrained(MODEL).model
    prompt = torch.randint(original.config.vocab_size, (1, workload.prompt_length))
    models, eager = {kind: copy.deepcopy(original) for kind in workload.kinds}, {}
    for kind, model in models.items():
        if kind != FLOAT32:
            quantize_(model, CONFIGS[kind])
        eager[kind] = workload.run(model, prompt)
        check(kind, workload.run(magi_compile(model), prompt), eager)
    rounds = [{kind: workload.run(model, prompt).tokens_per_s for kind, model in models.items()} for _ in range(ROUNDS)]
    assert not any(explain(model).eager_calls for model in models.values())
    return {
        kind: {
            "eager_tokens_per_s": eager[kind].tokens_per_s,
            "tokens_per_s": statistics.median(each[kind] for each in rounds),
            "against_our_float32": statistics.median(each[kind] / each[FLOAT32] for each in rounds),
        }
        for kind in models
    }


if __name__ == "__main__":
    given = arguments(__doc__, list(WORKLOADS))
    with private_caches():
        finish({name: measure(WORKLOADS[name]) for name in given.names}, given.json)
