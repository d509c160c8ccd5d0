"""The stand-in computes what the CPU does, and refuses what a GPU would. On a real GPU, only the first is tested."""

import pytest
import torch
from support import close, needs_stand_in
from torch.nn import functional as F

from magi_compiler.runtime.cuda import devices
from magi_compiler.runtime.cuda.pool import Pool

pytestmark = pytest.mark.gpu


def assorted(x, index, table, long_rows):
    mixed = F.gelu(F.layer_norm(x, (40,))).softmax(-1) + F.embedding(index, table).tanh()
    reduced = long_rows.var(-1) + long_rows.argmax(-1) + (long_rows > 0).any(-1) + long_rows.logsumexp(-1)
    scattered = table.index_add(0, index[:, 0], x[:, 0])
    return mixed.cumsum(-1) @ table.T, (x * 2).bfloat16(), reduced, scattered, (index - 4) // 3 % 5


def test_triton_kernels_give_the_cpus_results():
    inputs = torch.randn(3, 5, 40), torch.randint(7, (3, 5)), torch.randn(7, 40), torch.randn(2, 5000)
    found = torch.compile(assorted, fullgraph=True)(*(each.cuda() for each in inputs))
    close([each.cpu() for each in found], assorted(*inputs))


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-4), (torch.bfloat16, 5e-2)])
def test_attention_and_norms_give_the_cpus_gradients(dtype, tolerance):
    inputs, found = torch.randn(3, 2, 2, 5, 8).to(dtype), []
    for device in ("cuda", "cpu"):
        x = inputs.to(device, copy=True).requires_grad_()
        y = F.scaled_dot_product_attention(*F.rms_norm(x, (8,)), is_causal=True)
        found.append([each.cpu() for each in (y, *torch.autograd.grad(y.sin().sum(), x))])
    close(*found, rtol=tolerance, atol=tolerance)


@needs_stand_in
def test_a_kernel_may_draw_and_multiply_but_not_stray():
    import triton
    import triton.language as tl

    @triton.jit
    def kernel(out, offset):
        places = tl.arange(0, 16)[:, None] * 16 + tl.arange(0, 16)[None, :]
        drawn = tl.rand(7, places)
        tl.store(out + places, drawn)
        tl.store(out + offset + places, tl.dot(drawn, tl.trans(drawn)))

    kernel[(1,)](out := torch.zeros(2, 16, 16, device="cuda"), 256)
    close(out[1], out[0] @ out[0].T)
    assert 0.4 < out[0].mean() < 0.6 and out[0].unique().numel() == 256
    with pytest.raises(RuntimeError, match="illegal memory access"):
        kernel[(1,)](out, 1 << 40)


@needs_stand_in
def test_an_index_out_of_bounds_trips_an_assert():
    lookup = torch.compile(lambda table, index: table[index] + 1)
    with pytest.raises(RuntimeError, match="device-side assert"):
        lookup(torch.ones(4, device="cuda"), torch.tensor([1, 9], device="cuda"))


@needs_stand_in
def test_fused_attention_refuses_misaligned_heads():
    flat = torch.randn(400, dtype=torch.bfloat16, device="cuda")
    q = flat[:256].view(1, 2, 8, 16)
    for k in (flat[1:257].view_as(q), flat[:272].view(1, 2, 8, 17)[..., :16]):
        with pytest.raises(AssertionError, match="key .* misaligned"):
            F.scaled_dot_product_attention(q, k, q)


def captured(function, stream=None):
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), stream=stream):
        graph.output = function()
    return graph


@needs_stand_in
def test_a_replay_may_not_use_freed_memory():
    operands, stream = [torch.ones(4, 4, device="cuda")], torch.cuda.Stream()
    with torch.cuda.stream(stream):
        operands[0] @ operands[0]  # this allocates the stream's workspace, outside any graph's pool
    graphs = captured(lambda: operands[0] @ operands[0], stream), captured(lambda: operands[0] + 1)
    for graph, free in zip(graphs, (torch._C._cuda_clearCublasWorkspaces, operands.clear), strict=True):
        graph.replay()
        free()
        with pytest.raises(RuntimeError, match="which has been freed"):
            graph.replay()


@needs_stand_in
def test_destroying_a_graph_voids_a_capture_and_unordered_replays_race():
    from cuda_stand_in import driver

    x = torch.ones(4, device="cuda")
    graphs = [captured(lambda: x + 1)]
    torch.cuda.synchronize()
    before = driver.counter("races")
    graphs[0].replay()
    with torch.cuda.stream(torch.cuda.Stream()):
        graphs[0].replay()
    assert driver.counter("races") == before + 1
    with pytest.raises(RuntimeError, match="previous error during capture"):
        devices.find("cuda:0").capture(lambda _: graphs.clear(), [], Pool())
