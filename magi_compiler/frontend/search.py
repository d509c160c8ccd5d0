"""Looking for a program that fits a call, and saying why none does."""

from collections.abc import Sequence
from typing import Any

from magi_compiler.cache import keys
from magi_compiler.cache.entries import BadEntry
from magi_compiler.cache.keys import Ingredients
from magi_compiler.cache.manifest import Listing
from magi_compiler.frontend.record import Record
from magi_compiler.frontend.shelf import Shelf, UnloadablePiece, first_line
from magi_compiler.runtime.guards import Mismatch
from magi_compiler.runtime.link import Linker, Variant
from magi_compiler.runtime.program import Malformed, Program

# How near a miss came: by its rank here, then by how far its guards got or how few ingredients differ.
_NOTHING_STORED, _OTHER_KEY, _STORED_GUARD, _LIVE_GUARD, _DAMAGE = range(5)


class Search:
    def __init__(self, shelf: Shelf, ingredients: Ingredients, roots: Sequence[Any], linker: Linker) -> None:
        self.shelf, self.ingredients, self.roots, self.linker = shelf, ingredients, roots, linker
        self._misses: list[tuple[tuple[int, float], str]] = []

    @property
    def reason(self) -> str:
        """The difference from the nearest program."""
        return max(self._misses, key=lambda miss: miss[0])[1] if self._misses else "first call"

    def run(self, record: Record) -> Variant | None:
        self.shelf.forget_failures()
        for program in self.shelf.known_programs(self.ingredients):
            if variant := self._link(program, _LIVE_GUARD, record):
                return variant
        try:
            listings = self.shelf.listings()
        except BadEntry as problem:
            if str(problem) == "missing":
                self._miss(
                    _NOTHING_STORED, 0, f"first call, and the cache has nothing under the tag {self.shelf.tag!r}"
                )
            else:
                self._damage(record, f"the manifest is {problem}")
            return None
        for listing in listings:
            if variant := self._link_stored(listing, record):
                record.cache_hits += 1
                return variant
        return None

    def _link_stored(self, listing: Listing, record: Record) -> Variant | None:
        if differences := keys.differences(listing.ingredients, self.ingredients):
            self._miss(_OTHER_KEY, -len(differences), "; ".join(differences))
            return None
        try:
            program = self.shelf.read_program(listing)
        except (BadEntry, Malformed) as problem:
            self._damage(record, f"a stored program is {str(problem) or 'malformed'}")
            return None
        variant = self._link(program, _STORED_GUARD, record)
        if variant is not None:
            self.shelf.note_hit(listing, program)
        return variant

    def _link(self, program: Program, rank: int, record: Record) -> Variant | None:
        try:
            return self.linker.link(program, self.roots)
        except Mismatch as mismatch:
            self._miss(rank, mismatch.progress, mismatch.reason)
        except BadEntry as problem:
            self._damage(record, f"a piece of the stored program is {problem}")
        except UnloadablePiece as problem:
            self._damage(record, f"a piece of the stored program is not loadable ({problem.cause})")
        except Warning:  # the user has made it an error
            raise
        except Exception as error:  # if the cause is not in what was stored, linking the new program raises it again
            self._damage(record, f"a stored program cannot be linked ({first_line(error)})")
        return None

    def _miss(self, rank: int, nearness: float, reason: str) -> None:
        self._misses.append(((rank, nearness), reason))

    def _damage(self, record: Record, reason: str) -> None:
        self._miss(_DAMAGE, 0, reason)
        record.note(f"In the cache, {reason}.")
