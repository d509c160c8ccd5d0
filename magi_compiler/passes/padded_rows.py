"""The pass that lets linear layers skip the padded tokens of a batch, where no result depends on them.

A token is dead if every attention mask hides it from every query, and no output reads it. That is worked out on each
call, before the first layer. The result of each linear layer then has its dead rows filled with zeros, which
`row_mask_fusion` turns into not computing them. All shapes stay as they were.

A hidden token still reaches the others if it holds NaN or an infinity, since attention multiplies it by zero. So only
ops that keep finite numbers finite may see a dead row, and no row is dead in a call that gives them other numbers.
"""

import functools
import itertools
from typing import Any

import torch
from torch.fx import GraphModule, Node
from torch.fx.node import map_aggregate, map_arg
from torch.nn import functional as F

from magi_compiler._torch import fx, shapes, state
from magi_compiler.config import CompileConfig
from magi_compiler.graph import nodes
from magi_compiler.graph.effects import effects_of
from magi_compiler.graph.memory import Memory
from magi_compiler.graph.nodes import value_of
from magi_compiler.kernels.sites.attention import OPERANDS, named
from magi_compiler.passes import manager, row_demand
from magi_compiler.passes.fake_values import insert_call
from magi_compiler.passes.row_demand import Demand, Demands
from magi_compiler.runtime.dead_rows import LARGEST, find_dead_rows

aten = torch.ops.aten
_TOKENS, _HEADS = (0, 1), (0, 2)  # the dims of the batch and the tokens: between layers, and in attention
# Short of overflow, these give finite results on finite operands. `where` would too, but could put a NaN that all
# tokens share into the dead ones alone.
_FINITE_OPS = {
    *(aten.add, aten.sub, aten.rsub, aten.mul, aten.neg, aten.cat, aten.mean, aten.sum),
    *(aten.relu, aten.leaky_relu, aten.gelu, aten.silu, aten.sigmoid, aten.tanh, aten.hardtanh, aten.clamp),
    *(op.overloadpacket for op in (*row_demand.RESHAPES, *row_demand.VIEWS, fx.CAST, aten.expand.default)),
}
_LEAST_DIVISOR = 2.0**-64


class _NotKnownInTime(Exception):
    """Something that decides which tokens are dead cannot be computed before the first layer."""


def rewrite(module: GraphModule, config: CompileConfig) -> None:
    graph = module.graph
    calls = graph.find_nodes(op="call_function", target=state.ATTENTION)
    if not (any(map(_mask_of, calls)) and manager.has_site_pass(config, "row_mask_fusion")):
        return
    memory = row_demand.prepare(graph)
    if memory is None or any(map(memory.is_written, graph.find_nodes(op="placeholder"))):
        return
    readers = {node: found for node in graph.nodes if (found := _reader(node, memory))}
    for sizes in dict.fromkeys(tuple(nodes.sizes_of(x)[:2]) for x, _ in readers.values()):
        own = {node: found for node, found in readers.items() if tuple(nodes.sizes_of(found[0])[:2]) == sizes}
        needed = row_demand.find_needed(graph, memory, {node: {x: _TOKENS} for node, (x, _) in own.items()}, _pass_on)
        if layers := _layers_to_mask(needed, memory):
            _skip_dead_rows(layers, needed, [rows for x, rows in own.values() if x in needed], memory)


def _reader(node: Node, memory: Memory) -> tuple[Node, Node | int] | None:
    """For a node that reads only some tokens of a batch: that batch, and the index or the factor that picks them."""
    if row := row_demand.single_row(node, memory):
        found: list[Any] = [(node.args[0], row[1])] if row[0] == 1 else []
    elif effects_of(node).ops == (aten.mul.Tensor,) and len(node.all_input_nodes) == 2 and _is_masked_sum(node, memory):
        pairs = itertools.permutations(filter(nodes.is_tensor, node.all_input_nodes), 2)
        found = [(x, factor) for x, factor in pairs if _is_by_token(factor) and not _is_by_token(x)]
    else:
        return None
    fitting = (pair for pair in found if value_of(pair[0]).dim() == 3 and 1 not in nodes.sizes_of(pair[0]))
    return next(fitting, None)


def _is_masked_sum(product: Node, memory: Memory) -> bool:
    """Whether the product is only summed, so that not even the sign of its zeros matters."""
    is_summed = all(effects_of(user).ops == (aten.sum.dim_IntList,) for user in product.users)
    return is_summed and row_demand.is_plain(product, memory) and value_of(product).dim() == 3


def _is_by_token(factor: Node) -> bool:
    """Whether the factor has one number for each token, as a mask does, even if it was expanded and then cast."""
    if not nodes.is_tensor(factor) or value_of(factor).dim() != 3:
        return False
    if effects_of(factor).ops == (fx.CAST,):
        return _is_by_token(factor.all_input_nodes[0])
    return bool(nodes.sizes_of(factor)[2] == 1 or shapes.expression(value_of(factor).stride(2)) == 0)


def _mask_of(attention: Node) -> Any:
    return named(attention.args, attention.kwargs).get("attn_mask")


def _pass_on(node: Node, dims: Demand) -> Demands | None:
    results = nodes.tensors_in(value_of(node))
    if not all(each.is_cpu and each.dtype in (torch.float32, torch.bfloat16) for each in results):
        return None
    if node.target is state.ATTENTION:
        return _through_attention(node) if dims == _HEADS and results[0].dim() == 4 else None
    batch, tokens = (row_demand.operand_dims(node, dim) for dim in dims)
    if batch is None or tokens is None or not _keeps_finite(node):
        return None
    return {operand: (batch[operand], tokens[operand]) for operand in batch.keys() & tokens.keys()}


def _through_attention(node: Node) -> Demands | None:
    """The live rows are enough of the keys and values too, since every key that the mask shows will be live."""
    given, (batch, _, tokens, _) = named(node.args, node.kwargs), nodes.sizes_of(node)
    *operands, mask = list[Any](map(given.get, OPERANDS))
    is_self_attention = all(value_of(x).dim() == 4 and nodes.sizes_of(x)[::2] == [batch, tokens] for x in operands)
    if mask is None or mask in operands or nodes.sizes_of(mask)[-1:] != [tokens] or given.get("is_causal"):
        return None
    return dict.fromkeys(operands, _HEADS) if is_self_attention and _has_moderate_numbers(node) else None


def _keeps_finite(node: Node) -> bool:
    ops = effects_of(node).ops
    if node.target in row_demand.NORMS:
        names = ["input", "shape", "weight", *(["bias"] if node.target is F.layer_norm else []), "eps"]
        return (eps := nodes.arguments_of(node, dict.fromkeys(names))["eps"]) is None or _is_divisor(eps)
    if ops == (aten.pow.Tensor_Scalar,):
        return node.args[1:] in ((2,), (3,))
    if ops == (aten.div.Tensor,):
        return len(node.args) == 2 and _is_divisor(node.args[1])
    if ops == (aten.rsqrt.default,):
        return _is_mean_square_plus_epsilon(node.all_input_nodes[0])
    is_listed = node.target is F.linear or all(op.overloadpacket in _FINITE_OPS for op in ops)
    return is_listed and _has_moderate_numbers(node)


def _has_moderate_numbers(node: Node) -> bool:
    given: list[Any] = [*node.args, *node.kwargs.values()]
    is_variable = any(isinstance(value_of(each), torch.SymFloat) for each in node.all_input_nodes)
    return not is_variable and all(abs(each) < LARGEST for each in given if isinstance(each, int | float))


def _is_divisor(number: Any) -> bool:
    return isinstance(number, int | float) and number >= _LEAST_DIVISOR


def _is_mean_square_plus_epsilon(total: Node) -> bool:
    """Whether the node is `x.pow(2).mean(...) + eps`, as in an RMS norm, and so is positive."""
    if effects_of(total).ops != (aten.add.Tensor,) or total.kwargs or not _is_divisor(total.args[-1]):
        return False
    mean = total.all_input_nodes[0]
    square = mean.all_input_nodes[0] if effects_of(mean).ops == (aten.mean.dim,) else mean
    return effects_of(square).ops == (aten.pow.Tensor_Scalar,) and square.args[1:] == (2,)


def _will_be_a_site(node: Node) -> bool:
    """Whether the node is a linear layer that gets one of our GEMM sites, as under autocast it does not."""
    if node.target is not F.linear or value_of(node).dim() != 3 or shapes.symbols_in(value_of(node.all_input_nodes[1])):
        return False
    is_cast = any(value_of(each).dtype != value_of(node).dtype for each in node.all_input_nodes)
    return not is_cast and shapes.is_plainly_contiguous(value_of(node))


def _layers_to_mask(needed: Demands, memory: Memory) -> list[Node]:
    """The linear layers among these, from the first mask on. There are none unless some come before attention."""
    if not (calls := [node for node in needed if node.target is state.ATTENTION]):
        return []
    start = _base_of(_mask_of(min(calls)), memory)
    layers = sorted(node for node, dims in needed.items() if node > start and dims == _TOKENS and _will_be_a_site(node))
    return layers if row_demand.is_worthwhile(layers) and layers[0] < max(calls) else []


def _skip_dead_rows(layers: list[Node], needed: Demands, read: list[Node | int], memory: Memory) -> None:
    masks = dict.fromkeys(_mask_of(node) for node in needed if node.target is state.ATTENTION)
    entering = {_base_of(x, memory): None for node in needed for x in _by_token(node, needed[node]) if x not in needed}
    try:
        dead = _insert_before(layers[0], (list(masks), read, list(entering)), needed, memory)
    except _NotKnownInTime:
        return
    if nodes.sizes_of(dead)[:2] != nodes.sizes_of(layers[0])[:2]:
        dead.graph.erase_node(dead)  # a mask that is the same for the whole batch is no padding
        return
    for layer in layers:
        masked = insert_call(layer, "masked_fill", insert_call(layer, F.linear, *layer.args, **layer.kwargs), dead, 0)
        masked.meta[fx.EXAMPLE_VALUE] = value_of(layer)  # whose storage its views have
        layer.replace_all_uses_with(masked)
        layer.graph.erase_node(layer)


def _by_token(node: Node, dims: Demand) -> list[Node]:
    """The node's floating-point operands that may differ from token to token."""
    found = _through_attention(node) if node.target is state.ATTENTION else row_demand.operand_dims(node, dims[1])
    return [each for each in found or () if nodes.tensors_in(value_of(each))[0].is_floating_point()]


def _base_of(node: Node, memory: Memory) -> Node:
    """The tensor that a node is a view of, so that one check serves the views that each layer makes."""
    base = node
    while base in memory.views:
        source, *others = (each for each in base.all_input_nodes if nodes.tensors_in(value_of(each)))
        if others:  # as for `broadcast_tensors`, the view may be of any of them
            break
        base = source
    return base if nodes.is_tensor(base) and value_of(base).dtype == nodes.tensors_in(value_of(node))[0].dtype else node


def _insert_before(first: Node, arguments: Any, needed: Demands, memory: Memory) -> Node:
    """Insert the call of `find_dead_rows`, with copies of the cheap nodes that it needs and that come after `first`."""
    inputs, added = first.graph.find_nodes(op="placeholder"), []
    symbols = {shapes.as_symbol(value_of(node)): node for node in inputs}

    def known_size(size: Any) -> Any:
        if not isinstance(size := shapes.expression(size), int) and size not in symbols:
            raise _NotKnownInTime
        return symbols.get(size, size)

    @functools.cache
    def early(node: Node) -> Any:
        if node > first and row_demand.is_size_query(node):
            return map_aggregate(tuple(value) if isinstance(value := value_of(node), tuple) else value, known_size)
        if node in needed or memory.is_written(node) or (node > first and not _is_cheap(node, memory)):
            raise _NotKnownInTime
        if node < first:
            return node
        args, kwargs = map_arg((node.args, node.kwargs), early)
        added.append(insert_call(first, node.target, *args, **kwargs))
        return added[-1]

    added.append(insert_call(first, find_dead_rows, *map_arg(arguments, early)))
    last = max(inputs[-1], *(source for node in added for source in node.all_input_nodes if source not in added))
    for node in reversed(added):  # as early as can be, so that the first layer stays equal to the others
        last.append(node)
        node.meta[fx.MODULE_STACK] = nodes.module_calls(last)
    return added[-1]


def _is_cheap(node: Node, memory: Memory) -> bool:
    ops = effects_of(node).ops
    is_pointwise = len(ops) == 1 and row_demand.is_pointwise(ops[0])
    return row_demand.is_plain(node, memory) and (is_pointwise or node in memory.views)
