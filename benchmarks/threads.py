"""Each call of three CPU workloads on 1 to 16 threads, beside eager. The models are random, so it needs no network.

Each model is compiled once, and checked against eager on each number of threads.
"""

import argparse
import copy
import functools
import json
from collections.abc import Callable
from pathlib import Path

import torch
from common import Results, cpu_name, private_caches, table
from turns import median_seconds

from magi_compiler import explain, magi_compile
from magi_compiler.demo import workloads
from magi_compiler.demo.run import relative_error
from magi_compiler.demo.workloads import Workload

THREADS = (16, 8, 4, 2, 1)
_MOST_ERROR = 1e-3


def dit(is_tiny: bool) -> Workload:
    return workloads.diffusion_transformer(2, 32, 2, 8) if is_tiny else workloads.diffusion_transformer()


def one_token(is_tiny: bool) -> Workload:
    """A Llama of SmolLM2-135M's sizes. As in a step of decoding, each weight is read for one row."""
    import transformers

    names = ("num_hidden_layers", "hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads")
    sizes = dict(zip(names, (1, 32, 64, 2, 1) if is_tiny else (30, 576, 1536, 9, 3), strict=True))
    config = transformers.LlamaConfig(vocab_size=64 if is_tiny else 49152, use_cache=False, **sizes)
    return Workload(transformers.LlamaForCausalLM(config).eval(), {"input_ids": torch.tensor([[5]])}, {})


def vae(is_tiny: bool) -> Workload:
    """Stable Diffusion's decoder, for 128 x 128 pixels."""
    from diffusers.models.autoencoders.vae import Decoder

    channels = (32,) if is_tiny else (128, 256, 512, 512)
    model = Decoder(4, 3, ("UpDecoderBlock2D",) * len(channels), channels, layers_per_block=1 if is_tiny else 2)
    return Workload(model.eval(), {"sample": torch.randn(1, 4, 16, 16)}, {})


WORKLOADS: dict[str, Callable[[bool], Workload]] = {"dit": dit, "one-token": one_token, "vae": vae}


def measure(workload: Workload, eager: torch.nn.Module, threads: int, is_tiny: bool) -> dict[str, float]:
    torch.set_num_threads(threads)
    error = relative_error(workload.run(), workload.run(eager))  # this call also chooses the kernels
    calls = {"eager": functools.partial(workload.run, eager), "magi": workload.run}
    seconds = median_seconds(calls, turns=1 if is_tiny else 3, seconds=0 if is_tiny else 2)
    row = {f"{system}_ms": each * 1e3 for system, each in seconds.items()}
    return {**row, "error": error, "eager_calls": float(explain(workload.model).eager_calls)}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--tiny", action="store_true", help="a rehearsal, whose times mean nothing")
    parser.add_argument("--results", type=Path, help="a file to which each result is added, as a line of JSON")
    given = parser.parse_args()
    results: Results = {name: {} for name in WORKLOADS}
    print(cpu_name())
    for name, build in WORKLOADS.items():
        torch.manual_seed(0)
        workload = build(given.tiny)
        eager = copy.deepcopy(workload.model)
        magi_compile(workload.model)
        for threads in THREADS:
            results[name][f"{threads} threads"] = row = measure(workload, eager, threads, given.tiny)
            print(line := json.dumps({"workload": name, "threads": threads, **row}), flush=True)
            if given.results:
                with given.results.open("a") as file:
                    print(line, file=file)
    print(table(results))
    rows = [row for each in results.values() for row in each.values()]
    return int(not all(row["error"] <= _MOST_ERROR and not row["eager_calls"] for row in rows))


if __name__ == "__main__":
    with torch.no_grad(), private_caches():
        raise SystemExit(main())
