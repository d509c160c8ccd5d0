"""The first result from an empty cache with compile_on_miss="background", against one eager call plus our import.

Each figure is the median of three new processes, and each output is checked against eager's. Run nothing beside it.

eager s     the first call of the model as it is
import s    importing magi_compile
first s     that import, registering ops, decorating, and the first call, which starts the worker
ratio       first / (eager + import)
compiled s  from the start until the workers have ended, with no calls meanwhile (one process)
pick up s   the call after that, which loads the program and chooses its kernels (one process)
"""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from common import arguments, cache_variables, finish

WORKLOADS = ["dit", "smol", "minilm", "vit", "thin", "decode"]
PROCESSES = 3
Row = dict[str, float]


def measure(name: str, part: str) -> Row:
    """In a process of its own. The part is "eager", "first", or "all", which also waits for the compile."""
    import torch
    from reference import reference_for
    from systems import load

    from magi_compiler.demo.run import timed

    torch.set_grad_enabled(False)
    workload = load(name)
    if part == "eager":
        return {"eager_s": timed(workload.run)[1]}
    started = time.perf_counter()
    from magi_compiler import magi_compile  # noqa: F401

    row = {"import_s": time.perf_counter() - started}
    model = workload.magi_compile(config_patch=lambda config: setattr(config, "compile_on_miss", "background"))
    outputs = [timed(lambda: workload.run(model))[0]]
    row["first_s"] = time.perf_counter() - started
    if part == "all":
        from magi_compiler import explain, wait_for_compiles

        wait_for_compiles()
        row["compiled_s"], before = time.perf_counter() - started, explain(model)
        output, row["pick_up_s"] = timed(lambda: workload.run(model))
        outputs.append(output)
        if (after := explain(model)).traces or after.eager_calls != before.eager_calls:
            raise RuntimeError(f"The call did not run what a worker had compiled.\n{after}")
    reference = reference_for(load(name))
    for output in outputs:
        reference.check(output)
    return row


def in_new_process(name: str, part: str) -> Row:
    with tempfile.TemporaryDirectory() as folder:
        environment = {**os.environ, **cache_variables(Path(folder)), "TMPDIR": folder}
        command = [sys.executable, __file__, "--measure", name, part]
        child = subprocess.run(command, env=environment, capture_output=True, text=True)
    if child.returncode:
        sys.exit(f"{name} failed:\n{child.stderr[-3000:]}")
    return json.loads(child.stdout.splitlines()[-1])


def benchmark(name: str) -> Row:
    runs = [in_new_process(name, part) for part in ["eager", "first"] * (PROCESSES - 1) + ["eager", "all"]]
    columns = ["eager_s", "import_s", "first_s", "compiled_s", "pick_up_s"]
    row = {column: statistics.median(run[column] for run in runs if column in run) for column in columns}
    return row | {"ratio": row["first_s"] / (row["eager_s"] + row["import_s"])}


if __name__ == "__main__":
    if sys.argv[1:2] == ["--measure"]:
        print(json.dumps(measure(*sys.argv[2:])))
    else:
        options = arguments(__doc__, WORKLOADS)
        finish({name: {"background": benchmark(name)} for name in options.names}, options.json)
