"""The walks over nested values that the rest of the package shares."""

import dataclasses

import torch

from magi_compiler import containers


@dataclasses.dataclass
class Batch:
    tokens: torch.Tensor
    extra: dict


def test_tensors_are_found_in_order_and_with_repeats_in_a_container_that_holds_itself():
    one, two = torch.ones(1), torch.ones(2)
    shared = [two]
    value = [Batch(one, {"a": shared, "b": (None, shared)}), "text", Batch]
    value.append(value)
    assert [each.numel() for each in containers.tensors_in(value)] == [1, 2, 2]
    assert [path for path, _ in containers.tensors_by_path(value)] == ["0.tokens", "0.extra.a.0", "0.extra.b.1.0"]


def test_an_object_is_reached_at_its_least_depth_and_only_once():
    edges = {"root": ["far", "near"], "far": ["near", "root"], "near": ["leaf"], "leaf": ["beyond"], "beyond": []}
    assert list(containers.reachable(["root"], edges.get, depth=2)) == ["root", "far", "near", "leaf"]
    assert list(containers.reachable(["root"], edges.get)) == list(edges)
