"""Serialising a Triton launch, whose kernel and constants Dynamo identifies by indices into per-process tables."""

from typing import Any

from magi_compiler._torch import fx, triton
from magi_compiler.fingerprint.literals import try_source
from magi_compiler.fingerprint.references import Made, find_name, triton_kernel_index


class _Local(int):
    """An index into a table of this process. It does not count as a literal, so a graph with it is not cached."""


def portable(arguments: dict[str, Any]) -> dict[str, Any]:
    """Replace the two table indices among a Triton launch's keywords by references that another process can resolve."""
    kernel, constants = triton.kernel_at(arguments[fx.KERNEL_INDEX]), triton.constants_at(arguments[fx.CONSTANTS_INDEX])
    function = triton.function_of(kernel)
    path = f"{function.__module__}:{function.__qualname__}"
    found = {name: _Local(arguments[name]) for name in (fx.KERNEL_INDEX, fx.CONSTANTS_INDEX)}
    named: dict[str, Any] = {}
    if find_name(path) is kernel:
        named[fx.KERNEL_INDEX] = Made(triton_kernel_index, (path,))
    if try_source(constants) is not None:
        named[fx.CONSTANTS_INDEX] = Made(triton.index_of_constants, (constants,))
    return {**arguments, **found, **named}
