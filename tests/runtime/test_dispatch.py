"""The native dispatcher and its Python fallback. The guard and target tests also run on both."""

import collections
import gc
import importlib
import sys
import tracemalloc
import weakref

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from support import Stack, close, compiled_only

from magi_compiler import MagiWarning, magi_compile
from magi_compiler.guards.checker import Op
from magi_compiler.runtime import dispatch
from magi_compiler.runtime.signature import Signature

X = torch.randn(4, 8)
FUNCTIONS = [
    lambda: 0,
    lambda a, b=2: 0,
    lambda a, /, b, *, c, d=4: 0,
    lambda a=1, /, *rest, c=3, **more: 0,
    lambda a, b=2, **more: 0,
    lambda *rest: 0,
]


def echo(signature):
    checker = dispatch.make_checker([], len(signature.names), [0])
    return dispatch.make_dispatcher(signature, ((checker, lambda *roots: roots),))


@settings(max_examples=400, derandomize=True, database=None, suppress_health_check=list(HealthCheck), deadline=None)
@given(st.sampled_from(FUNCTIONS), st.integers(0, 3), st.lists(st.sampled_from(["a", "b", "c", "d", "rest", "z"])))
def test_binding_is_pythons(dispatcher, function, count, names):
    signature, args, kwargs = Signature(function), tuple(range(10, 10 + count)), {name: name for name in names}
    try:
        expected = (*signature.bind(*args, **kwargs), (function,))
    except TypeError:
        expected = dispatch.MISS
    try:
        found = echo(signature)(function, args, kwargs)
    except TypeError:
        found = dispatch.MISS
    assert found == expected


def test_more_parameters_than_fit_on_the_stack(dispatcher):
    function = eval(f"lambda {', '.join(f'p{index}' for index in range(50))}: 0")
    assert echo(Signature(function))(function, tuple(range(50)), {})[1:-1] == tuple(range(50))


def test_only_absence_is_a_miss(dispatcher):
    def checker(error):
        def fail(value):
            raise error

        return dispatch.make_checker([(Op.APPLY, 0, fail)], 1, [])

    assert checker(AttributeError)(1) is None and checker(KeyError)(1) is None
    with pytest.raises(ZeroDivisionError):
        checker(ZeroDivisionError)(1)


@pytest.mark.parametrize("kind", [dict, collections.OrderedDict, "members"])
def test_a_checker_sees_each_way_to_change_or_swap_a_dict(dispatcher, kind):
    """The native checker skips a look-up in a dict whose version has not changed."""
    holder = type("Holder", (), {})()
    items = vars(holder) if kind == "members" else kind()
    gathers = dispatch.make_checker([(Op.ITEM, 0, "a")], 1, [1])
    has, lacks = (dispatch.make_checker([(op, 0, "a")], 1, []) for op in (Op.CONTAINS, Op.LACKS))

    def assign(value):
        holder.a = value  # which Python specialises after some runs

    changes = [
        lambda: items.update(a=object()),
        lambda: assign(object()),
        lambda: items.pop("a"),
        lambda: items.setdefault("a", object()),
        items.clear,
        lambda: items.update({"a": object()}),
        items.popitem,
        *[lambda: assign(object())] * 100,
    ]
    for change in changes:
        change()
        for each in (items, items, {"a": 1}, {}, items):
            assert gathers(each) == ((each["a"],) if "a" in each else None)
            assert (has(each), lacks(each)) == (((), None) if "a" in each else (None, ()))


def test_calls_leak_nothing(dispatcher):
    model, default, passed = Stack().requires_grad_(False), 2.5, "text" * 3

    @magi_compile
    def fn(model, x, *rest, scale=default, **more):
        return model(x)[torch.tensor([more["row"]])] * scale

    def calls(count):
        for _ in range(count):
            fn(model, X, passed, row=0)
            fn(model, x=X.double().float(), row=1, other=passed)  # passes over the first variant
            try:
                fn(model, X, x=passed)
            except TypeError:
                pass
        gc.collect()
        return [sys.getrefcount(each) for each in (model, X, model.head.weight, default, passed, fn.original, Stack)]

    before = calls(3)
    tracemalloc.start()
    calls(3)
    allocated = tracemalloc.get_traced_memory()[0]
    after, grown = calls(5000), tracemalloc.get_traced_memory()[0] - allocated
    tracemalloc.stop()
    assert after == before and grown < 5000 * 16  # less than one object for each call
    compiled_only(fn, traces=2)


def test_a_cycle_through_a_checker_is_collected(dispatcher):
    class Holder:
        pass

    holder = Holder()
    holder.dispatch = dispatch.make_dispatcher(
        Signature(FUNCTIONS[0]), ((dispatch.make_checker([(Op.IS, 0, holder)], 1, []), print),)
    )
    watched = weakref.ref(holder)
    del holder
    gc.collect()
    assert watched() is None


@pytest.mark.parametrize(
    "bad", [(Op.ATTR, 1, "a"), (Op.SAME_AS, 0, 5), (Op.CALL, 0, (print, (3,))), ("UNKNOWN", 0, 0), [0, 0, 0]]
)
def test_the_native_checker_refuses_unsound_instructions(bad):
    pytest.importorskip("magi_compiler._native")
    with pytest.raises((ValueError, TypeError)):
        dispatch.make_checker([bad], 1, [])


@pytest.mark.parametrize("is_broken", [False, True])
def test_without_the_extension(is_broken, monkeypatch, recwarn):
    real = importlib.import_module

    def import_module(name, *rest):
        if name == "magi_compiler._native":
            raise ImportError("bad ELF header") if is_broken else ModuleNotFoundError(name=name)
        return real(name, *rest)

    monkeypatch.setattr(importlib, "import_module", import_module)
    dispatch.native.cache_clear()
    try:
        for _ in range(2):
            close(magi_compile(lambda x: x + 1)(X), X + 1)
    finally:
        dispatch.native.cache_clear()
    assert ["bad ELF" in str(each.message) for each in recwarn if each.category is MagiWarning] == [True] * is_broken
