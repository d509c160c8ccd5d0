"""Our rewrites of a CPU inference piece, before Inductor sees it. They run in the order of `PASSES`."""

import functools
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Graph, Node
from torch.nn import functional as F

from magi_compiler._torch import shapes
from magi_compiler.config import CompileConfig
from magi_compiler.graph.effects import effects_of
from magi_compiler.graph.nodes import TRACED
from magi_compiler.graph.piece import IS_WEIGHT

_ACTIVATIONS = {F.relu: "relu", torch.relu: "relu", "relu": "relu", F.silu: "silu", F.gelu: "gelu"}


def _product(x: torch.Tensor, weights: list[torch.Tensor], biases: list[torch.Tensor], activation: str) -> torch.Tensor:
    """Stands for `activation(F.linear(x, cat(weights), cat(biases)))` between the passes."""
    raise NotImplementedError("only a marker")


@functools.cache
def _library() -> Any:
    """The ops by which products reach the generated code, where `extract_call` puts the chosen kernels."""
    library = torch.library.Library("magi_compiler", "FRAGMENT")
    library.define("linear(Tensor x, Tensor weight, Tensor? bias, str activation) -> Tensor")
    library.define("frozen_linear(Tensor x, Tensor[] weights, Tensor[] biases, str activation) -> Tensor")
    library.impl("linear", lambda x, weight, *_: x.new_empty(x.shape[0], weight.shape[0]), "Meta")
    library.impl(
        "frozen_linear", lambda x, weights, *_: x.new_empty(x.shape[0], sum(w.shape[0] for w in weights)), "Meta"
    )
    return library


def _products(graph: Graph) -> list[Node]:
    return [node for node in graph.nodes if node.target is _product]


def find_products(graph: Graph, config: CompileConfig) -> None:
    for node in list(graph.nodes):
        if node.target is F.linear:
            given = {**dict(zip(("input", "weight", "bias"), node.args, strict=False)), **node.kwargs}
            x, weight, bias = given["input"], given["weight"], given.get("bias")
        elif node.target is torch.addmm and len(node.args) == 3 and not node.kwargs:
            bias, x, weight = node.args
        else:
            continue
        if _is_supported(node, x, weight, bias):  # type: ignore[arg-type]
            node.meta["is_transposed"] = node.target is torch.addmm
            node.target, node.args, node.kwargs = _product, (x, [weight], [] if bias is None else [bias], "none"), {}


def _is_supported(node: Node, x: Node, weight: Node, bias: Node | None) -> bool:
    values: list[Any] = [each.meta.get(TRACED) for each in (node, x, weight, bias) if each is not None]
    if not all(shapes.is_plain_tensor(value) and value.dtype == values[0].dtype for value in values):
        return False  # autocast, for one, changes the dtype on the way
    result, rows, matrix, *vector = values
    return bool(
        result.dtype in (torch.float32, torch.bfloat16)
        and matrix.dim() == 2
        and not shapes.symbols_in(matrix)
        and matrix.numel() > 0
        and (rows.dim() == 2 or not shapes.depends_on_data(tuple(rows.shape)))
        and all(
            each.dim() == 1 and shapes.expression(each.shape[0]) == shapes.expression(result.shape[-1])
            for each in vector
        )
    )


def _is_frozen(node: Node, config: CompileConfig) -> bool:
    weights: Any = node.args[1:3]
    return config.frozen_weights and all(each.meta.get(IS_WEIGHT) for group in weights for each in group)


def merge_siblings(graph: Graph, config: CompileConfig) -> None:
    """Frozen projections of one input, such as q, k and v, become one product."""
    if any(effects_of(node).written for node in graph.nodes):  # the input may change between them
        return
    siblings: dict[Any, list[Any]] = defaultdict(list)
    for node in _products(graph):
        if _is_frozen(node, config):
            siblings[node.args[0], bool(node.args[2]), node.meta["is_transposed"]].append(node)
    for group in (group for group in siblings.values() if len(group) > 1):
        with graph.inserting_before(group[0]):
            weights, biases = ([each for node in group for each in node.args[index]] for index in (1, 2))
            merged = graph.call_function(_product, (group[0].args[0], weights, biases, "none"))
            merged.meta.update(group[0].meta)
            start = 0
            for node in group:
                width = int(node.meta[TRACED].shape[-1])
                part = graph.call_method("contiguous", (graph.call_method("narrow", (merged, -1, start, width)),))
                part.meta.update(node.meta)
                node.replace_all_uses_with(part)
                start += width
        for node in group:
            graph.erase_node(node)


def fuse_activations(graph: Graph, config: CompileConfig) -> None:
    for node in _products(graph):
        user, *others = node.users or [node]
        activation = _ACTIVATIONS.get(user.target)
        if activation is not None and not others and user.args == (node,) and not effects_of(user).written:
            node.update_arg(3, "gelu_tanh" if user.kwargs.get("approximate") == "tanh" else activation)
            user.replace_all_uses_with(node)
            graph.erase_node(user)


def _lower_products(graph: Graph, config: CompileConfig) -> None:
    _library()
    for node in _products(graph):
        x, weights, biases, activation = arguments = list[Any](node.args)
        rank, width = x.meta[TRACED].dim(), int(x.meta[TRACED].shape[-1])
        with graph.inserting_before(node):
            if node.meta["is_transposed"]:
                weights = [graph.call_method("t", (weight,)) for weight in weights]
            rows = graph.call_method("contiguous", (x if rank == 2 else graph.call_method("reshape", (x, -1, width)),))
            if _is_frozen(node, config):
                result = graph.call_function(
                    torch.ops.magi_compiler.frozen_linear.default, (rows, weights, biases, activation)
                )
            else:
                arguments = [rows, weights[0], biases[0] if biases else None, activation]
                result = graph.call_function(torch.ops.magi_compiler.linear.default, tuple(arguments))
            if rank != 2:
                sizes = [graph.call_method("size", (x, dim)) for dim in range(rank - 1)]
                result = graph.call_method("view", (result, *sizes, graph.call_method("size", (result, 1))))
        result.meta.update(node.meta)
        node.replace_all_uses_with(result)
        graph.erase_node(node)


# Each is switched by the field of PassConfig that has its name, and is in the cache key through that field and this
# package's digest. The later ones act on what the first one found.
PASSES: dict[str, Callable[[Graph, CompileConfig], None]] = {
    "matrix_kernels": find_products,
    "horizontal_fusion": merge_siblings,
    "activation_fusion": fuse_activations,
}


def run_passes(graph: Graph, config: CompileConfig) -> bool:
    """Whether the graph now has products for the measured kernels."""
    for name, rewrite in PASSES.items():
        if getattr(config.pass_config, name):
            rewrite(graph, config)
    found = bool(_products(graph))
    _lower_products(graph, config)
    return found
