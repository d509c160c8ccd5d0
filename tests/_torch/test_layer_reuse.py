"""A repeated layer is traced once, and the program is the one that tracing each layer gives."""

import copy
import pickle
import random

import pytest
import torch
from support import close, compiled_and_eager, compiled_only, gradients, settings, unstored, wave
from torch import nn
from torch.nn import functional as F

from magi_compiler import explain, magi_compile
from magi_compiler._torch import versions

pytestmark = pytest.mark.skipif(not versions.is_tested(), reason="an untested torch traces every layer")
DEPTH, WIDTH = 5, 4


class Namespace:
    def __init__(self, **values):
        vars(self).update(values)


SHARED = Namespace()


class Layer(nn.Module):
    def __init__(self, step, index):
        super().__init__()
        self.step, self.index, self.scale, self.sizes = step, index, 0.5, [2, 2]
        self.linear, self.activation = nn.Linear(WIDTH, WIDTH), nn.GELU()
        self.options = Namespace(shift=1.0)
        self.register_buffer("total", torch.ones(WIDTH))

    def forward(self, *args):
        return self.step(self, *args)


class Model(nn.Module):
    def __init__(self, step, call=None, depth=DEPTH):
        super().__init__()
        self.layers = nn.ModuleList(Layer(step, index) for index in range(depth))
        self.call, self.state = call or plainly, Namespace(gain=1, saved=None, log=[])

    def forward(self, x, *more):
        x = x + 1  # the first layer would otherwise be unlike the rest, in being given an input of the graph
        for index, layer in enumerate(self.layers):  # to read `layer.index` would be enough to make each layer differ
            x = self.call(self, layer, index, x, *more)
        return x


def plainly(model, layer, index, *args):
    return layer(*args)


def usual(self, x):
    left, right = self.activation(self.linear(x)).split(self.sizes, -1)
    return x + wave(torch.cat([right, left], -1)) * self.scale + getattr(self.options, "shift", 0) + self.total


def writing(self, x):
    y = self.linear(x)
    y[..., :2].mul_(0.5)
    self.total.add_(1)
    return x.mul_(0.5) + wave(y) if not x.requires_grad else x + wave(y)


def in_modes(self, x):
    with torch.no_grad():
        y = wave(self.linear(x))
    with torch.autocast("cpu", enabled=False):
        return self.linear(x) + y


def flagging(self, x):
    before, SHARED.is_inside = SHARED.is_inside, True
    y = self.linear(x) * (2 if SHARED.is_inside else 3)
    SHARED.is_inside = before
    return y


ALIKE = {
    "usual": usual,
    "writes": writing,
    "modes": in_modes,
    "a flag set for a while": flagging,
    "a view as the result": lambda self, x: wave(self.linear(x)).T.contiguous().T[..., :WIDTH],
    "its argument as the result": lambda self, x: x,
    "dropout": lambda self, x: F.dropout(self.linear(x), 0.5, self.training),
    "its parameters": lambda self, x: self.linear(x.to(next(self.parameters()).dtype)),
}


@pytest.fixture(autouse=True)
def shared():
    SHARED.is_inside = False
    yield
    vars(SHARED).clear()


def written_out(model):
    """The glue, the pieces and the guards."""
    [variant], guards = explain(model).variants, model.forward.target.variants[0].program.guards

    def check(step):
        fields = {name: getattr(step, name) for name in type(step).__annotations__ if name != "slot"}
        return type(step).__name__, guards.name_of(step.register), str(fields)

    checks = {
        check(step)
        for step in guards.steps
        if type(step).__name__ in ("Equals", "TensorMatch", "Length", "Contains", "HasAttr", "TypeIs")
    }
    # From torch 2.16 a trace reads a function's class, which a reused layer guards by the function's type.
    checks = {each for each in checks if "class builtins.function" not in each[2]}
    return [piece.texts["graph"] for piece in variant.pieces], [step.piece for step in variant.steps], checks


@pytest.mark.parametrize("has_gradients", [False, True])
@pytest.mark.parametrize("step", ALIKE.values(), ids=ALIKE)
def test_the_program_is_that_of_a_whole_trace(step, has_gradients):
    model, eager = compiled_and_eager(Model(step), model_tag="reused", dynamic_arg_dims={"x": 0})
    whole = magi_compile(
        copy.deepcopy(eager), dynamic_arg_dims={"x": 0}, config_patch=settings(reuse_layer_traces=False)
    )
    with torch.set_grad_enabled(has_gradients):
        for rows in (3, 5):
            x, results = torch.randn(rows, WIDTH, requires_grad=has_gradients), []
            for each in (model, whole, eager):
                torch.manual_seed(rows)
                results.append([gradients(each, x) if has_gradients else each(x), each.state_dict()])
            close(results[0], results[2])
    compiled_only(model, traces=1)
    assert explain(model).reused_layers >= DEPTH - 2 and explain(whole).reused_layers == 0
    assert written_out(model) == written_out(whole) and explain(model).kept_bytes == explain(whole).kept_bytes


def test_on_inductor_with_a_restart(inductor):
    model, eager = compiled_and_eager(Model(usual, depth=12), dynamic_arg_dims={"x": 0})
    x = torch.randn(3, WIDTH)
    with torch.no_grad():
        close(model(x), eager(x))
        compiled_only(model, traces=1, reused_layers=11)
        close((restarted := pickle.loads(pickle.dumps(model)))(x), eager(x))
    compiled_only(restarted, traces=0, cache_hits=1)


class Doubled(Layer):
    def forward(self, x):
        return super().forward(x) * 2


LATE_CHANGES = {
    "number": lambda layer: setattr(layer, "scale", 0.75),
    "equal number of another type": lambda layer: setattr(layer.options, "shift", torch.tensor(3.0)),
    "item of a list": lambda layer: layer.sizes.__setitem__(slice(None), [1, 3]),
    "missing attribute": lambda layer: delattr(layer.options, "shift"),
    "attribute of a child": lambda layer: setattr(layer.activation, "approximate", "tanh"),
    "child": lambda layer: setattr(layer, "activation", nn.Tanh()),
    "class": lambda layer: setattr(layer, "__class__", Doubled),
    "function": lambda layer: setattr(layer, "step", in_modes),
    "hook": lambda layer: layer.register_forward_hook(lambda module, args, output: output + 1),
    "hook of a child": lambda layer: layer.linear.register_forward_pre_hook(lambda module, args: args[0] * 2),
    "forward of a child": lambda layer: setattr(layer.activation, "forward", torch.sin),
    "no bias": lambda layer: setattr(layer.linear, "bias", None),
    "shape of a buffer": lambda layer: setattr(layer, "total", torch.full((1,), 2.0)),
    "one tensor twice": lambda layer: setattr(layer, "total", layer.linear.bias),
}


@pytest.mark.parametrize("change", LATE_CHANGES.values(), ids=LATE_CHANGES)
def test_a_late_layer_may_differ_before_the_trace_or_after_it(change):
    model, eager = compiled_and_eager(Model(usual))
    x = torch.randn(3, WIDTH)
    with torch.no_grad():
        before = model(x)
        compiled_only(model, traces=1, reused_layers=DEPTH - 1)
        change(model.layers[3]), change(eager.layers[3])
        close(model(x), eager(x), rtol=1e-6, atol=1e-6)
    assert not torch.equal(model(x), before)
    assert explain(model).reused_layers > DEPTH - 1 and explain(model).eager_calls == 0


def test_a_number_that_changes_in_every_layer_becomes_dynamic_in_all_at_once():
    model, eager = compiled_and_eager(Model(usual))
    x = torch.randn(3, WIDTH)
    with torch.no_grad():
        for scale in (0.5, 0.25, 0.125, 0.75, 0.375):
            for layer in (*model.layers, *eager.layers):
                layer.scale = scale
            close(model(x), eager(x))
    compiled_only(model, traces=2)


def give_owner(model):
    for layer in model.layers:
        layer.options.owner = model


def share_state(model):
    for layer in model.layers:
        layer.options.state = model.state


def counting(model, layer, index, x):
    model.state.gain += 1
    return layer(x)


def setting_scale(model, layer, index, x):
    if index == 3:
        layer.scale = 2.0
    return layer(x)


def saving_first(model, layer, index, x):
    if index == 0:
        model.state.saved = x
    return layer(x)


def keying_first(model, layer, index, x):
    if index == 0:
        model.state.gains[x] = 3
    return layer(x)


def give_weights(model):
    model.state.weights = [torch.randn(WIDTH, WIDTH) for _ in model.layers]


def logging_inputs(model, layer, index, x):
    model.state.log.append(x.sum())
    return layer(x)


def growing_list(model, layer, index, x):
    if index == 0:
        model.state.saved = [[]]
    model.state.saved[0].append(1)
    return layer(x)


def marking(model, layer, index, x):
    x = x + 0
    if index == 3:
        x.gain = 3
    return layer(x)


def toggling_grad(model, layer, index, x):
    with torch.set_grad_enabled(index == 3):
        return layer(x)


def count_up(self, x):
    self.options.state.gain += 1
    return x * self.options.state.gain


def appending(self, x, found):
    found.append(x)
    return x + len(found)


def closing_over(index):
    return lambda self, x: x * index


def _set_each(name, make):
    return lambda model: [setattr(layer, name, make(model, layer.index)) for layer in model.layers]


def _keep(name, choose):
    return lambda model: setattr(model.state, name, choose(model)) or share_state(model)


# Each is a layer, how the model calls it, and what is done to the model first. A copy of the first layer's nodes with
# the next layer's weights would be wrong in all of them.
UNLIKE = {
    "reads the first layer through its owner": (
        lambda self, x: self.options.owner.layers[0].linear(x),
        None,
        give_owner,
    ),
    "reads the first layer under another name": (
        lambda self, x: self.linear(x) + self.options.state.first.linear(x),
        None,
        _keep("first", lambda model: model.layers[0]),
    ),
    "reads the first weight under another name": (
        lambda self, x: self.linear(x) + self.options.state.first,
        None,
        _keep("first", lambda model: model.layers[0].linear.bias),
    ),
    "is given the first weight": (
        lambda self, x, bias: self.linear(x) + bias,
        lambda model, layer, index, x: layer(x, model.layers[0].linear.bias),
        None,
    ),
    "is given a view of a tensor of the caller's": (
        lambda self, x, weight: x @ weight,
        lambda model, layer, index, x: layer(x, model.state.weights[index].T),
        give_weights,
    ),
    "looks up its buffer in a dict": (
        lambda self, x: x * self.options.state.gains.get(self.total, 2),
        None,
        _keep("gains", lambda model: {model.layers[3].total: 3}),
    ),
    "looks up its argument in a dict": (
        lambda self, x: x * self.options.state.gains.get(x, 2),
        keying_first,
        _keep("gains", lambda model: {}),
    ),
    "is given its owner": (
        lambda self, x, model: model.layers[0].linear(x) + self.total,
        lambda model, layer, index, x: layer(x, model),
        None,
    ),
    "asks whether it is a certain one": (
        lambda self, x: x * 2 if self is self.options.state.chosen else x + 1,
        None,
        _keep("chosen", lambda model: model.layers[3]),
    ),
    "looks for its child in a set": (
        lambda self, x: x * 2 if self.linear in self.options.state.chosen else x + 1,
        None,
        _keep("chosen", lambda model: {model.layers[3].linear}),
    ),
    "reads a counter of the caller's": (lambda self, x: x * self.options.state.gain, counting, share_state),
    "counts": (count_up, None, share_state),
    "is changed by the caller": (usual, setting_scale, None),
    "reads the first layer's argument": (lambda self, x: x * 2 + self.options.state.saved, saving_first, share_state),
    "reads a list of the caller's": (lambda self, x: x + len(self.options.state.log), logging_inputs, share_state),
    "reads a list in a list": (lambda self, x: x + len(sum(self.options.state.saved, [])), growing_list, share_state),
    "adds to a list that it is given": (
        appending,
        lambda model, layer, index, x: (layer(x, found := []), layer(x, found))[1],
        None,
    ),
    "reads an attribute of its argument": (lambda self, x: x * getattr(x, "gain", 2), marking, None),
    "compares its arguments": (
        lambda self, x, y: x * 2 if x is y else x + 1,
        lambda model, layer, index, x: layer(x, x if index == 3 else x + 0),
        None,
    ),
    "writes to one of two arguments": (
        lambda self, x, y: wave(x.add_(1)) + y,
        lambda model, layer, index, x: layer(x, x[:] if index == 3 else x.clone()[:]),
        None,
    ),
    "is given another number": (
        lambda self, x, n: x * n,
        lambda model, layer, index, x: layer(x, index // 3 + 1),
        None,
    ),
    "is given True for 1": (
        lambda self, x, n: x * 2 if n is True else x + 1,
        lambda model, layer, index, x: layer(x, True if index == 3 else 1),
        None,
    ),
    "is given another size": (
        lambda self, x: x[:1] * x.shape[0],
        lambda model, layer, index, x: layer(x.expand(index // 3 + 3, -1)),
        None,
    ),
    "runs in another mode": (lambda self, x: x * 2 if torch.is_grad_enabled() else x + 1, toggling_grad, None),
    "uses its index": (lambda self, x: x * (self.index // 3 + 1), None, None),
    "closes over its index": (usual, None, _set_each("step", lambda model, index: closing_over(index // 3 + 1))),
    "draws in Python": (lambda self, x: x * random.uniform(1, 2), None, None),
    "reads a value": (lambda self, x: x + x.new_ones((x > 1).sum().item()).sum(), None, None),
}


@unstored
@pytest.mark.parametrize("case", UNLIKE.values(), ids=UNLIKE)
def test_a_layer_that_only_looks_alike_is_traced(case):
    step, call, prepare = case
    results, x = [], torch.randn(3, WIDTH)
    for is_compiled in (False, True):
        torch.manual_seed(0), random.seed(0)
        model = Model(step, call)
        if prepare:
            prepare(model)
        with torch.no_grad():
            results.append((magi_compile(model) if is_compiled else model)(x))
    close(*results)
    compiled_only(model, traces=1)


class Helper:
    """Each layer is given it, and most of its methods treat one layer differently."""

    def doubled(self, x):
        with torch.no_grad():
            y = x * 2
        return y + torch.is_grad_enabled()

    def set_grad_mode(self, index, is_enabled):
        torch.set_grad_enabled(is_enabled or index != 3)

    def detach(self, x, index):
        if index == 3:
            x.detach_()

    def factors(self, index):
        return [2] * index


def helped_without_gradients(self, x, helper):
    with torch.no_grad():
        y = helper.doubled(x)
    return x + y


def helped_into_a_mode(self, x, helper):
    helper.set_grad_mode(self.index, False)
    y = x + torch.is_grad_enabled()
    helper.set_grad_mode(self.index, True)
    return x + y


def helped_to_detach(self, x, helper):
    helper.detach(y := x * 2, self.index)
    return x + y * (2 if y.requires_grad else 3)


HELPED = {
    "in another mode": helped_without_gradients,
    "to change the mode": helped_into_a_mode,
    "to change a tensor": helped_to_detach,
    "for a list to go through": lambda self, x, helper: x + sum(each for each in helper.factors(self.index)),
}


@pytest.mark.parametrize("step", HELPED.values(), ids=HELPED)
def test_what_an_object_does_for_a_layer_is_what_it_does_in_eager(step):
    model, eager = compiled_and_eager(Model(step))
    x = torch.randn(3, WIDTH, requires_grad=True)
    mine, theirs = model(x, Helper()), eager(x, Helper())
    close([mine, torch.autograd.grad(mine.sum(), x)], [theirs, torch.autograd.grad(theirs.sum(), x)])
    compiled_only(model, traces=1)


class Cache:
    def __init__(self):
        self.keys, self.is_filled = [None] * DEPTH, {}

    def update(self, keys, index):
        self.keys[index] = keys if self.keys[index] is None else torch.cat([self.keys[index], keys])
        return self.keys[index]


class NarrowCache(Cache):
    def update(self, keys, index):
        return super().update(keys, index)[-1:] if index == 3 else super().update(keys, index)


class FlaggedCache(Cache):
    def update(self, keys, index):
        return super().update(keys * 2 if index == 3 and SHARED.is_inside else keys, index)


def attending(self, x, cache):
    keys = self.linear(x)
    if cache is not None:
        keys = cache.update(keys, self.index)
    return x + wave(keys).sum(0) * keys.shape[0]


def attending_once(self, x, cache):
    """As the cross-attention of an encoder-decoder does."""
    if isinstance(cache, Cache) and cache.is_filled.get(self.index):
        keys = cache.keys[self.index]
    else:
        keys = cache.update(self.linear(x), self.index)
        cache.is_filled[self.index] = True
    return x + keys.sum(0)


def attending_with_flag(self, x, cache):
    before, SHARED.is_inside = SHARED.is_inside, True
    y = attending(self, x, cache)
    SHARED.is_inside = before
    return y


CACHED = {
    "by a method": (attending, Cache, True),
    "by its items": (attending_once, Cache, True),
    "and uses its index afterwards": (lambda self, x, cache: attending(self, x, cache) + self.index, Cache, False),
    "and reads the first layer's": (
        lambda self, x, cache: attending(self, x, cache) + cache.keys[0].sum(0),
        Cache,
        False,
    ),
    "which gives another shape": (attending, NarrowCache, False),
    "which reads a flag of the layer's": (attending_with_flag, FlaggedCache, False),
}


@pytest.mark.parametrize(("step", "kind", "is_reused"), CACHED.values(), ids=CACHED)
def test_each_layer_writes_to_its_own_part_of_a_cache(step, kind, is_reused):
    model, eager = compiled_and_eager(Model(step))
    caches = kind(), kind()
    with torch.no_grad():
        for _ in range(4):
            x = torch.randn(2, WIDTH)
            close(model(x, caches[0]), eager(x, caches[1]))
            close(vars(caches[0])["keys"], vars(caches[1])["keys"])
    report = explain(model)
    assert report.eager_calls == 0 and report.traces <= 3 and not report.notes
    assert not is_reused or report.reused_layers == report.traces * (DEPTH - 1)


def test_an_index_that_only_goes_to_the_cache_is_guarded_too():
    model, eager = compiled_and_eager(Model(attending))
    x = torch.randn(2, WIDTH)
    with torch.no_grad():
        model(x, Cache())
        model.layers[3].index = eager.layers[3].index = 1
        close(model(x, Cache()), eager(x, Cache()))
    compiled_only(model, traces=2)


class Config:
    """Like a config of transformers."""

    def __getattribute__(self, name):
        return super().__getattribute__("gain" if name == "scale" else name)


def test_a_slow_lookup_is_not_reused_past_a_change():
    def run(x, config):
        for _ in range(2):
            x = x * config.scale + getattr(config, "shift", 0) + config.scale + getattr(config, "shift", 0)
            config.gain, config.shift = config.gain + 1, 5
        return x

    def config():
        made = Config()
        made.gain = 2
        return made

    compiled, x = magi_compile(run), torch.randn(3)
    close(compiled(x, config()), run(x, config()))
    compiled_only(compiled, traces=1)


class MeasuringConfig(Config):
    rows = property(lambda self: self.table.shape[0])


def test_a_slow_lookup_that_reads_a_tensor_is_not_reused():
    def run(x, config):
        config.table = x + 1
        before = config.rows
        config.table.unsqueeze_(0)
        return x * before + config.rows

    compiled, x = magi_compile(run), torch.randn(3)
    close(compiled(x, MeasuringConfig()), run(x, MeasuringConfig()))
    compiled_only(compiled, traces=1)


def test_a_llama_traces_one_layer_for_the_prompt_and_one_for_the_next_token():
    import transformers

    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2, "num_key_value_heads": 1}
    config = transformers.LlamaConfig(vocab_size=50, num_hidden_layers=DEPTH, eos_token_id=None, **sizes)
    model, eager = compiled_and_eager(transformers.LlamaForCausalLM(config).eval())
    options = {"max_new_tokens": 4, "do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    prompt = torch.randint(50, (1, 6))
    close(model.generate(prompt, **options).logits, eager.generate(prompt, **options).logits)
    compiled_only(model, traces=2, reused_layers=2 * (DEPTH - 1))
