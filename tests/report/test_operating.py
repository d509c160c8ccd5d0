"""What an operator sees: counts of calls and misses, the log of reasons, and the programs in the cache."""

import functools
import gc
import json

import pytest
import torch
from support import Stack, close, settings
from torch import Tensor

from magi_compiler import disabled, explain, magi_compile
from magi_compiler._torch import versions
from magi_compiler.cli import main

X = torch.randn(4, 8)


def decorated(function):
    """As libraries do, which leaves only `*args` and `**kwargs` in the code that is traced."""
    return functools.wraps(function)(lambda *args, **kwargs: function(*args, **kwargs))


@decorated
def step(tokens: Tensor, scale=1, past=None, mask=None):
    tokens = tokens if past is None else torch.cat([past, tokens], 1)
    return tokens * scale if mask is None else tokens * mask


def test_calls_and_misses_are_counted_and_each_reason_is_logged_once(dispatcher, caplog):
    magi_compile(step)(X)
    assert not caplog.messages
    served = magi_compile(step, config_patch=settings(compile_on_miss=False))
    for _ in range(3):
        served(X), served(X[:2]), served(X, mask=X), served(X.double())
    served(X, 2)
    with disabled():
        served(X)
    report = explain(served)
    assert (report.compiled_calls, report.eager_calls) == (6, 8)
    assert report.miss_counts == {
        "the call now passes mask": 3,
        "tokens.dtype: float32 -> float64": 3,
        "the number of positional arguments: 1 -> 2": 1,
    }
    assert [message.partition("Why: ")[2] for message in caplog.messages] == list(report.miss_counts)
    assert {record.levelname for record in caplog.records} == {"WARNING"}
    assert "the call now passes mask (3 calls)" in str(report) and "(3 calls)" in report.to_html()


def test_a_miss_that_compiles_is_logged_and_one_that_needs_no_lookup_is_counted(caplog):
    function = magi_compile(step, config_patch=settings(max_variants=2))
    function(X, mask=X, past=None), function(X, mask=X, past=None), function(X, scale=2)
    assert "waits for a compile. Why: the call now passes scale and no longer passes" in caplog.text
    with pytest.warns(match="has 2 variants"):
        for _ in range(3):
            function(X)
    report = explain(function)
    assert (report.compiled_calls, report.eager_calls, sum(report.miss_counts.values())) == (3, 3, 5)
    assert report.miss_counts["the target has max_variants"] == 2


def test_a_cold_start_that_needs_two_traces_gives_no_warning(caplog):
    function = magi_compile(step)
    function(X, past=function(X))
    assert explain(function).traces == 2 and not caplog.messages
    function(X.double())
    assert len(caplog.messages) == 1
    restarted = magi_compile(step)
    restarted(X), restarted(X, mask=X)
    assert len(caplog.messages) == 2


def test_reasons_that_keep_changing_fill_neither_the_log_nor_memory(caplog):
    magi_compile(torch.nn.ReLU())(torch.ones(0))
    model = magi_compile(torch.nn.ReLU(), config_patch=settings(compile_on_miss=False))
    for rows in range(1, 221):
        model(torch.ones(rows))
    counts = explain(model).miss_counts
    assert (len(caplog.messages), len(counts), sum(counts.values()), counts["other reasons"]) == (3, 201, 220, 20)


class Wrapped(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.head = (torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Tanh()) for _ in range(2))

    @decorated
    def forward(self, tokens, breaks=False):
        if breaks:
            return self.head(self.stem(tokens * 2) + len(str(print(end=""))))
        return self.stem(tokens)


def test_reports_have_the_users_names():
    model = magi_compile(Wrapped(), config_patch=settings(fullgraph=False))
    model(X)
    (variant,) = explain(model).variants
    assert list(variant.inputs) == ["tokens"] and [step.where for step in variant.steps] == ["stem"]
    model(X, True), model(X[:2], True)
    report = explain(model)
    assert "magi_value" not in str(report) and "args." not in str(report)
    if versions.release() >= (2, 13):  # earlier ones may leave the break's whole line to Python
        assert any(reason.startswith("self.stem(tokens * 2).shape: (4, 8) -> (2, 8)") for reason in report.reasons)


def test_a_module_in_a_closure_has_its_variables_name():
    inner = Wrapped()
    function = magi_compile(lambda x: inner(x))
    function(X), inner.stem.double(), function(X.double()), inner.stem.pop(1), function(X.double())
    report = explain(function)
    assert report.variants[0].steps[0].where == "inner.stem" and "inner.stem" in report.reasons[-1]


def test_a_call_with_graph_breaks_counts_once():
    def noisy(x):
        x = x.sin()
        print(end="")
        return x.cos()

    function = magi_compile(noisy, config_patch=settings(fullgraph=False, clone_outputs=True))
    close([function(X), function(X)], [noisy(X)] * 2)
    assert (explain(function).compiled_calls, explain(function).eager_calls) == (2, 0)


def test_totals_survive_a_collected_target():
    kind, before = magi_compile(type("Decorated", (Stack,), {})), explain().totals
    for model in (kind(), kind(), magi_compile(Stack())):
        model(X), model(X)
    del model
    gc.collect()
    after = explain().totals
    assert (explain(kind).compiled_calls, after.compiled_calls - before.compiled_calls) == (4, 6)
    assert after.traces - before.traces == sum(after.miss_counts.values()) - sum(before.miss_counts.values()) == 2


def test_cache_show_tells_programs_apart(capsys):
    function = magi_compile(step, model_tag="model", dynamic_arg_dims={"tokens": [0, 1], "past": [0, 1]})
    with torch.no_grad():
        for batch in (1, 3):
            function(tokens=torch.ones(batch, 5), past=None), function(tokens=torch.ones(batch, 1), past=X[:batch])
    assert main(["cache", "show", "model"]) == 0
    lines = [line.partition("; traced for")[0].strip() for line in capsys.readouterr().out.splitlines()[2::2]]
    assert [set(line.split("; ")) - {"cpu, no_grad"} for line in reversed(lines)] == [
        {"tokens float32[1, *]", "past None"},
        {"tokens float32[1, 1]", "past float32[1, *]"},
        {"tokens float32[*, *]", "past None"},
        {"tokens float32[*, 1]", "past float32[*, *]"},
    ]
    main(["cache", "show", "model", "--json"])
    assert json.loads(capsys.readouterr().out)["programs"][0]["call"]["arguments"]["tokens"] == "float32[*, 1]"
