"""Run a bare `magi_compile` on the architectures of transformers, diffusers and timm, shrunk and randomly initialised.

Each is compared with eager at three sizes, and then restarted in another process. Results are added to a file as they
come, and a later run goes on from there. The exit status is 1 if the file holds an exception.
"""

import argparse
import os
import random
import re
import subprocess
import tempfile
from contextlib import closing
from importlib.metadata import version
from pathlib import Path

import magi_compiler
from architectures import measure, processes, results, subjects
from architectures.processes import Server
from architectures.results import Row

# Inductor and gradients cost several times as much, so they go to small models, whenever they are under their share.
# The two together cost the most, and are run only if one of them is asked for.
_INDUCTOR_SHARE, _GRADIENTS_SHARE, _FEW_OPS = 0.3, 0.15, 200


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
    parser.add_argument("--libraries", nargs="+", choices=subjects.LIBRARIES, default=subjects.installed())
    parser.add_argument("--name", default="", metavar="REGEX", help="only those that match, such as 'timm/|/bert$'")
    parser.add_argument("--sample", type=int, metavar="N", help="stop once the file holds N that have run")
    parser.add_argument("--seed", type=int, default=0, help="decides the order, and so the sample")
    parser.add_argument("--backend", choices=["eager", "inductor"], help="for all (default: Inductor for 30%%)")
    parser.add_argument("--gradients", action=argparse.BooleanOptionalAction, help="for all (default: for 15%%)")
    parser.add_argument("--dtype", choices=["float32", "bfloat16"], default="float32", help="of weights and inputs")
    parser.add_argument("--limit", type=int, default=120, metavar="SECONDS", help="of CPU for each process")
    parser.add_argument("--most-ops", type=int, default=1000, metavar="N", help="leave out a model with more in a call")
    parser.add_argument("--quick", action="store_true", help="on Inductor, vary only the batch size")
    parser.add_argument("--retry", action="store_true", help="first run the file's exceptions again")
    parser.add_argument("--build-only", action="store_true", help="find out which build, and compile none")
    parser.add_argument("--totals", action="store_true", help="run nothing; print the totals and each exception")
    return parser.parse_args()


def order(names: dict[str, list[str]], seed: int) -> list[str]:
    """Shuffled, so that any beginning holds the same share of each library."""
    places = {}
    for library, members in names.items():
        shuffled = random.Random(seed).sample(sorted(members), len(members))
        places |= {f"{library}/{name}": index / len(members) for index, name in enumerate(shuffled)}
    return sorted(places, key=places.get)


def _names(given: argparse.Namespace, known: dict[str, Row], server: Server) -> list[str]:
    again = [name for name, row in known.items() if given.retry and "matches" in row and results.exception(row)]
    settled = {name for name, row in known.items() if "matches" in row or not _is_wanted(row, given)}
    names = order({name: server.names(name) for name in given.libraries}, given.seed)
    return [name for name in (*again, *(name for name in names if name not in settled)) if re.search(given.name, name)]


def _sweep(given: argparse.Namespace) -> None:
    known = results.read(given.results)
    libraries = given.libraries
    backends = [] if given.build_only else [given.backend] if given.backend else ["eager", "inductor"]
    setting = {"commit": _commit(), **{name: version(name) for name in ("torch", *libraries)}}
    ran = {name: row for name, row in known.items() if "matches" in row}
    with (
        closing(Server(processes.prepare_for_cold_starts, libraries, backends)) as first,
        closing(Server(processes.prepare_for_restarts, libraries)) as second,
    ):
        for name in _names(given, known, first):
            if given.sample is not None and len(ran) >= given.sample and name not in ran:
                break
            row = _try_building(name, first, ran, given)
            if name in ran or _is_wanted(row, given):
                ran[name] = row = _measure(row, first, second, given.limit)
                print(results.label(row), (results.exception(row) or "passes")[:200], flush=True)
            results.append(given.results, row | setting)


def _is_wanted(row: Row, given: argparse.Namespace) -> bool:
    return row["builds"] and row["ops"] <= given.most_ops and not given.build_only


def _try_building(name: str, server: Server, ran: dict[str, Row], given: argparse.Namespace) -> Row:
    """This also decides on the backend and on gradients. A retry keeps those of the run before."""

    def probe(gradients: bool) -> Row:
        case = {"name": name, "backend": "eager", "gradients": gradients, "batch_only": False, "builds": False}
        case["dtype"] = given.dtype
        return case | server.run(measure.builds, case, os.devnull, given.limit // 8 + 1)

    if name in ran:
        return {key: ran[name][key] for key in ("name", "backend", "gradients", "batch_only", "dtype", "builds", "ops")}
    row = probe(bool(given.gradients))
    if not _is_wanted(row, given):
        return row
    is_small = row["ops"] <= _FEW_OPS
    lacks_inductor = sum(each["backend"] == "inductor" for each in ran.values()) < _INDUCTOR_SHARE * len(ran)
    lacks_gradients = sum(each["gradients"] for each in ran.values()) < _GRADIENTS_SHARE * len(ran)
    backend = given.backend or ("inductor" if is_small and lacks_inductor else "eager")
    may_train = given.gradients is None and (given.backend or backend == "eager") and row["ops"] <= 2 * _FEW_OPS
    if may_train and lacks_gradients and (training := probe(True))["builds"]:
        row = training | {"ops": row["ops"]}
    return row | {"backend": backend, "batch_only": given.quick and backend == "inductor"}


def _measure(row: Row, first: Server, second: Server, limit: int) -> Row:
    with tempfile.TemporaryDirectory() as cache:
        row = row | {"matches": False} | first.run(measure.cold, row, cache, limit)
        if row["matches"]:
            row |= second.run(measure.restart, row, cache, limit)
        if not row["matches"]:
            row = first.run(measure.peer, row, cache, limit) | row
        return row


def _commit() -> str:
    """Of the package that is measured. It is empty if that is not in a checkout."""
    command = ["git", "describe", "--always", "--dirty", "--exclude=*"]
    return subprocess.run(command, cwd=magi_compiler.__path__[0], capture_output=True, text=True).stdout.strip()
