"""Rows that no result depends on are not computed, and every other case is left as it is."""

import copy
import functools

import pytest
import torch
from support import close, compiled_and_eager, compiled_only, settings
from torch import nn
from torch.nn import functional as F

from magi_compiler import explain, magi_compile
from magi_compiler.graph import nodes
from magi_compiler.kernels import autotune
from magi_compiler.passes import manager, row_demand
from magi_compiler.runtime.dead_rows import find_dead_rows

WIDTH, LOWEST = 16, torch.finfo(torch.float32).min
ALL, NONE = "qkvo" * 2, ""
LAST_LAYER = "qo"


class Layer(nn.Module):
    def __init__(self, on_keys):
        super().__init__()
        self.q, self.k, self.v, self.o = (nn.Linear(WIDTH, WIDTH) for _ in range(4))
        self.norm, self.on_keys = nn.LayerNorm(WIDTH), on_keys

    def forward(self, x, options):
        q, k, v = (each(x).unflatten(-1, (2, -1)).transpose(1, 2) for each in (self.q, self.k, self.v))
        mixed = F.scaled_dot_product_attention(q, self.on_keys(k), v, **options)
        return self.norm(x + F.gelu(self.o(mixed.transpose(1, 2).flatten(2))))


def by_key(mask):
    return {"attn_mask": mask[:, None, None]}


def first_token(h, mask):
    return h[:, 0].tanh()


class Encoder(nn.Module):
    def __init__(self, head=first_token, options=by_key, on_keys=lambda k: k):
        super().__init__()
        self.layers, self.head, self.options = nn.ModuleList(Layer(on_keys) for _ in range(2)), head, options

    def forward(self, x, mask):
        options = self.options(mask)
        for layer in self.layers:
            x = layer(x, options)
        return self.head(x, mask)


@pytest.fixture(autouse=True)
def skipping(monkeypatch):
    """Has the passes take small models on any backend. Lists the linear layers that each pass changed, by name."""
    found, run = {}, manager.run

    def name(layer):
        return layer.args[1].name.split("_modules_")[-1][0]

    def watched(config, stage, subject, *rest):
        run(config, stage, subject, *rest)
        if stage == "graph":
            row_demand.normalise(subject.graph)
            layers = subject.graph.find_nodes(op="call_function", target=F.linear)
            found["padded"] = "".join(name(x) for x in layers if next(iter(x.users)).target == "masked_fill")
            found["single"] = "".join(name(x) for x in layers if nodes.sizes_of(x)[1] == 1)

    monkeypatch.setattr(manager, "run", watched)
    monkeypatch.setattr(row_demand, "_LEAST_WEIGHTS", 1)
    monkeypatch.setattr(manager, "has_site_pass", lambda config, name: name == "row_mask_fusion")
    return found


def batches(tokens=9):
    """Inputs with padding at the end, at the start and in holes, with none, and with a text that is all padding."""
    places = torch.arange(tokens)
    ends = places < torch.tensor([[tokens], [4], [1]])
    for mask in (ends, ends.flip(1), torch.rand(3, tokens) < 0.5, ends | True, places < torch.tensor([[3], [0], [5]])):
        yield torch.randn(3, tokens, WIDTH), mask
    for poison in (torch.nan, torch.inf, 1e30, -1e9):
        x = torch.randn(3, tokens, WIDTH)
        x[1, -1, 2] = poison
        yield x, ends


def check(model, lengths=(9,), **options):
    model, eager = compiled_and_eager(model.eval(), dynamic_arg_dims={"x": 1, "mask": 1}, **options)
    for x, mask in (batch for tokens in lengths for batch in batches(tokens)):
        with torch.no_grad():
            torch.manual_seed(0)
            found = model(x, mask)
            torch.manual_seed(0)
            close(found, eager(x, mask), check_stride=True)
    compiled_only(model, traces=1)
    return model


def mean_of_tokens(h, mask):
    weights = mask.unsqueeze(-1).expand(h.shape).float()
    return (h * weights).sum(1) / weights.sum(1).clamp(min=1e-9)


def written(h, mask):
    h.mul_(2)
    return h[:, 0].tanh()


def copied_before_a_write(weight, h, mask):
    copied = h.clone()
    return (F.linear(h.relu_(), weight) + copied)[:, 0].tanh()


HEADS = {
    "the first token": (first_token, ALL, LAST_LAYER),
    "the last token": (lambda h, mask: h[:, -1:, :] * 2, ALL, LAST_LAYER),
    "after an ellipsis": (lambda h, mask: h[..., 2, :] * 2, ALL, LAST_LAYER),
    "two tokens": (lambda h, mask: h[:, 0] + h[:, -1], ALL, NONE),
    "a masked mean": (mean_of_tokens, ALL, NONE),
    "a sum under another mask": (lambda h, mask: (h * ~mask[..., None]).sum(1), ALL, NONE),
    "a mask that depends on the result": (lambda h, mask: (h * (h[..., :1] > 0)).sum(1), NONE, NONE),
    "a masked product that is returned": (lambda h, mask: h * mask[..., None], NONE, NONE),
    "a mask times a size": (lambda h, mask: h[:, 0] + (mask[..., None] * h.size(1)).sum(1), ALL, LAST_LAYER),
    "a plain mean": (lambda h, mask: h.mean(1), NONE, NONE),
    "all tokens too": (lambda h, mask: (h[:, 0].tanh(), h), NONE, NONE),
    "a returned slice": (lambda h, mask: h[:, 0], NONE, NONE),
    "a view of the slice": (lambda h, mask: h[:, 0].as_strided((3, 2 * WIDTH), (1, 1)) + 1, NONE, NONE),
    "a copy that must stay one": (lambda h, mask: [(row := h[:, 0]).contiguous().add_(1), row * 2], ALL, NONE),
    "a feature": (lambda h, mask: h[:, :, 0].tanh(), NONE, NONE),
    "a sum over tokens on the way": (lambda h, mask: (h - h.mean(1, keepdim=True))[:, 0].tanh(), NONE, NONE),
    "a running sum": (lambda h, mask: h.cumsum(1)[:, -1].tanh(), NONE, NONE),
    "a slice of all tokens": (lambda h, mask: h.narrow(1, 0, mask.size(1))[:, 0].tanh(), ALL, NONE),
    "a slice from the end": (lambda h, mask: h.narrow(1, -h.size(1), h.size(1))[:, 0].tanh(), ALL, NONE),
    "a branch": (lambda h, mask: torch.cond(mask.any(), torch.sin, torch.cos, (h[:, 0],)), ALL, NONE),
    "a flip": (lambda h, mask: h.flip(1)[:, 0].tanh(), NONE, NONE),
    "a shift": (lambda h, mask: torch.cat([h[:, 1:], h[:, :1]], 1)[:, 0].tanh(), NONE, NONE),
    "a reshape that mixes": (lambda h, mask: h.transpose(1, 2).reshape(h.shape)[:, 0].tanh(), NONE, NONE),
    "dropout": (lambda h, mask: F.dropout(h)[:, 0].tanh(), NONE, NONE),
    "a size from the values": (lambda h, mask: torch.nonzero(h[:, 0]).sum(), NONE, NONE),
    "a write": (written, NONE, NONE),
}


@pytest.mark.parametrize("name", HEADS)
def test_what_the_outputs_read(skipping, name):
    head, padded, single = HEADS[name]
    check(Encoder(head))
    assert skipping == {"padded": padded, "single": single}


def test_the_row_of_a_copy_does_not_see_a_later_write(skipping):
    weight = torch.randn(WIDTH, WIDTH)
    check(Encoder(functools.partial(copied_before_a_write, weight)))
    assert len(skipping["single"]) == 1


def bias(mask, low):
    return {"attn_mask": torch.zeros(mask.shape).masked_fill(~mask, low)[:, None, None]}


def earlier(mask):
    return torch.ones(mask.size(1), mask.size(1), dtype=torch.bool, device=mask.device).tril()


MASKS = {
    "the lowest float": (lambda mask: bias(mask, LOWEST), ALL, LAST_LAYER),
    "minus infinity": (lambda mask: bias(mask, -torch.inf), ALL, LAST_LAYER),
    "a bias that does not hide": (lambda mask: bias(mask, -2.0), ALL, LAST_LAYER),
    "by query": (lambda mask: {"attn_mask": mask[:, None, None] & earlier(mask).T}, ALL, LAST_LAYER),
    "by head": (lambda mask: {"attn_mask": torch.stack([mask, mask.roll(1, 0)], 1)[:, :, None]}, ALL, LAST_LAYER),
    "of queries alone": (lambda mask: {"attn_mask": mask[:, None, :, None]}, NONE, LAST_LAYER),
    "the same for all texts": (lambda mask: {"attn_mask": earlier(mask)}, NONE, LAST_LAYER),
    "none": (lambda mask: {}, NONE, LAST_LAYER),
    "causal": (lambda mask: {"is_causal": True}, NONE, "o"),
    "with dropout": (lambda mask: {**by_key(mask), "dropout_p": 0.5}, NONE, "o"),
}


@pytest.mark.parametrize("name", MASKS)
def test_what_the_mask_hides(skipping, name):
    options, padded, single = MASKS[name]
    check(Encoder(options=options))
    assert skipping == {"padded": padded, "single": single}


def test_the_last_query_of_causal_attention_needs_no_mask(skipping):
    check(Encoder(HEADS["the last token"][0], MASKS["causal"][0]), lengths=(9, 6))
    assert skipping == {"padded": NONE, "single": LAST_LAYER}


def rotated(k):
    angles = torch.arange(k.size(2))[:, None] * torch.linspace(0, 1, k.size(3))
    return k * angles.cos() + torch.cat([-k[..., 4:], k[..., :4]], -1) * angles.sin()


KEYS = {
    "an RMS norm": (lambda k: k * torch.rsqrt(k.pow(2).mean(-1, keepdim=True) + 1e-6), ALL),
    "a high power": (lambda k: k**3 * k**3, ALL),
    "no epsilon": (lambda k: k * torch.rsqrt(k.pow(2).mean(-1, keepdim=True)), NONE),
    "a division": (lambda k: k / k.abs(), NONE),
    "a norm with no epsilon": (lambda k: F.layer_norm(k, (8,), eps=0.0), NONE),
    "a choice of NaN": (lambda k: k.where(torch.arange(8) < 8, torch.tensor(torch.nan)), NONE),
    "a roll": (lambda k: k.roll(1, 2), NONE),
    "angles that each layer makes": (rotated, NONE),
}


@pytest.mark.parametrize("name", KEYS)
def test_no_op_sees_a_dead_row_if_it_could_make_nan_of_it(skipping, name):
    on_keys, padded = KEYS[name]
    check(Encoder(on_keys=on_keys))
    assert skipping["padded"] == padded


def test_nan_in_a_weight_reaches_a_text_that_is_all_padding(skipping):
    model = Encoder(mean_of_tokens)
    model.layers[0].o.weight.data[0, 0] = torch.nan
    check(model)
    assert skipping["padded"] == ALL


class BroadcastEncoder(Encoder):
    def forward(self, x, mask):
        _, x = torch.broadcast_tensors(torch.zeros(WIDTH), x.sum(2, keepdim=True))
        return super().forward(x, mask)


def test_nan_is_looked_for_in_the_tensor_that_a_view_is_of(skipping):
    check(BroadcastEncoder())
    assert skipping["padded"] == ALL


def test_which_tokens_are_dead():
    mask = torch.tensor([[True, True, False, False], [False] * 4])

    def dead(mask, read=(), operand=0.0):
        return find_dead_rows([mask], read, [torch.tensor(operand)])[..., 0].int().tolist()

    assert dead(**{"mask": by_key(mask)["attn_mask"]}, read=[-1]) == [[0, 0, 1, 0], [1, 1, 1, 0]]
    assert dead(bias(mask, LOWEST)["attn_mask"]) == [[0, 0, 1, 1], [0, 0, 0, 0]]
    assert dead(bias(mask, -1e4)["attn_mask"]) == dead(mask[:, None, None], operand=torch.nan) == [[0] * 4] * 2
    assert dead(mask[:, None, None]) == [[0, 0, 1, 1], [0, 0, 0, 0]]
    assert dead(torch.tensor([[0, LOWEST], [torch.inf, LOWEST]])) == [[0, 0]]


def test_training_and_the_switches_leave_all_rows(skipping):
    model, eager = compiled_and_eager(Encoder())
    for each in (model, eager):
        torch.manual_seed(0)
        each(*next(batches())).sum().backward()
    close(model.layers[0].k.weight.grad, eager.layers[0].k.weight.grad)
    assert skipping == {"padded": NONE, "single": NONE}
    skipping.clear()
    check(Encoder(), config_patch=settings(pass_config={"padded_rows": False, "single_rows": False}))
    assert skipping == {"padded": NONE, "single": NONE}


def test_autocast_keeps_its_dtypes(skipping):
    def head(h, mask):
        with torch.autocast("cpu"):
            return F.linear(h, torch.eye(WIDTH))[:, 0] + 1

    model, eager = compiled_and_eager(Encoder(head))
    x, mask = next(batches())
    with torch.no_grad():
        close(model(x, mask), eager(x, mask), atol=0.02)


def test_our_kernel_skips_the_padding_on_inductor(inductor, skipping, monkeypatch):
    monkeypatch.setattr(autotune, "fastest", lambda names: "in-place" if "in-place" in names else "ATen")
    model = check(Encoder(mean_of_tokens), lengths=(9, 200))
    assert all("masked" in each for each in explain(model).kernels if "linear" in each)
    assert [piece.calls for piece in explain(model).variants[0].pieces] == [1, 2, 1]
    assert skipping["padded"] == ALL


@pytest.mark.gpu
@pytest.mark.parametrize("options", ["causal", "by query"])
def test_only_the_last_token_on_a_gpu(inductor, skipping, options):
    model, eager = compiled_and_eager(Encoder(HEADS["the last token"][0], MASKS[options][0]).cuda())
    x, mask = (each.cuda() for each in next(batches()))
    with torch.no_grad():
        close(model(x, mask), eager(x, mask), atol=1e-3)
    compiled_only(model)
    assert skipping["padded"] == NONE and skipping["single"].endswith("o")


@pytest.mark.slow
def test_models_of_transformers(skipping):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 4, "num_hidden_layers": 2}
    mask = (torch.arange(9) < torch.tensor([[9], [4]])).long()
    ids = torch.randint(1, 50, mask.shape)

    def run(model, **inputs):
        eager = copy.deepcopy(model.eval())
        with torch.no_grad():
            found, expected = magi_compile(model)(ids, mask, **inputs), eager(ids, mask, **inputs)
        close(found.logits, expected.logits)
        compiled_only(model)
        return found, expected

    run(transformers.BertForSequenceClassification(transformers.BertConfig(vocab_size=50, **sizes)))
    assert (len(skipping["padded"]), len(skipping["single"])) == (12, 4)
    llama = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=50, num_key_value_heads=2, **sizes))
    found, expected = run(llama, logits_to_keep=1)
    close(found.past_key_values.layers[1].keys, expected.past_key_values.layers[1].keys)
    assert skipping == {"padded": NONE, "single": "qogudl"}
