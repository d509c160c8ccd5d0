"""Finding which arguments of a traced layer may be other objects in a later layer that reuses its trace.

A *stand-in* wraps an object, such as a KV cache, whose operations are *retraced*: traced again for each layer.
"""

from typing import Any

from torch._dynamo.guards import GuardBuilder
from torch._dynamo.variables import SymNodeVariable, TensorVariable
from torch._guards import Source

from magi_compiler._torch.dynamo import guards
from magi_compiler._torch.dynamo.layer_reuse import changes, paths, structures
from magi_compiler._torch.dynamo.layer_reuse.anchors import Anchor, sources_in
from magi_compiler._torch.dynamo.layer_reuse.paths import Unrepeatable, Values
from magi_compiler._torch.dynamo.layer_reuse.stand_ins import StandIn, StandIns
from magi_compiler._torch.dynamo.layer_reuse.structures import has_node, is_constant
from magi_compiler._torch.dynamo.layer_reuse.template import Template


def variables_seen(template: Template, pushed: list[Any], stand_ins: StandIns) -> list[Any]:
    """The variables that the layer could read, with containers' items, which Dynamo reads without pushing them."""
    used = [each.behind() for each in stand_ins.made if not each.is_unused()]
    handed = [each for each in (*pushed, *template.arguments.leaves) if type(each) is not StandIn]
    seen = [each for each in changes.reachable([*handed, *used]).values() if type(each) is not StandIn]
    template.held = {each.source.name for each in (*handed, *seen) if each.source is not None}
    for each in seen:
        if id(each) in template.stored and each.source is None and not (is_constant(each) or has_node(each)):
            if structures.flatten(each, only_immutable=True).structure is None:
                raise Unrepeatable(f"it reads a {type(each).__name__} that earlier code made and stored")
    return seen


class LayerReach:
    """Finds the arguments that a later call may replace: the layer has no other path to them or their contents."""

    def __init__(self, template: Template, output: Any, values: Values, stand_ins: StandIns) -> None:
        self._template, self._output, self._values, self._stand_ins = template, output, values, stand_ins
        self._guards = list(output.guards)
        self._given = [each for each in template.arguments.leaves if each.source is not None]
        self._links = [  # pairs of sources that a guard relates, as when both lead to one object
            (guard.originating_source, other)
            for guard in self._guards
            for other in sources_in(guard)
            if paths.starts_with_any(guard.originating_source, template.held)
            or guard.create_fn.keywords.get("arguments")
        ]

    def check_objects(self, seen: list[Any], retraced_results: list[Any]) -> None:
        """Raise unless the layer reached the objects that had stand-ins only through the results of retraced calls."""
        own = {each.source.name for each in retraced_results if each.source is not None}
        others = [each.source for each in seen if each.source and not paths.is_below_any(each.source, own)]
        others += [other for _, other in self._links]
        if any(paths.is_below(each, name) for name in self._template.objects for each in others):
            raise Unrepeatable("it has a second way to an object")
        for name in own:
            below = (each for each in self._guards if paths.is_below(each.originating_source, name))
            if any(each.name != name or guards.meaning_of(each) not in ("tensor", "type") for each in below):
                raise Unrepeatable("it reads an attribute of a tensor that an object holds")

    def add_anchors(self) -> None:
        self._template.held.update(other.name for _, other in self._links)
        for leaf in self._given:
            is_alone = not self._has_other_way(leaf.source)
            if self._stand_ins.is_object(leaf) and not is_alone:
                raise Unrepeatable("it has a second way to an object")
            if is_alone and not (type(leaf) is StandIn or is_constant(leaf) or type(leaf) is SymNodeVariable):
                try:
                    self._add_anchor(leaf.source)
                except Unrepeatable:
                    if leaf is self._given[0]:  # the module
                        raise

    def _has_other_way(self, source: Any) -> bool:
        template, name = self._template, source.name
        return (
            not self._values.needs_its_owner(source)
            or self._values.leads_through_tensor(source)
            or any(each.name in template.held for each in paths.chain(source) if each.name != name)
            or any(each.source.name != name and paths.is_below(each.source, name) for each in self._given)
            or any(paths.is_below(other, name) and not paths.is_below(origin, name) for origin, other in self._links)
            or (
                name not in template.objects
                and any(each.source and paths.is_below(each.source, name) for each in template.stored.values())
            )
        )

    def _add_anchor(self, source: Any) -> None:
        template, name = self._template, source.name
        ints = [each.source for each in self._stand_ins.made if each.source and not self._stand_ins.is_object(each)]
        ints = [each for each in ints if paths.is_below(each, name)]
        anchor = Anchor(source, self._values, self._guards_below(name), {each.name for each in ints} - template.held)
        inputs = self._inputs_below(name)
        for each in (*ints, *(variable.source for variable in inputs)):
            anchor.place(each)
        effects = self._output.side_effects
        for step in anchor.steps:
            if step.value in effects and effects.is_modified(variable := effects[step.value]):
                if variable.source is None or paths.is_below(variable.source, name):
                    raise Unrepeatable(f"{step.source.name} has been changed")
        template.inputs += inputs
        template.anchors[name] = anchor

    def _guards_below(self, name: str) -> list[Any]:
        """The guards below the named source, plus a type guard for each object whose class was read."""
        below = [each for each in self._guards if paths.is_below(each.originating_source, name)]
        typed = {paths.instance_of_class(each.originating_source) for each in self._guards if name in each.name}
        typed = {each for each in typed if each is not None and paths.is_below(each, name)}
        return below + [each.make_guard(GuardBuilder.TYPE_MATCH) for each in typed]

    def _inputs_below(self, name: str) -> list[Any]:
        inputs = []
        for tracked in self._output.tracked_fakes:
            if paths.is_below(tracked.source, name):
                variable = self._output.input_source_to_var.get(tracked.source)
                if type(variable) is not TensorVariable or not _is_found_by_key(tracked.source):
                    raise Unrepeatable(f"{tracked.source.name} is not a plain tensor")
                inputs.append(variable)
        return inputs


def _is_found_by_key(source: Any) -> bool:
    return not any(isinstance(getattr(each, "index", None), Source) for each in paths.chain(source))
