"""Finding settings that were given as command-line flags.

SandAI's MagiCompiler reads them. We do not, since the command line belongs to the program, so we say what to set.
"""

import os
import shlex
import sys
from collections.abc import Iterator, Sequence

from magi_compiler import foreign_settings
from magi_compiler.errors import ConfigError, warn
from magi_compiler.settings import Settings, apply_variable

# Programs often have flags of their own by these names, and MagiCompiler has none.
_COMMON_NAMES = ("dump_dir", "fullgraph", "log_shapes", "on_error")

_examined: set[tuple[str, ...]] = set()


def warn_of_flags(settings: Settings, prefix: str) -> None:
    """One warning for all the flags that ask for something other than `settings`. Variables start with `prefix`."""
    arguments = tuple(getattr(sys, "argv", ())[1:])
    if arguments in _examined:
        return
    _examined.add(arguments)
    flags, remedies = [], []
    variables: dict[str, str] = {}
    for flag, path, text in _flags(arguments):
        variable = prefix + "__".join(path).upper()
        if instead := _foreign_remedy(settings, path):
            remedies.append(f"{flag} has no variable. {instead}")
        elif variable not in os.environ and (value := _wanted_value(settings, path, text)) is not None:
            is_repeated_list = variable in variables and isinstance(_current(settings, path), list)
            variables[variable] = f"{variables[variable]},{value}" if is_repeated_list else value
        else:
            continue
        flags.append(flag)
    if variables:
        assignments = " ".join(f"{name}={shlex.quote(value)}" for name, value in variables.items())
        remedies.insert(0, f"Set {assignments} in the environment instead.")
    if flags:
        ignored = ", ".join(dict.fromkeys(flags))
        warn(f"magi_compiler does not read the command line, so it ignores {ignored}. {' '.join(remedies)}")


def _flags(arguments: Sequence[str]) -> Iterator[tuple[str, list[str], str | None]]:
    """Each flag, the path of the field that it would name, and the text that may be its value."""
    for position, argument in enumerate(arguments):
        if isinstance(argument, str) and argument.startswith("--"):
            flag, equals, text = argument.partition("=")
            parts = flag[2:].split(".")
            path = [part.removeprefix("no-").replace("-", "_") for part in parts]
            following = [str(each) for each in arguments[position + 1 : position + 2] if str(each)[:1] != "-"]
            if any(part.startswith("no-") for part in parts):
                yield flag, path, "0"
            else:
                yield flag, path, text if equals else next(iter(following), None)


def _current(settings: Settings, path: Sequence[str]) -> object:
    """The value of a field, or Ellipsis if there is no such field."""
    value: object = settings
    for name in path:
        value = vars(value).get(name, ...) if isinstance(value, Settings) else ...
    return value


def _foreign_remedy(settings: Settings, path: Sequence[str]) -> str | None:
    remedies = (foreign_settings.remedy(type(_current(settings, path[:i])), name) for i, name in enumerate(path))
    return next(filter(None, remedies), None)


def _wanted_value(settings: Settings, path: list[str], text: str | None) -> str | None:
    """The text for the variable. None if the flag is the program's own, like `--backend nccl`, or changes nothing."""
    current = _current(settings, path)
    if current is ... or path[0] in _COMMON_NAMES or (path == ["backend"] and text not in ("eager", "inductor")):
        return None
    # What follows a switch may be a positional argument, and not its value.
    for candidate in filter(None, [text, "1" if isinstance(current, bool) else None]):
        trial = settings.model_copy(deep=True)
        try:
            apply_variable(trial, path, "the flag", candidate)
        except ConfigError:
            continue
        return None if _current(trial, path) == current else candidate
    return (text or "...") if len(path) > 1 else None  # a dotted name is ours, even with a bad value
