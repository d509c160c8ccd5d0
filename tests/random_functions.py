"""Random Python functions with graph breaks, and the check that one does the same when it is compiled.

`a`, `b` and `c` are tensors, `p` and `q` other objects, and `later` is a closure. Each `probe` is a break, and notes
which of the objects that were passed to `watch` are alive.
"""

import contextlib
import gc
import random
import runpy
import sys
import textwrap
import weakref

import torch

from magi_compiler import explain, magi_compile

WORK = [
    "{t} = {u}.sin() + 1",
    "{t} = ({u} * {v}).cos()",
    "{t} = {u}",
    "{t} = {u}.contiguous()[:]",
    "{t}, {u} = {v} * 0.5, {t}",
    "{t} += torch.rand(3)",
    "{t} = {u}.tanh() if n % 2 else {v}",
    "{t} = torch.stack([{u} * k for k in range(2)]).sum(0)",
    "{t} = items.pop() * 0.5 if items else {u}",
    "{t} = next(rows({u})) + 1",
    "{t} = sum(rows({u}))",
    "{t} = {u} + {o}.size",
    "{t} = later({u} * 0.5)",
    "{t} = helper({u}.cos(), {o}) + 1",
    "{o} = Plain({t} * 2)",
    "{o} = {r}",
    "{o} = [{r}, {t}][0]",
    "{o}.value = {t} - 1",
    "{o}.size += 1",
    "{o}, state.held = state.held, {r}",
    "items.append({t})",
    "items = [{t}, {u} + 1]",
    "n += 1",
    "events.append(n)",
    "later = lambda z: z * {t}",
    "def later(z):\n    nonlocal {t}\n    {t} = {t}.cos()\n    return z + {t}",
    "del {t}\n{t} = {u} + 1",
    "del {o}\n{o} = Plain({t})",
    "del {t}",
    "events.append(sys.exc_info()[0] is None)",
    "if n % 2: raise ValueError(n)",
    "if n % 3 == 0: return {t} * 2",
]
BREAKS = [
    "probe()",
    "watch({t})",
    "watch({t}), watch({u})",
    "watch({o})",
    "{t} = watch({u} * 0.5) + 1",
    "{t} = probe({u}.sin(), watch({v} + 1))",
    "{o} = watch(Plain({t}))",
    "{o} = Noisy({t})",
    "{t} = Noisy({u} + 1).value.sin()",
    "items.append(watch({t}.cos()))",
    "{t} = watch({u} + 1) + fail(n)",
    "{t} = {u} * float({v}.sum() > 2)",
    "vars({o})['size'] = 2",
    "later = (lambda kept: lambda z: z + next(kept, 1))(rows({t}))",
]
COMPOUND = [
    "if {t}.sum() > 2:\n{body}",
    "if n > 1:\n{body}\nelse:\n{other}",
    "for n in range(2):\n{loop}",
    "for {t} in rows({u}):\n{loop}",
    "for {t} in [{u}, {v} + 1]:\n{loop}\nelse:\n{other}",
    "while more():\n{loop}",
    "with torch.no_grad():\n{body}",
    "with noting() as {o}:\n{body}",
    "with contextlib.suppress(ValueError, UnboundLocalError):\n{body}",
    "try:\n{body}\nexcept (ValueError, UnboundLocalError) as error:\n    events.append(type(error))\n{other}",
    "try:\n    fail(1)\nexcept ValueError:\n{body}",
    "try:\n{body}\nexcept ValueError:\n{other}\n    raise",
    "try:\n{body}\nfinally:\n{other}",
]
JUMPS = ["if n % 2: break", "if {t}.sum() > 2: continue"]
MODULE = """\
from random_functions import *

def helper(a, p):
    b, c, q, n, items, later = a + 1, a, p, 1, [], torch.sin
{helper}
    return a + b

def function(x, n):
    a, b, c = x + 1, x * 2, x.cos()
    p, q, items, later = Plain(b), state.held, [], torch.cos
{function}
    probe()
    return a, p.value
"""

events, watched = [], []


class Plain:
    def __init__(self, value):
        self.value, self.size = value, 1


class Noisy(Plain):
    freed = 0

    def __del__(self):
        Noisy.freed += 1


state = Plain(None)


@torch.compiler.disable
def watch(value):
    watched.append(weakref.ref(value))
    return value


@torch.compiler.disable
def probe(value=None, *_):
    alive = [each() is not None for each in watched]
    events.append((alive, Noisy.freed, torch.is_grad_enabled(), sys.exc_info()[0]))
    return value


@torch.compiler.disable
def more():
    events.append("more")
    return events.count("more") in (1, 2, 4, 7)


@torch.compiler.disable
def fail(number):
    if number % 2:
        raise ValueError(number)
    return 1


def rows(tensor):
    try:
        yield tensor + 1
        yield tensor * 0.5
    finally:
        events.append("closed")


@contextlib.contextmanager
def noting():
    events.append("entered")
    try:
        yield Plain(None)
    finally:
        events.append("left")


def block(rng, length, depth, is_in_loop, work):
    lines = []
    for _ in range(length):
        names = dict(zip("tuvor", [*rng.choices("abc", k=3), *rng.choices("pq", k=2)], strict=True))
        if depth > 0 and rng.random() < 0.35:
            kinds = {"body": is_in_loop, "other": is_in_loop, "loop": True}
            inner = {name: block(rng, rng.randint(1, 3), depth - 1, flag, work) for name, flag in kinds.items()}
            lines.append(rng.choice(COMPOUND).format(**names, **inner))
        else:
            lines.append(rng.choice(BREAKS if rng.random() < 0.3 else work + JUMPS * 2 * is_in_loop).format(**names))
    return textwrap.indent("\n".join(lines), "    ")


def source_for(seed):
    rng = random.Random(seed)
    helper = block(rng, rng.randint(1, 3), 1, False, [each for each in WORK if "helper" not in each])
    return MODULE.format(helper=helper, function=block(rng, rng.randint(2, 5), 2, False, WORK))


def outcome(function, *args):
    """All that one call does. The collector is off, so that an object in a cycle counts as alive."""
    events.clear(), watched.clear()
    state.held = watch(Plain(torch.ones(3)))
    Noisy.freed = 0
    torch.manual_seed(0)
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        try:
            result = function(*args)
        except (ValueError, NameError) as error:
            result = type(error), type(error.__context__)
        result = [each.tolist() if torch.is_tensor(each) else each for each in result]
        probe()
    finally:
        if was_enabled:
            gc.enable()
    return result, list(events), torch.rand(1).item()


def check(seed, folder):
    """Compare a first call, a second, and one after a restart. Returns the report of the first two."""
    (path := folder / f"case{seed}.py").write_text(source := source_for(seed))
    function, args = runpy.run_path(str(path))["function"], (torch.tensor([0.1, 0.5, 0.9]), seed % 3)
    expected = outcome(function, *args)
    first, restarted = (magi_compile(function, model_tag=path.stem) for _ in range(2))
    for call, target in enumerate((first, first, restarted)):
        assert outcome(target, *args) == expected, f"seed {seed}, call {call}\n{source}"
    assert explain(restarted).traces == 0, f"seed {seed}\n{source}\n{explain(restarted)}"
    return explain(first)
