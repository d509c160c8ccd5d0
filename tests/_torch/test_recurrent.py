"""Recurrent layers run as one op between pieces."""

import pytest
import torch
from support import close, compiled_and_eager, compiled_only, settings
from torch import Tensor, nn
from torch.nn.utils import parametrizations, rnn
from torch.utils.checkpoint import checkpoint

from magi_compiler import magi_compile


class Tagger(nn.Module):
    def __init__(self, layer, call=lambda layer, x: layer(x)):
        super().__init__()
        self.embed, self.layer, self.call = nn.Linear(4, 8), layer, call

    def forward(self, x: Tensor):
        self.layer.flatten_parameters()
        output, state = self.call(self.layer, self.embed(x).relu())
        return output, output.tanh(), state


def results(model, x):
    torch.manual_seed(0)
    model.zero_grad()
    output, activated, state = model(x)
    if output.requires_grad:
        (activated.sum() + state[0].sum()).backward()
    return output, activated, state, [each.grad for each in model.parameters()], torch.rand(1)


LAYERS = {
    "lstm": lambda: nn.LSTM(8, 6),
    "deep lstm": lambda: nn.LSTM(8, 6, 2, batch_first=True, bidirectional=True, dropout=0.5),
    "projected lstm": lambda: nn.LSTM(8, 6, bias=False, proj_size=3),
    "gru": lambda: nn.GRU(8, 6, 2, batch_first=True),
    "rnn": lambda: nn.RNN(8, 6, nonlinearity="relu", bidirectional=True),
}


@pytest.mark.parametrize("name", LAYERS)
def test_a_recurrent_layer_is_no_break(name):
    model, eager = compiled_and_eager(Tagger(LAYERS[name]()), dynamic_arg_dims={"x": [0, 1]})
    for is_training in (True, False):
        for sizes in ((3, 5), (40, 2)):
            x = torch.randn(*sizes, 4)
            with torch.set_grad_enabled(is_training):
                close(results(model.train(is_training), x), results(eager.train(is_training), x), check_stride=True)
    assert not compiled_only(model, traces=2, breaks=[]).notes


def test_on_inductor_with_a_state_and_after_a_restart(inductor):
    def twice(layer, x):
        return layer(x * 2, layer(x)[1])

    for traces in (1, 0):
        model, eager = compiled_and_eager(Tagger(LAYERS["deep lstm"]().eval(), twice), dynamic_arg_dims={"x": 1})
        for length in (5, 6, 70):
            x = torch.randn(2, length, 4)
            with torch.no_grad():
                close(model(x), eager(x), check_stride=True)
        compiled_only(model, traces=traces)


def test_replaced_weights_are_seen():
    model, eager = compiled_and_eager(Tagger(nn.GRU(8, 6)), config_patch=settings(fullgraph=False))
    x, first, second = torch.randn(5, 4), *(nn.Parameter(torch.randn(18, 6)) for _ in range(2))
    close(model(x), eager(x))
    model.layer.weight_hh_l0 = eager.layer.weight_hh_l0 = first
    close(model(x), eager(x))
    compiled_only(model, traces=1)
    model.layer._parameters["weight_hh_l0"] = eager.layer._parameters["weight_hh_l0"] = second
    for _ in range(2):
        close(model(x), eager(x))


def packed(layer, x):
    output, state = layer(rnn.pack_padded_sequence(x, [5, 3, 2]))
    return rnn.pad_packed_sequence(output)[0], state


def under_autocast(layer, x):
    with torch.autocast("cpu"):
        return layer(x)


@pytest.mark.parametrize("call", [packed, under_autocast, lambda *both: checkpoint(*both, use_reentrant=False), None])
def test_other_calls_give_eagers_results(call):
    def make():
        torch.manual_seed(0)
        return (
            Tagger(nn.GRU(8, 6), call) if call else Tagger(parametrizations.weight_norm(nn.GRU(8, 6), "weight_hh_l0"))
        )

    model, eager = magi_compile(make(), config_patch=settings(fullgraph=False)), make()
    for _ in range(2):
        x = torch.randn(5, 3, 4)
        close(results(model, x), results(eager, x))
    compiled_only(model)
