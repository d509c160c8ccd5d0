"""A seeded sample of the sweep over torch's ops, and the sweep's own workings."""

import json
import os
import subprocess
import sys
from pathlib import Path

import torch
from sweep import cases, command, placements

SWEEP = Path(__file__).parent / "sweep"


def test_a_sample_of_torchs_ops_and_modules_agrees_with_eager(tmp_path):
    path = tmp_path / "results.jsonl"
    arguments = [sys.executable, SWEEP, "ops", "--share", "0.025", "--results", path]
    done = subprocess.run(arguments, capture_output=True, text=True, timeout=900)
    assert done.returncode == 0, done.stdout + done.stderr
    statuses = [case["status"] for line in path.read_text().splitlines() for case in json.loads(line)["cases"]]
    assert statuses.count("agrees") > max(100, 0.8 * len(statuses))


def test_it_goes_on_after_a_crash_and_resumes(tmp_path, capsys, monkeypatch):
    """The worker is a real one, which is made to exit at the first entry."""
    checked, call = [], command.Worker.call

    def crashing_once(self, function, *args):
        checked.extend(args)
        return call(self, os._exit, 1) if checked == ["model 0"] else call(self, function, *args)

    monkeypatch.setattr(command.Worker, "call", crashing_once)
    path = tmp_path / "results.jsonl"
    options = command.parse(["models"])
    settings = {name: getattr(options, name) for name in command.DECIDING_OPTIONS}
    earlier = {"name": "model 1", "settings": settings, "cases": [{"status": "agrees"}], "cpu_seconds": 1}
    path.write_text(json.dumps(earlier) + '\n{"name": "a torn li')
    assert command.main(["models", "--count", "3", "--results", str(path)]) == 1
    assert checked == ["model 0", "model 2"] and "FAILED model 0\n  crashed" in capsys.readouterr().out
    assert list(command.read(path, settings)) == ["model 1", "model 0", "model 2"]


def test_shards_part_a_seeded_share():
    def select(*arguments):
        return command.select(list(map(str, range(200))), command.parse(["ops", "--share", "0.1", *arguments]))

    assert len(select()) == 20 and select() != select("--seed", "1")
    assert sorted(select("--shard", "1/2") + select("--shard", "2/2")) == sorted(select())


def test_it_sees_aliases_writes_and_draws_in_every_placement():
    def observe(function, placement):
        sample = type("Sample", (), {"callee": staticmethod(function), "args": (torch.ones(2, 3),), "kwargs": {}})
        case = cases.Case(sample, placement, "with gaps", with_gradients=False, in_place=False, up_to_sign=False)
        seen, generator = cases.observe(placements.placed, [case])
        return repr(seen[case]), generator.tolist()

    impostors = (lambda x: x, lambda x: x.add_(1) - 1, lambda x: x.clone() + 0 * torch.rand(1))
    for placement in placements.PLACEMENTS:
        assert observe(torch.clone, placement) == observe(lambda x: x * 1, placement)
        assert all(observe(each, placement) != observe(torch.clone, placement) for each in impostors)
