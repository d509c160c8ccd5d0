from __future__ import annotations

import dataclasses

import pytest
import torch
from support import agrees, close, compiled_only, settings
from torch import Tensor, nn

from magi_compiler import MagiError, explain, magi_compile, magi_register_custom_op

X = torch.randn(4, 6)


@pytest.fixture(params=[False, True], ids=["inside", "boundary"])
def boundary(request):
    return request.param


def test_the_three_forms_of_output_metadata(boundary, backend):
    register = lambda name, meta: magi_register_custom_op(name, (), meta, is_subgraph_boundary=boundary)  # noqa: E731

    @register("t::like_inputs", None)
    def like_inputs(n: int, a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
        return a * n, b + n

    @register("t::like_named", ["b", "b"])
    def like_named(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
        return b + a.sum(), b * 2

    @register("t::described", lambda a, *, keep=False: a.new_empty(a.shape[0], dtype=torch.float64))
    def described(a: Tensor, *, keep: bool = False) -> Tensor:
        return a.double().sum(1) + keep

    @magi_compile
    def fn(x: Tensor):
        a, b = like_inputs(2, x + 1, x[0] * 2)
        c, d = like_named(a, b)
        return described(a, keep=True) * 2, c + d

    agrees(fn, X)
    agrees(fn, torch.randn(9, 6))
    compiled_only(fn, traces=1, pieces=2 if boundary else 1)
    for op, arguments in [(like_inputs, (2, X, X[0])), (like_named, (X, X[0])), (described, (X,))]:
        torch.library.opcheck(op, arguments)


def test_mutation(boundary, backend):
    @magi_register_custom_op("t::fill", mutates_args=["out"], is_subgraph_boundary=boundary)
    def fill(x: Tensor, out: Tensor) -> None:
        out.copy_(x * 3)

    @magi_compile
    def fn(x, state):
        scratch = torch.empty_like(x)
        first = scratch[0]
        fill((x + 1).view(-1), scratch.view(-1))
        fill(first, state[1])
        return scratch + first + state

    agrees(fn, X, torch.zeros(4, 6))
    compiled_only(fn)
    torch.library.opcheck(fill, (X, torch.empty(4, 6)))


def scaled_square(boundary):
    def setup(context, arguments, result):
        context.save_for_backward(arguments[0])
        context.scale = arguments[1]

    def backward(ctx, grad):
        return grad * 2 * ctx.saved_tensors[0] * ctx.scale, None

    @magi_register_custom_op(setup_context_fn=setup, backward_fn=backward, is_subgraph_boundary=boundary)
    def square(x: Tensor, scale: float = 2.0) -> Tensor:
        return x * x * scale

    return square


def test_autograd(boundary, backend):
    square = scaled_square(boundary)
    fn = magi_compile(lambda x: square(x.sin()).cos().sum())
    x = X.clone().requires_grad_()
    close(torch.autograd.grad(fn(x), x), torch.autograd.grad((x.sin() ** 2 * 2).cos().sum(), x))
    compiled_only(fn)
    torch.library.opcheck(square, (x,))


def test_under_plain_torch_compile():
    square = scaled_square(True)
    close(torch.compile(lambda x: square(x) + 1, backend="aot_eager", fullgraph=True)(X), X * X * 2 + 1)


def test_generated_names():
    scaled_square(False)
    close(torch.ops.test_ops.square(X), X * X * 2)
    scope = {"Tensor": Tensor}
    exec(compile("def größe(x: Tensor) -> Tensor: return x + 1", "/tmp/3-my model.v2.py", "exec"), scope)
    magi_register_custom_op(scope["größe"])
    close(torch.ops._3_my_model_v2.gruf6udfe(X), X + 1)


def test_functions_that_would_get_one_name_get_their_own():
    def define(package, factor):
        scope = {"Tensor": Tensor}
        exec(compile(f"def scale(x: Tensor) -> Tensor: return x * {factor}", f"/{package}/kernels.py", "exec"), scope)
        return magi_register_custom_op(scope["scale"])

    ops = [define(package, factor) for factor, package in enumerate(["vision", "audio", "old/audio"])]
    close([op(X) for op in ops], [X * 0, X * 1, X * 2])
    define("audio", 5)  # as when its module is reloaded
    named = [torch.ops.kernels.scale, torch.ops.audio_kernels.scale, torch.ops.audio_kernels.scale_2]
    close([op(X) for op in named], [X * 0, X * 5, X * 2])


def test_closures_and_methods_that_share_their_code_are_different_ops():
    class Layer:
        def __init__(self, factor):
            @magi_register_custom_op
            def scale(x: Tensor) -> Tensor:
                return x * factor

            self.factor, self.ops = factor, [scale, magi_register_custom_op(self.shift)]

        def shift(self, x: Tensor) -> Tensor:
            return x + self.factor

    ops = [*Layer(2).ops, *Layer(3).ops]
    fn = magi_compile(lambda x: [op(x) for op in ops])
    close(agrees(fn, X), [X * 2, X + 2, X * 3, X + 3])
    compiled_only(fn)


def test_a_tuple_reaches_the_kernel_as_a_tuple(boundary):
    @magi_register_custom_op("t::picked", is_subgraph_boundary=boundary)
    def picked(x: Tensor, at: tuple[int, ...], factor: int = 2, *, shift: int = 1) -> Tensor:
        return x + x[at].sum() * factor + shift

    fn = magi_compile(lambda x: [picked(x, (0, 1)) - 1, picked(x, (2, 3), 3, shift=5)])
    close(agrees(fn, X), [X + X[0, 1] * 2, X + X[2, 3] * 3 + 5])
    compiled_only(fn)


@pytest.mark.filterwarnings("ignore:(?s).*Overriding a previously registered kernel")
@pytest.mark.filterwarnings("ignore:.*memory only.*t..overridden is traced")  # as an autograd kernel is
@pytest.mark.parametrize("key", ["CPU", "CompositeExplicitAutograd", "AutogradCPU"])
@pytest.mark.parametrize("is_late", [False, True])
def test_a_kernel_that_is_registered_with_the_dispatcher_is_used(key, is_late):
    @magi_register_custom_op("t::overridden", is_subgraph_boundary=True)
    def op(x: Tensor) -> Tensor:
        return x + 1

    fn = magi_compile(lambda x: op(x) * 2)
    with torch.no_grad(), torch.library._scoped_library("t", "FRAGMENT") as library:
        if is_late:
            close(fn(X), (X + 1) * 2)
        library.impl("overridden", lambda x: x + 5, key, allow_override=True)
        close(fn(X), (X + 5) * 2)
    with torch.no_grad():
        close(fn(X), (X + 1) * 2)
    compiled_only(fn)


@pytest.mark.parametrize("meta", [None, ["x"]])
def test_a_kernel_may_return_another_layout(meta, boundary, backend):
    @magi_register_custom_op("t::columns", infer_output_meta_fn=meta, is_subgraph_boundary=boundary)
    def columns(x: Tensor) -> Tensor:
        return (x + 1).T.contiguous().T

    fn = magi_compile(lambda x: columns(x * 2) * 3)
    close(fn(X), (X * 2 + 1) * 3)
    compiled_only(fn)


def test_a_boundary_may_depart_from_the_layout_that_its_function_describes(inductor):
    @magi_register_custom_op("t::columns2", infer_output_meta_fn=torch.empty_like, is_subgraph_boundary=True)
    def columns(x: Tensor) -> Tensor:
        return (x + 1).T.contiguous().T

    close(magi_compile(lambda x: columns(x * 2) * 3)(X), (X * 2 + 1) * 3)


@pytest.mark.parametrize("meta", [None, ["x"], torch.empty_like])
@pytest.mark.parametrize(
    "kernel, message", [(lambda x: x[:2] + 1, r"\(2, 6\).*\(4, 6\)"), (lambda x: x.double(), "float64.*float32")]
)
def test_a_wrong_shape_or_dtype_is_an_error(meta, kernel, message):
    @magi_register_custom_op("t::wrong", infer_output_meta_fn=meta, is_subgraph_boundary=True)
    def wrong(x: Tensor) -> Tensor:
        return kernel(x)

    with pytest.raises(MagiError, match=f"t::wrong.*{message}"):
        magi_compile(lambda x: wrong(x) + 1)(X)


def test_list_outputs_and_further_kernels(backend):
    @magi_register_custom_op("t::each", is_subgraph_boundary=True)
    def each(items: list[Tensor]) -> list[Tensor]:
        return [item + 1 for item in items]

    fn = magi_compile(lambda x: torch.cat(each([x * 2, x[:1] * 3])))
    agrees(fn, X)
    each.register_kernel("cpu")(lambda items: [item + 2 for item in items])
    close(fn(X), torch.cat([X * 2, X[:1] * 3]) + 2)
    compiled_only(fn, traces=1)


def test_register_vmap():
    square = scaled_square(False)
    square.register_vmap(lambda info, dims, x, scale=2.0: (square(x, scale), dims[0]))
    close(torch.vmap(square)(X), X * X * 2)


@dataclasses.dataclass(frozen=True)
class Window:
    size: int
    shape: tuple[int, ...] = (1, 2)


@pytest.mark.filterwarnings("ignore:.*memory only.*__init__ cannot be found")  # that of a local dataclass
def test_dataclass_arguments(boundary, backend):
    @dataclasses.dataclass
    class Options:
        weight: Tensor
        window: Window
        bias: Tensor | None = None

    def setup(ctx, inputs, output):
        ctx.save_for_backward(inputs[0], inputs[1].weight)
        ctx.size = inputs[1].window.size

    def backward(ctx, grad):
        x, weight = ctx.saved_tensors
        return grad * weight * ctx.size, {"weight": grad * x * ctx.size}

    @magi_register_custom_op("t::weighted", (), None, setup, backward, is_subgraph_boundary=boundary)
    def weighted(x: Tensor, options: Options, shift: float = 1.0) -> Tensor:
        assert options.window == Window(3) and options.bias is None
        return x * options.weight * options.window.size + shift

    fn = magi_compile(lambda x, w: weighted(x.sin(), options=Options(w, Window(3))).sum())
    x, w = X.clone().requires_grad_(), (X + 1).requires_grad_()
    expected = torch.autograd.grad((x.sin() * w * 3 + 1).sum(), (x, w))
    close(torch.autograd.grad(fn(x, w), (x, w)), expected)
    close(torch.autograd.grad(fn.original(x, w), (x, w)), expected)
    compiled_only(fn)


def test_needs_input_grad_has_a_flag_for_each_parameter(boundary):
    def setup(ctx, inputs, output):
        ctx.size = inputs[0].size if ctx.needs_input_grad[1] else 0

    def backward(ctx, grad):
        return None, grad * ctx.size if ctx.needs_input_grad[1] else None

    @magi_register_custom_op("t::sized", (), None, setup, backward, is_subgraph_boundary=boundary)
    def sized(window: Window, x: Tensor) -> Tensor:
        return x * window.size

    fn, x = magi_compile(lambda x: (sized(Window(3), x) + x).sum()), X.clone().requires_grad_()
    for each in (fn, fn.original):
        close(torch.autograd.grad(each(x), x)[0], torch.full_like(X, 4))
    compiled_only(fn)


def test_registering_again_is_noticed(boundary, backend):
    def register(amount, factor):
        @magi_register_custom_op("t::again", backward_fn=lambda ctx, g: g * factor, is_subgraph_boundary=boundary)
        def again(x: Tensor) -> Tensor:
            return x + amount

    fn = magi_compile(lambda x: torch.ops.t.again(x * 2).sum())
    x = X.clone().requires_grad_()
    for amount, factor in [(1, 1.0), (2, 1.0), (2, 5.0)]:
        register(amount, factor)
        result = fn(x)
        close(result, (X * 2 + amount).sum())
        close(torch.autograd.grad(result, x)[0], torch.full_like(X, 2 * factor))
    assert "t::again" in compiled_only(fn, traces=2).reasons[1]


def test_an_op_registered_after_decoration_still_cuts():
    @magi_compile
    class Model(nn.Module):
        def forward(self, x):
            return torch.ops.t.late(x + 1) * 2

    model = Model()

    @magi_register_custom_op("t::late", is_subgraph_boundary=True)
    def late(x: Tensor) -> Tensor:
        return -x

    close(model(X), -(X + 1) * 2)
    compiled_only(model, pieces=2)


@pytest.mark.parametrize("name", ["aten::softmax", "aten.softmax", "torch.ops.aten.softmax.int"])
def test_splitting_ops(name):
    fn = magi_compile(
        lambda x: torch.softmax((x + 1).softmax(0) * 2, 1) + 1, config_patch=settings(splitting_ops=[name])
    )
    agrees(fn, X)
    compiled_only(fn, pieces=3)


def test_an_exception_in_a_kernel_comes_through_and_restores_the_modes():
    @magi_register_custom_op("t::fails", is_subgraph_boundary=True)
    def fails(x: Tensor) -> Tensor:
        raise ZeroDivisionError

    @magi_compile
    def fn(x):
        with torch.no_grad(), torch.autocast("cpu"):
            return fails(x + 1) + 1

    with pytest.raises(ZeroDivisionError):
        fn(X)
    assert torch.is_grad_enabled() and not torch.is_autocast_enabled("cpu") and explain(fn).traces == 1


def good(x: Tensor, n: int) -> Tensor:
    return x * n


def unannotated(x, n: int) -> Tensor: ...
def no_return(x: Tensor): ...
def takes_dict(x: Tensor, options: dict) -> Tensor: ...
def variadic(*x: Tensor) -> Tensor: ...
def keyword_tensor(x: Tensor, *, y: Tensor) -> Tensor: ...
def two_outputs(x: Tensor) -> tuple[Tensor, Tensor]: ...
def unresolved(x: Missing) -> Tensor: ...  # noqa: F821


@pytest.mark.parametrize(
    "fn, options, message",
    [
        *((good, {"name": name}, "namespace::op") for name in ("op", "a::b::c", "a::", "a b::c", "a::b.c", "a::if", 3)),
        (good, {"name": "aten::add"}, "already an op"),
        (good, {"mutates_args": ["y"]}, "mutates_args.*'y'.*tensor parameters are: x"),
        (good, {"mutates_args": ["n"]}, "'n', which is not a tensor parameter"),
        (good, {"infer_output_meta_fn": ["y"]}, "infer_output_meta_fn.*'y'.*are: x"),
        (good, {"infer_output_meta_fn": ["x", "x"]}, "1 outputs but 2"),
        (good, {"infer_output_meta_fn": 3}, "list of parameter names"),
        (good, {"setup_context_fn": print}, "no backward_fn"),
        (good, {"mutates_args": ["x"], "backward_fn": print}, "cannot have a backward_fn"),
        (unannotated, {}, "Annotate every parameter"),
        (no_return, {}, "Annotate every parameter"),
        (takes_dict, {}, "options"),
        (variadic, {}, "cannot be an op's"),
        (keyword_tensor, {}, "keyword-only tensor"),
        (two_outputs, {}, "2 outputs but 1"),
        (unresolved, {}, "Missing"),
        (len, {}, "takes a function"),
    ],
)
def test_bad_declarations_leave_the_old_op_alone(fn, options, message):
    op = magi_register_custom_op("t::kept")(good)
    with pytest.raises(MagiError, match=message):
        magi_register_custom_op(**{"name": "t::kept", **options})(fn)
    close(op(X, 2), X * 2)


@pytest.mark.parametrize("where", ["around the call", "inside the call"])
def test_autocast_applies_inside_a_kernel(where, inductor):
    @magi_register_custom_op("t::squared")
    def squared(x: Tensor) -> Tensor:
        return (x @ x).float()

    def function(x):
        with torch.autocast("cpu", enabled=where == "inside the call" or torch.is_autocast_enabled("cpu")):
            return squared(x + 1)

    compiled, x = magi_compile(function), torch.randn(4, 4)
    with torch.autocast("cpu", enabled=where == "around the call"):
        assert torch.equal(compiled(x), function(x))
    compiled_only(compiled)
