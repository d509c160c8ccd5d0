"""The command `magi-compiler`. The cache commands import no torch."""

import argparse
import dataclasses
import json
import sys
from collections.abc import Callable, Sequence
from pathlib import Path

from magi_compiler._version import __version__
from magi_compiler.cache import bundle
from magi_compiler.cache.store import Store
from magi_compiler.config import CompileConfig
from magi_compiler.errors import MagiError


def main(argv: Sequence[str] | None = None) -> int:
    """Returns 0 on success, 1 for an error, 2 for bad usage, and 130 when interrupted."""
    arguments = _parser().parse_args(argv)
    try:
        arguments.run(arguments)
    except MagiError as error:
        print(f"magi-compiler: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    return 0


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="magi-compiler", description="A compiler front end for PyTorch.")
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    demo = commands.add_parser("demo", help="compile a model, restart from the cache, and print the times")
    demo.add_argument("--model", metavar="NAME", help="a Hugging Face model or folder (default: a built-in DiT)")
    demo.set_defaults(run=_demo)

    actions = commands.add_parser("cache", help="move caches between machines").add_subparsers(
        required=True, metavar="ACTION"
    )

    def action(name: str, summary: str, run: Callable[[argparse.Namespace], None]) -> argparse.ArgumentParser:
        added = actions.add_parser(name, help=summary, description=summary)
        added.add_argument("file", type=Path, metavar="FILE", help="the bundle")
        added.add_argument("--cache-dir", metavar="DIR", help="the cache (default: the setting cache_root_dir)")
        added.add_argument("--json", action="store_true", help="print the result as JSON")
        added.set_defaults(run=run)
        return added

    export = action("export", "write the cache's programs to one file", _export)
    export.add_argument("--tag", action="append", default=[], help="only this model_tag; may be repeated")
    action("import", "check a bundle, then add it to the cache", _import)
    return parser


def _demo(arguments: argparse.Namespace) -> None:
    from magi_compiler.demo.run import run_demo

    run_demo(arguments.model)


def _config(arguments: argparse.Namespace) -> CompileConfig:
    return CompileConfig() if arguments.cache_dir is None else CompileConfig(cache_root_dir=arguments.cache_dir)


def _export(arguments: argparse.Namespace) -> None:
    config = _config(arguments)
    store = Store(config.cache_root_dir, config.trust_shared_cache)
    _show(arguments, bundle.export_bundle(store, arguments.file, arguments.tag), "Exported", arguments.file)


def _import(arguments: argparse.Namespace) -> None:
    config = _config(arguments)
    store = Store(config.cache_root_dir, config.trust_shared_cache)
    _show(arguments, bundle.import_bundle(store, arguments.file, config.cache_max_bytes), "Imported", store.root)


def _show(arguments: argparse.Namespace, summary: bundle.Summary, verb: str, destination: Path) -> None:
    if arguments.json:
        print(json.dumps(dataclasses.asdict(summary)))
        return
    programs = f"{summary.programs} program{'' if summary.programs == 1 else 's'}"
    print(f"{verb} {programs} of {', '.join(map(repr, summary.tags))} to {destination}")
    for line in summary.skipped:
        print(f"Left out {line}", file=sys.stderr)
