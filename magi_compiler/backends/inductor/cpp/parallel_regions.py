"""Making each parallel region in Inductor's kernels decide on each call whether to wake other threads, and how many."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence

from magi_compiler._torch import generated
from magi_compiler.errors import CompileError

# Work is counted in statements, each of about one cycle. Below this much, other threads cost more than they save.
_WORTH_THREADS = 16384
_COSTS = (
    (re.compile(r"\b(exp|log|erf|tanh?|sinh?|cosh?|pow|sigmoid|welford_combine)\w*\("), 20),
    (re.compile(r"_ptr\d"), 3),  # a load or a store
)
_LANES = "8"  # about the trips of a loop over one vector's lanes

_BODY_INDENT = 4
_SIGNATURE = re.compile(r"void +kernel\(([^()]*)\)\s*\{")
_ALIAS = re.compile(r" *auto (\w+) = (\w+);")
_REGION = re.compile(r"\s*#pragma omp parallel( num_threads\(\d+\))?")
_ANY_LOOP = re.compile(r"\s*(for|while) ?\(")
_LOOP = re.compile(r"\s*for\(int64_t (x\d+)=[^;]*; \1<(?P<end>[^;]*); \1\+=static_cast<int64_t>\((?P<step>\d+)L+\)\)")
_LANE_LOOP = re.compile(r"\s*for ?\(\w+ (x\d+_(inner|tail)|i) ?=")
_LOCAL_NAME = re.compile(r"\b(x|tmp)\d")
_FIXED_COUNT = re.compile(rf"({re.escape(generated.FIXED_THREAD_COUNT)})\d+;")


def for_any_thread_count(source: str) -> str:
    """Make a template read the thread count on each call, or more threads would overrun its per-thread buffers."""
    source, replaced = _FIXED_COUNT.subn(r"\1at::get_num_threads();", source)
    if "at::get_thread_num()" in source and not replaced:
        raise CompileError(
            "One of Inductor's kernels has the thread count built in, in a way that magi_compiler does not know. "
            "Please report this. Meanwhile, list its op in pass_config.skip_ops."
        )
    return source


def threaded_by_size(source: str) -> str:
    """Make each parallel region use threads only for large work. One whose loops are not understood is left as is."""
    lines, variables = source.split("\n"), _variables(source)
    for start, pragma in enumerate(lines):
        closer = " " * _indent(pragma) + "}"
        if not (_REGION.fullmatch(pragma) and closer in lines[start:]):
            continue
        end = lines.index(closer, start)
        if not (work := _work(lines[start + 1 : end])):
            continue
        condition = f"{work} >= {_WORTH_THREADS}"
        if variables and _indent(pragma) == _BODY_INDENT:
            lines[start], lines[end] = _around_region(pragma, condition, variables, f"region{start}")
        else:
            lines[start] += f" if({condition})"
    return "\n".join(lines)


def _variables(source: str) -> dict[str, str] | None:
    """The types of the kernel's parameters and their aliases. None if its outermost block has other variables."""
    if (signature := _SIGNATURE.search(source)) is None:
        return None
    types = {name: kind for kind, _, name in (each.strip().rpartition(" ") for each in signature[1].split(","))}
    for line in source.split("\n"):
        if _indent(line) != _BODY_INDENT or not line.endswith(";") or generated.DIVISION_ERROR in line:
            continue
        if not ((alias := _ALIAS.fullmatch(line)) and alias[2] in types):
            return None
        types[alias[1]] = types[alias[2]]
    return types


def _around_region(pragma: str, condition: str, variables: Mapping[str, str], name: str) -> tuple[str, str]:
    """The text before a region's block and in place of its last brace, which make it a function.

    Called outside a region, its loops run on the one thread. An `if` clause would do that too, but OpenMP then still
    makes a team and a system call for each barrier, which takes longer than most small kernels.
    """
    call = f"{name}({', '.join(variables)});"
    parameters = ", ".join(f"{kind} {variable}" for variable, kind in variables.items())
    before = f"auto {name} = []({parameters}) __attribute__((noinline))"
    return before, f"}};\nif ({condition}) {{\n{pragma}\n{call}\n}} else {call}"


def _work(lines: Sequence[str]) -> str | None:
    """A C++ expression for the work of the loops in these lines."""
    loops: list[tuple[int, str]] = []  # the indent and the trip count of each open loop
    costs: Counter[tuple[str, ...]] = Counter()  # of one trip, by the trip counts of the loops around it
    for line in lines:
        text, indent = line.strip(), _indent(line)
        if text == "}" and loops and loops[-1][0] == indent:
            loops.pop()
        elif _ANY_LOOP.match(line):
            if (trips := _trips(line)) is None:
                return None
            loops.append((indent, trips))
        elif text.endswith(";"):
            costs[tuple(each for _, each in loops)] += next((cost for kind, cost in _COSTS if kind.search(text)), 1)
    return " + ".join(" * ".join([f"{cost}.0", *trips]) for trips, cost in costs.items() if trips)


def _trips(loop: str) -> str | None:
    if (match := _LOOP.fullmatch(loop)) and not _LOCAL_NAME.search(match["end"]):
        return f"(({match['end']} + {int(match['step']) - 1}) / {match['step']})"
    return _LANES if _LANE_LOOP.match(loop) else None


def _indent(line: str) -> int:
    return len(line) - len(line.lstrip())
