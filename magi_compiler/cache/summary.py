"""Describing the calls that a compiled trace accepts. The text is cached with it, so `cache show` needs no torch."""

from collections.abc import Iterator

from magi_compiler.guards.steps import Equals, Guards, GuardStep, TensorMatch, TensorsEnd
from magi_compiler.runtime.program import Glue, Program


def calls_served(program: Program) -> dict[str, str]:
    """Describe the guarded dtype and shape, or the constant value, of each argument and its contents, by name."""
    guards = program.guards
    tensors = {name: shape_of(step) for name, step in tensor_arguments(guards)}
    constants = {
        guards.name_of(step.register): step.source for step in _of_arguments(guards) if isinstance(step, Equals)
    }
    return {**tensors, **constants}


def tensor_arguments(guards: Guards) -> Iterator[tuple[str, TensorMatch]]:
    """Yield the name and guard of each tensor in the arguments, and of any other tensor with a dynamic dim."""
    count = len(_of_arguments(guards))
    for position, step in enumerate(guards.steps):
        if isinstance(step, TensorMatch) and (position < count or None in step.sizes):
            yield guards.name_of(step.register), step


def shape_of(step: TensorMatch) -> str:
    """A tensor guard's dtype and shape as text, such as `float32[*, 8]`, where * is a dynamic dim."""
    return f"{step.dtype}{step.sizes}".replace("None", "*")


def mode_of(glue: Glue, guards: Guards) -> str:
    state = guards.torch_state
    gradients = "inference_mode" if state["inference mode"] else "grad mode" if state["grad mode"] else "no_grad"
    autocast = [
        f"autocast to {value}" for name, value in state.items() if name.startswith("autocast on") and value != "off"
    ]
    mode = ", ".join([glue.device, gradients, *autocast])
    return f"{mode}, weights offloaded" if glue.fetches else mode


def _of_arguments(guards: Guards) -> list[GuardStep]:
    """The guard steps on the call's arguments, which are all those before the first `TensorsEnd`."""
    ends = (position for position, step in enumerate(guards.steps) if isinstance(step, TensorsEnd))
    return list(guards.steps[: next(ends, len(guards.steps))])
