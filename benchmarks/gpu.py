"""Start-up, each call and device memory on a CUDA device, for randomly initialised models in bfloat16.

The cold starts run side by side, each in a process with empty caches, so that all fit into a few minutes. The warm ones
then run one at a time, and also time the calls. Each result is written as it comes.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch
from common import Results, cache_variables, table, write_json
from decoding import NEW_TOKENS, Decoding
from systems import SYSTEMS as SHARED_SYSTEMS

from magi_compiler import explain
from magi_compiler.demo import dit
from magi_compiler.demo.run import relative_error, timed
from magi_compiler.demo.workloads import Workload

_CORES_FOR_A_START = 2
_MOST_ERROR = 0.1  # against eager in bfloat16, as a share of the largest result


def diffusion_transformer(is_tiny: bool) -> Workload:
    model = (dit.DiT(2, 32, 2) if is_tiny else dit.DiT(28, 1536, 12)).eval()  # 1.2 billion parameters
    return Workload(model, model.example(2, 8 if is_tiny else 1024), {"x": 1})


def llama(is_tiny: bool) -> Workload:
    import transformers

    names = ("num_hidden_layers", "hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads")
    sizes = dict(zip(names, (2, 32, 64, 2, 1) if is_tiny else (16, 2048, 8192, 32, 8), strict=True))
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=64 if is_tiny else 32000, **sizes))
    return Workload(model.eval(), {"input_ids": torch.randint(64, (1, 8 if is_tiny else 512))}, {"input_ids": 1})


def generation(is_tiny: bool) -> Workload:
    """With a static cache, and with transformers' own call of `torch.compile` turned off."""
    workload, options = llama(is_tiny), {"cache_implementation": "static", "disable_compile": True}
    options.update(output_logits=True, return_dict_in_generate=True)
    return Decoding(workload.model, workload.inputs, {}, options=options)


def reduce_overhead(workload: Workload) -> Any:
    """For decoding, that is what transformers does by itself."""
    if not isinstance(workload, Decoding):
        return SHARED_SYSTEMS["compile-graphs"](workload)
    workload.options["disable_compile"] = False
    return workload.model


def offloaded(workload: Workload) -> Any:
    workload.model.cpu()
    return workload.magi_compile(config_patch=lambda config: setattr(config.offload_config, "model_cpu_offload", True))


WORKLOADS = {"dit": diffusion_transformer, "llama": llama, "generation": generation}
SYSTEMS = {**SHARED_SYSTEMS, "compile-graphs": reduce_overhead, "magi-offload": offloaded}
COMPARED = ("magi", "compile", "eager", "magi-graphs", "compile-graphs")
RUNS = [*((workload, system) for workload in WORKLOADS for system in COMPARED), ("dit", "magi-offload")]


@torch.no_grad()
def measure(name: str, system: str, state: str, is_tiny: bool) -> dict[str, float]:
    torch.manual_seed(0)
    with torch.device("cuda"):
        workload = WORKLOADS[name](is_tiny).to("cuda", torch.bfloat16)
    expected = workload.run()
    (model, first), seconds = timed(lambda: (model := SYSTEMS[system](workload), workload.run(model)))
    row = {f"{state}_s": seconds}
    if isinstance(workload, Decoding):  # one token that rounds the other way changes all the later logits
        first, expected = first.logits[0], expected.logits[0]
    if (error := relative_error(first, expected)) > _MOST_ERROR:
        raise RuntimeError(f"The result is off by {error:.2g} of its largest value.")
    if state == "warm":
        del first, expected
        for _ in range(1 if is_tiny else 3):  # these capture graphs, and move offloaded weights
            workload.run(model)
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
        count = 1 if is_tiny else 3 if isinstance(workload, Decoding) else 15
        row["call_ms"] = statistics.median(timed(lambda: workload.run(model))[1] for _ in range(count)) * 1e3
        row["peak_mb"] = torch.cuda.max_memory_reserved() / 2**20  # which counts the pools of graphs
        if isinstance(workload, Decoding):
            row["tokens_per_s"] = NEW_TOKENS / row["call_ms"] * 1e3
    if system.startswith("magi"):
        row.update(
            {f"{state}_traces": float((report := explain(model)).traces), "eager_calls": float(report.eager_calls)}
        )
    return row


def in_child(name: str, system: str, state: str, is_tiny: bool, folder: Path) -> dict[str, Any]:
    command = [sys.executable, __file__, "--child", name, system, state, *["--tiny"] * is_tiny]
    environment = {**os.environ, **cache_variables(folder / f"{name}-{system}")}
    child = subprocess.run(command, env=environment, capture_output=True, text=True)
    if child.returncode:
        return {"failure": child.stderr[-1500:]}
    return json.loads(child.stdout.splitlines()[-1])  # type: ignore[no-any-return]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--tiny", action="store_true", help="a rehearsal, whose figures mean nothing")
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--json", type=Path, help="where to write the results")
    parser.add_argument("--child", nargs=3, help=argparse.SUPPRESS)
    given = parser.parse_args()
    if given.child:
        print(json.dumps(measure(*given.child, given.tiny)))
        return 0
    runs = [run for run in RUNS if run[0] in given.workloads]
    results: Results = {name: {} for name in given.workloads}

    def note(name: str, system: str, row: dict[str, Any]) -> None:
        results[name].setdefault(system, {}).update(row)
        print(name, system, row, flush=True)
        write_json(results, given.json)

    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(os.cpu_count() // _CORES_FOR_A_START or 1) as pool:
        cold = [run for run in runs if run[1] != "eager"]
        for run, row in zip(
            cold, pool.map(lambda run: in_child(*run, "cold", given.tiny, Path(folder)), cold), strict=True
        ):
            note(*run, row)
        for run in runs:
            note(*run, in_child(*run, "warm", given.tiny, Path(folder)))
    print(table(results))
    ours = (row for systems in results.values() for system, row in systems.items() if system.startswith("magi"))
    return int(any("failure" in row or row["eager_calls"] or row["warm_traces"] for row in ours))


if __name__ == "__main__":
    sys.exit(main())
