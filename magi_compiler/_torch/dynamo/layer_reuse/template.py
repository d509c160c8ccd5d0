"""A template: what is kept of one traced call of a layer, so that later layers can copy its nodes and guards."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch.fx import Node
from torch.fx import traceback as fx_traceback

from magi_compiler._torch import state
from magi_compiler._torch.dynamo.layer_reuse import paths
from magi_compiler._torch.dynamo.layer_reuse.anchors import Anchor
from magi_compiler._torch.dynamo.layer_reuse.changes import Attributes
from magi_compiler._torch.dynamo.layer_reuse.fake_copies import Snapshot
from magi_compiler._torch.dynamo.layer_reuse.operations import Operation
from magi_compiler._torch.dynamo.layer_reuse.paths import Unrepeatable, Values
from magi_compiler._torch.dynamo.layer_reuse.structures import Flat


class RetracedCall(NamedTuple):
    """An operation on a stateful object such as a KV cache, which is traced again for each layer and not copied."""

    operation: Operation
    operands: Flat
    result: Flat
    modules: dict[str, Any]  # the module calls that it is inside


@dataclass
class Template:
    ambient: Any
    depth: int  # of the module calls around the layer's
    arguments: Flat  # the module comes first
    attributes: Attributes
    steps: list[Node | RetracedCall] = field(default_factory=list)
    result: Flat = field(default_factory=lambda: Flat(None, [], []))

    anchors: dict[str, Anchor] = field(default_factory=dict)  # the arguments that another may take the place of
    inputs: list[Any] = field(default_factory=list)  # the variables of the tensors below the anchors
    fixed: list[Any] = field(default_factory=list)  # the variables of the tensors that every call must share
    snapshots: dict[int, Snapshot] = field(default_factory=dict)  # of all the fakes, by their ids
    whole: set[int] = field(default_factory=set)  # the ids of the fakes of `handed_on()`, and their bases
    written: list[Node] = field(default_factory=list)  # those from outside whose tensors the layer writes to

    held: set[str] = field(default_factory=set)  # the names of the sources of all that the layer loaded
    objects: set[str] = field(default_factory=set)  # the names of the arguments that had stand-ins
    stored: dict[int, Any] = field(default_factory=dict)  # what earlier code had put into the caller's objects, by id

    def handed_on(self) -> list[Any]:
        """The variables that leave the layer: in its result, or as operands of a retraced call."""
        operands = [step.operands for step in self.steps if isinstance(step, RetracedCall)]
        return [leaf for flat in (self.result, *operands) for leaf in flat.leaves]

    def movable(self) -> tuple[str, ...]:
        """The names of the sources below which a later call may read other values."""
        return (*self.anchors, *self.objects)

    def check_ambient(self, frame: Any) -> None:
        """Raise unless a retraced call has the layer's own modes. Copying a node that enters one does not enter it."""
        if frame.output.current_tracer.parent is not None or ambient_state(frame) != self.ambient:
            raise Unrepeatable("it uses an object in another mode than that of its call")

    def may_read(self, source: Any, values: Values) -> bool:
        """Whether the layer's own code could have reached the value, leaving out what objects like a KV cache do."""
        if paths.is_below_any(source, self.objects):
            return False
        return paths.starts_with_any(source, self.held) or not values.needs_its_owner(source)


def ambient_state(frame: Any) -> Any:
    """The modes that a layer's trace depends on besides its arguments, such as grad mode and autocast."""
    functions = frame.symbolic_torch_function_state
    if state.is_transforming() or any(mode.source is None for mode in functions.mode_stack):
        raise Unrepeatable("it runs under a transform or a mode that the trace entered")
    return (
        state.describe_state(),
        torch.is_inference_mode_enabled(),
        [mode.source for mode in functions.mode_stack],
        functions.torch_function_mode_enabled,
        functions.torch_function_subclass_enabled,
        [id(each) for each in frame.symbolic_stream_state.cur_stream_stack],
        dict(fx_traceback.get_current_meta().get("custom", {})),
        torch.cuda.current_device() if torch.cuda.is_initialized() else None,
    )
