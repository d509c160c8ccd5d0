"""Where one steady call's time goes, by kind of work: python benchmarks/profile_call.py WORKLOAD..."""

import collections
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from typing import Any

import torch
from systems import load

from magi_compiler.backends.inductor import load_call
from magi_compiler.kernels import sites
from magi_compiler.ops import direct
from magi_compiler.runtime import dispatch

spent: collections.Counter[str] = collections.Counter()


def counted(kind: str, function: Callable[..., Any]) -> Callable[..., Any]:
    def call(*args: Any, **kwargs: Any) -> Any:
        started = time.perf_counter()
        result = function(*args, **kwargs)
        spent[kind] += time.perf_counter() - started
        return result

    return call


def instrument() -> None:
    """Each timer adds about 0.2 microseconds, which lands in the rest."""
    kernel, caller = load_call.kernel, direct.kernel_caller
    load_call.kernel = lambda key: counted("fused kernels", kernel(key))
    direct.kernel_caller = lambda *op: counted("attention", caller(*op))
    sites.LinearSite.run = counted("matrix products", sites.LinearSite.run)
    sites.ConvolutionSite.run = counted("matrix products", sites.ConvolutionSite.run)
    attention = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
    attention.default = counted("attention", attention.default)


def profile(name: str, cache: str) -> None:
    workload = load(name)
    model = workload.magi_compile(config_patch=lambda config: setattr(config, "cache_root_dir", cache))
    workload.run(model)
    samples = []
    for _ in range(30):
        spent.clear()
        counted("whole call", workload.run)(model)
        samples.append(dict(spent))
    parts = {kind: statistics.median(sample[kind] for sample in samples) for kind in samples[0]}
    whole = parts.pop("whole call")
    parts["guards, glue and allocation"] = whole - sum(parts.values())
    print(f"{name}: {whole * 1e3:.2f} ms; " + ", ".join(f"{kind} {part / whole:.0%}" for kind, part in parts.items()))


if __name__ == "__main__":
    with torch.no_grad(), tempfile.TemporaryDirectory() as folder:
        for workload_name in sys.argv[1:]:  # compiled first, as tracing must see torch's own ops
            compiled = load(workload_name)
            compiled.run(compiled.magi_compile(config_patch=lambda config: setattr(config, "cache_root_dir", folder)))
        instrument()
        print(f"Dispatcher: {'native' if dispatch.native() else 'Python'}")
        for workload_name in sys.argv[1:]:
            profile(workload_name, folder)
