"""Ops whose traced kernels only the dispatcher holds: those of installed packages, and from `register_autograd`."""

import pytest
import torch
from support import close, compiled_only, is_hit, unstored

from magi_compiler import explain, magi_compile

POOLING = """
    from torchvision import ops

    @magi_compile
    def pool(x, boxes):
        return ops.roi_align(x, [boxes], 3).relu() + ops.roi_pool(x, [boxes], 3)

    x, boxes = torch.randn(1, 4, 16, 16, requires_grad=True), torch.tensor([[1.0, 1, 9, 9], [2, 2, 8, 8]])
    with torch.no_grad():
        same(pool(x, boxes), pool.original(x, boxes))
    same(*(torch.autograd.grad(each(x, boxes).sum(), x)[0] for each in (pool, pool.original)))
    emit(pool)
"""


@pytest.mark.slow
def test_torchvisions_ops_are_stored(project, inductor):
    pytest.importorskip("torchvision")
    project.write("main.py", POOLING)
    first = project.run()
    assert first["traces"] == 2 and not first["notes"]
    assert is_hit(project.run())


@unstored
def test_a_kernel_that_is_put_in_place_of_a_packages_is_not_stored():
    ops = pytest.importorskip("torchvision.ops")
    x, boxes = torch.randn(1, 4, 16, 16), torch.tensor([[0, 1.0, 1, 9, 9]])

    def pooled():
        pool = magi_compile(lambda x: ops.roi_align(x, boxes, 3).relu())
        close(pool(x), pool.original(x))
        return compiled_only(pool, traces=1).notes

    assert not pooled()
    with torch.library._scoped_library("torchvision", "IMPL") as library:
        library.impl("roi_align", lambda x, rois, *_: x.new_empty(len(rois), 4, 3, 3), "Meta", allow_override=True)
        assert "torchvision::roi_align" in pooled()[0]


@unstored
def test_a_backward_from_register_autograd_is_stored_until_it_is_replaced(inductor):
    def gradient(slope):
        with torch.library._scoped_library("registered", "FRAGMENT") as library:
            library.define("copy(Tensor x) -> Tensor")
            library.impl("copy", torch.clone, "CPU")
            torch.library.register_fake("registered::copy", lambda x: torch.empty_like(x), lib=library)
            torch.library.register_autograd("registered::copy", lambda ctx, grad: grad * slope, lib=library)
            function, x = magi_compile(lambda x: torch.ops.registered.copy(x) + 1), torch.ones(3, requires_grad=True)
            close(torch.autograd.grad(function(x).sum(), x)[0], torch.full((3,), slope))
            return explain(function)

    assert not gradient(2.0).notes
    assert gradient(3.0).traces == 1
