"""Random repeated layers whose arguments alias each other give eager's answer, although their traces are reused.

Each seed gives one program. To run more, or to begin elsewhere:

    PROPERTY_EXAMPLES=2000 PROPERTY_SEED=0 pytest tests/_torch/test_aliased_layers.py
"""

import os
import random
import textwrap

import pytest
import torch
from support import close, settings, unstored
from torch import nn

from magi_compiler import explain, magi_compile
from magi_compiler._torch import versions

pytestmark = pytest.mark.skipif(not versions.is_tested(), reason="an untested torch traces every layer")
DEPTH = 4


class Scale(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.rand(2))

    def forward(self, x):
        return x * self.weight


class Cache:
    def __init__(self):
        self.value, self.calls = torch.rand(2), 0

    def update(self, x):
        self.value = self.value + x
        return self.value


class Layer(Scale):
    def __init__(self):
        super().__init__()
        self.inner, self.cache = Scale(), Cache()
        self.row, self.table = [torch.rand(2)], {"a": torch.rand(2)}
        self.register_buffer("total", torch.rand(2))


class Model(nn.Module):
    def __init__(self, layer_class):
        super().__init__()
        self.layers = nn.ModuleList(layer_class() for _ in range(DEPTH))
        self.inners = nn.ModuleList(Scale() for _ in range(DEPTH))
        self.totals = [torch.rand(2) for _ in range(DEPTH)]
        self.caches = [Cache() for _ in range(DEPTH)]
        self.rows = [[torch.rand(2)] for _ in range(DEPTH)]
        self.tables = [{"a": torch.rand(2)} for _ in range(DEPTH)]


# By the kind of object: where the model finds the one with a given index, and what a layer may do with one.
PLACES = {
    "layer": ["self.layers[{}]"],
    "inner": ["self.inners[{}]", "self.layers[{}].inner"],
    "total": [
        *("self.totals[{}]", "self.layers[{}].total", "self.rows[{}][0]", "self.caches[{}].value", "made[{}]"),
        *("self.totals[{}][:]", "self.inners[{}].weight"),
    ],
    "cache": ["self.caches[{}]", "self.layers[{}].cache"],
    "row": ["self.rows[{}]", "self.layers[{}].row", "[made[{}]]", "(self.totals[{}],)"],
    "table": ["self.tables[{}]", "self.layers[{}].table", "dict(a=self.totals[{}])"],
}
READS = {
    "layer": ["{}.weight", "{}.inner(x)", "{}.total", "{}.cache.value", "{}.row[0]"],
    "inner": ["{}(x)", "{}.weight"],
    "total": ["{}", "{}.flip(0)"],
    "cache": ["{}.value", "{}.calls"],
    "row": ["{}[0]", "sum({})"],
    "table": ["{}['a']", "sum({}.values())"],
}
WRITES = {
    "layer": ["{}.total.add_(1)"],
    "inner": ["{}.weight.mul_(0.9)"],
    "total": ["{}.add_(x)"],
    "cache": ["x = {}.update(x) * 0.5", "{}.calls += 1", "{}.value.mul_(0.5)"],
    "row": ["{}[0].add_(1)"],
    "table": ["{}['a'] = x", "{}['a'].add_(1)"],
}
INDICES = ["i", "i", "i", "0", "0", "1", "-1", "i - 1", "i // 2", "i % 2", "-i"]


class Program:
    """A model's source, and which of its objects are one before each of two calls."""

    def __init__(self, seed):
        self.seed, self._random = seed, random.Random(seed)
        choose = self._random.choice
        self.is_training = self._random.random() < 0.15
        self._kinds = [choose(list(PLACES))] * 2 + self._random.sample(list(PLACES), choose([0, 1]))
        names = [f"arg{position}" for position in range(len(self._kinds))]
        self._held = [*zip(names, self._kinds, strict=True)]
        self._held += [("self" if kind == "layer" else f"self.{kind}", kind) for kind in dict.fromkeys(self._kinds)]
        given = [choose(PLACES[kind]).format(choose(INDICES)) for kind in self._kinds]
        self._has_tuple = any(each.startswith("(") for each in given)  # Dynamo cannot tell whether two tuples are one
        body = [self._statement(*each) for each in self._held if self._random.random() < 0.8]
        self._random.shuffle(body)
        if self._random.random() < 0.25:
            given[1:] = [f"{name}={value}" for name, value in zip(names[1:], given[1:], strict=True)]
        made = "[x + 1, x + 2, x + 3, x + 4]" if any("made" in each for each in given) else "[]"
        self.source = textwrap.dedent(f"""
            class Repeated(Layer):
                def forward(self, x, {", ".join(names)}):
                    {"; ".join(["x = x * self.weight", *body])}
                    return x

            class Whole(Model):
                def forward(self, x):
                    made = {made}
                    for i, layer in enumerate(self.layers):
                        x = layer(x * 0.5, {", ".join(given)})
                    return x, made
        """)
        self.ties = [[self._tie() for _ in range(choose(counts))] for counts in ([0, 0, 1, 2], [0, 0, 0, 1])]

    def _statement(self, name, kind):
        roll, choose = self._random.random(), self._random.choice
        if roll < 0.2 and not self.is_training:
            return choose(WRITES[kind]).format(name)
        if roll > 0.85 and not self._has_tuple:
            other = choose([each for each, its_kind in self._held if its_kind == kind and each != name])
            return f"x = x + (1 if {name} is {other} else 2)"
        return f"x = x * 0.7 + {choose(READS[kind]).format(name)}"

    def _tie(self):
        places = [each for each in PLACES[self._random.choice(self._kinds)] if each.startswith("self")]
        places = [each for each in places if not each.endswith(("[:]", "weight"))]
        return " = ".join(self._random.choice(places).format(self._random.randrange(DEPTH)) for _ in range(2))

    def run(self, wrap):
        """The results, gradients and state after each call, and the model."""
        scope = {"__name__": __name__, "Layer": Layer, "Model": Model}
        exec(self.source, scope)
        torch.manual_seed(self.seed)
        model, found = wrap(scope["Whole"](scope["Repeated"])), []
        for ties in self.ties:
            exec("\n".join(ties), {"self": model})
            with torch.set_grad_enabled(self.is_training):
                result = model(torch.rand(2))
            if self.is_training:
                found.append(torch.autograd.grad(result[0].sum(), list(model.parameters()), allow_unused=True))
            found.append([result, state_of(model)])
        return found, model


def state_of(model):
    caches = [*model.caches, *(layer.cache for layer in model.layers)]
    rows = [*model.rows, *(layer.row for layer in model.layers), model.totals, model.state_dict().values()]
    rows += [each.values() for each in (*model.tables, *(layer.table for layer in model.layers))]
    rows += [[cache.value, torch.tensor(cache.calls)] for cache in caches]
    return torch.cat([each.detach().flatten() for row in rows for each in row])


@unstored
def test_reused_layers_give_eagers_answer():
    first, count = int(os.environ.get("PROPERTY_SEED", 0)), int(os.environ.get("PROPERTY_EXAMPLES", 30))
    reusing = 0
    for seed in range(first, first + count):
        program, patch = Program(seed), settings(fullgraph=True, check_pieces=False, disable_cache=True)
        try:
            found, model = program.run(lambda model: magi_compile(model, model_tag=f"m{seed}", config_patch=patch))  # noqa: B023
            close(found, program.run(lambda model: model)[0])
        except Exception as error:
            if versions.release() < (2, 13) and "builtin operator `is_`" in str(error):  # it cannot compare containers
                continue
            raise AssertionError(f"seed {seed}, with the ties {program.ties}:\n{program.source}") from error
        report = explain(model)
        assert report.eager_calls == 0 and report.unique_pieces > 0
        reusing += report.reused_layers > 0
    print(f"{reusing} of {count} programs reused a layer")
    assert reusing >= count // 3
