"""Settings, and how they are read from the environment. Imports no torch."""

import copy
import json
import os
import re
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, ByteSize, Field, TypeAdapter, ValidationError

from magi_compiler import cpu
from magi_compiler.config import flags, magicompiler
from magi_compiler.config.base import (
    OFF_WORDS,
    ON_WORDS,
    NamedEnum,
    Names,
    Settings,
    Size,
    Unkeyed,
    apply_variable,
    parse_count,
    parse_list,
    parse_size,
)
from magi_compiler.errors import ConfigError, warn

ENV_PREFIX = "MAGI_COMPILE_"
_SWITCHES = ("MAGI_COMPILE_ENABLE", "MAGI_COMPILE_DISABLE")  # not settings: `switches` reads them on each call
INDUCTOR_MODES = ("default", "lite", "reduce-overhead", "max-autotune", "max-autotune-no-cudagraphs")


class CompileMode(NamedEnum):
    MAGI_COMPILE = "MAGI_COMPILE"
    TORCH_COMPILE = "TORCH_COMPILE"
    NONE = "NONE"


class RecomputePolicy(NamedEnum):
    HEURISTIC = "HEURISTIC"
    HANDCRAFT = "HANDCRAFT"
    AUTOSEARCH = "AUTOSEARCH"


class CudaGraphMode(NamedEnum):
    NONE = "NONE"
    PIECEWISE = "PIECEWISE"
    FULL = "FULL"
    AUTO = "AUTO"

    @property
    def is_forced(self) -> bool:
        """Whether the mode always captures CUDA graphs, unlike `AUTO`, which captures only where that helps."""
        return self in (CudaGraphMode.PIECEWISE, CudaGraphMode.FULL)


class OffloadPolicy(NamedEnum):
    COST_EFFECTIVE = "COST_EFFECTIVE"
    BASE = "BASE"
    HEURISTIC = "HEURISTIC"


def _lower_case(value: Any) -> Any:
    return value.strip().lower() if isinstance(value, str) else value


def _parse_switch_or_names(value: Any) -> Any:
    is_switch = _lower_case(value) in ON_WORDS + OFF_WORDS
    if isinstance(value, str) and re.search(r"\w\s+\w", value):
        raise ValueError("part the names of arguments with commas")
    return _lower_case(value) if is_switch else parse_list(value)


def _parse_none(value: Any) -> Any:
    return None if _lower_case(value) in ("none", "null") else _lower_case(value)


def _parse_on_miss(value: Any) -> Any:
    if isinstance(value := _lower_case(value), bool) or (isinstance(value, str) and value == "background"):
        return value
    try:
        return TypeAdapter(bool).validate_python(value)
    except ValidationError:
        raise ValueError("give True, False or 'background'") from None


def _parse_share(value: Any) -> Any:
    return float(value.strip()[:-1]) / 100 if isinstance(value, str) and value.strip().endswith("%") else value


def _parse_options(value: Any) -> Any:
    if not isinstance(value, str):
        return value
    if value.lstrip().startswith("{"):
        return json.loads(value)
    if value not in INDUCTOR_MODES:
        raise ValueError(f"give a dict of Inductor settings, or one of the modes {', '.join(INDUCTOR_MODES)}")
    return value


def _parse_cpu_target(value: Any) -> Any:
    name = re.sub(r"[\s_]+", "-", value.strip().lower()).removesuffix("-v1") if isinstance(value, str) else value
    if name not in (cpu.NATIVE, *cpu.LEVELS):
        raise ValueError(f"give {cpu.NATIVE}, or one of {', '.join(cpu.LEVELS)}. AVX2 is in v3, and AVX-512 in v4")
    return name


def _parse_folder(value: Any) -> Any:
    if isinstance(value, str) and not value.strip():
        raise ValueError("give a folder (to keep no cache, set disable_cache)")
    if isinstance(value, str) and value.startswith(("'", '"', "$")):  # as from an env file, which no shell has read
        raise ValueError("give the folder with no quotes or variables, or with ./ before it if that is its name")
    return value


def _default_cache_dir() -> Path:
    fallback = "~/Library/Caches" if sys.platform == "darwin" else "~/.cache"
    return Path(os.environ.get("XDG_CACHE_HOME") or fallback) / "magi_compiler"


_Folder = Annotated[
    Path, BeforeValidator(_parse_folder), AfterValidator(lambda path: Path(os.path.abspath(os.path.expanduser(path))))
]


_Share = Annotated[float, Field(ge=0, le=1), BeforeValidator(_parse_share)]
_Count = Annotated[int, Field(ge=0), BeforeValidator(parse_count)]
_Limit = Annotated[int, Field(ge=1), BeforeValidator(parse_count)]


class PassConfig(Settings):
    """Settings that turn each of our optimisations on or off, and keep ops out of the compiler."""

    matrix_kernels: bool = True
    horizontal_fusion: bool = True
    activation_fusion: bool = True
    residual_fusion: bool = True
    norm_fusion: bool = True
    convolution_kernels: bool = True
    winograd: bool = True
    channels_last: bool = True
    fused_attention: bool = True
    group_norm_kernels: bool = True
    quantised_weights: bool = True
    shared_values: bool = True
    needless_masks: bool = True
    shared_masks: bool = True
    in_place_appends: bool = True
    padded_rows: bool = True
    single_rows: bool = True
    native_runner: bool = True
    memory_reuse: bool = True
    singleton_fusion: bool = True
    skip_ops: Names = []
    skip_passes: Names = []


class RecomputeConfig(Settings):
    """Settings for which activations forward saves, and which backward recomputes."""

    recompute_policy: RecomputePolicy = RecomputePolicy.HEURISTIC
    memory_budget: _Share = 0.5
    memory_budget_bytes: Size | None = None
    custom_compute_sensitive_ops: Names = []


class OffloadConfig(Settings):
    """Settings for keeping weights on the host, and copying each to the GPU just before it is used."""

    model_cpu_offload: bool = False
    gpu_resident_weight_ratio: Annotated[_Share, Unkeyed] = 0.3
    offload_policy: Annotated[OffloadPolicy, Unkeyed] = OffloadPolicy.COST_EFFECTIVE
    bandwidth_safety_factor: Annotated[_Share, Field(gt=0), Unkeyed] = 0.9
    gpu_resident_weight_bytes: Annotated[Size | None, BeforeValidator(_parse_none), Unkeyed] = None


class FSDPConfig(Settings):
    """Settings for weights that are sharded DTensors, which the model gathers as it uses them."""

    enable_fsdp: bool = False


class CompileConfig(Settings):
    """The settings of one compiled model or function.

    A field that is not given comes from a command-line flag, an environment variable or its default.
    """

    compile_mode: CompileMode = CompileMode.MAGI_COMPILE
    backend: str = "inductor"

    cache_root_dir: Annotated[_Folder, Unkeyed] = Field(default_factory=_default_cache_dir)
    disable_cache: Annotated[bool, Unkeyed] = False
    cache_max_bytes: Annotated[ByteSize, Field(gt=0), BeforeValidator(parse_size), Unkeyed] = ByteSize(10 * 2**30)
    trust_shared_cache: Annotated[bool, Unkeyed] = False
    assert_cache_hit: Annotated[bool, Unkeyed] = False
    compile_on_miss: Annotated[bool | Literal["background"], BeforeValidator(_parse_on_miss), Unkeyed] = True
    cpu_target: Annotated[str, BeforeValidator(_parse_cpu_target), Unkeyed] = cpu.NATIVE  # see `cache/keys.py`
    aot: Annotated[bool, Unkeyed] = True

    splitting_ops: Names = []
    split_repeated_layers: bool = True
    reuse_layer_traces: bool = True
    compile_sizes: Annotated[list[_Count], BeforeValidator(parse_list)] = []
    max_variants: Annotated[_Limit, Unkeyed] = 32
    fullgraph: Annotated[bool | None, BeforeValidator(_parse_none), Unkeyed] = None
    on_error: Annotated[Literal["raise", "eager"], BeforeValidator(_lower_case), Unkeyed] = "raise"
    check_pieces: Annotated[bool, Unkeyed] = True
    guard_mode: Annotated[Literal["full", "unsafe_inputs_only"], BeforeValidator(_lower_case), Unkeyed] = "full"

    contiguous_inputs: Annotated[bool, Unkeyed] = False
    clone_outputs: Annotated[bool, Unkeyed] = False
    log_shapes: Annotated[bool | list[str], BeforeValidator(_parse_switch_or_names), Unkeyed] = False
    dump_dir: Annotated[_Folder | None, Unkeyed] = None

    enable_inductor_max_autotune: bool = False
    enable_inductor_coordinate_descent_tuning: bool = False
    inductor_options: Annotated[dict[str, Any] | str, BeforeValidator(_parse_options)] = {}
    frozen_weights: bool = False
    pass_config: PassConfig = Field(default_factory=PassConfig)
    recompute_config: RecomputeConfig = Field(default_factory=RecomputeConfig)

    cudagraph_mode: Annotated[CudaGraphMode, Unkeyed] = CudaGraphMode.NONE
    cudagraph_max_sizes: Annotated[_Limit, Unkeyed] = 16
    offload_config: OffloadConfig = Field(default_factory=OffloadConfig)
    fsdp_config: FSDPConfig = Field(default_factory=FSDPConfig)

    def __init__(self, **values: Any) -> None:
        super().__init__(**values)
        given = set(values) & set(type(self).model_fields)
        for variable, text in _environment().items():
            path = variable.removeprefix(ENV_PREFIX).lower().split("__")
            if path[0] not in given:
                apply_variable(self, path, variable, text)
        flags.apply_flags(self, given, ENV_PREFIX)
        object.__setattr__(self, "__pydantic_fields_set__", given)
        for variable, instead in magicompiler.VARIABLES.items():
            if os.environ.get(variable):
                magicompiler.warn_ignored(variable, instead)

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if name == "log_shapes" and self is _Global.config:
            Live.log_shapes = self.log_shapes


class Live:
    """Holds the global `log_shapes`, the one setting whose later changes reach targets that are already decorated."""

    log_shapes: bool | list[str] = False


def _environment() -> dict[str, str]:
    """The `MAGI_COMPILE_*` settings in the environment. A blank one counts as unset."""
    names = sorted(name for name in os.environ if name.startswith(ENV_PREFIX) and name not in _SWITCHES)
    return {name: os.environ[name].strip() for name in names if os.environ[name].strip()}


class _Global:
    config: CompileConfig | None = None
    from_environment: dict[str, Any] = {}


def get_compile_config() -> CompileConfig:
    """The global settings. Fields that the program has not set follow the environment."""
    fresh = CompileConfig()
    if _Global.config is None:
        _Global.config = copy.deepcopy(fresh)
    else:
        current = vars(_Global.config)
        for name, before in _Global.from_environment.items():
            after = getattr(fresh, name)
            if after != before and current[name] == before and name not in _Global.config.model_fields_set:
                current[name] = copy.deepcopy(after)
    _Global.from_environment = vars(fresh)
    Live.log_shapes = _Global.config.log_shapes
    return _Global.config


ConfigPatch = Callable[[CompileConfig], CompileConfig | None]


def config_for_target(patch: ConfigPatch | None) -> CompileConfig:
    """Copy the global settings for one decorated model or function, apply its `config_patch`, and validate them."""
    config = get_compile_config().validated_copy()
    if patch is not None:
        patched = patch(config)
        if patched is not None and not isinstance(patched, CompileConfig):
            raise ConfigError(f"config_patch returned {patched!r}. Return the CompileConfig that it was given.")
        config = (patched or config).validated_copy()
    _check_combinations(config)
    return config


def _check_combinations(config: CompileConfig) -> None:
    recompute = config.recompute_config
    policy, has_bytes = recompute.recompute_policy, recompute.memory_budget_bytes is not None
    if policy is RecomputePolicy.AUTOSEARCH and not has_bytes:
        raise ConfigError("AUTOSEARCH needs recompute_config.memory_budget_bytes. Set it, to '2GiB' for example.")
    if policy is RecomputePolicy.HEURISTIC and (
        has_bytes or recompute.memory_budget != RecomputeConfig().memory_budget
    ):
        warn("The HEURISTIC policy has no budget. Use HANDCRAFT for memory_budget, AUTOSEARCH for memory_budget_bytes.")
    if config.cpu_target != cpu.NATIVE and not (cpu.is_x86() and cpu.of_level(config.cpu_target) <= cpu.features()):
        best = cpu.highest_level(cpu.features())
        raise ConfigError(
            f"cpu_target is {config.cpu_target!r}, and this CPU cannot run such code. Set it to {cpu.NATIVE!r}"
            + (f" or at most {best!r}, or build on a newer machine." if best else ": the levels are those of x86-64.")
        )
    if config.fsdp_config.enable_fsdp and (config.compile_on_miss is not True or config.on_error == "eager"):
        name = "on_error='eager'" if config.on_error == "eager" else f"compile_on_miss={config.compile_on_miss!r}"
        raise ConfigError(
            f"enable_fsdp cannot be combined with {name}: a rank that ran eagerly would issue its collectives in "
            "another order than the rest. Turn one of them off."
        )
    if config.offload_config.model_cpu_offload:
        for name, clashes, why in (
            ("enable_fsdp", config.fsdp_config.enable_fsdp, "a gather would start before its shard was on the device"),
            ("cudagraph_mode", config.cudagraph_mode.is_forced, "a replay needs weights that stay put"),
            ("fullgraph=False", config.fullgraph is False, "the code between graphs would meet weights on the host"),
            ("compile_on_miss='background'", config.compile_on_miss == "background", "only compiled code streams"),
        ):
            if clashes:
                raise ConfigError(f"model_cpu_offload cannot be combined with {name}: {why}. Turn one of them off.")


def chosen_fields(config: CompileConfig) -> dict[str, Any]:
    """The settings that differ from the defaults in this environment. A pickled model keeps only these."""
    ambient = CompileConfig().model_dump()
    return {name: value for name, value in config.model_dump().items() if value != ambient[name]}
