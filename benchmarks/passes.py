"""Each pass's gain, as the time of a call without it over the time with it: python benchmarks/passes.py WORKLOAD..."""

import functools
import sys
import tempfile
from typing import Any

import torch
from systems import load

from magi_compiler import CompileConfig
from magi_compiler.demo.run import interleaved_medians, relative_error
from magi_compiler.passes.manager import BUILT_IN

PASSES = [each.name for each in BUILT_IN]


def call_without(name: str, switch: str | None, cache: str) -> Any:
    def patch(config: CompileConfig) -> None:
        config.cache_root_dir, config.frozen_weights = cache, True  # horizontal_fusion acts only on frozen weights
        if switch is not None:
            config.pass_config.skip_passes = [switch]

    workload = load(name)
    expected = workload.run()
    model = workload.magi_compile(config_patch=patch)
    assert relative_error(workload.run(model), expected) < 1e-4
    return functools.partial(model, **workload.inputs)


if __name__ == "__main__":
    for workload_name in sys.argv[1:]:
        with torch.no_grad(), tempfile.TemporaryDirectory() as folder:
            calls = {switch: call_without(workload_name, switch, folder) for switch in (None, *PASSES)}
            seconds = interleaved_medians(calls, seconds=8)
        print(
            workload_name,
            ", ".join(f"{switch} {seconds[switch] / seconds[None]:.2f}x" for switch in PASSES),
        )
