"""The modules in released/. Pickles name these classes, so they must stay."""

import torch
from torch import nn

from magi_compiler import magi_compile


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
