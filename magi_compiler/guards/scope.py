"""The globals of a function that belongs to no imported module."""

from typing import Any


class Scope:
    """Gives attribute access to a function's globals, as its module would if it had one."""

    def __init__(self, names: dict[str, Any]) -> None:
        self.__dict__ = names
