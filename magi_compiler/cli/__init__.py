"""The command `magi-compiler`. The cache commands import no torch."""

import argparse
import io
import json
import os
import sys
from collections.abc import Callable, Sequence
from pathlib import Path

from magi_compiler._version import __version__
from magi_compiler.cli import cache
from magi_compiler.cli.outcome import CommandResult
from magi_compiler.errors import MagiError

_Run = Callable[[argparse.Namespace], CommandResult]


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command. Returns 0 on success, 1 for an error or failed check, 2 for bad usage and 130 if interrupted."""
    if isinstance(sys.stdout, io.TextIOWrapper):  # a tag or a path may have letters that the locale lacks
        sys.stdout.reconfigure(errors="backslashreplace")
    words = list(sys.argv[1:] if argv is None else argv)
    is_run = words[:1] == ["run"] and words[1:2] not in ([], ["-h"], ["--help"])  # the rest is not ours to parse
    arguments = argparse.Namespace(run=_run, command=words[1:]) if is_run else _parser().parse_args(words)
    try:
        outcome = arguments.run(arguments)
        if arguments.json or outcome.text:
            print(json.dumps(outcome.data, indent=2) if arguments.json else outcome.text, flush=True)
    except MagiError as error:
        print(f"magi-compiler: {error}", file=sys.stderr)
        return 1
    except BrokenPipeError:  # as under `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except KeyboardInterrupt:
        return 130
    return 0 if outcome.is_success else 1


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="magi-compiler", description="A compiler front end for PyTorch.")
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    run = commands.add_parser(
        "run",
        help="run unedited code with magi_compiler standing in for torch.compile",
        description="Run unedited code with magi_compiler standing in for torch.compile, in its child processes too.",
        usage="magi-compiler run (SCRIPT | -m MODULE | PROGRAM) [ARGUMENT ...]",
    )
    run.add_argument(
        "command", nargs="+", metavar="SCRIPT", help="what would follow `python`, or a program such as torchrun"
    )
    demo = commands.add_parser("demo", help="compile a model, restart from the cache, and print the times")
    demo.add_argument("--model", metavar="NAME", help="a Hugging Face model or folder (default: a built-in DiT)")
    demo.set_defaults(run=_demo, json=False)
    _add(commands, "doctor", "check the versions, compiler, devices, native extension and cache", _doctor)

    actions = commands.add_parser("cache", help="look at, clean and move caches").add_subparsers(
        required=True, metavar="ACTION"
    )
    _add(actions, "list", "list the tags, with their programs and sizes", cache.list_tags)
    _add(actions, "show", "list one tag's programs", cache.show).add_argument(
        "tag", type=_tag, metavar="TAG", help="a model_tag"
    )
    _add(actions, "verify", "check every entry; exit with 1 if one is damaged", cache.verify)
    prune = _add(actions, "prune", "remove damaged entries, then the least recently used", cache.prune)
    prune.add_argument("--max-bytes", type=cache.size, metavar="SIZE", help="such as 500MB (default: cache_max_bytes)")
    prune.add_argument("--older-than", type=cache.duration, metavar="AGE", help="also all unused for 30d, 12h or so")
    clear = _add(actions, "clear", "remove some tags, or every entry", cache.clear)
    clear.add_argument("tags", nargs="*", type=_tag, metavar="TAG", help="only these model_tags")
    export = _add(actions, "export", "write the cache's programs to one file", cache.export)
    for each in (export, _add(actions, "import", "check a bundle, then add it to the cache", cache.import_)):
        each.add_argument("file", type=Path, metavar="FILE", help="the bundle")
    for each in (export, clear):
        each.add_argument("--tag", action="append", default=[], type=_tag, help="only this model_tag; may be repeated")
    return parser


def _add(
    commands: "argparse._SubParsersAction[argparse.ArgumentParser]", name: str, summary: str, run: _Run
) -> argparse.ArgumentParser:
    added = commands.add_parser(name, help=summary, description=f"{summary.capitalize()}.")
    added.add_argument("--cache-dir", metavar="DIR", help="the cache (default: the setting cache_root_dir)")
    added.add_argument("--json", action="store_true", help="print the result as JSON")
    added.set_defaults(run=run)
    return added


def _tag(text: str) -> str:
    """Decode a tag as UTF-8, since under an ASCII locale Python leaves an argument's other bytes undecoded."""
    return text.encode(errors="surrogateescape").decode(errors="surrogateescape")


def _run(arguments: argparse.Namespace) -> CommandResult:
    from magi_compiler.cli.run import run

    run(arguments.command)


def _demo(arguments: argparse.Namespace) -> CommandResult:
    from magi_compiler.demo.run import run_demo

    run_demo(arguments.model)
    return CommandResult(None, "")


def _doctor(arguments: argparse.Namespace) -> CommandResult:
    from magi_compiler.cli.doctor import doctor

    return doctor(arguments)
