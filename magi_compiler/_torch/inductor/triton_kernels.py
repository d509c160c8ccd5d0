"""Reading what Inductor compiled for a GPU: the cubin of each candidate for a kernel, and how it is launched."""

import hashlib
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import torch
from torch._inductor.async_compile import AsyncCompile
from torch._inductor.codecache import PyCodeCache
from torch._inductor.runtime import triton_heuristics
from torch._inductor.runtime.runtime_utils import triton_cache_dir, triton_hash_to_path_key

from magi_compiler._torch.cuda_launch import Candidate, KernelCandidates
from magi_compiler._torch.names import word_in
from magi_compiler._torch.patches import SPEED, Patches, Switch, Wrap, repair

_HEURISTICS = triton_heuristics.__name__
# With any of these, Inductor compiles further candidates as the kernel runs, or prepares its arguments.
_NEEDS_INDUCTOR = (
    word_in(_HEURISTICS, "coordinate_descent_tuning"),
    word_in(_HEURISTICS, "combo_tuning_groups", since=(2, 14)),
    word_in(_HEURISTICS, "host_tma_descriptor_args", since=(2, 14)),
)
_IS_USERS = word_in("torch._inductor.codegen.wrapper", "@triton_heuristics.user_autotune(")


@repair(SPEED, "test_a_users_autotuned_kernels_write_once_and_restart_lightly_with_compile_workers_up")
def compiling_users_kernels_here() -> Patches:
    """Keep a user's Triton kernels from Inductor's compile workers.

    A worker is not told of `static_launch_user_defined_triton_kernels`, so its result could only be launched through
    Triton.
    """
    pool = Switch()

    def triton(original: Any, compiler: Any, kernel_name: str, source_code: str, *args: Any, **kwargs: Any) -> Any:
        with pool.set_to(lambda *_: False) if _IS_USERS in source_code else nullcontext():
            return original(compiler, kernel_name, source_code, *args, **kwargs)

    yield Wrap(AsyncCompile, "use_process_pool", pool)
    yield Wrap(AsyncCompile, "triton", triton)


def kernels_of(graph: Any, cubins: dict[str, bytes]) -> dict[str, KernelCandidates] | None:
    """The graph's Triton kernels by name, or None if one can be launched only by Inductor or by Triton.

    Their cubins are added to `cubins`. Call it while Triton's cache is still the one that the graph was compiled in.
    """
    module = next(each for each in reversed(PyCodeCache.modules) if each.key == graph.cache_key)
    tuners = {name: each for name, each in vars(module).items() if isinstance(each, triton_heuristics.CachingAutotuner)}
    if torch.version.hip or not all(map(_is_static, tuners.values())):
        return None
    return {name: _kernel(each, cubins) for name, each in tuners.items()}


def _is_static(tuner: Any) -> bool:
    results = tuner.compile_results
    return (
        bool(tuner.launchers)
        and not any(map(tuner.inductor_meta.get, _NEEDS_INDUCTOR))
        and all(isinstance(each, triton_heuristics.StaticTritonCompileResult) for each in results)
        and not any(getattr(each.kernel, "_has_tensordesc", False) for each in results)
    )


def _kernel(tuner: Any, cubins: dict[str, bytes]) -> KernelCandidates:
    """Collect an autotuner's candidates, except those with no launcher: they exceed the registers or shared memory."""
    results = [each for each in tuner.compile_results if any(x.config is each.config for x in tuner.launchers)]
    written = [number for number, name in enumerate(_parameters(results[0])[0]) if name in tuner.mutated_arg_names]
    is_users = tuner.heuristic_type is triton_heuristics.HeuristicType.USER_AUTOTUNE
    return KernelCandidates([_candidate(each, cubins) for each in results], None if is_users else written)


def _parameters(result: Any) -> tuple[list[str], list[str]]:
    """The names of the parameters that generated code passes, and of those among them that were not compiled in."""
    kernel = result.kernel
    _, given, absent = result._get_arg_lists(kernel.arg_names, kernel.declared_constexprs)
    kept = [name for at, name in enumerate(kernel.arg_names) if at not in kernel.full_constexprs and name not in absent]
    return given, kept


def _candidate(result: Any, cubins: dict[str, bytes]) -> Candidate:
    kernel, config, (given, kept) = result.kernel, result.config, _parameters(result)
    grid = triton_heuristics.GridExpr.from_meta(result.inductor_meta, config)
    operands = ", ".join(map(str, [grid.x_grid, grid.y_grid, grid.z_grid, "stream", *kept]))
    lines = [f"def run({', '.join(given)}, stream):", *grid.prefix, f"__launch({operands})"]
    folder = Path(triton_cache_dir(result.compile_meta["device"]), triton_hash_to_path_key(kernel.hash))
    scratch = kernel.has_global_scratch + kernel.has_profile_scratch
    sizes = [f"{name}={value}" for name, value in config.kwargs.items()]
    cubin = (folder / f"{kernel.name}.cubin").read_bytes()
    cubins[file := f"cubin {hashlib.sha256(cubin).hexdigest()[:32]}"] = cubin
    return Candidate(
        " ".join([*sizes, f"warps={config.num_warps} stages={config.num_stages}"]),
        file,
        "\n    ".join(lines) + "\n",
        [kernel.name, kernel.num_warps, kernel.shared, kernel.arg_tys, scratch],
    )
