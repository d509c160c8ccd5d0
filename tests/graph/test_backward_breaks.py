"""Code whose backward a trace would get wrong runs in Python, and code like it stays in the graph."""

import dataclasses
import functools
import math

import pytest
import torch
from support import close, compiled_only, settings, wave
from torch import nn
from torch.utils.checkpoint import checkpoint

from magi_compiler import explain, magi_compile
from magi_compiler.errors import BackwardError
from magi_compiler.graph import gradient_cuts

STRENGTH = 1.0


@dataclasses.dataclass
class Schedule:
    strength: float = 1.0


def run(scenario):
    """Compare with eager, and return the target's report."""
    targets = []

    def wrap(function):
        targets.append(magi_compile(function, config_patch=settings(fullgraph=False)))
        return targets[-1]

    torch.manual_seed(0)
    expected = scenario(lambda function: function)
    torch.manual_seed(0)
    close(scenario(wrap), expected)
    return explain(targets[-1])


def function_with(backward, forward=lambda ctx, x, held: setattr(ctx, "held", held) or x * 2):
    members = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
    return type("Reversed", (torch.autograd.Function,), members)


class Shared:
    strength = 1.0


def reading(source, table):
    return {
        "a global": lambda ctx, grad: (grad * STRENGTH, None),
        "a class": lambda ctx, grad: (grad * Shared.strength, None),
        "a closure": lambda ctx, grad: (grad * table["strength"], None),
        "an object": lambda ctx, grad: (grad * ctx.held[0].strength, None),
    }[source]


@pytest.mark.parametrize("source", ["a global", "a class", "a closure", "an object"])
def test_a_backward_reads_python_values_as_they_are_then(source, monkeypatch):
    def scenario(wrap):
        x, schedule, table = torch.rand(4, requires_grad=True), Schedule(), {"strength": 1.0}
        kind = function_with(reading(source, table))

        def function(x):
            x = x.sin()
            x = kind.apply(x, (schedule,))
            return x.cos().sum()

        loss = wrap(function)(x)
        with monkeypatch.context() as patch:
            patch.setitem(globals(), "STRENGTH", -3.0)
            patch.setattr(Shared, "strength", -3.0)
            schedule.strength = table["strength"] = -3.0
            loss.backward()
        return x.grad

    report = run(scenario)
    assert "may have changed since forward" in str(report) and report.unique_pieces == 2


def slope(x, scales):
    return sum([x.cos() * scale for scale in scales]) * math.pi


class Ordinary(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, scale):
        ctx.save_for_backward(x)
        ctx.scale, ctx.shape = scale, x.shape
        return x.sin()

    @staticmethod
    def backward(ctx, grad):
        (x,) = ctx.saved_tensors
        grad = grad.reshape(ctx.shape).to(torch.float32) if ctx.needs_input_grad[0] else None
        return nn.functional.relu(grad) * slope(x, (ctx.scale, torch.finfo(x.dtype).eps)), None


def test_a_backward_that_reads_only_code_and_its_context_is_traced():
    def scenario(wrap):
        x, schedule = torch.rand(4, requires_grad=True), Schedule()
        wrap(lambda x: Ordinary.apply(x, schedule.strength).sum())(x).backward()
        return x.grad

    report = run(scenario)
    assert not report.breaks and report.unique_pieces == 1


class TwoHeads(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.set_materialize_grads(False)
        return x * 2, x * 3

    @staticmethod
    def backward(ctx, first, second):
        return first * 2 if second is None else (first * 2 + second * 3) / 2


def test_a_backward_gets_none_for_an_unused_output():
    def scenario(wrap):
        x = torch.rand(4, requires_grad=True)

        def function(x):
            first, _ = TwoHeads.apply(x)
            return first.sin()

        wrap(function)(x).sum().backward()
        return x.grad

    assert run(scenario).unique_pieces == 1


def exponential(backward):
    def forward(ctx, x):
        ctx.save_for_backward(x, result := x.exp())
        return result

    return function_with(lambda ctx, grad: backward(grad, *ctx.saved_tensors), forward)


def test_a_traced_backward_can_be_differentiated(backend):
    def scenario(wrap):
        kind, x = exponential(lambda grad, x, result: grad * result * x), torch.rand(4, requires_grad=True)
        (slope,) = torch.autograd.grad(wrap(lambda x: kind.apply(x.sin()).cos().sum())(x), x, create_graph=True)
        return slope, torch.autograd.grad(slope.sum(), x)

    assert not run(scenario).breaks


def test_a_traced_backward_that_switches_the_grad_mode_refuses_a_second_derivative(backend):
    def backward(grad, x, result):
        with torch.no_grad():
            factor = result * x
        return grad * factor

    kind, x = exponential(backward), torch.rand(4, requires_grad=True)
    function = magi_compile(lambda x: kind.apply(x.sin()).cos().sum())
    for creates_graph in (False, True):
        found = [torch.autograd.grad(f(x), x, create_graph=creates_graph)[0] for f in (function, function.original)]
        close(*found)
    with pytest.raises(BackwardError, match="switches the grad mode"):
        torch.autograd.grad(found[0].sum(), x)


REENTRANT = {
    "as usual": (False, lambda layer, x, y: checkpoint(layer, y, use_reentrant=True)),
    "no input needs gradients": (True, lambda layer, x, y: checkpoint(layer, x, use_reentrant=True)),
    "a nested input": (True, lambda layer, x, y: checkpoint(lambda ys: layer(ys[0]), [y], use_reentrant=True)),
    "grad": (True, lambda layer, x, y: checkpoint(torch.func.grad(lambda y: layer(y).sum()), y, use_reentrant=True)),
    "a nested output": (True, lambda layer, x, y: checkpoint(lambda y: {0: layer(y)}, y, use_reentrant=True)[0]),
}


@pytest.mark.filterwarnings("ignore:None of the inputs have requires_grad")
@pytest.mark.parametrize("case", REENTRANT)
def test_a_reentrant_checkpoint_gives_the_gradients_that_eager_gives(case):
    breaks, call = REENTRANT[case]

    def scenario(wrap):
        layer, x, y = nn.Linear(4, 4), torch.rand(2, 4), torch.rand(2, 4, requires_grad=True)

        def function(x, y):
            hidden = call(layer, x, y * 2)
            return hidden.sin() * y

        wrap(function)(x, y).sum().backward()
        return y.grad, layer.weight.grad

    report = run(scenario)
    assert bool(report.breaks) == breaks and report.unique_pieces


def test_a_reentrant_checkpoint_counts_only_in_the_run_that_has_gradients():
    def scenario(wrap):
        x, count = torch.rand(4, requires_grad=True), torch.zeros(())

        def layer(x):
            if torch.is_grad_enabled():
                count.add_(1)
            return x.sin()

        def function(x):
            hidden = checkpoint(layer, x * 2, use_reentrant=True)
            return hidden.cos()

        wrap(function)(x).sum().backward()
        return x.grad, count

    assert run(scenario).unique_pieces


def test_a_backward_sees_that_autocast_has_ended():
    def scenario(wrap):
        x = torch.rand(4, requires_grad=True)
        kind = function_with(lambda ctx, grad: (grad * (1 + torch.is_autocast_enabled("cpu")), None))

        def function(x):
            hidden = kind.apply(x, None)
            return hidden.cos()

        with torch.autocast("cpu"):
            result = wrap(function)(x)
        result.sum().backward()
        return x.grad

    assert run(scenario).unique_pieces


class Withheld(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x, gate: x + gate)
    backward = staticmethod(lambda ctx, gradient: (gradient * 1, None))


def test_a_reentrant_checkpoint_makes_zeros_of_absent_gradients_as_in_eager(backend):
    def scenario(wrap):
        x, weights = torch.rand(4, requires_grad=True), [torch.rand(4, requires_grad=True) for _ in range(6)]
        reentrant = functools.partial(checkpoint, use_reentrant=True)

        def function(x, a, b, c, d, e, f):
            first, _, constant = reentrant(lambda x: (x.sin(), x * a, x.detach() + 1), x * 2)
            ignored, withheld, plain = reentrant(lambda x: x * b, x), reentrant(lambda x: x * c, x), x * d
            result = Withheld.apply(wave(reentrant(lambda x, *others: x.cos(), first, ignored, plain)), withheld)
            return result, reentrant(lambda x: x * e, x), reentrant(lambda x: x * f, x), constant

        result, withheld, _, constant = wrap(function)(x, *weights)
        Withheld.apply(result, withheld).sum().backward()
        assert [each.grad is None for each in weights] == [False, False, False, True, False, True]
        return constant.requires_grad, [each.grad for each in (x, *weights)]

    report = run(scenario)
    assert report.unique_pieces and not report.breaks and not report.notes


def test_a_reentrant_checkpoints_inputs_get_gradients_of_their_own():
    def scenario(wrap):
        x, y, given = torch.rand(4, requires_grad=True), torch.rand(4, requires_grad=True), torch.rand(1, 4)
        wrap(lambda x, y: checkpoint(lambda a, b: a + b, x[None], y[None], use_reentrant=True))(x, y).backward(given)
        return len({each.data_ptr() for each in (x.grad, y.grad, given)})

    assert not run(scenario).breaks


def layers_then(transform):
    def scenario(wrap):
        layers = nn.Sequential(*(nn.Sequential(nn.Linear(4, 4), nn.Tanh()) for _ in range(3)))
        scale = torch.ones(1, requires_grad=True)
        wrap(lambda x: transform(x, layers(x)) * scale)(torch.rand(2, 4)).sum().backward()
        return [each.grad for each in layers.parameters()]

    return scenario


TRANSFORMS = {
    "vmap": lambda x, y: torch.vmap(torch.sin)(y),
    "a write under vmap": lambda x, y: torch.vmap(lambda row, other: (row + 1).mul_(other))(x, y),
    "jvp at it": lambda x, y: torch.func.jvp(torch.sin, (y,), (x,))[1],
    "jvp along it": lambda x, y: torch.func.jvp(torch.sin, (x,), (y,))[1],
}


@pytest.mark.parametrize("name", TRANSFORMS)
def test_layers_before_a_transform_get_gradients(name):
    report = run(layers_then(TRANSFORMS[name]))
    assert (report.pieces, report.notes) == (4, [])


def test_a_checkpoint_may_stop_its_recomputation_inside_a_jvp():
    def scenario(wrap):
        x = torch.rand(4, requires_grad=True)
        slope = wrap(lambda x: torch.func.jvp(torch.sin, (x,), (x * 2,))[1] + 1)
        for _ in range(2):
            checkpoint(slope, x, use_reentrant=False).sum().backward()
        return x.grad

    assert run(scenario).eager_calls == 0


def test_a_cut_program_that_would_lose_gradients_runs_op_by_op(monkeypatch):
    original = gradient_cuts.find_reach

    def forgetting_the_first_layer(graph):
        return {node: bits for node, bits in original(graph).items() if node not in graph.order[:2]}

    monkeypatch.setattr(gradient_cuts, "find_reach", forgetting_the_first_layer)
    report = run(layers_then(TRANSFORMS["vmap"]))
    assert report.pieces == 0 and "would not get their gradients" in report.notes[0]


class EndsInVmap(nn.Linear):
    def forward(self, x):
        return torch.vmap(torch.sin)(super().forward(x))


def test_a_repeated_layer_may_end_in_a_vmap(inductor):
    model, x = magi_compile(nn.Sequential(EndsInVmap(4, 4), EndsInVmap(4, 4)).requires_grad_(False)), torch.rand(2, 4)
    close(model(x), model.forward.original(x))
    compiled_only(model, pieces=2, unique_pieces=1)
