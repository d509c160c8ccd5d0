"""What a warm start loads, caches that travel, and the settings for servers."""

import json
import logging
import os
import pty
import re
import shutil
import types
import zipfile
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from support import Stack, close, compiled_and_eager, compiled_only, is_hit, settings

from magi_compiler import MagiError, explain, magi_compile
from magi_compiler.backends.inductor.cpp import toolchain
from magi_compiler.cache import bundle
from magi_compiler.cli import main
from magi_compiler.diagnostics import progress
from magi_compiler.diagnostics.stats import Stats

X = torch.randn(4, 8)

SCRIPT = """
    started = []
    sys.addaudithook(lambda event, details: event in ("subprocess.Popen", "os.fork", "os.posix_spawn", "os.system")
                     and started.append(str(details[:2])))
    import dataclasses
    from magi_compiler.demo import dit

    @dataclasses.dataclass
    class Result:
        value: Tensor

    class Model(dit.DiT):
        def forward(self, x, condition):
            self.last = x.mean()
            return Result(super().forward(x, condition) + torch.tensor([1.0, 2.0] * 16))

    model = Model(3, 32, 2)
    training = "TRAIN" in os.environ
    if not training:
        model.use_attention(dit.register_attention())
    magi_compile(model, dynamic_arg_dims={"x": 1})
    with torch.set_grad_enabled(training):
        for tokens in (5, 9):
            inputs = model.example(2, tokens)
            found, expected = model(**inputs).value, model.forward.original(**inputs).value
            same(found, expected)
            if not training:  # this fails if the process's first compile has left a weak reference to the weight
                torch.utils.swap_tensors(weight := model.blocks[0].q.weight, nn.Parameter(weight * 2))
    if os.environ.get("TRAIN") == "backward":
        same(*(torch.autograd.grad(each.sum(), model.blocks[0].q.weight)[0] for each in (found, expected)))
    heavy = [name for name in ("torch._dynamo", "torch._inductor", "sympy") if name in sys.modules]
    emit(model, heavy=heavy, started=started)
"""


@pytest.fixture
def no_compiler(tmp_path):
    return {"MAGI_COMPILE_BACKEND": "inductor", "CXX": "/missing/g++", "PATH": tmp_path / "empty"}


def test_a_warm_start_from_a_moved_cache_loads_no_compiler(project, cache, tmp_path, no_compiler):
    project.write("main.py", SCRIPT)
    cold = project.run(MAGI_COMPILE_BACKEND="inductor")
    assert cold["piece_compiles"] == 4 and len(cold["heavy"]) == 3
    assert not [command for command in cold["started"] if "ctypes" in command], "instruction sets were probed"
    moved = shutil.move(cache, tmp_path / "an image" / "cache")
    assert not [path for path in moved.rglob("*") if path.is_file() and bytes(tmp_path) in path.read_bytes()]
    warm = project.run(MAGI_COMPILE_CACHE_ROOT_DIR=moved, HOME=tmp_path, USER="other", **no_compiler)
    assert is_hit(warm) and warm["heavy"] == warm["started"] == []


def test_training_restarts_with_no_compiler_even_if_backward_never_ran(project, no_compiler):
    project.write("main.py", SCRIPT)
    project.run(MAGI_COMPILE_BACKEND="inductor", TRAIN="forward")
    warm = project.run(TRAIN="backward", **no_compiler)
    assert is_hit(warm) and warm["heavy"] == warm["started"] == []


def test_kernels_load_where_temporary_files_cannot_hold_code(project):
    block = "import tempfile; tempfile.tempdir = os.environ.get('BLOCKED')\n    "
    project.write("main.py", f"\n    {block}{SCRIPT.lstrip()}".replace("dit.register_attention()", "dit.attention"))
    project.run(MAGI_COMPILE_BACKEND="inductor")
    assert is_hit(project.run(MAGI_COMPILE_BACKEND="inductor", BLOCKED="/missing"))


def start(model=None, **options):
    model, eager = compiled_and_eager((model or Stack()).requires_grad_(False), **options)
    close(model(X), eager(X))
    return compiled_only(model)


def test_after_an_edit_only_the_changed_pieces_compile(backend):
    assert start().piece_compiles == 2
    edited = Stack()
    edited.layers[1].scale = 2.0
    assert start(edited).piece_compiles == 1
    edited = Stack()
    edited.head = torch.nn.Linear(8, 5)
    assert start(edited).piece_compiles == 1
    assert start(Stack(depth=30)).piece_compiles == 0


def test_assert_cache_hit():
    strict = {"config_patch": settings(assert_cache_hit=True)}
    with pytest.raises(MagiError, match="nothing under the tag 'Stack'"):
        start(**strict)
    start(), start(Stack(depth=1))
    assert start(**strict).cache_hits == 1
    edited = Stack()
    edited.layers[2].scale = 2.0
    with pytest.raises(MagiError, match=r"nearest entry: self.layers.2.scale: 0.5 -> 2.0"):
        start(edited, **strict)
    assert explain(edited).traces == 0
    with pytest.raises(MagiError, match="split_repeated_layers: True -> False"):
        start(config_patch=settings(assert_cache_hit=True, split_repeated_layers=False))


def test_without_compile_on_miss_a_miss_is_eager_counted_and_logged(caplog):
    start()
    model, eager = compiled_and_eager(Stack().requires_grad_(False), config_patch=settings(compile_on_miss=False))
    for x in (X, X[:1], X[:3], X[:1]):
        close(model(x), eager(x))
    report = explain(model)
    assert (report.traces, report.cache_hits, report.eager_calls) == (0, 1, 2)
    assert "runs eagerly" in caplog.text and "x.size(0) is 1" in caplog.text
    magi_compile(Stack().requires_grad_(False))(X[:1])  # someone else warms the cache
    model(X[:1])
    assert (explain(model).cache_hits, explain(model).eager_calls) == (2, 2)


def test_progress_is_log_lines_off_a_terminal(monkeypatch, caplog, capsys):
    with caplog.at_level(logging.INFO, "magi_compiler"):
        monkeypatch.setattr(progress, "QUIET_SECONDS", 3600)
        start(model_tag="quick")
        assert "piece" not in caplog.text
        monkeypatch.setattr(progress, "QUIET_SECONDS", 0)
        monkeypatch.setattr(progress, "LOG_SECONDS", 0)
        start(Stack(width=8, depth=2), model_tag="slow")
    assert "slow: tracing (" in caplog.text and "slow: compiling piece 2 of 2 (" in caplog.text
    assert not capsys.readouterr().err


def with_breaks(x):
    for _ in range(2):
        x = x.sin()
        if x.sum() > 100:
            x = x * 2
        x = x.cos()
    return x + 1


@pytest.mark.parametrize("function, lines", [(lambda x: x + 1, ["compiling,", "ready"]), (with_breaks, ["compiling,"])])
def test_a_compile_logs_few_lines_however_many_parts_it_has(function, lines, monkeypatch, caplog):
    monkeypatch.setattr(progress, "QUIET_SECONDS", 0)
    monkeypatch.setattr(progress, "LOG_SECONDS", 3600)
    monkeypatch.setattr(progress, "PAUSE_SECONDS", 3600)
    with caplog.at_level(logging.INFO, "magi_compiler"):
        close(magi_compile(function, config_patch=settings(fullgraph=False))(X), function(X))
    assert [message.split()[1] for message in caplog.messages] == lines


def shown_on_a_terminal(monkeypatch, work):
    screen, terminal = pty.openpty()
    with open(terminal, "w") as stream, ThreadPoolExecutor() as pool:
        monkeypatch.setenv("TERM", "xterm")
        monkeypatch.setattr("sys.stderr", stream)
        shown = pool.submit(read_until, screen, b"$")
        try:
            work()
        finally:
            print("$", end="", file=stream, flush=True)
    os.close(screen)
    return shown.result()


def read_until(descriptor, last):
    text = b""
    while not text.endswith(last):
        text += os.read(descriptor, 2**16)
    return text[:-1].decode()


def test_progress_rewrites_one_line_below_the_cursor(monkeypatch):
    monkeypatch.setattr(progress, "QUIET_SECONDS", 0)
    shown = shown_on_a_terminal(monkeypatch, lambda: start(model_tag="a\x1b[2Jb"))
    assert "magi_compile a?[2Jb: compiling piece 1 of 2" in shown
    erase, make_room, draw_below = r"\x1b\[J", r"\x1bD\x1b\[A", r"\x1b7\x1bD\r[ -~]+\x1b8"
    assert re.fullmatch(f"({erase}{make_room}{draw_below})+{erase}", shown)


def test_many_short_compiles_in_a_row_show_progress(monkeypatch):
    now = [0.0]
    monkeypatch.setattr(progress, "time", types.SimpleNamespace(perf_counter=lambda: now[0]))
    monkeypatch.setattr(progress.Progress, "_latest", None)

    def compile_parts():
        for name, pause in (("first", 0), ("second", 0.1), ("later", 60)):
            now[0] += pause
            with progress.Progress("tag", Stats(), "first call", name) as shown:
                now[0] += 2
                shown.stage("tracing")

    lines = re.findall("magi_compile ([ -~]+)", shown_on_a_terminal(monkeypatch, compile_parts))
    assert set(lines) == {"tag: tracing (4 s), in second"}


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture
def exported(tmp_path, capsys):
    start(model_tag="org/first"), start(Stack(boundary=True), model_tag="second")
    assert main(["cache", "export", str(tmp_path / "all.magi"), "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["tags"] == ["org/first", "second"]
    return tmp_path / "all.magi"


def test_a_bundle_carries_all_tags_or_one(exported, tmp_path):
    one = tmp_path / "one.magi"
    assert main(["cache", "export", str(one), "--tag", "second"]) == 0
    for file, traces in [(exported, 0), (one, 1)]:
        there = settings(cache_root_dir=tmp_path / file.stem)
        start(Stack(depth=1), model_tag="second", config_patch=there)
        for _ in range(2):
            assert main(["cache", "import", str(file), "--cache-dir", str(tmp_path / file.stem)]) == 0
        assert start(Stack(boundary=True), model_tag="second", config_patch=there).traces == 0
        assert start(Stack(depth=1), model_tag="second", config_patch=there).traces == 0
        assert start(model_tag="org/first", config_patch=there).traces == traces


def rewritten(change):
    def rewrite(path):
        with zipfile.ZipFile(path) as archive:
            members = {name: archive.read(name) for name in archive.namelist()}
        index = json.loads(members.pop("index.json"))
        change(members, index, next(name for name in members if name.endswith(".piece")))
        with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
            for name, raw in {**members, "index.json": json.dumps({**index, "entries": list(members)})}.items():
                archive.writestr(name, raw)

    return rewrite


BAD_BUNDLES = {
    "is not a bundle": lambda path: path.write_bytes(path.read_bytes()[:-40]),
    "is damaged": lambda path: path.write_bytes(path.read_bytes()[:150] + b"12345" + path.read_bytes()[155:]),
    "cannot be read": lambda path: path.unlink(),
    "checksum": rewritten(lambda members, index, piece: members.update({piece: members[piece][:-1] + b"?"})),
    "lacks pieces/": rewritten(lambda members, index, piece: members.pop(piece)),
    "'../escape'": rewritten(lambda members, index, piece: members.update({"../escape": b""})),
    "'/tmp/escape'": rewritten(lambda members, index, piece: members.update({"/tmp/escape": b""})),
    "format version 2": rewritten(lambda members, index, piece: index.update(version=bundle.FORMAT_VERSION + 1)),
    "cache_max_bytes": rewritten(lambda members, index, piece: members.update({piece: bytes(2**21)})),
}


@pytest.mark.parametrize("message", BAD_BUNDLES)
def test_a_bad_bundle_changes_nothing(exported, message, tmp_path, capsys, monkeypatch):
    BAD_BUNDLES[message](exported)
    monkeypatch.setenv("MAGI_COMPILE_CACHE_MAX_BYTES", "1MiB")
    before = contents(tmp_path)
    assert main(["cache", "import", str(exported), "--cache-dir", str(tmp_path / "there")]) == 1
    assert message in capsys.readouterr().err and contents(tmp_path) == before


def test_export_explains_itself(exported, cache, tmp_path, capsys):
    assert main(["cache", "export", str(exported), "--tag", "secnod"]) == 1
    assert main(["cache", "export", str(exported), "--cache-dir", str(tmp_path / "none")]) == 1
    assert main(["cache", "export", str(tmp_path / "missing" / "file")]) == 1
    next(cache.glob("tags/second*/*.program")).write_bytes(b"")
    assert main(["cache", "export", str(exported)]) == 0
    errors = capsys.readouterr().err
    for text in ("Did you mean 'second'", "no whole program", "cannot be written", "Left out a program of 'second'"):
        assert text in errors


def test_the_cache_commands_import_no_torch(exported, project):
    source = f"""if True:
        import json, sys
        from magi_compiler.cli import main
        print(json.dumps({{"code": main(["cache", "import", {str(exported)!r}]), "torch": "torch" in sys.modules}}))"""
    assert project.run("-c", source) == {"code": 0, "torch": False, "stderr": ""}


@pytest.mark.parametrize("layer, expected", [(torch.nn.Linear(8, 8), [0]), (torch.nn.LayerNorm(8), [])])
def test_matrix_kernels_start_building_before_the_trace_of_a_linear_layer(layer, expected, inductor, monkeypatch):
    model, eager = compiled_and_eager(torch.nn.Sequential(layer, torch.nn.Tanh()))
    traces, original = [], toolchain.build_kernel_libraries
    monkeypatch.setattr(toolchain, "cores", lambda: 2)
    monkeypatch.setattr(
        toolchain, "build_kernel_libraries", lambda *given: traces.append(explain(model).traces) or original(*given)
    )
    with torch.no_grad():
        close(model(X), eager(X))
    assert traces[:1] == expected and compiled_only(model)
