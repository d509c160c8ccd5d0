"""What a call costs on a CUDA device apart from the GPU's own time: launches, bytes moved, the host's time and memory.

    python tests/cuda_stand_in benchmarks/gpu_costs.py

It needs the stand-in, whose launches can do nothing. Each system is first checked against eager.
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

from magi_compiler import explain, magi_compile
from magi_compiler.demo import workloads
from magi_compiler.demo.workloads import Workload

DEPTH = 6


def llama() -> Workload:
    import transformers

    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = transformers.LlamaConfig(vocab_size=128, num_hidden_layers=DEPTH, use_cache=False, **sizes)
    inputs = {"input_ids": torch.randint(128, (1, 16))}
    return Workload(transformers.LlamaForCausalLM(config).eval(), inputs, {"input_ids": 1})


def dit() -> Workload:
    return workloads.diffusion_transformer(depth=DEPTH, width=64, heads=2, tokens=16)


def ours(mode: str) -> Callable[[Workload], Any]:
    return lambda workload: workload.magi_compile(config_patch=lambda config: setattr(config, "cudagraph_mode", mode))


def dit_for_training() -> Workload:
    (workload := dit()).model.use_attention(training.attention)
    return workload


def llama_for_training() -> Workload:
    """With a loss on two texts, of which one is padded."""
    is_text = torch.arange(32) < torch.tensor([[32], [20]])
    model, ids = llama().model.train(), torch.randint(128, (2, 32))
    return Workload(model, {"input_ids": ids, "attention_mask": is_text.long(), "labels": ids.where(is_text, -100)}, {})


WORKLOADS = {"dit": dit, "llama": llama, "dit-training": dit_for_training, "llama-training": llama_for_training}
DTYPES = {"llama-training": torch.bfloat16}
SYSTEMS: dict[str, Callable[[Workload], Any]] = {
    "compile": torch_compile,
    "compile-graphs": functools.partial(torch_compile, mode="reduce-overhead"),
    "magi": ours("NONE"),
    "magi-piecewise": ours("PIECEWISE"),
    "magi-full": ours("FULL"),
}


# These keep the attention op that has a backward.
TRAINING_SYSTEMS: dict[str, Callable[[Workload], Any]] = {
    "compile": training.with_torch,
    "magi": lambda workload: magi_compile(workload.model, dynamic_arg_dims=workload.dynamic),
}


def systems_for(name: str) -> dict[str, Callable[[Workload], Any]]:
    return TRAINING_SYSTEMS if name.endswith("training") else SYSTEMS


def step(workload: Workload, model: Any, trains: bool) -> torch.Tensor:
    with torch.set_grad_enabled(trains):
        output = workload.run(model)
    if not trains:
        return output
    return torch.autograd.grad(output, list(workload.model.parameters()), output.detach())[0]


def held_bytes() -> tuple[int, int]:
    """In the allocator's own pools and in those of graphs. A graph holds its whole peak from its capture on."""
    gc.collect()
    return torch.cuda.memory_allocated(), torch.cuda.max_memory_allocated()


def prepared(name: str, system: str) -> tuple[Callable[[], Any], dict[str, Any]]:
    workload, trains = WORKLOADS[name]().to("cuda", DTYPES.get(name, torch.float32)), name.endswith("training")
    expected = step(workload, None, trains)
    tolerance = 0.05 * expected.abs().max().item() if name in DTYPES else 1e-3
    call = functools.partial(step, workload, model := systems_for(name)[system](workload), trains)
    call()  # it compiles and tunes
    before = held_bytes()[0]
    torch.cuda.reset_peak_memory_stats()
    for _ in range(3):  # these capture
        torch.testing.assert_close(call(), expected, rtol=1e-3, atol=tolerance)
    peak = held_bytes()[1] - before
    driver.counts.clear()
    launched = driver.counter("launches")
    with traffic.counting() as moved:
        call()
    if system.startswith("magi") and (explain(model).eager_calls or explain(model).notes):
        raise RuntimeError(str(explain(model)))
    launches = driver.counter("launches") - launched + driver.counts["aten"] + driver.counts["copies"]
    row = {"launches": float(launches), "replays": float(driver.counts["replays"]), "peak_kb": peak / 1024}
    return call, row if row["replays"] else {**row, "moved_kb": sum(moved) / 1024}


def measure(name: str, turns: int) -> dict[str, dict[str, Any]]:
    systems = list(systems_for(name))
    calls, rows = {}, {}
    for system in systems:
        calls[system], rows[system] = prepared(name, system)
    seconds: dict[str, list[float]] = {system: [] for system in systems}
    with driver.idle():
        for _ in range(turns):
            for system, call in calls.items():
                call()
                started = time.process_time()  # backward has a thread of its own
                call()
                seconds[system].append(time.process_time() - started)
    return {system: {**row, "host_us": statistics.median(seconds[system]) * 1e6} for system, row in rows.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--turns", type=int, default=100)
    parser.add_argument("--json", type=Path)
    given = parser.parse_args()
    finish({name: measure(name, given.turns) for name in given.workloads}, given.json)


if __name__ == "__main__":
    main()
