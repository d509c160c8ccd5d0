"""The call that compiles uses up the random numbers that eager does, and no others."""

import threading
from contextlib import contextmanager

import pytest
import torch
from support import close
from torch import nn
from torch.nn.modules.lazy import LazyModuleMixin

from magi_compiler import explain, magi_compile
from magi_compiler._torch.dynamo import rng_isolation


@contextmanager
def other_threads(count):
    done = threading.Event()
    threads = [threading.Thread(target=done.wait) for _ in range(count)]
    for thread in threads:
        thread.start()
    try:
        yield
    finally:
        done.set()
        for thread in threads:
            thread.join()


class Centred(LazyModuleMixin, nn.Module):
    """It takes its weight from the values of its first input."""

    def __init__(self):
        super().__init__()
        self.mean = nn.UninitializedParameter()

    def initialize_parameters(self, x):
        self.mean.materialize(x.shape[1:])
        self.mean.data.copy_(x.mean(0))

    def forward(self, x):
        return x - self.mean


LAZY = {  # the layers, and how many calls run eagerly
    "first": (lambda: [nn.LazyLinear(3), nn.Tanh(), nn.LazyLinear(5), nn.Dropout()], 0),
    "after a draw": (lambda: [nn.LazyLinear(3), nn.Dropout(), nn.LazyLinear(5)], 1),
    "from values": (lambda: [nn.Tanh(), Centred()], 1),
}


@pytest.mark.parametrize("threads", [0, 1])
@pytest.mark.parametrize(("layers", "eager_calls"), LAZY.values(), ids=LAZY)
def test_lazy_layers_get_eagers_weights_and_use_up_their_numbers(layers, eager_calls, threads):
    x, found = torch.randn(4, 8), []
    for model in (compiled := magi_compile(nn.Sequential(*layers())), nn.Sequential(*layers())):
        torch.manual_seed(0)
        with other_threads(threads):
            found.append([model(x), model(x), list(model.parameters()), torch.rand(3)])
    close(*found)
    assert (explain(compiled).eager_calls, explain(compiled).traces) == (eager_calls, 1)


def test_the_operands_that_inductor_makes_up_take_no_numbers():
    from torch._dynamo.testing import rand_strided

    before = torch.get_rng_state()
    with rng_isolation.from_own_generators():
        first, second = (rand_strided((4,), (1,)) for _ in range(2))
    assert torch.equal(before, torch.get_rng_state()) and not torch.equal(first, second)
