"""The cache commands and the doctor."""

import json
import os
import subprocess
import sys
import zipfile
from unittest.mock import Mock

import pytest
import torch
from support import Stack

from magi_compiler import explain, machine, magi_compile
from magi_compiler.cache import layout, manifest
from magi_compiler.cache.entries import Entry
from magi_compiler.cache.store import Store
from magi_compiler.cli import cache as commands
from magi_compiler.cli import main

ODD = "org/\x1b[2Jmodel"


def traces(tag, width=8):
    model = magi_compile(Stack(width=width), model_tag=tag)
    model(torch.ones(3, width))
    return explain(model).traces


@pytest.fixture
def run(capsys):
    traces("one"), traces(ODD), traces("wide", 16)

    def run(*arguments, code=0):
        assert main(list(arguments)) == code
        printed = capsys.readouterr()
        return json.loads(printed.out) if "--json" in arguments else printed.out + printed.err

    return run


def test_a_tag_that_the_locale_cannot_print():
    traces("模型")
    variables = {**os.environ, "LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    listed = subprocess.check_output([sys.executable, "-m", "magi_compiler", "cache", "list"], env=variables)
    assert rb"\u6a21\u578b" in listed
    assert b"whole" in subprocess.check_output(
        [sys.executable, "-m", "magi_compiler", "cache", "show", "模型"], env=variables
    )


def test_list_and_show(run):
    assert [(row["tag"], row["programs"]) for row in run("cache", "list", "--json")["tags"]] == [
        ("one", 1),
        (ODD, 1),
        ("wide", 1),
    ]
    text = run("cache", "list")
    assert "\x1b" not in text and text.split()[:4] == ["tag", "programs", "pieces", "size"] and "3 tags" in text
    assert run("cache", "show", ODD, "--json")["programs"][0]["state"] == "whole"
    assert "x float32[*, 8]" in run("cache", "show", "one")
    assert "Did you mean 'wide'" in run("cache", "show", "wid", code=1)


def test_verify_and_prune(run, cache):
    assert "none damaged" in run("cache", "verify")
    piece = next(cache.glob("pieces/*/*"))
    piece.write_bytes(piece.read_bytes()[:-1])
    assert list(run("cache", "verify", "--json", code=1)["damaged"]) == [piece.relative_to(cache).as_posix()]
    assert run("cache", "prune", "--json")["entries"] == 1
    assert run("cache", "verify", "--json")["incomplete"]
    for path in cache.glob("tags/wide*/*"):
        os.utime(path, (1, 1))
    assert run("cache", "prune", "--older-than", "2 weeks", "--json")["entries"] == 2
    run("cache", "prune", "--max-bytes", "1kb")
    assert run("cache", "list", "--json")["bytes"] <= 1000


def test_clear_removes_only_what_we_wrote(run, cache, tmp_path):
    (tmp_path / "elsewhere").mkdir()
    outside = tmp_path / "elsewhere" / f"{'a' * 32}.piece"
    others = [cache / "notes.txt", cache / "pieces" / "mine.py", next(cache.glob("tags/one*")) / "keep", outside]
    for path in others:
        path.write_text("mine")
    (cache / "pieces" / ("b" * 32)).symlink_to(outside.parent)
    assert run("cache", "clear", "one", "--json")["entries"] == 2  # its pieces are shared
    assert traces(ODD) == 0
    assert (
        "no tag 'none'" in run("cache", "clear", "--tag", "wide", "--tag", "none", code=1) and traces("wide", 16) == 0
    )
    run("cache", "clear")
    assert run("cache", "list", "--json")["bytes"] == 0 and all(path.read_text() == "mine" for path in others)


def test_a_missing_folder_is_empty_and_a_file_is_an_error(run, tmp_path):
    assert run("cache", "list", "--cache-dir", str(tmp_path / "none"), "--json")["tags"] == []
    assert not (tmp_path / "none").exists()
    assert "is not a folder" in run("cache", "clear", "--cache-dir", __file__, code=1)


def test_the_doctor(run, monkeypatch):
    found = run("doctor", "--json")
    assert found["torch"]["detail"].startswith(torch.__version__) and "3 tags" in found["cache"]["detail"]
    assert {"compiler", "devices", "native extension"} <= found.keys()
    monkeypatch.setattr(machine, "wanted_compiler", lambda: "no-such-c++")
    assert "Install g++" in run("doctor", code=1)


@pytest.mark.parametrize(
    "arguments",
    [[], ["cache"], ["cache", "prune", "--max-bytes", "lots"], ["cache", "prune", "--older-than", "1 month"]],
)
def test_bad_usage(arguments):
    with pytest.raises(SystemExit, match="2"):
        main(arguments)


def test_a_mistyped_limit_removes_nothing(run):
    before = run("cache", "list", "--json")["bytes"]
    for flag, texts in (("--max-bytes", ["1,5GB", "10,000,000", "10.000", "5 GB!"]), ("--older-than", ["1,5d", "1M"])):
        for text in texts:
            with pytest.raises(SystemExit, match="2"):
                main(["cache", "prune", flag, text])
    assert run("cache", "list", "--json")["bytes"] == before > 0


def test_an_import_keeps_a_tag_within_its_bound(run, cache, tmp_path, monkeypatch):
    run("cache", "export", str(tmp_path / "bundle"), "--tag", "one")
    run("cache", "clear", "one")
    traces("one", 16)
    monkeypatch.setattr(manifest, "MAX_PROGRAMS", 1)
    run("cache", "import", str(tmp_path / "bundle"))
    assert len(list(cache.glob("tags/one*/*.program"))) == 1 and traces("one") == 0


@pytest.mark.parametrize("has_manifest", [True, False])
def test_clear_removes_programs_that_no_manifest_lists(run, cache, has_manifest):
    Store(cache).write(layout.program_name("one", "0" * 32), Entry({}))
    if not has_manifest:
        (cache / layout.manifest_name("one")).write_bytes(b"damaged")
    run("cache", "clear", "one")
    assert not list(cache.glob("tags/one*")) and traces(ODD) == 0


def test_an_oversized_bundle_is_refused(run, tmp_path, monkeypatch):
    path = str(tmp_path / "bundle")
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("index.json", b" " * 2**20)
    assert "far larger" in run("cache", "import", path, code=1)
    run("cache", "export", path)
    monkeypatch.setattr(zipfile.ZipFile, "read", Mock(side_effect=MemoryError))
    assert "does not fit in memory" in run("cache", "import", path, code=1)


def test_sizes_and_ages():
    assert list(map(commands.size, ["0", "500MB", " 1.5 GiB", "2g", "10k"])) == [
        0,
        5 * 10**8,
        3 * 2**29,
        2 * 10**9,
        10**4,
    ]
    assert list(map(commands.duration, ["30", "12h", "1.5 Days", "90m"])) == [30 * 86400, 43200, 129600, 5400]


def test_each_has_help_and_none_imports_torch(run):
    script = """
import contextlib, sys
from magi_compiler.cli import main
for action in ("list", "show one", "verify", "prune", "clear"):
    assert main(["cache", *action.split()]) == 0
    with contextlib.suppress(SystemExit):
        main(["cache", *action.split(), "--help"])
assert "torch" not in sys.modules
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.returncode == 0 and done.stdout.count("usage:") == 5, done.stderr
