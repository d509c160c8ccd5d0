"""Two gloo ranks on loopback. The cases are in ranks.py, and compare their losses with eager's."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from support import is_hit, torchrun

from magi_compiler.cache import manifest
from magi_compiler.cache.store import Store

CASES = ["ddp", "fsdp", "fsdp_instances", "tensor_parallel", "groups", "own_shards", "gathers", "early_gathers"]


@pytest.fixture
def ranks(tmp_path):
    def run(*cases, **variables):
        torchrun(Path(__file__).with_name("ranks.py"), tmp_path, *cases, **variables)
        return [json.loads((tmp_path / f"{rank}.json").read_text()) for rank in (0, 1)]

    return run


@pytest.mark.parametrize("backend_name", ["eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_every_kind_of_parallelism_cold_and_warm(ranks, backend_name):
    cold = ranks(*CASES, MAGI_COMPILE_BACKEND=backend_name)
    stored = [name for name in CASES if name not in ("tensor_parallel", "gathers") or torch.__version__ >= "2.13"]
    for found in cold:
        assert all(report["eager_calls"] == 0 and report["pieces"] for report in found.values()), found
        assert [note for name in stored for note in found[name]["notes"]] == []
    assert sum(found["ddp"]["piece_compiles"] for found in cold) == cold[0]["ddp"]["unique_pieces"]
    assert [found["own_shards"]["piece_compiles"] for found in cold] == [1, 1]
    assert all(found["groups"]["traces"] == 3 for found in cold)
    for found in ranks(*CASES, MAGI_COMPILE_BACKEND=backend_name):
        assert [reason for name in stored for reason in found[name]["reasons"]] == []
        assert all(is_hit(found[name]) for name in stored if name != "fsdp_instances")


@pytest.mark.slow
def test_context_parallel_video_model_cold_and_warm(ranks):
    """With RANKS_BACKEND=inductor it takes some minutes."""
    pytest.importorskip("diffusers")
    cases, backend = ["ulysses_with_early_gathers", "ring"], os.environ.get("RANKS_BACKEND", "eager")
    for traces in (1, 0):
        for found in ranks(*cases, MAGI_COMPILE_BACKEND=backend):
            for report in found.values():
                assert (report["traces"], report["eager_calls"], report["breaks"], report["notes"]) == (
                    traces,
                    0,
                    [],
                    [],
                )
                assert report["pieces"] > report["unique_pieces"] > 0


@pytest.mark.slow
def test_other_groups_under_the_same_names_and_one_rank_cold(ranks, cache):
    ranks("groups", "ddp")
    store = Store(cache)
    listing = next(each for each in manifest.read(store, "ddp").listings if each.ingredients["rank"] == "1 of 2")
    store.remove(listing.entries("ddp")[-1])
    found = ranks("groups", "ddp", "reversed")
    assert [each["ddp"]["traces"] for each in found] == [0, 1]
    assert all(each["groups"]["eager_calls"] == 0 for each in found)


@pytest.mark.slow
def test_a_neighbour_that_died_holding_the_locks(ranks):
    dying = f"""
import os, runpy, sys, torch.distributed as dist
from magi_compiler.compiler import artifacts
artifacts._start = lambda *_: os.kill(os.getpid(), 9)
dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
runpy.run_path({str(Path(__file__).with_name("ranks.py"))!r})["ddp"]()
"""
    assert subprocess.run([sys.executable, "-c", dying]).returncode == -9
    assert sum(found["ddp"]["piece_compiles"] for found in ranks("ddp")) > 0
