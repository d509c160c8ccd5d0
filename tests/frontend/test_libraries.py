"""The one line, where the user of a pipeline or a trainer would put it."""

import copy
import itertools
import pickle

import pytest
import torch
import transformers
from support import close, compiled_and_eager, compiled_only, gradients, settings
from torch import nn
from torch.utils.checkpoint import checkpoint

from magi_compiler import MagiWarning, explain, magi_compile
from magi_compiler._torch import versions
from magi_compiler.errors import TargetError

WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "good", "bad"]
BERT = {"vocab_size": len(WORDS), "hidden_size": 12, "intermediate_size": 8, "num_hidden_layers": 1}


@pytest.mark.parametrize("name", ["BertModel", "BertForSequenceClassification"])
def test_the_order_of_a_tokenizers_keys_costs_no_trace(name):
    """A pipeline collates them through a set, so each process has its own order."""
    model, eager = compiled_and_eager(
        getattr(transformers, name)(transformers.BertConfig(**BERT)).eval().requires_grad_(False)
    )
    ones = torch.ones(2, 3, dtype=torch.long)
    inputs = {"input_ids": ones * 5, "attention_mask": ones.tril(), "token_type_ids": ones * 0}
    for order in itertools.permutations(inputs.items()):
        close(model(**dict(order))[0], eager(**inputs)[0])
    compiled_only(model, traces=1)


def test_a_pipeline_of_transformers_has_its_model_compiled():
    tokenizer = transformers.BertTokenizer(vocab={word: index for index, word in enumerate(WORDS)})
    model = transformers.BertForSequenceClassification(transformers.BertConfig(**BERT)).eval()
    pipe = transformers.pipeline("text-classification", model=model, tokenizer=tokenizer, device="cpu")
    texts = ["good", "bad bad", "good bad good"]
    expected = [each["score"] for each in pipe(texts)]
    assert magi_compile(pipe) is pipe
    close([each["score"] for each in pipe(texts)], expected)
    compiled_only(pipe, traces=1)
    compiled_only(model, traces=1)


def test_a_pipeline_of_diffusers_has_its_models_compiled():
    from diffusers import AutoencoderKL, DiffusionPipeline

    class Pipeline(DiffusionPipeline):
        def __init__(self, vae, text_encoder):
            self.vae, self.text_encoder = vae, text_encoder

    pipe = Pipeline(AutoencoderKL(block_out_channels=(4,), norm_num_groups=2), nn.Linear(2, 2))
    magi_compile(pipe, model_tag="mine")
    assert explain(pipe.vae).tag == "mine/vae" and "forward" not in vars(pipe.text_encoder)


def test_an_object_that_only_holds_a_model():
    class Trainer:
        def __init__(self):
            self.model = nn.Sequential(nn.Linear(2, 2), nn.Tanh())

    trainer = Trainer()
    with pytest.raises(TargetError, match="decorate a module that it holds: model"):
        magi_compile(trainer)
    with pytest.raises(TargetError, match="not decorated"):
        explain(trainer)
    magi_compile(trainer.model[0])
    trainer.model(torch.ones(2))
    assert compiled_only(trainer, traces=1).tag == "Trainer" and compiled_only(trainer.model, traces=1)


def test_decorating_generate_says_what_to_decorate_instead():
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(n_embd=4, n_layer=1, n_head=1))
    with pytest.warns(MagiWarning, match="generate is a Python loop.*Pass the model itself"):
        magi_compile(model.generate)


class Backbone(nn.Sequential):
    def forward_features(self, x):
        return self.body(x).relu()

    def forward_head(self, x):
        return self.head(x)

    def forward(self, x):
        return self.forward_head(self.forward_features(x))


def test_the_features_of_a_backbone_are_compiled_and_named_in_the_report():
    model = Backbone()
    model.body, model.head = nn.Linear(4, 4), nn.Linear(4, 2)
    model, eager = compiled_and_eager(model)
    close(model(torch.ones(4)), eager(torch.ones(4)))
    close(model.forward_features(torch.ones(4)), eager.forward_features(torch.ones(4)))
    assert compiled_only(model, traces=2).reasons[1] == "first call, in Backbone.forward_features"


class LightningModule(nn.Module):
    """What we know of it. The example has the real one, which takes seconds to import."""

    def forward(self, x):
        raise NotImplementedError

    def training_step(self, batch): ...

    validation_step = test_step = predict_step = training_step


LightningModule.__module__ = LightningModule.training_step.__module__ = "lightning.pytorch.core.module"


class Base(LightningModule):
    def __init__(self):
        super().__init__()
        self.encoder, self.criterion, self.unused = nn.Linear(4, 2), nn.MSELoss(), nn.Linear(1, 1)

    def setup(self):
        torch.manual_seed(1)
        self.decoders = nn.ModuleList([nn.Linear(2, 2), nn.Linear(2, 4)])

    def training_step(self, batch):
        print("logged")
        return self._loss(batch)

    def validation_step(self, batch):
        return self._loss(batch)

    def _loss(self, x):
        hidden = self.encoder(x)
        for decoder in self.decoders:
            hidden = decoder(hidden)
        return self.criterion(hidden, x)


@pytest.mark.parametrize(
    "make",
    [
        lambda: magi_compile(Base()),
        lambda: copy.deepcopy(magi_compile(Base())),
        lambda: pickle.loads(pickle.dumps(magi_compile(Base()))),
        lambda: magi_compile(type("Decorated", (Base,), {}))(),
    ],
    ids=["instance", "copy", "pickle", "class"],
)
def test_the_layers_that_a_step_calls_are_compiled(make):
    model, eager, x = make(), Base(), torch.randn(3, 4)
    eager.load_state_dict(model.state_dict())
    for each in (model, eager):
        each.setup()
        each.training_step(x).backward()
    close(*([weight.grad for weight in each.parameters()] for each in (model, eager)))
    close(model.validation_step(x), eager.validation_step(x))
    assert "first call, in self.decoders" in compiled_only(model, traces=3, cache_hits=0, breaks=[]).reasons
    assert "forward" not in {*vars(model.criterion), *vars(model.unused)}
    assert model.state_dict().keys() == eager.state_dict().keys()


def test_a_step_that_calls_forward_has_one_program():
    class Whole(Base):
        def forward(self, x):
            return self.unused(self.encoder(x)[:, :1])

        def training_step(self, batch):
            return self(batch).sum()

    model, eager = compiled_and_eager(Whole())
    close(model.training_step(torch.ones(3, 4)), eager.training_step(torch.ones(3, 4)))
    assert compiled_only(model, traces=1) and "forward" not in vars(model.encoder)


def test_a_step_that_calls_no_layer_warns():
    class Functional(Base):
        def training_step(self, batch):
            return (batch @ self.encoder.weight.T).sum()

    with pytest.warns(MagiWarning, match="Functional.training_step ran uncompiled"):
        magi_compile(Functional()).training_step(torch.ones(3, 4))


needs_undone_writes = pytest.mark.skipif(versions.release() < (2, 13), reason="this Dynamo refuses every such write")


@needs_undone_writes
@pytest.mark.parametrize("is_undone", [True, False])
def test_a_checkpoint_may_set_an_attribute_if_it_sets_it_back(is_undone):
    class Scoped(nn.Linear):
        def scoped(self, x):
            before, self.scope = self.scope, {"shift": x.sin()}
            try:
                return super().forward(x).tanh() + self.scope["shift"]
            finally:
                if is_undone:
                    self.scope = before

        def forward(self, x):
            return checkpoint(self.scoped, x.cos(), use_reentrant=False) * 2

    model = Scoped(4, 4)
    model.scope = None
    (model, eager), x = compiled_and_eager(model, config_patch=settings(fullgraph=False)), torch.randn(3, 4)
    close([gradients(model, x), model.scope], [gradients(eager, x), eager.scope])
    assert bool(compiled_only(model).breaks) != is_undone


def test_the_break_is_where_a_tensor_starts_to_require_gradients():
    def function(x):
        y = x.sin()
        y.requires_grad_(True)
        return y.cos() + torch.func.grad(torch.sum)(x)

    compiled, x = magi_compile(function, config_patch=settings(fullgraph=False)), torch.randn(3)
    with torch.no_grad():
        close(compiled(x), function(x))
    assert (found := compiled(x)).requires_grad
    close(found, function(x))
    assert [each.line for each in compiled_only(compiled).breaks] == [function.__code__.co_firstlineno + 2]


@needs_undone_writes
@pytest.mark.slow
@pytest.mark.parametrize("lora", [False, True])
def test_checkpointed_layers_are_compiled(lora):
    from peft import LoraConfig, get_peft_model

    sizes = {**BERT, "num_hidden_layers": 2, "num_attention_heads": 2, "use_cache": False}

    def step(decorate):
        torch.manual_seed(0)
        model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes))
        model.gradient_checkpointing_enable()
        if lora:
            model = get_peft_model(model, LoraConfig(r=2, task_type="CAUSAL_LM", init_lora_weights=False))
        tokens = torch.randint(len(WORDS), (2, 5))
        decorate(model.train())(input_ids=tokens, labels=tokens.clone()).loss.backward()
        return model, [weight.grad for weight in model.parameters()]

    model, found = step(magi_compile(config_patch=settings(fullgraph=False)))
    close(found, step(lambda model: model)[1])
    assert len(explain(model).breaks) == lora  # where the embeddings start to require gradients
    pieces = [piece for variant in compiled_only(model).variants for piece in variant.pieces]
    assert any("checkpoint" in piece.texts["graph"] for piece in pieces)
