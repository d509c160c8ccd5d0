import contextlib
import copy
import gc
import logging
import runpy
import sys
import warnings
import weakref
import zlib

import numpy as np
import pytest
import torch
from support import Block, Stack, agrees, close, compiled_and_eager, compiled_only, gradients, is_hit, settings
from torch import Tensor, nn

from magi_compiler import MagiWarning, explain, get_compile_config, magi_compile, magi_register_custom_op
from magi_compiler._torch import versions
from magi_compiler.errors import CaptureError

X = torch.arange(1.0, 13).reshape(3, 4) / 10
log = logging.getLogger("tests.graph_breaks")


@pytest.fixture(autouse=True)
def quiet(cache):
    get_compile_config().fullgraph = False


def branch(x: Tensor):
    y = x.sin()
    if y.sum() > 0:
        return y * 2
    return y - 1


def choice(x: Tensor):
    return x.sin() if x.sum() > 0 else x.cos()


def loop(x: Tensor):
    while x.abs().sum() < 100:
        x = x * 2
    return x + 1


def experts(x: Tensor):
    out = torch.zeros_like(x)
    for expert in range(3):
        rows = (x[:, 0] * 10).long() % 4 == expert
        if not rows.any():
            continue
        out[rows] += x[rows] * (expert + 2)
    return out


def sampling(x: Tensor):
    mean, spread = x * 2, x.abs() + 1
    normal = torch.distributions.Normal(mean, spread, validate_args=True)
    return normal.log_prob(normal.sample()) + torch.distributions.Categorical(logits=x).sample()[:, None]


@torch.compiler.disable
def disabled_helper(x):
    assert not torch.compiler.is_compiling()
    return x + 1


def with_a_disabled_helper(x: Tensor):
    with torch.no_grad(), contextlib.nullcontext():
        y = x.sin()
        y = disabled_helper(y)
        y = y.cos()
    return y * 2


def through_a_view(x: Tensor):
    row = x.mul_(2)[0]
    row[1] = zlib.crc32(b"any C function") % 7
    return x + 1


def make_shift(by):
    return lambda x: x + by


def with_a_closure(x: Tensor):
    shift = make_shift(x.sin())
    x = disabled_helper(x)
    return shift(x) * 2


def with_iterators(x: Tensor):
    rows = [x + 1]
    pairs, doubles, steps = zip(rows, rows, strict=True), (row * 2 for row in rows), iter((2, 3))
    rows.append(disabled_helper(x))
    x = x * next(steps) + len(list(pairs)) + sum(doubles)
    return choice(x) * next(steps)


# Without columns in Dynamo's frames, the whole line of a break runs in Python.
HAS_COLUMNS = sys.version_info >= (3, 11) and versions.release() >= (2, 13)
needs_columns = pytest.mark.skipif(not HAS_COLUMNS, reason="traces record no columns")


@pytest.mark.parametrize(
    "function",
    [
        *(with_a_closure, with_iterators, branch, loop, experts, sampling, with_a_disabled_helper, through_a_view),
        pytest.param(choice, marks=needs_columns),
    ],
)
def test_code_with_breaks_agrees_and_is_stored(function):
    for start in ("cold", "warm"):
        compiled = magi_compile(function)
        for x in (X, -X, torch.randn(5, 4), torch.randn(9, 4)):
            agrees(compiled, x.clone())
        report = compiled_only(compiled)
        assert report.breaks and (report.traces == 0) == (start == "warm"), report


@needs_columns
def test_the_work_in_the_statement_with_the_break_is_compiled():
    agrees(compiled := magi_compile(lambda x: x.add(disabled_helper(x.sin() * 2)).cos()), X)
    graphs = [piece.texts["graph"] for variant in compiled_only(compiled).variants for piece in variant.pieces]
    assert ["sin" in each for each in graphs] == [True, False] and "cos" in graphs[1]


def test_side_effects_happen_once_and_in_order(capsys):
    def noisy(x: Tensor, events):
        events.append("first")
        x = x + 1
        print("sum", x.sum().item(), events)
        events.append("second")
        warnings.warn("careful", stacklevel=1)
        print(events)
        return x * 2

    compiled = magi_compile(noisy)
    for _ in range(2):
        with pytest.warns(UserWarning, match="careful") as caught:
            close(compiled(torch.zeros(2), events := []), torch.full((2,), 2.0))
        assert [each.filename for each in caught] == [__file__] and events == ["first", "second"]
        assert capsys.readouterr().out == "sum 2.0 ['first']\n['first', 'second']\n"
    assert len(compiled_only(compiled).breaks) == 3


def test_the_first_break_is_warned_of_once_and_all_are_listed():
    get_compile_config().fullgraph = None
    compiled = magi_compile(branch)
    with pytest.warns(MagiWarning, match=r"graph break, at .*test_graph_breaks.py:\d+ \(`if y.sum") as caught:
        compiled(X), compiled(-X), compiled(X.double())
    (found,) = explain(compiled).breaks
    line = branch.__code__.co_firstlineno + 2
    assert len(caught) == 1 and (found.file, found.line, found.in_python) == (
        __file__,
        line,
        [f"line {line} of branch"],
    )
    assert "rewrite that code" in found.remedy and found.cause in str(explain(compiled))
    assert f":{line}" in explain(compiled).to_html() and explain(compiled).to_dict()["breaks"][0]["line"] == line


@torch.compiler.disable
def kept_out(x):
    return x + 1


@pytest.mark.parametrize("function", [branch, lambda x: kept_out(x.sin()).cos()])
def test_the_warning_is_plain_and_points_at_the_call(function):
    get_compile_config().fullgraph = None
    with pytest.warns(MagiWarning) as caught:
        magi_compile(function)(X)
    assert caught[0].filename == __file__
    assert not any(noise in str(caught[0].message) for noise in ("Explanation", "0x", ":.", "(reason"))


@pytest.mark.parametrize("folder, count", [("site-packages", 0), ("own", 1)])
def test_dynamo_warns_of_a_cached_function_only_in_the_users_code(folder, count, tmp_path, recwarn):
    (path := tmp_path / folder / "cached.py").parent.mkdir()
    path.write_text("import functools\ntwo = functools.cache(lambda: 2)\nfunction = lambda x: x * two()")
    close(magi_compile(runpy.run_path(str(path))["function"])(X), X * 2)
    assert sum("lru_cache" in str(each.message) for each in recwarn) == count


def test_fullgraph_is_an_error_even_where_the_break_is_stored():
    magi_compile(branch)(X)
    with pytest.raises(CaptureError, match="cannot be captured as one graph, at .*if y.sum"):
        magi_compile(branch, config_patch=settings(fullgraph=True))(X)


def test_dynamic_dims_reach_the_parts():
    compiled = magi_compile(branch)
    for rows in (3, 5, 8):
        agrees(compiled, torch.ones(rows, 4))
    compiled_only(compiled, traces=2)


class Talker(Block):
    def forward(self, x: Tensor):
        h = super().forward(x)
        if h.isnan().any():
            raise ValueError("not a number")
        return h * self.scale


def test_a_break_in_one_layer_leaves_the_others_compiled(backend):
    model = Stack(depth=6)
    model.layers[2] = Talker()
    model, eager = compiled_and_eager(model)
    x = torch.randn(4, 8)
    close(gradients(model, x), gradients(eager, x))
    report = compiled_only(model, traces=5, pieces=8)  # the first layer's input needs no gradient
    assert report.piece_compiles == (5 if HAS_COLUMNS else 4) and len(report.breaks) == 1
    model.layers[4].scale = eager.layers[4].scale = 3
    for each in (model, eager):
        each.layers[5].register_forward_hook(lambda module, args, output: output + 1)
    with torch.no_grad():
        close(model(x), eager(x))
        with pytest.raises(ValueError, match="not a number"):
            model(x * torch.nan)


class Dropping(Stack):
    def forward(self, x: Tensor):
        for layer in self.layers:
            if torch.rand([]) < 0.5:
                continue
            x = layer(x)
        return self.head(x)


def test_layer_drop_draws_eagers_numbers_and_layers_share_a_program():
    model, eager = compiled_and_eager(Dropping(depth=8))
    x = torch.randn(4, 8)
    close(gradients(model, x), gradients(eager, x))
    compiled_only(model, traces=3)  # a layer whose input needs gradients, one whose does not, and the head


@pytest.mark.parametrize("optimizer", [torch.optim.AdamW, torch.optim.SGD])
def test_a_whole_training_step(optimizer):
    def step(model, optimizer, x: Tensor):
        optimizer.zero_grad()
        loss = model(x).square().mean()
        loss.backward()
        optimizer.step()
        return loss.item()

    compiled, models = magi_compile(step), [model := Stack(), copy.deepcopy(model), copy.deepcopy(model)]
    optimizers = [optimizer(each.parameters(), lr=0.01) for each in models]
    magi_compile(optimizers[2], method_name="step")
    for _ in range(4):
        x = torch.randn(4, 8)
        losses = [f(*pair, x) for f, *pair in zip((step, compiled, step), models, optimizers, strict=True)]
        close(losses[1:], losses[:1] * 2)
    for other in models[1:]:
        close(list(other.parameters()), list(model.parameters()))
    assert compiled_only(compiled).breaks


def test_a_training_loop_that_updates_the_weights_itself():
    def train(model, x: Tensor):
        for clears in (True, False, True):
            model(x).square().mean().backward()
            with torch.no_grad():
                for weight in model.parameters():
                    weight -= 0.1 * weight.grad
                    if clears:
                        weight.grad = None
                    else:
                        weight.grad.zero_()
        return list(model.parameters()), [each.grad for each in model.parameters()]

    compiled, model = magi_compile(train), nn.Linear(4, 1)
    close(compiled(copy.deepcopy(model), X), train(model, X))
    compiled_only(compiled, traces=3)


def test_a_logger_that_is_off_is_no_break_until_it_is_on(caplog):
    def logs(x: Tensor):
        log.debug("the shape is %s", x.shape)
        return x + log.isEnabledFor(logging.INFO)

    for start in ("cold", "warm"):
        agrees(compiled := magi_compile(logs), X)
        assert not compiled_only(compiled, traces=start == "cold").breaks
    with caplog.at_level(logging.DEBUG, log.name):
        close(compiled(X), X + 1)
    records = [each for each in caplog.records if each.name == log.name]
    assert [(each.funcName, each.getMessage()) for each in records] == [("logs", f"the shape is {X.shape}")]


def test_numpy_draws_its_own_random_numbers():
    @magi_compile
    def compiled(x):
        x = x.sin()
        return x * np.random.rand()

    for seed in range(3):
        np.random.seed(seed)
        close(compiled(X), X.sin() * np.random.RandomState(seed).rand())
    assert compiled_only(compiled).breaks


def test_a_float_that_must_be_a_constant_stops_costing_traces():
    def resize(x, factor):
        x = x.sin()[None]
        x = nn.functional.interpolate(x, scale_factor=factor)
        return x.sum()

    compiled = magi_compile(resize)
    for factor in (1.5, 1.55, 1.6, 1.65, 1.7, 1.72, 1.73):
        agrees(compiled, X, factor)
    assert "keeps changing" in compiled_only(compiled, traces=3 + 2).breaks[0].cause


def test_a_forward_that_casts_its_layer_is_stored(backend):
    def route(layer, x: Tensor):
        return layer.to(torch.float32)(x.sin()) * 2

    for start in ("cold", "warm"):
        with torch.no_grad():
            agrees(compiled := magi_compile(route), nn.Linear(4, 2), X)
        assert (explain(compiled).traces == 0) == (start == "warm") and not explain(compiled).eager_calls


def test_a_users_error_comes_through_with_nothing_compiled():
    def wrong(x: Tensor):
        y = x.sin()
        return y @ y

    with pytest.raises(RuntimeError, match="cannot be multiplied"):
        (compiled := magi_compile(wrong))(X)
    assert explain(compiled).piece_compiles == 0 and not explain(compiled).breaks


def test_a_break_from_a_faulty_meta_function_is_reported_at_once_and_not_stored(cache):
    def meta(x):
        raise ValueError("not written yet")

    @magi_register_custom_op("breaks::double", infer_output_meta_fn=meta)
    def double(x: Tensor) -> Tensor:
        return x * 2

    close((compiled := magi_compile(lambda x: double(x)))(X), X * 2)
    assert "not written yet" in explain(compiled).breaks[0].cause and not list(cache.rglob("*.program"))


def test_a_function_with_no_source_runs_in_python_and_says_so():
    exec("def f(x):\n    return x + 1 if x.sum() > 0 else x", scope := {})
    agrees(compiled := magi_compile(scope["f"]), X)
    assert "its source cannot be found" in explain(compiled).breaks[0].in_python[0]


def test_a_variant_whose_object_is_gone_makes_room():
    class Token:
        pass

    compiled = magi_compile(lambda x, token: x + id(token) % 2, config_patch=settings(max_variants=1))
    with pytest.warns(MagiWarning, match="in memory only"):
        for _ in range(3):
            close(compiled(X, token := Token()), X + id(token) % 2)
    compiled_only(compiled)


def test_transformers_needs_no_break_for_hidden_states_or_a_warning():
    transformers = pytest.importorskip("transformers")
    config = transformers.GPT2Config(vocab_size=9, n_embd=4, n_layer=1, n_head=1, bos_token_id=0, eos_token_id=0)
    ids = torch.arange(6).reshape(2, 3)
    for start in ("cold", "warm"):
        model, eager = compiled_and_eager(
            transformers.GPT2LMHeadModel(config).eval(), config_patch=settings(fullgraph=True)
        )
        with torch.no_grad():
            actual, expected = (each(ids, labels=ids, output_hidden_states=True) for each in (model, eager))
        close((actual.loss, actual.hidden_states), (expected.loss, expected.hidden_states))
        compiled_only(model, traces=start == "cold")


def test_parts_keep_no_tensor_alive():
    def keeps(x: Tensor):
        if x.sum() > 0:
            y = x * 2
        return y + 1

    (compiled := magi_compile(keeps))(x := torch.ones(3))
    seen = weakref.ref(x)
    del x
    gc.collect()
    assert seen() is None and compiled_only(compiled)


SCRIPT = """
    @magi_compile
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = nn.ModuleList(nn.Linear(4, 4) for _ in range(3))

        def forward(self, x: Tensor):
            for layer in self.layers:
                x = layer(x).tanh()
                print(end="")
            return x * 2

    model, x = Model(), torch.randn(int(os.environ.get("ROWS", 3)), 4)
    with torch.no_grad():
        same(model(x), model.forward.original(x))
    emit(model, dynamo="torch._dynamo" in sys.modules)
"""


@pytest.mark.slow
def test_a_restart_with_breaks_needs_no_dynamo_and_notices_that_a_break_is_gone(project, inductor):
    project.write("main.py", SCRIPT)
    assert project.run()["traces"] == 2
    warm = project.run(ROWS=7, MAGI_COMPILE_ASSERT_CACHE_HIT=1)
    assert is_hit(warm) and not warm["dynamo"] and warm["stderr"].count("has a graph break") == 1
    assert warm["breaks"][0]["file"] == str(project.folder / "main.py")
    project.write("main.py", SCRIPT.replace('print(end="")', "pass"))
    assert project.run(MAGI_COMPILE_BACKEND="eager")["breaks"] == []
