"""Inspecting, clearing and pruning a cache. Only files that are named like our entries are ever removed."""

import stat
import time
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass

from magi_compiler.cache import eviction, layout, manifest
from magi_compiler.cache.entries import BadEntry
from magi_compiler.cache.manifest import Listing, Manifest
from magi_compiler.cache.store import Store
from magi_compiler.errors import CacheError, suggest


@dataclass(frozen=True)
class Removal:
    entries: int
    bytes: int


class Inventory:
    """A snapshot of the files and manifests in a cache folder, for the `magi-compiler cache` commands."""

    def __init__(self, store: Store) -> None:
        self.store = store
        if store.root.exists() and not store.root.is_dir():
            raise CacheError(f"{store.root} is not a folder. Give the cache's folder.")
        store.require_private()
        self.files = {
            name: status
            for name, status in store.files()
            if layout.is_entry_name(name) and stat.S_ISREG(status.st_mode)
        }
        self.tags: dict[str, Manifest] = {}
        self.unreadable: dict[str, str] = {}  # manifests, with what is wrong
        for name in sorted(name for name in self.files if name.endswith("/manifest")):
            try:
                found = manifest.parse(name, store.read(name))
                self.tags[found.tag] = found
            except BadEntry as problem:
                self.unreadable[name] = str(problem)

    def require(self, tag: str) -> Manifest:
        if tag not in self.tags:
            known = ", ".join(map(repr, self.tags)) or "none"
            raise CacheError(
                f"The cache at {self.store.root} has no tag {tag!r}.{suggest(tag, self.tags)} Its tags: {known}."
            )
        return self.tags[tag]

    def names_of(self, tag: str) -> set[str]:
        """The names of a tag's manifest, and of all the cache entries that the manifest's programs need."""
        return {layout.manifest_name(tag), *(name for each in self.tags[tag].listings for name in each.entries(tag))}

    def size(self, names: Iterable[str]) -> int:
        return sum(self.files[name].st_size for name in names if name in self.files)

    def last_used(self, names: Iterable[str]) -> float:
        return max((self.files[name].st_mtime for name in names if name in self.files), default=0.0)

    def problems(self) -> dict[str, str]:
        """Say what is wrong with each damaged or unreadable entry, by its name. Missing entries are not listed."""
        found = dict(self.unreadable)
        for name in sorted(self.files):
            try:
                self.store.read(name)
            except BadEntry as problem:
                found[name] = str(problem)
        return {name: problem for name, problem in found.items() if problem != "missing"}

    def incomplete(self) -> list[tuple[str, Listing]]:
        return [
            (tag, listing)
            for tag, found in self.tags.items()
            for listing in found.listings
            if not all(name in self.files for name in listing.entries(tag))
        ]

    def clear(self, tags: list[str]) -> Removal:
        """Remove these tags, and the pieces that no other tag needs. With no tags, remove everything."""
        doomed = {name for tag in tags for name in self._all_names_of(tag)} if tags else set(self.files)
        doomed -= {name for tag in self.tags if tags and tag not in tags for name in self.names_of(tag)}
        return self._remove(doomed)

    def _all_names_of(self, tag: str) -> set[str]:
        """The names of all of a tag's entries, including programs that a damaged or evicted manifest does not list."""
        in_folder = {name for name in self.files if name.startswith(f"{layout.tag_folder(tag)}/")}
        if in_folder and tag not in self.tags:
            return in_folder
        return in_folder | self.names_of(self.require(tag).tag)

    def prune(self, max_bytes: int, unused_seconds: float | None) -> Removal:
        """Remove entries that are damaged or unused for that long, then the least recently used until the rest fit."""
        limit = 0 if unused_seconds is None else time.time() - unused_seconds
        damaged = {name for name, problem in self.problems().items() if not problem.startswith(("of format", "unread"))}
        for name in damaged | {name for name, status in self.files.items() if status.st_mtime < limit}:
            self.store.remove(name)
        eviction.evict(self.store, max_bytes)
        return self._remove({name for name in self.files if not (self.store.root / name).exists()})

    def _remove(self, names: set[str]) -> Removal:
        for name in names:
            try:
                (self.store.root / name).unlink(missing_ok=True)
            except OSError as error:
                raise CacheError(f"{self.store.root / name} cannot be removed: {error.strerror}.") from None
            with suppress(OSError):
                (self.store.root / name).parent.rmdir()
        return Removal(len(names & self.files.keys()), self.size(names))
