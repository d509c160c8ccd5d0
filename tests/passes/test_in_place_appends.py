"""Appending to a cache where it lies: that it happens, and that nothing but the strides shows it."""

import copy
import io
import pickle

import pytest
import torch
from support import close, compiled_and_eager, compiled_only, settings

from magi_compiler import explain, magi_compile, magi_register_custom_op, register_backend, verify
from magi_compiler.backends.eager import EagerBackend


@pytest.fixture(autouse=True)
def no_grad():
    with torch.no_grad():
        yield


class Cache:
    def __init__(self, keys):
        self.keys = keys


def attend(cache, x):
    cache.keys = torch.cat([cache.keys, x], dim=1)
    return (x @ cache.keys.transpose(1, 2)).softmax(-1) @ cache.keys


class Pair:
    """One cache under a compiled step, and one under the eager step. `do` applies a function to both."""

    def __init__(self, step=attend, device="cpu", **options):
        self.step, self.compiled, self.device = step, magi_compile(step, **options), device
        self.ours = Cache(keys=torch.randn(2, 3, 4, device=device))
        self.eager = copy.deepcopy(self.ours)

    def do(self, function):
        return function(self.ours), function(self.eager)

    def advance(self, steps=1, rows=1):
        """Returns how many of the steps moved the cache to other memory."""
        moves = 0
        for _ in range(steps):
            x, address = torch.randn(2, rows, 4, device=self.device), self.ours.keys.untyped_storage().data_ptr()
            close(self.compiled(self.ours, x), self.step(self.eager, x))
            close(*copy.deepcopy(self.do(vars)))  # `close` leaves its arguments in a reference cycle
            moves += self.ours.keys.untyped_storage().data_ptr() != address
        return moves


def whole(tensor):
    return torch.empty(0, device=tensor.device).set_(tensor.untyped_storage())


def test_a_cache_grows_in_place_with_little_to_spare_and_no_new_trace(backend):
    pair = Pair()
    pair.advance(3)
    before = compiled_only(pair.compiled)
    assert 0 < pair.advance(700) <= 11
    compiled_only(pair.compiled, traces=before.traces, piece_compiles=before.piece_compiles)
    keys = pair.ours.keys
    assert keys.numel() < whole(keys).numel() <= 1.25 * keys.numel()
    assert whole(keys).count_nonzero() == keys.count_nonzero()


KEEPERS = {
    "the tensor": lambda cache: cache.keys,
    "a view": lambda cache: cache.keys[:, 1:],
    "a detached one": lambda cache: cache.keys.detach(),
    "an array": lambda cache: cache.keys.numpy(),
    "a capsule": lambda cache: torch.utils.dlpack.to_dlpack(cache.keys),
    "the storage": lambda cache: cache.keys.untyped_storage(),
    "a shallow copy": copy.copy,
}


def as_tensor(kept):
    if isinstance(kept, torch.UntypedStorage):
        return torch.empty(0).set_(kept)
    return kept.keys if isinstance(kept, Cache) else torch.from_dlpack(kept)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_what_a_user_keeps_of_the_old_keys_is_apart_from_the_new(mode):
    with mode():
        pair = Pair()
        for name, keep in KEEPERS.items():
            pair.advance(3)
            assert pair.advance() == 0, name
            kept, expected = pair.do(keep)
            assert pair.advance() == 1, name
            kept, _ = as_tensor(kept).fill_(7), as_tensor(expected).fill_(7)
            pair.advance()
            pair.do(lambda cache: cache.keys.mul_(0.5).sum())
            assert (kept == 7).all(), name


def test_cropping_reuses_memory_only_if_the_longer_tensor_is_gone():
    def crop(cache):
        cache.keys = cache.keys[:, :-3]

    pair = Pair()
    pair.advance(8)
    pair.do(crop)
    assert pair.advance() == 0
    assert whole(pair.ours.keys).count_nonzero() == pair.ours.keys.numel()
    kept, expected = pair.do(lambda cache: cache.keys)
    pair.do(crop)
    assert pair.advance(2) == 1
    close(kept, expected)


def test_copies_and_other_changes_of_a_cache():
    def saved(cache):
        torch.save(cache.keys, file := io.BytesIO())
        return torch.load(io.BytesIO(file.getvalue()))

    pair = Pair()
    pair.advance(3)
    traces = explain(pair.compiled).traces
    for change in (
        lambda cache: copy.deepcopy(cache.keys),
        lambda cache: pickle.loads(pickle.dumps(cache.keys)),
        saved,
        lambda cache: cache.keys[[1, 0]],
        lambda cache: cache.keys[:, ::2],
        lambda cache: cache.keys.share_memory_(),
    ):
        pair.ours.keys, pair.eager.keys = pair.do(change)
        assert [pair.advance(), pair.advance(2)] == [1, 0]
    compiled_only(pair.compiled, traces=traces)
    with torch.inference_mode():
        assert [pair.advance(), pair.advance(2)] == [1, 0]
        assert pair.ours.keys.is_inference()
    pair.advance()
    assert not pair.ours.keys.is_inference()
    assert verify(pair.compiled, pair.ours, torch.randn(2, 1, 4))


def test_the_memory_of_an_array_is_left_alone():
    pair = Pair()
    pair.advance(3)
    array = torch.ones(2, 20, 4).numpy()
    pair.do(lambda cache: setattr(cache, "keys", torch.from_numpy(array)[:, :5]))
    pair.advance(2)
    assert (array == 1).all()


def test_a_write_to_the_old_keys_through_another_storage():
    def step(cache, alias, x):
        alias.add_(1)
        return attend(cache, x)

    results = []
    for each in (magi_compile(step, dynamic_arg_dims={"cache.keys": 1}), step):
        array = torch.ones(2, 3, 4).numpy()
        results.append(each(Cache(torch.from_numpy(array)), torch.from_numpy(array), torch.ones(2, 1, 4)))
    close(*results)


def test_a_call_that_keeps_the_old_keys():
    def step(cache, x):
        cache.before = cache.keys
        return attend(cache, x)

    pair = Pair(step)
    pair.advance(4)
    pair.do(lambda cache: cache.before.zero_())
    pair.advance(2)
    aliases = pair.do(lambda cache: cache.keys.detach())
    pair.advance()
    for alias in aliases:
        alias.zero_()
    assert not pair.ours.before.any()
    compiled_only(pair.compiled)


def test_a_call_that_raises_leaves_the_cache_as_it_was():
    def step(cache, x):
        keys = torch.cat([cache.keys, x], dim=1)
        result = torch.linalg.cholesky(keys[:, -1:, :1].abs().log() + 99)
        cache.keys = keys
        return result

    pair = Pair(step)
    pair.advance(4)
    with pytest.raises(torch.linalg.LinAlgError):
        pair.compiled(pair.ours, torch.zeros(2, 1, 4))
    assert torch.equal(pair.ours.keys, pair.eager.keys)
    pair.advance(2)
    assert pair.advance() == 0


def test_a_call_that_raises_after_an_append_keeps_it():
    def step(cache, x):
        cache.keys = torch.cat([cache.keys, x], dim=1)
        return torch.linalg.cholesky(cache.keys[:, -1:, :1].abs().log() + 99)

    pair = Pair(step, config_patch=settings(fullgraph=True))
    pair.advance(4)
    for function, cache in ((pair.compiled, pair.ours), (step, pair.eager)):
        with pytest.raises(torch.linalg.LinAlgError):
            function(cache, torch.zeros(2, 1, 4))
    assert torch.equal(pair.ours.keys, pair.eager.keys)
    pair.advance(2)
    assert pair.advance() == 0


def test_a_window_slides_and_several_rows_are_added(backend):
    def step(cache, x):
        keys = torch.cat((cache.keys, x), 1)
        cache.keys = keys[:, x.shape[1] :]
        return keys.sum(1)

    pair = Pair(step, dynamic_arg_dims={"cache.keys": 1, "x": 1})
    pair.advance(2, rows=2)
    traces = explain(pair.compiled).traces
    assert 0 < pair.advance(40, rows=2) + pair.advance(20, rows=3) <= 3
    compiled_only(pair.compiled, traces=traces)


@pytest.mark.slow
def test_views_of_the_result_that_ops_between_pieces_make(inductor):
    def step(cache, x):
        cache.keys = torch.cat([cache.keys, x], dim=1)
        left, right = cache.keys.unflatten(2, (2, 2)).permute(2, 0, 1, 3).unbind()
        return (left * right.flip(1)).sum(1)

    pair = Pair(step, config_patch=lambda config: setattr(config.pass_config, "skip_ops", ["permute"]))
    pair.advance(3)
    assert pair.advance(3) == 0
    compiled_only(pair.compiled)


def test_lists_dicts_and_buffers_hold_caches_too():
    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("rows", torch.ones(2, 3))
            self.listed, self.named = [torch.ones(3, 2)], {"last": torch.ones(3, 2)}

        def forward(self, x):
            self.rows = torch.cat([self.rows, x[None]])
            self.listed[0] = torch.concat([self.listed[0], x[:, None]], dim=-1)
            self.named["last"] = torch.cat([self.named["last"], x[:, None]], 1)
            return self.rows.sum(0) + self.listed[0].sum(1) + self.named["last"].mean(1)

        def held(self):
            return self.listed[0], self.named["last"], self.rows

    model, eager = compiled_and_eager(Model())
    addresses = []
    for x in torch.randn(6, 3):
        close(model(x), eager(x))
        addresses.append([each.data_ptr() for each in model.held()[:2]])
    close(model.held(), eager.held())
    assert addresses[-1] == addresses[-2]


@magi_register_custom_op("appends::dense_sum", mutates_args=())
def dense_sum(x: torch.Tensor) -> torch.Tensor:
    return x.view(-1).sum().expand_as(x).clone()


@pytest.mark.parametrize(
    "use",
    [lambda keys: keys.view(-1).sum(), dense_sum, lambda keys: keys.as_strided((9,), (2,)) + 1, torch.Tensor.neg_],
)
def test_a_result_that_must_be_dense_or_is_written_to_is_copied(use):
    def step(cache, x):
        cache.keys = torch.cat([cache.keys, x], dim=1)
        return use(cache.keys).sum()

    pair = Pair(step)
    pair.advance(4)
    assert pair.ours.keys.is_contiguous()


def assuming(assume):
    """Settings for a backend that asks this of the stride which holds the capacity."""

    def compile(self, piece):
        assume(next(each for each in piece.example_inputs() if isinstance(each, torch.Tensor)).stride(0))
        return EagerBackend.compile(self, piece)

    register_backend("assuming", type("Assuming", (EagerBackend,), {"compile": compile}))
    return settings(backend="assuming")


@pytest.mark.parametrize("assume", [int, lambda stride: bool(stride % 8)])
def test_a_backend_may_assume_nothing_of_the_capacity(assume):
    pair = Pair(config_patch=assuming(assume))
    pair.advance(3)
    assert pair.advance(80) == 1
    assert any("only some capacities" in note for note in explain(pair.compiled).notes)


def test_an_upper_bound_on_the_capacity_becomes_one_on_the_length():
    pair = Pair(config_patch=assuming(lambda stride: bool(stride < 600)))
    pair.advance(30)
    compiled_only(pair.compiled, traces=2)
    pair.advance(30)
    assert explain(pair.compiled).traces == 3


def test_eager_strides_stay_without_the_pass_with_gradients_and_for_other_results():
    pair = Pair(config_patch=lambda config: setattr(config.pass_config, "in_place_appends", False))
    pair.advance(4)
    assert pair.ours.keys.is_contiguous()

    step, cache = magi_compile(attend), Cache(keys=torch.ones(2, 3, 4))
    with torch.enable_grad():
        for _ in range(3):
            step(cache, torch.ones(2, 1, 4, requires_grad=True))
    assert cache.keys.is_contiguous()

    joined = magi_compile(lambda cache, x: torch.cat([cache.keys, x], 1), dynamic_arg_dims={"cache.keys": 1})
    assert joined(cache, torch.ones(2, 1, 4)).is_contiguous()


@pytest.mark.gpu
@pytest.mark.parametrize("graphs", ["NONE", "AUTO", "FULL"])
def test_a_cache_on_a_gpu(inductor, graphs):
    pair = Pair(device="cuda", config_patch=settings(cudagraph_mode=graphs))
    pair.advance(3)
    assert pair.advance(5) == 0
    compiled_only(pair.compiled)


def language_model(kind, **options):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = getattr(transformers, f"{kind}Config")(
        vocab_size=50, num_hidden_layers=2, initializer_range=0.3, eos_token_id=None, **sizes, **options
    )
    return getattr(transformers, f"{kind}ForCausalLM")(config).eval()


def generate(model, prompt, tokens, **options):
    """The output, and how many times the last layer's values moved from one step to the next."""
    addresses = []

    def note(model, args, output):
        cache = next(each for each in output.values() if hasattr(each, "layers"))
        addresses.append(cache.layers[-1].values.untyped_storage().data_ptr())

    with model.register_forward_hook(note):
        output = model.generate(prompt, max_new_tokens=tokens, return_dict_in_generate=True, **options)
    return output, sum(a != b for a, b in zip(addresses, addresses[1:], strict=False))


@pytest.mark.slow
def test_generate_appends_in_place(inductor):
    model, eager = compiled_and_eager(language_model("Llama"))
    prompt = torch.randint(3, 50, (2, 9))
    options = {"attention_mask": torch.ones_like(prompt).triu(), "output_logits": True}
    output, moves = generate(model, prompt, 80, **options)
    close(output.logits, generate(eager, prompt, 80, **options)[0].logits, atol=1e-4)
    assert moves == 2
    compiled_only(model, traces=2, piece_compiles=6)


@pytest.mark.slow
def test_ways_of_generating_with_and_without_a_sliding_window():
    windows = {"use_sliding_window": True, "sliding_window": 12, "layer_types": ["full_attention", "sliding_attention"]}
    model, eager = compiled_and_eager(language_model("Qwen2", **windows))
    prompt, assistant = torch.randint(3, 50, (1, 9)), language_model("Qwen2", **windows)
    assert generate(model, prompt, 40)[1] <= 2
    for way in ({}, {"num_beams": 3}, {"assistant_model": assistant}, {"prompt_lookup_num_tokens": 3}):
        assert torch.equal(*(generate(each, prompt, 30, **way)[0].sequences for each in (model, eager))), way
    assert explain(model).eager_calls == 0
