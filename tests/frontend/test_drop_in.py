"""`compile` keeps the contract of `torch.compile`, and `install` puts it in that function's place."""

import copy
import functools
import inspect
import io
import logging
import pickle
import types

import pytest
import torch
from support import Block, Stack, close, compiled_only, gradients, settings
from torch import nn

import magi_compiler
from magi_compiler import CudaGraphMode, MagiError, MagiWarning, compile, drop_in, explain, magi_compile, verify
from magi_compiler.errors import CacheMissError, CaptureError

X = torch.randn(4, 8)


@pytest.fixture
def installed():
    magi_compiler.install()
    yield
    magi_compiler.uninstall()


def wave(x):
    return x.sin() + 1


def noisy(x):
    print(end="")
    return x.sin() + 1


def test_a_module_is_wrapped_and_the_original_stays_eager(backend):
    model = Stack()
    members = set(vars(model))
    compiled = compile(model)
    assert compiled._orig_mod is model and isinstance(compiled, torch._dynamo.OptimizedModule)
    close(gradients(compiled, X), gradients(model, X))
    close(compiled(X[:3]), model(X[:3]))
    compiled_only(compiled, traces=1)
    assert set(vars(model)) == members and list(compiled.children()) == [model]


def test_attributes_and_checkpoints_are_as_with_torch():
    model = Stack().eval()
    ours, torchs = compile(model), torch.compile(Stack())
    assert not model.training and list(ours.state_dict()) == list(torchs.state_dict())
    ours.load_state_dict(torchs.state_dict())
    close(ours(X), torchs._orig_mod(X))
    ours.train().note = 1
    assert model.training and model.note == 1 and ours.head is model.head and "head" in dir(ours)
    del ours.note
    assert not hasattr(model, "note") and ours and len(compile(model.layers)) == 3
    assert repr(ours) == repr(torchs)


def test_copies_and_pickles_are_compiled_and_have_their_own_weights():
    compiled = compile(model := Stack(), fullgraph=True)
    model.step = compile(model.__call__)  # as transformers keeps it
    torch.save(compiled, file := io.BytesIO())
    for copied in (copy.deepcopy(compiled), torch.load(io.BytesIO(file.getvalue()), weights_only=False)):
        copied.head.bias.data += 1
        close([copied(X), copied.step(X)], [model(X) + 1] * 2)
        assert compiled_only(copied) and copied.forward.target.config.fullgraph
    close(pickle.loads(pickle.dumps(compile(wave)))(X), wave(X))


class Scaled:
    scale = 2

    def __call__(self, x):
        return x * self.scale

    @compile(fullgraph=True)
    def method(self, x):
        return x * self.scale


class OwnCall(Block):
    def __call__(self, x):
        return super().__call__(x) * 2


@pytest.mark.parametrize(
    "make",
    [
        lambda: wave,
        lambda: torch.sin,
        lambda: torch.ops.aten.sin.default,
        lambda: functools.partial(torch.add, other=2),
        lambda: Scaled(),
        lambda: Scaled().__call__,
        lambda: Block().forward,
        lambda: Block().__call__,
        lambda: OwnCall(),
        lambda: nn.Linear(8, 2),
        lambda: nn.LazyLinear(2),
        lambda: torch.fx.symbolic_trace(Block()),
        lambda: compile(Block()),
        lambda: compile(wave),
    ],
)
def test_any_callable(make):
    compiled = compile(original := make(), fullgraph=True)
    close(compiled(X), original(X))
    compiled_only(compiled)


def test_a_call_method_that_the_class_gets_later_runs_as_in_eager():
    class Patched(Block):
        pass

    compiled, bound = compile(model := Patched(), fullgraph=True), compile(model.__call__)
    outer = magi_compile(lambda x: compiled(x) + bound(x), config_patch=settings(fullgraph=True))
    plain = model(X)
    for change, factor in [
        (lambda: setattr(model, "__call__", torch.neg), 1),  # which Python ignores
        (lambda: delattr(model, "__call__"), 1),
        (lambda: setattr(Patched, "__call__", lambda self, x: Block.__call__(self, x) * 3), 3),
        (lambda: setattr(model, "__class__", OwnCall), 2),
        (lambda: setattr(model, "__class__", Block), 1),
    ]:
        change()
        close([model(X), compiled(X), bound(X), outer(X)], [plain * factor] * 2 + [plain, plain * (factor + 1)])
    assert compiled_only(compiled, compiled_calls=5) and compiled_only(bound) and compiled_only(outer)


def doubled(function):
    return functools.wraps(function)(lambda *args: function(*args) * 2)


@pytest.mark.parametrize(
    "inner, outer",
    [
        (magi_compile, functools.partial(compile, fullgraph=True)),
        (magi_compile, functools.partial(torch.compile, backend="eager")),
        (functools.partial(torch.compile, backend="eager"), functools.partial(compile, fullgraph=True)),
    ],
)
def test_a_decorator_on_top_of_a_compiled_function_is_traced(inner, outer):
    class Base(nn.Module):
        method = doubled(inner(lambda self, x: x.cos()))

    class Model(Base):
        def forward(self, x):
            return function(x), detached(x), self.method(x), super().method(x)

    function, detached, x = doubled(inner(wave)), torch.no_grad()(inner(wave)), X.clone().requires_grad_()
    results = outer(Model())(x)
    close([*results, outer(function)(x)], [wave(x) * 2, wave(x), x.cos() * 2, x.cos() * 2, wave(x) * 2])
    assert not results[1].requires_grad


def test_what_is_added_to_the_wrapper_survives_a_copy_and_another_compile():
    hooked, patched = compile(model := Block()), compile(model)
    hooked.register_forward_hook(lambda module, args, output: output * 2)
    patched.forward = doubled(patched.forward)  # as Accelerate does for autocast
    for each in (copy.deepcopy(hooked), compile(hooked), compile(patched)):
        close(each(X), model(X) * 2)
        compiled_only(each)


def test_as_a_decorator():
    @compile
    class Decorated(Block):
        pass

    block, function = Decorated(), compile(dynamic=True)(wave)
    close([block(X), function(X), Scaled().method(X)], [Block.forward(block, X), wave(X), X * 2])
    assert compiled_only(block) and compiled_only(function) and compiled_only(Scaled)
    assert function.__name__ == "wave" and inspect.signature(function) == inspect.signature(wave)


def test_hooks_run_once_in_python_whenever_they_are_added():
    model, seen = Block(), []
    compiled = compile(model, fullgraph=True)
    compiled(X)
    model.register_forward_pre_hook(lambda module, args: (print(end=""), seen.append(module), args[0] * 2)[-1])
    model.register_forward_hook(lambda module, args, output: output + output.sum().item())
    close(compiled(X), model(X))
    assert seen == [model, model] and compiled_only(compiled, traces=1, compiled_calls=2)


def test_blocks_that_are_compiled_in_place_share_one_trace(installed, monkeypatch):
    monkeypatch.setenv("MAGI_COMPILE_DISABLE_CACHE", "1")
    model = Stack().requires_grad_(False)
    expected = model(X)
    for block in model.layers:
        block.compile()
    close(model(X), expected)
    assert compiled_only(model, traces=1, compiled_calls=3) and type(model.layers[0]) is Block
    again = [torch.compile(wave) for _ in range(3)]
    assert sum(explain(each).traces for each in again if each(X) is not None) == 1


@pytest.mark.parametrize("dynamic, traces", [(True, 1), (None, 2), (False, 3)])
def test_dynamic(dynamic, traces):
    compiled = compile(lambda batch: batch["x"].sin(), dynamic=dynamic)
    for shape in [(2, 3), (4, 4), (5, 6)]:
        close(compiled({"x": (x := torch.randn(shape))}), x.sin())
    compiled_only(compiled, traces=traces)


def test_a_graph_break_is_silent_unless_it_is_an_error():
    close((compiled := compile(noisy))(X), wave(X))
    assert compiled_only(compiled).breaks
    with pytest.raises(CaptureError):
        compile(noisy, fullgraph=True)(X)


@pytest.mark.parametrize(
    "keywords, expected",
    [
        ({"mode": "reduce-overhead"}, {"cudagraph_mode": CudaGraphMode.AUTO, "inductor_options": {}}),
        (
            {"mode": "max-autotune"},
            {"cudagraph_mode": CudaGraphMode.AUTO, "inductor_options": "max-autotune-no-cudagraphs"},
        ),
        ({"options": {"triton.cudagraphs": True, "freezing": True}}, {"frozen_weights": True, "inductor_options": {}}),
        ({"options": {"shape_padding": False}}, {"inductor_options": {"shape_padding": False}}),
        ({"recompile_limit": 3, "name": "mine", "isolate_recompiles": True}, {"max_variants": 3}),
    ],
)
def test_keywords_become_settings(keywords, expected):
    compiled = compile(wave, **keywords)
    close(compiled(X), wave(X))
    assert {name: getattr(compiled.target.config, name) for name in expected} == expected
    assert compiled_only(compiled).tag == keywords.get("name", "wave")


@pytest.mark.parametrize(
    "keywords",
    [{"mode": "fast"}, {"mode": "default", "options": {}}, {"options": {"no": 1}}, {"backend": "no"}, {"no": 1}],
)
def test_bad_keywords_raise_what_torch_raises(keywords):
    with pytest.raises(Exception) as torchs:
        torch.compile(wave, **keywords)
    with pytest.raises(torchs.type):
        compile(wave, **keywords)


def test_disable_and_stances():
    assert compile(model := Block(), disable=True) is model
    compiled = compile(wave)
    for stance in ("force_eager", "eager_on_recompile"):
        with torch.compiler.set_stance(stance):
            close(compiled(X), wave(X))
    with torch.compiler.set_stance("fail_on_recompile"), pytest.raises(RuntimeError):
        compiled(X)
    assert (explain(compiled).eager_calls, explain(compiled).traces) == (2, 0)


def test_a_backend_that_is_not_ours_goes_to_torch_and_says_so(installed):
    torch._dynamo.reset()
    graphs = []
    for backend in ("aot_eager", lambda graph, _: graphs.append(graph) or graph):
        with pytest.warns(MagiWarning, match="wave goes to torch's own compile.*is not one of ours"):
            close(torch.compile(wave, backend=backend)(X), wave(X))
    assert len(graphs) == 1


def test_torchs_own_uses_stay_with_torch(installed):
    before = set(explain())
    close(torch.cond(X.sum() > 0, torch.sin, torch.cos, (X,)), X.sin() if X.sum() > 0 else X.cos())
    plain = magi_compile(wave, config_patch=settings(compile_mode="torch_compile"))
    with torch.compiler.set_stance("force_eager"):
        close(plain(X), wave(X))
    assert not any(report.eager_calls or report.traces for name, report in explain().items() if name not in before)
    assert torch.compiler.compile(wave).original is wave


def test_install_and_uninstall(monkeypatch):
    monkeypatch.setattr(torch, "compile", original := torch.compile)
    monkeypatch.setattr(drop_in._Installed, "replaced", None)
    magi_compiler.uninstall(), magi_compiler.install(), magi_compiler.install()
    assert torch.compile is compile
    magi_compiler.uninstall()
    assert torch.compile is original
    magi_compiler.install()
    torch.compile = functools.wraps(compile)(lambda *args, **kwargs: compile(*args, **kwargs))  # as Lightning does
    assert torch.compile(wave).original is wave
    magi_compiler.uninstall()
    assert not hasattr(torch.compile(wave), "original") and compile(wave).original is wave


def test_compiled_code_inside_a_target_is_inlined_and_stored(installed):
    for traces in (1, 0):
        model, function = compile(Stack()), compile(wave)
        outer = magi_compile(lambda model, f, x: torch.compile(f)(model(x)), config_patch=settings(fullgraph=True))
        close(outer(model, function, X), wave(model._orig_mod(X)))
        assert not compiled_only(outer, traces=traces).notes and explain(model).traces == 0


def test_export_sees_through_a_compiled_module():
    compiled = compile(model := Stack())
    close(torch.export.export(compiled, (X,)).module()(X), model(X))


def test_verify_takes_a_compiled_module():
    result = verify(compile(Stack()), X)
    assert result and result.compared


def test_magi_compile_says_what_to_use_for_torchs_keywords():
    with pytest.raises(TypeError, match=r"magi_compiler.compile\(model, mode='reduce-overhead'\).*cudagraph_mode"):
        magi_compile(wave, mode="reduce-overhead")
    with pytest.raises(MagiError, match="Did you mean 'model_tag'"):
        magi_compile(modeltag="a")


def instance(patch):
    return magi_compile(Block(), config_patch=patch)


def of_a_class(patch):
    return magi_compile(type("Decorated", (Block,), {}), config_patch=patch)()


def function(patch):
    copy = types.FunctionType(wave.__code__.replace(), globals())  # torch tells functions apart by their code alone
    return magi_compile(copy, config_patch=patch)


OUTER = {
    "torch, directly": lambda target, **keywords: torch.compile(target, backend="eager", **keywords),
    "torch, around": lambda target, **keywords: torch.compile(lambda x: target(x + 0), backend="eager", **keywords),
    "ours, directly": lambda target, **keywords: compile(target, **keywords),
    "ours, around": lambda target, **keywords: compile(lambda x: target(x + 0), **keywords),
}


@pytest.mark.parametrize("make", [instance, of_a_class, function])
@pytest.mark.parametrize("outer", OUTER)
def test_an_outer_compile_does_not_void_a_targets_settings(outer, make, caplog, monkeypatch):
    torch._dynamo.reset()
    target = make(None)
    with magi_compiler.disabled():
        expected = target(X)
    with caplog.at_level(logging.WARNING, "magi_compiler"):
        close(OUTER[outer](target)(X), expected)
    if outer == "ours, directly":
        assert explain(target).traces == 1
    else:
        assert "its own settings and cache play no part" in explain(target).notes[0] in caplog.text
    monkeypatch.setenv("MAGI_COMPILE_DISABLE_CACHE", "1")
    with pytest.raises(CacheMissError):
        OUTER[outer](make(settings(assert_cache_hit=True)))(X)
    target = make(settings(compile_on_miss=False))
    OUTER[outer](target)(X)
    assert explain(target).eager_calls == 1


@pytest.mark.parametrize("make", [instance, of_a_class, function])
def test_an_outer_compile_that_must_be_one_graph_warns_of_what_is_lost(make):
    torch._dynamo.reset()
    with pytest.warns(MagiWarning, match="fullgraph=True.*assert_cache_hit cannot apply"):
        OUTER["torch, around"](make(settings(assert_cache_hit=True)), fullgraph=True)(X)
