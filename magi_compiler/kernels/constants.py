"""The numbers that Python shares with the C++ kernels. They are defined once, in `cpu/common/constants.h`."""

import re
from pathlib import Path

_HEADER = (Path(__file__).parent / "cpu" / "common" / "constants.h").read_text()


def number(name: str) -> int:
    """The value of a `constexpr int`."""
    return int(re.findall(rf"constexpr int {name} = (\d+);", _HEADER)[0])


def enum(name: str) -> dict[str, int]:
    """The value of each member of an enum, by its name in lower case."""
    members = re.findall(rf"enum {name} {{ (.+) }};", _HEADER)[0]
    return {member: value for value, member in enumerate(members.lower().split(", "))}
