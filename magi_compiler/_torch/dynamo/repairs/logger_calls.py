"""Tracing through calls of a logger, where Dynamo would break the graph.

A call that is switched off is dropped, under guards on the levels. A cached one, such as transformers' `warning_once`,
is made after the graph, with the other side effects. Any other is still a break, so that its record has the right line.
"""

import functools
import logging
from typing import Any

from torch._dynamo.guards import GuardBuilder, install_guard
from torch._dynamo.source import AttrSource, TypeSource
from torch._dynamo.variables import ConstantVariable
from torch._dynamo.variables.misc import DebuggingVariable, LoggingLoggerVariable

from magi_compiler._torch.patches import SPEED, Patches, Wrap, repair

_LEVELS = {name: getattr(logging, name.upper()) for name in ("debug", "info", "warning", "error", "critical")}
_ASKS = "isEnabledFor"


@repair(SPEED, "test_a_logger_that_is_off_is_no_break_until_it_is_on")
def calls_of_loggers() -> Patches:
    yield Wrap(LoggingLoggerVariable, "call_method", _call_method)


def _call_method(original: Any, logger: Any, frame: Any, name: str, args: Any, kwargs: Any) -> Any:
    level = _level(name, args)
    if level is not None and logger.source is not None and _is_stock(logger.value, name):
        is_on = logger.value.isEnabledFor(level)
        if name == _ASKS or not is_on:
            _guard(logger.value, logger.source, name)
            return ConstantVariable.create(is_on if name == _ASKS else None)
    if _can_wait(logger, frame, name, args) and not kwargs:
        method = DebuggingVariable(getattr(logger.value, name), source=AttrSource(logger.source, name))
        frame.output.root_tx.debug_locals.append((method, list(args)))
        return ConstantVariable.create(None)
    return original(logger, frame, name, args, kwargs)


def _level(name: str, args: Any) -> int | None:
    if name in ("log", _ASKS) and args and args[0].is_python_constant():
        return level if type(level := args[0].as_python_constant()) is int else None
    return _LEVELS.get(name)


def _can_wait(logger: Any, frame: Any, name: str, args: Any) -> bool:
    is_cached = name.endswith("_once") and hasattr(getattr(logger.value, name, None), "cache_info")
    is_fixed = all(each.is_python_constant() and type(each.as_python_constant()) is str for each in args)
    return is_cached and is_fixed and logger.source is not None and frame.output.current_tracer.parent is None


def _is_stock(logger: logging.Logger, name: str) -> bool:
    methods = (getattr(getattr(logger, each), "__code__", None) for each in (name, _ASKS, "getEffectiveLevel"))
    return all(code is not None and code.co_filename == logging.getLogger.__code__.co_filename for code in methods)


def _guard(logger: Any, source: Any, name: str) -> None:
    install_guard(source.make_guard(functools.partial(GuardBuilder.NOT_PRESENT_IN_GENERIC_DICT, attr=name)))
    install_guard(AttrSource(TypeSource(source), name).make_guard(GuardBuilder.CLOSURE_MATCH))
    constants = [AttrSource(source, "disabled"), AttrSource(AttrSource(source, "manager"), "disable")]
    while logger is not None and not logger.level:  # it takes the level of its nearest ancestor that has one
        constants.append(AttrSource(source, "level"))
        logger, source = logger.parent, AttrSource(source, "parent")
    constants.append(source if logger is None else AttrSource(source, "level"))
    for each in constants:
        install_guard(each.make_guard(GuardBuilder.CONSTANT_MATCH))
