import gc
import os
import threading

import pytest
import torch
from support import close, compiled_and_eager, compiled_only, gradients, settings
from torch.multiprocessing.reductions import StorageWeakRef

from magi_compiler import magi_compile
from magi_compiler.kernels.packed_weights import Form
from magi_compiler.runtime import memory

MB = 2**20


@pytest.fixture
def reviews(monkeypatch):
    monkeypatch.setattr(memory, "_SECONDS_BETWEEN_REVIEWS", 0)
    return memory.Reviews()


@pytest.fixture
def recycler(reviews):
    return memory.Recycler(reviews)


@pytest.fixture
def arenas(reviews):
    return memory.Arenas(reviews)


def serve(arenas, sizes, reviews=3):
    """The blocks of memory that such calls were given."""
    seen = set()
    for size in sizes * (reviews * memory._USES_BETWEEN_REVIEWS):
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


def large(recycler, rows=512):
    return recycler.empty((rows, 256), (1, rows), torch.float32)


def identity(tensor):
    """Equal for two tensors only if they have had the same storage, even if the first is gone."""
    return StorageWeakRef(tensor.untyped_storage())


def test_a_dropped_tensors_storage_serves_again(recycler):
    first = identity(large(recycler).fill_(1))
    second, plain = large(recycler), torch.empty_strided((512, 256), (1, 512))
    assert identity(second) == first and identity(large(recycler)) != first
    assert (second.stride(), second._version, second._base) == (plain.stride(), 0, None)
    assert second.untyped_storage().nbytes() == plain.untyped_storage().nbytes()
    assert second.resize_(4096, 256).fill_(1).sum() == 2**20


HOLDERS = {
    "view": lambda x: x[3],
    "detached": torch.Tensor.detach,
    "storage": torch.Tensor.untyped_storage,
    "array": torch.Tensor.numpy,
    "capsule": torch.utils.dlpack.to_dlpack,
    "graph": lambda x: (torch.ones(1, requires_grad=True) * x).sum(),
}


@pytest.mark.parametrize("hold", HOLDERS.values(), ids=HOLDERS)
def test_a_storage_that_is_held_in_any_way_does_not(recycler, hold):
    tensor = large(recycler)
    first, held = identity(tensor), hold(tensor)
    del tensor
    assert identity(large(recycler)) != first, held


CHANGES = {
    "shared": torch.Tensor.share_memory_,
    "grown": lambda x: x.resize_(2**20),
    "emptied": lambda x: x.untyped_storage().resize_(0),
    "fixed": torch.Tensor.numpy,
}


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_nor_does_one_that_was_changed(recycler, change):
    tensor = large(recycler)
    first = identity(tensor)
    change(tensor)
    del tensor
    assert identity(large(recycler)) != first and first.expired()


def test_a_frozen_weight_never_meets_the_copy_of_an_earlier_one(recycler):
    for value in (1, 2):
        assert Form("merged").of([large(recycler).fill_(value)], [])[0].mean() == value


def test_a_recycled_tensor_is_of_the_present_inference_mode(recycler):
    for mode in (True, False, True, False):
        with torch.inference_mode(mode):
            assert large(recycler).is_inference() == mode


def test_recycled_memory_is_bounded(recycler, monkeypatch):
    first = identity(large(recycler))
    second = identity(large(recycler, 513))
    assert first.expired() and not second.expired()
    for _ in range(2 * memory._USES_BETWEEN_REVIEWS):
        recycler.empty((2,), (1,), torch.float32)
    assert second.expired() and (recycler.held, recycler.blocks) == (0, {})
    monkeypatch.setattr(memory, "_MOST_RECYCLED_BYTES", MB)
    seen = list(map(identity, [large(recycler) for _ in range(5)]))
    assert [each.expired() for each in seen] == [False, False, True, True, True]


def test_calls_of_many_sizes_keep_about_what_one_of_them_needs(recycler, monkeypatch):
    monkeypatch.setattr(memory, "_FREELY_RECYCLED_BYTES", 0)
    for rows in [*range(1000, 1024)] * 3:
        large(recycler, rows)
    assert 0 < recycler.held <= 2 * MB
    together = [large(recycler) for _ in range(10)]
    assert recycler.held == sum(each.nbytes for each in together)


def test_a_caller_who_collects_outputs_does_not_lengthen_the_search(recycler, monkeypatch):
    monkeypatch.setattr(memory, "_MOST_OF_ONE_SIZE", 3)
    collected = [large(recycler) for _ in range(10)]
    assert recycler.held == 3 * collected[0].nbytes


@pytest.mark.parametrize("is_on", [True, False])
def test_training_steps_reuse_memory_unless_that_is_off(is_on, inductor, recycler, monkeypatch):
    def patch(config):
        config.pass_config.memory_reuse = is_on

    monkeypatch.setattr(memory, "_SECONDS_BETWEEN_REVIEWS", 1e9)
    monkeypatch.setattr(memory, "recycler", recycler)
    model, eager = compiled_and_eager(torch.nn.Sequential(torch.nn.Linear(8, 256), torch.nn.Tanh()), config_patch=patch)
    held = []
    for x in torch.randn(4, 512, 8):
        close(gradients(model, x), gradients(eager, x), atol=1e-3)
        held.append(recycler.held)
    assert held[2] == held[3] and (held[3] > 0) == is_on


def test_what_a_model_kept_goes_with_it(inductor, arenas, recycler, monkeypatch):
    monkeypatch.setattr(memory, "arenas", arenas)
    monkeypatch.setattr(memory, "recycler", recycler)
    layers = torch.nn.Sequential(torch.nn.Linear(8, 256), torch.nn.LayerNorm(256), torch.nn.Linear(256, 256))
    magi_compile(layers.requires_grad_(False))(torch.ones(512, 8))
    gc.collect()
    layers(torch.ones(512, 8))
    assert arenas.idle and recycler.held
    del layers
    gc.collect()
    assert (arenas.idle, recycler.held) == ([], 0)


@pytest.mark.slow
@pytest.mark.skipif(not os.path.exists("/proc/self/statm"), reason="reads /proc")
def test_arrays_that_other_code_drops_still_go_back_to_the_system(project):
    script = """
        import numpy

        def megabytes():
            return int(open("/proc/self/statm").read().split()[1]) * os.sysconf("SC_PAGE_SIZE") // 2**20

        function = magi_compile(lambda x: x.sin() * 2)
        for _ in range(4):
            function(torch.rand(300, 256))
        before = megabytes()
        arrays = [numpy.ones(20 * 2**20, "uint8") for _ in range(20)]
        del arrays[:-1]
        emit(function, grown=megabytes() - before)
    """
    project.write("main.py", script)
    assert project.run(MAGI_COMPILE_BACKEND="inductor")["grown"] < 50


WAYS_TO_RUN = {
    "by the runner": (False, {}),
    "by Python": (False, {"pass_config": {"native_runner": False}}),
    "in training": (True, {}),
}


@pytest.mark.parametrize("way", WAYS_TO_RUN)
def test_a_weights_storage_may_be_replaced_at_any_time_and_a_freed_one_is_an_error(way, inductor):
    trains, chosen = WAYS_TO_RUN[way]
    # The C library unmaps a block of this size as soon as it is freed.
    weight, x = torch.nn.Parameter(torch.rand(2200, 4096), trains), torch.rand(4096)
    function = magi_compile(lambda x: (weight * x).sum(1), config_patch=settings(**chosen))
    expected, found, stop = function(x).detach(), [], threading.Event()

    def serve():
        while not (stop.is_set() and found):
            found.append(torch.equal(function(x), expected))

    (thread := threading.Thread(target=serve)).start()
    for _ in range(10):
        weight.data = weight.data.clone()
    stop.set()
    thread.join()
    assert all(found) and compiled_only(function, traces=1)
    weight.untyped_storage().resize_(0)
    with pytest.raises(RuntimeError, match="storage of only 0 bytes"):
        function(x)


def test_hooks_may_fill_a_weights_storage_and_free_it_again(inductor):
    model, x = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Linear(8, 8)).requires_grad_(False), torch.rand(5, 8)
    expected, stored = model(x), {layer: layer.weight.clone() for layer in model}

    def fetch(layer, args):
        layer.weight.untyped_storage().resize_(stored[layer].nbytes)
        layer.weight.copy_(stored[layer])

    def release(layer, *_):
        layer.weight.untyped_storage().resize_(0)

    for layer in model:
        layer.register_forward_pre_hook(fetch)
        layer.register_forward_hook(release)
        release(layer)
    magi_compile(model, config_patch=settings(fullgraph=False))
    close([model(x), model(x)], [expected, expected])
    assert compiled_only(model).breaks and not any(layer.weight.untyped_storage().nbytes() for layer in model)
