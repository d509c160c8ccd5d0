"""A decorated module is still a module."""

import copy
import functools
import gc
import io
import os
import pickle
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from support import Stack, close, compiled_and_eager, compiled_only, settings
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from magi_compiler import MagiError, explain, get_compile_config, magi_compile
from magi_compiler.frontend import wrappers

X = torch.randn(4, 8)


@magi_compile(model_tag="decorated")
class Decorated(Stack):
    pass


class WithMethod(Stack):
    @magi_compile
    def forward(self, x: Tensor):
        return super().forward(x)


def bound():
    model = Stack()
    model.forward = magi_compile(model.forward)
    return model


@magi_compile
def named_function(x):
    return x + 1


def plain_function(x):
    return x + 2


@pytest.fixture(
    params=[Decorated, WithMethod, bound, lambda: magi_compile(Stack()), lambda: magi_compile(Decorated())],
    ids=["class", "method", "bound", "instance", "instance of a decorated class"],
)
def make(request):
    return request.param


def saved_and_loaded(value):
    buffer = io.BytesIO()
    torch.save(value, buffer)
    return torch.load(io.BytesIO(buffer.getvalue()), weights_only=False)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x)), saved_and_loaded])
def test_a_copy_uses_its_own_weights(make, duplicate):
    model = make()
    before = model(X)
    copied = duplicate(model)
    copied.head.bias.data += 1
    close([model(X), copied(X)], [before, before + 1])
    assert list(copied.state_dict()) == list(Stack().state_dict())
    compiled_only(copied, traces=0)


def test_a_hook_that_wraps_forward_takes_none_of_our_attributes(make):
    """Accelerate hooks in this way, and elsewhere replaces a `forward` that has a `__func__` by that function."""

    def hook(module, x):
        return module.old_forward(x) * 2

    model = make()
    model.old_forward = model.forward
    model.forward = functools.update_wrapper(functools.partial(hook, model), model.forward)
    assert not hasattr(model.forward, "__func__")
    (copied := copy.deepcopy(model)).head.bias.data += 1
    close([model(X), copied(X)], [Stack.forward(model, X) * 2, Stack.forward(model, X) * 2 + 2])
    compiled_only(copied.old_forward)


def test_a_decorator_object_keeps_its_attributes():
    class Scaled:
        def __init__(self, function):
            self.config = 3
            functools.update_wrapper(self, function)

        def __call__(self, x):
            return self.__wrapped__(x) * self.config

    close(copy.deepcopy(Scaled(function := magi_compile(plain_function)))(X), (X + 2) * 3)
    compiled_only(function)


def test_a_pickle_keeps_chosen_settings_and_not_the_machines(monkeypatch, tmp_path):
    data = pickle.dumps(magi_compile(Stack(), model_tag="kept", config_patch=settings(split_repeated_layers=False)))
    monkeypatch.setenv("MAGI_COMPILE_CACHE_ROOT_DIR", str(tmp_path / "elsewhere"))
    model = pickle.loads(data)
    model(X)
    assert compiled_only(model, pieces=1).tag == "kept" and (tmp_path / "elsewhere").exists()


def test_a_pickle_of_a_later_format_says_so(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(wrappers, "PICKLE_VERSION", 99)
        data = pickle.dumps(magi_compile(Stack()))
    with pytest.raises(MagiError, match="later magi_compiler"):
        pickle.loads(data)


def test_functions_pickle():
    assert pickle.loads(pickle.dumps(named_function)) is named_function
    restored = pickle.loads(pickle.dumps(magi_compile(plain_function)))
    close(restored(X), X + 2)
    compiled_only(restored)


def test_a_spawned_process(project):
    project.write(
        "main.py",
        """
        @magi_compile
        class Model(nn.Module):
            def __init__(self):
                super().__init__()
                self.linear = nn.Linear(4, 4)

            def forward(self, x: Tensor):
                return self.linear(x).relu()

        def work(rank, models, x):
            for model in models:
                same(model(x), model.forward.original(x))
            emit(models[1])

        if __name__ == "__main__":
            models, x = [Model(), magi_compile(nn.Linear(4, 2))], torch.randn(3, 4)
            [model(x) for model in models]
            torch.multiprocessing.spawn(work, (models, x))
        """,
    )
    found = project.run()
    assert (found["cache_hits"], found["eager_calls"]) == (1, 0)


def test_a_deleted_model_frees_its_weights(make, backend):
    model, x = make(), X.clone()
    model(x).sum().backward()
    watched = [weakref.ref(each) for each in (model, x, *model.parameters())]
    del model, x
    gc.collect()
    assert [each() for each in watched] == [None] * len(watched)


def test_a_function_does_not_keep_a_model_that_it_was_given():
    fn, model = magi_compile(lambda model, x: model(x)), Stack()
    fn(model, X)
    watched = weakref.ref(model.head.weight)
    del model
    gc.collect()
    assert watched() is None


def test_a_compile_leaves_nothing_behind(inductor):
    from torch._dynamo import config as dynamo_config
    from torch._inductor import config as inductor_config

    def snapshot():
        configs = [each.get_config_copy() for each in (dynamo_config, inductor_config, torch._functorch.config)]
        return dict(os.environ), set(globals()), configs, torch.get_rng_state().tolist()

    model, x = magi_compile(Stack()), X.clone()
    torch._dynamo.maybe_mark_dynamic(marked := X.clone(), 1)
    before, marks = snapshot(), copy.deepcopy(vars(marked))
    model(x)
    with torch.no_grad():
        model(marked)
    assert snapshot() == before and vars(x) == {} and vars(marked) == marks


def test_threads_make_first_and_later_calls_together(backend):
    pairs = [compiled_and_eager(Stack(boundary=boundary).requires_grad_(False)) for boundary in (False, True)]
    barrier = threading.Barrier(6)

    def work(index):
        model, eager = pairs[index % 2]
        barrier.wait()
        for step in range(30):
            x = torch.linspace(-1, 1, 8 * (2 + index + step)).view(-1, 8)
            close(model(x), eager(x))

    with ThreadPoolExecutor(6) as pool:
        list(pool.map(work, range(6)))
    for model, _ in pairs:
        compiled_only(model, traces=1)


def test_a_target_inside_a_target_is_inlined(make):
    def function(model, x):
        return named_function(model(x)) + model.forward(x)

    inner, outer = make(), magi_compile(function)
    close(outer(inner, X), Stack.forward(inner, X) * 2 + 1)
    assert explain(inner).traces == 0 and not compiled_only(outer, traces=1).notes
    restarted = magi_compile(function)
    restarted(make(), X)
    compiled_only(restarted, traces=0)


def test_a_target_inside_torch_compile_is_inlined(make):
    torch._dynamo.reset()
    model, graphs = make(), []
    options = {"backend": lambda graph, _: graphs.append(graph) or graph, "fullgraph": True}
    close(torch.compile(lambda x: named_function(model(x)), **options)(X), Stack.forward(model, X) + 1)
    close(torch.compile(model, **options)(X), Stack.forward(model, X))
    close(torch.compile(named_function, **options)(X), X + 1)
    assert len(graphs) == 3 and explain(model).traces == 0


def test_torch_compile_inside_a_target_is_inlined():
    inner, function = Stack(), torch.compile(plain_function, backend="eager")
    module = torch.compile(inner, backend="eager")
    outer = magi_compile(lambda x: function(module(x)))
    close(outer(X), inner(X) + 2)
    compiled_only(outer, traces=1)


def test_decorating_what_torch_compile_returned():
    inner = Stack()
    for target, expected in [(torch.compile(inner), inner(X)), (torch.compile(plain_function), X + 2)]:
        close(magi_compile(target)(X), expected)


def test_export_sees_through_a_target():
    model, eager = compiled_and_eager(Stack())
    close(torch.export.export(model, (X,)).module()(X), eager(X))


def test_retain_graph(backend):
    model, eager = compiled_and_eager(Stack(boundary=True))
    for each in (model, eager):
        loss = each(X).square().sum()
        loss.backward(retain_graph=True)
        loss.backward()
    close([p.grad for p in model.parameters()], [p.grad for p in eager.parameters()])
    compiled_only(model)


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_first_call_inside_a_checkpoint(reentrant, backend):
    model, eager = compiled_and_eager(Stack(2))
    for each in (model, eager):
        checkpoint(each, X.clone().requires_grad_(), use_reentrant=reentrant).square().sum().backward()
    close([p.grad for p in model.parameters()], [p.grad for p in eager.parameters()])
    compiled_only(model)


def test_functional_call():
    model, eager = compiled_and_eager(Stack())
    weights = {name: torch.full_like(value, 0.1) for name, value in model.named_parameters()}
    model(X)
    close(*(torch.func.functional_call(each, weights, (X,)) for each in (model, eager)))
    compiled_only(model)


def test_a_lazy_module():
    get_compile_config().disable_cache = True
    model = magi_compile(nn.Sequential(nn.LazyLinear(3), nn.ReLU()))
    close(model(X), model.forward.original(X))
    compiled_only(model)


def test_deeply_nested_modules_are_one_graph():
    """A trainer, an adapter and a model's own decorators add up to dozens of levels."""

    class Wrapper(nn.Module):
        def __init__(self, inner):
            super().__init__()
            self.inner = inner

        def forward(self, *args, **kwargs):
            return self.inner(*args, **kwargs) + 1

    model, limit = nn.Linear(2, 2), sys.getrecursionlimit()
    for _ in range(50):
        model = Wrapper(model)
    expected = model(torch.ones(2))
    close(magi_compile(model)(torch.ones(2)), expected)
    assert compiled_only(model, traces=1, breaks=[]) and sys.getrecursionlimit() == limit
