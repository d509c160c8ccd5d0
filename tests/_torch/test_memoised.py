"""Functions under `functools.lru_cache`, which Dynamo traces as if they had no cache."""

import functools
import random

import pytest
import torch
from support import close, compiled_only, is_hit, settings, unstored

from magi_compiler import explain, magi_compile

pytestmark = pytest.mark.filterwarnings("ignore:Dynamo detected a call to a `functools.lru_cache`")
X = torch.ones(4)


@pytest.mark.parametrize("draw", [lambda size: torch.randn(size), lambda size: random.uniform(0, size)])
def test_random_numbers_are_drawn_once(draw):
    noise = functools.cache(draw)

    def function(x):
        y = x.sin()
        z = noise(4)
        return y + z

    compiled = magi_compile(function, config_patch=settings(fullgraph=False))
    close([compiled(X), compiled(X)], [function(X)] * 2)
    assert "draws random numbers" in explain(compiled).breaks[0].cause and explain(compiled).unique_pieces


def test_a_pure_one_is_traced():
    table = functools.cache(lambda size: torch.arange(size) * 2)
    close((compiled := magi_compile(lambda x: x + table(4)))(X), X + table(4))
    compiled_only(compiled, traces=1)


class Options:
    def __init__(self):
        self.scale = 2.0


@pytest.mark.parametrize(
    "make, read, write",
    [
        (Options, lambda found: found.scale, lambda found: setattr(found, "scale", 5.0)),
        (lambda: {"scale": 2.0}, lambda found: found["scale"], lambda found: found.update(scale=5.0)),
        (lambda: [2.0], lambda found: found[-1], lambda found: found.append(5.0)),
    ],
)
def test_a_change_to_a_singleton_is_seen(make, read, write):
    options = functools.cache(lambda: make())
    compiled = magi_compile(lambda x: x * read(options()))
    close(compiled(X), X * 2)
    write(options())
    close(compiled(X), X * 5)
    options.cache_clear()
    close(compiled(X), X * 2)
    compiled_only(compiled, traces=2)


def test_a_singleton_keeps_what_compiled_code_writes_to_it():
    state = functools.cache(lambda: {"last": None})

    def function(x):
        state()["last"] = x + 1
        return x * 2

    (compiled := magi_compile(function))(X)
    close(state()["last"], X + 1)
    compiled_only(compiled)


@unstored
def test_dynamos_own_checker_asks_the_cache_too():
    options = functools.cache(lambda name: Options())

    def function(x):
        return torch.nn.Parameter(x, requires_grad=False) * options("{a}").scale

    compiled = magi_compile(function)
    for options("{a}").scale in (2.0, 2.0, 5.0):
        close(compiled(X), function(X))
    assert "only Dynamo can check" in compiled_only(compiled, traces=2).notes[0]


def test_a_program_with_a_cached_object_restarts(project):
    project.write(
        "main.py",
        """
        import functools

        @functools.cache
        def options(name, scale):
            return {name: torch.tensor(scale)}

        compiled = magi_compile(lambda x: x * options("gain", scale=2.0)["gain"])
        same(compiled(torch.ones(2)), torch.ones(2) * 2)
        emit(compiled)
        """,
    )
    project.run()
    assert is_hit(project.run())
