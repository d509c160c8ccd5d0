"""The package as a stranger gets it: built, installed elsewhere, and run outside the checkout."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent

pytestmark = pytest.mark.slow


def run(*command, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture
def source(tmp_path):
    unwanted = shutil.ignore_patterns(".*", "*.so", "*.egg-info", "__pycache__", "build", "dist")
    return shutil.copytree(ROOT, tmp_path / "source", ignore=unwanted)


def install(requirement, site, **variables):
    run(
        sys.executable,
        "-m",
        "pip",
        "install",
        "--no-deps",
        "--no-cache-dir",
        "--target",
        site,
        requirement,
        env={**os.environ, **variables},
    )
    options = {"cwd": site.parent, "env": {**os.environ, "PYTHONPATH": str(site), "MAGI_COMPILE_BACKEND": "inductor"}}
    assert run(sys.executable, "-c", "import magi_compiler as m; print(m.__file__)", **options).startswith(str(site))
    assert (site / "magi_compiler" / "py.typed").exists()
    return options


def test_the_demo_from_a_wheel_built_from_the_sdist(source, tmp_path):
    run(sys.executable, "-m", "build", "--outdir", tmp_path / "dist", source)
    options = install(next((tmp_path / "dist").glob("*.whl")), tmp_path / "site")
    assert list((tmp_path / "site").glob("magi_compiler/_native*"))
    output = run(tmp_path / "site" / "bin" / "magi-compiler", "demo", **options)
    assert all(text in output for text in ("cold start", "(0 traces, 0 compiles)", "steady call", "match eager"))


def test_the_examples_from_a_git_url_with_no_c_compiler_for_the_extension(source, tmp_path):
    for arguments in (
        ["init"],
        ["add", "."],
        ["-c", "user.name=test", "-c", "user.email=test@localhost", "commit", "-m", "all"],
    ):
        run("git", *arguments, cwd=source)
    options = install(f"git+{source.as_uri()}", tmp_path / "site", CC="false")
    assert not list((tmp_path / "site").glob("magi_compiler/_native*"))
    examples = sorted((ROOT / "examples").glob("*.py"))
    assert examples and all("eager calls 0" in run(sys.executable, example, **options) for example in examples)


def test_the_demo_takes_a_hugging_face_model(tmp_path):
    command = [sys.executable, "-m", "magi_compiler", "demo", "--model"]
    assert "(0 traces, 0 compiles)" in run(*command, "sentence-transformers/all-MiniLM-L6-v2", cwd=tmp_path)
    failed = subprocess.run([*command, str(tmp_path)], capture_output=True, text=True)
    assert failed.returncode == 1 and "cannot be loaded" in failed.stderr and "Traceback" not in failed.stderr


def test_the_benchmark_runs(tmp_path):
    arguments = ["--workloads", "tiny", "--systems", "eager", "magi", "--json", tmp_path / "found.json"]
    assert "| tiny     | magi " in run(sys.executable, ROOT / "benchmarks" / "run.py", *arguments)
    assert "warm_s" in (tmp_path / "found.json").read_text()
