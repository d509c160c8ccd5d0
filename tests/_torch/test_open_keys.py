"""One program for every adapter of one shape, whatever its name, unless the code can tell the names apart."""

import copy

import peft
import pytest
import torch
import transformers
from support import close, compiled_only, settings, unstored
from torch import nn

from magi_compiler import magi_compile

X = torch.randn(3, 4)
NAMES = ("default", "second", "third")


class Adapted(nn.Module):
    """Keeps its adapters as peft does. `use` is what else it does with their names."""

    def __init__(self, use=lambda layer, name: 1):
        super().__init__()
        self.adapters = nn.ModuleDict({name: nn.Linear(4, 4) for name in NAMES})
        self.offsets = nn.ParameterDict({name: torch.randn(4) for name in NAMES})
        self.scaling = dict.fromkeys(NAMES, 2.0)
        self._active_adapter, self.use = [NAMES[0]], use

    def forward(self, x):
        known = self.adapters.keys()
        for name in self._active_adapter:
            if name in known and name in self.offsets:
                x = x + self.adapters[name](x) * self.scaling[name] * self.use(self, name) + self.offsets[name]
        return x.tanh()


def check(model, *choices):
    """Compare with an eager copy, for each choice of one active adapter for each layer."""
    eager = copy.deepcopy(model)
    compiled = magi_compile(model, config_patch=getattr(model, "patch", None))
    for names in choices:
        for each in (model, eager):
            for layer, name in zip(each, names, strict=True):
                layer._active_adapter = [name]
        close(compiled(X), eager(X))
        assert [layer.scaling for layer in model] == [layer.scaling for layer in eager]
    return compiled_only(compiled)


@pytest.mark.parametrize("guard_mode", ["full", "unsafe_inputs_only"])
def test_each_layer_finds_its_adapter_by_its_own_name(guard_mode, dispatcher):
    model = nn.Sequential(*(Adapted() for _ in range(3)))
    model.patch = settings(guard_mode=guard_mode)
    report = check(model, ["default"] * 3, ["second"] * 3, NAMES, NAMES[::-1])
    assert report.traces == 1 and len(report.variants) == 1


def test_layers_that_start_with_different_names_are_each_traced_as_they_are():
    model = nn.Sequential(*(Adapted() for _ in range(3)))
    for layer in model:
        layer.scaling["second"] = 5.0
    check(model, ["default", "default", "second"], NAMES, ["default", "absent", "default"])


def test_an_adapter_that_is_absent_or_of_another_kind_is_noticed():
    model = nn.Sequential(Adapted())
    model[0].adapters["third"] = nn.Linear(4, 4, bias=False)
    assert check(model, ["default"], ["absent"], ["third"], ["second"], ["missing"]).traces == 3


SHARED = {"default": 1.0, "second": 2.0, "third": 3.0}


def rescale(layer, name):
    layer.scaling["second"] += 1
    return layer.scaling[name]


def replace_adapter(layer, name):
    layer.adapters._modules["second"] = layer.adapters["third"]
    return layer.adapters[name].bias


USES = {
    "compared": lambda layer, name: 2 if name == "default" else 3,
    "measured": lambda layer, name: len(name),
    "formatted": lambda layer, name: len(f"{name}.weight"),
    "among constants": lambda layer, name: 2 if name in ("second", "other") else 3,
    "in a list": lambda layer, name: 2 if layer._active_adapter == ["second"] else 3,
    "in a dict of the call": lambda layer, name: {"default": 1, "second": 2, "third": 3}[name],
    "in a global dict": lambda layer, name: SHARED[name],
    "beside a literal": lambda layer, name: layer.adapters["default"].bias + layer.offsets["second"],
    "as the same object": lambda layer, name: 2 if layer.adapters[name] is layer.adapters["second"] else 3,
    "by position": lambda layer, name: list(layer.adapters.keys()).index(name) + 1,
    "after a write": rescale,
    "after a write to the modules": replace_adapter,
}


@pytest.mark.parametrize("use", USES)
def test_code_that_tells_the_names_apart_gets_eagers_answer(use):
    check(nn.Sequential(Adapted(USES[use]), Adapted(USES[use])), ["default"] * 2, ["second"] * 2, NAMES[1:])


def test_layers_that_look_their_names_up_in_a_table_of_the_callers():
    class Model(nn.Sequential):
        def forward(self, x):
            for layer in self:
                x = layer(x, self.table)
            return x

    class Layer(Adapted):
        def forward(self, x, table):
            return super().forward(x) * table[self._active_adapter[0]]

    model = Model(Layer(), Layer(), Layer())
    model.table = {name: torch.randn(4) for name in NAMES}
    assert check(model, ["default"] * 3, NAMES, NAMES[::-1]).traces == 2  # the layers got one tensor, and then three


def test_keys_that_are_listed_are_all_guarded():
    model = magi_compile(Adapted(lambda layer, name: len(layer.adapters.keys())))
    for name in ("fourth", "fifth"):
        close(model(X), model.forward.original(X))
        model.adapters[name] = nn.Identity()
    compiled_only(model, traces=2)


@unstored
def test_a_program_that_only_dynamo_can_guard_fixes_the_name():
    from torch.utils import _pytree

    model = nn.Sequential(Adapted(lambda layer, name: min(sum(1 for _ in _pytree.SUPPORTED_NODES.keys()), 2)))
    report = check(model, ["default"], ["second"], ["default"])
    assert report.traces == 2 and "only Dynamo" in report.notes[0]


@pytest.mark.parametrize("backend", ["eager", pytest.param("inductor", marks=pytest.mark.slow)], indirect=True)
def test_lora_adapters_of_one_shape_share_a_stored_program(backend):
    def adapter(rank=2):
        return peft.LoraConfig(r=rank, target_modules=["q_proj"], init_lora_weights=False, task_type="CAUSAL_LM")

    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 3, "num_attention_heads": 2}
    tokens = torch.randint(20, (2, 5))
    for first, traces in (("default", 1), ("another", 0)):
        llama = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=20, use_cache=False, **sizes))
        model = magi_compile(peft.get_peft_model(llama, adapter(), first).eval())
        for name in (first, "one", "two", first):
            if name not in model.peft_config:
                model.add_adapter(name, adapter())
            model.eval().set_adapter(name)
            with torch.no_grad():
                close(model(tokens).logits, model.forward.original(tokens).logits)
        assert len(compiled_only(model, traces=traces).variants) == 1
