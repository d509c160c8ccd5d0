"""A bare `magi_compile(model)` under the ways in which libraries call a model."""

import collections
import copy
import importlib
import inspect
import os
import pickle
import sys
import warnings

import pytest
import torch
import transformers
from support import close, compiled_and_eager, compiled_only, settings
from torch import nn

from magi_compiler import MagiWarning, disabled, explain, magi_compile
from magi_compiler._torch.dynamo import dynamic_dims

TOKENS = {"vocab_size": 50, "pad_token_id": 0, "eos_token_id": 1, "bos_token_id": 2}
LAYER = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 4}
LAYERS = {
    f"{half}_{name}": size
    for half in ("encoder", "decoder")
    for name, size in (("layers", 1), ("attention_heads", 2), ("ffn_dim", 16))
}
SETTINGS = {
    "LlamaForCausalLM": {**LAYER, "num_key_value_heads": 2},
    "GPT2LMHeadModel": {"n_embd": 16, "n_layer": 1, "n_head": 2},
    "BartForConditionalGeneration": {"d_model": 16, **LAYERS},
    "T5ForConditionalGeneration": {"d_model": 16, "d_kv": 8, "num_layers": 1, "decoder_start_token_id": 0},
}


def tiny(name):
    kind = getattr(transformers, name)
    return kind(kind.config_class(**SETTINGS[name], **TOKENS)).eval()


def prompts(batch, length, padding):
    mask = torch.ones(batch, length, dtype=torch.long)
    mask[0, :padding] = 0
    return {"input_ids": torch.randint(3, 50, (batch, length)) * mask, "attention_mask": mask}


def logits(model, inputs, **options):
    torch.manual_seed(1)
    options = {"min_new_tokens": 3, "max_new_tokens": 3, "return_dict_in_generate": True, **options}
    return model.generate(**inputs, output_logits=True, **options).logits


@pytest.mark.parametrize(
    "name, backend, traces",
    [
        ("GPT2LMHeadModel", "eager", 3),
        pytest.param("LlamaForCausalLM", "inductor", 3, marks=pytest.mark.slow),
        pytest.param("BartForConditionalGeneration", "inductor", 5, marks=pytest.mark.slow),
        pytest.param("T5ForConditionalGeneration", "eager", 5, marks=pytest.mark.slow),
    ],
    indirect=["backend"],
)
def test_generate_settles(name, backend, traces):
    model, eager = compiled_and_eager(tiny(name))
    for index, sizes in enumerate([(2, 5, 0), (3, 1, 0), (4, 9, 2), (2, 2, 0), (5, 3, 1)]):
        inputs, options = prompts(*sizes), {"do_sample": index % 2 == 1}
        close(logits(model, inputs, **options), logits(eager, inputs, **options))
    assert compiled_only(model).traces <= traces
    if model.config.is_encoder_decoder:
        compiled_only(model.get_encoder())


def test_the_mask_is_given_back_only_where_it_saves_a_trace():
    def is_masked(model, length):
        inputs = prompts(2, length, 0)["input_ids"]
        name = "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"
        step = {"attention_mask": None, name: transformers.DynamicCache()}
        return "attention_mask" in model.prepare_inputs_for_generation(inputs, **step)

    model = pickle.loads(pickle.dumps(magi_compile(tiny("GPT2LMHeadModel"))))
    assert is_masked(model, 5) and is_masked(model, 5000) and not is_masked(model, 20000)
    with disabled():
        assert not is_masked(model, 5)
    assert not is_masked(magi_compile(model, dynamic_arg_dims={"input_ids": 1}), 5)


def test_a_long_prompt_takes_the_programs_of_a_short_one():
    model, eager = compiled_and_eager(tiny("LlamaForCausalLM"))
    for length in (5, 2100):
        inputs = prompts(1, length, 0)
        close(logits(model, inputs), logits(eager, inputs))
    compiled_only(model, traces=2)


def video_transformer():
    sizes = {"num_attention_heads": 2, "attention_head_dim": 12, "text_dim": 8, "freq_dim": 8, "ffn_dim": 8}
    model = importlib.import_module("diffusers").WanTransformer3DModel(num_layers=1, rope_max_seq_len=16, **sizes)
    return model, lambda n: (torch.randn(n, 16, n, 2 * n, 2 * n + 2), torch.ones(n), torch.randn(n, n + 3, 8))


def speech_model():
    convolutions = {"conv_dim": [8, 8], "conv_stride": [5, 2], "conv_kernel": [10, 3], "num_conv_pos_embeddings": 4}
    model = transformers.Wav2Vec2Model(transformers.Wav2Vec2Config(**LAYER, **convolutions))
    return model, lambda n: (torch.randn(n, 101 * n), torch.ones(n, 101 * n, dtype=torch.long))


def detector():
    backbone = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[8], depths=[1], out_features=["stage1"])
    model = transformers.DetrModel(transformers.DetrConfig(backbone_config=backbone, d_model=16, **LAYERS))
    return model, lambda n: (torch.randn(n, 3, 9 * n, 13 * n), torch.ones(n, 9 * n, 13 * n, dtype=torch.long))


@pytest.mark.slow
@pytest.mark.parametrize("make", [video_transformer, speech_model, detector])
def test_models_of_video_sound_and_images_start_dynamic(make):
    model, inputs_of_size = make()
    model, eager = compiled_and_eager(model.eval())
    for inputs in map(inputs_of_size, (2, 3, 5)):
        with torch.no_grad():
            close(model(*inputs)[0], eager(*inputs)[0])
    compiled_only(model, traces=1)


@pytest.mark.parametrize("dynamic_arg_dims, traces", [(None, 1), ({}, 2)])
def test_a_dict_of_tokens_starts_dynamic(dynamic_arg_dims, traces):
    def function(features):
        return features["input_ids"] * features["attention_mask"] + features["token_type_ids"]

    compiled = magi_compile(function, dynamic_arg_dims=dynamic_arg_dims)
    for sizes in ((2, 5, 0), (3, 9, 1), (4, 4, 0)):
        features = collections.UserDict(prompts(*sizes), token_type_ids=torch.ones(sizes[:2], dtype=torch.long))
        close(compiled(features), function(features))
    compiled_only(compiled, traces=traces)


@pytest.mark.parametrize("sizes", [(1, 3), (3, 1)])
@pytest.mark.parametrize(
    "function, traces",
    [
        (lambda x: torch.cat([x, x * 2], 1).softmax(1), 1),
        (lambda x: x.squeeze(1) * 2, 2),
        (lambda x: x * 2 if x.shape[1] > 1 else x * 3, 2),
    ],
)
def test_size_one_shares_a_program_only_where_it_acts_like_any_size(function, traces, sizes):
    compiled = magi_compile(function, dynamic_arg_dims={"x": 1})
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", MagiWarning)
        for size in sizes:
            x = torch.randn(2, size, 4)
            with dynamic_dims.loosened([(x, 1)]):
                close(compiled(x), function(x))
    compiled_only(compiled, traces=traces)


class Coder(nn.Module):
    def __init__(self):
        super().__init__()
        self.down, self.up = nn.Linear(4, 2), nn.Linear(2, 4)

    def encode(self, x):
        return self.down(x)

    def decode(self, z):
        return self._widen(z).tanh()

    def _widen(self, z):
        return self.up(z)

    def sample(self, count):
        return self._widen(torch.ones(count, 2))

    def last_weight(self):
        return self.up.weight

    def forward(self, x):
        return self.decode(self.encode(x))


@pytest.mark.parametrize("again", [lambda model: model, copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_encode_and_decode_are_compiled_with_forward(again):
    model, eager = compiled_and_eager(Coder())
    model, x = again(model), torch.randn(3, 4)
    close(model.forward.original(x), eager(x))
    assert explain(model).traces == 0
    close(model.decode(model.encode(x)), eager(x))
    compiled_only(model.decode, traces=1)
    close(model(x), eager(x))
    compiled_only(model, traces=3)


@pytest.mark.slow
def test_a_diffusers_autoencoder_decodes_compiled():
    from diffusers import AutoencoderKL

    vae, eager = compiled_and_eager(AutoencoderKL(block_out_channels=(4,), norm_num_groups=2).requires_grad_(False))
    latents = torch.randn(2, 4, 4, 4)
    close(vae.decode(latents).sample, eager.decode(latents).sample)
    compiled_only(vae, traces=1)


def test_an_entry_method_that_cannot_be_compiled_still_works():
    class Printing(Coder):
        def decode(self, z):
            print("decoding")
            return self.up(z)

    model, eager = compiled_and_eager(Printing(), config_patch=settings(fullgraph=True))
    with pytest.warns(MagiWarning, match="runs eagerly"):
        close(model.decode(torch.ones(2)), eager.decode(torch.ones(2)))


def test_a_break_in_an_entry_that_forward_calls_warns_once():
    class Printing(Coder):
        def decode(self, z):
            print("decoding")
            return self.up(z)

    model, eager = compiled_and_eager(Printing())
    with pytest.warns(MagiWarning, match="graph break") as caught:
        close(model(torch.ones(4)), eager(torch.ones(4)))
    assert len(caught) == 1 and compiled_only(model.decode)


def test_another_method_warns_while_forward_has_not_run():
    model, used = magi_compile(Coder()), magi_compile(Coder())
    with pytest.warns(MagiWarning, match="Coder.sample ran uncompiled.*method_name='sample'"):
        model.sample(2)
    with warnings.catch_warnings():
        warnings.simplefilter("error", MagiWarning)
        model.sample(2), model.last_weight()
        used(torch.ones(4)), used.sample(2)
        named = magi_compile(magi_compile(Coder()), method_name="sample")
        named.sample(2)
    compiled_only(named, traces=1)


def test_the_methods_of_a_decorated_class_warn_while_forward_has_not_run():
    kind = magi_compile(type("Decorated", (Coder,), {}))
    with pytest.warns(MagiWarning, match="Decorated.decode ran uncompiled.*method_name='decode'"):
        kind().decode(torch.ones(2))
    for used in (kind(), copy.deepcopy(kind())):
        used(torch.ones(4)), used.sample(2), used.decode(torch.ones(2))
        compiled_only(used)


def accelerate_hook(model):
    from accelerate.hooks import ModelHook, add_hook_to_module

    add_hook_to_module(model, ModelHook())


def diffusers_hooks(model):
    from diffusers.hooks import HookRegistry, ModelHook

    for name in ("inner", "outer"):
        HookRegistry.check_if_exists_or_initialize(model).register_hook(ModelHook(), name)


@pytest.mark.parametrize("hook", [accelerate_hook, diffusers_hooks])
def test_explain_looks_behind_hooks(hook):
    model, eager = compiled_and_eager(nn.Linear(2, 2))
    hook(model)
    close(model(torch.ones(2)), eager(torch.ones(2)))
    compiled_only(model, traces=1)
    compiled_only(model.forward, traces=1)


EDITED = """
import torch
from magi_compiler import magi_compile

{header}

@magi_compile
def function(x, shift={number}):
    return x * {number} + shift

class Base(torch.nn.Module):
    def forward(self, x):
        return x * {number}

@magi_compile
class Whole(Base):
    def forward(self, x):
        return super().forward(x) + {number}

class Part(Base):
    @magi_compile
    def forward(self, x):
        return super().forward(x) + {number}

class Plain(Base):
    def forward(self, x):
        return super().forward(x) + {number}
"""


# IPython patches the functions that were edited, and runs the whole module again if more than that has changed.
@pytest.mark.parametrize("header", ["", "for _ in range({number}): pass"])
def test_autoreload(header, tmp_path, monkeypatch):
    autoreload = pytest.importorskip("IPython.extensions.autoreload")

    def edit(number):
        (path := tmp_path / "edited.py").write_text(EDITED.replace("{header}", header).format(number=number))
        os.utime(path, (2e9 + 10 * number,) * 2)

    edit(2)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "edited", raising=False)
    module = importlib.import_module("edited")
    reloader = autoreload.ModuleReloader()
    reloader.enabled = True
    targets = [module.function, module.Whole(), module.Part(), magi_compile(module.Plain())]
    for number in (2, 3, 4):
        edit(number)
        reloader.check()
        for target in targets:
            close(target(torch.ones(2)), torch.full((2,), 2.0 * number))
            compiled_only(target)
    del sys.modules["edited"]
