"""Rewriting the OpenMP regions of Inductor's kernels, so that large work runs on the threads of our C++ runner.

Each loop nest of a region becomes a call of `in_parts` (parts.h). A region of another form, such as a whole reduction
with a partial result for each thread, stays OpenMP's, and the runner leaves its own region to call that kernel.
"""

import re
from collections import Counter
from collections.abc import Sequence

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
_REGION = re.compile(r"\s*#pragma omp parallel( num_threads\((?P<threads>\d+)\))?")
_REGION_START = ["{", "int tid = omp_get_thread_num();"]
_SHARED_LOOP = re.compile(r"\s*#pragma omp for( collapse\((?P<depth>\d+)\))?")
_NEEDS_A_REGION = re.compile(
    r"#pragma omp (?!simd)|\b(tid|omp_get_(thread_num|num_threads)|at::parallel_\w+|at::get_thread_num)\b"
)
_ANY_LOOP = re.compile(r"\s*(for|while) ?\(")
_LOOP = re.compile(
    r"\s*for\(int64_t (?P<name>x\d+)=(?P<start>[^;]*); \1<(?P<end>[^;]*); "
    r"\1\+=static_cast<int64_t>\((?P<step>\d+)L+\)\)"
)
_ZERO = re.compile(r"static_cast<int64_t>\(0L+\)")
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
    """Make each parallel region use threads only for large work. One whose loops are not understood always does."""
    lines = source.split("\n")
    for start, pragma in reversed(list(enumerate(lines))):
        if not (region := _REGION.fullmatch(pragma)) or (end := _block_end(lines, start)) is None:
            continue
        threads = region["threads"] or "omp_get_max_threads()"
        if _indent(pragma) == _BODY_INDENT and (nests := _region_in_parts(lines[start + 1 : end], threads)):
            lines[start : end + 1] = nests
        elif work := _work(lines[start + 1 : end]):
            lines[start] += f" if({work} >= {_WORTH_THREADS})"
    return "\n".join(lines)


def starts_a_region(source: str) -> bool:
    """Whether a rewritten kernel still starts a parallel region, which inside the runner's would get one thread."""
    return "#pragma omp parallel" in source or "at::parallel_" in source


def _block_end(lines: Sequence[str], start: int) -> int | None:
    """The line that closes the block which starts at, or just after, this one."""
    closer = " " * _indent(lines[start]) + "}"
    return lines.index(closer, start) if closer in lines[start:] else None


def _region_in_parts(lines: list[str], threads: str) -> list[str] | None:
    """Rewrite an OpenMP region's shared loops as calls of `in_parts`. Returns None for a region of another form."""
    if [line.strip() for line in lines[:2]] != _REGION_START:
        return None
    rewritten, start = list[str](), 2
    while start < len(lines):
        if (end := _block_end(lines, start)) is None:
            return None
        if (block := _block_in_parts(lines[start : end + 1], threads)) is None:
            return None
        rewritten, start = rewritten + block, end + 1
    return None if any(map(_NEEDS_A_REGION.search, rewritten)) else rewritten


def _block_in_parts(block: list[str], threads: str) -> list[str] | None:
    if block[0].strip() == "#pragma omp single":
        return block[1:]
    if block[0].strip() != "{" or (limited := _with_own_iterations(block)) is None:
        return None
    count = f"{work} >= {_WORTH_THREADS} ? {threads} : 1" if (work := _work(block)) else threads
    return [f"in_parts({count}, [=](Part part) __attribute__((always_inline))", *limited, ");"]


def _with_own_iterations(block: list[str]) -> list[str] | None:
    """The block with its `omp for` loops limited to the iterations of `part`. None unless they are its outermost."""
    shared = [(at, found) for at, line in enumerate(block) if (found := _SHARED_LOOP.fullmatch(line))]
    if len(shared) != 1 or _indent(shared[0][1].string) != _indent(block[0]) + _BODY_INDENT:
        return None
    ((pragma, match),) = shared
    positions = [pragma + 1 + 2 * level for level in range(int(match["depth"] or 1))]
    loops = [loop for at in positions if (loop := _LOOP.fullmatch(block[at])) and _ZERO.fullmatch(loop["start"])]
    trips = [each for loop in loops if (each := _trips(loop.string))]
    if len(trips) < len(positions):
        return None
    block, row = list(block), "0"
    block[pragma] = f"const Iterations own = part.of({' * '.join(trips)}); if (own.start >= own.stop) return;"
    for level, (at, loop) in enumerate(zip(positions, loops, strict=True)):
        name, step, inner = loop["name"], loop["step"], " * ".join(["1", *trips[level + 1 :]])
        row = f"{row} * {trips[level]}"
        first, end = f"own.first({row}, {inner}) * {step}", f"own.end({row}, {inner}, {trips[level]}) * {step}"
        block[at] = f"for(int64_t {name} = {first}, {name}_end = {end}; {name} < {name}_end; {name} += {step})"
        row = f"({row} + {name} / {step})"
    return block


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
