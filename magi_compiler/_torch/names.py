"""Private names of torch that are only ever compared as strings, and so would stop matching in silence if renamed.

Each is declared with the place where torch defines it. Declaring one imports nothing. tests/_torch/test_names.py checks
that each is still there, and that no such name is used outside this folder.
"""

from typing import NamedTuple


class Declared(NamedTuple):
    owner: str  # "module", or "module:attribute.attribute". A trailing "()" means an instance made with no arguments
    name: str
    since: tuple[int, int]  # the first release of torch that has it
    until: tuple[int, int]  # the last


DECLARED: list[Declared] = []
IN_SOURCE = "#source"


def name_in(owner: str, name: str, since: tuple[int, int] = (0, 0), until: tuple[int, int] = (99, 0)) -> str:
    """Declare that `owner` has an attribute `name`, and return the name."""
    DECLARED.append(Declared(owner, name, since, until))
    return name


def names_in(owner: str, *names: str) -> tuple[str, ...]:
    return tuple(name_in(owner, name) for name in names)


def word_in(module: str, word: str, since: tuple[int, int] = (0, 0), until: tuple[int, int] = (99, 0)) -> str:
    """Declare that `word` occurs in the source of `module`, and return it. For dict keys and marks on objects."""
    return name_in(f"{module}{IN_SOURCE}", word, since, until)
