"""Guards on what Dynamo takes for granted: orders, identities, and the closures of code that it does not follow."""

import abc
import collections
import dataclasses
import functools
import types
import typing

import pytest
import torch
from support import close, compiled_only, unstored
from torch import Tensor, nn
from torch.nn import functional as F

from magi_compiler import magi_compile
from magi_compiler._torch import versions

X = torch.tensor([-1.0, 0.5, 2.0, 3.0])
AB, BA = {"a": 1, "b": 2}, {"b": 2, "a": 1}
FIRST, SECOND = object(), object()
SHARED, WEIGHT = {"k": 1}, torch.ones(4)


class Box:
    def __init__(self, k=1):
        self.k = k


BOX, OTHER_BOX = Box(), Box()


def first_value(**parts):
    return next(iter(parts.values()))


def moved(**parts):
    table = collections.OrderedDict(parts)
    table.move_to_end("a")
    return table


def scaler(gain):
    class Scaler:
        def __init__(self):
            self.gain = gain

    return Scaler


def with_default(act):
    class Helper:
        def __init__(self, act=act):
            self.act = act

    return Helper


def options(scale):
    return dataclasses.make_dataclass(
        "Options", [("scale", float, scale), ("names", list, dataclasses.field(default_factory=list))]
    )


def under(mode):
    return mode()(lambda x: x * 2)


def hooked(prepend):
    relu = nn.ReLU()
    relu.register_forward_hook(lambda module, inputs, out: out * 2)
    relu.register_forward_hook(lambda module, inputs, out: out + 1, prepend=prepend)
    return relu


def write_item(x, one, other):
    one["k"] = 5
    return x * other["k"]


def write_attribute(x, one, other):
    one.k = 5
    return x * other.k


def append(x, one, other):
    one.append(1)
    return x * len(other)


def add_member(x, one, other):
    one.add(1)
    return x * len(other)


def two(make):
    return lambda: [(make(), make()), (make(),) * 2]


def counters(are_joined):
    def make():
        count = 1

        def bump():
            nonlocal count
            count = 5

        return bump, lambda: count

    return make() if are_joined else (make()[0], make()[1])


def closure(value):
    return lambda: value


def pop_and_count(x, table):
    return x * table.pop("a"), table


def each(*values):
    return lambda: [(value,) for value in values]


# Each case is a function, and a maker of the further arguments of two calls that give different results.
CASES = {
    "order through **": (lambda x, d: x * first_value(**d), each(AB, BA)),
    "order through a display": (lambda x, d: x * list({**d}.values())[0], each(AB, BA)),
    "order through copy": (lambda x, d: x * list(d.copy().values())[0], each(AB, BA)),
    "order through dict": (lambda x, d: x * list(dict(d).values())[0], each(AB, BA)),
    "order through |": (lambda x, d: x * list((d | {"c": 3}).values())[0], each(AB, BA)),
    "order through popitem": (lambda x, d: x * d.popitem()[1], lambda: [(dict(AB),), (dict(BA),)]),
    "order after move_to_end": (lambda x, d: x * list(d.values())[0], each(collections.OrderedDict(AB), moved(**AB))),
    "order of attributes": (
        lambda x, o: x * list({**vars(o)}.values())[0],
        each(types.SimpleNamespace(**AB), types.SimpleNamespace(**BA)),
    ),
    "order of hooks": (lambda x, m: m(x), lambda: [(hooked(False),), (hooked(True),)]),
    "order of a set": (lambda x, s: torch.stack([x * n for n in s]), each({0, 8}, {8, 0})),
    "order of a set in a builtin": (lambda x, s: x * list(s)[0], each({0, 8}, {8, 0})),
    "order of a set in pop": (lambda x, s: x * s.pop(), lambda: [({0, 8},), ({8, 0},)]),
    "order in a string": (lambda x, d: x * str(d).index("a"), each(AB, BA)),
    "keys become one": (lambda x, a, b: x * len({a: 1, b: 2}), two(Box)),
    "members become one": (lambda x, a, b: x * len({a, b}), two(nn.ReLU)),
    "inference decorator": (
        lambda x, f: x + f(x * GAIN).requires_grad,
        each(*(torch.inference_mode(mode)(lambda x: x * 2) for mode in (True, False))),
    ),
    "type of a key": (lambda x, d: x.long() * next(iter(d)), each({1: 0}, {1.0: 0})),
    "type of a member": (lambda x, s: x.long() * max(s), each({1}, {1.0})),
    "dicts become one": (write_item, two(lambda: {"k": 1})),
    "objects become one": (write_attribute, two(Box)),
    "lists become one": (append, two(list)),
    "sets become one": (add_member, two(set)),
    "cells become one": (lambda x, bump, read: (bump(), x * read())[1], lambda: [counters(False), counters(True)]),
    "cells stop being one": (lambda x, f, g: x * f() * g(), lambda: [(closure(2),) * 2, (closure(2), closure(3))]),
    "keys beside a popped one": (pop_and_count, lambda: [({"a": 1, "b": 2},), ({"a": 1, "b": 2, "c": 3},)]),
    "argument stops being a global dict": (lambda x, d: x * SHARED["k"] * d["k"], each(SHARED, {"k": 2})),
    "argument stops being a global tensor": (lambda x, w: x * WEIGHT * w, each(WEIGHT, WEIGHT * 2)),
    "argument stops being a global object": (lambda x, b: x * BOX.k * b.k, each(BOX, Box(2))),
    "is, of two arguments": (lambda x, a, b: x + (a is b), two(Box)),
    "is, of modules": (lambda x, a, b: x + (a is b), two(nn.ReLU)),
    "is, of a global": (lambda x, mode: x + (mode is FIRST), each(FIRST, SECOND)),
    "==, by identity": (lambda x, box: x + (box == BOX), each(OTHER_BOX, BOX)),
    "in, by identity": (lambda x, box: x + (box in [BOX]), each(OTHER_BOX, BOX)),
    "closure of a constructor": (lambda x, kind: x * kind().gain, each(scaler(2), scaler(3))),
    "tensor in a constructor": (lambda x, kind: x * kind().gain, each(scaler(X), scaler(X + 1))),
    "default of a constructor": (lambda x, kind: kind().act(x), each(*map(with_default, (torch.relu, torch.tanh)))),
    "default of a dataclass": (lambda x, kind: x * kind().scale, each(options(2.0), options(3.0))),
    "functions of one code": (lambda x, f: f(X.expand(1, 4, 4) * x, 1), each(F.max_pool2d, F.adaptive_max_pool2d)),
    "the same in a partial": (
        lambda x, f: f(X.expand(1, 4, 4) * x),
        each(functools.partial(F.max_pool2d, kernel_size=1), functools.partial(F.adaptive_max_pool2d, output_size=1)),
    ),
    "method of Tensor": (lambda x, f: f(x), each(Tensor.sin, Tensor.cos)),
    "grad decorator": (
        lambda x, f: x + f(x * GAIN).requires_grad,
        each(under(torch.no_grad), under(torch.enable_grad)),
    ),
}
GAIN = torch.ones(4, requires_grad=True)


@pytest.mark.parametrize("case", CASES)
def test_two_calls_that_look_alike(case):
    """A second decoration stands for a restart: it links what the first one stored."""
    if case == "order of attributes" and versions.release() < (2, 13):
        pytest.skip("this Dynamo cannot trace the unpacking of an instance's dict")
    function, make_calls = CASES[case]
    for order in (1, -1):
        fn = magi_compile(function, model_tag=str(order))
        for target in (fn, magi_compile(function, model_tag=str(order))):
            for mine, theirs in list(zip(make_calls(), make_calls(), strict=True))[::order]:
                close(target(X, *mine), function(X, *theirs))
        assert not compiled_only(fn, traces=2).notes and compiled_only(target, traces=0)


class Ordered(collections.OrderedDict):
    pass


@pytest.mark.parametrize("kind, keys", [(Ordered, "ab"), (collections.OrderedDict, (int, float))])
def test_tensors_in_a_reordered_dict(kind, keys):
    def function(x, table):
        first, second = table.values()
        return x * table[keys[0]] + first - 2 * second

    for traces in (1, 0):
        fn, table = magi_compile(function), kind(zip(keys, torch.randn(2, 4), strict=True))
        table.move_to_end(keys[0])
        close(fn(X, table), function(X, table))
        compiled_only(fn, traces=traces)


def scaled(module, inputs, out, *, by):
    return out * by + 1


def test_tensors_of_a_hook_that_was_put_first():
    for traces in (1, 0):
        fn, relu = magi_compile(lambda x, module: module(x)), nn.ReLU()
        for prepend in (False, True):
            relu.register_forward_hook(functools.partial(scaled, by=torch.randn(4)), prepend=prepend)
        close(fn(X, relu), relu(X))
        compiled_only(fn, traces=traces)


@pytest.mark.parametrize(
    "function, traces",
    [
        (lambda **parts: torch.cat(list(parts.values())), 2),
        (lambda **parts: first_value(**parts) + 1, 2),
        (lambda **parts: torch.cat(list(dict(**parts).values())), 2),
        (lambda **parts: parts["a"] - parts.get("b"), 1),
        (lambda **parts: (lambda a, b: a - b)(**parts), 1),
        (lambda **parts: (lambda b, **rest: first_value(b=b, **rest) - rest["a"])(**parts), 1),
        (lambda **parts: first_value(a=parts["a"], b=parts["b"]) + 1, 1),
        (lambda **parts: torch.cat([parts[name] for name in "ab"]), 1),
        (lambda **parts: torch.cat([parts[name] for name in parts]), 2),
        (lambda **parts: (lambda: first_value(**parts))() + 1, 2),
        (lambda **parts: (lambda: list(parts.values()))()[0] + 1, 2),
        (lambda **parts: (lambda **rest: first_value(**rest))(**parts) + 1, 2),
        (lambda **parts: (lambda a, /, **rest: first_value(**rest) + a)(1, **parts), 2),
        (lambda **parts: functools.partial(first_value, **parts)() + 1, 2),
        (lambda **parts: next((lambda **rest: (yield first_value(**rest)))(**parts)) + 1, 2),
    ],
)
def test_the_order_of_keywords_counts_where_it_can_be_seen(function, traces, dispatcher):
    fn, a, b = magi_compile(function), X + 1, X + 2
    close([fn(a=a, b=b), fn(b=b, a=a)], [function(a=a, b=b), function(b=b, a=a)])
    compiled_only(fn, traces=traces)


def test_the_order_of_a_set_that_is_only_searched_does_not_count():
    fn = magi_compile(lambda x, s: x + (8 in s) + len(s) + sorted(s)[0])
    close([fn(X, {0, 8}), fn(X, {8, 0})], [X + 3] * 2)
    compiled_only(fn, traces=1)


GAINS = {}


@pytest.mark.parametrize(
    "function",
    [
        lambda x, m: x * GAINS[id(m)],
        lambda x, m: x * GAINS.get(id(m), 1),
        lambda x, m: x * (id(m) in GAINS),
        lambda x, m: x * (id(m) % 1009),
        lambda x, m: (x + 1, id(m)),
    ],
)
@unstored
def test_an_address_ties_a_program_to_its_object(function, monkeypatch):
    fn, modules = magi_compile(function), [nn.ReLU(), nn.ReLU()]
    monkeypatch.setitem(GAINS, id(modules[0]), 2.0)
    monkeypatch.setitem(GAINS, id(modules[1]), 3.0)
    for module in modules:
        torch.testing.assert_close(fn(X, module), function(X, module), rtol=0, atol=0)
    assert "identity of m" in compiled_only(fn, traces=2).notes[0]


def test_addresses_that_only_tell_objects_apart_are_stored():
    def function(x, *modules):
        seen = {}
        for module in modules:
            if id(module) not in seen:
                seen[id(module)] = x = module(x)
        return x

    for traces in (2, 0):
        fn, one, other = magi_compile(function), nn.Tanh(), nn.Tanh()
        close([fn(X, one, other), fn(X, one, one)], [X.tanh().tanh(), X.tanh()])
        compiled_only(fn, traces=traces)


@pytest.mark.parametrize("ask", [isinstance, lambda thing, base: issubclass(type(thing), base)])
def test_a_class_is_registered_with_an_abstract_base(ask):
    base, thing = abc.ABCMeta("Base", (), {}), type("Thing", (), {})()
    fn = magi_compile(lambda x: x + ask(thing, base))
    close(fn(X), X)
    base.register(type(thing))
    close(fn(X), X + 1)
    compiled_only(fn, traces=2)


def test_an_object_starts_to_follow_a_protocol():
    @typing.runtime_checkable
    class Scaled(typing.Protocol):
        scale: float

    fn, box = magi_compile(lambda x, box: x + isinstance(box, Scaled)), Box()
    close(fn(X, box), X)
    box.scale = 2.0
    close(fn(X, box), X + 1)
    compiled_only(fn, traces=2)


@pytest.mark.parametrize("name, value", [("head", nn.Tanh()), ("gain", X), ("shift", X)])
def test_the_instance_dict_hides_a_member(name, value):
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.head, self.gain, self.shift = nn.ReLU(), nn.Parameter(torch.ones(4)), nn.Buffer(torch.ones(4))

        def forward(self, x):
            return self.head(x) * self.gain + self.shift

    model = magi_compile(Net())
    model(X)
    vars(model)[name] = value
    close(model(X), model.forward.original(X))
    compiled_only(model, traces=2)


def test_a_class_in_a_closure_is_replaced():
    kind = Box
    fn = magi_compile(lambda x, box: x + isinstance(box, kind))
    close(fn(X, BOX), X + 1)
    kind = scaler(2)
    close(fn(X, BOX), X)
    compiled_only(fn, traces=2)
