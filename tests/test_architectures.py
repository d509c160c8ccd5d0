"""A sample of the sweep in `benchmarks/architectures`, and checks that its measurements can fail."""

import copy
import sys
from contextlib import closing

import pytest
import torch
from support import ROOT
from torch import nn

from magi_compiler import magi_compile

sys.path.append(str(ROOT / "benchmarks"))

from architectures import flops, measure, outputs, processes


@pytest.fixture(scope="module")
def restarts():
    with closing(processes.Server(processes.prepare_for_restarts, ["transformers"])) as server:
        threads = torch.get_num_threads()
        torch.set_num_threads(1)  # as the server has it
        yield server
        torch.set_num_threads(threads)


@pytest.mark.parametrize(("name", "gradients"), [("vit", False), ("distilbert", True), ("gpt2", False)])
def test_an_architecture_matches_eager_and_restarts_beside_other_models(name, gradients, cache, restarts):
    case = {"name": f"transformers/{name}", "backend": "eager", "gradients": gradients, "batch_only": True}
    case["dtype"] = "float32"
    row = measure.cold(case)
    assert row["matches"], row
    assert (row["traces"], row["compiled_share"], row["warnings"]) == (1, 1.0, [])
    row = restarts.run(measure.restart, case, str(cache), seconds=120)
    assert row.get("restarts"), row


class HalfInPython(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Conv1d(4, 4, 3, padding=1), nn.Conv1d(4, 4, 3, padding=1)

    @torch.compiler.disable
    def finish(self, x):
        return self.second(x)

    def forward(self, x):
        return self.finish(self.first(x))


@pytest.mark.filterwarnings("ignore::magi_compiler.errors.MagiWarning")
def test_what_runs_in_python_after_a_break_does_not_count_as_compiled():
    eager, inputs = HalfInPython().eval(), {"x": torch.ones(2, 4, 8)}
    model = magi_compile(copy.deepcopy(eager))
    outputs.run(model, inputs)
    assert flops.compiled_share(model, eager, inputs) == 0.5


def test_a_wrong_or_missing_gradient_is_a_difference():
    expected = outputs.run(nn.Linear(4, 4), {"input": torch.randn(2, 4)})
    assert outputs.difference(expected, expected) is None
    wrong = expected | {"gradient.bias": expected["gradient.bias"] * 1.01}
    assert outputs.difference(wrong, expected).startswith("gradient.bias")
    del wrong["gradient.bias"]
    assert outputs.difference(wrong, expected) == "only eager gives gradient.bias"


def test_a_relu_that_rounding_flips_excuses_only_the_gradients_that_it_changes():
    def with_bias(bias):
        model = nn.Sequential(nn.Linear(1, 2), nn.ReLU())
        model.load_state_dict({"0.weight": torch.ones(2, 1), "0.bias": torch.tensor([bias, 1])})
        return model

    inputs, eager = {"input": torch.ones(1, 1)}, with_bias(-1.0)
    expected, flipped = outputs.run(eager, inputs), outputs.run(with_bias(-0.9999999), inputs)
    others = [outputs.run(outputs.nudged(eager, seed), inputs) for seed in range(8)]
    assert outputs.difference(flipped, expected)
    assert outputs.difference(outputs.without_noise(flipped, expected, others), expected) is None
    wrong = flipped | {"gradient.0.bias": flipped["gradient.0.bias"] * 1.01}
    assert outputs.difference(outputs.without_noise(wrong, expected, others), expected).startswith("gradient.0.bias")
