import os

import pytest
import torch

from magi_compiler.runtime import memory

MB = 2**20


@pytest.fixture
def arenas(monkeypatch):
    monkeypatch.setattr(memory, "_SECONDS_BETWEEN_REVIEWS", 0)
    return memory.Arenas()


def serve(arenas, sizes, reviews=3):
    """The blocks of memory that such calls were given."""
    seen = set()
    for size in sizes * (reviews * memory._TAKES_BETWEEN_REVIEWS):
        arena = arenas.take(size)
        assert arena.size >= size
        seen.add(arena.views.block)
        arenas.give_back(arena)
    return seen


def test_pieces_of_different_sizes_share_one_arena(arenas):
    assert len(serve(arenas, [30 * MB, 100, MB])) == 1


def test_an_unusually_large_arena_is_given_back(arenas):
    arenas.give_back(arenas.take(500 * MB))
    serve(arenas, [MB])
    assert [arena.size < 4 * MB for arena in arenas.idle] == [True]


def test_the_arenas_of_a_burst_of_calls_are_given_back(arenas):
    taken = [arenas.take(MB) for _ in range(5)]
    assert len({arena.address for arena in taken}) == 5
    for arena in taken:
        arenas.give_back(arena)
    serve(arenas, [MB])
    assert len(arenas.idle) == 1


def test_an_arena_first_used_in_inference_mode_can_be_written_outside_it(arenas):
    with torch.inference_mode():
        view = arenas.take(64).views[torch.float32]
    assert view[:4].fill_(1).sum() == 4


@pytest.mark.filterwarnings("ignore:This process .* is multi-threaded")
def test_a_forked_child_has_its_own_arena(arenas):
    view = arenas.take(64).views[torch.uint8].numpy()
    if (child := os.fork()) == 0:
        view[0] = 1
        os._exit(0)
    os.waitpid(child, 0)
    assert view[0] == 0


def test_an_impossible_size_is_torchs_error(arenas):
    with pytest.raises(torch.OutOfMemoryError, match="intermediate values"):
        arenas.take(2**62)
