"""`Piece`, the subgraph between two cuts that a backend compiles, and the fingerprint that equal pieces share."""

import functools
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from operator import attrgetter
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node

from magi_compiler._torch import blocks, distributed, fx, history, library, memory, shapes, state
from magi_compiler.fingerprint.digests import digest
from magi_compiler.fingerprint.references import dependency_of
from magi_compiler.graph.contexts import find_contexts
from magi_compiler.graph.effects import EFFECTS, effects_of, ends_reached, storages_of, subgraphs_of
from magi_compiler.graph.gradient_check import edges_of
from magi_compiler.graph.nodes import TRACED, op_name, tensors_in, value_of
from magi_compiler.graph.writer import Constant, Draft, callees_in, write_graph
from magi_compiler.runtime.absent_gradients import ZEROS
from magi_compiler.runtime.script import to_python

IS_WEIGHT = "magi_is_weight"  # in a placeholder's meta: it is a parameter that the call does not write to
IS_WRITTEN = "magi_is_written"  # in a placeholder's meta: this piece or another writes to its memory
IS_EXPOSED = "magi_is_exposed"  # in a placeholder's meta: eager does not save it, so the caller may overwrite it

Mode = tuple[Any, tuple[Any, ...]]  # a context manager and its arguments
Rewrite = Callable[[Graph], Any]  # changes a graph in place


@dataclass(frozen=True, eq=False)
class Piece:
    """The subgraph between two cuts, with its example inputs and modes. `split_graph` makes one for each call.

    Pieces with equal fingerprints share their compiled code. A backend gets one inside a `CompileRequest`.
    """

    graph: Graph
    examples: list[Any]  # a fake value for each input; the first are the size symbols
    symbols: list[torch.SymInt]
    modes: tuple[Mode, ...]  # the contexts that the glue holds open around it
    needs_grad: bool
    size: int  # its ops, without views and arithmetic on sizes
    obstacle: str | None = None  # why no compiler can take it
    keep: tuple[str, ...] | None = None  # what a memory budget has it keep for backward
    unsaved_outputs: frozenset[int] = frozenset()  # the positions of outputs that eager does not save for backward

    def module(self) -> GraphModule:
        """A new `GraphModule` of the piece, which a compiler or a pass may change. Its forward returns a tuple."""
        module = _as_module(self.graph)
        for node in module.graph.nodes:
            if TRACED in node.meta:
                node.meta[fx.EXAMPLE_VALUE] = node.meta[TRACED]
        return module

    def readable(self) -> str:
        inputs = shapes.describe_inputs(self.examples, self.symbols)[len(self.symbols) :]
        legend = [f"# input{index}: {text}" for index, text in enumerate(inputs[: len(self.examples)])]
        return "\n".join(
            [*legend, re.sub(r";  [\w =]+ = None$", "", self.module_without_meta().code.strip(), flags=re.M), ""]
        )

    def with_graph_of(self, module: GraphModule) -> "Piece":
        graph = _with_constants(module)
        for new, old in zip(graph.find_nodes(op="placeholder"), self.graph.find_nodes(op="placeholder"), strict=True):
            new.meta.update(old.meta)
        return replace(self, graph=graph)

    def tensors(self) -> list[torch.Tensor]:
        """The fake tensors that the piece takes and makes."""
        return tensors_in([*self.examples, *map(value_of, self.graph.nodes)])

    @functools.cached_property
    def gpus(self) -> list[int]:
        found = self.tensors() if torch.version.cuda or torch.version.hip else ()
        return sorted({each.device.index for each in found if each.is_cuda})

    def opaque_ops(self) -> set[Any]:
        """The ops from outside torch that the piece calls."""
        ops = {op for node in self.graph.nodes for op in effects_of(node).ops}
        return {op for op in ops if library.is_users_op(op)}

    def touches_written_memory(self) -> bool:
        """Whether the subgraph mutates a tensor, or needs gradients and has an input that is mutated anywhere."""
        is_saved_and_written = self.needs_grad and bool(self.positions(IS_WRITTEN))
        return is_saved_and_written or any(effects_of(node).written for node in self.graph.nodes)

    def rounds_on_purpose(self) -> bool:
        """Whether the piece has a cast such as `x - x.half()`, whose whole point is the precision that it loses."""
        casts = (node for node in self.graph.nodes if effects_of(node).ops == (fx.CAST,))
        return any(0 < _precision(node) < _precision(node.all_input_nodes[0]) and _is_widened(node) for node in casts)

    @property
    def outputs(self) -> Sequence[Node]:
        return self.graph.find_nodes(op="output")[0].args[0]  # type: ignore[no-any-return]

    def results_fed(self) -> list[set[int]]:
        """List, for each input, the outputs and inputs that may depend on it, as positions in `[*outputs, *inputs]`.

        An input's set also has the marker `ZEROS` if its gradient comes through an `autograd.Function`, which turns a
        gradient of None into zeros.
        """
        inputs, order = self.graph.find_nodes(op="placeholder"), list(self.graph.nodes)
        ends = [*self.outputs, *inputs]
        reach = ends_reached(order, ends, lambda node: True)
        fed = {node: {at for at in range(len(ends)) if reach[node] >> at & 1} for node in inputs}
        carries = find_contexts(self.graph).passes_gradients
        functions = list(filter(_has_own_backward, ends_reached(order, ends, carries)))
        if functions and not any(memory.ORIGINAL in node.meta for node in order):  # a reused layer has no history
            reached = set(history.edges_behind([edge for node in ends for edge in edges_of(node)], (), set()))
            functions = [node for node in functions if not reached.isdisjoint(edges_of(node))]
        for node in fed.keys() & ends_reached(order, functions, carries):
            fed[node].add(ZEROS)
        return list(fed.values())

    def written_inputs(self) -> list[int]:
        """The positions of the inputs that the piece itself writes to."""
        writes = frozenset().union(*(effects_of(node).written for node in self.graph.nodes))
        inputs = self.graph.find_nodes(op="placeholder")
        return [position for position, node in enumerate(inputs) if writes & storages_of(node)]

    def positions(self, flag: str) -> frozenset[int]:
        inputs = self.graph.find_nodes(op="placeholder")
        return frozenset(position for position, node in enumerate(inputs) if node.meta.get(flag))

    @contextmanager
    def in_modes(self) -> Iterator[None]:
        with ExitStack() as stack:
            for manager, arguments in self.modes:
                stack.enter_context(manager(*arguments))
            if torch.is_inference_mode_enabled():  # which records nothing, even inside `enable_grad`
                stack.enter_context(torch.no_grad())
            yield

    @functools.cached_property
    def draft(self) -> Draft:
        """The subgraph serialised as a script, which runs it op by op."""
        return write_graph(self.graph)

    def dependencies(self) -> set[str]:
        return {name for name in map(dependency_of, callees_in(self.draft.objects)) if name is not None}

    def fingerprint(self, dependencies: Mapping[str, str]) -> str | None:
        """A digest of the code, the inputs' metadata and the modes. None if it uses an object that cannot be stored.

        A subgraph on a single GPU has the same digest on any GPU index.
        """
        script = self.draft.script
        if script.live:
            return None
        with self.in_modes():
            ambient = sorted(state.describe_state().items())
        relevant = (IS_WEIGHT, IS_WRITTEN, IS_EXPOSED) if self.needs_grad else (IS_WEIGHT,)
        flags = [sorted(positions) for positions in (*map(self.positions, relevant), self.unsaved_outputs)]
        digests = [dependencies[name] for name in sorted(self.dependencies())]
        texts = [to_python(script), *shapes.describe_inputs(self.examples, self.symbols)]
        if len(self.gpus) == 1:
            texts = [re.sub(rf"\bcuda:{self.gpus[0]}\b", "cuda:#", text) for text in texts]
        return digest(repr((script.names, digests, ambient, flags, self._groups())), *texts)

    def _groups(self) -> list[str]:
        """Describe the ranks of each process group that the subgraph's collectives use."""
        calls = [node for node in self.graph.nodes if fx.is_collective(op_name(node))]
        return [distributed.describe_named_group(each) for node in calls for each in node.args if isinstance(each, str)]

    def module_without_meta(self, rewrite: Rewrite | None = None, of_checkpoints: Rewrite | None = None) -> GraphModule:
        """Make a `GraphModule` without the trace's fake values, which torch's compilers would mix with their own.

        `rewrite` is applied to its graph first, and `of_checkpoints` to the body of each checkpoint that has no policy.
        """
        module = _as_module(self.graph, rewrite, of_checkpoints)
        for part in module.modules():
            for node in part.graph.nodes if isinstance(part, GraphModule) else ():
                node.meta.clear()
        return module


def _precision(node: Node) -> int:
    """The bytes in each element of a floating-point result, or else 0."""
    value = value_of(node)
    return value.dtype.itemsize if isinstance(value, torch.Tensor) and value.is_floating_point() else 0


def _is_widened(node: Node) -> bool:
    """Whether the node's value, or a view of it, feeds an op with a wider floating-point result."""
    views = (user for user in node.users if storages_of(user) == storages_of(node))
    return any(_precision(user) > _precision(node) for user in node.users) or any(map(_is_widened, views))


def _with_constants(module: GraphModule) -> Graph:
    graph = Graph()
    copies: dict[Node, Node] = {}
    for node in module.graph.nodes:
        copies[node] = copy_node(graph, node, copies.__getitem__, module)
    return graph


def copy_node(graph: Graph, node: Node, argument: Any, owner: GraphModule) -> Node:
    """Copy a node without Dynamo's metadata, whose fake values belong to another trace than the backend's."""
    if node.op == "get_attr":
        return graph.call_function(Constant(attrgetter(str(node.target))(owner)))
    args, kwargs = torch.fx.map_arg((node.args, node.kwargs), argument)
    copied = graph.create_node(node.op, node.target, args, kwargs, name="v")
    copied.meta.update({TRACED: value_of(node), EFFECTS: effects_of(node)})
    return copied


def _as_module(source: Graph, rewrite: Rewrite | None = None, of_checkpoints: Rewrite | None = None) -> GraphModule:
    root, graph = torch.nn.Module(), Graph()
    copies: dict[Node, Node] = {}
    for index, node in enumerate(source.nodes):
        if isinstance(node.target, Constant):
            value = node.target.value
            if isinstance(value, GraphModule):
                options = shapes.subgraph_options(value)
                is_plain_checkpoint = not options and all(blocks.is_checkpoint(user.target) for user in node.users)
                value = _as_module(_with_constants(value), of_checkpoints if is_plain_checkpoint else None)
                value.meta.update(options)
            setattr(root, f"constant{index}", value)
            copies[node] = graph.get_attr(f"constant{index}")
        elif node.op == "placeholder":
            copies[node] = graph.placeholder(f"input{index}")
            copies[node].meta.update(node.meta)
        else:
            copies[node] = graph.node_copy(node, copies.__getitem__)
    if rewrite is not None:
        rewrite(graph)
    return GraphModule(root, graph)


def _has_own_backward(node: Node) -> bool:
    inner = (each for subgraph in subgraphs_of(node) for each in subgraph.graph.nodes)
    is_custom_op = any(map(library.is_users_op, effects_of(node).ops))
    return blocks.makes_zero_gradients(node.target) or is_custom_op or any(map(_has_own_backward, inner))
