"""Translating the keywords of `torch.compile` into our settings."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from magi_compiler.config import CompileConfig, CudaGraphMode

# For each mode, whether it captures CUDA graphs, and the mode that has its other settings.
MODES = {
    "default": (False, None),
    "lite": (False, "lite"),
    "reduce-overhead": (True, None),
    "max-autotune": (True, "max-autotune-no-cudagraphs"),
    "max-autotune-no-cudagraphs": (False, "max-autotune-no-cudagraphs"),
}
_CUDA_GRAPHS, _FREEZING = "triton.cudagraphs", "freezing"
_GUARD_FILTER = "guard_filter_fn"  # it drops guards to save time, and ours are all kept


def inductor_options(options: Mapping[str, Any] | None) -> dict[str, Any]:
    """The options that go to Inductor, as opposed to those that we implement ourselves."""
    return {
        name: value for name, value in (options or {}).items() if name not in (_CUDA_GRAPHS, _FREEZING, _GUARD_FILTER)
    }


@dataclasses.dataclass(frozen=True)
class Keywords:
    """A `config_patch` that applies the keywords of `torch.compile`. Those left at their defaults change no setting."""

    fullgraph: bool
    backend: str
    mode: str
    options: dict[str, Any]
    recompile_limit: int | None

    def __call__(self, config: CompileConfig) -> CompileConfig:
        has_graphs, mode = MODES[self.mode]
        config.fullgraph = self.fullgraph or bool(config.fullgraph)
        if config.offload_config.model_cpu_offload:  # it needs one graph, and weights that move cannot be replayed
            config.fullgraph = True
        elif self.options.get(_CUDA_GRAPHS, has_graphs) and config.cudagraph_mode is CudaGraphMode.NONE:
            config.cudagraph_mode = CudaGraphMode.AUTO
        if self.backend != "inductor":
            config.backend = self.backend
        if chosen := mode or inductor_options(self.options):
            known = config.inductor_options
            config.inductor_options = (
                {**known, **chosen} if isinstance(known, dict) and isinstance(chosen, dict) else chosen
            )
        if self.options.get(_FREEZING):
            config.frozen_weights = True
        if self.recompile_limit is not None:
            config.max_variants = self.recompile_limit
        return config


def advice_for(keyword: str, value: Any) -> str | None:
    """Advice on what replaces a keyword of `torch.compile` in `magi_compile`. None if torch has no such keyword."""
    if keyword == "mode":
        has_graphs, mode = MODES.get(value, (False, None)) if isinstance(value, str) else (False, None)
        settings = [f"inductor_options={mode!r}"] if mode else []
        if has_graphs:
            settings.append("cudagraph_mode='AUTO'")
        return f"set {' and '.join(settings) or 'inductor_options and cudagraph_mode'} in a config_patch"
    return {
        "fullgraph": "set fullgraph in a config_patch",
        "backend": "set backend in a config_patch",
        "options": "set inductor_options in a config_patch",
        "dynamic": "name the dims in dynamic_arg_dims",
        "disable": "pass enable_if",
    }.get(keyword)
