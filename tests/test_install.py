"""The package as a stranger gets it: built, installed elsewhere, and run outside the checkout."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from support import copy_of_source, install, run

ROOT = Path(__file__).parent.parent

pytestmark = pytest.mark.slow


def using(site):
    return {"cwd": site.parent, "env": {**os.environ, "PYTHONPATH": str(site), "MAGI_COMPILE_BACKEND": "inductor"}}


def test_the_demo_from_a_wheel(installed):
    assert all(
        list(installed.glob(f"magi_compiler/{name}"))
        for name in ("_native*", "_runner*", "py.typed", "report/page.css")
    )
    output = run(installed / "bin" / "magi-compiler", "demo", **using(installed))
    assert all(text in output for text in ("cold start", "(0 traces, 0 compiles)", "steady call", "match eager"))


def test_an_example_from_a_git_url_with_no_c_compiler_for_the_extension(tmp_path):
    source, author = copy_of_source(tmp_path), ["-c", "user.name=test", "-c", "user.email=test@localhost"]
    for arguments in (["init"], ["add", "."], [*author, "commit", "-m", "all"]):
        run("git", *arguments, cwd=source)
    site = install(f"git+{source.as_uri()}", tmp_path / "site", CC="false")
    assert not list(site.glob("magi_compiler/_native*"))
    assert "eager calls 0" in run(sys.executable, ROOT / "examples" / "custom_attention.py", **using(site))


def test_the_demo_takes_a_hugging_face_model(tmp_path):
    command = [sys.executable, "-m", "magi_compiler", "demo", "--model"]
    assert "(0 traces, 0 compiles)" in run(*command, "sentence-transformers/all-MiniLM-L6-v2", cwd=tmp_path)
    failed = subprocess.run([*command, str(tmp_path)], capture_output=True, text=True)
    assert failed.returncode == 1 and "cannot be loaded" in failed.stderr and "Traceback" not in failed.stderr


def test_the_benchmark_runs(tmp_path):
    arguments = ["--workloads", "tiny", "--systems", "eager", "magi", "--json", tmp_path / "found.json"]
    assert "| tiny     | magi " in run(sys.executable, ROOT / "benchmarks" / "run.py", *arguments)
    assert "warm_s" in (tmp_path / "found.json").read_text()


def test_the_benchmark_of_the_first_result_measures():
    found = json.loads(run(sys.executable, ROOT / "benchmarks" / "first_result.py", "--measure", "tiny", "all"))
    assert found.keys() == {"import_s", "first_s", "compiled_s", "pick_up_s"}


def test_the_benchmark_of_matrix_products_runs():
    assert "magi: geometric mean" in run(sys.executable, ROOT / "benchmarks" / "products.py", "smol-512-square")


def test_simulated_offload_is_near_its_lower_bound(tmp_path):
    run(sys.executable, ROOT / "benchmarks" / "offload.py", "--json", tmp_path / "found.json")
    results = json.loads((tmp_path / "found.json").read_text())["results"]
    uneven = results.pop("u-net")  # no schedule with bounded memory reaches its bound
    assert uneven["HEURISTIC"]["simulated_step_s"] < 0.9 * uneven["COST_EFFECTIVE"]["simulated_step_s"]
    for policies in results.values():
        assert all(0 <= row["percent_over"] < 5 and row["peak_weights_gb"] < 20 for row in policies.values())
