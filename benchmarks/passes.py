"""Each pass's gain, as the time of a call without it over the time with it: python benchmarks/passes.py WORKLOAD..."""

import argparse
import functools
from collections.abc import Callable
from typing import Any

import torch
from common import private_caches
from reference import reference_for
from systems import load
from turns import median_seconds

from magi_compiler import CompileConfig
from magi_compiler.passes.manager import BUILT_IN

PASSES = [each.name for each in BUILT_IN]


def call_without(name: str, skipped: str | None, frozen: bool, check: Callable[[torch.Tensor], float]) -> Any:
    def patch(config: CompileConfig) -> None:
        config.frozen_weights = frozen
        if skipped is not None:
            config.pass_config.skip_passes = [skipped]

    workload = load(name)
    model = workload.magi_compile(config_patch=patch)
    check(workload.run(model))
    return functools.partial(workload.run, model)


def gains(name: str, passes: list[str], frozen: bool) -> dict[str, float]:
    check = reference_for(load(name)).check
    seconds = median_seconds({skipped: call_without(name, skipped, frozen, check) for skipped in (None, *passes)})
    return {skipped: seconds[skipped] / seconds[None] for skipped in passes}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="+", metavar="WORKLOAD")
    parser.add_argument("--passes", nargs="+", default=PASSES, choices=PASSES, help="each costs one more compile")
    parser.add_argument("--frozen", action="store_true", help="set frozen_weights")
    options = parser.parse_args()
    for workload_name in options.workloads:
        with torch.no_grad(), private_caches():
            found = gains(workload_name, options.passes, options.frozen)
        print(workload_name, ", ".join(f"{name} {gain:.2f}x" for name, gain in found.items()), flush=True)
