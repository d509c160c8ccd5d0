"""Ordinary code is stored, and is guarded on what it read and no more."""

import collections
import copy
import enum
import functools
import keyword
import random
import warnings

import numpy as np
import pytest
import torch
from support import agrees, close, compiled_and_eager, compiled_only, is_hit, settings, unstored
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils import _pytree
from torch.utils.checkpoint import checkpoint

from magi_compiler import explain, magi_compile, magi_register_custom_op
from magi_compiler._torch import versions
from magi_compiler.errors import MagiWarning

IS_OLDEST = versions.release() == (2, 11)
X = torch.arange(8.0).reshape(2, 4)


def restarted(function, *args, traces=0):
    """A new decoration shares only the cache on disk with the earlier ones."""
    fn = magi_compile(function)
    close(fn(*args), function(*args))
    compiled_only(fn, traces=traces)


@pytest.mark.xfail(
    versions.release() == (2, 12), reason="this Dynamo patches einops, which a restart then lacks", strict=True
)
def test_a_new_process_needs_neither_a_trace_nor_dynamo(project):
    pytest.importorskip("einops")
    project.write(
        "main.py",
        """
        import copy, einops, numpy as np

        class Config:
            def __init__(self):
                self.gains = [2.0, 3.0]

        def offset():
            return 4

        offset._dynamo_marked_constant = True  # the decorator imports Dynamo, so libraries set its mark themselves
        config, weight = Config(), nn.Parameter(torch.ones(2, 4))

        def f(x):
            y = einops.rearrange(x, "a b -> b a") * einops.rearrange(weight, "a b -> b a")
            return y / np.sqrt(x.shape[1]) * copy.deepcopy(config).gains[1] + offset(), np.arange(3).sum() + 1

        fn, x = magi_compile(f), torch.randn(2, 4)
        with torch.no_grad():
            actual, expected = fn(x), f(x)
        same(actual[0], expected[0])
        assert actual[1] == expected[1]
        emit(fn, dynamo="torch._dynamo" in sys.modules)
        """,
    )
    assert project.run()["traces"] == 1
    second = project.run()
    assert is_hit(second) and not second["dynamo"], second


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x * np.prod(x.shape) + np.log(np.float32(2)),
        lambda x: x + torch.from_numpy(np.linalg.norm(np.ones((4, 2)).T, axis=0).astype(np.float32)),
        lambda x: x * keyword.iskeyword("if"),
        lambda x: _pytree.tree_map(lambda a, b: a + b, {"a": [x]}, {"a": [x]}),
        lambda x: torch.vmap(torch.sin)(x),
        lambda x: torch.cond(x.sum() > 0, lambda y: y[:, ::2].sin(), lambda y: y[:, ::2].cos(), (x,)) + 1,
        lambda x: checkpoint(lambda y: checkpoint(torch.sin, y * 2, use_reentrant=False), x, use_reentrant=False),
    ],
)
def test_stored(function):
    restarted(function, X, traces=1)
    restarted(function, X)


Pair = collections.namedtuple("Pair", "left right")


def test_a_program_that_returns_a_named_tuple_is_stored():
    def with_global(x):
        return Pair(x + 1, x * 2)

    def with_argument(x, kind):
        return kind(x + 1, x * 2)

    for traces in (1, 0):
        restarted(with_global, X, traces=traces)
        local = collections.namedtuple("Local", "left right")
        restarted(with_argument, X, local, traces=traces)
        assert type(magi_compile(with_argument)(X, local)) is local and type(magi_compile(with_global)(X)) is Pair


def test_pythons_random_numbers_are_drawn_by_a_stored_program():
    def function(x):
        return x * random.uniform(1, 2) + random.randint(1, 99)

    for seed, traces in enumerate([1, 0]):
        random.seed(seed)
        actual = (fn := magi_compile(function))(X)
        random.seed(seed)
        close(actual, function(X))
        compiled_only(fn, traces=traces)


class Config:
    def __init__(self, gain=2.0):
        self.gains = {"out": [gain]}

    @torch.compiler.assume_constant_result
    def first(self, name, times=1):
        return self.gains[name][0] * times


@pytest.mark.skipif(IS_OLDEST, reason="this Dynamo does not trace deepcopy")
def test_a_copied_config_is_guarded_by_what_it_holds():
    def function(x, config):
        copied = copy.deepcopy(config)
        return x * copied.gains["out"][0] + getattr(copied, "offset", 0)

    restarted(function, X, Config(), traces=1)
    restarted(function, X, Config())
    fn, grown = magi_compile(function), Config()
    grown.offset = 3
    for config in (Config(), Config(5.0), grown):
        close(fn(X, config), function(X, config))


def test_objects_whose_ids_were_compared_stay_one_or_two():
    def function(x, a, b):
        return x * len({id(a), id(b)})

    fn = magi_compile(function)
    makers = [Config, lambda: torch.ones(1), *[list] * (not IS_OLDEST)]  # that Dynamo does not trace a list's id
    for make in makers:
        one = make()
        for pair in ((make(), make()), (one, one), (make(), make())):
            close(fn(X, *pair), function(X, *pair))
    compiled_only(fn, traces=2 * len(makers))


SETTINGS = {"gain": 2}


@torch.compiler.assume_constant_result
def setting(name, *, times):
    return SETTINGS[name] * times


def test_a_constant_function_is_called_again_at_load(monkeypatch):
    def function(x):
        return x * setting("gain", times=2)

    restarted(function, X, traces=1)
    restarted(function, X)
    monkeypatch.setitem(SETTINGS, "gain", 3)
    restarted(function, X, traces=1)


def test_a_constant_method_is_called_again_for_another_object():
    fn = magi_compile(lambda x, config: x * config.first("out", times=2))
    for gain in (2.0, 2.0, 3.0):
        close(fn(X, Config(gain)), X * gain * 2)
    compiled_only(fn, traces=2)


@pytest.mark.skipif(IS_OLDEST, reason="this Dynamo passes no object to a constant function")
@unstored
def test_a_constant_tensor_serves_only_the_object_that_it_was_made_from():
    @torch.compiler.assume_constant_result
    def table(config):
        return torch.tensor(config.gains["out"])

    fn = magi_compile(lambda x, config: x * table(config))
    for config in [Config(2.0), Config(3.0)]:
        close(fn(X, config), X * config.gains["out"][0])
    compiled_only(fn, traces=2)


def test_a_constant_function_that_is_not_constant_is_called_once():
    calls = []

    @torch.compiler.assume_constant_result
    def count():
        calls.append(None)
        return len(calls)

    fn = magi_compile(lambda x: x * count())
    close([fn(X), fn(X)], [X, X])


def test_what_cannot_be_stored_warns_once_with_the_object_and_the_line():
    def function(x, config):
        return x * (id(config) % 7)

    fn, line = magi_compile(function, model_tag="mine"), function.__code__.co_firstlineno + 1
    with pytest.warns(MagiWarning, match=rf"mine .* identity of config, a Config, at {__file__}:{line}") as caught:
        for config in [Config(), Config()]:
            close(fn(X, config), function(X, config))
    assert (len(caught), explain(fn).traces) == (1, 2)
    with warnings.catch_warnings():
        warnings.simplefilter("error", MagiWarning)
        magi_compile(function, config_patch=settings(disable_cache=True))(X, Config())


class Registry(dict):
    def get(self, name):
        return super().get(name) or 7


class Kind(enum.Enum):
    A, B, C, D = range(4)


@pytest.mark.parametrize(
    ("kind", "keys"),
    [(Registry, "abcd"), (dict, (Config, int, Registry, float)), (collections.OrderedDict, list(Kind))],
)
def test_a_dict_that_is_only_looked_up_may_change_elsewhere(kind, keys):
    def function(x, table, present, absent):
        return x * table[present] + (table.get(absent) or 5) + (absent in table)

    a, b, c, d = keys
    fn = magi_compile(function)
    for items in ({a: X, b: X + 1}, {c: None, b: X + 2, a: None}, {b: X + 3}):
        close(fn(X + 1, kind(items), b, d), function(X + 1, kind(items), b, d))
        restarted(function, X + 1, kind(items), b, d)
    compiled_only(fn, traces=1)
    close(fn(X + 1, kind({b: X, d: 3}), b, d), X * (X + 1) + 4)
    close(fn(X + 1, kind({b: X, a: X + 5}), a, d), function(X + 1, kind({a: X + 5}), a, d))


def _write(x, table):
    table["new"] = 1
    return x + 1


@pytest.mark.parametrize(
    "function",
    [
        lambda x, table: x + len(table),
        lambda x, table: x + (1 if table else 2),
        lambda x, table: x + next(iter(table.values()), 0),
        lambda x, table: x + sum({**table}.values()),
        lambda x, table: x + (table == {"a": 1}),
        lambda x, table: x + (not table),
        lambda x, table: x + any(table),
        lambda x, table: x + sum(copy.deepcopy(table).values()),
        _write,
    ],
)
@pytest.mark.parametrize("kind", [Registry, dict])
def test_a_dict_that_is_seen_whole_is_guarded_whole(function, kind):
    fn = magi_compile(function, config_patch=settings(fullgraph=False if IS_OLDEST else None))  # it traces fewer
    for items in ({}, {"a": 1}, {"b": 5, "a": 1}):
        mine, theirs = kind(items), kind(items)
        close(fn(X, mine), function(X, theirs))
        assert mine == theirs


@pytest.mark.parametrize("base, items", [(dict, {"a": 1}), (list, [1]), (tuple, [1])])
def test_an_empty_instance_of_a_subclass_is_false(base, items):
    def function(x, held):
        return x + len(held or "abc") * (2 if held else 5)

    fn, kind = magi_compile(function, config_patch=settings(fullgraph=False)), type("Held", (base,), {})
    for held in (kind(), kind(items), kind()):
        close(fn(X, held), function(X, held))


def _append(x, log):
    log.append(x + 1)
    log.extend([x * 2, 3])
    return x - 1


def _add(x, log):
    if log is not None:
        log += [{"loss": x.sum()}]
    return x - 1


@pytest.mark.parametrize(
    ("function", "make"), [(_append, list), (_add, list), (_append, lambda: collections.deque(maxlen=7))]
)
def test_a_list_that_is_only_appended_to_is_traced_once(function, make):
    fn, mine, theirs = magi_compile(function), make(), make()
    for step in range(4):
        close(fn(X + step, mine), function(X + step, theirs))
    close(list(mine), list(theirs))
    compiled_only(fn, traces=1)


@pytest.mark.parametrize(
    "read", [len, sum, lambda log: log[-2], lambda log: len([log][0][:]), lambda log: len(log.copy())]
)
def test_a_list_that_is_also_read_is_guarded(read):
    def function(x, log):
        log.append(2)
        return x + read(log)

    fn, mine, theirs = magi_compile(function), [1], [1]
    for _ in range(2):
        close(fn(X, mine), function(X, theirs))
    assert mine == theirs


def test_an_append_shows_through_another_name_for_the_list():
    def function(x, log, other):
        log.append(1)
        return x + len(other)

    fn, shared = magi_compile(function), []
    close(fn(X, [], []), X)
    close(fn(X, shared, shared), X + 1)


@magi_register_custom_op("ordinary::scaled")
def scaled(x: Tensor, gain: float, name: str = "") -> Tensor:
    return x * gain


@torch.library.custom_op("ordinary::head", mutates_args=())
def head(x: Tensor, share: float) -> Tensor:
    return x[:, : int(x.shape[1] * share)].clone()


head.register_fake(lambda x, share: x.new_empty(x.shape[0], int(x.shape[1] * share)))


def test_a_float_that_is_an_ops_parameter_settles():
    def function(x, rate):
        x = F.layer_norm(F.pad(x + 1, (1, 1), value=rate), (6,), eps=rate)[None]
        return scaled(F.dropout(F.scaled_dot_product_attention(x, x, x, scale=rate), rate).add_(1), rate)

    fn = magi_compile(function)
    for rate in (0.1, 0.2, 0.3, 0.4):
        agrees(fn, X, rate)
    compiled_only(fn, traces=2)


def test_a_float_that_decides_a_shape_or_an_alias_is_guarded():
    fn = magi_compile(
        lambda x, rate: (head(x, rate) + 1, F.dropout(x, rate).add_(1), x + 1), config_patch=settings(fullgraph=True)
    )
    for rate in (0.25, 0.5, 0.75, 0.0, 1.0):
        agrees(fn, X.clone(), rate)
    compiled_only(fn)


@pytest.mark.parametrize("depth", [2, 5])
def test_layers_that_pass_their_name_several_times_share_pieces(depth):
    class Layer(nn.Module):
        def __init__(self, name):
            super().__init__()
            self.name = name

        def forward(self, x):
            for _ in range(3):
                x = scaled(x.sin() + 1, 2.0, self.name)
            return x

    model, eager = compiled_and_eager(nn.Sequential(*(Layer(f"layers.{index}") for index in range(depth))))
    close(model(X), eager(X))
    compiled_only(model, unique_pieces=1)


def scaled_forward(module, x, by=1):
    return type(module).forward(module, x) * by


def test_a_forward_that_a_hook_has_replaced_with_a_partial_is_stored():
    x = torch.ones(2)
    for traces in (1, 0):
        model = magi_compile(nn.Sequential(layer := nn.Linear(2, 2)))
        layer.forward = functools.partial(scaled_forward, layer, by=2)
        close(model(x), layer(x))
        compiled_only(model, traces=traces)
    for arguments, keywords in (([layer], {"by": 3}), ([layer], {}), ([nn.Linear(2, 2, bias=False)], {"by": 2})):
        layer.forward = functools.partial(scaled_forward, *arguments, **keywords)
        close(model(x), layer(x))
