"""Keeping a compile apart from the process's random numbers.

Dynamo, AOTAutograd and Inductor each save the generators as they start, and restore them as they end. That undoes the
compile's own draws, but also those of every other thread, which then gets the same numbers again. So where there are
other threads, nothing is rewound, and the compile is kept from drawing instead. This can go when torch draws from
generators of its own.
"""

import functools
import inspect
import random
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy
import torch
from torch._dynamo import convert_frame, trace_rules
from torch._dynamo.variables import misc, user_defined
from torch._functorch._aot_autograd import autograd_cache

from magi_compiler._torch import versions
from magi_compiler._torch.patches import replaced

_OUR_THREADS = "magi-"  # how their names begin; they draw nothing
# It draws real example inputs, and saves and restores the generators around each single draw.
_AUTOTUNER = "torch._inductor.select_algorithm"


@contextmanager
def kept_apart() -> Iterator[None]:
    own = threading.current_thread()
    is_alone = all(thread is own or thread.name.startswith(_OUR_THREADS) for thread in threading.enumerate())
    with ExitStack() as stack:
        stack.enter_context(_examples_from_a_copy())
        if hasattr(autograd_cache, "random"):  # it draws a key for a graph that it cannot hash
            stack.enter_context(replaced(autograd_cache, "random", random.Random()))
        if is_alone:  # then the draws of a user's pass or backend can be undone too
            stack.callback(random.setstate, random.getstate())
        else:
            trace_rules.get_torch_obj_rule_map()  # made once, and to be made of the real functions
            for module in (torch.random, torch.cuda, torch.xpu):
                stack.enter_context(_not_rewinding(module))
            if versions.release() < (2, 12):  # it rewinds Python's generator too
                stack.enter_context(replaced(convert_frame, "random", random.Random()))
        yield


@contextmanager
def _not_rewinding(module: Any) -> Iterator[None]:
    original, compiling = module.set_rng_state, {threading.get_ident()}

    @functools.wraps(original)
    def set_rng_state(*args: Any, **kwargs: Any) -> None:
        if threading.get_ident() not in compiling or _is_autotuning():
            original(*args, **kwargs)

    try:
        with replaced(module, "set_rng_state", set_rng_state):
            yield
    finally:
        compiling.clear()  # a module that was imported meanwhile may have kept the replacement


def _is_autotuning() -> bool:
    frame = inspect.currentframe()
    while frame is not None and frame.f_globals.get("__name__") != _AUTOTUNER:
        frame = frame.f_back
    return frame is not None


@contextmanager
def _examples_from_a_copy() -> Iterator[None]:
    """Dynamo calls `random.random` and its like for an example, and records the call to be made again at run time."""
    original, twin = user_defined.call_random_fn, random.Random()
    twin.setstate(random.getstate())

    def call_random_fn(tx: Any, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        is_global = isinstance(getattr(function, "__self__", None), random.Random)
        draw = getattr(twin, function.__name__) if is_global else function
        result = original(tx, lambda *args, **kwargs: _in_full_precision(draw(*args, **kwargs)), args, kwargs)
        tx.output.random_calls[-1] = (function, *tx.output.random_calls[-1][1:])
        return result

    with replaced(user_defined, "call_random_fn", call_random_fn), replaced(misc, "call_random_fn", call_random_fn):
        yield


def _in_full_precision(example: Any) -> Any:
    """Dynamo makes a float32 tensor of a float example, but passes float64 at run time, which a kernel then misreads.

    It keeps the dtype of a NumPy number. This can go when Dynamo makes both tensors in one way.
    """
    return numpy.float64(example) if type(example) is float else example
