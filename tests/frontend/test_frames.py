"""A rewritten function does what the original does, wherever it is split. Nothing here is traced."""

import dis
import random
import runpy
import textwrap
import types

from magi_compiler.frontend.breaks import rewrite, sources
from magi_compiler.frontend.breaks.outline import FunctionOutline, Position
from magi_compiler.frontend.breaks.running import UNCOMPILED, NotCompiled, Rewritten, uncompiled

NAMES = "abcde"
SIMPLE = [
    "{0} = note({1}) + 1",
    "{0} = {1} * 2 % 7",
    "{0} += {1}",
    "{0}, {1} = note({2}), 3",
    "{0}: int = note(2)",
    "{0} = note(1) if {1} % 2 else note({2})",
    "note(({0} := {1} + 1))",
    "note([{0} + {1} for {0} in range(2)])",
    "note(sum({0} for _ in range(2)))",
    "later = lambda: {0}",
    "def later():\n    return note({0})",
    "note(later())",
    "note(6 // ({0} % 3))",
    "outer = note(outer + 1)",
    "shared = note(shared + {0})",
    "{0} = shared + bump({1} * 2) - shared * note(note({2}) + 1)",
    "{0} += max(note({1}), bump(2), key=note(abs)).bit_length()",
    "note((shared, bump(1), *[note(shared)], bump(shared)))",
    "del {0}",
    "del ({0}, {1})",
    "{0} = (1, 2, 3)[{1} % 3] + note({2})",
    "if {0} % 3 == 0: return note({1})",
]
COMPOUND = [
    "if note({0}) % 2:\n{body}",
    "if {0} > {1}:\n{body}\nelse:\n{other}",
    "for {0} in range(note(2)):\n{loop}",
    "for {0} in range({1} % 3):\n{loop}\nelse:\n{other}",
    "while more():\n{loop}",
    "with suppress(ZeroDivisionError, NameError):\n{body}",
    "try:\n{body}\nexcept (ZeroDivisionError, NameError) as {0}:\n    {0} = 1\n{other}",
    "try:\n{body}\nexcept ZeroDivisionError:\n{other}\nelse:\n    note({0})\nfinally:\n    note({1})",
    "try:\n{body}\nfinally:\n    {0} = note({1}) + 1",
    "match {0} % 3:\n    case 0:\n        note({1})\n    case {2}:\n        note({2})",
]
FRAME = """\
from contextlib import suppress
events, shared = [], 0
def note(value):
    events.append(value)
    return value
def bump(value):
    global shared
    shared += 1
    return note(value)
def more():
    return note(len(events) < 12)
def make():
    outer = 0
    def function(a, b=2, *, c=3, later=int):
        global shared
        nonlocal outer
{}
        return note(a) + b
    return function
"""


def block(rng, depth, is_in_loop):
    lines = []
    for _ in range(rng.randint(1, 4) + 3 * (depth == 0)):
        names = rng.choices(NAMES, weights=(4, 4, 4, 1, 1), k=3)
        if depth < 2 and rng.random() < 0.35:
            inner = {"body": is_in_loop, "other": is_in_loop, "loop": True}
            blocks = {name: textwrap.indent(block(rng, depth + 1, flag), "    ") for name, flag in inner.items()}
            lines.append(rng.choice(COMPOUND).format(*names, **blocks))
        else:
            jumps = ["if note({0}) % 2: break", "if note({0}) % 3: continue"] * 2 * is_in_loop
            lines.append(rng.choice(SIMPLE + jumps).format(*names))
    return "\n".join(lines)


def random_place(code, rng):
    places = [Position(line) for *_, line in code.co_lines() if line] + [Position()]
    calls = [step for step in dis.get_instructions(code) if step.opname == "CALL"]  # from Python 3.11
    return rng.choice(places + [Position(step.positions.lineno, step.positions[2:]) for step in calls] * 8)


def split(function, where, run_region):
    rewritten = Rewritten(FunctionOutline(function, sources.source_of(function), True), uncompiled, run_region)
    return lambda *args: rewritten.prepare(function, where, args, {})()


def split_at_random(function, rng, regions):
    def run_region(region, inputs):
        if rng.random() < 0.4:
            return NotCompiled(random_place(region.__code__, rng)) if rng.random() < 0.9 else UNCOMPILED
        scope, cells = region.__globals__, region.__closure__ or ()
        before = len(scope["events"]), scope["shared"], [cell_values(cell) for cell in cells]
        try:
            outcome = region(*inputs)
        except (NameError, ZeroDivisionError):  # a trace would stop there, and have had no effect
            del scope["events"][before[0] :]
            scope["shared"] = before[1]
            for cell, values in zip(cells, before[2], strict=True):
                set_cell(cell, values)
            return NotCompiled(random_place(region.__code__, rng))
        regions.append(region)
        return outcome

    return split(function, random_place(function.__code__, rng), run_region)


def cell_values(cell):
    return [] if cell == types.CellType() else [cell.cell_contents]


def set_cell(cell, values):
    cell.cell_contents = values[0] if values else None
    if not values:
        del cell.cell_contents


def outcome(path, argument, change):
    function = runpy.run_path(path)["make"]()
    try:
        result = change(function)(argument)
    except (NameError, ZeroDivisionError) as error:
        result = type(error)
    return result, function.__globals__["events"], function.__globals__["shared"]


def test_random_functions_do_the_same_when_split(tmp_path, count=25):
    regions = []
    for seed in range(count):
        rng, path = random.Random(seed), tmp_path / f"case{seed}.py"
        path.write_text(FRAME.format(textwrap.indent(block(rng, 0, False), " " * 8)))
        for argument in range(3):
            actual = outcome(str(path), argument, lambda function: split_at_random(function, rng, regions))  # noqa: B023
            assert actual == outcome(str(path), argument, lambda function: function), path.read_text()
    assert len(regions) > count


class Base:
    def value(self, x):
        return x + 1


class Derived(Base):
    __hidden = 10

    def value(self, x, *rest, **options):
        __local = super().value(x) * self.__hidden
        abs(x)
        return __local + super().value(len(rest) + len(options))

    def names(self, x):
        y = x + 1
        abs(y)
        return sorted(locals())


def test_a_method_keeps_super_and_its_private_names():
    where = Position(Derived.value.__code__.co_firstlineno + 2)
    assert split(Derived.value, where, lambda region, inputs: region(*inputs))(Derived(), 3) == Derived().value(3)


def test_a_function_that_looks_at_its_locals_finds_no_others():
    outline = FunctionOutline(Derived.names, sources.source_of(Derived.names), True)
    hooked = rewrite.with_code(Derived.names, rewrite.hooked(outline, uncompiled))
    assert not outline.statements and hooked(Derived(), 3) == Derived().names(3)


def test_a_lambda_is_not_taken_for_another_on_its_line(tmp_path):
    (path := tmp_path / "lambdas.py").write_text("one = lambda x: x + 1; two = lambda x: x + 2\n")
    assert sources.source_of(runpy.run_path(str(path))["two"]) is None


def test_a_source_that_was_edited_after_the_import_is_not_used(tmp_path):
    (path := tmp_path / "edited.py").write_text("def function(x):\n    return x + 1\n")
    function = runpy.run_path(str(path))["function"]
    path.write_text("def function(x):\n    return x + 2\n")
    assert sources.source_of(function) is None
    assert sources.source_of(runpy.run_path(str(path))["function"]) is not None
