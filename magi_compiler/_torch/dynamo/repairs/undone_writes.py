"""Letting code in a checkpoint set an outer object's attribute to any value, if it sets it back before the end.

Dynamo allows that for constants alone. transformers' attention layers do it with a dict, so no checkpointed layer of
theirs would be compiled.
"""

from typing import Any

from torch._dynamo.side_effects import SideEffects
from torch._dynamo.variables import ConstantVariable
from torch._dynamo.variables.base import AttributeMutationExisting, is_side_effect_safe

from magi_compiler._torch.blocks import is_checkpoint
from magi_compiler._torch.patches import SPEED, Patches, Wrap, repair

_PLACEHOLDER = "<a value that is not a constant>"


def _store(original: Any, effects: Any, variable: Any, name: str, value: Any, *args: Any, **kwargs: Any) -> None:
    """Store any value, but show Dynamo's check a dummy constant, so that it still demands that the write be undone."""
    kind = variable.mutation_type
    is_outer = isinstance(kind, AttributeMutationExisting) and not is_side_effect_safe(kind)
    in_checkpoint = is_outer and is_checkpoint(effects.output_graph_weakref().current_tracer.source_target)
    if in_checkpoint and not value.is_python_constant():
        original(effects, variable, name, ConstantVariable.create(_PLACEHOLDER), *args, **kwargs)
        effects.store_attr_mutations[variable][name] = value
    else:
        original(effects, variable, name, value, *args, **kwargs)


@repair(SPEED, "test_a_checkpoint_may_set_an_attribute_if_it_sets_it_back", since=(2, 13))
def writes_in_checkpoints() -> Patches:
    yield Wrap(SideEffects, "store_attr", _store)
