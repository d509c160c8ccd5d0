"""The examples, from an installed wheel. Those that `tutorial.py` does not compare with eager do so themselves."""

import importlib.util
import re
import subprocess
import sys
from pathlib import Path

import pytest
from support import torchrun

EXAMPLES = Path(__file__).parent.parent / "examples"
TUTORIAL = [Path(__file__).parent / "tutorial.py"]
pytestmark = pytest.mark.slow
needs_timm = pytest.mark.skipif(
    not all(map(importlib.util.find_spec, ["timm", "torchvision"])), reason="needs timm and torchvision"
)


@pytest.fixture
def example(installed, tmp_path, monkeypatch):
    monkeypatch.setenv("MAGI_COMPILE_BACKEND", "inductor")
    monkeypatch.setenv("PYTHONPATH", str(installed))
    monkeypatch.chdir(tmp_path)

    def run(name, has_a_miss=False, through=()):
        done = subprocess.run([sys.executable, *through, EXAMPLES / f"{name}.py"], capture_output=True, text=True)
        assert done.returncode == 0, done.stderr[-4000:]
        has_a_break = name == "diffusion"
        assert done.stdout.count("note:") == done.stderr.count("MagiWarning") == has_a_break, done.stdout + done.stderr
        assert set(map(bool, counts(done.stdout, "eager calls"))) == {has_a_miss}, done.stdout
        return done.stdout

    return run


def counts(output, name="traces"):
    return [int(number) for number in re.findall(rf"(?m)^  (?=traces ).*\b{name} (\d+)", output)]


def is_restart(output):
    return set(counts(output)) == set(counts(output, "piece compiles")) == {0} and all(counts(output, "cache hits"))


@pytest.mark.parametrize(
    ("name", "traces"),
    [
        ("pipeline", [2]),
        ("text_generation", [2]),
        ("speech", [3]),
        ("embeddings", [1]),
        ("trainer_lora", [2, 0]),
        ("lightning_module", [4, 0]),
        ("diffusion", [7, 1]),
        pytest.param("image_classifier", [1], marks=needs_timm),
    ],
)
def test_a_tutorial_gives_eagers_result_and_restarts(example, name, traces):
    cold = example(name, through=TUTORIAL)
    assert counts(cold) == traces and counts(cold, "piece compiles")[0] > 0, cold
    assert is_restart(warm := example(name, through=TUTORIAL)), warm


@pytest.mark.parametrize(("name", "traces"), [("quantised", [1]), ("flex_attention", [1]), ("triton_rmsnorm", [2])])
def test_it_restarts_from_the_cache(example, name, traces):
    assert counts(example(name)) == traces
    assert is_restart(warm := example(name)), warm


def test_a_swap_of_adapters_compiles_nothing(example):
    output = example("lora")
    assert "weights swapped: 0 traces, 0 compiles" in output
    assert re.search(r"adapter swapped: \d traces, 0 compiles", output) and "removed: 1 traces, 0 compiles" in output


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_serving_compiles_in_the_background_and_does_not_grow(example):
    output = example("serving", has_a_miss=True)
    assert [counts(output, name) for name in ("traces", "background compiles", "cache hits")] == [[0], [1], [2]]
    kibibytes, objects = map(int, re.search(r"100,000 calls.* by (-?\d+) KiB and (-?\d+) objects", output).groups())
    assert kibibytes < 600 and objects < 500  # one word or one object for each call would be more


def test_fine_tuning_alone_and_under_torchrun(example):
    outputs = example("fine_tune"), torchrun(EXAMPLES / "fine_tune.py")
    for output in outputs:
        losses = list(map(float, re.findall(r"loss (\S+)", output)))
        assert len(losses) == 8 and losses[-1] < losses[0] / 1.5 and counts(output) == [1]
