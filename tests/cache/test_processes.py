"""Two processes on one cache and one tag: what must hit, and what must not."""

import os
import shutil
from unittest.mock import Mock

import pytest
import torch
from support import Stack, close, compiled_and_eager, compiled_only, is_hit, settings, unstored

from magi_compiler import cpu, explain, magi_compile
from magi_compiler.cache import keys

X = torch.randn(4, 8)

LIBRARY = """
    GAIN = float(os.environ.get("GAIN", 2))
    OFFSET = 1

    def setup(ctx, inputs, output):
        ctx.save_for_backward(inputs[0])

    def slope(x):
        return x.cos() * 1

    @magi_register_custom_op(
        "lib::wave", infer_output_meta_fn=lambda x: x.new_empty(x.shape), setup_context_fn=setup,
        backward_fn=lambda ctx, grad: grad * slope(ctx.saved_tensors[0]), is_subgraph_boundary="CUT" in os.environ,
    )
    def wave(x: Tensor) -> Tensor:
        return x.sin()

    class Shift:
        def apply(self, x):
            return x + 1

    class Layer(nn.Module):
        def __init__(self, width, power):
            super().__init__()
            self.linear, self.power, self.names = nn.Linear(width, width), power, {"a", "b", "c"}

        def forward(self, x):
            return Shift().apply(wave(self.linear(x)) ** self.power * GAIN + OFFSET + ("a" in self.names))

    @magi_compile(model_tag="org/model")
    class Model(nn.Module):
        def __init__(self, width=4, power=2):
            super().__init__()
            self.layers = nn.Sequential(Layer(width, power), Layer(width, power))

        def forward(self, x: Tensor):
            return self.layers(x) - 1
"""

MAIN = """
    import library
    exec(os.environ.get("PREPARE", ""))
    model = library.Model(**eval(os.environ.get("OPTIONS", "{}"))).to(eval(os.environ.get("DTYPE", "torch.float32")))
    weight = model.layers[0].linear.weight
    for rows in eval(os.environ.get("ROWS", "[3]")):
        x = torch.randn(rows, weight.shape[0], dtype=weight.dtype)
        found, expected = model(x), model.forward.original(x)
        same(found, expected)
        same(*(torch.autograd.grad(each.sum(), weight)[0] for each in (found, expected)))
    emit(model)
"""


@pytest.fixture
def app(project):
    project.write("library.py", LIBRARY)
    project.write("main.py", MAIN)
    return project


def edit(path, old, new):
    """Change a file without changing its size or its time."""
    status, text = path.stat(), path.read_text()
    assert old in text and len(old) == len(new)
    path.write_text(text.replace(old, new))
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


def run_all(app, cases):
    """Two at a time."""
    items, found = list(cases.items()), {}
    for start in range(0, len(items), 2):
        started = [(name, app.start(**variables)) for name, variables in items[start : start + 2]]
        found.update({name: app.finish(process) for name, process in started})
    return found


def test_what_must_hit(app, tmp_path):
    assert app.run(ROWS=[1, 3], PYTHONHASHSEED=1)["traces"] == 2
    assert is_hit(app.run(ROWS=[9, 1], SEED=5, PYTHONHASHSEED=2, HOME=tmp_path, cwd=tmp_path))
    moved = shutil.move(app.folder, tmp_path / "another checkout")
    (moved / "library.py").write_text("# A comment moves every line.\n" + (moved / "library.py").read_text())
    assert is_hit(app.run(moved / "main.py", cwd=moved))


@pytest.mark.slow
def test_changed_values_miss(app):
    app.run()
    cases = {
        "self.layers.0.power: 2 -> 3": {"OPTIONS": {"power": 3}},
        "x.shape: (*, 4) -> (3, 5)": {"OPTIONS": {"width": 5}},
        "x.dtype: float32 -> float64": {"DTYPE": "torch.float64"},
        "library.GAIN: 2.0 -> 3.0": {"GAIN": 3},
        "library.OFFSET: 1 -> 2": {"PREPARE": "library.OFFSET = 2"},
        "lib::wave": {"CUT": 1},
    }
    for reason, found in run_all(app, cases).items():
        assert found["traces"] == 1 and reason in found["reasons"][0]


@pytest.mark.parametrize(
    "old, new, reason",
    [
        ("(x) - 1", "(x) - 2", "forward.__code__"),
        ("return x + 1", "return x - 1", "apply.__code__"),
        ("x.cos() * 1", "x.cos() * 2", "lib::wave"),
        ("x.new_empty(x.shape)", "x.new_zeros(x.shape)", "lib::wave"),
    ],
)
def test_edited_source_misses(app, old, new, reason):
    app.run()
    edit(app.folder / "library.py", old, new)
    assert reason in app.run()["reasons"][0]


def test_an_edited_backward_reaches_the_compiled_piece(app):
    app.run(MAGI_COMPILE_BACKEND="inductor")
    edit(app.folder / "library.py", "x.cos() * 1", "x.cos() * 2")
    assert app.run(MAGI_COMPILE_BACKEND="inductor")["piece_compiles"] > 0


def test_a_file_edited_after_import(app):
    rewrite = "text = open('library.py').read(); open('library.py', 'w').write(text.replace('x + 1', 'x - 1'))"
    app.run(PREPARE=rewrite)
    assert app.run()["traces"] == 1
    edit(app.folder / "library.py", "x - 1", "x + 1")
    assert is_hit(app.run())


SNIPPET = """
def make():
    class Local(nn.Module):
        def forward(self, x):
            return helper(x) + {0}
    return Local()
def helper(x):
    return x * {1}
model = magi_compile(make())
same(model(torch.ones(2)), torch.ones(2) * {1} + {0})
emit(model)
"""


@pytest.mark.parametrize("style", ["command", "cell"])
def test_code_with_no_file(project, style):
    def run(*values):
        project.write("cell.txt", SNIPPET.format(*values))
        source = (project.folder / "cell.txt").read_text()
        cell = f"import os; exec(compile({source!r}, f'<cell-{{os.getpid()}}>', 'exec'))"
        return project.run("-c", source if style == "command" else cell)

    assert run(1, 2)["traces"] == 1
    assert is_hit(run(1, 2))
    assert run(1, 3)["traces"] == 1


def test_a_module_that_forward_imports(project):
    project.write("late.py", "def twice(x): return x * 2")
    project.write(
        "main.py",
        """
        @magi_compile
        def fn(x):
            import late
            return late.twice(x)
        same(fn(torch.ones(2)), fn.original(torch.ones(2)))
        emit(fn)
        """,
    )
    project.run()
    assert is_hit(project.run())
    edit(project.folder / "late.py", "x * 2", "x * 3")
    assert project.run()["traces"] == 1


def restarted(**options):
    model, eager = compiled_and_eager(Stack().requires_grad_(False), **options)
    close(model(X), eager(X))
    return compiled_only(model)


@pytest.mark.parametrize("ingredient", ["magi_compiler", "Python", "platform", "CPU features"])
def test_another_machine_is_an_explained_miss(ingredient, monkeypatch):
    restarted()
    monkeypatch.setitem(keys.machine_ingredients(), ingredient, "other")
    report = restarted()
    assert report.piece_compiles == 2 and report.reasons[0].startswith(f"{ingredient}: ")


def test_macs_with_one_chip_are_alike(monkeypatch):
    def features(host, chip):
        with monkeypatch.context() as patch:
            patch.setattr(cpu, "_listed", list)
            patch.setattr(cpu, "sys", Mock(platform="darwin"))
            patch.setattr(cpu.platform, "node", lambda: host)
            patch.setattr(cpu.subprocess, "check_output", Mock(side_effect=[chip]))
            return cpu._of_another_architecture()

    assert features("one", "Apple M2\n") == features("other", "Apple M2\n") != features("one", "Apple M1\n")
    assert features("one", PermissionError) != features("other", PermissionError)


def test_another_torch_is_an_explained_miss(monkeypatch):
    restarted()
    monkeypatch.setattr(torch.version, "git_version", "0123456789")
    report = restarted()
    assert report.piece_compiles == 2 and report.reasons[0].startswith("torch: ")


def test_another_gpu_is_a_miss(monkeypatch):
    from magi_compiler._torch import state
    from magi_compiler.guards import bind
    from magi_compiler.guards.steps import Gpu, Guards

    stored = Guards(["f"], [Gpu(0, "A100 sm_80")], [])
    monkeypatch.setattr(state, "describe_gpu", lambda index: "H100 sm_90")
    with pytest.raises(bind.Mismatch, match="GPU 0: A100 sm_80 -> H100 sm_90"):
        bind.bind(stored, [None], {})


@pytest.mark.parametrize(
    "values, is_keyed",
    [
        ({"split_repeated_layers": False}, True),
        ({"splitting_ops": ["aten::tanh"]}, True),
        ({"inductor_options": {"unroll_reductions_threshold": 2}}, True),
        ({"enable_inductor_coordinate_descent_tuning": True}, True),
        ({"max_variants": 3, "cache_max_bytes": 2**30, "aot": False, "trust_shared_cache": True}, False),
    ],
)
def test_our_settings(values, is_keyed):
    restarted()
    report = restarted(config_patch=settings(**values))
    assert report.traces == is_keyed and all(next(iter(values)) in reason for reason in report.reasons)


def test_inductors_settings(monkeypatch):
    from torch._inductor import config

    restarted()
    with config.patch({"cpp.enable_unsafe_math_opt_flag": True}):
        assert "enable_unsafe_math_opt_flag: unset -> True" in restarted().reasons[0]
    with config.patch(compile_threads=7):
        assert restarted().traces == 0
    monkeypatch.setenv("TORCHINDUCTOR_MAX_AUTOTUNE", "1")
    assert "TORCHINDUCTOR_MAX_AUTOTUNE" in restarted().reasons[0]


@unstored
def test_an_op_whose_traced_code_is_out_of_reach_is_not_stored():
    library = torch.library.Library("hidden", "FRAGMENT")
    library.define("twice(Tensor x) -> Tensor")
    library.impl("twice", lambda x: x * 2, "CompositeImplicitAutograd")
    fn = magi_compile(lambda x: torch.ops.hidden.twice(x) + 1)
    close(fn(X), X * 2 + 1)
    assert "hidden::twice" in explain(fn).notes[0]
