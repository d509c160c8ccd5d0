"""Comparisons with the members of an `IntEnum`, by which models tell kinds of token apart."""

import enum
import operator

import pytest
import torch
from support import agrees, compiled_only, settings

from magi_compiler import magi_compile
from magi_compiler._torch import versions

# The value of a subclass that is not an enum can be guarded only by Dynamo.
pytestmark = pytest.mark.filterwarnings("ignore:.*memory only.*CONSTANT_SUBCLASS_MATCH")


class Kind(enum.IntEnum):
    VIDEO = 0
    AUDIO = 1
    TEXT = 2


class Count(int):
    pass


class Share(float):
    pass


class Odd(int):
    __hash__ = None

    def __eq__(self, other):
        return other % 2 == 1


ODD = Odd(1)


def masks(kinds, wanted):
    merged = kinds.clone()
    merged[merged == Kind.AUDIO] = Kind.TEXT
    return merged, kinds == wanted, wanted == kinds, kinds != wanted, kinds < wanted


@pytest.mark.parametrize("kind", [Kind, Count, Share])
def test_a_tensor_compares_to_a_mask(kind):
    breaks = kind is not Kind and versions.release() < (2, 12)  # that Dynamo puts no such number into a graph
    function = magi_compile(masks, config_patch=settings(fullgraph=not breaks))
    for value in (1, 2, 1):
        agrees(function, torch.tensor([0, 1, 2, 1]), kind(value))
    compiled_only(function)


def test_an_int_that_changes_compares_by_its_value():
    @magi_compile
    def function(x, index):
        answers = index == Kind.TEXT, Kind.AUDIO != index, index < Kind.TEXT, index in (Kind.AUDIO, Kind.TEXT)
        return [x + (3 if each else 5) for each in (*answers, operator.eq(index, Kind.AUDIO), ODD == index)]

    for index in (0, 1, 2, 3):
        agrees(function, torch.ones(2), index)
    compiled_only(function)


def test_a_comparison_with_an_enum_leaves_an_int_dynamic():
    function = magi_compile(lambda x, index: x + index if index > Kind.TEXT else x)
    for index in (3, 4, 5, 6):
        agrees(function, torch.ones(2), index)
    compiled_only(function, traces=2)
