"""Binding cached guards to the live objects of one call.

A cached guard describes an object by text, so that it holds in any process and a failure can say what differs. Binding
checks each description once. It emits instructions that check the same objects by identity, which later calls run.
"""

import importlib
from collections.abc import Mapping, Sequence
from typing import Any

from magi_compiler.guards.checker import Op
from magi_compiler.guards.steps import Guards, Load
from magi_compiler.guards.steps.context import NOT_IMPORTED, BindContext, Mismatch


def bind(guards: Guards, roots: Sequence[Any], dependencies: Mapping[str, str]) -> BindContext:
    """Check the guards against a call, and emit instructions for later calls. Raises `Mismatch` at the first failure.

    `roots` are the called function and then its arguments.
    """
    if len(roots) != len(guards.roots):
        raise Mismatch(0, "the function's parameters changed")
    context = BindContext(roots, guards.name_of, guards.live, dependencies)
    for position, step in enumerate(guards.steps):
        context.position = position
        if (value := context.values[step.register]) is not NOT_IMPORTED:
            step.check(context, value)
        elif type(step) is Load:
            context.values.append(NOT_IMPORTED)
    for kind in context.counted:  # last, since taking a fingerprint can add `__slotnames__` to a class
        context.emit(Op.PROBE, 0, (vars(kind).__len__, len(vars(kind))))
    # The traced code imports these as it runs. Everything else matches, so an eager call would import them too.
    for name in context.not_imported:
        try:
            importlib.import_module(name)
        except ImportError:
            raise Mismatch(len(guards.steps), f"module {name}: cannot be imported") from None
    return bind(guards, roots, dependencies) if context.not_imported else context
