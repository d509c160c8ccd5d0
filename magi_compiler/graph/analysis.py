"""Analysing the aliasing, contexts and size symbols of Dynamo's graph, before any cut is planned."""

from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Graph, Node

from magi_compiler.graph import nodes
from magi_compiler.graph.contexts import Contexts, find_contexts
from magi_compiler.graph.effects import effects_of
from magi_compiler.graph.memory import Memory, find_memory
from magi_compiler.graph.normalise import define_symbols, normalise


@dataclass(frozen=True)
class Analysis:
    """The results of analysing Dynamo's graph: its nodes in order, its aliasing, `with` blocks and symbolic sizes."""

    inputs: list[Node]
    order: list[Node]  # all the nodes between the inputs and the output
    output: Node
    memory: Memory
    contexts: Contexts
    definitions: dict[Any, Node]  # for each size symbol, the node whose value it is
    is_cuttable: bool  # False if the graph must be compiled whole or not at all
    needs_grad: bool  # whether any value requires gradients
    toggles_grad: bool  # whether it switches grad mode itself
    infers: bool  # whether it is called in inference mode, which its fake values do not show

    @property
    def is_training(self) -> bool:
        return self.needs_grad and (torch.is_grad_enabled() or self.toggles_grad)

    def written_inputs(self) -> list[int]:
        """The positions of the inputs that are written to, except the buffers that a KV cache is appended to."""
        written = (each for each in enumerate(self.inputs) if self.memory.is_written(each[1]))
        return [position for position, node in written if nodes.APPEND not in node.meta]


def analyse(graph: Graph, infers: bool) -> Analysis:
    """Analyse a graph before it is cut into subgraphs. A graph that can be cut is first simplified in place."""
    # After `x.t_()` or `x.requires_grad_()`, a node's example no longer shows what it was when it was made.
    is_cuttable = not any(effects_of(node).changes_metadata for node in graph.nodes)
    contexts = find_contexts(graph)
    if is_cuttable:
        normalise(graph)
    definitions = define_symbols(graph)
    order = [node for node in graph.nodes if node.op not in ("placeholder", "output")]
    return Analysis(
        inputs=graph.find_nodes(op="placeholder"),
        order=order,
        output=graph.output_node(),
        memory=find_memory(graph),
        contexts=contexts,
        definitions=definitions,
        is_cuttable=is_cuttable,
        needs_grad=any(map(nodes.needs_grad, order)),
        toggles_grad=any(map(nodes.switches_grad_mode, contexts.exits)),
        infers=infers,
    )
