"""The pass manager: which passes run, in what order, and how they enter the cache key. It serves ours and users'.

To add a pass of ours, put a function `rewrite(graph, config)` in a file of this folder, and the file's name in
`BUILT_IN`. The file is imported only when the pass runs, so a warm start does not pay for it. A pass of the
stage "inference" gets a `Graph`, and only of a piece on one of its `devices`. Any other gets a `GraphModule`.
For `verify` to blame it, give it a switch in `PassConfig`, and list that in `verification/stages.py`.
"""

import importlib
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

from magi_compiler.config import CompileConfig
from magi_compiler.errors import CompileError, ConfigError, suggest
from magi_compiler.fingerprint.behaviour import behaviour

# The whole graph before it is cut; each piece; and each piece for inference, just before Inductor compiles it.
Stage = Literal["graph", "piece", "inference"]


class Pass(NamedTuple):
    """One row of the table of passes. A user's has its function, and one of ours is found by its name."""

    name: str
    stage: Stage
    function: Callable[[Any], Any] | None = None
    devices: tuple[str, ...] = ("cpu",)  # the types of device that a pass of the stage "inference" serves


# In the order in which they run. Those after `matrix_kernels` act on the GEMM nodes that it makes.
BUILT_IN = (
    Pass("quantised_weights", "graph"),
    Pass("expert_products", "graph"),
    Pass("shared_values", "graph"),
    Pass("needless_masks", "graph"),
    Pass("shared_masks", "graph"),
    Pass("in_place_appends", "graph"),
    Pass("padded_rows", "graph"),
    Pass("single_rows", "graph"),
    Pass("quantised_kernels", "inference"),
    Pass("fused_attention", "inference", devices=("cpu", "cuda")),
    Pass("convolution_kernels", "inference", devices=("cpu", "cuda")),
    Pass("group_norm_kernels", "inference", devices=("cpu", "cuda")),
    Pass("grouped_kernels", "inference"),
    Pass("matrix_kernels", "inference", devices=("cpu", "cuda")),
    Pass("row_mask_fusion", "inference"),
    Pass("activation_fusion", "inference", devices=("cpu", "cuda")),
    Pass("residual_fusion", "inference", devices=("cpu", "cuda")),
    Pass("horizontal_fusion", "inference", devices=("cpu", "cuda")),
    Pass("norm_fusion", "inference", devices=("cuda",)),
)
_passes: dict[str, Pass] = {}  # the registered ones


def register_pass(
    function: Callable[[Any], Any] | None = None, *, stage: Literal["graph", "piece"] = "piece", name: str | None = None
) -> Any:
    """Have `function(module)` rewrite each `torch.fx.GraphModule` in place, in every later trace. Also a decorator.

    Args:
        stage: "graph" for the whole graph before it is cut, or "piece" for each piece.
        name: for `pass_config.skip_passes` and the report. The default is the function's. A name that is registered
            again keeps its place in the order.
    """
    if stage not in ("graph", "piece"):
        raise ConfigError(f"A pass's stage cannot be {stage!r}. Give 'graph' (before the split) or 'piece'.")
    if function is None:
        return lambda function: register_pass(function, stage=stage, name=name)
    if not callable(function):
        raise ConfigError(
            f"register_pass was given {function!r}. Give a function of a GraphModule; name it with name=."
        )
    name = name or getattr(function, "__name__", type(function).__name__)
    _passes[name] = Pass(name, stage, function)
    return function


def unregister_pass(name: str) -> None:
    _require(name, list(_passes))
    del _passes[name]


def _require(name: str, known: list[str]) -> None:
    if name not in known:
        raise ConfigError(f"There is no pass {name!r}.{suggest(name, known)} Passes: {', '.join(known) or 'none'}.")


def active(config: CompileConfig, stage: Stage | None = None) -> list[Pass]:
    """The passes that these settings leave on. Those of one stage are in the order in which they run."""
    table = [*_passes.values(), *BUILT_IN]
    for name in config.pass_config.skip_passes:
        _require(name, [each.name for each in table])
    return [each for each in table if stage in (None, each.stage) and _is_on(each, config)]


def _is_on(each: Pass, config: CompileConfig) -> bool:
    """Whether a pass is enabled. `skip_passes` turns off any, and a `pass_config` field of its name one of ours."""
    is_skipped = each.name in config.pass_config.skip_passes
    if each.function is not None:
        return not is_skipped
    is_shadowed = each.name in _passes  # the name in skip_passes then means the user's pass
    return getattr(config.pass_config, each.name, True) and (is_shadowed or not is_skipped)


def _is_active(config: CompileConfig, name: str) -> bool:
    """Whether our pass of this name is on."""
    return any(each.name == name and each.function is None for each in active(config))


def tunes_kernels(config: CompileConfig) -> bool:
    """Whether `matrix_kernels` is on, which also governs the call sites of convolutions and of training."""
    return _is_active(config, "matrix_kernels")


def has_site_pass(config: CompileConfig, name: str) -> bool:
    """Whether this pass of ours will make call sites in inference pieces, which a pass on the graph may count on."""
    return config.backend == "inductor" and tunes_kernels(config) and _is_active(config, name)


def keeps_channels_last(config: CompileConfig) -> bool:
    """Whether images cross cuts with their channels last, which pays only where `convolution_kernels` runs."""
    return config.pass_config.channels_last and has_site_pass(config, "convolution_kernels")


def fuses_attention(config: CompileConfig) -> bool:
    """Whether `fused_attention` is on, which also governs attention that needs no pass, such as inside an op."""
    return _is_active(config, "fused_attention")


def appends_in_place(config: CompileConfig) -> bool:
    """Whether `in_place_appends` is on, which needs a trace in which the cache's strides are dynamic."""
    return _is_active(config, "in_place_appends")


def ingredients(config: CompileConfig) -> dict[str, str]:
    """The active passes, as ingredients of the cache key. The package's digest already covers our passes' code."""
    found = {}
    for number, (name, stage, function, _) in enumerate(active(config), 1):
        if function is None:
            found[f"pass {name}, built in"] = "on"
        else:
            found[f"pass {name}"] = f"{stage} pass {number} #{behaviour(function)[:12]}"
    return found


def run(config: CompileConfig, stage: Stage, subject: Any, device: str = "cpu") -> None:
    """Run the stage's passes on a `GraphModule`, or at the stage "inference" on the bare `Graph` of a piece."""
    for name, _, function, devices in active(config, stage):
        if device not in devices:
            continue
        try:
            if function is None:
                importlib.import_module(f"{__package__}.{name}").rewrite(subject, config)
            else:
                _run_checked(function, subject)
        except Exception as error:  # it may be the user's code
            remedy = "Report this" if function is None else "Fix it"
            raise CompileError(
                f"The pass {name} failed: {type(error).__name__}: {error}\n{remedy}, or list it in skip_passes."
            ) from error


def _run_checked(function: Callable[[Any], Any], module: Any) -> None:
    from magi_compiler.passes.fake_values import rewritten

    with rewritten(module):
        if (result := function(module)) is not None and result is not module and hasattr(result, "graph"):
            raise TypeError("it returned another module, but must change the one that it is given")
