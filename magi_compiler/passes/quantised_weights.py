"""The pass that unwraps quantised weights (tensor subclasses) into their inner tensors, before the graph is cut.

Each weight's inner tensors are then read on every call, and the compiled pieces receive only those plain tensors.
"""

import functools
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

import torch
from torch.fx import Graph, GraphModule, Node
from torch.nn import functional as F

from magi_compiler._torch import attributes, fx, shapes
from magi_compiler.config import CompileConfig
from magi_compiler.graph.effects import EFFECTS, Effects
from magi_compiler.graph.memory import find_memory
from magi_compiler.graph.nodes import IS_INNER_TENSOR, value_of
from magi_compiler.integrations import torchao
from magi_compiler.integrations.torchao import InnerTensors
from magi_compiler.kernels import quantised

_TOLERANCES = {torch.float32: 1e-5, torch.bfloat16: 2**-6}  # as a share of the largest result


class _Use(NamedTuple):
    """A call that becomes `function(x, *inner tensors, *rest)`."""

    function: Callable[..., torch.Tensor]
    x: Node
    names: InnerTensors
    rest: tuple[Any, ...]


def rewrite(module: GraphModule, config: CompileConfig) -> None:
    graph = module.graph
    inputs = graph.find_nodes(op="placeholder")
    if not (weights := [node for node in inputs if _is_candidate(value_of(node))]):
        return
    written, verdicts = find_memory(graph).written, dict[str, bool]()
    first_call = next(node for node in graph.nodes if node.op != "placeholder")
    for weight in weights:
        example = value_of(weight)
        uses = {user: use for user in weight.users if (use := _use_of(weight, user)) is not None}
        is_written = not written.isdisjoint(map(shapes.storage_id, [example, *_inner_tensors(example)]))
        if is_written or len(uses) < len(weight.users):
            continue
        if all(_is_confirmed(example, use, verdicts) for use in uses.values()):
            _take_apart(graph, weight, uses, first_call)


def _is_candidate(example: Any) -> bool:
    if not attributes.is_wrapper_subclass(example) or torchao.described_by(example) is None:
        return False
    is_plain = all(shapes.is_plain_tensor(each) and each.device.type == "cpu" for each in _inner_tensors(example))
    return is_plain and not shapes.symbols_in(example)


def _inner_tensors(example: Any) -> list[torch.Tensor]:
    return [getattr(example, name) for name in attributes.flatten_subclass(example)[0]]


def _use_of(weight: Node, user: Node) -> _Use | None:
    example, result = value_of(weight), value_of(user)
    if not shapes.is_plain_tensor(result) or result.requires_grad or result.dtype != example.dtype:
        return None
    given: dict[str, Any] = dict(user.kwargs)
    if user.target is F.linear:
        given.update(zip(("input", "weight", "bias"), user.args, strict=False))
        names, bias = torchao.inner_tensors_for_linear(example), given.get("bias")
        if names is not None and given["weight"] is weight and _takes(example, given["input"], bias):
            return _Use(quantised.linear, given["input"], names, (bias, names.scheme))
    elif user.target is F.embedding:
        given.update(zip(("input", "weight", "padding_idx", "max_norm"), user.args, strict=False))
        names = torchao.inner_tensors_for_embedding(example)
        if names is not None and given.get("max_norm") is None and shapes.is_plain_tensor(value_of(given["input"])):
            return _Use(quantised.embedding, given["input"], names, (example.dtype,))
    return None


def _takes(weight: torch.Tensor, x: Node, bias: Node | None) -> bool:
    values = [value_of(each) for each in (x, bias) if each is not None]
    return all(shapes.is_plain_tensor(each) and each.dtype == weight.dtype for each in values) and all(
        shapes.sizes_of(each) == [weight.shape[0]] for each in values[1:]
    )


def _is_confirmed(example: Any, use: _Use, verdicts: dict[str, bool]) -> bool:
    """Whether our formula matches the installed torchao on a sample. `verdicts` caches that for each kind of use."""
    inner = [(each.dtype, each.shape[0] > 1) for each in _inner_tensors(example)]
    metadata = {name: each for name, each in attributes.flatten_subclass(example)[1].items() if name != "shape"}
    kind = repr((use.function, use.names, type(example), example.shape[1], inner, metadata))
    if kind not in verdicts:
        verdicts[kind] = False
        # Another version of the library may refuse the sample, with any error.
        with suppress(Exception), torch.no_grad(), torch.autocast("cpu", enabled=False):
            verdicts[kind] = _agrees_on(torchao.sample_like(example, use.names), use)
    return verdicts[kind]


def _agrees_on(sample: Any, use: _Use) -> bool:
    inner = [name and getattr(sample, name) for name in use.names[1:]]
    if use.function is quantised.embedding:
        x = torch.arange(sample.shape[0], device="cpu")
        expected, found = F.embedding(x, sample), use.function(x, *inner, *use.rest)
    else:
        x = torch.randn(3, sample.shape[1], generator=torch.Generator("cpu"), dtype=sample.dtype, device="cpu")
        expected, found = F.linear(x, sample), use.function(x, *inner, None, use.names.scheme)
    return bool((found - expected).abs().max() <= _TOLERANCES[sample.dtype] * expected.abs().max())


def _take_apart(graph: Graph, weight: Node, uses: dict[Node, _Use], first_call: Node) -> None:
    @functools.cache
    def inner(name: str) -> Node:
        with graph.inserting_before(first_call):  # outside every module call, so that no layer seems larger
            node = graph.call_function(getattr, (weight, name))
        value = getattr(value_of(weight), name)
        node.meta.update({fx.EXAMPLE_VALUE: value, EFFECTS: Effects(), IS_INNER_TENSOR: True})
        return node

    for user, use in uses.items():
        tensors = [name and inner(name) for name in use.names[1:]]
        user.target, user.args, user.kwargs = use.function, (use.x, *tensors, *use.rest), {}
        user.meta[EFFECTS] = Effects()
