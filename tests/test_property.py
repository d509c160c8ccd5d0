"""Random models under random changes and restarts always give eager's answer."""

import copy
import os
import pickle
import tempfile

import pytest
import torch
from hypothesis import HealthCheck, Phase, given
from hypothesis import settings as hypothesis_settings
from hypothesis import strategies as st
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
    "without grad": without_grad,
}


class Layer(nn.Module):
    def __init__(self, steps):
        super().__init__()
        self.steps, self.scale, self.last = steps, 0.5, None
        self.linear = nn.Linear(WIDTH, WIDTH)
        self.register_buffer("total", torch.zeros(WIDTH))

    def forward(self, x):
        for step in self.steps:
            x = STEPS[step](self, x)
        return x


class Model(nn.Module):
    def __init__(self, layers):
        super().__init__()
        self.layers = nn.ModuleList(map(Layer, layers))

    def forward(self, x: Tensor, extra=None, amount=1):
        if extra is not None:
            extra.add_(0.5)
            x = x + extra
        for layer in self.layers:
            x = layer(x)
        return x * amount


def shift(module, args, output):
    return output + 1


def replace_weight(model):
    linear = model.layers[-1].linear
    linear.weight = nn.Parameter(linear.weight.detach().T * 0.9)


MODEL_CHANGES = {
    "mode": lambda m: m.train(not m.training),
    "attribute": lambda m: setattr(m.layers[-1], "scale", m.layers[-1].scale + 0.25),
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

CALLS = st.fixed_dictionaries(
    {
        "rows": st.sampled_from([3, 3, 7, 1, 0]),
        "form": st.sampled_from(["plain", "plain", "strided", "rank 3", "requires grad"]),
        "extra": st.sampled_from([None, None, "separate", "same", "view"]),
        "amount": st.sampled_from([1, 1, 2, 3, 0.5, 0.75]),
        "context": st.sampled_from(list(CONTEXTS)),
    }
)
EVENTS = st.sampled_from([*MODEL_CHANGES, "global", "helper", "restart", "restart", "restart", "copy", "nothing"])
LAYERS = st.lists(st.lists(st.sampled_from(list(STEPS)), min_size=1, max_size=3), min_size=1, max_size=2)


def observe(model, rows, form, extra, amount, context):
    """All that a call returns or changes."""
    torch.manual_seed(rows)
    x = torch.randn((rows, 2, WIDTH) if form == "rank 3" else (rows, WIDTH), dtype=model.layers[0].total.dtype)
    x = x.T.contiguous().T if form == "strided" else x
    second = {None: None, "separate": x.clone(), "same": x, "view": x[:1]}[extra]
    x.requires_grad_(form == "requires grad" and extra in (None, "separate"))
    model.zero_grad()
    with CONTEXTS[context]():
        output = model(x, second, amount=amount)
    if output.requires_grad:
        output.sum().backward()
    grads = [torch.zeros_like(each) if each.grad is None else each.grad for each in (x, *model.parameters())]
    return output, x, second, grads, model.state_dict(), [layer.last for layer in model.layers], torch.rand(1)


def check(layers, repeats, history, patch):
    with tempfile.TemporaryDirectory() as cache:
        torch.manual_seed(0)
        eager = Model(layers * repeats)
        model = magi_compile(copy.deepcopy(eager), config_patch=settings(cache_root_dir=cache))
        for event, call in history:
            if event in MODEL_CHANGES:
                MODEL_CHANGES[event](model), MODEL_CHANGES[event](eager)
            elif event == "global":
                patch.setitem(globals(), "GAIN", GAIN + 0.5)
            elif event == "helper":
                patch.setitem(globals(), "helper", other_helper)
            elif event == "restart":  # a pickle keeps nothing compiled, so the cache is all that is left
                model = pickle.loads(pickle.dumps(model))
            elif event == "copy":
                model = copy.deepcopy(model)
            close(observe(model, **call), observe(eager, **call), rtol=1e-3, atol=1e-4)
            report = explain(model)
            assert (
                report.eager_calls == 0
                and report.unique_pieces + report.traces + report.cache_hits > 0
                or event == "copy"
            )
            assert not report.notes


def run(examples):
    @hypothesis_settings(
        max_examples=int(os.environ.get("PROPERTY_EXAMPLES", examples)),
        derandomize=True,
        database=None,
        deadline=None,
        phases=[Phase.generate],  # shrinking takes minutes, as each step traces
        suppress_health_check=list(HealthCheck),
    )
    @given(LAYERS, st.integers(1, 2), CALLS, st.lists(st.tuples(EVENTS, st.none() | CALLS), min_size=2, max_size=6))
    def property_holds(layers, repeats, usual_call, history):
        with pytest.MonkeyPatch.context() as patch:
            check(
                layers,
                repeats,
                [("nothing", usual_call), *((event, call or usual_call) for event, call in history)],
                patch,
            )

    property_holds()


def test_with_the_eager_backend():
    run(40)


@pytest.mark.slow
def test_with_inductor(inductor):
    run(12)
