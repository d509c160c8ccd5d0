"""Settings that are given as command-line flags, as SandAI's MagiCompiler reads them.

A flag that starts with the name of a group, such as `--offload_config.model_cpu_offload`, can only be meant for us, and
takes effect. Any other, such as `--cache_root_dir`, may be the program's own, so we only say what to set in its place.
"""

import os
import shlex
import sys
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

from magi_compiler.config import magicompiler
from magi_compiler.config.base import OFF_WORDS, ON_WORDS, Settings, apply_variable
from magi_compiler.errors import ConfigError, suggest, warn

# Programs often have flags of their own by these names, and MagiCompiler has none.
_COMMON_NAMES = ("cpu_target", "dump_dir", "fullgraph", "log_shapes", "on_error")

_examined: set[tuple[str, ...]] = set()


class _Flag(NamedTuple):
    name: str  # as it was typed
    path: tuple[str, ...]  # of the field that it would name
    text: str | None  # its value, if it has one


def apply_flags(settings: Settings, given: Collection[str], prefix: str) -> None:
    """Apply the dotted flags in `sys.argv` to `settings`, and warn once of the flags that are ignored.

    Groups of settings named in `given` are left alone. `prefix` starts the environment variables that the warning
    suggests.
    """
    arguments = tuple(map(str, getattr(sys, "argv", ())[1:]))
    ignored: dict[str, str] = {}  # with the remedy
    variables: dict[str, str] = {}
    for flag in _merged(settings, _flags(settings, arguments)):
        group = _current(settings, flag.path[:1])
        if instead := _foreign_remedy(settings, flag.path):
            ignored[flag.name] = f"{flag.name} has no effect here. {instead}"
        elif not isinstance(group, Settings):
            variable = prefix + flag.path[0].upper()
            if arguments not in _examined and variable not in os.environ and _would_change(settings, flag):
                ignored[flag.name], variables[variable] = "", str(flag.text)
        elif _current(settings, flag.path) is ...:
            ignored[flag.name] = f"{flag.name} names no setting.{suggest(flag.path[1], type(group).model_fields)}"
        elif not flag.text:
            raise ConfigError(f"{flag.name} needs a value. Write {flag.name}=VALUE.")
        elif flag.path[0] not in given:
            apply_variable(settings, list(flag.path), flag.name, flag.text)
    if ignored and arguments not in _examined:
        _examined.add(arguments)
        remedies = list(filter(None, ignored.values()))
        if variables:
            assignments = " ".join(f"{name}={shlex.quote(value)}" for name, value in variables.items())
            remedies.insert(0, f"It reads only dotted flags. Set {assignments} in the environment instead.")
        warn(f"magi_compiler ignores {', '.join(ignored)}. {' '.join(remedies)}")
    _examined.add(arguments)


def _flags(settings: Settings, arguments: Sequence[str]) -> Iterator[_Flag]:
    for position, argument in enumerate(arguments):
        if argument == "--":
            return
        if not argument.startswith("--"):
            continue
        name, equals, text = argument.partition("=")
        parts = name[2:].split(".")
        path = tuple(part.removeprefix("no-").replace("-", "_") for part in parts)
        following = next((each for each in arguments[position + 1 : position + 2] if not each.startswith("--")), None)
        if any(part.startswith("no-") for part in parts):
            yield _Flag(name, path, "0")
        elif equals:
            yield _Flag(name, path, text.strip())
        elif isinstance(_current(settings, path), bool) and str(following).lower() not in ON_WORDS + OFF_WORDS:
            yield _Flag(name, path, "1")  # what follows a switch is a positional argument
        else:
            yield _Flag(name, path, following and following.strip())


def _merged(settings: Settings, flags: Iterator[_Flag]) -> list[_Flag]:
    """Merge repeated flags into one for each field. A list field gets all the values, and any other the last."""
    merged: dict[tuple[str, ...], _Flag] = {}
    for flag in flags:
        earlier = merged.pop(flag.path, None)
        if earlier and earlier.text and flag.text and isinstance(_current(settings, flag.path), list):
            flag = flag._replace(text=f"{earlier.text},{flag.text}")
        merged[flag.path] = flag
    return list(merged.values())


def _current(settings: Settings, path: Sequence[str]) -> object:
    """The value of a field, or Ellipsis if there is no such field."""
    value: object = settings
    for name in path:
        value = vars(value).get(name, ...) if isinstance(value, Settings) else ...
    return value


def _foreign_remedy(settings: Settings, path: Sequence[str]) -> str | None:
    remedies = (magicompiler.remedy(type(_current(settings, path[:i])), name) for i, name in enumerate(path))
    return next(filter(None, remedies), None)


def _would_change(settings: Settings, flag: _Flag) -> bool:
    """Whether a flag would change one of our settings. A program's own flag, such as `--backend nccl`, would not."""
    current, name = _current(settings, flag.path), flag.path[0]
    if current is ... or not flag.text or name in _COMMON_NAMES:
        return False
    if name == "backend" and flag.text not in ("eager", "inductor"):
        return False
    trial = settings.model_copy(deep=True)
    try:
        apply_variable(trial, [name], flag.name, flag.text)
    except ConfigError:
        return False
    return _current(trial, flag.path) != current
