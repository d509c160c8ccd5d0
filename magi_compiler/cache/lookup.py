"""Cache lookup: finding a compiled trace (*program*) whose key and guards fit a call, or the reason for the miss."""

import time
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from magi_compiler.cache import keys
from magi_compiler.cache.entries import BadEntry
from magi_compiler.cache.keys import Ingredients
from magi_compiler.cache.manifest import Listing
from magi_compiler.cache.program_cache import ProgramCache, UnloadablePiece
from magi_compiler.diagnostics.stats import Stats
from magi_compiler.errors import Malformed, first_line
from magi_compiler.guards.bind import Mismatch
from magi_compiler.runtime import garbage
from magi_compiler.runtime.link import Linker, Variant
from magi_compiler.runtime.program import Program

_NOTHING_STORED, _OTHER_KEY, _STORED_GUARD, _LIVE_GUARD, _DAMAGE = range(5)


class _Misfit(NamedTuple):
    """The reason why one cached program does not fit a call. The user sees the highest by `rank`, then `nearness`."""

    rank: int
    nearness: float  # how far its guards got, or how few ingredients of its key differ
    reason: str


def look_up(cache: ProgramCache, key: Ingredients, roots: Sequence[Any], linker: Linker, stats: Stats) -> Variant | str:
    """Find a cached program that fits the call, and link it. On a miss, return how the nearest one differs."""
    started, misfits = time.perf_counter(), []
    try:
        for found in _attempts(cache, key, roots, linker, stats):
            if isinstance(found, Variant):
                return found
            misfits.append(found)
            if found.rank == _DAMAGE:
                stats.note(f"In the cache, {found.reason}.")
    finally:
        stats.spend("loading", started)
    return max(misfits, key=lambda each: (each.rank, each.nearness)).reason if misfits else "first call"


def _attempts(
    cache: ProgramCache, key: Ingredients, roots: Sequence[Any], linker: Linker, stats: Stats
) -> Iterator[Variant | _Misfit]:
    for program in cache.known_programs(key):
        yield _link(program, roots, linker, _LIVE_GUARD)
    yield from filter(None, (_other_key(known, key) for known in cache.known_keys()))
    try:
        listings = cache.listings()
    except BadEntry as problem:
        nothing = _Misfit(_NOTHING_STORED, 0, f"first call, and the cache has nothing under the tag {cache.tag!r}")
        yield nothing if str(problem) == "missing" else _Misfit(_DAMAGE, 0, f"the manifest is {problem}")
        return
    for listing in listings:
        found = _link_stored(cache, listing, key, roots, linker)
        stats.cache_hits += isinstance(found, Variant)
        yield found


def _other_key(other: Ingredients, key: Ingredients) -> _Misfit | None:
    differences = keys.differences(other, key)
    return _Misfit(_OTHER_KEY, -len(differences), "; ".join(differences)) if differences else None


def _link_stored(
    cache: ProgramCache, listing: Listing, key: Ingredients, roots: Sequence[Any], linker: Linker
) -> Variant | _Misfit:
    if misfit := _other_key(listing.ingredients, key):
        return misfit
    try:
        with garbage.uncollected():
            program = cache.read_program(listing)
    except (BadEntry, Malformed) as problem:
        return _Misfit(_DAMAGE, 0, f"a stored program is {str(problem) or 'malformed'}")
    if isinstance(found := _link(program, roots, linker, _STORED_GUARD), Variant):
        cache.note_hit(listing, program)
    return found


def _link(program: Program, roots: Sequence[Any], linker: Linker, rank: int) -> Variant | _Misfit:
    try:
        return linker.link(program, roots)
    except Mismatch as mismatch:
        return _Misfit(rank, mismatch.progress, mismatch.reason)
    except BadEntry as problem:
        return _Misfit(_DAMAGE, 0, f"a piece of the stored program is {problem}")
    except UnloadablePiece as problem:
        return _Misfit(_DAMAGE, 0, f"a piece of the stored program is not loadable ({problem.cause})")
    except Warning:  # the user has made it an error
        raise
    except Exception as error:  # if the cause is not in what was stored, linking the new program raises it again
        return _Misfit(_DAMAGE, 0, f"a stored program cannot be linked ({first_line(error)})")
