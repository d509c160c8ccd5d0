"""Random programs for two steps of gradient accumulation, and their comparison with eager."""

import copy
import itertools
import random
import runpy
import textwrap
from dataclasses import dataclass
from pathlib import Path

import torch
from support import close, settings
from torch.utils.checkpoint import checkpoint

from magi_compiler import explain, magi_compile

# Each gives a value of shape (rows, 4) from two such values, `a` and `b`. `w` and `u` are weights of 4 and of 1 x 4
# elements, and `f` is a linear layer.
PLAIN = [
    *("{f}({a})", "{f}({a}).tanh()", "{a} + {w}", "{a} + {u}", "{a} * {w}", "{a} + {b}", "{a} * {b}.sigmoid()"),
    *("({a} + {w} + {u}).sin()", "{a} * time", "{a}.clone()", "{a}.t().contiguous().t()", "{a}.flatten().view(-1, 4)"),
    *("torch.cat([{u}, {a}])[:-1] + {w}", "{w}.expand_as({a}) + 0", "torch.cat({a}.chunk(2, 1)[::-1], 1)"),
    *("F.layer_norm({a}, (4,), {w})", "{a}.softmax(1)", "F.dropout({a}, 0.25)", "wave({a})", "{f}({a}.clone())"),
    *("{a}.detach() * {w}", "{a} + ({b} - {b}.detach())", "torch.where({b} > 0, {a}, {u})", "({a} > 0) * {w}"),
    *("({a} * 2).add_({w}).relu_()", "({a} + 1).mul_({b})", "({a} * 1).index_fill_(1, INDEX, 0.5)", "still({f}, {a})"),
    *("Flipped.apply({a})", "Withheld.apply({a}, {b} * 1)", "Heads.apply({a})[0]", "Heads.apply({a} * {w})[1]"),
]
TRANSFORMS = [
    *("vmap(torch.sin)({a})", "vmap(torch.mul, (0, None))({a}, {w})", "vmap({f})({a})", "vmap(torch.cos, 1, 1)({a})"),
    *("vmap(vmap(torch.mul))({a}, {b})", "vmap(lambda r: (r * 2).add_({w}))({a})", "vmap(lambda r: r[:])({a})"),
    *("vmap(lambda r, s: (r.sin(), s * {w}))({a}, {b})[0]", "vmap(lambda r: scaled(r, {w}))({a})"),
    *("jvp(torch.sin, ({a} * 1,), ({b} * 1,))[1]", "jvp({f}, ({a} * 1,), ({b} * 1,))[0]"),
    *("jvp(lambda r: r.sin() * {w}, ({a}.detach() * 1,), ({b} * 1,))[1]", "dual({f}, {a} * 1, {b} * 1)"),
    *("grad(lambda r: ({f}(r).sin() * {b}).sum())({a})", "vmap(grad(lambda r: (r * {w}).sin().sum()))({a})"),
    *("vjp(torch.tanh, {a})[1]({b})[0]", "vmap(jacrev(torch.sin))({a}).sum(1)", "vmap(jacfwd({f}))({a}).sum(1) * {b}"),
    "functional_call({f}, dict(weight={f}.weight * 2, bias={w}), ({a},))",
]
CHECKPOINTS = [
    "checkpoint(lambda a, b: {inner}, {a}, {b}, use_reentrant=False)",
    "checkpoint(lambda a, b: {inner}, {a}, {b}, use_reentrant=True)",
    "checkpoint(lambda a, b: ({inner}, b * {w}), {a}, {b}, use_reentrant=False)[0]",
    "checkpoint(lambda a, b: ({inner}, b * {w}), {a}, {b}, use_reentrant=True)[0]",
]

SOURCE = """
import torch
from support import wave
from torch import nn
from torch.autograd import forward_ad
from torch.func import functional_call, grad, jacfwd, jacrev, jvp, vjp, vmap
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

INDEX = torch.tensor([1])

class Flipped(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x * 2)
    backward = staticmethod(lambda ctx, gradient: -gradient)

class Withheld(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x, gate: x + gate)
    backward = staticmethod(lambda ctx, gradient: (gradient * 1, None))

class Heads(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: (x * 2, x * 3))
    backward = staticmethod(lambda ctx, first, second: first * 2 + second)

def still(function, x):
    with torch.no_grad():
        return function(x)

def scaled(x, factor):
    y = x + 1
    y.mul_(factor)
    return y

def dual(function, x, direction):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(function(forward_ad.make_dual(x, direction)).sin()).tangent

class Weights(nn.Module):
    def __init__(self):
        super().__init__()
        self.f, self.w, self.u = nn.Linear(4, 4), nn.Parameter(torch.randn(4)), nn.Parameter(torch.randn(1, 4))

class Layer(Weights):
    def forward(self, x, y, time):
{layer}

class Model(Weights):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(Layer() for _ in range({depth}))

    def forward(self, x, y, time):
{model}
"""


class Unfit(Exception):
    """Eager itself fails on the program, or accumulates two gradients in one place."""


@dataclass
class Program:
    source: str
    rows: list[int]  # in each step
    times: list[float]
    needs_grad: list[bool]  # of the two arguments
    frozen: list[str]  # how the names of the frozen weights end
    used: list[list[bool]]  # in each step, which outputs the loss has
    reentrant: bool | None  # of a checkpoint around the target, if there is one
    is_deferred: bool  # both forwards run before either backward
    is_penalised: bool  # the loss also has the square of a gradient
    overwritten: str | None  # what the caller writes to between forward and backward


def draw_program(seed):
    draw = random.Random(seed)
    inner, outer = ["x", "y"], ["x", "y"]
    layer = [*_statements(draw, inner, draw.randint(1, 2)), f"return {inner[-1]}"]
    model, depth = _statements(draw, outer, draw.randint(0, 2)), draw.choice([0, 0, 2, 3])
    if depth:
        model += [f"h, z = {outer[-1]}, {draw.choice(outer)}", "for layer in self.layers:", "    h = layer(h, z, time)"]
        outer.append("h")
    model += _statements(draw, outer, draw.randint(0 if depth else 1, 2))
    others = [
        draw.choice(outer[2:]) + draw.choice(["", ".sum()", ".detach()"]) for _ in range(draw.choice([0, 0, 1, 2]))
    ]
    model.append(f"return {', '.join([outer[-1], *others])},")
    bodies = {name: textwrap.indent("\n".join(lines), " " * 8) for name, lines in (("layer", layer), ("model", model))}
    reentrant = draw.choice([None, None, None, False, False, True])
    # A checkpoint reads weights again with no check for writes, so eager's own gradients would be wrong.
    recomputes = reentrant is not None or "checkpoint" in "".join(bodies.values())
    writable = ["x", "y", "output", *([] if recomputes else ["bias", "w", "u"])]
    program = Program(
        source=SOURCE.format(depth=depth, **bodies),
        rows=draw.choice([[1, 1], [1, 1], [3, 3], [3, 3], [3, 3], [3, 5]]),
        times=draw.choice([[0.5, 0.5], [0.5, 0.25]]),
        needs_grad=[draw.random() < 0.6, draw.random() < 0.3],
        frozen=[name for name in ("weight", "bias", "w", "u") if draw.random() < 0.15],
        used=[[draw.random() < 0.8 for _ in range(1 + len(others))] for _ in range(2)],
        reentrant=reentrant,
        is_deferred=draw.random() < 0.4,
        is_penalised=draw.random() < 0.15,
        overwritten=draw.choice(writable) if draw.random() < 0.5 else None,
    )
    if reentrant is not None and program.overwritten in ("x", "y"):  # that checkpoint saves both
        program.overwritten = None
    return program


def _statements(draw, values, count):
    """Each assigns a new value, whose name is added to `values`."""
    lines = []
    for _ in range(count):
        lines.append(f"v{len(values)} = {_expression(draw, values[-1], draw.choice(values))}")
        values.append(f"v{len(values)}")
    return lines


def _expression(draw, a, b, may_checkpoint=True):
    kind = draw.choices([PLAIN, TRANSFORMS, CHECKPOINTS], [6, 3, 1.5 * may_checkpoint])[0]
    inner = _expression(draw, "a", "b", may_checkpoint=False) if kind is CHECKPOINTS else ""
    return draw.choice(kind).format(a=a, b=b, inner=inner, f="self.f", w="self.w", u="self.u")


def train(model, program):
    """The outputs, the gradients and the next random number, and the pairs of gradients that share memory."""
    torch.manual_seed(1)
    weights, outputs, arguments, given, waiting = dict(model.named_parameters()), [], {}, {}, []
    for step, (rows, time, used) in enumerate(zip(program.rows, program.times, program.used, strict=True)):
        x, y = (torch.randn(rows, 4, requires_grad=each) for each in program.needs_grad)
        arguments.update({f"x{step}": x, f"y{step}": y})
        if program.reentrant is None:
            results = model(x, y, time)
        else:
            results = checkpoint(model, x, y, time, use_reentrant=program.reentrant)
        outputs += [(each.detach().clone(), each.requires_grad) for each in results]
        roots = [each for each in itertools.compress(results, used) if each.requires_grad]
        cotangents = [torch.randn(each.shape) for each in roots]
        given.update({f"cotangent {step}.{index}": each for index, each in enumerate(cotangents)})
        if program.is_penalised and roots and x.requires_grad:
            (slope,) = torch.autograd.grad(roots, x, cotangents, create_graph=True, materialize_grads=True)
            roots, cotangents = [*roots, slope.square().sum() + x.sum()], [*cotangents, None]
        waiting.append((roots, cotangents))
        _overwrite({"x": x, "y": y, "output": results[0], **weights}, program.overwritten)
        while waiting and (step or not program.is_deferred):
            torch.autograd.backward(*waiting.pop())
    gradients = {**given, **{name: each.grad for name, each in {**weights, **arguments}.items()}}
    places = {name: each.untyped_storage().data_ptr() for name, each in gradients.items() if each is not None}
    shared = [pair for pair in itertools.combinations(places, 2) if places[pair[0]] == places[pair[1]]]
    return {"outputs": outputs, "gradients": gradients, "next": torch.rand(1)}, shared


def _overwrite(tensors, ending):
    """Autograd counts the write, so eager raises if its backward needs the old values."""
    with torch.no_grad():
        for name, tensor in tensors.items():
            if name.rpartition(".")[2] == ending:
                tensor.add_(1)


def check(program, folder):
    """Raises `Unfit`, or an error if the compiled program differs from eager or does not run."""
    (file := Path(folder) / "program.py").write_text(program.source)
    torch.manual_seed(0)
    eager = runpy.run_path(str(file))["Model"]()
    for name, weight in eager.named_parameters():
        weight.requires_grad_(name.rpartition(".")[2] not in program.frozen)
    model = copy.deepcopy(eager)
    try:
        expected, shared = train(eager, program)
    except Exception as error:
        raise Unfit from error
    if shared:
        raise Unfit
    found, shared = train(
        magi_compile(model, config_patch=settings(cache_root_dir=folder, fullgraph=False, check_pieces=False)), program
    )
    close(found, expected, atol=1e-4)
    report = explain(model)
    assert not shared, shared
    assert report.traces or report.breaks, report
    assert not [note for note in report.notes if "would not get their gradients" in note], report
    return report
