"""Whatever changes between two calls, the second gives eager's answer from compiled code."""

import collections
import dataclasses
import enum
import functools
import math
import os
import random
import sys
import types

import numpy
import pytest
import torch
from support import Block, Stack, agrees, close, compiled_and_eager, compiled_only, gradients, settings, unstored, wave
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.utils import parametrize
from torch.utils.flop_counter import FlopCounterMode

import magi_compiler
from magi_compiler import MagiWarning, explain, magi_compile

pytestmark = pytest.mark.usefixtures("dispatcher")

X = torch.randn(4, 8)


class Kind(enum.Enum):
    UP = 1
    DOWN = 2


@dataclasses.dataclass
class Options:
    power: int = 2
    kind: Kind = Kind.UP


Pair = collections.namedtuple("Pair", "a b")


def affine(x, y):
    return x * 2 if y is None else x * 2 + y


ARGUMENTS = {
    "None to tensor": (affine, [None, X], "y: None -> a Tensor"),
    "dtype": (affine, [X, X.double()], "y.dtype: float32 -> float64"),
    "rank": (affine, [X, X[0]], "y.shape: (4, 8) -> (8,)"),
    "strides": (affine, [X, X.T.contiguous().T], "y.stride(): (8, 1) -> (1, 4)"),
    "requires_grad": (affine, [X, X.clone().requires_grad_()], "y.requires_grad: False -> True"),
    "conjugate bit": (affine, [X * 1j, (X * 1j).conj()], "Conjugate"),
    "int to float": (lambda x, y: x.long() * y, [2, 2.0], "y: 2 -> 2.0"),
    "sign of zero": (lambda x, y: x * math.copysign(1, y), [0.0, -0.0], "y: 0.0 -> -0.0"),
    "types in a tuple": (lambda x, y: x.long() * y[0], [(2,), (2.0,)], "2.0"),
    "enum": (lambda x, y: x + 1 if y is Kind.UP else x - 1, [Kind.UP, Kind.DOWN], "Kind.DOWN"),
    "function": (lambda x, y: y(x), [lambda x: x + 1, lambda x: x + 2], "y.__code__"),
    "builtin": (lambda x, y: y(x), [torch.sin, torch.cos], "cos"),
    "partial": (lambda x, y: y(x), [functools.partial(F.softmax, dim=d) for d in (0, 1)], "0 -> 1"),
    "dataclass field": (lambda x, y: x**y.power, [Options(2), Options(3)], "y.power: 2 -> 3"),
    "named tuple": (lambda x, y: x * y.a + y.b, [Pair(X, "1" == "1"), Pair(X, False)], "True -> False"),
    "list length": (lambda x, y: x + sum(y), [[X + 1], [X + 1, X + 2]], "len(y): 1 -> 2"),
    "dict keys": (lambda x, y: x + y.get("b", 0), [{"a": 1}, {"a": 1, "b": 2}], "y"),
    "dict order": (lambda x, y: x + list(y.values())[0], [{"a": 1, "b": 2}, {"b": 2, "a": 1}], "keys of y"),
    "set": (lambda x, y: x + ("a" in y), [{"a"}, {"b"}], "y"),
    "numpy array": (lambda x, y: x + torch.as_tensor(y), [numpy.ones(8, "f"), numpy.ones(8, "d")], "dtype"),
}


@pytest.mark.parametrize("case", ARGUMENTS)
def test_an_argument_changes(case):
    function, values, reason = ARGUMENTS[case]
    fn = magi_compile(function)
    for value in values * 2:
        close(fn(X + 0, value), function(X + 0, value))
    assert reason in compiled_only(fn, traces=2).reasons[1]
    restarted = magi_compile(function)
    for value in reversed(values):
        close(restarted(X + 0, value), function(X + 0, value))
    compiled_only(restarted, traces=0)


def test_the_device_changes():
    fn = magi_compile(lambda x: x + torch.ones(8, device=x.device))
    assert [fn(X.to(device)).device.type for device in ("cpu", "meta")] == ["cpu", "meta"]
    assert compiled_only(fn, traces=2).reasons[1] == "x.device: cpu -> meta"


def sharing():
    base, array = torch.arange(12.0), numpy.arange(12, dtype="f")
    return {
        "separate": (base[:4].clone(), base[:4].clone()),
        "same": (same := base[:4].clone(), same),
        "overlapping": (base[:4], base[2:6]),
        "overlapping otherwise": (base[5:9], base[4:8]),
        "two storages over one buffer": (torch.from_numpy(array[:4]), torch.from_numpy(array[1:5])),
    }


@pytest.mark.parametrize("order", [1, -1])
def test_arguments_start_or_stop_sharing_memory(order, backend):
    def function(a, b):
        before = b * 2
        a.mul_(3)
        return before + b.sin() + (a is b)

    fn = magi_compile(function)
    for case in list(sharing())[::order]:
        mine, theirs = sharing()[case], sharing()[case]
        close((fn(*mine), mine), (function(*theirs), theirs))
    compiled_only(fn)


def test_a_size_crosses_a_branch():
    @magi_compile
    def fn(x: Tensor):
        return x + 1 if x.shape[0] > 8 else x - 1

    for rows in (4, 8, 9, 20, 3):
        agrees(fn, torch.randn(rows))
    assert "x.size(0) is 9" in compiled_only(fn, traces=2).reasons[1]


@pytest.mark.parametrize(
    "function, values",
    [
        (lambda x, step: x * step + step % 3, range(12)),
        (lambda x, step: x[: step + 2].sum(0), [0, 1, 2]),
        (lambda x, t: x * t + (1 - t) / x, [0.1 * step for step in range(12)]),
        (lambda x, t: x.double() * math.cos(t) + math.sqrt(t), [0.1 * step for step in range(1, 12)]),
        (lambda x, t: torch.full((8,), t) + x.clamp(max=t), [0.1 * step for step in range(1, 12)]),
        (lambda x, t: x.bfloat16() * t, [0.3 * step for step in range(1, 12)]),
        (lambda x, scale: scale * (x / 64).half(), [2.0**power for power in range(14, 18)]),
    ],
)
def test_a_scalar_changes_each_step(function, values, backend):
    fn = magi_compile(function)
    for value in values:
        torch.testing.assert_close(fn(X, value), function(X, value))
    assert compiled_only(fn).traces <= 3


class Wrapped(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, x):
        return self.inner(x) * 2


class Doubled(nn.Module):
    def forward(self, weight):
        return weight * 2


def other_weights(model):
    return {name: torch.full_like(value, 0.1) for name, value in model.state_dict().items()}


MODEL_CHANGES = {
    "attribute of a late layer": (lambda m: setattr(m.layers[2], "scale", 3.0), 2),
    "flag of a late layer": (lambda m: setattr(m.layers[2], "boundary", True), 2),
    "weight written": (lambda m: m.head.weight.data.mul_(2), 1),
    "weight's data replaced": (lambda m: setattr(m.head.weight, "data", torch.ones(2, 8)), 1),
    "weight replaced": (lambda m: setattr(m.head, "weight", nn.Parameter(torch.ones(2, 8))), 1),
    "weight transposed": (lambda m: setattr(m.head.weight, "data", m.head.weight.data.T.contiguous().T), 2),
    "weights tied": (lambda m: setattr(m.layers[1].linear, "weight", m.layers[0].linear.weight), 2),
    "bias removed": (lambda m: setattr(m.head, "bias", None), 2),
    "cast": (lambda m: m.double(), 2),
    "frozen": (lambda m: m.head.requires_grad_(False), 2),
    "wrapped": (lambda m: m.layers.__setitem__(1, Wrapped(m.layers[1])), 2),
    "removed": (lambda m: m.layers.__delitem__(1), 2),
    "reordered": (lambda m: setattr(m, "layers", m.layers[::-1]), 1),
    "child's hook": (lambda m: m.layers[2].linear.register_forward_hook(lambda _, __, out: out + 1), 2),
    "child's pre-hook": (lambda m: m.layers[1].register_forward_pre_hook(lambda _, args: (args[0] * 2,)), 2),
    "root's hook": (lambda m: m.register_forward_hook(lambda _, __, out: out + 1), 1),
    "child's forward replaced": (lambda m: setattr(m.layers[1], "forward", lambda x: x * 3), 2),
    "class swapped": (lambda m: parametrize.register_parametrization(m.head, "weight", Doubled()), 2),
    "state loaded": (lambda m: m.load_state_dict(other_weights(m)), 1),
    "state assigned": (lambda m: m.load_state_dict(other_weights(m), assign=True), 1),
    "swap_tensors": (lambda m: torch.utils.swap_tensors(m.head.weight, nn.Parameter(torch.ones(2, 8))), 1),
}


@pytest.mark.parametrize("case", MODEL_CHANGES)
def test_the_model_changes(case):
    change, traces = MODEL_CHANGES[case]
    model, eager = compiled_and_eager(Stack())
    close(model(X), eager(X))
    change(model), change(eager)
    x = X.to(model.head.weight.dtype)
    close(gradients(model, x), gradients(eager, x))
    compiled_only(model, traces=traces)


@pytest.mark.parametrize("case", ["weight written", "weight replaced", "state assigned", "swap_tensors"])
def test_compiled_kernels_read_live_weights(case, inductor):
    model, eager = compiled_and_eager(Stack())
    with torch.no_grad():
        model(X)
        MODEL_CHANGES[case][0](model), MODEL_CHANGES[case][0](eager)
        close(model(X), eager(X))
    compiled_only(model, traces=1)


def test_the_reason_names_the_layer():
    model = magi_compile(Stack())
    model(X)
    model.layers[2].scale = 3.0
    model(X)
    assert explain(model).reasons[1] == "self.layers.2.scale: 0.5 -> 3.0"


def test_a_global_hook_and_a_removed_one():
    model, eager = compiled_and_eager(Stack())
    model(X)
    with nn.modules.module.register_module_forward_hook(lambda _, __, out: out + 1):
        close(model(X), eager(X))
    close(model(X), eager(X))
    compiled_only(model, traces=2)


def test_train_and_eval_with_side_effects_on_buffers(backend):
    model, eager = compiled_and_eager(nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Dropout(0.5)))
    for training in (True, True, False, True):
        close(gradients(model.train(training), X)[0], gradients(eager.train(training), X)[0])
        close(model.state_dict(), eager.state_dict())
    compiled_only(model, traces=2)


def test_side_effects_happen_once_for_each_call(backend):
    class Counter(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("total", torch.zeros(8))
            self.calls, self.last = 0, None

        def forward(self, x, log, out):
            self.total += x.sum(0)
            self.calls += 1
            self.last = x + self.calls
            log.append(wave(self.total))
            out["calls"] = self.calls
            return x.add_(1)

    def run(model):
        x, results = X.clone(), []
        for _ in range(6):
            log, out = [], {}
            assert model(x, log, out) is x
            results.append((x.clone(), log, out, model.total.clone(), model.calls, model.last))
        return results

    model, eager = compiled_and_eager(Counter())
    close(run(model), run(eager))
    assert compiled_only(model).traces <= 3


def test_a_write_is_visible_to_autograd(inductor):
    weight, saved = torch.ones(8, requires_grad=True), torch.ones(8)
    loss = (weight * saved).sum()
    magi_compile(lambda x: x.mul_(2).sum())(saved)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_random_numbers_are_eagers(backend):
    @magi_compile
    def fn(x):
        torch.rand(3)
        first, second = torch.randn_like(x), torch.randn(8)
        return second + F.dropout(wave(x), 0.5) + first * torch.randint(5, (8,)) + torch.empty(8).uniform_()

    for _ in range(2):  # the first call compiles, which must draw nothing
        agrees(fn, X)
        state = torch.get_rng_state()
        torch.manual_seed(1)
        fn.original(X)
        assert torch.equal(state, torch.get_rng_state())
    compiled_only(fn, traces=1)


def test_pythons_random_numbers_are_eagers():
    fn = magi_compile(lambda x: x + random.uniform(0, 1))
    for seed in range(3):
        close(*((random.seed(seed), each(X))[1] for each in (fn, fn.original)))
    compiled_only(fn, traces=1)


class default_dtype:
    def __enter__(self):
        torch.set_default_dtype(torch.float64)

    def __exit__(self, *error):
        torch.set_default_dtype(torch.float32)


@pytest.mark.parametrize(
    "context, reason",
    [
        (torch.no_grad, "grad mode: True -> False"),
        (torch.inference_mode, "grad mode: True -> False"),
        (lambda: torch.autocast("cpu", dtype=torch.bfloat16), "autocast on cpu: off -> torch.bfloat16"),
        (default_dtype, "default dtype: torch.float32 -> torch.float64"),
        (lambda: torch.device("cpu"), "default device cpu"),
    ],
)
def test_the_state_around_the_call_changes(context, reason, backend):
    linear = nn.Linear(8, 8)
    fn = magi_compile(lambda x: (linear(x), torch.ones(2)))
    fn(X)
    with context():
        found, expected = fn(X), fn.original(X)
    torch.testing.assert_close(found, expected)
    assert (found[0].requires_grad, found[0].is_inference()) == (expected[0].requires_grad, expected[0].is_inference())
    agrees(fn, X)
    assert reason in compiled_only(fn, traces=2).reasons[1]


def test_the_default_device_changes():
    fn = magi_compile(lambda: torch.ones(2) + 1)
    for device in ("cpu", "meta", "cpu"):
        with torch.device(device):
            assert fn().device.type == device
    compiled_only(fn, traces=2)


def test_what_must_see_each_op_runs_eagerly_and_says_so():
    model, eager = compiled_and_eager(Stack())
    model(X)
    with pytest.warns(MagiWarning, match="eagerly under the dispatch mode"), FlopCounterMode(display=False) as counter:
        model(X)
    with pytest.warns(MagiWarning, match="torch.func"):
        close(torch.func.jacrev(model)(X[0]), torch.func.jacrev(eager)(X[0]))
    assert counter.get_total_flops() > 0 and explain(model).eager_calls == 2


SCALE, TABLE = 2.0, torch.ones(8)


def helper(x):
    return x * SCALE + TABLE


class Helper:
    bias = 1

    def method(self, x):
        return x + self.bias

    @property
    def factor(self):
        return 2

    @staticmethod
    def static(x):
        return x * 3

    def __call__(self, x):
        return self.static(self.method(x)) * self.factor


class SubHelper(Helper):
    pass


def uses_helpers(x):
    return helper(x) + SubHelper()(x) + F.relu(x) + abs(-1)


HERE = sys.modules[__name__]


@pytest.mark.parametrize(
    "owner, name, value",
    [
        (HERE, "SCALE", 3.0),
        (HERE, "TABLE", torch.zeros(8)),
        (HERE, "helper", lambda x: -x),
        (HERE, "abs", lambda n: 7),
        (helper, "__code__", (lambda x: x * 9).__code__),
        (Helper, "bias", 5),
        (Helper, "method", lambda self, x: -x),
        (Helper, "factor", property(lambda self: 7)),
        (Helper, "static", staticmethod(lambda x: -x)),
        (Helper, "__call__", lambda self, x: -x),
        (SubHelper, "method", lambda self, x: -x),
        (F, "relu", torch.sigmoid),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
@pytest.mark.parametrize("restart", [False, True])
def test_a_global_is_rebound_or_a_helper_is_patched(owner, name, value, restart, monkeypatch):
    fn = magi_compile(uses_helpers)
    before = fn(X)
    monkeypatch.setattr(owner, name, value, raising=False)
    fn = magi_compile(uses_helpers) if restart else fn
    assert not torch.equal(agrees(fn, X), before)
    compiled_only(fn)


class Plain:
    def __init__(self, amount=1):
        self.amount = amount


class Child(nn.Module):
    def forward(self, x):
        return x + 1


PLAIN, CHILD, SETTINGS = Plain(), Child(), {"a": 1}
PARTIAL = functools.partial(abs)


def with_fallback(x):
    try:
        return x + SETTINGS["b"]
    except KeyError:
        return x + 1


def with_optional_attribute(x):
    try:
        return x + CHILD.new
    except AttributeError:
        return x + 1


def with_failed_getattr(x, owner):
    try:
        return x + getattr(owner, "new")  # noqa: B009
    except AttributeError:
        return x + 1


APPEARANCES = {
    "environ": (lambda x: x + int(os.environ.get("AMOUNT", 1)), lambda patch: patch.setenv("AMOUNT", "5")),
    "getenv": (lambda x: x + int(os.getenv("AMOUNT", 1)), lambda patch: patch.setenv("AMOUNT", "5")),
    "caught KeyError": (with_fallback, lambda patch: patch.setitem(SETTINGS, "b", 5)),
    "module's hasattr": (lambda x: x + hasattr(HERE, "NEW"), lambda patch: patch.setattr(HERE, "NEW", 5, False)),
    "module's getattr": (lambda x: x + getattr(HERE, "NEW", 1), lambda patch: patch.setattr(HERE, "NEW", 5, False)),
    "class attribute": (lambda x: x + getattr(Plain(), "new", 1), lambda patch: patch.setattr(Plain, "new", 5, False)),
    "__bool__": (
        lambda x: x + (1 if PLAIN else 5),
        lambda patch: patch.setattr(Plain, "__bool__", lambda _: False, False),
    ),
    "__call__": (lambda x: CHILD(x), lambda patch: patch.setattr(Child, "__call__", lambda _, x: x * 5, False)),
    "caught AttributeError": (with_optional_attribute, lambda patch: patch.setattr(CHILD, "new", 5, False)),
    "function's attribute": (
        lambda x: x + getattr(helper, "new", 1),
        lambda patch: patch.setattr(helper, "new", 5, False),
    ),
    **{
        f"failed getattr of {name}": (
            lambda x, owner=owner: with_failed_getattr(x, owner),
            lambda patch, owner=owner: patch.setattr(owner, "new", 5, False),
        )
        for name, owner in {"a function": helper, "an object": PLAIN, "a module": CHILD}.items()
    },
    "partial's attribute": (
        lambda x: x + getattr(PARTIAL, "new", 1) * (1 + hasattr(PARTIAL, "new")),
        lambda patch: patch.setattr(PARTIAL, "new", 5, False),
    ),
    "vars": (lambda x: x + len(vars(PLAIN)), lambda patch: patch.setattr(PLAIN, "new", 5, False)),
    "__dict__": (lambda x: x + ("new" in PLAIN.__dict__), lambda patch: patch.setattr(PLAIN, "new", 5, False)),
    "default": (lambda x: x + Plain().amount, lambda patch: patch.setattr(Plain.__init__, "__defaults__", (5,))),
}


@pytest.mark.parametrize("case", APPEARANCES)
@pytest.mark.parametrize("restart", [False, True])
def test_something_that_was_absent_appears(case, restart, monkeypatch):
    if case == "vars" and torch.__version__ < "2.13":
        pytest.skip("a graph break in this torch")
    function, change = APPEARANCES[case]
    fn = magi_compile(function)
    before = fn(X)
    change(monkeypatch)
    fn = magi_compile(function) if restart else fn
    assert not torch.equal(agrees(fn, X), before)
    assert not compiled_only(fn).notes


def test_code_that_asks_whether_a_tensor_is_a_leaf():
    fn, leaf = magi_compile(lambda x: x + x.is_leaf), X.clone().requires_grad_()
    close([fn(leaf), fn(leaf * 1)], [X + 1, X])
    compiled_only(fn, traces=2)


@pytest.mark.parametrize("kind", [Stack, Block, nn.Linear])
def test_a_modules_forward_is_patched(kind, monkeypatch):
    model, eager = compiled_and_eager(Stack())
    model(X)
    monkeypatch.setattr(kind, "forward", lambda self, x: x * 2)
    close(model(X), eager(X))
    compiled_only(model, traces=2)


@pytest.mark.parametrize("is_on_class", [False, True])
def test_a_module_gets_its_own_call_impl(is_on_class):
    layer = type("Layer", (nn.Tanh,), {})()
    fn = magi_compile(lambda x: layer(x))
    fn(X)
    (type(layer) if is_on_class else layer)._call_impl = torch.sin
    close([fn(X), magi_compiler.compile(layer)(X)], [X.sin()] * 2)
    compiled_only(fn, traces=2)


def test_a_proxy_comes_to_show_the_dict_that_is_written():
    def function(x, table, proxy):
        table["new"] = 1
        return x * len([*proxy])

    fn = magi_compile(function, config_patch=settings(fullgraph=False))
    close(fn(X, {"a": 1}, types.MappingProxyType({"a": 1})), X)
    assert not compiled_only(fn).breaks
    close(fn(X, table := {"a": 1}, types.MappingProxyType(table)), X * 2)


def test_closures_defaults_and_writes_to_them():
    scale, count = 2.0, 0

    def function(x, shift=1.0):
        nonlocal count
        count += 1
        return x * scale + shift

    fn = magi_compile(function)
    close(fn(X), X * 2 + 1)
    scale = 3.0
    close(fn(X), X * 3 + 1)
    function.__defaults__ = (5.0,)
    close(fn(X), X * 3 + 5)
    assert count == 3
    compiled_only(fn)


def test_a_fresh_lambda_with_the_same_code_does_not_trace_again():
    fn = magi_compile(lambda x, f: f(x))
    for tensor in (X + 1, X + 2):
        close(fn(X, (lambda t: lambda x: x + t)(tensor)), X + tensor)
    compiled_only(fn, traces=1)


@pytest.mark.parametrize("name", ["__main__", "not_imported", "math", None])
def test_code_outside_any_module_reads_and_writes_its_own_globals(name):
    source = "def inner(x):\n global LAST\n LAST = x + 1\n return x * pi\ndef outer(x): return inner(x)"
    for traces, pi in [(1, 3), (1, 4), (0, 3)]:
        scope = {"pi": pi, **({"__name__": name} if name else {})}
        exec(source, scope)
        fn = magi_compile(scope["outer"])
        close((fn(X), scope["LAST"]), (X * pi, X + 1))
        compiled_only(fn, traces=traces)


@pytest.fixture
def imported(tmp_path, monkeypatch):
    """Imports a text as the module `edited`, in place of any earlier one, as a server's hot reload does."""

    def load(text):
        (path := tmp_path / "edited.py").write_text(text)
        monkeypatch.setitem(sys.modules, "edited", module := types.ModuleType("edited"))
        exec(compile(text, str(path), "exec"), vars(module))
        return module

    return load


def test_a_module_that_is_imported_anew_has_its_own_globals_guarded(imported):
    for power in (1, 2):
        module = imported(f"SCALE = 2\ndef scaled(x): return x ** {power} * SCALE")
        fn = magi_compile(module.scaled)
        close(fn(X), X**power * 2)
        module.SCALE = 3
        close(fn(X), X**power * 3)
        assert not compiled_only(fn, traces=2).notes


def test_a_stored_program_notices_another_kind_of_method(imported):
    for kind in ("staticmethod", "classmethod"):
        add = imported(f"class A:\n @{kind}\n def size(*args): return len(args)\ndef add(x): return x + A.size()").add
        close((fn := magi_compile(add))(X), add(X))
        compiled_only(fn, traces=1)


def test_a_metaclass_that_gains_a_call_makes_a_singleton(imported):
    for body in ("pass", "def __call__(kind): return ONLY"):
        text = f"class K(type):\n {body}\nclass A(metaclass=K): scale = 2\ndef scaled(x): return x.sin() * A().scale"
        module = imported(text)
        module.ONLY = types.SimpleNamespace(scale=3)
        fn = magi_compile(module.scaled, config_patch=settings(fullgraph=False))
        close(fn(X), module.scaled(X))
        assert explain(fn).compiled_calls == 1


@unstored
def test_dynamos_own_checker_accepts_a_call_that_returns_its_argument():
    fn = magi_compile(lambda x: (nn.Parameter(x, requires_grad=False), x)[1])
    assert fn(X) is X and "only Dynamo can check" in explain(fn).notes[0]


def test_an_argument_whose_class_overrides_a_call():
    class Doubled(functools.partial):
        def __call__(self, x):
            return super().__call__(x) * 2

    def function(x, activation):
        return activation(x + 1).cos()

    fn = magi_compile(function, config_patch=settings(fullgraph=False))
    for activation in (functools.partial(torch.sin), Doubled(torch.sin)):
        close(fn(X, activation), function(X, activation))
    assert "Doubled has a `__call__`" in explain(fn).breaks[0].cause


def test_a_class_gets_other_bases():
    old, new = type("Old", (), {}), type("New", (), {})
    thing = type("Thing", (middle := type("Middle", (old,), {}),), {})()
    fn = magi_compile(lambda x: x + isinstance(thing, new))
    close(fn(X), X)
    middle.__bases__ = (new,)
    close(fn(X), X + 1)
    compiled_only(fn, traces=2)


def test_two_functions_with_one_code_and_different_globals():
    other = types.FunctionType(helper.__code__, {**globals(), "SCALE": 9.0})
    fn = magi_compile(lambda x, f: f(x))
    close([fn(X, helper), fn(X, other)], [helper(X), other(X)])


def test_objects_that_only_look_alike_are_told_apart():
    def make():
        class Local:
            pass

        return Local

    one, other = make(), make()
    function = lambda x, a, b: x + 1 if type(a) is type(b) else x - 1  # noqa: E731
    close(magi_compile(function)(X, one(), one()), X + 1)
    close(magi_compile(function)(X, one(), other()), X - 1)


@unstored
def test_a_guard_with_no_translation_is_still_checked(cache):
    def function(x, steps):
        return x + next(steps)

    fn = magi_compile(function)
    for start in (1, 1, 5):
        close(fn(X, iter(range(start, 9))), X + start)
    assert "kept in memory only" in compiled_only(fn, traces=2).notes[0]
    assert list(cache.rglob("*.piece")) and not list(cache.rglob("*.program"))


def test_past_max_variants_it_runs_eagerly_with_one_warning():
    fn = magi_compile(lambda x, name: x + len(name), config_patch=settings(max_variants=2))
    with pytest.warns(MagiWarning, match="What keeps changing: name: '.+' -> 'ccc'") as caught:
        for name in ("a", "bb", "ccc", "dddd", "a", "bb"):
            close(fn(X, name), X + len(name))
    assert (len(caught), explain(fn).traces, explain(fn).eager_calls) == (1, 2, 2)


@pytest.mark.parametrize("use", ["arithmetic", "index"])
def test_48_instances_that_read_their_own_index(use):
    @magi_compile
    class Layer(nn.Module):
        def __init__(self, layer_idx):
            super().__init__()
            self.layer_idx = layer_idx

        def forward(self, x: Tensor, caches):
            return x.sin() + (self.layer_idx if use == "arithmetic" else caches[self.layer_idx])

    caches = [torch.randn(8) for _ in range(48)]
    for layer in [Layer(index) for index in range(48)]:
        close(layer(X, caches), layer.forward.original(X, caches))
    assert compiled_only(Layer).piece_compiles <= 3


def test_a_tensor_in_place_of_a_view_is_an_ordinary_miss():
    fn = magi_compile(lambda x: x * 2)
    for x in (*(torch.randn(1, 2 * rows, 3)[:, :rows] for rows in (4, 6)), torch.ones(1, 5, 3)):
        close(fn(x), x * 2)
    assert compiled_only(fn).notes == []
