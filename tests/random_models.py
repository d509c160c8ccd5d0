"""Random models, the changes that can happen to them, and the check that they keep giving eager's answer."""

import copy
import pickle
import sys
from unittest import mock

import torch
from support import close, settings, wave
from torch import Tensor, nn
from torch.nn import functional as F

from magi_compiler import explain, magi_compile, magi_register_custom_op

GAIN = 1.0
WIDTH = 4


@magi_register_custom_op("property::halve", mutates_args=["x"], is_subgraph_boundary=True)
def halve(x: Tensor) -> None:
    x.mul_(0.5)


def helper(x):
    return x * GAIN


def other_helper(x):
    return x * GAIN + 0.5


def written_view(self, x):
    y = x + 1
    column = y[..., 0]
    z = wave(x)
    column.mul_(0.5)
    return y + z


def written_by_op(self, x):
    scratch = x.detach() + 1
    halve(scratch[..., :2])
    return x + scratch


def stateful(self, x):
    self.total.add_(x.detach().mean(0).reshape(-1, WIDTH).sum(0).nan_to_num())
    self.last = x.shape[0]
    return x + self.total.tanh()


def without_grad(self, x):
    with torch.no_grad():
        y = wave(self.linear(x))
    return x + y


def written_halves(self, x):
    y = x.clone()
    left, right = y[..., :2], y[..., 2:]
    left.add_(wave(right * 2))
    return y


def written_after_identity(self, x):
    """`x + zeros` is a new tensor, so the write must not reach `x`."""
    y = x + torch.zeros_like(x)
    z = wave(x)
    return y.add_(z).relu_() + x


def written_input(self, x):
    """This may be the caller's tensor. With autograd on, it may be a leaf or needed for backward."""
    return x.clone().mul_(0.5) if torch.is_grad_enabled() and x.requires_grad else x.mul_(0.5)


def dead_layer(self, x):
    y = wave(x)
    self.linear(y).tanh()
    return y


def dead_boundary(self, x):
    wave(self.linear(x))
    return x


def dead_draw(self, x):
    torch.rand(3)
    return x + torch.rand_like(x)


def view_read_without_grad(self, x):
    view = self.linear(x).transpose(0, -1)
    with torch.no_grad():
        offset = wave(view * 2)
    return (view + offset).transpose(0, -1)


def view_scaled_without_grad(self, x):
    view = x.view(x.shape)
    with torch.no_grad():
        scale = view.abs() + 1
    return view / scale + self.linear(x)


def grad_inside_no_grad(self, x):
    with torch.no_grad():
        y = wave(x)
        with torch.enable_grad():
            z = wave(self.linear(y))
        y = y * 2
    return y + z


def in_autocast(self, x):
    """The product is of small whole numbers, so it is exact in bfloat16. Its dtype shows that autocast was on."""
    whole = torch.ones_like(x) * 3
    with torch.autocast("cpu", dtype=torch.bfloat16):
        y = wave(x)
        low = whole @ torch.ones(WIDTH, WIDTH, dtype=x.dtype)
        with torch.autocast("cpu", enabled=False):
            y = self.linear(y)
    return y + low.to(x.dtype) / (8 * low.element_size())


def in_inference_mode(self, x):
    with torch.inference_mode():
        y = wave(self.linear(x))
    return x + y


class Cache:
    """Like a KV cache, of which each layer has a part."""

    def __init__(self):
        self.parts = {}

    def update(self, value, index):
        self.parts[index] = value + self.parts[index] if index in self.parts else value * 2
        return self.parts[index]


STEPS = {
    "linear": lambda self, x: self.linear(x).tanh(),
    "boundary": lambda self, x: wave(x),
    "scale": lambda self, x: x * self.scale,
    "global": lambda self, x: helper(x),
    "dropout": lambda self, x: F.dropout(x, 0.25, self.training),
    "noise": lambda self, x: x + torch.randn(x.shape, dtype=x.dtype),
    "branch": lambda self, x: x + 1 if x.shape[0] > 4 else x - 1,
    "halves": lambda self, x: torch.cat([wave(part) for part in x.chunk(2, -1)][::-1], -1),
    "transposed": lambda self, x: wave(x.transpose(0, -1)).transpose(0, -1),
    "sized": lambda self, x: x / (x.shape[0] + 1),
    "written view": written_view,
    "written by op": written_by_op,
    "stateful": stateful,
    "cached": None,  # `Layer.forward` has the cache
    # Views
    "same view": lambda self, x: x.view(x.shape),
    "strided view": lambda self, x: torch.stack([x, x + 1], -1)[..., 1],
    "expanded": lambda self, x: x + wave(x[..., :1].expand(x.shape)),
    "unbound": lambda self, x: torch.stack([wave(part) for part in x.unbind(-1)[:2]] * 2, -1),
    "detached": lambda self, x: x.detach(),
    # In-place ops
    "written halves": written_halves,
    "written input": written_input,
    "written after identity": written_after_identity,
    "relu in place": lambda self, x: F.relu(self.linear(x), inplace=True),
    "dropout in place": lambda self, x: F.dropout(x * 2, 0.5, self.training, True),  # as nn.Dropout calls it
    # Arithmetic that changes no value, yet makes a new tensor
    "plus zero": lambda self, x: x + 0,
    "times one": lambda self, x: x * 1,
    "plus zeros": lambda self, x: x + torch.zeros_like(x),
    "clone": lambda self, x: x.clone(),
    # Results that nothing uses
    "dead layer": dead_layer,
    "dead boundary": dead_boundary,
    "dead draw": dead_draw,
    # Mode regions
    "without grad": without_grad,
    "view read without grad": view_read_without_grad,
    "view scaled without grad": view_scaled_without_grad,
    "grad inside no_grad": grad_inside_no_grad,
    "autocast": in_autocast,
    "inference mode": in_inference_mode,
    # Random ops
    "two draws": lambda self, x: x + torch.rand(WIDTH, dtype=x.dtype) - torch.rand(WIDTH, dtype=x.dtype),
    "draw in place": lambda self, x: x * torch.empty(x.shape, dtype=x.dtype).uniform_(0.5, 1),
    "shuffled": lambda self, x: x[..., torch.randperm(WIDTH)],
}


class Layer(nn.Module):
    def __init__(self, index, steps):
        super().__init__()
        self.index, self.steps, self.scale, self.last = index, steps, 0.5, None
        self.linear = nn.Linear(WIDTH, WIDTH)
        self.register_buffer("total", torch.zeros(WIDTH))

    def forward(self, x, cache):
        for step in self.steps:
            x = x + cache.update(x.tanh(), self.index) if step == "cached" else STEPS[step](self, x)
        return x


class NegatedLayer(Layer):
    def forward(self, x, cache):
        return -super().forward(x, cache)


class Model(nn.Module):
    def __init__(self, layers):
        super().__init__()
        self.layers = nn.ModuleList(Layer(*each) for each in enumerate(layers))

    def forward(self, x: Tensor, cache, extra=None, amount=1):
        if extra is not None:
            extra.add_(0.5)
            x = x + extra
        for layer in self.layers:
            x = layer(x, cache)
        return x if amount is None else x * amount


def shift(module, args, output):
    return output + 1


def replace_weight(model):
    linear = model.layers[-1].linear
    linear.weight = nn.Parameter(linear.weight.detach().T * 0.9)


MODEL_CHANGES = {
    "mode": lambda m: m.train(not m.training),
    "attribute": lambda m: setattr(m.layers[-1], "scale", m.layers[-1].scale + 0.25),
    "index": lambda m: setattr(m.layers[-1], "index", 0),
    "class": lambda m: setattr(m.layers[-1], "__class__", NegatedLayer),
    "write": lambda m: m.layers[0].linear.weight.data.mul_(0.9),
    "replace": replace_weight,
    "tie": lambda m: setattr(m.layers[0].linear, "bias", m.layers[-1].linear.bias),
    "cast": lambda m: m.to(torch.float32 if m.layers[0].total.dtype == torch.float64 else torch.float64),
    "freeze": lambda m: m.layers[0].requires_grad_(False),
    "remove": lambda m: len(m.layers) > 1 and m.layers.pop(0),
    "add": lambda m: m.layers.append(copy.deepcopy(m.layers[0])),
    "child hook": lambda m: m.layers[-1].register_forward_hook(shift),
    "root hook": lambda m: m.register_forward_hook(shift),
    "assign": lambda m: m.load_state_dict({k: v * 0.5 for k, v in m.state_dict().items()}, assign=True),
}
CONTEXTS = {"grad": torch.enable_grad, "no grad": torch.no_grad, "inference": torch.inference_mode}

EVENTS = [*MODEL_CHANGES, "global", "helper", "restart", "restart", "restart", "copy", "nothing"]
CALLS = {
    "rows": [3, 3, 7, 1, 0],
    "form": ["plain", "plain", "strided", "rank 3", "requires grad"],
    "extra": [None, None, "separate", "same", "view"],
    "amount": [None, None, 1, 2, 3, 0.5, 0.75],
    "context": list(CONTEXTS),
}


def observe(model, rows, form, extra, amount, context):
    """All that a call returns or changes: the tensors, and the facts that must be exactly equal."""
    torch.manual_seed(rows)
    x = torch.randn((rows, 2, WIDTH) if form == "rank 3" else (rows, WIDTH), dtype=model.layers[0].total.dtype)
    x = x.T.contiguous().T if form == "strided" else x
    second = {None: None, "separate": x.clone(), "same": x, "view": x[:1]}[extra]
    x.requires_grad_(form == "requires grad" and extra in (None, "separate"))
    model.zero_grad()
    with CONTEXTS[context]():
        output = model(x, cache := Cache(), second, amount=amount)
    if output.requires_grad:
        output.sum().backward()
    grads = {name: each.grad for name, each in [("x", x), *model.named_parameters()] if each.grad is not None}
    inputs = {
        "x": x,
        "extra": second,
        **{f"cache {key}": part for key, part in cache.parts.items()},
        **model.state_dict(),
    }
    facts = {
        "requires grad": output.requires_grad,
        "have gradients": list(grads),
        "share memory with the output": [name for name, each in inputs.items() if share_memory(output, each)],
        "attributes": [layer.last for layer in model.layers],
        "next random number": torch.rand(1).item(),
    }
    return {"output": output, "inputs": inputs, "gradients": grads}, facts


def share_memory(first, second):
    has_memory = second is not None and first.numel() and second.numel()
    return has_memory and first.untyped_storage().data_ptr() == second.untyped_storage().data_ptr()


class EagerFails(Exception):
    """The model is not a valid program. It may write to a tensor that its backward needs, for example."""


def check(layers, history, cache, tag=None):
    """Apply each (event, call) to a compiled model and to an eager one, and compare them after each."""
    torch.manual_seed(0)
    eager = Model(layers)
    model = magi_compile(copy.deepcopy(eager), model_tag=tag, config_patch=settings(cache_root_dir=cache))
    scope = globals()
    with mock.patch.multiple(sys.modules[__name__], GAIN=GAIN, helper=helper):  # so that they are put back
        for event, call in history:
            if event in MODEL_CHANGES:
                MODEL_CHANGES[event](model), MODEL_CHANGES[event](eager)
            elif event == "global":
                scope["GAIN"] += 0.5
            elif event == "helper":
                scope["helper"] = other_helper
            elif event == "restart":  # a pickle keeps nothing compiled, so the cache is all that is left
                model = pickle.loads(pickle.dumps(model))
            elif event == "copy":
                model = copy.deepcopy(model)
            compare(model, eager, call)


def compare(model, eager, call):
    try:
        expected, expected_facts = observe(eager, **call)
    except RuntimeError as error:
        raise EagerFails(str(error)) from error
    actual, facts = observe(model, **call)
    wrong = {name: (facts[name], fact) for name, fact in expected_facts.items() if facts[name] != fact}
    assert not wrong, f"compiled and eager differ: {wrong}"
    close(actual, expected, rtol=1e-3, atol=1e-4)
    report = explain(model)  # a copy's counters start at zero, and it has a variant only once it has run one
    assert report.eager_calls == 0 and report.variants and not report.notes, report
