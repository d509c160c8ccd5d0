"""The modules in released/. Pickles name these classes, so they must stay."""

import torch
from torch import nn

from magi_compiler import magi_compile
from magi_compiler.frontend import entries


def patch(config):
    config.pass_config.skip_ops = ["tanh"]
    config.recompute_config.custom_compute_sensitive_ops = ["sin"]
    config.offload_config.offload_policy = "BASE"


def options(tag):
    return {"model_tag": tag, "dynamic_arg_dims": {"x": 0}, "config_patch": patch}


class Plain(nn.Module):
    def __init__(self):
        super().__init__()
        self.gain = nn.Parameter(torch.arange(4.0) / 10)

    def forward(self, x):
        return (x * self.gain).tanh() + 1


@magi_compile(**options("class"))
class Decorated(Plain):
    pass


def function(x):
    return (x / 10).tanh() + 1


def make():
    return {
        "instance": magi_compile(Plain(), **options("instance")),
        "class": Decorated(),
        "function": magi_compile(function, **options("function")),
    }


def offload(config):
    patch(config)
    config.offload_config.model_cpu_offload = True


def make_others():
    """Those in others.pickle: a method of each kind of decorated object, and an offloaded module."""
    return {
        "class's method": Decorated().forward,
        "instance's method": magi_compile(Plain().forward, **options("method")),
        "offloaded": magi_compile(Plain(), **{**options("offloaded"), "config_patch": offload}),
    }


class Branching(Plain):
    def encode(self, x):
        return x * self.gain

    def forward(self, x):
        y = super().forward(x)
        if y.sum() > 0:
            y = y * 2
        return y


def patch_of_0_2(config):
    config.fullgraph, config.reuse_layer_traces, config.pass_config.winograd = False, False, False
    config.offload_config.gpu_resident_weight_bytes = "8GB"


def make_with_parts():
    """The one in parts.pickle, from release 0.2.0 on: it has a graph break, a second method and new settings."""
    return magi_compile(Branching(), model_tag="parts", config_patch=patch_of_0_2)


class ManyWays(Plain):
    def score(self, x):
        return x * self.gain

    def training_step(self, x):
        return self.layer(x)

    def prepare_inputs_for_generation(self, tokens, **options):
        return {"tokens": tokens, **options}


def make_with_stand_ins():
    """The one in stand_ins.pickle, from release 0.2.0 on. Lightning's and transformers' models get the last two."""
    model = ManyWays()
    model.layer = Plain()
    model = magi_compile(model, model_tag="stand-ins")
    vars(model)["training_step"] = entries.FirstStep(model, "training_step", model.forward)
    vars(model)["prepare_inputs_for_generation"] = entries.MaskKeeper(model, "prepare_inputs_for_generation")
    return model
