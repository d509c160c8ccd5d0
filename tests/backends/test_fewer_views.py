"""The plan of a wrapper for a GPU, printed as Python, on programs like Inductor's that run on the CPU."""

import random
from contextlib import nullcontext
from types import SimpleNamespace

import pytest
import torch

from magi_compiler._torch import generated
from magi_compiler._torch.cuda_launch import GpuWork, KernelCandidates
from magi_compiler._torch.inductor.buffer_layouts import BufferLayout
from magi_compiler._torch.inductor.codegen import Wrapper
from magi_compiler.backends.inductor import printer
from magi_compiler.backends.inductor.lower.pipeline import lower

# Sizes, strides and offset within a buffer of 4 * n elements. The last ones cover only a part, or none if m is 0.
LAYOUTS = [
    ("(n, 4)", "(4, 1)", 0),
    ("(4, n)", "(1, 4)", 0),
    ("(2 * n, 2)", "(2, 1)", 0),
    ("(2, n * 2)", "(2 * n, 1)", 0),
    ("(n, 2)", "(4, 1)", 0),
    ("(n, 2)", "(4, 1)", 2),
    ("(n, 4)", "(0, 1)", 0),
    ("(m, 4)", "(4, 1)", 0),
]
WHOLE = LAYOUTS[:4]
INPUTS = {"a": BufferLayout("float32", "(n, 4)", "(4, 1)"), "b": BufferLayout("float32", "(2, 2 * n)", "(2 * n, 1)")}


def wrapper(lines, returned=()):
    lines = ["a, b, n, m = args", "args.clear()", *lines, f"return ({''.join(f'{name}, ' for name in returned)})"]
    return "\n    ".join(["def call(args):", *lines])


def program(rng):
    """Each live name stands for a whole buffer."""
    lines, live, returned = [], ["a", "b"], []

    def view(name, layouts):
        return "reinterpret_tensor({}, {}, {}, {})".format(name, *rng.choice(layouts))

    for number in range(rng.randrange(4, 16)):
        name, other = f"buf{number}", rng.choice(live)
        kind = rng.choice(["allocate", "view", "reuse", "alias", "part", "launch", "op", "return", *["product"] * 4])
        if kind == "allocate":
            lines.append("{} = empty_strided_cuda({}, {}, torch.float32)".format(name, *rng.choice(WHOLE)))
        elif kind in ("view", "reuse", "alias"):
            lines.append(f"{name} = {other if kind == 'alias' else view(other, WHOLE)}")
            if kind == "reuse" and other not in returned:
                lines.append(f"del {live.pop(live.index(other))}")
        elif kind == "part":
            lines += [f"{name} = {view(other, LAYOUTS[4:6])}", f"kernel.run({name}, 2, stream=0)"]
        elif kind == "launch":
            lines.append(f"kernel.run({other}, 4 * n, stream=0)")
        elif kind == "op":
            lines.append(f"aten.op({other})")
        elif kind == "return":
            returned.append(other)
        else:
            operands = (
                rng.choice([each, *[view(each, LAYOUTS[:2])] * 2, view(each, LAYOUTS)]) for each in (other, live[0])
            )
            lines += ["extern_kernels.mm({}, out={})".format(*operands)] * rng.choice([1, 2])
        live += [name] * (kind in ("allocate", "view", "reuse", "alias"))
    return wrapper(lines, returned)


def run(source, n, m):
    """What the products, the ops and the caller saw, and how many views were made."""
    seen, views = [], []

    def look(*tensors):
        seen.extend((each.shape, each.stride(), each.tolist()) for each in tensors)

    def launch(tensor, count, stream):
        """As the tuner does, it takes the tensor's own extent for all that a kernel may touch."""
        seen.append((tensor.numel(), tensor.storage_offset()))
        tensor.as_strided((count,), (1,)).mul_(2).add_(len(seen))

    def allocate(sizes, strides, dtype):
        return torch.arange(4.0 * n).as_strided(sizes, strides)

    def view(*args):
        views.append(1)
        return generated.reinterpret_tensor(*args)

    cuda = SimpleNamespace(_DeviceGuard=nullcontext, set_device=id)
    scope = {
        **{"torch": SimpleNamespace(float32=torch.float32, cuda=cuda), "device_index": 0, "get_raw_stream": id},
        **{"empty_strided_cuda": allocate, "reinterpret_tensor": view, "aten": SimpleNamespace(op=look)},
        "extern_kernels": SimpleNamespace(mm=lambda operand, out: look(operand, out)),
        "kernel": SimpleNamespace(run=launch),
    }
    exec(source, scope)
    look(*(scope.get("call") or scope["run"])([torch.arange(4.0 * n).view(n, 4), torch.ones(2, 2 * n), n, m]))
    return seen, len(views)


def rewritten(source):
    gpu = GpuWork(0, [], [], {"kernel": KernelCandidates([], [])})
    return printer.source(lower(Wrapper(source, layouts=INPUTS, gpu=gpu), None, (), {}))


def test_random_programs_see_the_same_tensors():
    spared = 0
    for seed in range(400):
        source = program(random.Random(seed))
        for n, m in ((3, 0), (1, 1)):
            (expected, before), (found, after) = run(source, n, m), run(rewritten(source), n, m)
            assert found == expected and after <= before, source
            spared += before - after
    assert spared


TALL, WIDE = "(2 * n, 2), (2, 1)", "(n, 4), (4, 1)"
PRODUCT = f"extern_kernels.mm(reinterpret_tensor(x, {TALL}, 0), out=b)"
ALLOCATION, LAUNCH = f"empty_strided_cuda({WIDE}, torch.float32)", "kernel.run(x, 4 * n, stream=0)"


@pytest.mark.parametrize(
    ("lines", "views"),
    [
        ([f"x = {ALLOCATION}", LAUNCH, PRODUCT, PRODUCT], 0),
        ([f"y = {ALLOCATION}", f"x = reinterpret_tensor(y, {TALL}, 0)", LAUNCH], 0),
        ([f"x = reinterpret_tensor(a, {WIDE}, 0)", LAUNCH, PRODUCT, PRODUCT], 1),
        (["x = a", PRODUCT, PRODUCT, PRODUCT], 1),
        (["x = a", f"extern_kernels.mm(b, out=reinterpret_tensor(x, {TALL}, 0))", PRODUCT], 1),
        ([f"x = {ALLOCATION}", PRODUCT, "aten.op(x)", PRODUCT], 1),
    ],
)
def test_views_that_are_left(lines, views):
    source = wrapper(lines)
    assert run(rewritten(source), 3, 0) == (run(source, 3, 0)[0], views)
