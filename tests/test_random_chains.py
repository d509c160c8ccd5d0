"""Random chains of ops give eager's answer on Inductor. `python tests/sweep chains` runs any number of them."""

import pytest
import torch
from random_chains import chain_from
from sweep import chains
from torch._inductor import lowering

from magi_compiler._torch import versions


def is_failed_flip(result):
    """Up to torch 2.12, Inductor fails to flip a 0-d tensor, so that piece runs eagerly."""
    return versions.release() < (2, 13) and result["status"] == "runs op by op" and ".flip(" in result["case"]


def failures(seeds, rows):
    results = chains.check_together([chain_from(seed, rows) for seed in seeds])
    assert len(results) >= len(seeds)
    return [each for each in results if each["status"] != "agrees" and not is_failed_flip(each)]


@pytest.mark.filterwarnings("ignore:A piece runs op by op")  # which the status tells
def test_with_dynamic_sizes(inductor):
    assert not failures([f"quick {number}" for number in range(6)], rows=(19, 21))


@pytest.mark.slow
@pytest.mark.parametrize("rows", [(), (35, 37)])
def test_more_of_them(inductor, rows):
    assert not failures([f"slow {rows} {number}" for number in range(chains.CHAINS)], rows)


@pytest.mark.slow
def test_a_planted_miscompile_is_found(inductor, monkeypatch):
    chain = chain_from("planted", ())
    chain.statements, chain.results = ["v2 = v0.float().abs().neg()"], ["v2"]
    monkeypatch.setitem(lowering.lowerings, torch.ops.aten.neg.default, lambda values: values)
    assert [each["status"] for each in chains.check_together([chain])] == ["wrong"]
