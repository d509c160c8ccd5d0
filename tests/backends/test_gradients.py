"""Gradients stay eager's whatever the caller does between forward and backward, and in how they are accumulated."""

import functools

import numpy
import pytest
import torch
from support import close, compiled_only, settings
from torch import nn
from torch.utils._python_dispatch import BaseTorchDispatchMode
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

from magi_compiler import explain, magi_compile, switches, wait_for_compiles


@pytest.fixture(autouse=True)
def unchecked(inductor, monkeypatch):
    """The check of pieces would hide a fault by running the piece op by op."""
    monkeypatch.setenv("MAGI_COMPILE_CHECK_PIECES", "0")


def agree(scenario, **options):
    """`scenario(wrap)` gives the same when `wrap` compiles as when it does nothing. Returns the last target."""
    targets = []

    def wrap(function):
        targets.append(magi_compile(function, **options))
        return targets[-1]

    torch.manual_seed(0)
    expected = scenario(lambda function: function)
    torch.manual_seed(0)
    close(scenario(wrap), expected)
    return targets[-1]


def leaves(*shapes):
    return [torch.rand(shape, requires_grad=True) for shape in shapes]


# A piece that writes to an argument which needs gradients is loaded by torch, and not joined by us.
either_loader = pytest.mark.parametrize("writes", [False, True], ids=["joined", "loaded by torch"])


@either_loader
def test_gradients_accumulate_in_memory_of_their_own(writes):
    def scenario(wrap):
        token, positions, shift, total = weights = leaves((1, 1, 8), (1, 4, 8), (4, 8), (1, 4, 8))

        @wrap
        def embed(x, running):
            hidden = (torch.cat([token.expand(len(x), -1, -1), x], 1) + positions).tanh() + shift
            return running.add_(hidden) * 1 if writes else running + hidden

        given = torch.rand(1, 4, 8)
        for _ in range(2):
            embed(torch.rand(1, 3, 8), total * 2).backward(given)
        return given, [each.grad for each in weights]

    compiled_only(agree(scenario))


@either_loader
def test_the_caller_may_write_to_all_that_eager_does_not_save(writes):
    def scenario(wrap):
        weight, bias, total = weights = leaves((4,), (4,), (3, 6))
        pixels, queue = numpy.zeros((3, 4), numpy.uint8), torch.rand(4, 6)
        with torch.inference_mode():
            features = torch.rand(3, 4)

        @wrap
        def policy(pixels, running):
            hidden = (pixels / 255 * weight + bias).sin() * features.clone()
            scores = hidden @ queue.clone()
            return (running.add_(scores) if writes else scores).tanh().clone()

        loss = 0
        for level in (10, 200):
            pixels[:] = level
            result = policy(torch.from_numpy(pixels), total * 2)
            loss = loss + result.sum()
            queue[:, :2] = level / 100
            bias.data.add_(1)
            result.data.zero_()
        loss.backward()
        return [each.grad for each in weights]

    compiled_only(agree(scenario))


class Withheld(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x, gate: x * gate)
    backward = staticmethod(lambda ctx, gradient: (gradient, None))


def test_a_piece_that_torch_loads_gives_none_where_eager_does():
    def scenario(wrap):
        x, first, second = weights = leaves((4,), (4,), (4,))

        @wrap
        def gate(running):
            running.mul_(first.sin())
            return (running * second).view(2, 2)

        Withheld.apply(x.view(2, 2), gate(torch.ones(4, requires_grad=True) * 2)).sum().backward()
        return [each.grad for each in weights]

    compiled_only(agree(scenario))


def test_a_checkpoint_repeats_each_call_as_it_first_ran():
    def scenario(wrap):
        layer, x = nn.Linear(64, 64), torch.rand(32, 64, requires_grad=True) * 1
        step = wrap(lambda x, time: x + layer(x * time).tanh() * 0.1)
        with switches.disabled():
            x = checkpoint(step, x, 0.1, use_reentrant=False)
        x = checkpoint(lambda x: step(step(x, 0.1), 0.2), x, use_reentrant=False)
        x = checkpoint(step, x, 0.3, use_reentrant=False)
        x.sum().backward(retain_graph=True)
        with switches.disabled():
            x.sum().backward(retain_graph=True)
        with BaseTorchDispatchMode():
            x.sum().backward()
        return [each.grad for each in layer.parameters()]

    assert explain(agree(scenario)).traces == 2


@pytest.mark.slow
def test_a_background_compile_may_end_between_a_checkpoints_forward_and_backward():
    def scenario(wrap):
        (x,) = leaves((8, 8))
        function = wrap(lambda x: (x * 2).exp() + 1)
        for _ in range(2):
            result = checkpoint(function, x, use_reentrant=False)
            wait_for_compiles(200)
            result.sum().backward()
        return x.grad

    report = explain(agree(scenario, config_patch=settings(compile_on_miss="background")))
    assert report.eager_calls == 2 and report.unique_pieces == 1


@pytest.mark.parametrize("is_checkpointed", [False, True])
def test_a_flop_counter_around_backward_sees_its_products(is_checkpointed):
    def scenario(wrap):
        layers = nn.Sequential(nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 64))
        run = (
            functools.partial(checkpoint, use_reentrant=False, early_stop=False)
            if is_checkpointed
            else nn.Module.__call__
        )
        loss = run(wrap(layers), torch.rand(32, 64)).square().sum()
        with FlopCounterMode(display=False) as counter:
            loss.backward()
        return counter.get_total_flops(), [each.grad for each in layers.parameters()]

    compiled_only(agree(scenario))


def test_a_forward_mode_jacobian_can_be_trained_through():
    def scenario(wrap):
        layer = nn.Linear(4, 4)
        slopes = wrap(lambda x: torch.vmap(torch.func.jacfwd(layer))(layer(x).tanh()).sum(1) * x)
        slopes(torch.rand(3, 4)).sum().backward()
        return layer.weight.grad

    compiled_only(agree(scenario))


def test_the_outputs_are_still_cut_apart_where_a_cut_would_fall_inside_a_transform():
    class Layer(nn.Module):
        def forward(self, x, y):
            return torch.func.jvp(torch.sin, (y * 1,), (x * 1,))[1]

    def scenario(wrap):
        (x, weight), layers = leaves((1, 4), (4,)), [Layer(), Layer()]

        def function(x, y):
            for layer in layers:
                x = layer(x, y)
            return weight.expand_as(x) + 0, x.sum()

        wrap(function)(x, torch.rand(1, 4))[0].sum().backward()
        return x.grad, weight.grad

    compiled_only(agree(scenario))


def test_a_checkpoint_with_dropout_compiles_where_nothing_needs_gradients():
    def function(x):
        return checkpoint(lambda y: nn.functional.dropout(y.sin()), x, use_reentrant=False) * 2

    compiled_only(agree(lambda wrap: wrap(function)(torch.rand(8))))
