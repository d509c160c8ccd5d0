"""The examples, from an installed wheel. Each compares its own results with eager's."""

import re
import subprocess
import sys
from pathlib import Path

import pytest
from support import torchrun

EXAMPLES = Path(__file__).parent.parent / "examples"
pytestmark = pytest.mark.slow


@pytest.fixture
def example(installed, tmp_path, monkeypatch):
    monkeypatch.setenv("MAGI_COMPILE_BACKEND", "inductor")
    monkeypatch.setenv("PYTHONPATH", str(installed))
    monkeypatch.chdir(tmp_path)

    def run(name, *arguments, has_a_miss=False):
        done = subprocess.run([sys.executable, EXAMPLES / f"{name}.py", *arguments], capture_output=True, text=True)
        assert done.returncode == 0, done.stderr[-4000:]
        assert "note:" not in done.stdout, done.stdout
        assert set(map(bool, counts(done.stdout, "eager calls"))) == {has_a_miss}, done.stdout
        return done.stdout

    return run


def counts(output, name="traces"):
    return [int(number) for number in re.findall(rf"(?m)^  (?=traces ).*\b{name} (\d+)", output)]


@pytest.mark.parametrize(
    ("name", "traces"),
    [
        ("text_generation", [2]),
        ("speech", [1, 3]),
        ("diffusion", [1]),
        ("quantised", [1]),
        ("flex_attention", [1]),
        ("triton_rmsnorm", [2]),
        ("hugging_face", [1]),
    ],
)
def test_it_restarts_from_the_cache(example, name, traces):
    assert counts(example(name)) == traces
    warm = example(name)
    assert set(counts(warm)) == set(counts(warm, "piece compiles")) == {0}, warm


def test_generation_with_the_dynamic_cache(example):
    assert counts(example("text_generation", "dynamic"))[0] <= 4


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
