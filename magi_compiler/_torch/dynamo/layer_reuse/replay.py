"""Replaying a template, the record of one layer's trace, for a later layer in place of tracing that."""

import dataclasses
import itertools
from typing import Any

import torch
from torch._dynamo.variables import ConstantVariable, SymNodeVariable, TensorVariable, VariableTracker, builder
from torch._dynamo.variables.nn_module import record_nn_module_stack
from torch.fx import Node, Proxy, map_arg

from magi_compiler._torch import fx, memory
from magi_compiler._torch.dynamo import watch
from magi_compiler._torch.dynamo.layer_reuse import fake_copies, paths, stand_ins, structures
from magi_compiler._torch.dynamo.layer_reuse.anchors import Moved
from magi_compiler._torch.dynamo.layer_reuse.paths import Unrepeatable, Values
from magi_compiler._torch.dynamo.layer_reuse.stand_ins import StandIn
from magi_compiler._torch.dynamo.layer_reuse.structures import Flat, has_node, is_computed, is_constant, is_lazy
from magi_compiler._torch.dynamo.layer_reuse.template import RetracedCall, Template

_serial = itertools.count()


class InputFakes:
    """The set of the fake tensors that Dynamo has so far made inputs of the graph."""

    def __init__(self, output: Any) -> None:
        self._output, self._taken = output, 0
        self._ids: set[int] = set()

    def __contains__(self, fake: Any) -> bool:
        tracked = self._output.tracked_fakes
        self._ids.update(id(each.fake) for each in tracked[self._taken :])
        self._taken = len(tracked)
        return id(fake) in self._ids


class LayerReplay:
    """Applies a template to one call. The constructor raises `Unrepeatable` if it does not fit, having traced nothing.

    `run` may raise it too, if a retraced call's result differs. The graph is then half written, and the trace is lost.
    """

    def __init__(self, template: Template, frame: Any, values: Values, arguments: Flat, inputs: InputFakes) -> None:
        self.template, self._frame, self._output, self._values = template, frame, frame.output, values
        self._inputs, self._module = inputs, arguments.leaves[0]
        self._copies = fake_copies.FakeCopies(template.snapshots)
        self._nodes: dict[Node, Node] = {}
        self._variables: dict[Any, Any] = {}  # by the node, or else by the id of the template's variable
        self._moved: list[Moved] = []
        self._names: dict[str, str] = {}  # the source that takes the place of each argument's
        self._pairs: dict[int, tuple[Any, Any]] = {}
        self.protected: dict[int, Any] = {}  # what a retraced call must not change
        self._exchanged: list[tuple[Any, fake_copies.Snapshot]] = []  # the tensors among those, as they were at first
        self.seen_while_retracing: dict[int, Any] = {}

        if arguments.structure != template.arguments.structure:
            raise Unrepeatable("it is given other arguments")
        if not template.attributes.are_restored():
            raise Unrepeatable("an attribute has been set since")
        for variable in template.fixed:
            self._pair(variable, variable)
        for old, new in zip(template.arguments.leaves, arguments.leaves, strict=True):
            self._match_argument(old, new)
        self._check_objects()
        self._histories = [moved.histories(frame) for moved in self._moved]
        for variable in template.inputs:
            self._pair(variable, self._build(variable.source).realize() if self._mover(variable.source) else variable)
        self._protect(arguments)

    def _match_argument(self, old: Any, new: Any) -> None:
        name, self._variables[id(old)] = old.source and old.source.name, new
        if type(old) is StandIn and stand_ins.is_int(old.behind()):
            fits = stand_ins.is_int(new)
        elif type(old) is StandIn:
            fits = stand_ins.may_hold_state(new) and name == (new.realize().source and new.realize().source.name)
        elif is_constant(old) or type(old) is SymNodeVariable or old.source is None or is_computed(old):
            fits = self._match_value(old, new.realize())
        else:
            new = new if is_lazy(old) else new.realize()
            fits = new.source is not None and (is_lazy(old) or (type(old) is type(new) and not is_computed(new)))
            if fits and self._names.setdefault(name, new.source.name) != new.source.name:
                raise Unrepeatable(f"the recorded call was given {name} twice, and this one is given two objects")
            if fits and new.source.name != name:
                if fits := name in self.template.anchors:
                    self._moved.append(self.template.anchors[name].move(new.source, self._pairs))
            elif fits and name in self.template.anchors:
                for step in self.template.anchors[name].steps:
                    self._pairs.setdefault(id(step.value), (step.value, step.value))
        if not fits:
            raise Unrepeatable(f"an argument differs ({name or type(old).__name__})")

    def _match_value(self, old: Any, new: Any, may_assume: bool = False) -> bool:
        if is_constant(old):
            return is_constant(new) and structures.are_equal(old.value, new.value)
        if not has_node(old) or type(old) is not type(new):
            return False
        if type(old) is SymNodeVariable:
            self._nodes[old.proxy.node] = new.proxy.node
            return fake_copies.are_same_size(old.sym_num, new.sym_num, may_assume)
        self._pair(old, new, may_assume)
        return True

    def _pair(self, old: Any, new: Any, may_assume: bool = False) -> None:
        if type(new) is not TensorVariable or old.class_type is not new.class_type:
            raise Unrepeatable("a tensor is of another class")
        before = self.template.snapshots[id(old.proxy.node.meta[fx.EXAMPLE_VALUE])]
        now = fake_copies.snapshot_of(new, self._output)
        # Dynamo looks up an input's attributes on the real tensor, even after an op has handed it back.
        is_plain = not (old.source or new.source or before.fake in self._inputs or now.fake in self._inputs)
        if not (is_plain or (old.source and new.source) or before.fake is now.fake):
            raise Unrepeatable("only one of two tensors is an input")
        self._copies.pair(before, now, may_assume)
        self._nodes[old.proxy.node], self._variables[old.proxy.node] = new.proxy.node, new

    def _check_objects(self) -> None:
        """Raise if objects are aliased differently or have pending changes, which guards on real objects cannot see."""
        effects, taken = self._output.side_effects, set()
        for old, new in self._pairs.values():
            if id(new) in taken:
                raise Unrepeatable("two objects are one here")
            taken.add(id(new))
            if old is not new and new in effects:
                source = (variable := effects[new]).source
                if effects.is_modified(variable) or source is None:
                    raise Unrepeatable("one of its objects has been changed")
                if self._mover(source) is None and self.template.may_read(source, self._values):
                    raise Unrepeatable("one of its objects is also read in another way")

    def _protect(self, flat: Flat) -> None:
        tensors = [each for each in flat.leaves if type(each) is TensorVariable]
        if any(isinstance(step, RetracedCall) for step in self.template.steps):
            self._exchanged += [(each, fake_copies.snapshot_of(each, self._output)) for each in tensors]
        self.protected.update({id(each): each for each in (*flat.containers, *tensors)})

    def _mover(self, source: Any) -> Moved | None:
        return next((each for each in self._moved if paths.is_below(source, each.anchor.name)), None)

    def _build(self, source: Any) -> Any:
        moved = self._mover(source)
        assert moved is not None
        return VariableTracker.build(self._frame, moved.value_for(source), moved.source_for(source))

    def run(self) -> Any:
        frame, module = self._frame, self._module
        for moved, histories in zip(self._moved, self._histories, strict=True):
            moved.install(frame, histories)
        with record_nn_module_stack(str(id(module.value)), module.get_nn_module_stack_source(), frame, module.value):
            modules = _ModuleCalls(frame.nn_module_stack, self.template.depth)
            for step in self.template.steps:
                if isinstance(step, RetracedCall):
                    self._fill(step, modules)
                else:
                    self._copy(step, modules)
        for node in self.template.written:
            torch.autograd.graph.increment_version(self._nodes[node].meta[fx.EXAMPLE_VALUE])
        return structures.rebuild(self.template.result.structure, map(self._counterpart, self.template.result.leaves))

    def _copy(self, old: Node, modules: "_ModuleCalls") -> None:
        args, kwargs = map_arg((old.args, old.kwargs), lambda each: self._nodes.get(each, each))
        new = self._nodes[old] = self._output.graph.create_node(old.op, old.target, args, kwargs, old.name, old.type)
        new.meta = dict(old.meta)
        if fx.MODULE_STACK in old.meta:
            new.meta[fx.MODULE_STACK] = modules.like(old.meta[fx.MODULE_STACK])
        if fx.EXAMPLE_VALUE in old.meta:
            new.meta[fx.EXAMPLE_VALUE] = self._copies.of(old.meta[fx.EXAMPLE_VALUE], self.template.whole)
            operands = [each.meta.get(fx.EXAMPLE_VALUE) for each in old.all_input_nodes]
            new.meta[memory.ORIGINAL] = memory.Original(old.meta[fx.EXAMPLE_VALUE], operands, self._copies.storages)
        if (seen := old.meta.get(watch.OBSERVED)) is not None and seen.written:
            new.meta[watch.OBSERVED] = dataclasses.replace(
                seen, written=set(map(self._copies.storage_id, seen.written))
            )

    def _fill(self, retraced: RetracedCall, modules: "_ModuleCalls") -> None:
        frame = self._frame
        args, kwargs = structures.rebuild_call(
            retraced.operands.structure, map(self._counterpart, retraced.operands.leaves)
        )
        self._protect(structures.flatten_call(args, kwargs))
        around, frame.nn_module_stack = frame.nn_module_stack, dict(modules.like(retraced.modules))
        try:
            result = structures.flatten_result(retraced.operation(frame, args, kwargs))
        finally:
            frame.nn_module_stack = around
        self.template.check_ambient(frame)
        if result.structure != retraced.result.structure:
            raise Unrepeatable("an object gives another kind of result")
        for old, new in zip(retraced.result.leaves, result.leaves, strict=True):
            self._variables[id(old)] = new
            if type(old) is not StandIn and not self._match_value(old, new, may_assume=True):
                raise Unrepeatable("an object gives another value")
        if not all(
            fake_copies.are_alike(was, fake_copies.snapshot_of(each, self._output)) for each, was in self._exchanged
        ):
            raise Unrepeatable("an object changes how a tensor is laid out, or whether it needs gradients")
        self._protect(result)
        if self.template.attributes.has_owner_among(self.seen_while_retracing.values()):
            raise Unrepeatable("an object reads an attribute that the layer sets for a while")
        self._check_objects()

    def _counterpart(self, old: Any) -> Any:
        if is_constant(old):
            return ConstantVariable.create(old.value)
        if has_node(old):
            if (node := old.proxy.node) in self._nodes and node not in self._variables:
                proxy = Proxy(self._nodes[node], self._output.current_tracer)
                example = proxy.node.meta.pop(fx.EXAMPLE_VALUE)
                made = builder.handle_traced_output(example, self._frame, proxy, {}, None, TensorVariable)
                self._variables[node], proxy.node.meta[fx.EXAMPLE_VALUE] = made, example
            return self._variables.get(node, old)
        if id(old) in self._variables:
            return self._variables[id(old)]
        if type(old) is StandIn:
            return self._build(old.source) if old.source and self._mover(old.source) else old.behind()
        return old


class _ModuleCalls:
    """The module calls around each copied node, from which the graph is later cut into layers."""

    def __init__(self, around: dict[str, Any], depth: int) -> None:
        """Start from the module stack `around`, which ends with the layer. The template had `depth` outer calls."""
        self._around, self._depth, self._suffix = dict(around), depth, f"#{next(_serial)}"
        self._path = list(around.values())[-1][0]

    def like(self, old: dict[str, Any]) -> dict[str, Any]:
        calls = list(old.items())[self._depth :]
        own = calls[0][1][0] if calls else ""
        inner = {key + self._suffix: (path.replace(own, self._path, 1), kind) for key, (path, kind) in calls[1:]}
        return {**self._around, **inner}
