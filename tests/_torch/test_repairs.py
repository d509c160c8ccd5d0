"""Where a trace by Dynamo alone would mean something other than the eager call."""

import copy
import dis
import functools
import linecache
import random
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from support import close, compiled_and_eager, compiled_only, gradients, settings, unstored
from torch import nn
from torch._dynamo import config, funcname_cache

from magi_compiler import magi_compile
from magi_compiler._torch import state, versions
from magi_compiler._torch.dynamo import capturing
from magi_compiler.backends.inductor.load import torch_loader

X = torch.tensor([-1.0, 0.5, 2.0, 3.0])


def test_the_pinned_settings_are_dynamos_defaults():
    known = {name: value for name, value in state.PINNED_DYNAMO_SETTINGS.items() if name in config._config}
    if versions.release() < (2, 13):
        del known["skip_guards_on_constant_func_defaults"]  # the unsafe value was the default
    del known["use_numpy_random_stream"]  # by default Dynamo draws other numbers than NumPy
    assert len(known) > 10 and known == {name: getattr(config, name) for name in known}


def test_no_pinned_setting_makes_torch_warn():
    entries = {name: config._config.get(name) for name in state.PINNED_DYNAMO_SETTINGS}
    assert [name for name, entry in entries.items() if getattr(entry, "deprecated", False)] == []


def test_side_effects_are_replayed_whatever_dynamo_is_set_to():
    def function(x, log):
        log["calls"] = 1
        return x + 1

    with config.patch(replay_side_effects=False):
        magi_compile(function)(X, changed := {})
    (fn := magi_compile(function))(X, default := {})
    assert changed == default == {"calls": 1}
    compiled_only(fn, traces=0)


def test_a_program_serves_only_the_settings_that_it_was_traced_with():
    seen = []

    def report(x):
        seen.append(1)

    def function(x):
        report(x)
        return x + 1

    fn = magi_compile(function)
    with config.patch(ignore_logging_functions={report}):
        fn(X), fn(X)
    assert not seen
    fn(X)
    assert seen == [1] and compiled_only(fn, traces=2)
    with config.patch(recompile_limit=99, verbose=True, capture_scalar_outputs=True):
        seen.clear()
        (restarted := magi_compile(function))(X)
    compiled_only(restarted, traces=0)


MASKS = {
    "at the end": [[0, 0, 0, 1], [0, 0, 1, 1]],
    "a whole row": [[0, 0, 0, 0], [1, 1, 1, 1]],
    "in the middle": [[0, 1, 0, 0], [0, 0, 1, 1]],
    "none": [[0, 0, 0, 0], [0, 0, 0, 0]],
}


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
@pytest.mark.parametrize(
    "options, mode",
    [
        ({}, torch.no_grad),
        ({}, torch.enable_grad),
        ({"norm": nn.LayerNorm(8)}, torch.inference_mode),
        ({"mask_check": False}, torch.no_grad),
        ({"enable_nested_tensor": False}, torch.no_grad),
    ],
)
def test_an_encoder_gives_eagers_values_at_padded_positions(options, mode):
    if versions.release() < (2, 13) and mode is not torch.enable_grad:
        pytest.skip("this torch cannot trace the fused encoder layer, which has no fake kernel")
    eager = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), 2, **options).eval()
    for traces in (1, 0):
        model, x = magi_compile(copy.deepcopy(eager)), torch.randn(2, 4, 8)
        for rows in MASKS.values():
            mask = torch.tensor(rows, dtype=torch.bool)
            with mode():
                close(model(x, src_key_padding_mask=mask), eager(x, src_key_padding_mask=mask))
        compiled_only(model, traces=traces)


class Clipped(torch.autograd.Function):
    """Each of its rules differs from what its forward implies."""

    forward = staticmethod(lambda x: x * 10)
    setup_context = staticmethod(lambda ctx, inputs, output: None)
    backward = staticmethod(lambda ctx, grad: (grad * 10).clamp(-1, 1))
    jvp = staticmethod(lambda ctx, tangent: tangent * 3)
    vmap = staticmethod(lambda info, dims, x: (x * 7, dims[0]))


@pytest.mark.parametrize(
    "function",
    [
        lambda x: torch.func.grad(lambda y: Clipped.apply(y).sum())(x),
        lambda x: torch.func.vjp(Clipped.apply, x)[1](x)[0],
        lambda x: torch.func.jvp(Clipped.apply, (x,), (x + 1,))[1],
        lambda x: torch.vmap(lambda y: Clipped.apply(y))(x),
    ],
    ids=["grad", "vjp", "jvp", "vmap"],
)
@pytest.mark.parametrize("backend", ["eager", pytest.param("inductor", marks=pytest.mark.slow)], indirect=True)
@unstored
def test_a_functions_own_rules_hold_under_a_transform(function, backend):
    fn = magi_compile(function)
    close(fn(X), function(X))
    compiled_only(fn)


@unstored
def test_functions_that_look_alike_keep_their_own_rules():
    def make(slope):
        return type("Sloped", (Clipped,), {"backward": staticmethod(lambda ctx, grad: grad * slope)})

    fn = magi_compile(lambda x, kind: torch.func.grad(lambda y: kind.apply(y).sum())(x))
    close([fn(X, make(2)), fn(X, make(3))], [torch.full((4,), 2.0), torch.full((4,), 3.0)])
    compiled_only(fn, traces=2)


class Doubling(torch.Tensor):
    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        with torch._C.DisableTorchFunctionSubclass():
            result = function(*args, **(kwargs or {}))
            return result * 2 if function is torch.sin else result


def test_a_subclass_handles_each_op_once(backend):
    fn = magi_compile(lambda x: torch.sin(x) + 1)
    close(fn(X.as_subclass(Doubling)), X.sin() * 2 + 1)
    compiled_only(fn)


IN_PLACE = {
    "a transpose": lambda y, x: y.t_(),
    "a transpose under another name": lambda y, x: y.add_(1).t_(),
    "a new dim under another name": lambda y, x: y.contiguous().unsqueeze_(0),
    "a gradient through a view": lambda y, x: y[0].add_(x.sum()),
    "a gradient through a list": lambda y, x: torch._foreach_add_([y], [x.sum()]),
    "a gradient of the base": lambda y, x: y.add_(x.sum()),
}


@pytest.mark.parametrize("change", IN_PLACE.values(), ids=IN_PLACE)
def test_every_name_of_a_tensor_sees_what_an_op_changes_in_place(change):
    def described(x):
        y, detached = torch.zeros(2, 3), x * 2
        row = y[1]
        change(y, x)
        detached.detach_()
        flags = [each.requires_grad for each in (y, row, detached)]
        return x + y.sum(), tuple(y.shape), y.stride(), len(y), y.dim(), y.is_contiguous(), flags

    x = torch.ones(2, requires_grad=True)
    assert (fn := magi_compile(described))(x)[1:] == described(x)[1:]
    compiled_only(fn)


def test_a_hook_on_a_computed_tensor_changes_its_gradient(backend):
    def hooked(x):
        y = x * 3
        y.register_hook(lambda gradient: gradient * 2)
        return y.sin() + y

    x, compiled = X.clone().requires_grad_(), magi_compile(hooked, config_patch=settings(fullgraph=False))
    close(torch.autograd.grad(compiled(x).sum(), x), torch.autograd.grad(hooked(x).sum(), x))


def test_a_tensor_that_has_escaped_from_a_transform():
    class Keeper(nn.Linear):
        def forward(self, x):
            return (super().forward(x) + self.kept).sin() * 2

    escaped, model = [], Keeper(4, 4)
    torch.func.grad(lambda x: escaped.append(x * model.bias) or x.sum())(X)
    torch.func.jvp(lambda x: escaped.append(x * 2) or x, (X,), (X,))
    compiled = magi_compile(model.forward, config_patch=settings(fullgraph=False))
    for x, model.kept in [(X, X + 1), (X, escaped[0]), (escaped[0], X), escaped]:
        results = [each(x) for each in (compiled, model)]
        close(*([y, torch.autograd.grad(y.sum(), model.bias, retain_graph=True)] for y in results))
    assert compiled_only(compiled).breaks


class Masked(nn.Linear):
    def forward(self, x):
        self.weight.data *= torch.ones(4, 4).tril()
        return super().forward(x)


class Replaced(nn.Linear):
    def forward(self, x):
        self.weight.data.mul_(2)
        self.weight.data = self.weight.data.tril()
        return super().forward(x)


def test_a_weight_that_gets_other_data_keeps_its_gradient():
    model, eager = compiled_and_eager(Replaced(4, 4), config_patch=settings(fullgraph=False))
    close([gradients(model, X), model.weight], [gradients(eager, X), eager.weight])
    assert "`.data`" in compiled_only(model).breaks[0].cause


def test_data_from_an_input_that_shared_the_memory_only_in_the_trace():
    @magi_compile(config_patch=settings(fullgraph=False))
    def restore(weight, backup):
        weight.data = backup
        return weight * 2

    weight = X.clone()
    for backup in (weight.data, X + 1):
        close([restore(weight, backup), weight], [backup * 2, backup])


def test_data_from_a_conjugate_view_of_the_same_memory():
    @magi_compile(config_patch=settings(fullgraph=False))
    def conjugate(weight):
        weight.data = weight.data.conj()
        return weight * 2

    values = torch.complex(X, X)
    close([conjugate(weight := values.clone()), weight], [values.conj() * 2, values.conj()])
    compiled_only(conjugate)


def test_a_layer_may_mask_its_weight_through_data(inductor):
    model, eager = compiled_and_eager(Masked(4, 4))
    x = X.clone().requires_grad_()
    found = [
        [torch.autograd.grad(each(x).sum() + each(x).sum(), [x, each.weight]), each.weight] for each in (model, eager)
    ]
    close(*found)
    compiled_only(model, traces=1)


def test_a_write_through_data_is_not_counted(inductor):
    clip, weight = magi_compile(lambda weight: weight.data.clamp_(-9, 9).sum()), X.clone().requires_grad_()
    loss = weight.square().sum()
    close([clip(weight), torch.autograd.grad(loss, weight)[0]], [X.sum(), X * 2])
    compiled_only(clip)


def test_an_empty_cell_raises_even_if_its_value_is_unused():
    def function(x):
        try:
            unused = later  # noqa: F841
        except NameError:
            return x * 2
        return x + 1

    later = 1
    del later
    close(magi_compile(function, config_patch=settings(fullgraph=False))(X), X * 2)


def test_deleting_a_variable_twice_raises():
    def function(x):
        nonlocal held
        y = (x + 1).sin().cos()
        del held
        return y

    held, compiled = 1, magi_compile(function, config_patch=settings(fullgraph=False))
    close(compiled(X), (X + 1).sin().cos())
    with pytest.raises(NameError):
        compiled(X)
    assert compiled_only(compiled).pieces


def test_a_new_leaf_is_a_break_at_its_own_line():
    def function(x):
        hidden = x.sin()
        hidden.requires_grad_()
        return hidden.cos() * 2

    compiled = magi_compile(function, config_patch=settings(fullgraph=False))
    close(result := compiled(X), function(X))
    (found,) = compiled_only(compiled).breaks
    assert result.requires_grad and "requires_grad_()" in linecache.getline(found.file, found.line)


def test_arguments_that_only_share_a_storage_count_as_unwritten():
    def function(first, second):
        return first.sin() + second

    compiled, base = magi_compile(function), torch.arange(8.0)
    for pair in ((base[:4].detach(), base[4:].detach()), (base[2:6].detach(), base[:4].detach()), (X + 1, X + 2)):
        close(compiled(*pair), function(*pair))
    compiled_only(compiled, traces=1)


def test_a_trace_tokenises_no_file(monkeypatch):
    monkeypatch.setattr(funcname_cache, "cache", {})
    compiled = magi_compile(lambda x: x.sin() + 1)
    close(compiled(X), X.sin() + 1)
    assert compiled_only(compiled, traces=1) and not funcname_cache.cache


class Weight(nn.Parameter):
    pass


def test_the_bytecode_walks_to_no_weight(monkeypatch):
    captures, capture = [], capturing.capture
    monkeypatch.setattr(capturing, "capture", lambda *args: captures.append(capture(*args)) or captures[-1])
    layers = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))
    layers[1].weight = Weight(layers[1].weight.detach())
    model, eager = compiled_and_eager(layers)
    close(model(X), eager(X))
    (found,) = captures
    assert len(found.weights) == 4 and "_parameters" not in {x.argval for x in dis.get_instructions(found.bytecode)}


def test_a_piece_that_torch_loads_acts_as_any_other(inductor, monkeypatch):
    """It takes none of Python's random numbers, runs our plans, and keeps a retained graph."""
    runs, load = [], torch_loader.load

    def counting(load_graph, *args):
        run = load_graph(*args)
        return lambda inputs: runs.append(1) or run(inputs)

    monkeypatch.setattr(torch_loader, "load", lambda *args: load(*args[:-1], functools.partial(counting, args[-1])))

    def function(x, weight):
        return ((x.mul_(weight) @ weight).sin() @ weight).cos()

    found, leaves = [], [torch.randn(4, 4, requires_grad=True) for _ in range(2)]
    with ThreadPoolExecutor(1) as another_thread:  # beside which a compile cannot rewind the generator
        before = another_thread.submit(random.getstate).result()
        magi_compile(function)(leaves[0].clone(), leaves[1])
    assert random.getstate() == before
    runs.clear()
    for each in (loaded := magi_compile(function), function):
        loss = each(leaves[0].clone(), leaves[1]).sum()
        found.append([torch.autograd.grad(loss, leaves, retain_graph=True) for _ in range(2)])
    close(*found, atol=1e-3)
    assert len(runs) == 3 and compiled_only(loaded, traces=0)


@pytest.mark.gpu
@torch.no_grad()
def test_a_constant_on_the_device_is_stored_for_torchs_loader(inductor):
    def function(x):
        return x * torch.tensor([float(each) for each in range(20)], device="cuda")

    through_torchs_loader = settings(inductor_options={"use_static_cuda_launcher": False})
    for traces in (1, 0):
        compiled, x = magi_compile(function, config_patch=through_torchs_loader), torch.randn(20, device="cuda")
        close(compiled(x), function(x))
        compiled_only(compiled, traces=traces)
