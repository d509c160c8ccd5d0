"""Changes to code and values that Dynamo does not trace: patches inside torch, and what a custom op reads."""

import copy
import dataclasses
import math
import sys

import numpy as np
import pytest
import torch
from support import close, compiled_only, settings, unstored
from torch import Tensor, nn
from torch.nn import functional as F

from magi_compiler import explain, magi_compile, magi_register_custom_op
from magi_compiler._torch import versions

X = torch.tensor([[-1.0, 0.5, 2.0, 3.0], [1.0, 4.0, -2.0, 0.0]])
BREAKS = settings(fullgraph=False)


def attention():
    return nn.TransformerEncoderLayer(4, 2, 8, 0.0)


def doubled(function):
    return lambda *args, **kwargs: function(*args, **kwargs) * 2


def copying(x):
    return x * copy.deepcopy([2])[0]


# Each is a target, the owner and name of what is patched, and the patch as a function of the original.
PATCHES = {
    "inside a function": (attention, F, "scaled_dot_product_attention", doubled),
    "by another of torch's": (lambda: lambda x: F.relu(x) + 1, torch, "relu", lambda _: torch.sin),
    "a function that a layer calls": (lambda: nn.Linear(4, 4), F, "linear", doubled),
    "a layer's method": (lambda: nn.Sequential(nn.Conv1d(2, 2, 1)), nn.Conv1d, "_conv_forward", doubled),
    "the call of a module": (lambda: nn.Sequential(nn.Linear(4, 4)), nn.Module, "_call_impl", doubled),
    "a tensor's method": (lambda: lambda x: x.softmax(-1) + x.sin(), Tensor, "softmax", doubled),
    "a tensor's operator": (lambda: lambda x: x @ x.T + x.sum(), Tensor, "__matmul__", doubled),
    "a function of Python's": (lambda: lambda x: x * math.sqrt(2), math, "sqrt", doubled),
    "inside a function of Python's": (
        lambda: copying,
        copy,
        "_keep_alive",
        lambda _: lambda x, memo: memo[id(x)].insert(0, 5),
    ),
}


@pytest.mark.parametrize("case", PATCHES.values(), ids=PATCHES)
def test_a_patch_after_the_first_call_is_used_for_as_long_as_it_lasts(case):
    make, owner, name, patch = case
    if owner is copy and versions.release() < (2, 13):
        pytest.skip("this torch cannot trace `copy.deepcopy`")
    eager = make()
    compiled = magi_compile(copy.deepcopy(eager), config_patch=BREAKS)
    close(before := compiled(X), eager(X))
    assert not compiled_only(compiled).breaks
    with pytest.MonkeyPatch.context() as patches:
        patches.setattr(owner, name, patch(getattr(owner, name)))
        close(patched := compiled(X), eager(X))
    traces = explain(compiled).traces
    close(compiled(X), before)
    assert not torch.equal(patched, before) and explain(compiled).traces == traces


def test_a_stored_program_is_not_loaded_under_a_patch(inductor, monkeypatch):
    def function(x):
        return F.softmin(x * 2, -1) + 1

    magi_compile(function)(X)
    monkeypatch.setattr(Tensor, "softmax", doubled(Tensor.softmax))
    close(magi_compile(function, config_patch=BREAKS)(X), function(X))


class State:
    pass


STATE, LOG, TABLE = State(), [], {"gain": 2}
slope = step = 1


@pytest.fixture(autouse=True)
def fresh_state():
    reset()


def reset():
    global slope, step
    slope = step = STATE.gain = STATE.calls = STATE.other = 1
    LOG.clear()


def current_state():
    return STATE


@magi_register_custom_op("unseen::reading")
def reading(x: Tensor) -> Tensor:
    result = x * current_state().gain * step
    result[0] = result[0] * TABLE["gain"] + len(LOG)
    return result


@torch.library.custom_op("unseen::writing", mutates_args=())
def writing(x: Tensor) -> Tensor:
    global step
    STATE.calls += 1
    step += 1
    log = LOG
    log.append("op")
    return x + 1


writing.register_fake(torch.empty_like)


def sets_for_a_while(x):
    STATE.gain = 5
    y = reading(x)
    STATE.gain = 1
    return y


def sets_a_global(x):
    global step
    step = 3
    return reading(x)


def sets_afterwards(x):
    STATE.other = TABLE["gain"]
    y = reading(x)
    STATE.gain = 4
    return y


class Reading(nn.Module):
    def forward(self, x):
        return reading(x)


LAYERS = nn.ModuleList(Reading() for _ in range(3))


def sets_before_a_late_layer(x):
    for index, layer in enumerate(LAYERS):
        if index == 2:
            STATE.gain = 5
        x = layer(x * 2)
    return x


SHARING = {
    "an attribute": sets_for_a_while,
    "a global": sets_a_global,
    "a list": lambda x: (LOG.append(1), reading(x))[1],
    "before a reused layer": sets_before_a_late_layer,
    "the op's attribute": lambda x: writing(x) * STATE.calls,
    "the op's global": lambda x: writing(x) * step,
    "the op's list": lambda x: writing(x) * len(LOG),
}
NOT_SHARING = {"set afterwards": sets_afterwards, "another attribute": lambda x: writing(x) * STATE.other}


@pytest.mark.parametrize("name", [*SHARING, *NOT_SHARING])
def test_an_op_and_the_code_around_it_see_each_others_changes(name):
    inner, found = {**SHARING, **NOT_SHARING}[name], []

    def function(x):
        y = x.sin()
        z = inner(y)
        return z + y

    for target in (function, compiled := magi_compile(function, config_patch=BREAKS)):
        reset()
        found.append([target(X), target(X), STATE.calls, len(LOG)])
    close(*found)
    causes = [each.cause for each in compiled_only(compiled).breaks]
    # Python 3.10's bytecode has no columns, so every name on the kernel's line that stores an item counts as written.
    has_break = name in SHARING or (name == "set afterwards" and sys.version_info < (3, 11))
    assert bool(causes) == has_break and all("shares a Python value" in each for each in causes)


@magi_register_custom_op("unseen::reversal", backward_fn=lambda ctx, grad: grad * -slope * STATE.gain)
def reversal(x: Tensor) -> Tensor:
    return x.clone()


def test_a_backward_that_is_compiled_in_follows_what_it_reads(inductor):
    global slope
    compiled, x = magi_compile(lambda x: reversal(x * 2) + 1), X.clone().requires_grad_()
    for slope, STATE.gain in [(1, 1), (3, 1), (3, 2), (1, 1)]:
        close(torch.autograd.grad(compiled(x).sum(), x)[0], torch.full_like(x, -2.0 * slope * STATE.gain))
    compiled_only(compiled, traces=3)


class Sloped(torch.autograd.Function):
    forward = staticmethod(lambda x: x * 10)
    setup_context = staticmethod(lambda ctx, inputs, output: None)
    backward = staticmethod(lambda ctx, grad: grad * slope)


@unstored
def test_a_function_under_a_transform_follows_what_it_reads():
    global slope
    compiled = magi_compile(lambda x: torch.func.grad(lambda y: Sloped.apply(y).sum())(x))
    for slope in (1, 1, 3):
        close(compiled(X), torch.full_like(X, slope))
    compiled_only(compiled, traces=2)


def test_an_array_is_told_from_what_converts_to_the_same_tensor():
    def function(x, gain):
        return x if gain is None else x * torch.as_tensor(gain) + isinstance(gain, Tensor)

    compiled = magi_compile(function)
    for gain in (np.float64(2), np.arange(4.0), None, torch.arange(4.0).double()):
        close(compiled(X, gain), function(X, gain))
    compiled_only(compiled, traces=4)


@unstored
def test_dynamos_own_checker_works_in_inference_mode():
    def function(x):
        return nn.Parameter(x, requires_grad=False).cos() + x

    compiled = magi_compile(function)
    with torch.inference_mode():
        for x in (X + 1, X + 2):
            close(compiled(x), function(x))
    compiled_only(compiled, traces=1)


class Base:
    factor = 2


class Derived(Base):
    def inherited(self):
        return super().factor


def test_a_class_attribute_that_a_new_object_reads_through_super(monkeypatch):
    function = magi_compile(lambda x: x * Derived().inherited())
    assert function(torch.ones(())) == 2
    monkeypatch.setattr(Base, "factor", 5)
    assert function(torch.ones(())) == 5 and compiled_only(function, traces=2)


def test_a_dataclass_as_the_key_of_a_dict():
    @dataclasses.dataclass(frozen=True)
    class Key:
        scale: float

    function = magi_compile(lambda x, table: x * next(iter(table)).scale)
    for scale in (2.0, 2.0, 3.0):
        close(function(X, {Key(scale): None}), X * scale)
    compiled_only(function, traces=2)


@dataclasses.dataclass
class Affine:
    scale: float
    shift: float = dataclasses.field(compare=False)


class Mapped(Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, inner, affine):
        made = Tensor._make_wrapper_subclass(cls, inner.shape, dtype=inner.dtype)
        made.inner, made.affine = inner, affine
        return made

    def __tensor_flatten__(self):
        return ["inner"], self.affine

    @staticmethod
    def __tensor_unflatten__(parts, affine, *_):
        return Mapped(parts["inner"], affine)

    @classmethod
    def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
        x, *rest = args
        if op is torch.ops.aten.detach.default:
            return Mapped(x.inner.detach(), x.affine)
        return op(x.inner * x.affine.scale + x.affine.shift, *rest, **(kwargs or {}))


def test_metadata_of_a_subclass_that_differs_although_it_compares_equal():
    function = magi_compile(lambda x: x.sin())
    for affine in (Affine(2.0, 0.0), Affine(2.0, 0.0), Affine(2.0, 1.0), Affine(2, 1.0)):
        close(function(Mapped(X, affine)), (X * affine.scale + affine.shift).sin())
    compiled_only(function, traces=3)


class Stride(int):
    pass


STRIDE = Stride(2)


def test_a_class_that_gains_a_member_as_it_is_fingerprinted():
    @magi_register_custom_op(
        "unseen::strided", infer_output_meta_fn=lambda x: x.new_empty(x.shape[0], x.shape[1] // STRIDE)
    )
    def strided(x: Tensor) -> Tensor:
        return x[:, ::2].clone()

    def function(x, stride):
        return strided(x) + isinstance(stride, Stride)

    for traces in (1, 0):
        close((compiled := magi_compile(function))(X, 2), function(X, 2))
        compiled_only(compiled, traces=traces)
        del Stride.__slotnames__  # Python adds it at the first `__reduce_ex__`, so a new process lacks it
