"""`magi_compile` on each kind of target, and its options."""

import copy
import functools
import inspect

import pytest
import torch
from support import Stack, agrees, close, compiled_and_eager, compiled_only, settings
from torch import Tensor, nn

import magi_compiler
from magi_compiler import MagiError, explain, get_compile_config, magi_compile

pytestmark = pytest.mark.usefixtures("dispatcher")

X = torch.randn(4, 8)


def double(x: Tensor, factor=2):
    """Twice as much."""
    return x * factor


@pytest.mark.parametrize("decorate", [magi_compile, magi_compile(), magi_compile(model_tag="a/b")])
def test_function(decorate):
    fn = decorate(double)
    assert (fn.__name__, fn.__doc__, inspect.signature(fn)) == ("double", double.__doc__, inspect.signature(double))
    assert fn.original is double and explain(fn).traces == 0
    for call in (lambda: fn(X), lambda: fn(X, 2), lambda: fn(factor=2, x=X), lambda: fn.compiled(X)):
        close(call(), X * 2)
    compiled_only(fn, traces=1)


@pytest.mark.filterwarnings("ignore:.*has a graph break")
def test_a_function_that_keeps_state_in_its_attributes():
    @magi_compile
    def fn(x):
        if not hasattr(fn, "first"):
            fn.first = x * 2
        first, factor = fn.first, getattr(fn, "factor", 1)
        return (x + first) * factor

    close([fn(X), fn(X + 1), fn.first], [X * 3, X * 3 + 1, X * 2])
    fn.factor = 2
    close(fn(X), X * 6)
    compiled_only(fn)


def test_a_factory_keeps_its_targets_apart():
    factory = magi_compile(model_tag="shared")
    first, second = factory(lambda x: x + 1), factory(lambda x: x + 2)
    close(first(X), X + 1)
    close(second(X), X + 2)
    compiled_only(second, traces=1)


def test_every_kind_of_parameter():
    @magi_compile
    def fn(a, /, b, *rest, c, d=4, **more):
        return a + b + sum(rest) + c * d + more["self"]

    agrees(fn, X, X + 1, X + 2, c=X + 3, self=X + 4)
    compiled_only(fn)
    with pytest.raises(TypeError, match="fn.*missing 1 required keyword-only argument: 'c'"):
        fn(X, X)


@pytest.mark.parametrize("base", [nn.Module, object])
def test_class(base):
    class Scale(base):
        def __init__(self, factor):
            super().__init__()
            self.factor = torch.tensor(factor)

        def forward(self, x: Tensor):
            """Scales."""
            return x * self.factor

    assert magi_compile(Scale) is Scale
    assert list(inspect.signature(Scale).parameters) == ["factor"]
    first, second = Scale(2.0), Scale(3.0)
    close(first.forward(X), X * 2)
    close(second.forward(X), X * 3)
    close(Scale.forward(second, X), X * 3)
    close(first.forward.original(X), X * 2)
    close(first.forward.compiled(X), X * 2)
    assert first.forward.__doc__ == "Scales." and list(inspect.signature(first.forward).parameters) == ["x"]
    compiled_only(Scale, traces=1)
    compiled_only(second, traces=0)


def test_subclasses():
    @magi_compile(dynamic_arg_dims={"x": 0})
    class Base(nn.Module):
        def forward(self, x):
            return x + 1

    class Inherits(Base):
        pass

    class Overrides(Base):
        def forward(self, y):
            return y * 3

    class Extends(Base):
        def forward(self, x):
            return super().forward(x) * 2

    @magi_compile
    class Decorated(Base):
        def forward(self, x):
            return super().forward(x) * 5

    for kind, expected in {
        Base: X + 1,
        Inherits: X + 1,
        Overrides: X * 3,
        Extends: X * 2 + 2,
        Decorated: X * 5 + 5,
    }.items():
        model = kind()
        close(model(X), expected)
        compiled_only(model, traces=1, pieces=1)


def inheriting_classes():
    class Base(nn.Module):
        def forward(self, x):
            return x + 1

    @magi_compile(dynamic_arg_dims={"x": 0})
    class Heir(Base):
        pass

    class Extends(Heir):
        def forward(self, x):
            return super().forward(x) * 2

    return Base, Heir, Extends


def test_a_class_that_inherits_forward_follows_a_patch_of_its_base():
    base, heir, extends = inheriting_classes()
    plain, extended = heir(), extends()
    outer = magi_compile(lambda x: plain(x))
    close([outer(X), extended(X), plain(X)], [X + 1, X * 2 + 2, X + 1])
    base.forward = lambda self, x: -x
    close([extended(X), outer(X), plain(X), heir.forward(plain, X)], [X * -2, -X, -X, -X])
    for each in (outer, extended, plain):
        compiled_only(each, traces=2, breaks=[])


@pytest.mark.filterwarnings("ignore:.*has a graph break")
def test_a_class_that_inherits_forward_does_not_hide_a_mixins():
    base, heir, extends = inheriting_classes()

    class Mixin(base):
        def forward(self, y):
            return super().forward(y) * 10

    class Skips(heir):
        def forward(self, x):
            return heir.forward(self, x) * 3

    for kind, factor in {heir: 10, extends: 20, Skips: 3}.items():
        model = type("Mixed", (kind, Mixin), {})()
        close(model(X), (X + 1) * factor)
        compiled_only(model)


def test_instance():
    model, eager = compiled_and_eager(Stack())
    assert type(model) is Stack and list(model.state_dict()) == list(eager.state_dict())
    close(model(X), eager(X))
    compiled_only(model, traces=1)
    with pytest.raises(MagiError, match="not decorated"):
        explain(eager)


@pytest.mark.parametrize("model", [nn.Linear(8, 2), nn.Sequential(nn.Linear(8, 8), nn.ReLU(), nn.Linear(8, 2))])
def test_torchs_own_modules(model):
    model, eager = compiled_and_eager(model)
    close(model(X), eager(X))
    compiled_only(model, pieces=1)


def test_methods_in_a_class_body():
    class Tools:
        offset = 1

        @magi_compile
        def method(self, x):
            return x + self.offset

        @staticmethod
        @magi_compile
        def static(x):
            return x * 2

        @magi_compile
        @classmethod
        def of_class(cls, x):
            return x - cls.offset

    tools = Tools()
    close([tools.method(X), tools.static(X), tools.of_class(X)], [X + 1, X * 2, X - 1])
    compiled_only(tools, traces=3)


def test_bound_method():
    model = Stack()
    expected = model(X)
    model.forward = magi_compile(model.forward)
    close(model(X), expected)
    compiled_only(model, traces=1)


def test_a_forward_set_on_the_instance():
    model = Stack()
    expected = model(X)
    model.forward = functools.partial(Stack.forward, model)
    close(magi_compile(model)(X), expected)
    compiled_only(model, traces=1)
    (copied := copy.deepcopy(model)).head.bias.data += 1
    close([copied(X), model(X)], [expected + 1, expected])
    compiled_only(copied)


def test_a_shallow_copy_of_a_decorated_class_runs_on_its_own_layers():
    @magi_compile
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = nn.Linear(8, 2)

        def features(self, x):
            return self.layer(x)

        def forward(self, x):
            return self.features(x) * 2

    model = Model()
    copied, replica = copy.copy(model), model._replicate_for_data_parallel()
    copied._modules = {"layer": nn.Linear(8, 2)}
    with pytest.warns(magi_compiler.MagiWarning, match="features ran uncompiled"):
        close(copied.features(X), copied.layer(X))
    replica.layer = nn.Linear(8, 2)
    with magi_compiler.disabled():
        close(replica(X), replica.layer(X) * 2)
    model = Model()
    for replica in [model._replicate_for_data_parallel() for _ in range(2)]:
        replica.layer = nn.Linear(8, 2)
        close(replica(X), replica.layer(X) * 2)
    compiled_only(model)


@pytest.mark.parametrize("on_class", [True, False])
def test_method_name(on_class):
    class Codec:
        def encode(self, x):
            return x + 1

        def decode(self, x):
            return x - 1

    target = Codec if on_class else Codec()
    magi_compile(magi_compile(target, method_name="encode"), method_name="decode")
    codec = target() if on_class else target
    close(codec.decode(codec.encode(X)), X)
    compiled_only(codec, traces=2)


def test_a_class_with_slots_and_a_call_method():
    @magi_compile(method_name="__call__")
    class Adder:
        __slots__ = ("amount",)

        def __init__(self, amount):
            self.amount = amount

        def __call__(self, x):
            return x + self.amount

    close([Adder(1)(X), Adder(2)(X)], [X + 1, X + 2])
    compiled_only(Adder)


def test_decorating_again_replaces_the_options():
    never = {"enable_if": lambda: False}

    @magi_compile(**never)
    class Model(nn.Module):
        def forward(self, x):
            return x + 1

    for target in (magi_compile(double, **never), magi_compile(Stack(), **never), Model()):
        again = magi_compile(target, model_tag="again")
        again(X)
        assert compiled_only(again).tag == "again"
    model = magi_compile(Model)()
    model(X)
    compiled_only(model, traces=1)


def test_enable_if_is_asked_on_each_call():
    answers = iter([False, True, False])
    fn = magi_compile(double, enable_if=lambda: next(answers))
    for eager_calls, traces in [(1, 0), (1, 1), (2, 1)]:
        close(fn(X), X * 2)
        assert (explain(fn).eager_calls, explain(fn).traces) == (eager_calls, traces)
    close(fn.compiled(X), X * 2)
    assert explain(fn).eager_calls == 2


def test_settings_are_copied_at_decoration_and_for_a_class_at_construction():
    fn = magi_compile(double, config_patch=settings(max_variants=3))

    @magi_compile
    class Model(nn.Module):
        def forward(self, x):
            return x + 1

    early = Model()
    get_compile_config().compile_mode = "none"
    late = Model()
    for target in (fn, early, late):
        target(X)
    assert [explain(target).eager_calls for target in (fn, early, late)] == [0, 0, 1]
    assert get_compile_config().max_variants == 32


def test_torch_compile_mode_is_plain_torch_compile(monkeypatch):
    graphs = []
    monkeypatch.setattr(torch, "compile", functools.partial(torch.compile, backend=lambda g, _: graphs.append(g) or g))
    fn = magi_compile(double, config_patch=settings(compile_mode="torch_compile"))
    close([fn(X), fn(X)], [X * 2, X * 2])
    assert len(graphs) == 1 and explain(fn).traces == 0


def test_a_function_with_no_tensor_work():
    fn = magi_compile(lambda x, n: (x, n + 1))
    result = fn(X, 1)
    assert result[0] is X and result[1] == 2 and explain(fn).traces == 1


def test_a_function_whose_graph_is_empty():
    fn = magi_compile(lambda x: x)
    assert fn(X) is X and fn(X) is X and explain(fn).traces == 1


def test_the_report():
    model = magi_compile(Stack().requires_grad_(False))
    model(X)
    report = explain(model)
    assert '"traces": 1' in report.to_json() and "pieces 4, of which distinct 2" in str(report)


def test_public_names():
    from magi_compiler import api

    assert all(getattr(magi_compiler, name) for name in magi_compiler.__all__)
    assert api.magi_register_custom_op is magi_compiler.magi_register_custom_op


def test_importing_the_package_is_light(project):
    source = (
        "import json, sys, magi_compiler; print(json.dumps({'found': {'torch', 'pydantic'} & set(sys.modules) or 0}))"
    )
    assert project.run("-c", source)["found"] == 0
