"""Which calls of `scaled_dot_product_attention` become sites on a GPU, and what those give their kernels."""

import math

import pytest
import torch
from gpu_kernels import gpu_libraries
from support import close, compiled_and_eager, compiled_only
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

from magi_compiler import explain, magi_compile
from magi_compiler._torch import attention_backends
from magi_compiler.kernels.autotune import Tuner
from magi_compiler.kernels.cpu.attention import fused_attention
from magi_compiler.kernels.cuda import attention, timing
from magi_compiler.kernels.sites.attention import options_for
from magi_compiler.kernels.sites.gpu_attention import GpuAttentionSite

pytestmark = pytest.mark.gpu
sdpa = F.scaled_dot_product_attention
HALF = {"rtol": 2e-2, "atol": 2e-2}
TOKENS = {"q": 2, "k": 2, "v": 2, "mask": [0, 1]}


@pytest.fixture(autouse=True)
def ours_wins(inductor, monkeypatch):
    monkeypatch.setattr(timing, "fastest", lambda candidates, handicaps=None: list(candidates)[-1])
    with torch.no_grad():
        yield


@pytest.fixture
def served(monkeypatch):
    """The name of our kernel, and its operands, for each call that one answers."""
    calls = []

    def watch(kernel, real):
        def bind(self, operation):
            function = real(self, operation)
            return lambda *operands: calls.append((kernel.name, *operands)) or function(*operands)

        monkeypatch.setattr(kernel, "bind", bind)

    for each in (attention.FewQueries, attention.ManyQueries):
        watch(each, each.bind)
    return calls


def operands(queries, keys, dtype=torch.bfloat16):
    """With half as many heads of keys and values, and a mask whose first row is all False."""
    q, k, v = (torch.randn(1, *sizes, 16, dtype=dtype, device="cuda") for sizes in ((2, queries), (1, keys), (1, keys)))
    mask = torch.rand(queries, keys, device="cuda") < 0.7
    mask[0] = False
    return q, k, v, mask


def repeated(q, k, v, mask):
    return sdpa(q, k.repeat_interleave(2, 1), v.repeat_interleave(2, 1), mask)


def new_site(is_dynamic):
    tuner = Tuner(lambda question: None, lambda question, choice: None)
    return GpuAttentionSite(options_for([0, 1, 2, 3], False, None, is_dynamic), gpu_libraries(tuner), tuner)


def count_sites(compiled):
    pieces = [piece for variant in explain(compiled).variants for piece in variant.pieces]
    return sum(each.texts["generated code"].count("= torch.ops.magi_compiler.gpu_attention.") for each in pieces)


def test_one_program_reads_grouped_heads_in_place_at_any_length(served):
    compiled = magi_compile(repeated, dynamic_arg_dims=TOKENS)
    for queries, keys, kernel in ((3, 9, "few queries"), (20, 70, "many queries")):
        given = operands(queries, keys)
        close(compiled(*given), repeated(*given), **HALF)
        name, _, k, v, _ = served[-1]
        assert (name, k.data_ptr(), v.data_ptr()) == (kernel, given[1].data_ptr(), given[2].data_ptr())
    compiled_only(compiled, traces=1)


def test_empty_operands_go_to_aten(served):
    for batch, queries, keys in ((0, 3, 8), (1, 0, 8), (1, 3, 0), (1, 20, 0)):
        q, k = (torch.randn(batch, 2, each, 16, dtype=torch.bfloat16, device="cuda") for each in (queries, keys))
        mask = torch.ones(1, 1, queries, keys, dtype=torch.bool, device="cuda")
        close(new_site(is_dynamic=True).run(q, k, k, mask), sdpa(q, k, k, mask))
    assert not served


def test_cudnn_is_handicapped_where_each_length_would_need_a_plan(monkeypatch):
    if attention_backends.backend_for(*operands(2, 8), False) != attention_backends.CUDNN:
        pytest.skip("eager does not take cuDNN's kernel on this GPU")
    found = []
    monkeypatch.setattr(timing, "fastest", lambda candidates, handicaps: found.append(handicaps["ATen"]) or "ATen")
    for is_dynamic, expected in ((True, [math.inf, 1.5]), (False, [1, 1, 1])):
        site = new_site(is_dynamic)
        for queries, keys in ((1, 8), (1, 9), (1, 40), (16, 16), (17, 17)):
            *given, mask = operands(queries, keys)
            site.run(*given, mask[None, None])
        assert found == expected
        found.clear()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_rows_that_a_bias_hides_give_what_eagers_kernel_gives(served, dtype):
    (q, k, v, _), bias = operands(3, 8, dtype), torch.zeros(1, 1, 3, 8, dtype=dtype, device="cuda")
    bias[:, :, 0], bias[:, :, 1] = -math.inf, torch.finfo(dtype).min
    site = new_site(is_dynamic=True)
    k, v = k.repeat(1, 2, 1, 1), v.repeat(1, 2, 1, 1)
    close(site.run(q, k, v, bias), sdpa(q, k, v, bias), **HALF)
    assert served[-1][-1] is bias


def test_a_kernel_that_differs_from_eagers_on_a_hidden_row_is_not_chosen(served, monkeypatch):
    real = attention_backends.false_bias
    monkeypatch.setattr(attention_backends, "false_bias", lambda *args: -1e4 if real(*args) == -math.inf else -math.inf)
    q, k, v, _ = operands(1, 8)
    new_site(is_dynamic=True).run(q, k, v, mask := torch.ones(1, 1, 1, 8, dtype=torch.bool, device="cuda"))
    assert served and all(call[-1] is not mask for call in served)


def test_a_prompts_mask_of_keys_is_not_autotuned_with_a_row_for_each_query(served):
    q, k, v = torch.randn(3, 1, 3, 20, 16, dtype=torch.bfloat16, device="cuda")
    mask = torch.arange(20, device="cuda").view(1, 1, 1, 20) < 15
    close(new_site(is_dynamic=True).run(q, k, v, mask), sdpa(q, k, v, mask), **HALF)
    assert served[0][-1].shape == (1, 3, 1, 20) and served[-1][-1] is mask


def test_written_out_attention_is_fused_and_keeps_eagers_hidden_rows():
    def attend(q, k, v, mask):
        weights = F.softmax(q @ k.transpose(2, 3) * 0.25 + mask, dim=-1, dtype=torch.float32).to(q.dtype)
        fused = F.dropout(weights, 0.1, training=False) @ v
        shown = (q @ k.mT / 4 + mask).softmax(-1)
        return fused, shown @ v, shown

    compiled, lowest = magi_compile(attend, dynamic_arg_dims=TOKENS), torch.finfo(torch.bfloat16).min
    for queries, keys in ((19, 21), (20, 24)):
        q, k, v = (torch.randn(1, each, 2, 16).cuda().bfloat16().transpose(1, 2) for each in (queries, keys, keys))
        mask = torch.randn(queries, keys, dtype=torch.bfloat16, device="cuda")
        mask[0], mask[1:3], mask[3], mask[4, 5:], mask[5, :9], mask[2, :7] = (
            -math.inf,
            lowest,
            -1e9,
            lowest,
            *[-math.inf] * 2,
        )
        mask[6, 1], mask[7, 2] = math.nan, math.inf
        close(compiled(q, k, v, mask), attend(q, k, v, mask), equal_nan=True, **HALF)
    (piece,) = compiled_only(compiled, traces=1).variants[0].pieces
    assert piece.texts["plan"].count("efficient_attention(") == 1 and piece.texts["plan"].count("bmm(") == 2


def test_written_out_attention_keeps_a_product_into_out_and_one_of_the_weights_with_themselves():
    def attend(q, mask, out):
        torch.matmul((q @ q.mT / 4 + mask).softmax(-1), q, out=out)
        weights = (q @ q.mT / 8 + mask).softmax(-1)
        return weights @ weights

    compiled = magi_compile(attend, dynamic_arg_dims={})
    q, mask, ours, eagers = (torch.randn(1, 2, 24, 24, dtype=torch.bfloat16, device="cuda") for _ in range(4))
    close((compiled(q, mask, ours), ours), (attend(q, mask, eagers), eagers), **HALF)
    compiled_only(compiled)


def test_written_out_attention_copies_values_that_start_at_an_odd_offset():
    def attend(q, flat, mask):
        return (q @ q.mT / 4 + mask).softmax(-1) @ flat[3:].view(q.shape)

    compiled = magi_compile(attend, dynamic_arg_dims={})
    given = [torch.randn(each, dtype=torch.bfloat16, device="cuda") for each in ((1, 2, 24, 16), 771, (24, 24))]
    close(compiled(*given), attend(*given), **HALF)
    plan = compiled_only(compiled).variants[0].pieces[0].texts["plan"]
    assert "efficient_attention(" in plan and "(768, 384, 16, 1), 3)" not in plan


def test_aten_gets_aligned_operands_where_eager_had_a_copy(monkeypatch):
    def attend(q, wide, flat):
        k, bias = wide[..., 1:], flat[3:].view(1, 2, 2, 24).clone()
        return repeated(q, k, k, None), sdpa(q, *[flat[3:].view(1, 2, 3, 16).clone()] * 2), repeated(q, k, k, bias)

    def checking(*given, **options):
        remainders.extend(each.data_ptr() % 16 or each.stride(2) % 8 for each in given if each is not None)
        return sdpa(*given, **options)

    compiled, remainders = magi_compile(attend, dynamic_arg_dims={}), []
    monkeypatch.setattr(fused_attention, "ATTENTION", checking)
    given = [torch.randn(each, dtype=torch.bfloat16, device="cuda") for each in ((1, 2, 2, 16), (1, 1, 24, 17), 99)]
    close(compiled(*given), attend(*given), **HALF)
    assert set(remainders) == {0} and count_sites(compiled) == 3


class CopiesItsGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient.clone()


@pytest.mark.slow
@pytest.mark.parametrize("is_masked", [False, True])
def test_copies_that_align_operands_and_gradients_are_kept(is_masked, monkeypatch):
    def attend(q, flat, mask):
        k, bias = flat[3:771].view(q.shape).clone(), flat[5:581].detach().view(24, 24).clone()
        result = sdpa(q, k, k, mask if is_masked else bias)
        return torch.cat([flat[:3], CopiesItsGradient.apply(result.flatten())])

    def with_gradients(function):
        with torch.enable_grad():
            return (y := function(q, flat, mask)), torch.autograd.grad(y, (q, flat), gradient)

    monkeypatch.setattr(timing, "fastest", lambda candidates, handicaps=None: next(iter(candidates)))
    q, flat, gradient = (torch.randn(each, dtype=torch.bfloat16, device="cuda") for each in ((1, 2, 24, 16), 773, 771))
    q, flat, mask = q.requires_grad_(), flat.requires_grad_(), torch.rand(24, 24, device="cuda") < 0.7
    compiled = magi_compile(attend, dynamic_arg_dims={})
    close(with_gradients(compiled), with_gradients(attend), **HALF)
    compiled_only(compiled)


def test_aten_gets_repeated_heads_where_it_has_no_fused_kernel_for_groups(served):
    compiled, given = magi_compile(repeated, dynamic_arg_dims=TOKENS), operands(20, 24, torch.float32)
    close(compiled(*given), repeated(*given))
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        compiled(*given)
    assert "aten::_scaled_dot_product_efficient_attention" in {each.name for each in profile.events()}
    assert count_sites(compiled) == 1 and not served


@pytest.mark.parametrize(
    ("first", "v_width", "handicaps"),
    [
        ("CUDNN", 16, {"ATen": 1.5, "flash": 1}),
        ("CUDNN", 8, {"ATen": 1.5, "efficient": 1}),
        ("FLASH", 16, {"ATen": 1, "cuDNN": 1.5, "flash": 1}),
        (None, 16, {"ATen": 1, "flash": 1}),
    ],
)
def test_attention_with_no_mask_is_autotuned_among_the_enabled_backends(monkeypatch, first, v_width, handicaps):
    def fastest(candidates, given):
        found.update({name: given.get(name, 1) for name in candidates})
        return list(candidates)[1]

    if not attention_backends.is_enabled(attention_backends.CUDNN):
        pytest.skip("this cuDNN is too old")
    monkeypatch.setattr(timing, "fastest", fastest)
    found, site = {}, new_site(is_dynamic=True)
    kinds = dict.fromkeys([first, "FLASH", "CUDNN", "EFFICIENT"] if first else ["FLASH", "EFFICIENT"])
    backends = [*(getattr(SDPBackend, f"{kind}_ATTENTION") for kind in kinds), SDPBackend.MATH]
    q, k, v = (torch.randn(1, 2, 20, each, dtype=torch.bfloat16, device="cuda") for each in (16, 16, v_width))
    expected = sdpa(q, k, v)
    with sdpa_kernel(backends, set_priority=True):
        site.run(q, k, v, None)
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            close(site.run(q, k, v, None), expected, **HALF)
    assert found == handicaps
    assert f"aten::_scaled_dot_product_{list(found)[1].lower()}_attention" in {each.name for each in profile.events()}


def test_attention_with_no_mask_gets_a_site():
    def attend(q, k):
        return sdpa(q, k, k)

    compiled = magi_compile(attend, dynamic_arg_dims={"q": 2, "k": 2})
    for queries, keys in ((20, 24), (3, 9)):
        q, k = (torch.randn(1, 2, each, 16, dtype=torch.bfloat16, device="cuda") for each in (queries, keys))
        close(compiled(q, k), attend(q, k), **HALF)
    assert count_sites(compiled) == 1


def test_a_prompt_in_float32_and_a_users_choice_of_kernel_get_no_site():
    def attend(q, k, v, mask):
        with sdpa_kernel(SDPBackend.EFFICIENT_ATTENTION):
            chosen = repeated(q, k, v, mask)
        return sdpa(chosen.float(), q.float(), q.float())

    compiled, given = magi_compile(attend, dynamic_arg_dims=TOKENS), operands(3, 8)
    close(compiled(*given), attend(*given), **HALF)
    outer = magi_compile(repeated, dynamic_arg_dims=TOKENS)
    with sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION]):
        close(outer(*given), repeated(*given), **HALF)
    assert count_sites(compiled) == count_sites(outer) == 0


@pytest.mark.slow
def test_generate_repeats_no_heads(served):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2, "num_key_value_heads": 1}
    config = transformers.LlamaConfig(vocab_size=50, num_hidden_layers=2, eos_token_id=None, **sizes)
    model, eager = compiled_and_eager(transformers.LlamaForCausalLM(config).cuda().bfloat16().eval())
    options = {"max_new_tokens": 4, "output_logits": True, "return_dict_in_generate": True, "pad_token_id": 0}
    for length, padding in ((17, 5), (20, 1)):
        prompt = torch.randint(1, 50, (2, length), device="cuda")
        prompt[0, :padding] = 0
        given = {"attention_mask": (prompt != 0).long(), "suppress_tokens": list(range(49)), **options}
        close(model.generate(prompt, **given).logits, eager.generate(prompt, **given).logits, **HALF)
    compiled_only(model, traces=2)
    assert [(name, k.size(1)) for name, _, k, *_ in served[-8:]] == [("many queries", 1)] * 2 + [("few queries", 1)] * 6
