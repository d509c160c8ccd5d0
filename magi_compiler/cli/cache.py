"""The commands under `magi-compiler cache`, which list, check, clean and move cache entries."""

import argparse
import dataclasses
import re
import sys
from contextlib import suppress
from datetime import datetime
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter, ValidationError

from magi_compiler import cpu
from magi_compiler.cache import bundle, keys, layout
from magi_compiler.cache.entries import BadEntry
from magi_compiler.cache.inventory import Inventory, Removal
from magi_compiler.cache.manifest import Listing
from magi_compiler.cache.store import Store
from magi_compiler.cli.outcome import CommandResult
from magi_compiler.config import CompileConfig
from magi_compiler.config.base import Size
from magi_compiler.tables import byte_size, printable, table

_MOST_ARGUMENTS = 4  # in the line that describes a program
_SECONDS = {
    "seconds": 1,
    "secs": 1,
    "minutes": 60,
    "mins": 60,
    "hours": 3600,
    "hrs": 3600,
    "days": 86400,
    "weeks": 604800,
}


def size(text: str) -> int:
    try:
        return TypeAdapter(Size).validate_python(text)
    except ValidationError:
        raise argparse.ArgumentTypeError(f"{text!r} is not a size. Write it like 500MB or 1.5GiB.") from None


def duration(text: str) -> float:
    if re.fullmatch(r"[\d.\s]+M\s*", text):
        raise argparse.ArgumentTypeError(f"{text!r} may mean minutes or months. Write it like 90min or 30d.")
    match = re.fullmatch(r"(\d+(?:\.\d+)?)\s*([a-z]*)", text.strip().lower())
    units = [seconds for name, seconds in _SECONDS.items() if match and name.startswith(match[2] or "days")]
    if not (match and units):
        raise argparse.ArgumentTypeError(f"{text!r} is not an age. Write it like 30d, 12h or 2w; a number is days.")
    return float(match[1]) * units[0]


def config_of(arguments: argparse.Namespace) -> CompileConfig:
    return CompileConfig() if arguments.cache_dir is None else CompileConfig(cache_root_dir=arguments.cache_dir)


def store_of(arguments: argparse.Namespace) -> Store:
    config = config_of(arguments)
    return Store(config.cache_root_dir, config.trust_shared_cache)


def _when(timestamp: float) -> str:
    return datetime.fromtimestamp(timestamp).isoformat(" ", "seconds") if timestamp else "never"


def _count(number: int, one: str, many: str = "") -> str:
    return f"{number} {one if number == 1 else many or one + 's'}"


def _table(rows: list[dict[str, Any]], *columns: str) -> str:
    cells = [[byte_size(row[name]) if name == "bytes" else row[name] for name in columns] for row in rows]
    return table([["size" if name == "bytes" else name.replace("_", " ") for name in columns], *cells])


def list_tags(arguments: argparse.Namespace) -> CommandResult:
    found = Inventory(store_of(arguments))
    rows = [
        {
            "tag": tag,
            "programs": len(manifest.listings),
            "pieces": len({name for listing in manifest.listings for name in listing.needs}),
            "bytes": found.size(found.names_of(tag)),
            "last_used": _when(found.last_used([layout.manifest_name(tag)])),
        }
        for tag, manifest in sorted(found.tags.items())
    ]
    total = found.size(found.files)
    lines = [_table(rows, "tag", "programs", "pieces", "bytes", "last_used"), ""] if rows else []
    lines.append(f"{found.store.root}: {_count(len(rows), 'tag')}, {byte_size(total)}")
    lines += [f"{name} is {problem}" for name, problem in found.unreadable.items()]
    return CommandResult({"root": str(found.store.root), "bytes": total, "tags": rows}, "\n".join(lines))


def show(arguments: argparse.Namespace) -> CommandResult:
    found = Inventory(store_of(arguments))
    manifest = found.require(arguments.tag)
    rows = [_program(found, manifest.tag, listing) for listing in manifest.listings]
    short = [{**row, "id": row["id"][:12]} for row in rows]
    head, *lines = _table(short, "id", "pieces", "bytes", "last_used", "torch", "backend", "cpu", "state").split("\n")
    calls = [row["call"] for row in rows]
    described = (f"{line}\n  {printable(_call_summary(call, calls))}" for line, call in zip(lines, calls, strict=True))
    text = "\n".join([head, *described])
    return CommandResult({"tag": manifest.tag, "programs": rows}, text)


def _needs(sets: frozenset[str]) -> str:
    """The instruction sets that a program needs, as text such as `x86-64-v4+avx512bf16`."""
    if not sets:
        return "any"
    return "+".join([level, *sorted(sets & cpu.EXTENSIONS)]) if (level := cpu.highest_level(sets)) else "as built"


def _call_of(store: Store, name: str) -> dict[str, Any]:
    """The stored description of the calls that a program serves. Empty if it is damaged or missing."""
    with suppress(BadEntry, LookupError, TypeError):
        data = store.read(name).data
        if isinstance(data, list):  # not a program, but the record of where a function is split
            return {"graph_break": data[1] or "no tensor work"}
        return dict(data["call"])
    return {}


def _call_summary(call: dict[str, Any], calls: list[dict[str, Any]]) -> str:
    """Describe a cached program's calls in one line. Arguments that differ from the other `calls` come first."""
    if "arguments" not in call:
        return f"a graph break: {call['graph_break']}" if call else "its calls are not recorded"
    peers = [each for each in calls if each is not call and each.get("method") == call["method"]]
    arguments = call["arguments"]
    differing = {name for each in peers for name, text in arguments.items() if each["arguments"].get(name) != text}
    shown = [name for name, text in arguments.items() if name in differing or text.endswith("]")]
    shown.sort(key=lambda name: (name not in differing, name.count(".") + name.count("[")))
    parts = [call["method"], call["mode"], *(f"{name} {arguments[name]}" for name in shown[:_MOST_ARGUMENTS])]
    if len(shown) > _MOST_ARGUMENTS:
        parts.append(f"and {len(shown) - _MOST_ARGUMENTS} more")
    if peers:
        parts.append(f"traced for: {call['reason']}")
    return "; ".join(filter(None, parts))


def _program(found: Inventory, tag: str, listing: Listing) -> dict[str, Any]:
    made_of, here = listing.ingredients, keys.machine_ingredients()
    foreign = [name for name in here if keys.differences({name: made_of.get(name, "")}, {name: here[name]})]
    state = f"for another {' and '.join(foreign)}" if foreign else "whole"
    return {
        "id": listing.id,
        "pieces": len(listing.needs),
        "bytes": found.size(listing.entries(tag)),
        "last_used": _when(found.last_used([layout.program_name(tag, listing.id)])),
        "torch": made_of.get("torch", "").partition(" ")[0],
        "backend": made_of.get("backend", "").replace("'", ""),
        "dynamic_dims": made_of.get("dynamic dims", ""),
        "cpu": _needs(keys.instruction_sets(made_of)),
        "state": state if all(name in found.files for name in listing.entries(tag)) else "partly evicted",
        "call": _call_of(found.store, layout.program_name(tag, listing.id)),
        "ingredients": made_of,
    }


def verify(arguments: argparse.Namespace) -> CommandResult:
    found = Inventory(store_of(arguments))
    problems, incomplete = found.problems(), [f"{listing.id} of {tag!r}" for tag, listing in found.incomplete()]
    lines = [f"{name} is {problem}" for name, problem in problems.items()]
    lines += [f"The program {name} lacks an entry, and will be compiled again" for name in incomplete]
    verdict = f"{len(problems)} damaged. `magi-compiler cache prune` removes them." if problems else "none damaged."
    lines.append(f"Checked {_count(len(found.files), 'entry', 'entries')} in {found.store.root}: {verdict}")
    data = {"entries": len(found.files), "damaged": problems, "incomplete": incomplete}
    return CommandResult(data, "\n".join(lines), is_success=not problems)


def prune(arguments: argparse.Namespace) -> CommandResult:
    limit = config_of(arguments).cache_max_bytes if arguments.max_bytes is None else arguments.max_bytes
    store = store_of(arguments)
    return _removed(Inventory(store).prune(limit, arguments.older_than), store)


def clear(arguments: argparse.Namespace) -> CommandResult:
    store = store_of(arguments)
    return _removed(Inventory(store).clear([*arguments.tags, *arguments.tag]), store)


def _removed(removal: Removal, store: Store) -> CommandResult:
    what = f"{_count(removal.entries, 'entry', 'entries')} ({byte_size(removal.bytes)})"
    return CommandResult(dataclasses.asdict(removal), f"Removed {what} from {store.root}")


def export(arguments: argparse.Namespace) -> CommandResult:
    return _moved(bundle.export_bundle(store_of(arguments), arguments.file, arguments.tag), "Exported", arguments.file)


def import_(arguments: argparse.Namespace) -> CommandResult:
    store = store_of(arguments)
    return _moved(
        bundle.import_bundle(store, arguments.file, config_of(arguments).cache_max_bytes), "Imported", store.root
    )


def _moved(summary: bundle.Summary, verb: str, destination: Path) -> CommandResult:
    for line in summary.skipped:
        print(f"Left out {line}", file=sys.stderr)
    tags = ", ".join(map(repr, summary.tags))
    return CommandResult(
        dataclasses.asdict(summary), f"{verb} {_count(summary.programs, 'program')} of {tags} to {destination}"
    )
