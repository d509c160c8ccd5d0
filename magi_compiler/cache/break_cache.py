"""The graph breaks that traces have met, kept so that a later process need not trace to meet them again.

A record only says where to split a function, and a split function gives the same result wherever it is split. So a
record needs no guards: one that no longer applies costs speed, and never an answer.
"""

import json
import linecache
import sys
import weakref
from contextlib import suppress
from typing import NamedTuple

from magi_compiler._torch.frames import SIZE_LOOP
from magi_compiler.cache import layout, manifest
from magi_compiler.cache.entries import BadEntry, Entry
from magi_compiler.cache.keys import Ingredients
from magi_compiler.cache.manifest import Listing
from magi_compiler.cache.program_cache import ProgramCache
from magi_compiler.fingerprint.digests import digest


class Place(NamedTuple):
    """A source line on the way to a graph break. It is stored by module name if possible, so that paths may differ."""

    module: str
    unimported_file: str  # for code that belongs to no module
    line: int
    text: str
    columns: list[int]  # where the instruction starts and ends, if that is known

    @property
    def file(self) -> str:
        return self.unimported_file or getattr(sys.modules.get(self.module), "__file__", None) or self.module

    def is_current(self) -> bool:
        """Whether the source line still has the recorded text. True as well if the file cannot be read."""
        return linecache.getline(self.file, self.line).strip() in ("", self.text)


class GraphBreak(NamedTuple):
    """A record of where and why a function's graph breaks, for calls with one coarse signature."""

    offset: int | None  # the function's line that leads to the break, relative to its first line; None if unknown
    cause: str  # empty if the trace went through but found no tensor work, which is then best left to Python
    remedy: str
    stack: list[Place]  # the lines outside torch that lead to the break, the innermost last
    is_lasting: bool = True  # if not, it is kept only in memory
    loop_sizes: tuple[int, ...] = ()  # for a loop, the sizes that gave its count in this call; never stored

    @property
    def is_loop(self) -> bool:
        """Whether the break is a size-dependent loop, which could be traced but is better left to Python."""
        return self.cause.startswith(SIZE_LOOP)


_known: "weakref.WeakKeyDictionary[ProgramCache, dict[str, GraphBreak]]" = weakref.WeakKeyDictionary()


def find(cache: ProgramCache, key: Ingredients) -> GraphBreak | None:
    known, name = _known.setdefault(cache, {}), _name(key)
    if name not in known and cache.store is not None:
        with suppress(BadEntry, TypeError, ValueError):  # the trace that follows replaces a damaged record
            offset, cause, remedy, stack = cache.store.read(entry := layout.program_name(cache.tag, name)).data
            places = [Place(str(a), str(b), int(c), str(d), list(map(int, e))) for a, b, c, d, e in stack]
            if all(place.is_current() for place in places):
                known[name] = GraphBreak(None if offset is None else int(offset), str(cause), str(remedy), places)
                cache.store.touch([entry, layout.manifest_name(cache.tag)])
    return known.get(name)


def remember(cache: ProgramCache, key: Ingredients, found: GraphBreak) -> None:
    """Record a graph break in memory only."""
    _known.setdefault(cache, {})[_name(key)] = found


def add(cache: ProgramCache, key: Ingredients, found: GraphBreak) -> None:
    """Record a graph break in memory and on disk, where it is listed, exported and evicted like a compiled program."""
    remember(cache, key, found)
    if found.is_lasting and cache.store is not None:
        name = _name(key)
        if cache.store.write(layout.program_name(cache.tag, name), Entry(found[:4])):
            manifest.add(cache.store, cache.tag, Listing(name, key, []))


def _name(key: Ingredients) -> str:
    return digest(json.dumps(key, sort_keys=True))
