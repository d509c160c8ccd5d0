"""What traced code does to a caller's container is what eager does, on the first call and on later ones."""

import collections
import warnings

import pytest
import torch
from support import close, compiled_only

from magi_compiler import magi_compile


class List(list):
    pass


class Set(set):
    pass


class Deque(collections.deque):
    pass


def bounded():
    return collections.deque([1, 2, 3], maxlen=3)


def ordered():
    return collections.OrderedDict(a=1, b=2, c=3)


TRACED = [
    (bounded, "c.append(8); c.append(9); r = c[0]"),
    (bounded, "c.appendleft(9)"),
    (bounded, "c.extend([8, 9])"),
    (bounded, "r = c.maxlen"),
    (bounded, "r = c.copy(); r.append(9)"),
    (lambda: {1, 2, 3}, "c -= {1}"),
]
MAY_BREAK = [
    (ordered, "c.move_to_end('a')"),
    (ordered, "c.move_to_end('b', last=False); c['z'] = 9"),
    (lambda: [1, 2], "c *= 2"),
    (lambda: List([1, 2]), "c += [9]"),
    (lambda: List([1, 2]), "r = c + [9], c == List([1, 2])"),
    (lambda: Set({1, 2}), "c.add(4)"),
    (lambda: Set({1, 2}), "c |= {4}"),
    (lambda: Set({1, 2}), "c ^= {1, 4}"),
    (lambda: Deque([1, 2], 2), "c.append(9)"),
    (lambda: Deque([1, 2], 2), "c.rotate(1); r = c.copy()"),
]


@pytest.mark.parametrize("make, statement", TRACED + MAY_BREAK, ids=[text for _, text in TRACED + MAY_BREAK])
def test_a_statement(make, statement):
    scope = {"List": List}
    exec(f"def function(x, c):\n    r = None\n    {statement}\n    return x + 1, r, len(c)", scope)
    compiled, mine, theirs = magi_compile(scope["function"]), make(), make()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*has a graph break")
        for _ in range(3):
            found, expected = compiled(torch.ones(1), mine), scope["function"](torch.ones(1), theirs)
            assert repr((found, mine)) == repr((expected, theirs))
    if (make, statement) in TRACED:
        compiled_only(compiled)


def test_a_history_of_tensors_keeps_its_length(inductor):
    def step(x, history):
        history.append(x * 2)
        return history[0] + history[-1]

    compiled = magi_compile(step)
    for limit in (None, 2):
        mine, theirs = (collections.deque([torch.zeros(3), torch.ones(3)], limit) for _ in range(2))
        for x in torch.randn(1 if limit is None else 4, 3).unbind():
            close(compiled(x, mine), step(x, theirs))
        close(list(mine), list(theirs))
    compiled_only(compiled, traces=2)
