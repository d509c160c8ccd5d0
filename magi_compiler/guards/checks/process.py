"""Checks of the process around a call: torch's state, the GPUs and what is registered."""

import functools
from typing import Any

from magi_compiler._torch import library, state
from magi_compiler.fingerprint.references import BACKWARD
from magi_compiler.guards import steps
from magi_compiler.guards.checker import Op
from magi_compiler.guards.checks.context import BindContext, Mismatch


def torch_state(context: BindContext, step: steps.TorchState, register: int, value: Any) -> None:
    expected = step.expected
    for name, found in state.describe_state().items():
        if found != expected.get(name):
            raise context.mismatch(f"{name}: {expected.get(name)} -> {found}")
    context.emit_call(state.state_checker())
    for probe in [*state.PROBES.values(), *([state.function_modes] if expected["function modes"] else [])]:
        context.emit(Op.PROBE, 0, (probe, probe()))
    for setting in state.dynamo_setting_probes():  # they are in the key, so the program was traced with them
        context.emit(Op.PROBE, 0, setting)


def gpu(context: BindContext, step: steps.Gpu, register: int, value: Any) -> None:
    index, expected = step.number, step.description
    if (found := state.describe_gpu(index)) != expected:
        raise context.mismatch(f"GPU {index}: {expected} -> {found}")


def dependency(context: BindContext, step: steps.Dependency, register: int, value: Any) -> None:
    name, expected = step.name, step.fingerprint
    if context.not_imported:  # such a module may register the op
        return
    if context.dependencies[name] != expected:
        raise Mismatch(
            context.position, f"{name}: its declaration, its fake or backward function, or their code changed"
        )
    if "::" in name and not name.startswith(BACKWARD):
        context.emit(Op.PROBE, 0, (functools.partial(library.registration, name), library.registration(name)))


def dynamo_check(context: BindContext, step: steps.DynamoCheck, register: int, value: Any) -> None:
    if reason := context.guards.live[step.position].explain(*context.values[: len(context.guards.roots)]):
        raise context.mismatch(reason)
    context.emit_call(context.guards.live[step.position], *range(len(context.guards.roots)))
