"""Making each parallel region in Inductor's kernels decide from the sizes of the call whether to wake other threads."""

import re
from collections import Counter
from collections.abc import Sequence

# Work is counted in statements, each of about one cycle. Below this much, other threads cost more than they save.
_WORTH_THREADS = 16384
_COSTS = (
    (re.compile(r"\b(exp|log|erf|tanh?|sinh?|cosh?|pow|sigmoid|welford_combine)\w*\("), 20),
    (re.compile(r"_ptr\d"), 3),  # a load or a store
)
_LANES = "8"  # about the trips of a loop over one vector's lanes

_REGION = re.compile(r"\s*#pragma omp parallel( num_threads\(\d+\))?")
_ANY_LOOP = re.compile(r"\s*(for|while) ?\(")
_LOOP = re.compile(r"\s*for\(int64_t (x\d+)=[^;]*; \1<(?P<end>[^;]*); \1\+=static_cast<int64_t>\((?P<step>\d+)L+\)\)")
_LANE_LOOP = re.compile(r"\s*for ?\(\w+ (x\d+_(inner|tail)|i) ?=")
_LOCAL_NAME = re.compile(r"\b(x|tmp)\d")


def threaded_by_size(source: str) -> str:
    """A region whose loops are not understood is left as it is."""
    lines = source.split("\n")
    for number, line in enumerate(lines):
        if _REGION.fullmatch(line) and (work := _work(lines[number + 1 :], _indent(line))):
            lines[number] += f" if({work} >= {_WORTH_THREADS})"
    return "\n".join(lines)


def _work(lines: Sequence[str], region_indent: int) -> str | None:
    """A C++ expression for the work of the block with which these lines begin."""
    loops: list[tuple[int, str]] = []  # the indent and the trip count of each open loop
    costs: Counter[tuple[str, ...]] = Counter()  # of one trip, by the trip counts of the loops around it
    for line in lines:
        text, indent = line.strip(), _indent(line)
        if text == "}" and indent == region_indent:
            return " + ".join(" * ".join([f"{cost}.0", *trips]) for trips, cost in costs.items() if trips)
        if text == "}" and loops and loops[-1][0] == indent:
            loops.pop()
        elif _ANY_LOOP.match(line):
            if (trips := _trips(line)) is None:
                return None
            loops.append((indent, trips))
        elif text.endswith(";"):
            costs[tuple(each for _, each in loops)] += next((cost for kind, cost in _COSTS if kind.search(text)), 1)
    return None


def _trips(loop: str) -> str | None:
    if (match := _LOOP.fullmatch(loop)) and not _LOCAL_NAME.search(match["end"]):
        return f"(({match['end']} + {int(match['step']) - 1}) / {match['step']})"
    return _LANES if _LANE_LOOP.match(loop) else None


def _indent(line: str) -> int:
    return len(line) - len(line.lstrip())
