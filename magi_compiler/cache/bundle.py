"""Exporting and importing the cache's tags as one file, called a bundle.

A bundle is a zip archive. `index.json` is {"format": "magi-compiler bundle", "version": 1, "entries": [names]}, and
each other member is the cache entry of that name, byte for byte.
"""

import json
import os
import tempfile
import zipfile
import zlib
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from magi_compiler.cache import entries, layout, manifest
from magi_compiler.cache.entries import BadEntry
from magi_compiler.cache.inventory import Inventory
from magi_compiler.cache.manifest import Manifest
from magi_compiler.cache.store import Store
from magi_compiler.errors import BundleError

FORMAT = "magi-compiler bundle"
FORMAT_VERSION = 1
_INDEX = "index.json"
_INDEX_BYTES_PER_MEMBER = 4096  # an entry's name has about a hundred
_UNREADABLE = (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError, ValueError, KeyError, TypeError, OSError)


@dataclass
class Summary:
    tags: list[str] = field(default_factory=list)
    programs: int = 0
    entries: int = 0
    skipped: list[str] = field(default_factory=list)


def export_bundle(store: Store, path: Path, tags: list[str]) -> Summary:
    """Write the programs of the given tags, or of all tags, to a zip file. Incomplete ones are listed as skipped."""
    found = Inventory(store)
    summary = Summary(skipped=[f"{name} is {problem}" for name, problem in found.unreadable.items()])
    manifests = list(map(found.require, dict.fromkeys(tags or found.tags)))
    try:
        with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
            with zipfile.ZipFile(Path(scratch, "bundle"), "w", zipfile.ZIP_DEFLATED) as archive:
                for each in manifests:
                    _export_tag(store, each, archive, summary)
                for name in store.names_in("tuning"):
                    with suppress(BadEntry):
                        archive.writestr(name, entries.encode(name, store.read(name)))
                summary.entries = len(archive.namelist())
                archive.writestr(
                    _INDEX, json.dumps({"format": FORMAT, "version": FORMAT_VERSION, "entries": archive.namelist()})
                )
            if not summary.programs:
                raise BundleError(
                    f"The cache at {store.root} has no whole program to export. Run the model once first."
                )
            os.replace(Path(scratch, "bundle"), path)
    except OSError as error:
        raise BundleError(f"{path} cannot be written: {error.strerror}. Choose another path.") from None
    return summary


def _export_tag(store: Store, source: Manifest, archive: zipfile.ZipFile, summary: Summary) -> None:
    whole = []
    for listing in source.listings:
        members = {}
        try:
            for name in listing.entries(source.tag):
                if name not in archive.NameToInfo:
                    members[name] = store.read_bytes(name)
                    entries.decode(name, members[name])
        except BadEntry as problem:
            summary.skipped.append(f"a program of {source.tag!r}: {name} is {problem}")
            continue
        for name, raw in members.items():
            archive.writestr(name, raw)
        whole.append(listing)
    if whole:
        name = layout.manifest_name(source.tag)
        archive.writestr(name, entries.encode(name, Manifest(source.tag, whole).entry()))
        summary.tags.append(source.tag)
        summary.programs += len(whole)


def import_bundle(store: Store, path: Path, max_bytes: int) -> Summary:
    """Add a bundle's programs to the cache, once all of it has been checked."""
    store.require_private()
    try:
        return _import(store, path, max_bytes)
    except MemoryError:
        raise BundleError(f"{path} has a member that does not fit in memory. Export it again, or free some.") from None


def _import(store: Store, path: Path, max_bytes: int) -> Summary:
    try:
        archive = zipfile.ZipFile(path)
    except OSError as error:
        raise BundleError(f"{path} cannot be read: {error.strerror}.") from None
    except _UNREADABLE:
        raise BundleError(f"{path} is not a bundle, or is cut short. Export it again. Nothing was imported.") from None
    with archive:
        try:
            names, manifests = _verify(archive, max_bytes)
        except BundleError as error:
            raise BundleError(f"{path} {error} Nothing was imported.") from None
        except _UNREADABLE as error:
            raise BundleError(f"{path} is damaged ({error}). Export it again. Nothing was imported.") from None
        try:
            for name in names:
                store.write_bytes(name, archive.read(name))
            for each in manifests:
                with store.locked("tag", [layout.tag_folder(each.tag)]):
                    name = layout.manifest_name(each.tag)
                    merged, dropped = manifest.merged(store, each.tag, each.listings)
                    store.write_bytes(name, entries.encode(name, merged.entry()))
                    for listing in dropped:
                        store.remove(layout.program_name(each.tag, listing.id))
        except OSError as error:
            raise BundleError(f"The cache at {store.root} cannot be written: {error.strerror}.") from None
    return Summary(
        [each.tag for each in manifests], sum(len(x.listings) for x in manifests), len(names) + len(manifests)
    )


def _verify(archive: zipfile.ZipFile, max_bytes: int) -> tuple[list[str], list[Manifest]]:
    """Check the whole archive, and return the names of the members to copy and the manifests to merge."""
    members = archive.infolist()
    size = sum(member.file_size for member in members)  # zipfile reads no more of a member than it declares
    if size > max_bytes:
        raise BundleError(f"unpacks to {size:,} bytes, and cache_max_bytes is {max_bytes:,}. Raise that limit.")
    if any(member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED) for member in members):
        raise BundleError("is compressed in a way that bundles are not. Export it again.")
    if archive.getinfo(_INDEX).file_size > _INDEX_BYTES_PER_MEMBER * len(members):
        raise BundleError("has an index that is far larger than a list of its entries. Export it again.")
    index = json.loads(archive.read(_INDEX))
    if index["format"] != FORMAT or index["version"] != FORMAT_VERSION:
        raise BundleError(
            f"has format version {index['version']!r}; this release reads {FORMAT_VERSION}. Upgrade magi_compiler."
        )
    names = [member.filename for member in members if member.filename != _INDEX]
    if stray := [name for name in names if not layout.is_entry_name(name)]:
        raise BundleError(f"holds {stray[0]!r}, which is not the name of a cache entry.")
    if sorted(names) != sorted(set(index["entries"])):
        raise BundleError("does not hold the entries that its index lists. Export it again.")
    manifests = []
    for name in names:
        try:
            entry = entries.decode(name, archive.read(name))
            if name.endswith("/manifest"):
                manifests.append(manifest.parse(name, entry))
        except BadEntry as problem:
            raise BundleError(f"holds {name}, which is {problem}. Export it again.") from None
    needed = {name for each in manifests for listing in each.listings for name in listing.entries(each.tag)}
    if missing := needed - set(names):
        raise BundleError(f"lacks {min(missing)}, which one of its programs needs. Export it again.")
    return [name for name in names if not name.endswith("/manifest")], manifests
