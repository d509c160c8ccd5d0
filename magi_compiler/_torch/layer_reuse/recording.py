"""Watching the trace of one call of a layer, to make a template of it."""

from collections.abc import Iterable
from typing import Any

import torch
from torch._dynamo.guards import GuardBuilder
from torch._dynamo.variables import ConstantVariable, SymNodeVariable, TensorVariable
from torch.fx import Node

from magi_compiler._torch import fx, guards, watch
from magi_compiler._torch.layer_reuse import changes, paths, stand_ins, structures, twins
from magi_compiler._torch.layer_reuse.anchors import Anchor, sources_in
from magi_compiler._torch.layer_reuse.operations import Operation
from magi_compiler._torch.layer_reuse.paths import Unrepeatable, Values
from magi_compiler._torch.layer_reuse.stand_ins import StandIn
from magi_compiler._torch.layer_reuse.structures import Flat, has_node, is_constant, is_lazy, known
from magi_compiler._torch.layer_reuse.template import Hole, Template, ambient_state


class Recording:
    """Trace the layer with `args` and `kwargs`, tell this what happens, and then call `finish`.

    It never changes the trace. What could not be repeated sets `failure`, and there is then no template.
    """

    def __init__(self, frame: Any, values: Values, args: list[Any], kwargs: dict[str, Any], has_holes: bool) -> None:
        """The first of `args` is the module."""
        self._frame, self._output, self._values = frame, frame.output, values
        self.failure: str | None = None
        self.has_opened_object = False  # whether it failed because Dynamo looked at an object's stand-in
        self.is_in_hole = False
        self.seen: dict[int, Any] = {}  # the variables that the layer's own code had in hand, by their ids
        self.seen_in_holes: dict[int, Any] = {}
        self._stand_ins: list[StandIn] = []
        self._objects: set[int] = set()  # the ids of the stand-ins that are not ints
        self._results: list[Any] = []  # the tensors that holes gave

        self.has_holes = has_holes and any(map(stand_ins.may_hold_state, (*args, *kwargs.values())))
        self.args = [self._argument(each) for each in args]
        self.kwargs = {name: self._argument(each) for name, each in kwargs.items()}
        arguments = structures.flatten_call(self.args, self.kwargs)
        self._template = template = Template(
            ambient_state(frame), len(frame.nn_module_stack), arguments, changes.Attributes(self._output.side_effects)
        )
        template.objects = {each.source.name for each in self._stand_ins if id(each) in self._objects and each.source}
        template.stored = changes.stored_in_callers_objects(self._output.side_effects)
        self._protected: dict[int, Any] = dict(template.stored)  # what the layer must not change
        self._earlier: list[twins.Snapshot] = []  # of the tensors that it was given or handed on, at that moment
        self._exchange(arguments)
        self._effects, self._last = changes.other_effects(self._output), _last_node(self._output)

    def _argument(self, variable: Any) -> Any:
        if self.has_holes and stand_ins.may_hold_state(variable):
            return self._stand_in_for_object(variable.realize())
        return self.stand_in_for_int(variable) if self.has_holes and stand_ins.is_int(variable) else variable

    def _stand_in_for_object(self, variable: Any) -> StandIn:
        def on_use() -> None:
            self.has_opened_object |= self.failure is None
            self.fail("it uses an object other than by its attributes and methods")

        self._stand_ins.append(made := StandIn.of(variable, on_use))
        self._objects.add(id(made))
        return made

    def stand_in_for_int(self, variable: Any) -> StandIn:
        self._stand_ins.append(made := StandIn.of(variable, lambda: None))
        return made

    def is_object(self, variable: Any) -> bool:
        return id(variable) in self._objects

    def fail(self, why: str) -> None:
        self.failure = self.failure or why

    def changed(self, variable: Any, attribute: str | None) -> None:
        if not self.is_in_hole and self._template.attributes.add(variable, attribute):
            return
        is_the_objects = (
            self.is_in_hole and variable.source and paths.is_below_any(variable.source, self._template.objects)
        )
        if not is_the_objects and (changes.is_callers(variable) or id(variable) in self._protected):
            self.fail(f"it changes {variable.source.name if variable.source else type(variable).__name__}")

    def _exchange(self, flat: Flat) -> None:
        """These pass between the layer and other code."""
        self._protected.update({id(each): each for each in flat.containers})
        for leaf in flat.leaves:
            if type(leaf) is TensorVariable:
                self._protected[id(leaf)] = leaf
                self._earlier.append(snapshot_of(leaf, self._output))

    def hole(self, frame: Any, operation: Operation, args: list[Any], kwargs: dict[str, Any]) -> Any:
        """Trace an operation on a stand-in, and return its result with stand-ins for the objects in it."""
        try:
            self._template.check_ambient(frame)
            self._take_nodes()
            self._exchange(operands := structures.flatten_call(args, kwargs))
            if any(
                type(each) is StandIn for inner in operands.containers[1:] for each in structures.flatten(inner).leaves
            ):
                raise Unrepeatable("it hands on a stand-in inside a container")
        except Unrepeatable as error:
            self.fail(str(error))
            return operation(frame, list(map(_behind, args)), {name: _behind(each) for name, each in kwargs.items()})
        self.is_in_hole, has_returned = True, False
        try:
            value = operation(frame, list(map(_behind, args)), {name: _behind(each) for name, each in kwargs.items()})
            result, has_returned = flatten_result(value), True
        finally:
            self.is_in_hole, self._last = False, _last_node(self._output)
            if not has_returned:
                self.fail("an object raises an exception")
        try:
            self._template.check_ambient(frame)
            self._exchange(result)
        except Unrepeatable as error:
            self.fail(str(error))
        if self.failure is not None:
            return value
        result = result._replace(leaves=[self._from_hole(each) for each in result.leaves])
        self._template.steps.append(Hole(operation, operands, result, dict(frame.nn_module_stack)))
        return structures.rebuild(result.structure, iter(result.leaves))

    def _from_hole(self, leaf: Any) -> Any:
        if has_node(leaf):
            self._results.append(leaf)
            return leaf
        return ConstantVariable.create(leaf.value) if is_constant(leaf) else self._stand_in_for_object(leaf)

    def _take_nodes(self) -> None:
        if self._last._erased:
            raise Unrepeatable("Dynamo took back a node")
        while (node := self._last.next).op != "root":
            if node.op != "placeholder":
                self._template.steps.append(node)
            self._last = node

    def finish(self, result: Any) -> Template:
        if self.failure is not None:
            raise Unrepeatable(self.failure)
        template = self._template
        if changes.other_effects(self._output) != self._effects or ambient_state(self._frame) != template.ambient:
            raise Unrepeatable("it has an effect that no node shows")
        if not template.attributes.are_restored() or template.attributes.has_owner_among(self.seen_in_holes.values()):
            raise Unrepeatable("it sets an attribute, and other code would see that")
        self._take_nodes()
        template.result = structures.flatten(result)
        if any(id(each) in self._protected for each in template.result.containers if each.mutation_type):
            raise Unrepeatable("it returns a container that it was given")
        template.arguments = _settled(template.arguments)
        template.result = _settled(template.result)
        template.steps = [
            step._replace(operands=_settled(step.operands)) if isinstance(step, Hole) else step
            for step in template.steps
        ]
        seen = self._seen()
        self._find_anchors(seen)
        self._find_tensors(seen)
        return template

    def close(self) -> None:
        for each in self._stand_ins:
            each.retire()

    def _seen(self) -> list[Any]:
        """With the items of containers, which Dynamo's own handlers read without putting them on the stack."""
        template = self._template
        used = [each.behind() for each in self._stand_ins if not each.is_unused()]
        handed = [each for each in (*self.seen.values(), *template.arguments.leaves) if type(each) is not StandIn]
        seen = [each for each in changes.reachable([*handed, *used]).values() if type(each) is not StandIn]
        template.held = {each.source.name for each in (*handed, *seen) if each.source is not None}
        for each in seen:
            if id(each) in template.stored and each.source is None and not (is_constant(each) or has_node(each)):
                if structures.flatten(each, only_immutable=True).structure is None:
                    raise Unrepeatable(f"it reads a {type(each).__name__} that earlier code made and stored")
        return seen

    def _find_anchors(self, seen: list[Any]) -> None:
        """An argument can be replaced only if the layer has no other way to it, or to anything below it."""
        template, found = self._template, list(self._output.guards)
        links = [
            (guard.originating_source, other)
            for guard in found
            for other in sources_in(guard)
            if paths.starts_with_any(guard.originating_source, template.held)
            or guard.create_fn.keywords.get("arguments")
        ]
        own = [each.source for each in self._results if each.source is not None]
        for name in template.objects:
            others = [
                each.source
                for each in seen
                if each.source and not paths.is_below_any(each.source, [s.name for s in own])
            ]
            if any(paths.is_below(each, name) for each in (*others, *(other for _, other in links))):
                raise Unrepeatable("it has a second way to an object")
        template.held.update(other.name for _, other in links)
        for source in own:
            below = (each for each in found if paths.is_below(each.originating_source, source.name))
            if any(each.name != source.name or guards.meaning_of(each) not in ("tensor", "type") for each in below):
                raise Unrepeatable("it reads an attribute of a tensor that an object holds")

        given = [each for each in template.arguments.leaves if each.source is not None]
        for leaf in given:
            is_alone = not self._has_other_way(leaf.source, given, links)
            if self.is_object(leaf) and not is_alone:
                raise Unrepeatable("it has a second way to an object")
            if is_alone and not (type(leaf) is StandIn or is_constant(leaf) or type(leaf) is SymNodeVariable):
                try:
                    template.anchors[leaf.source.name] = self._anchor(leaf.source, found)
                except Unrepeatable:
                    if leaf is given[0]:
                        raise

    def _has_other_way(self, source: Any, given: list[Any], links: list[tuple[Any, Any]]) -> bool:
        template, name = self._template, source.name
        return (
            not self._values.needs_its_owner(source)
            or self._values.leads_through_tensor(source)
            or any(each.name in template.held for each in paths.chain(source) if each.name != name)
            or any(each.source.name != name and paths.is_below(each.source, name) for each in given)
            or any(paths.is_below(other, name) and not paths.is_below(origin, name) for origin, other in links)
            or (
                name not in template.objects
                and any(each.source and paths.is_below(each.source, name) for each in template.stored.values())
            )
        )

    def _anchor(self, source: Any, found: list[Any]) -> Anchor:
        template, effects = self._template, self._output.side_effects
        ints = [each.source for each in self._stand_ins if each.source and not self.is_object(each)]
        ints = [each for each in ints if paths.is_below(each, source.name)]
        below = [each for each in found if paths.is_below(each.originating_source, source.name)]
        typed = {paths.instance_of_class(each.originating_source) for each in found if source.name in each.name} - {
            None
        }
        below += [each.make_guard(GuardBuilder.TYPE_MATCH) for each in typed if paths.is_below(each, source.name)]
        anchor = Anchor(source, self._values, below, {each.name for each in ints} - template.held)
        inputs = []
        for tracked in self._output.tracked_fakes:
            if paths.is_below(tracked.source, source.name):
                variable = self._output.input_source_to_var.get(tracked.source)
                if type(variable) is not TensorVariable or not _is_found_by_key(tracked.source):
                    raise Unrepeatable(f"{tracked.source.name} is not a plain tensor")
                inputs.append(variable)
        for each in (*ints, *(variable.source for variable in inputs)):
            anchor.place(each)
        for step in anchor.steps:
            if step.value in effects and effects.is_modified(variable := effects[step.value]):
                if variable.source is None or paths.is_below(variable.source, source.name):
                    raise Unrepeatable(f"{step.source.name} has been changed")
        template.inputs += inputs
        return anchor

    def _find_tensors(self, seen: list[Any]) -> None:
        template, output = self._template, self._output
        nodes = [step for step in template.steps if isinstance(step, Node)]
        holes = [step for step in template.steps if isinstance(step, Hole)]
        for node in nodes:
            if node.op == "get_attr" or getattr(node.meta.get(watch.OBSERVED), "changes_metadata", False):
                raise Unrepeatable(f"the node {node.name} cannot be copied")
            self._keep(twins.snapshots_in(node.meta.get(fx.EXAMPLE_VALUE)))

        def is_fixed(variable: Any) -> bool:
            movable = (*template.anchors, *template.objects)
            has_own_path = variable.source is not None and not paths.is_below_any(variable.source, movable)
            return has_own_path or id(variable) in template.stored

        template.fixed = [each for each in seen if type(each) is TensorVariable and is_fixed(each)]
        received = [*template.arguments.leaves, *self._results, *template.inputs, *template.fixed]
        received = [each for each in received if type(each) is TensorVariable]
        self._keep(snapshot_of(each, output) for each in received)
        handed_on = [leaf for flat in (template.result, *(hole.operands for hole in holes)) for leaf in flat.leaves]
        for leaf in handed_on:
            self._check_counterpart(leaf)
        for shot in (snapshot_of(each, output) for each in handed_on if type(each) is TensorVariable):
            template.whole |= {id(shot.fake), id((shot.base or shot).fake)}

        versions = {id(each.fake): each.version for each in reversed(self._earlier)}
        if not all(twins.are_alike(each, twins.snapshot(each.fake)) for each in self._earlier):
            raise Unrepeatable("it changes how a tensor is laid out, or whether it needs gradients")
        outside = {each.proxy.node: each.proxy.node.meta[fx.EXAMPLE_VALUE] for each in received}
        template.written = [node for node, fake in outside.items() if fake._version > versions.get(id(fake), 0)]

        made = {*nodes, *outside}
        for node in [each for step in nodes for each in step.all_input_nodes] + [
            each.proxy.node for each in handed_on if has_node(each)
        ]:
            if node not in made and not isinstance(node.meta.get(fx.EXAMPLE_VALUE), torch.SymInt | torch.SymFloat):
                raise Unrepeatable(f"it uses {node.name}, which comes from an unknown place")

    def _keep(self, snapshots: Iterable[twins.Snapshot]) -> None:
        for each in snapshots:
            self._template.snapshots[id(each.fake)] = each

    def _check_counterpart(self, leaf: Any) -> None:
        """Raise unless a replay can tell what takes its place."""
        template = self._template
        if (
            has_node(leaf)
            or is_constant(leaf)
            or any(leaf is each for each in (*self._stand_ins, *template.arguments.leaves))
        ):
            return
        if leaf.source is None or paths.is_below_any(leaf.source, (*template.anchors, *template.objects)):
            raise Unrepeatable(f"it hands on a {type(leaf).__name__}")


def snapshot_of(variable: Any, output: Any) -> twins.Snapshot:
    if output.side_effects.has_pending_mutation(variable):
        raise Unrepeatable("a tensor has been given an attribute")
    return twins.snapshot(variable.proxy.node.meta[fx.EXAMPLE_VALUE])


def flatten_result(value: Any) -> Flat:
    flat = structures.flatten(value.realize(), only_immutable=True)
    return flat._replace(leaves=[each.realize() for each in flat.leaves])


def _behind(variable: Any) -> Any:
    return variable.behind() if type(variable) is StandIn else variable


def _settled(flat: Flat) -> Flat:
    """With each lazy variable that has been realised since, such as an int that was used, in place of the lazy one."""
    leaves = [each.realize() if type(each) is StandIn and not each.is_unused() else known(each) for each in flat.leaves]
    if any(is_lazy(each) and type(each) is not StandIn and each.source is None for each in leaves):
        raise Unrepeatable("it has a string that is not yet formatted")
    return flat._replace(leaves=leaves)


def _is_found_by_key(source: Any) -> bool:
    return not any(isinstance(getattr(each, "index", None), torch._guards.Source) for each in paths.chain(source))


def _last_node(output: Any) -> Any:
    return output.graph._root.prev
