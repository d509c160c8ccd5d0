"""One measurement, in a process of its own. `run.py` starts it and reads the last line, which is JSON."""

import collections
import functools
import json
import resource
import sys
from typing import Any

import torch
from systems import SYSTEMS, load

from magi_compiler.demo.run import interleaved_medians, relative_error, timed
from magi_compiler.demo.workloads import Workload


def start(workload_name: str, system: str) -> dict[str, Any]:
    """The time to the first result: importing the compiler, registering ops, decorating and calling."""
    workload = load(workload_name)

    def first() -> Any:
        model = SYSTEMS[system](workload)
        return None if model is None else (model, workload.run(model))

    made, seconds = timed(first)
    if made is None:
        return {}
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)
    found = {"seconds": seconds, "peak_mb": peak, "error": _checked_error(workload_name, system, made[1])}
    if system.startswith("magi"):
        from magi_compiler import explain

        report = explain(made[0])
        assert report.eager_calls == 0
        found.update(traces=report.traces, piece_compiles=report.piece_compiles, stages=report.seconds)
    return found


@functools.cache
def _reference(workload_name: str) -> tuple[torch.Tensor, float]:
    """What to compare with, and the error allowed. Low precision is judged by float64, beside eager's own error."""
    workload = load(workload_name)
    eager = workload.run()
    if eager.dtype == torch.float32:
        return eager, 1e-4
    exact = workload.to(eager.device.type, torch.float64).run()
    return exact, 2 * relative_error(eager, exact)


def _checked_error(workload_name: str, system: str, output: torch.Tensor) -> float:
    expected, allowed = _reference(workload_name)
    error = relative_error(output, expected)
    if not error <= allowed:
        raise SystemExit(f"{system} on {workload_name} is off by {error:.1e}, and {allowed:.1e} is allowed")
    return error


def steady(workload_name: str, *systems: str) -> dict[str, Any]:
    calls, errors = {}, {}
    for system in systems:
        workload = load(workload_name)
        if (model := SYSTEMS[system](workload)) is not None:
            calls[system] = functools.partial(model, **workload.inputs)
            errors[system] = _checked_error(workload_name, system, workload.run(model))
    medians = interleaved_medians(calls, seconds=12)
    found = {
        system: {"steady_ms": seconds * 1e3, "steady": {"error": errors[system]}} for system, seconds in medians.items()
    }
    if (seconds := limit(load(workload_name))) > 0:
        found["limit"] = {"steady_ms": seconds * 1e3}
    return found


def limit(workload: Workload) -> float:
    """The model's linear layers alone, each shape at the best rate of any kernel here, with its weight in cache."""
    if not isinstance(workload.model, torch.nn.Module) or next(workload.model.parameters()).device.type != "cpu":
        return 0
    from magi_compiler.kernels import operations, registry

    counts: collections.Counter[Any] = collections.Counter()
    for module in workload.model.modules():
        if isinstance(module, torch.nn.Linear):
            module.register_forward_hook(lambda m, args, _: counts.update([(args[0][..., 0].numel(), *m.weight.shape)]))
    dtype = workload.run().dtype
    total = 0.0
    for (rows, n, k), count in counts.items():
        x, weight = torch.randn(rows, k, dtype=dtype), torch.randn(n, k, dtype=dtype)
        gemm, trials = operations.Gemm.of_linear(weight, None, "none"), []
        for kernel in registry.offered(gemm, _kernel_libraries()).values():
            forms = [weight] if kernel.pack is None else [weight, kernel.pack(weight)]
            trials += [functools.partial(kernel.bind(gemm), x, form, None) for form in forms]
        total += count * min(timed(trial)[1] for trial in trials for _ in range(30))
    return total


@functools.cache
def _kernel_libraries() -> Any:
    from magi_compiler._torch import inductor
    from magi_compiler.backends.inductor import load_call, toolchain
    from magi_compiler.kernels.operations import Gemm

    with inductor.settings({}, trust_cpu_flags=True):
        builds = toolchain.build_kernel_libraries(inductor.compiler_command(), Gemm)
    return {name: load_call.kernel_library(build.result()) for name, build in builds.items()}


if __name__ == "__main__":
    with torch.no_grad():
        print(json.dumps({"start": start, "steady": steady}[sys.argv[1]](*sys.argv[2:])))
