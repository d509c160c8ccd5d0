"""contiguous_inputs, clone_outputs, the profiler's ranges and log_shapes."""

import collections
import dataclasses
import logging
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from support import Stack, close, compiled_only, settings
from torch import Tensor

from magi_compiler import MagiError, containers, get_compile_config, magi_compile
from magi_compiler.diagnostics import shape_log

Pair = collections.namedtuple("Pair", "left right")


@dataclasses.dataclass(frozen=True)
class Batch:
    tokens: Tensor
    extra: dict
    name: str = "batch"


def nested(x):
    return [Batch(x, collections.OrderedDict(pair=Pair(x + 1, None), more=collections.defaultdict(int, a=(x * 2, 3))))]


def test_contiguous_inputs_share_one_variant():
    @magi_compile(config_patch=settings(contiguous_inputs=True))
    def function(items, *, scale):
        batch = items[0]
        assert type(batch) is Batch and batch.name == "batch"
        return (batch.tokens + batch.extra["pair"].left + batch.extra["more"]["a"][0]) * scale

    for x in (torch.randn(3, 3), torch.randn(3, 3).t()):
        items = nested(x)
        close(function(items, scale=x), (4 * x + 1) * x)
        assert items[0].tokens is x
    compiled_only(function, traces=1)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_writes_to_a_contiguous_copy_reach_the_original(mode):
    @magi_compile(config_patch=settings(contiguous_inputs=True))
    def function(x, items):
        x.add_(1)
        items.append(items[0] * 2)

    with mode():
        x = torch.zeros(2, 3).t()
        items = [x]
        function(x, items)
    assert x.sum() == 6 and items[0] is x and items[1].sum() == 12
    compiled_only(function)


def test_gradients_pass_both_wrappers():
    function = magi_compile(lambda x: x.sin(), config_patch=settings(contiguous_inputs=True, clone_outputs=True))
    x = torch.randn(3, 2, requires_grad=True)
    function(x.t()).sum().backward()
    close(x.grad, x.cos())
    compiled_only(function, traces=1)


def test_clone_outputs_keeps_the_containers():
    function = magi_compile(
        lambda items: (items, items[0].tokens.max(0), "text"), config_patch=settings(clone_outputs=True)
    )
    given = nested(torch.randn(2, 2))
    items, largest, text = function(given)
    assert text == "text" and type(largest) is torch.return_types.max
    extra = items[0].extra
    assert (type(items[0]), type(extra), type(extra["pair"])) == (Batch, collections.OrderedDict, Pair)
    assert extra["more"].default_factory is int and extra["more"]["a"][1] == 3 and extra["pair"].right is None
    for (path, new), (old_path, old) in zip(
        containers.tensors_by_path(items), containers.tensors_by_path(given), strict=True
    ):
        assert path == old_path and torch.equal(new, old) and new.data_ptr() != old.data_ptr()
    compiled_only(function, traces=1)


def test_clone_outputs_of_a_hugging_face_model():
    from transformers.modeling_outputs import BaseModelOutput

    function = magi_compile(lambda x: BaseModelOutput(x), config_patch=settings(clone_outputs=True))
    found = function(x := torch.ones(2))
    assert found.last_hidden_state is found["last_hidden_state"] is found[0] is not x and list(found) == [
        "last_hidden_state"
    ]


@pytest.mark.parametrize("grad", [False, True])
def test_the_profiler_sees_the_call_its_pieces_and_its_ops(grad, dispatcher):
    model, x = magi_compile(Stack(boundary=True), model_tag="my model"), torch.randn(4, 8)
    with torch.set_grad_enabled(grad):
        expected = model(x)
        with torch.profiler.profile() as profile:
            close(model(x), expected)
    (call,) = [event for event in profile.events() if event.name == "my model"]
    inside = [
        event for event in profile.events() if call.time_range.start < event.time_range.start < call.time_range.end
    ]
    assert sum(event.name.startswith("piece ") for event in inside) == compiled_only(model, traces=1).pieces
    assert sum(event.name == "support::wave" for event in inside) == 3
    assert any(event.name.endswith("layers.1") for event in inside)


@pytest.fixture
def lines(caplog):
    return lambda: [record.getMessage() for record in caplog.records if record.name == "magi_compiler.shapes"]


def add(x: Tensor, batch=None, **more):
    return x + 1


def test_each_combination_is_logged_once_across_threads(lines):
    function = magi_compile(add, config_patch=settings(log_shapes=True))
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda n: function(torch.ones(2 + n % 3), Batch(torch.ones(1), {})), range(300)))
    assert sorted(lines()) == [f"add: x ({size},), batch.tokens (1,)" for size in (2, 3, 4)]


def test_watching_some_arguments(lines, monkeypatch):
    monkeypatch.setenv("MAGI_COMPILE_LOG_SHAPES", "mask, batch.tokens")
    function = magi_compile(add)
    for size in (2, 3):
        function(torch.ones(size), Batch(torch.ones(1), {"a": torch.ones(size)}), mask=torch.ones(5))
    assert lines() == ["add: batch.tokens (1,), mask (5,)"]
    with pytest.raises(MagiError, match="log_shapes names 'y'.*arguments are: x"):
        magi_compile(lambda x: x, config_patch=settings(log_shapes=["y"]))(torch.ones(2))


def test_it_can_be_switched_while_running_and_forgets_the_oldest(lines, monkeypatch):
    monkeypatch.setattr(shape_log, "REMEMBERED", 2)
    function = magi_compile(add)
    function(torch.ones(9))
    get_compile_config().log_shapes = True
    for size in (2, 3, 2, 4, 2, 3):
        function(torch.ones(size))
    get_compile_config().log_shapes = "off"
    function(torch.ones(8))
    assert lines() == [f"add: x ({size},)" for size in (2, 3, 4, 3)]
    compiled_only(function, traces=1)


def test_logging_is_quiet_by_default(caplog):
    magi_compile(add)(torch.ones(2))
    assert not [record for record in caplog.records if record.name.startswith("magi")]
    assert not logging.getLogger("magi_compiler").handlers
