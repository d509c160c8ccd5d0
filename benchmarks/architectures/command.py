"""Run a bare `magi_compile` on the architectures of transformers, diffusers and timm, shrunk and randomly initialised.

Each is compared with eager at three sizes, and then restarted in another process. Results are added to a file as they
come, and a later run goes on from there. The exit status is 1 if the file holds an exception.
"""

import argparse
import random
import re
import subprocess
import tempfile
from contextlib import closing
from importlib.metadata import version
from pathlib import Path

from architectures import measure, processes, results, subjects
from architectures.processes import Server
from architectures.results import Row

_INDUCTOR_TURNS = (False, True, False, False, True, False, False, True, False, False)
_GRADIENTS_EVERY = 7


def main() -> int:
    given = _arguments()
    if not given.totals:
        _sweep(given)
    rows = [row for name, row in results.read(given.results).items() if re.search(given.name, name)]
    print(*results.summary(rows), sep="\n")
    return int(any(results.exception(row) for row in rows if "matches" in row))


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser("architectures", description=__doc__)
    parser.add_argument("results", type=Path, help="the file of JSON lines to write, and to resume from")
    parser.add_argument("--name", default="", metavar="REGEX", help="only those that match, such as 'timm/|/bert$'")
    parser.add_argument("--sample", type=int, metavar="N", help="stop once the file holds N that have run")
    parser.add_argument("--seed", type=int, default=0, help="decides the order, and so the sample")
    parser.add_argument("--backend", choices=["eager", "inductor"], help="for all (default: Inductor for 3 in 10)")
    parser.add_argument("--gradients", action=argparse.BooleanOptionalAction, help="for all (default: for 1 in 7)")
    parser.add_argument("--limit", type=int, default=120, metavar="SECONDS", help="of CPU for each process")
    parser.add_argument("--retry", action="store_true", help="first run the file's exceptions again")
    parser.add_argument("--build-only", action="store_true", help="find out which build, and compile none")
    parser.add_argument("--totals", action="store_true", help="run nothing; print the totals and each exception")
    return parser.parse_args()


def plan(names: dict[str, list[str]], seed: int) -> list[Row]:
    """Every case, in an order of which any beginning has a fair mix of libraries, backends and gradients."""
    places = {}
    for library, members in names.items():
        shuffled = random.Random(seed).sample(sorted(members), len(members))
        places |= {f"{library}/{name}": index / len(members) for index, name in enumerate(shuffled)}
    return [
        {
            "name": name,
            "backend": "inductor" if _INDUCTOR_TURNS[turn % len(_INDUCTOR_TURNS)] else "eager",
            "gradients": turn % _GRADIENTS_EVERY == 3,
        }
        for turn, name in enumerate(sorted(places, key=places.get))
    ]


def _cases(given: argparse.Namespace, known: dict[str, Row]) -> list[Row]:
    again = [row for row in known.values() if given.retry and "matches" in row and results.exception(row)]
    settled = {name for name, row in known.items() if given.build_only or "matches" in row or not row["builds"]}
    planned = plan({name: subjects.library(name).names() for name in subjects.installed()}, given.seed)
    forced = {key: value for key in ("backend", "gradients") if (value := getattr(given, key)) is not None}
    cases = [{key: row[key] for key in ("name", "backend", "gradients")} for row in again]
    cases += [case for case in planned if case["name"] not in settled]
    return [case | forced for case in cases if re.search(given.name, case["name"])]


def _sweep(given: argparse.Namespace) -> None:
    known = results.read(given.results)
    cases = _cases(given, known)
    libraries = sorted({case["name"].partition("/")[0] for case in cases})
    backends = [] if given.build_only else sorted({case["backend"] for case in cases})
    setting = {"commit": _commit(), **{name: version(name) for name in ("torch", *libraries)}}
    ran = {name for name, row in known.items() if "matches" in row}
    with (
        closing(Server(processes.prepare_for_cold_starts, libraries, backends)) as first,
        closing(Server(processes.prepare_for_restarts, libraries)) as second,
    ):
        for case in cases:
            if given.sample is not None and len(ran) >= given.sample and case["name"] not in ran:
                break
            row = _measure(case, first, second, given) | setting
            results.append(given.results, row)
            if "matches" in row:
                ran.add(row["name"])
                print(results.label(row), (results.exception(row) or "passes")[:200], flush=True)


def _measure(case: Row, first: Server, second: Server, given: argparse.Namespace) -> Row:
    with tempfile.TemporaryDirectory() as cache:
        row = case | {"builds": False} | first.run(measure.builds, case, cache, given.limit // 8 + 1)
        if not row["builds"] or given.build_only:
            return row
        row |= {"matches": False} | first.run(measure.cold, case, cache, given.limit)
        if row["matches"]:
            row |= second.run(measure.restart, case, cache, given.limit)
        if not row["matches"]:
            row = first.run(measure.peer, case, cache, given.limit) | row
        return row


def _commit() -> str:
    done = subprocess.run(
        ["git", "describe", "--always", "--dirty", "--exclude=*"], cwd=Path(__file__).parent, capture_output=True
    )
    return done.stdout.decode().strip()
