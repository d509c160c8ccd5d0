"""Models, ops and helpers that the tests share."""

import copy
import dataclasses
import json
import os
import shutil
import socket
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest
import torch
from torch import Tensor, nn

from magi_compiler import explain, magi_compile, magi_register_custom_op

TESTS = Path(__file__).parent
ROOT = TESTS.parent

# For a test whose program cannot be stored. Any other warning of ours is still an error.
unstored = pytest.mark.filterwarnings("ignore:A program of .* is kept in memory only")
needs_stand_in = pytest.mark.skipif("cuda_stand_in" not in sys.modules, reason="needs the stand-in for CUDA")


def settings(**values):
    def patch(config):
        for name, value in values.items():
            setattr(config, name, value)
        return config

    return patch


def close(actual, expected, **tolerances):
    torch.testing.assert_close(actual, expected, **{"rtol": 1e-4, "atol": 1e-5, "equal_nan": True, **tolerances})


def compiled_only(target, **counts):
    """The report of a target that has run, and never eagerly."""
    report = explain(target)
    assert report.eager_calls == 0, report
    assert report.unique_pieces > 0, report
    assert not [note for note in report.notes if "op by op" in note], report
    assert {name: getattr(report, name) for name in counts} == counts, report
    return report


def agrees(fn, *args, **kwargs):
    """Call a decorated function and its original on separate copies, and compare results and arguments."""
    eager_args, eager_kwargs = copy.deepcopy((args, kwargs))
    torch.manual_seed(1)
    expected = fn.original(*eager_args, **eager_kwargs)
    torch.manual_seed(1)
    actual = fn(*args, **kwargs)
    close(actual, expected)
    for mine, theirs in zip(args, eager_args, strict=True):
        if isinstance(mine, Tensor):
            close(mine, theirs)
    return actual


def compiled_and_eager(model, **options):
    """A compiled model and an eager copy."""
    eager = copy.deepcopy(model)
    return magi_compile(model, **options), eager


def gradients(model, *args):
    model.zero_grad()
    torch.manual_seed(1)
    output = model(*args)
    output.square().sum().backward()
    return output, [parameter.grad for parameter in model.parameters()]


def _save_input(ctx, inputs, output):
    ctx.save_for_backward(inputs[0])


@magi_register_custom_op(
    "support::wave",
    is_subgraph_boundary=True,
    is_repeatable=True,
    setup_context_fn=_save_input,
    backward_fn=lambda ctx, grad: grad * ctx.saved_tensors[0].cos(),
)
def wave(x: Tensor) -> Tensor:
    return x.sin()


class Block(nn.Module):
    def __init__(self, width=8, boundary=False):
        super().__init__()
        self.linear = nn.Linear(width, width)
        self.scale = 0.5
        self.boundary = boundary

    def forward(self, x: Tensor):
        h = self.linear(x).tanh()
        return x + self.scale * (wave(h) if self.boundary else h)


class Stack(nn.Module):
    def __init__(self, depth=3, width=8, boundary=False):
        super().__init__()
        self.layers = nn.ModuleList(Block(width, boundary) for _ in range(depth))
        self.head = nn.Linear(width, 2)

    def forward(self, x: Tensor):
        for layer in self.layers:
            x = layer(x)
        return self.head(x)


class Project:
    """A folder of scripts, run in child processes. A script prints its findings with `emit(target, ...)`."""

    PRELUDE = """\
        import json, os, sys, torch
        from torch import Tensor, nn
        from magi_compiler import explain, get_compile_config, magi_compile, magi_register_custom_op

        def emit(target, **more):
            print(json.dumps({**explain(target).to_dict(), **more}))

        def same(actual, expected):
            assert torch.allclose(actual, expected, rtol=1e-4, atol=1e-5), (actual, expected)

        torch.manual_seed(int(os.environ.get("SEED", 0)))
    """

    def __init__(self, folder):
        self.folder = Path(folder)
        self.folder.mkdir(parents=True, exist_ok=True)

    def write(self, name, source):
        (self.folder / name).write_text(textwrap.dedent(self.PRELUDE) + textwrap.dedent(source))

    def start(self, *arguments, cwd=None, **variables):
        environment = {**os.environ, "PYTHONDONTWRITEBYTECODE": "1", **{k: str(v) for k, v in variables.items()}}
        command = [sys.executable, *(map(str, arguments or [self.folder / "main.py"]))]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        return subprocess.Popen(command, cwd=cwd or self.folder, env=environment, **pipes)

    def finish(self, process):
        output, errors = process.communicate(timeout=900)
        assert process.returncode == 0, errors
        return {**json.loads(output.splitlines()[-1]), "stderr": errors}

    def run(self, *arguments, **options):
        return self.finish(self.start(*arguments, **options))


def is_hit(found):
    return (found["traces"], found["piece_compiles"], found["eager_calls"]) == (0, 0, 0) and found["cache_hits"] > 0


def assert_fully_planned(found, library_calls=()):
    """Check that each piece in a child's report runs in the native runner, with no steps in Python but these."""
    pieces = [piece for variant in found["variants"] for piece in variant["pieces"]]
    assert {piece["form"] for piece in pieces} == {"native runner"}, [piece["why"] for piece in pieces]
    assert {step for piece in pieces for step in piece["python_steps"]} <= set(library_calls)


def kept_bytes(model, *args):
    """What a forward keeps for backward, as saved-tensor hooks see it, apart from weights."""
    weights = {each.untyped_storage().data_ptr() for each in getattr(model, "parameters", list)()}
    kept = {}

    def pack(tensor):
        kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        output = model(*args)
    del output
    return sum(size for address, size in kept.items() if address not in weights)


def torchrun(script, *arguments, **variables):
    """Two ranks, on a free port of the loopback interface."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    launcher = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={port}"]
    environment = {**os.environ, "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo", **variables}
    command = [sys.executable, *launcher, script, *arguments]
    done = subprocess.run(list(map(str, command)), env=environment, capture_output=True, text=True, timeout=900)
    assert done.returncode == 0, "\n".join(line for line in done.stderr.splitlines() if "[rank" in line) or done.stderr
    return done.stdout


def run(*command, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def copy_of_source(folder):
    unwanted = shutil.ignore_patterns(".*", "*.so", "*.egg-info", "__pycache__", "build", "dist")
    return shutil.copytree(ROOT, folder / "source", ignore=unwanted)


def install(requirement, site, **variables):
    pip = [sys.executable, "-m", "pip", "install", "--no-deps", "--no-cache-dir"]
    run(*pip, "--target", site, requirement, env={**os.environ, **variables})
    options = {"cwd": site.parent, "env": {**os.environ, "PYTHONPATH": str(site)}}
    assert run(sys.executable, "-c", "import magi_compiler as m; print(m.__file__)", **options).startswith(str(site))
    return site


def require_programs(*names):
    if missing := [name for name in names if shutil.which(name) is None]:
        pytest.skip(f"needs {' and '.join(missing)}")


def kernel_libraries(operation, flags=(), compiler=None):
    """The libraries of the operation's kernels, built with these flags besides the usual ones."""
    from magi_compiler._torch.inductor import codegen
    from magi_compiler.backends.inductor.cpp import toolchain
    from magi_compiler.backends.inductor.load import binaries

    with codegen.settings({"cpp.cxx": (compiler,)} if compiler else {}, trust_cpu_flags=True):
        command = codegen.compiler_command()
    builds = toolchain.build_kernel_libraries(dataclasses.replace(command, flags=(*command.flags, *flags)), operation)
    return {name: binaries.kernel_library(build.result(), name) for name, build in builds.items()}
