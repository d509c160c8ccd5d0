"""The pydantic base class of all groups of settings, and the parsing of values given as text. Imports no torch."""

import copy
import enum
import json
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING, Annotated, Any, TypeVar

from pydantic import BaseModel, BeforeValidator, ByteSize, ConfigDict, ValidationError

from magi_compiler.config import magicompiler
from magi_compiler.errors import ConfigError, suggest, warn

_S = TypeVar("_S", bound="Settings")
_SIZE = re.compile(r"\+?(?P<number>[0-9]+(_[0-9]+)*|[0-9]*\.[0-9]+)\s*(?P<unit>[a-z]*)")
# The words for a switch in a flag or an environment variable, in lower case.
ON_WORDS, OFF_WORDS = ("1", "true", "yes", "on"), ("0", "false", "no", "off")


class NamedEnum(enum.Enum):
    """An enum that also takes its members' names, in any case."""

    @classmethod
    def _missing_(cls, value: object) -> Any:
        return cls.__members__.get(value.strip().upper().replace("-", "_")) if isinstance(value, str) else None


class Unkeyed:
    """Marks a field that does not affect the compiled code. Every other field is part of the cache key."""


def parse_list(value: Any) -> Any:
    if not isinstance(value, str):
        return value
    if value.lstrip().startswith("["):
        return json.loads(value)
    if stray := re.search(r"""[;\n'"()\[\]]""", value.strip()):
        raise ValueError(f"it holds {stray[0]!r}; part the items with commas alone, or give a JSON list")
    return [item.strip() for item in value.split(",") if item.strip()]


def parse_size(value: Any) -> Any:
    """Check all of a size's text. Pydantic reads only as far as it understands, and takes `1,5GB` for 1 byte."""
    if not isinstance(value, str | bytes | bytearray | bool):
        return value
    match = _SIZE.fullmatch(value.strip().lower()) if isinstance(value, str) else None
    if match is None or ("." in match["number"] and match["unit"] in ("", "b")):
        raise ValueError("write a size like 500MB, 1.5GiB or 10000000, with no commas and nothing after the unit")
    return match["number"].replace("_", "") + match["unit"] + ("b" if match["unit"].endswith("i") else "")


def parse_count(value: Any) -> Any:
    """Reject a count with a thousands separator: pydantic takes `1.000` for 1, and the list `1,024` ends in 24."""
    if isinstance(value, str) and re.fullmatch(r"0\d\d|.*\.\d{3}", value.strip()):
        raise ValueError("write whole numbers with no thousands separator and no leading zero, like 1024")
    return value


Names = Annotated[list[str], BeforeValidator(parse_list)]
Size = Annotated[ByteSize, BeforeValidator(parse_size)]


class Settings(BaseModel):
    """The pydantic base of all settings. Assignments are validated, and errors are `ConfigError`s."""

    # Before 2.10, pydantic warns of each field whose name starts with `model_` unless no namespace is protected.
    model_config = ConfigDict(extra="forbid", validate_assignment=True, validate_default=True, protected_namespaces=())

    def __init__(self, **values: Any) -> None:
        values = {name: value for name, value in values.items() if self._takes(name)}
        with _explained():
            super().__init__(**values)

    def __setattr__(self, name: str, value: Any) -> None:
        if self._takes(name):
            with _explained():
                super().__setattr__(name, value)

    def __setstate__(self, state: dict[Any, Any]) -> None:
        """Unpickle, giving defaults to the fields that were added since the pickle's release."""
        fields, stored = type(self).model_fields, state["__dict__"]
        added = {name: fields[name].get_default(call_default_factory=True) for name in fields if name not in stored}
        super().__setstate__({**state, "__dict__": {**stored, **added}})

    if not TYPE_CHECKING:  # or type checkers would accept every misspelt field

        def __getattr__(self, name: str) -> Any:
            if instead := magicompiler.remedy(type(self), name):
                raise magicompiler.ForeignFieldError(
                    f"{name} is a setting of SandAI's MagiCompiler, and does not exist here. {instead}"
                )
            return super().__getattr__(name)

    @classmethod
    def _takes(cls, name: str) -> bool:
        """Whether `name` is a field. A setting that only SandAI's MagiCompiler has warns, and other names raise."""
        if name in cls.model_fields:
            return True
        if instead := magicompiler.remedy(cls, name):
            magicompiler.warn_ignored(name, instead)
            return False
        known = ", ".join(cls.model_fields)
        raise ConfigError(f"{cls.__name__} has no field {name!r}.{suggest(name, cls.model_fields)} Fields: {known}.")

    def validated_copy(self: _S) -> _S:
        """A deep copy that is validated again, since `model_copy` and in-place edits of a list bypass validation."""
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
            elif Unkeyed not in field.metadata:
                found[name] = int(value) if isinstance(value, ByteSize) else value
        return found


@contextmanager
def _explained(origin: str = "") -> Iterator[None]:
    try:
        yield
    except ValidationError as error:
        first = error.errors()[0]
        name = origin or ".".join(map(str, first["loc"][:1]))
        raise ConfigError(f"{name} cannot be {first['input']!r}: {first['msg']}.") from None


def _parse_group(variable: str, text: str) -> dict[str, Any]:
    with suppress(ValueError):
        if isinstance(values := json.loads(text), dict):
            return values
    raise ConfigError(f"{variable} cannot be {text!r}: give a JSON object, or set {variable}__<FIELD> for each field.")


def apply_variable(settings: Settings, path: list[str], variable: str, text: str) -> None:
    name, *rest = path
    fields = type(settings).model_fields
    if instead := magicompiler.remedy(type(settings), name):
        magicompiler.warn_ignored(variable, instead)
    elif name not in fields:
        # A name far from every field may belong to another release, which is no reason to stop a job.
        if hint := suggest(name, fields, cutoff=0.85):
            raise ConfigError(f"{variable} names no setting.{hint}")
        warn(f"{variable} names no setting and is ignored.")
    elif not rest and isinstance(group := getattr(settings, name), Settings):
        for field, value in _parse_group(variable, text).items():
            setattr(group, field, value)
    elif not rest:
        with _explained(variable):
            BaseModel.__setattr__(settings, name, text)
    elif isinstance(inner := getattr(settings, name), Settings):
        apply_variable(inner, rest, variable, text)
    else:
        raise ConfigError(f"{variable} names no setting: {name} has no fields. Set it whole, as JSON if it is a dict.")
