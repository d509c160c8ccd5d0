"""Bytes kept for backward, and the time of a step: python benchmarks/training.py [dit] [bert] [smol] [--json FILE]

A step is forward, backward and SGD. The systems take turns in one process, each on its own copy of the model and with
the same dynamic dim. Each one's gradients are checked against eager's.
"""

import copy
import functools
import types
from collections.abc import Callable
from typing import Any

import torch
from common import arguments, finish, private_caches
from systems import DEVICE
from torch import Tensor
from torch._functorch import config as autograd_config
from torch.utils.checkpoint import checkpoint

from magi_compiler import explain, magi_compile, magi_register_custom_op
from magi_compiler.demo import dit, workloads
from magi_compiler.demo.run import interleaved_medians, relative_error
from magi_compiler.demo.workloads import Workload

TORCH_BUDGETS, OUR_BUDGETS = (0.6, 0.4, 0.2, 0.1), (0.75, 0.5, 0.3, 0.0)


@magi_register_custom_op("training::attention_backward")
def attention_backward(q: Tensor, k: Tensor, v: Tensor, grad: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    q, k, v, grad = (each.transpose(1, 2) for each in (q, k, v, grad))
    scale = q.shape[-1] ** -0.5
    weights, by_weight = (q @ k.mT * scale).softmax(-1), grad @ v.mT
    by_score = weights * (by_weight - (by_weight * weights).sum(-1, keepdim=True)) * scale
    return tuple(each.transpose(1, 2) for each in (by_score @ k, by_score.mT @ q, weights.mT @ grad))


attention = magi_register_custom_op(
    "training::attention",
    setup_context_fn=lambda ctx, inputs, output: ctx.save_for_backward(*inputs),
    backward_fn=lambda ctx, grad: attention_backward(*ctx.saved_tensors, grad),
    is_subgraph_boundary=True,
    is_repeatable=True,
)(dit.attention)


def small_bert() -> Any:
    """Without dropout, so that the gradients can be compared."""
    from transformers import BertConfig, BertForMaskedLM

    sizes = {"vocab_size": 2000, "hidden_size": 384, "intermediate_size": 1536, "num_attention_heads": 6}
    config = BertConfig(num_hidden_layers=3, hidden_dropout_prob=0, attention_probs_dropout_prob=0, **sizes)
    return BertForMaskedLM(config).train()


def load(name: str) -> Workload:
    torch.manual_seed(0)
    if name == "dit":
        model = dit.DiT(depth=6, width=256, heads=4)
        model.use_attention(attention)
        return Workload(model, model.example(4, 256), {"x": 1}).to(DEVICE)
    if name == "bert":
        model, tokens = small_bert(), torch.randint(2000, (4, 256))
    else:
        model = workloads.pretrained("HuggingFaceTB/SmolLM2-135M-Instruct").model.train()
        tokens = torch.randint(49152, (2, 128))
    model.config.use_cache = False
    return Workload(model, {"input_ids": tokens, "labels": tokens.clone()}, {"input_ids": 1, "labels": 1}).to(DEVICE)


class Checkpointed(torch.nn.Module):
    def __init__(self, block: torch.nn.Module) -> None:
        super().__init__()
        self.block = block

    def forward(self, *inputs: Tensor) -> Any:
        return checkpoint(self.block, *inputs, use_reentrant=False)


def _call(model: Any, **inputs: Tensor) -> Any:
    return model(**inputs)


def with_torch(workload: Workload, budget: float = 1.0, checkpoints: bool = False) -> Any:
    if checkpoints:
        workload.model.blocks = torch.nn.ModuleList(map(Checkpointed, workload.model.blocks))
    for name, dim in workload.dynamic.items():
        torch._dynamo.maybe_mark_dynamic(workload.inputs[name], dim)
    own_code = types.FunctionType(_call.__code__.replace(), globals())  # Dynamo does not guard on the budget
    compiled = functools.partial(torch.compile(own_code, fullgraph=True), workload.model)
    with autograd_config.patch(activation_memory_budget=budget):
        workload.run(compiled).sum().backward()
    return compiled


def with_ours(workload: Workload, budget: float | None = None) -> Any:
    def patch(config: Any) -> None:
        if budget is not None:
            config.recompute_config = {"recompute_policy": "HANDCRAFT", "memory_budget": budget}

    return magi_compile(workload.model, dynamic_arg_dims=workload.dynamic, config_patch=patch)


def systems(name: str) -> dict[str, Callable[[Workload], Any]]:
    found = {"eager": lambda workload: workload.model, "compile": with_torch, "magi": with_ours}
    if name == "dit" and DEVICE == "cpu":
        found["compile, checkpointed blocks"] = functools.partial(with_torch, checkpoints=True)
        found.update({f"compile, budget {b}": functools.partial(with_torch, budget=b) for b in TORCH_BUDGETS})
        found.update({f"magi, budget {b}": functools.partial(with_ours, budget=b) for b in OUR_BUDGETS})
    return found


def backward(workload: Workload, model: Any) -> tuple[int, Tensor]:
    """The bytes that saved-tensor hooks see, apart from weights, and all the gradients."""
    kept = {}

    def pack(tensor: Tensor) -> Tensor:
        kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor.detach()

    workload.model.zero_grad()
    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        output = workload.run(model)
    output.square().mean().backward()
    weights = list(workload.model.parameters())
    for weight in weights:
        kept.pop(weight.untyped_storage().data_ptr(), None)
    return sum(kept.values()), torch.cat([weight.grad.flatten() for weight in weights])


def step(workload: Workload, model: Any, optimizer: torch.optim.Optimizer) -> None:
    optimizer.zero_grad()
    workload.run(model).square().mean().backward()
    optimizer.step()


def measure(name: str) -> dict[str, dict[str, float]]:
    base, rows, steps = load(name), {}, {}
    expected = backward(base, base.model)[1]
    for system, prepare in systems(name).items():
        workload = copy.deepcopy(base)
        model = prepare(workload)
        kept, gradients = backward(workload, model)
        assert relative_error(gradients, expected) < 1e-3, system
        assert not system.startswith("magi") or explain(model).eager_calls == 0
        rows[system] = {"kept_mb": kept / 2**20}
        steps[system] = functools.partial(step, workload, model, torch.optim.SGD(workload.model.parameters(), 1e-6))
    for system, seconds in interleaved_medians(steps, seconds=40 if DEVICE == "cpu" else 3).items():
        rows[system]["step_ms"] = seconds * 1e3
    return rows


if __name__ == "__main__":
    given = arguments(__doc__, ["dit", "bert", "smol"])
    with private_caches():
        finish({name: measure(name) for name in given.names}, given.json)
