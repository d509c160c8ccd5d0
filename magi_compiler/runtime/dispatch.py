"""Running the compiled variant whose guards a call passes, by the dispatcher in `csrc/` or the Python one here."""

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any

from magi_compiler.fingerprint.literals import same_value
from magi_compiler.guards.checker import ABSENCE, Checker, Instruction, python_checker
from magi_compiler.runtime.extensions import load_extension
from magi_compiler.runtime.signature import Signature

INTERFACE_VERSION = 4
MISS = object()

Dispatcher = Callable[[Callable[..., Any], tuple[Any, ...], dict[str, Any]], Any]  # returns the result, or MISS
Candidate = tuple[Checker, Callable[..., Any]]


@functools.cache
def native() -> Any:
    """The native dispatcher's extension module, or None if it is not available."""
    return load_extension("magi_compiler._native", INTERFACE_VERSION, "dispatcher")


def make_checker(instructions: Sequence[Instruction], roots: int, weights: Sequence[int]) -> Checker:
    if native() is None:
        return python_checker(instructions, roots, weights)
    return native().Checker(tuple(instructions), roots, tuple(weights), same_value, ABSENCE)  # type: ignore[no-any-return]


def always_miss(function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return MISS


def make_dispatcher(signature: Signature, variants: tuple[Candidate, ...]) -> Dispatcher:
    if native() is None:
        return functools.partial(_python_dispatch, signature, variants)
    kinds, parameter = signature.kinds, inspect.Parameter
    by_keyword = (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY)
    return native().Dispatcher(  # type: ignore[no-any-return]
        signature.code,
        tuple(signature.names),
        {signature.names[root]: root for root, kind in enumerate(kinds, 1) if kind in by_keyword},
        sum(kind <= parameter.POSITIONAL_OR_KEYWORD for kind in kinds),
        parameter.VAR_POSITIONAL in kinds,
        parameter.VAR_KEYWORD in kinds,
        variants,
        MISS,
    )


def _python_dispatch(
    signature: Signature, variants: tuple[Candidate, ...], function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    if signature.is_current(function):
        roots = signature.bind(*args, **kwargs)
        for check, run in variants:
            if (weights := check(*roots)) is not None:
                return run(*roots, weights)
    return MISS
