"""Settings, and how they are read from the environment. Imports no torch."""

import copy
import enum
import json
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any, TypeVar

from pydantic import AfterValidator, BaseModel, BeforeValidator, ByteSize, ConfigDict, Field, ValidationError

from magi_compiler.errors import ConfigError, suggest, warn

ENV_PREFIX = "MAGI_COMPILE_"
INDUCTOR_MODES = ("default", "lite", "reduce-overhead", "max-autotune", "max-autotune-no-cudagraphs")

_S = TypeVar("_S", bound="Settings")


class _Choice(enum.Enum):
    """An enum that also takes its members' names, in any case."""

    @classmethod
    def _missing_(cls, value: object) -> Any:
        return cls.__members__.get(value.strip().upper().replace("-", "_")) if isinstance(value, str) else None


class CompileMode(_Choice):
    MAGI_COMPILE = "MAGI_COMPILE"
    TORCH_COMPILE = "TORCH_COMPILE"
    NONE = "NONE"


class _Unkeyed:
    """Marks a field that does not affect the compiled code. Every other field is part of the cache key."""


def _parse_list(value: Any) -> Any:
    if not isinstance(value, str):
        return value
    if value.lstrip().startswith("["):
        return json.loads(value)
    return [item.strip() for item in value.split(",") if item.strip()]


def _parse_options(value: Any) -> Any:
    if not isinstance(value, str):
        return value
    if value.lstrip().startswith("{"):
        return json.loads(value)
    if value not in INDUCTOR_MODES:
        raise ValueError(f"give a dict of Inductor settings, or one of the modes {', '.join(INDUCTOR_MODES)}")
    return value


def _parse_folder(value: Any) -> Any:
    if isinstance(value, str) and not value.strip():
        raise ValueError("give a folder; to keep no cache, set disable_cache")
    return value


def _default_cache_dir() -> Path:
    fallback = "~/Library/Caches" if sys.platform == "darwin" else "~/.cache"
    return Path(os.environ.get("XDG_CACHE_HOME") or fallback) / "magi_compiler"


_Folder = Annotated[
    Path, BeforeValidator(_parse_folder), AfterValidator(lambda path: Path(os.path.abspath(os.path.expanduser(path))))
]


class Settings(BaseModel):
    """A model whose assignments are validated, and whose errors are `ConfigError`s."""

    model_config = ConfigDict(extra="forbid", validate_assignment=True, validate_default=True)

    def __init__(self, **values: Any) -> None:
        for name in values:
            self._require_field(name)
        with _explained():
            super().__init__(**values)

    def __setattr__(self, name: str, value: Any) -> None:
        self._require_field(name)
        with _explained():
            super().__setattr__(name, value)

    @classmethod
    def _require_field(cls, name: str) -> None:
        if name not in cls.model_fields:
            known = ", ".join(cls.model_fields)
            raise ConfigError(
                f"{cls.__name__} has no field {name!r}.{suggest(name, cls.model_fields)} Fields: {known}."
            )

    def validated_copy(self: _S) -> _S:
        """A deep copy. It also checks what went round validation: `model_copy`, or a list changed in place."""
        values = {
            name: value.validated_copy() if isinstance(value, Settings) else copy.copy(value)
            for name, value in vars(self).items()
        }
        return type(self)(**values)

    def keyed_fields(self) -> dict[str, Any]:
        """The settings that affect the compiled code, by dotted name."""
        found = {}
        for name, field in type(self).model_fields.items():
            value = getattr(self, name)
            if isinstance(value, Settings):
                found.update({f"{name}.{inner}": item for inner, item in value.keyed_fields().items()})
            elif _Unkeyed not in field.metadata:
                found[name] = value
        return found


@contextmanager
def _explained(origin: str = "") -> Iterator[None]:
    try:
        yield
    except ValidationError as error:
        first = error.errors()[0]
        name = origin or ".".join(map(str, first["loc"][:1]))
        raise ConfigError(f"{name} cannot be {first['input']!r}: {first['msg']}.") from None


class PassConfig(Settings):
    """A switch for each pass. They rewrite CPU inference pieces."""

    matrix_kernels: bool = True
    horizontal_fusion: bool = True
    activation_fusion: bool = True


class CompileConfig(Settings):
    """The settings of one target. A field that is not given comes from `MAGI_COMPILE_<FIELD>`, else its default."""

    compile_mode: CompileMode = CompileMode.MAGI_COMPILE
    backend: str = "inductor"

    cache_root_dir: Annotated[_Folder, _Unkeyed] = Field(default_factory=_default_cache_dir)
    disable_cache: Annotated[bool, _Unkeyed] = False
    cache_max_bytes: Annotated[ByteSize, Field(gt=0), _Unkeyed] = ByteSize(10 * 2**30)
    trust_shared_cache: Annotated[bool, _Unkeyed] = False
    assert_cache_hit: Annotated[bool, _Unkeyed] = False
    compile_on_miss: Annotated[bool, _Unkeyed] = True
    aot: Annotated[bool, _Unkeyed] = True

    splitting_ops: Annotated[list[str], BeforeValidator(_parse_list)] = []
    split_repeated_layers: bool = True
    compile_sizes: Annotated[list[Annotated[int, Field(ge=0)]], BeforeValidator(_parse_list)] = []
    max_variants: Annotated[int, Field(ge=1), _Unkeyed] = 32

    enable_inductor_max_autotune: bool = False
    enable_inductor_coordinate_descent_tuning: bool = False
    inductor_options: Annotated[dict[str, Any] | str, BeforeValidator(_parse_options)] = {}
    frozen_weights: bool = False
    pass_config: PassConfig = Field(default_factory=PassConfig)

    def __init__(self, **values: Any) -> None:
        super().__init__(**values)
        given = set(values)
        for variable, text in _environment().items():
            path = variable.removeprefix(ENV_PREFIX).lower().split("__")
            if path[0] not in given:
                _apply_variable(self, path, variable, text)
        object.__setattr__(self, "__pydantic_fields_set__", given)


def _environment() -> dict[str, str]:
    """Our variables that are set. Blank counts as unset."""
    names = sorted(name for name in os.environ if name.startswith(ENV_PREFIX))
    return {name: os.environ[name].strip() for name in names if os.environ[name].strip()}


def _apply_variable(settings: Settings, path: list[str], variable: str, text: str) -> None:
    name, *rest = path
    fields = type(settings).model_fields
    if name not in fields:
        # A name far from every field may belong to another release, which is no reason to stop a job.
        if hint := suggest(name, fields, cutoff=0.85):
            raise ConfigError(f"{variable} names no setting.{hint}")
        warn(f"{variable} names no setting and is ignored.")
    elif not rest:
        with _explained(variable):
            BaseModel.__setattr__(settings, name, text)
    elif isinstance(inner := getattr(settings, name), Settings):
        _apply_variable(inner, rest, variable, text)
    else:
        raise ConfigError(f"{variable} names no setting: {name} has no fields. Set it whole, as JSON if it is a dict.")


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
    return _Global.config


ConfigPatch = Callable[[CompileConfig], CompileConfig | None]


def config_for_target(patch: ConfigPatch | None) -> CompileConfig:
    """A private copy of the global settings, with the target's patch applied."""
    config = get_compile_config().validated_copy()
    if patch is None:
        return config
    patched = patch(config)
    if patched is not None and not isinstance(patched, CompileConfig):
        raise ConfigError(f"config_patch returned {patched!r}. Return the CompileConfig that it was given.")
    return (patched or config).validated_copy()


def chosen_fields(config: CompileConfig) -> dict[str, Any]:
    """What the program chose, as opposed to this machine's environment. This is what a pickle keeps."""
    ambient = CompileConfig().model_dump()
    return {name: value for name, value in config.model_dump().items() if value != ambient[name]}
