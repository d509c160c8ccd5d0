"""Lowering: the plans of real wrappers from each torch, which `tests/store_wrappers.py` stores, and the fallbacks."""

import json
import math
import textwrap
from collections import defaultdict
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from support import close, compiled_only, settings
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from magi_compiler import magi_compile
from magi_compiler._torch import generated
from magi_compiler._torch.cuda_launch import ALIGNS, GpuWork, KernelCandidates
from magi_compiler._torch.inductor.buffer_layouts import BufferLayout
from magi_compiler._torch.inductor.codegen import Wrapper
from magi_compiler.backends.inductor import printer
from magi_compiler.backends.inductor.lower import statements
from magi_compiler.backends.inductor.lower.pipeline import lower
from magi_compiler.backends.inductor.lowered import LoweredGraph
from magi_compiler.kernels.autotune import Tuner
from magi_compiler.kernels.sites import site_class
from magi_compiler.passes.site_ops import site_op
from magi_compiler.runtime import plan, plan_runner

FOLDER = Path(__file__).with_name("wrappers")
LIBRARY_KINDS = ("matmul", "attention_forward", "attention_backward")
SIZE = 24  # of every dynamic dim
each_wrapper = pytest.mark.parametrize("name", sorted(path.stem for path in FOLDER.iterdir()))
needs_runner = pytest.mark.skipif(plan_runner.native_runner() is None, reason="the native runner was not built")


def stored(name):
    first, source = (FOLDER / f"{name}.txt").read_text().split("\n", 1)
    facts = json.loads(first)
    layouts = {
        buffer: BufferLayout(*row) if isinstance(row[0], str) else [BufferLayout(*each) for each in row]
        for buffer, row in facts["layouts"].items()
    }
    gpu = facts["gpu"] and GpuWork(*facts["gpu"][:3], dict.fromkeys(facts["gpu"][3], KernelCandidates([], [])))
    constants = {each: example(layouts[each], "cpu") for each in facts["constants"]}
    return Wrapper(source, name, name.endswith("backward"), constants, layouts, gpu)


def example(layout, device="meta"):
    sizes, strides = (eval(each, {}, defaultdict(lambda: SIZE, max=max, math=math)) for each in layout[1:])
    return torch.empty_strided(sizes, strides, dtype=getattr(torch, layout.dtype), device=device)


def lowered(wrapper):
    """The wrapper's graph, as it comes back from the cache."""
    return LoweredGraph.from_json(json.loads(json.dumps(lower(wrapper, lambda *_: "key", LIBRARY_KINDS, {}))))


class Trace(TorchDispatchMode):
    """Runs a wrapper or its printed plan on meta tensors, and notes the memory that each kernel and op is given."""

    def __init__(self, wrapper):
        super().__init__()
        self.wrapper, self.events, self.views, self.storages = wrapper, [], 0, {}

    def place(self, tensor):
        storage = tensor.untyped_storage()
        return self.storages.setdefault(storage, len(self.storages)), storage.nbytes(), tensor.storage_offset()

    def describe(self, values):
        return tree_map_only(torch.Tensor, lambda each: (self.place(each), each.shape, each.stride()), values)

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op is not torch.ops.aten.empty_strided.default and op is not torch.ops.aten.empty_like.default:
            self.events.append((op, self.describe((args, kwargs))))
        return op(*args, **(kwargs or {}))

    def launch(self, name, *args, stream=None):
        self.events.append((name, tree_map_only(torch.Tensor, self.place, args)))

    def view(self, *args):
        self.views += 1
        return generated.reinterpret_tensor(*args)

    def run(self, source, sites):
        wrapper, parsed = self.wrapper, statements.parse(self.wrapper.source, False)
        cuda = SimpleNamespace(_DeviceGuard=nullcontext, set_device=id)

        def allocate(sizes, strides, dtype):
            return torch.empty_strided(sizes, strides, dtype=dtype, device="meta")

        scope = {
            **generated.WRAPPER_NAMES,
            **dict.fromkeys([*generated.LAYOUT_CHECKS, generated.GROUPED_LAYOUT_CHECK], lambda *args: None),
            **dict.fromkeys(printer.ALLOCATORS.values(), allocate),
            **{name: example(wrapper.layouts[name]) for name in wrapper.constants},
            **{name: partial(self.launch, name) for name in parsed.kernels},
            **{name: SimpleNamespace(run=partial(self.launch, name)) for name in getattr(wrapper.gpu, "kernels", ())},
            **{"torch": SimpleNamespace(**{**vars(torch), "cuda": cuda}), "device_index": 0, "get_raw_stream": id},
            **{"reinterpret_tensor": self.view, **dict.fromkeys(ALIGNS, lambda tensor: tensor), **sites},
            "cached_view": lambda number, *args: generated.reinterpret_tensor(*args),
        }
        exec(source, scope)
        args = [example(wrapper.layouts[name]) if name in wrapper.layouts else SIZE for name in parsed.inputs]
        self.describe(args)
        with self:
            outputs = scope["run"](args)
        assert args == []
        return self.events, self.describe(outputs)


def function_of(kind, options):
    """What a site computes: the op that a pass asked for, or a library's call, which the site makes under a mode."""
    if kind not in LIBRARY_KINDS:
        return partial(lambda op, *operands: op(*operands, options), site_op(kind))
    return site_class(kind)(options, {}, Tuner(None, None)).run


@each_wrapper
def test_a_printed_plan_does_what_the_wrapper_does_with_fewer_views(name):
    wrapper = stored(name)
    graph, original, printed = lowered(wrapper), Trace(wrapper), Trace(wrapper)
    sites = {name: function_of(*site) for name, site in graph.sites.items()}
    call = textwrap.dedent(wrapper.source[wrapper.source.index("    def call(") :])
    expected = original.run(call.replace("call(self, ", "run("), {})
    assert printed.run(printer.source(graph), sites) == expected and len(expected[0]) > 5
    assert printed.views < original.views if wrapper.gpu else printed.views <= original.views


# What may be left to Python, by device and direction. The convolution is a grouped one, which only libraries have.
CPU = {"extern_kernels.convolution"}
CUDA = {*CPU, "extern_kernels.mm", "extern_kernels.addmm"}
BACKWARD = {"assert_size_stride", "assert_size_stride_grouped", "torch.ops.aten.convolution_backward.default"}


@each_wrapper
def test_only_library_calls_are_left_to_python(name):
    graph = lowered(stored(name))
    in_python = [step.callee for step in graph.plan.steps if step.kind == plan.PYTHON]
    allowed = (CUDA if graph.gpu else CPU) | (BACKWARD if graph.is_backward else set())
    others = [callee for callee in in_python if callee not in allowed]
    assert others == [] if graph.gpu is None else len(others) == 1 and "_scaled_dot_product" in others[0]
    assert graph.obstacle == "" and sum(callee.startswith("assert") for callee in in_python) == graph.is_backward


@pytest.mark.parametrize(
    ("line", "reason"),
    [
        ("y = subgraph_0([x])", "uses subgraph_0"),
        ("y = torch.ops.prims.fma.default(x, x, x)", "uses torch.ops.prims"),
        ("y = extern_kernels.bias_addmm(x, x, x)", "uses extern_kernels.bias_addmm"),
        ("y = torch.cuda.current_stream()", "uses torch.cuda.current_stream"),
        ("y = empty_strided((), (), device='cuda:1')", "uses 'cuda:1'"),
        ("if x.item(): y = x", "has control flow"),
        ("while x.item(): pass", "has a `while` statement"),
    ],
)
def test_what_a_plan_cannot_express_is_named(line, reason):
    with pytest.raises(statements.Unplannable, match=reason):
        lowered(Wrapper(f"def call(args):\n    x, = args\n    args.clear()\n    {line}\n    return (x,)"))


def test_a_python_step_keeps_its_strings():
    text = "{0[0]} \1 x"
    source = f"def call(args):\n    x, = args\n    args.clear()\n    y = max([x, {text!r}])\n    return (y,)"
    exec(printer.source(lowered(Wrapper(source))), scope := {})
    assert scope["run"]([""]) == (text,)


def test_views_are_made_in_order_around_an_op_that_changes_a_layout():
    lines = [
        "x, y = args",
        "args.clear()",
        "old = reinterpret_tensor(x, (2,), (1,), 1)",
        "aten.set_.source_Tensor(x, y)",
    ]
    source = "\n    ".join(["def call(args):", *lines, "return (old, reinterpret_tensor(x, (2,), (1,), 1))"])
    graph = lowered(Wrapper(source, layouts=dict.fromkeys("xy", BufferLayout("int64", "(3,)", "(1,)"))))
    exec(printer.source(graph), scope := dict(generated.WRAPPER_NAMES))
    found = scope["run"]([torch.arange(3), torch.arange(3, 6)])
    assert [each.tolist() for each in found] == [[1, 2], [4, 5]] and "aten.set_" in graph.obstacle


def with_a_product(x, weight):
    return torch.bmm((y := (x @ weight).sin())[None], y.t()[None])


def with_a_size_from_data(x, weight):
    return (x[x[:, 0] > 0] @ weight).sin()


def with_a_write(x, weight):
    return x.add_(x.detach().sin() @ weight)


@needs_runner
@pytest.mark.parametrize(
    ("function", "chosen", "form", "why", "step"),
    [
        (with_a_product, {}, "native runner", "", "extern_kernels.bmm"),
        (with_a_product, {"pass_config": {"native_runner": False}}, "Python", "native_runner is off", "kernels.bmm"),
        (with_a_product, {"backend": "eager"}, "op by op", "the backend is 'eager'", ""),
        (with_a_size_from_data, {}, "Python", "not integer arithmetic", "matmul site"),
        (with_a_write, {}, "torch's loader", "it changes an input", "assert_size_stride"),
    ],
)
def test_each_form_trains_as_eager_and_the_report_explains_it(function, chosen, form, why, step, inductor):
    compiled, found = magi_compile(function, config_patch=settings(**chosen)), []
    leaves = [(torch.randn(96, 64) / 4).requires_grad_(), (torch.randn(64, 64) / 4).requires_grad_()]
    for each in (compiled, function):
        result = each(leaves[0].clone(), leaves[1])
        found.append((result, torch.autograd.grad(result.cos().sum(), leaves)))
    close(*found, atol=1e-3)
    report = compiled_only(compiled)
    piece = report.variants[0].pieces[-1]
    assert piece.form == form and why in piece.why and bool(why) == bool(piece.why)
    assert step in " ".join(piece.python_steps) and "extern_kernels.mm" not in piece.python_steps
    assert bool(report.kernels) == (form != "op by op")  # a call site has chosen its kernel
    assert all(each in str(report) for each in (f"{piece.number}: {form}", why, step))
