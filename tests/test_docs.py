"""The docs: their snippets run, their links lead somewhere, and they name every setting and public name."""

import enum
import gc
import os
import re
import runpy
import sys
import typing
from pathlib import Path

import pytest
import torch
from support import run

import magi_compiler
from magi_compiler import CompileConfig, backends
from magi_compiler.config.base import Settings, Unkeyed
from magi_compiler.passes import manager

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def snippets(page, language="python"):
    return re.findall(rf"(?ms)^```{language}\n(.*?)^```", page.read_text())


@pytest.mark.filterwarnings("ignore:.*has no effect on cpu tensors")
@pytest.mark.parametrize("page", list(filter(snippets, PAGES)), ids=lambda page: page.name)
def test_a_pages_snippets_run_in_order(page, tmp_path, monkeypatch, inductor):
    monkeypatch.setattr(backends, "_registered", {})
    monkeypatch.setattr(manager, "_passes", {})
    monkeypatch.chdir(tmp_path)
    script = tmp_path / f"{page.stem.replace('-', '_')}_snippets.py"
    script.write_text("\n".join(snippets(page)))
    gc.collect()  # or a target that dies meanwhile would hand its name to one of the page's
    before = magi_compiler.explain().keys()
    scope = runpy.run_path(str(script), run_name=script.stem)
    assert scope and any(report.pieces for name, report in magi_compiler.explain().items() if name not in before)


@pytest.mark.skipif(not torch.__version__.startswith("2.13."), reason="other releases order and print graphs otherwise")
def test_the_architecture_page_shows_what_its_snippet_prints(tmp_path, capsys, inductor):
    page = ROOT / "docs" / "architecture.md"
    (tmp_path / "two.py").write_text(snippets(page)[0])
    runpy.run_path(str(tmp_path / "two.py"))
    assert capsys.readouterr().out == snippets(page, "text")[0]


@pytest.mark.slow
def test_the_deployment_pages_commands_give_a_warm_server(tmp_path, monkeypatch):
    page = ROOT / "docs" / "deploy.md"
    (tmp_path / "service.py").write_text(snippets(page)[0])
    monkeypatch.delenv("MAGI_COMPILE_BACKEND")
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    printed = run("bash", "-e", "-c", "".join(snippets(page, "sh")), cwd=tmp_path)
    cold, warm = re.findall(r"prints\s+`(traces.*?)`", page.read_text())
    assert re.findall(r"traces \d+, cache hits \d+", printed) == [cold, warm, warm]


def test_the_files_that_the_architecture_page_names_exist():
    named = re.findall(r"`([\w/]+(?:/|\.py|\.c))`", (ROOT / "docs" / "architecture.md").read_text())
    assert (
        named
        and [name for name in named if not ((ROOT / name).exists() or (ROOT / "magi_compiler" / name).exists())] == []
    )


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            titles = re.findall(r"(?m)^#+ (.*)", path.read_text())
            assert anchor in [re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles], anchor
    assert page.name == "README.md" or f"docs/{page.name}" in (ROOT / "README.md").read_text()


def fields(settings, prefix=""):
    for name, field in type(settings).model_fields.items():
        if isinstance(value := getattr(settings, name), Settings):
            yield from fields(value, f"{name}.")
        else:
            yield prefix + name, field, value


def test_the_configuration_page_matches_the_model(monkeypatch):
    for name in ("MAGI_COMPILE_BACKEND", "MAGI_COMPILE_CACHE_ROOT_DIR", "XDG_CACHE_HOME"):
        monkeypatch.delenv(name, raising=False)
    text = (ROOT / "docs" / "configuration.md").read_text()
    rows = {name: rest for name, *rest in re.findall(r"(?m)^\| `([\w.]+)` \| `(.*?)` \| (yes|no) \| (.*) \|$", text)}
    model = list(fields(CompileConfig()))
    assert sorted(rows) == sorted(name for name, _, _ in model)
    for name, field, value in model:
        default, is_keyed, meaning = rows[name]
        if isinstance(value, Path):
            assert value.name == Path(default).name
        else:
            assert default == (
                value.name
                if isinstance(value, enum.Enum)
                else value.human_readable()
                if hasattr(value, "human_readable")
                else repr(value).replace("'", '"')
            ), name
        assert (is_keyed == "yes") == (Unkeyed not in field.metadata), name
        is_literal = typing.get_origin(field.annotation) is typing.Literal
        choices = (
            [each.name for each in type(value)]
            if isinstance(value, enum.Enum)
            else typing.get_args(field.annotation) * is_literal
        )
        assert all(choice in default + meaning for choice in choices), name


def test_the_api_page_has_every_public_name():
    text = (ROOT / "docs" / "api.md").read_text()
    assert [name for name in magi_compiler.__all__ if f"`{name}" not in text] == []
