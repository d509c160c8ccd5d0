"""Watching the trace of one call of a layer, to make a template from which later layers copy its nodes.

A *stand-in* wraps an object, such as a KV cache, whose operations are *retraced*: traced again for each layer.
"""

from typing import Any

from torch._dynamo.variables import ConstantVariable, TensorVariable

from magi_compiler._torch.dynamo.layer_reuse import changes, fake_copies, paths, reach, structures, tensors
from magi_compiler._torch.dynamo.layer_reuse.operations import Operation
from magi_compiler._torch.dynamo.layer_reuse.paths import Unrepeatable, Values
from magi_compiler._torch.dynamo.layer_reuse.stand_ins import StandIn, StandIns, is_int, may_hold_state
from magi_compiler._torch.dynamo.layer_reuse.structures import Flat, has_node, is_constant, is_lazy, known
from magi_compiler._torch.dynamo.layer_reuse.template import RetracedCall, Template, ambient_state


class Recording:
    """Collects one call of a layer. Trace it with this `args` and `kwargs`, report each event, then call `finish`.

    It never changes the trace. What could not be repeated sets `failure`, and there is then no template.
    """

    def __init__(
        self, frame: Any, values: Values, args: list[Any], kwargs: dict[str, Any], retraces_calls: bool
    ) -> None:
        """Start recording. The first of `args` is the module."""
        self._frame, self._output, self._values = frame, frame.output, values
        self.failure: str | None = None
        self.has_opened_object = False  # whether it failed because Dynamo looked at an object's stand-in
        self.is_retracing = False
        self.seen: dict[int, Any] = {}  # the variables that the layer's own code loaded, by their ids
        self.seen_while_retracing: dict[int, Any] = {}
        self.stand_ins = StandIns(self._note_opened_object)
        self._results: list[Any] = []  # the tensors that operations on stand-ins returned

        self.retraces_calls = retraces_calls and any(map(may_hold_state, (*args, *kwargs.values())))
        self.args = [self._argument(each) for each in args]
        self.kwargs = {name: self._argument(each) for name, each in kwargs.items()}
        arguments = structures.flatten_call(self.args, self.kwargs)
        self._template = template = Template(
            ambient_state(frame), len(frame.nn_module_stack), arguments, changes.Attributes(self._output.side_effects)
        )
        template.objects = {
            each.source.name for each in filter(self.stand_ins.is_object, self.stand_ins.made) if each.source
        }
        template.stored = changes.stored_in_callers_objects(self._output.side_effects)
        self._protected: dict[int, Any] = dict(template.stored)  # what the layer must not change
        self._earlier: list[fake_copies.Snapshot] = []  # of the tensors that it was given or handed on, at that moment
        self._exchange(arguments)
        self._effects, self._last = changes.other_effects(self._output), _last_node(self._output)

    def _argument(self, variable: Any) -> Any:
        if self.retraces_calls and may_hold_state(variable):
            return self.stand_ins.for_object(variable.realize())
        return self.stand_ins.for_int(variable) if self.retraces_calls and is_int(variable) else variable

    def _note_opened_object(self) -> None:
        self.has_opened_object |= self.failure is None
        self.fail("it uses an object other than by its attributes and methods")

    def fail(self, why: str) -> None:
        self.failure = self.failure or why

    def changed(self, variable: Any, attribute: str | None) -> None:
        if not self.is_retracing and self._template.attributes.add(variable, attribute):
            return
        is_the_objects = (
            self.is_retracing and variable.source and paths.is_below_any(variable.source, self._template.objects)
        )
        if not is_the_objects and (changes.is_callers(variable) or id(variable) in self._protected):
            self.fail(f"it changes {variable.source.name if variable.source else type(variable).__name__}")

    def _exchange(self, flat: Flat) -> None:
        """Protect and snapshot the containers and tensors that pass between the layer and other code."""
        self._protected.update({id(each): each for each in flat.containers})
        for leaf in flat.leaves:
            if type(leaf) is TensorVariable:
                self._protected[id(leaf)] = leaf
                self._earlier.append(fake_copies.snapshot_of(leaf, self._output))

    def retrace(self, frame: Any, operation: Operation, args: list[Any], kwargs: dict[str, Any]) -> Any:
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
            return _on_real_variables(operation, frame, args, kwargs)
        self.is_retracing, has_returned = True, False
        try:
            value = _on_real_variables(operation, frame, args, kwargs)
            result, has_returned = structures.flatten_result(value), True
        finally:
            self.is_retracing, self._last = False, _last_node(self._output)
            if not has_returned:
                self.fail("an object raises an exception")
        try:
            self._template.check_ambient(frame)
            self._exchange(result)
        except Unrepeatable as error:
            self.fail(str(error))
        if self.failure is not None:
            return value
        result = result._replace(leaves=[self._retraced_result(each) for each in result.leaves])
        self._template.steps.append(RetracedCall(operation, operands, result, dict(frame.nn_module_stack)))
        return structures.rebuild(result.structure, iter(result.leaves))

    def _retraced_result(self, leaf: Any) -> Any:
        if has_node(leaf):
            self._results.append(leaf)
            return leaf
        return ConstantVariable.create(leaf.value) if is_constant(leaf) else self.stand_ins.for_object(leaf)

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
        if not template.attributes.are_restored() or template.attributes.has_owner_among(
            self.seen_while_retracing.values()
        ):
            raise Unrepeatable("it sets an attribute, and other code would see that")
        self._take_nodes()
        template.result = structures.flatten(result)
        if any(id(each) in self._protected for each in template.result.containers if each.mutation_type):
            raise Unrepeatable("it returns a container that it was given")
        template.arguments = _settled(template.arguments)
        template.result = _settled(template.result)
        template.steps = [
            step._replace(operands=_settled(step.operands)) if isinstance(step, RetracedCall) else step
            for step in template.steps
        ]
        seen = reach.variables_seen(template, list(self.seen.values()), self.stand_ins)
        within = reach.LayerReach(template, self._output, self._values, self.stand_ins)
        within.check_objects(seen, self._results)
        within.add_anchors()
        for leaf in template.handed_on():
            self._check_counterpart(leaf)
        tensors.add_tensors(template, self._output, seen, self._results, self._earlier)
        return template

    def close(self) -> None:
        for each in self.stand_ins.made:
            each.retire()

    def _check_counterpart(self, leaf: Any) -> None:
        """Raise unless a replay can find the leaf's counterpart."""
        template = self._template
        if (
            has_node(leaf)
            or is_constant(leaf)
            or any(leaf is each for each in (*self.stand_ins.made, *template.arguments.leaves))
        ):
            return
        if leaf.source is None or paths.is_below_any(leaf.source, template.movable()):
            raise Unrepeatable(f"it hands on a {type(leaf).__name__}")


def _on_real_variables(operation: Operation, frame: Any, args: list[Any], kwargs: dict[str, Any]) -> Any:
    return operation(frame, list(map(_behind, args)), {name: _behind(each) for name, each in kwargs.items()})


def _behind(variable: Any) -> Any:
    return variable.behind() if type(variable) is StandIn else variable


def _settled(flat: Flat) -> Flat:
    """Replace each lazy leaf that has since been realised, such as an int that was used, by its real variable."""
    leaves = [each.realize() if type(each) is StandIn and not each.is_unused() else known(each) for each in flat.leaves]
    if any(is_lazy(each) and type(each) is not StandIn and each.source is None for each in leaves):
        raise Unrepeatable("it has a string that is not yet formatted")
    return flat._replace(leaves=leaves)


def _last_node(output: Any) -> Any:
    return output.graph._root.prev
