"""The manifest: the list of programs that are stored under one `model_tag`, newest first.

Data: {"tag": str, "programs": [{"id": str, "ingredients": {name: text}, "needs": [entry names]}]}.
"""

import random
import time
from collections.abc import Sequence
from dataclasses import asdict, dataclass

from magi_compiler.cache import layout
from magi_compiler.cache.entries import BadEntry, Entry
from magi_compiler.cache.store import Store

MAX_PROGRAMS = 256
_IDLE_AFTER_SECONDS = 86400


@dataclass(frozen=True)
class Listing:
    """One program in a manifest: its id, its cache key, and the other cache entries that it needs."""

    id: str
    ingredients: dict[str, str]
    needs: list[str]  # the pieces and other entries that travel with the program

    def entries(self, tag: str) -> list[str]:
        return [*self.needs, layout.program_name(tag, self.id)]


@dataclass(frozen=True)
class Manifest:
    """The programs that are stored under one tag, with their keys, so that a lookup opens only those that may fit."""

    tag: str
    listings: list[Listing]

    def entry(self) -> Entry:
        return Entry({"tag": self.tag, "programs": [asdict(listing) for listing in self.listings]})


def parse(name: str, entry: Entry) -> Manifest:
    try:
        manifest = Manifest(entry.data["tag"], [Listing(**fields) for fields in entry.data["programs"]])
        if layout.manifest_name(manifest.tag) == name and all(_is_sound(manifest.tag, x) for x in manifest.listings):
            return manifest
    except (KeyError, TypeError, AttributeError):
        pass
    raise BadEntry("malformed")


def _is_sound(tag: str, listing: Listing) -> bool:
    return (
        isinstance(listing.needs, list)
        and all(map(layout.is_entry_name, listing.entries(tag)))
        and all(isinstance(text, str) for text in listing.ingredients.values())
    )


def read(store: Store, tag: str) -> Manifest:
    name = layout.manifest_name(tag)
    return parse(name, store.read(name))


def merged(store: Store, tag: str, listings: Sequence[Listing]) -> tuple[Manifest, list[Listing]]:
    """Put `listings` in front of the tag's stored manifest. Returns the new manifest and the listings dropped.

    The caller must hold the tag's lock.
    """
    try:
        stored = read(store, tag).listings
    except BadEntry:
        stored = []
    new = {listing.id for listing in listings}
    present = set(store.names_in(layout.tag_folder(tag)))
    old = [x for x in stored if x.id not in new and layout.program_name(tag, x.id) in present]
    room = MAX_PROGRAMS * len({x.ingredients.get("rank") for x in (*listings, *old)})  # each rank has its own
    dropped = [*_to_drop(store, tag, old, len(listings) + len(old) - room), *listings[room:]]
    gone = {listing.id for listing in dropped}
    return Manifest(tag, [x for x in (*listings, *old) if x.id not in gone]), dropped


def _to_drop(store: Store, tag: str, listings: list[Listing], count: int) -> list[Listing]:
    """Choose programs to drop: idle ones first, least recently used first, then a random part of the newer half.

    A job that needs more programs than fit asks for them in the same order at each start. Dropping the oldest would
    always drop the one that it needs next, and every call would miss.
    """
    if count <= 0:
        return []
    used = {x.id: store.last_used(layout.program_name(tag, x.id)) for x in listings}
    limit = time.time() - _IDLE_AFTER_SECONDS
    idle = sorted((x for x in listings if used[x.id] < limit), key=lambda x: used[x.id])
    active = [x for x in listings if used[x.id] >= limit]
    half = len(active) // 2
    return [*idle, *random.Random().sample(active[:half], half), *active[half:]][:count]


def add(store: Store, tag: str, listing: Listing) -> None:
    with store.locked("tag", [layout.tag_folder(tag)]):
        manifest, dropped = merged(store, tag, [listing])
        if store.write(layout.manifest_name(tag), manifest.entry()):
            for old in dropped:
                store.remove(layout.program_name(tag, old.id))
