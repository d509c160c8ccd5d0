"""What a call costs on a CUDA device apart from the GPU's own time: launches, bytes moved, the host's time and memory.

    python tests/cuda_stand_in benchmarks/gpu_costs.py

The workloads are those of gpu.py in small sizes, and a training step of its dit. It needs the stand-in, whose launches
can do nothing. Each system is first checked against eager.
"""

import argparse
import functools
import gc
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import training
from common import finish
from cuda_stand_in import driver, traffic
from systems import torch_compile
from torch import Tensor

from magi_compiler import explain, magi_compile
from magi_compiler.demo import workloads

DEPTH, TOKENS, STEPS = 4, 16, 4
SYSTEMS = ("compile", "magi", "magi-graphs")
_WARM_UP = 4  # calls, which compile, tune and capture
_MOST_ERROR = 0.05  # against eager in bfloat16, as a share of its norm


class Case:
    """A model on the GPU. `compiled` is the part of it that a compiler gets."""

    compiled: Any
    trains = False

    def use_torch(self) -> None:
        self.compiled.forward = torch.compile(self.compiled.forward)

    def use_ours(self, patch: Callable[[Any], None]) -> None:
        magi_compile(self.compiled, config_patch=patch)

    def run(self) -> Tensor:
        raise NotImplementedError


class Diffusion(Case):
    """Attention is an opaque op for each compiler, and the tokens are dynamic."""

    def __init__(self) -> None:
        self.workload = workloads.diffusion_transformer(DEPTH, 64, 2, TOKENS).to("cuda", torch.bfloat16)
        self.compiled = self.workload.model

    def use_torch(self) -> None:
        self.compiled = torch_compile(self.workload)

    def use_ours(self, patch: Callable[[Any], None]) -> None:
        self.workload.magi_compile(config_patch=patch)

    def run(self) -> Tensor:
        return self.workload.run(self.compiled)


class DiffusionTraining(Diffusion):
    trains = True

    def __init__(self) -> None:
        super().__init__()
        self.workload.model.use_attention(training.attention)

    def use_torch(self) -> None:
        self.compiled = training.with_torch(self.workload)

    def use_ours(self, patch: Callable[[Any], None]) -> None:
        magi_compile(self.compiled, dynamic_arg_dims=self.workload.dynamic, config_patch=patch)

    def run(self) -> Tensor:
        return _first_gradient(super().run(), self.workload.model)


def _first_gradient(output: Tensor, model: Any) -> Tensor:
    return torch.autograd.grad(output, list(model.parameters()), output.detach())[0]


def _llama(**options: Any) -> Any:
    import transformers

    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = transformers.LlamaConfig(vocab_size=128, num_hidden_layers=DEPTH, **sizes, **options)
    return transformers.LlamaForCausalLM(config).to("cuda", torch.bfloat16)


class Decoding(Case):
    """The model's calls in a plain `generate()`: a prompt and some steps, on the default KV cache.

    `generate()` itself cannot be timed here, since its stop check reads a result.
    """

    def __init__(self, batch: int) -> None:
        self.compiled, self._calls = _llama(eos_token_id=None, pad_token_id=0).eval(), []
        prompt = torch.randint(1, 128, (batch, TOKENS), device="cuda")
        with self.compiled.register_forward_pre_hook(lambda _, __, given: self._calls.append(given), with_kwargs=True):
            self.compiled.generate(prompt, attention_mask=torch.ones_like(prompt), max_new_tokens=1 + STEPS)

    def run(self) -> Tensor:
        cache = type(self._calls[0]["past_key_values"])(config=self.compiled.config)
        for given in self._calls:
            output = self.compiled(**{**given, "past_key_values": cache})
        return output.logits


class FineTuning(Case):
    """Forward and backward of a loss on two texts, of which one is padded."""

    trains = True

    def __init__(self) -> None:
        self.compiled = _llama(use_cache=False).train()
        is_text = (torch.arange(2 * TOKENS) < torch.tensor([[2 * TOKENS], [TOKENS + 4]])).cuda()
        ids = torch.randint(128, is_text.shape, device="cuda")
        self._inputs = {"input_ids": ids, "attention_mask": is_text.long(), "labels": ids.where(is_text, -100)}

    def run(self) -> Tensor:
        return _first_gradient(self.compiled(**self._inputs).loss, self.compiled)


class VideoDecoding(Case):
    """Wan's autoencoder, on three latents."""

    def __init__(self) -> None:
        import diffusers

        sizes = {"base_dim": 8, "dim_mult": [2, 2], "num_res_blocks": 0, "temperal_downsample": [True]}
        self._model = diffusers.AutoencoderKLWan(**sizes).eval().cuda().bfloat16()
        self._latents = torch.randn(1, 16, 3, 4, 6, device="cuda", dtype=torch.bfloat16)
        self.compiled = self._model.decoder

    def run(self) -> Tensor:
        return self._model.decode(self._latents).sample


WORKLOADS: dict[str, Callable[[], Case]] = {
    "dit": Diffusion,
    "decode-1": functools.partial(Decoding, 1),
    "decode-4": functools.partial(Decoding, 4),
    "video-vae": VideoDecoding,
    "fine-tune": FineTuning,
    "dit-training": DiffusionTraining,
}


def prepared(name: str, system: str) -> tuple[Callable[[], Tensor], dict[str, float]] | None:
    """The call on that system, after its warm-up, and its counts. None if the system does not apply."""
    torch.manual_seed(0)
    if (case := WORKLOADS[name]()).trains and system == "magi-graphs":
        return None
    call = torch.set_grad_enabled(case.trains)(case.run)
    expected = call().float()
    if system == "compile":
        torch.compiler.reset()
        case.use_torch()
    else:
        case.use_ours(lambda config: setattr(config, "cudagraph_mode", "AUTO" if system == "magi-graphs" else "NONE"))
    for _ in range(_WARM_UP):
        if not (error := float((call() - expected).norm() / expected.norm())) <= _MOST_ERROR:
            raise RuntimeError(f"{system}'s result for {name} is off by {error:.2g} of its norm.")
    if system != "compile" and ((report := explain(case.compiled)).eager_calls or report.notes):
        raise RuntimeError(str(report))
    return call, counts_of(call)


def counts_of(call: Callable[[], Tensor]) -> dict[str, float]:
    """Bytes and memory are left out where graphs are replayed, whose pools and kernels these counts miss."""
    gc.collect()
    torch.cuda.reset_peak_memory_stats()
    driver.counts.clear()
    launched, held = driver.counter("launches"), torch.cuda.memory_allocated()
    with traffic.counting() as moved:
        call()
    launches = driver.counter("launches") - launched + driver.counts["aten"] + driver.counts["copies"]
    if driver.counts["replays"]:
        return {"launches": float(launches), "replays": float(driver.counts["replays"])}
    peak = torch.cuda.max_memory_allocated() - held
    return {"launches": float(launches), "moved_kb": sum(moved) / 1024, "peak_kb": peak / 1024}


def measure(name: str, systems: list[str], turns: int) -> dict[str, dict[str, float]]:
    ready = {system: found for system in systems if (found := prepared(name, system))}
    seconds: dict[str, list[float]] = {system: [] for system in ready}
    with driver.idle():
        for _ in range(turns):
            for system, (call, _) in ready.items():
                call()
                started = time.process_time()  # backward has a thread of its own
                call()
                seconds[system].append(time.process_time() - started)
    return {system: {**row, "host_us": statistics.median(seconds[system]) * 1e6} for system, (_, row) in ready.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--systems", nargs="+", choices=SYSTEMS, default=list(SYSTEMS))
    parser.add_argument("--turns", type=int, default=40)
    parser.add_argument("--json", type=Path)
    given = parser.parse_args()
    finish({name: measure(name, given.systems, given.turns) for name in given.workloads}, given.json)


if __name__ == "__main__":
    main()
