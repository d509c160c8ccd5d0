"""Whether a memory budget may have backward run a custom op a second time. Without a budget, none is."""

import random
import threading
import types
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from magi_compiler.errors import OpError
from magi_compiler.fingerprint.digests import cell_values, is_versioned_file, nested_code

_TELLTALES = (
    *("rand", "dropout", "bernoulli", "normal_", "uniform", "multinomial", "poisson", "gumbel", "exponential_"),
    "generator",
    *("distributed", "all_reduce", "all_gather", "all_to_all", "reduce_scatter", "send", "recv"),
    *("atomic", "scatter_add", "scatter_reduce", "index_add", "index_put"),
)
_MAX_FUNCTIONS = 200


class _Watched(threading.local):
    ops: frozenset[str] = frozenset()


_watched = _Watched()


def looks_repeatable(kernel: Callable[..., Any]) -> bool:
    """False if its code, or code that it names, speaks of random numbers, collectives or racing writes."""
    pending, seen = [kernel], set()
    while pending:
        function = pending.pop()
        for name in ("__func__", "fn", "fn"):  # a method; a Triton kernel, perhaps autotuned
            function = getattr(function, name, function) if callable(function) else function
        if _is_a_generator(function):
            return False
        if type(function) is not types.FunctionType or function in seen:
            continue
        seen.add(function)
        pending += [*cell_values(function), *(function.__defaults__ or ())]
        if not is_versioned_file(function.__code__.co_filename):
            codes = list(nested_code(function.__code__))
            names = {name for code in codes for name in code.co_names}
            keywords = {str(each) for code in codes for each in code.co_consts if isinstance(each, tuple)}
            if len(seen) > _MAX_FUNCTIONS or any(word in name for name in names | keywords for word in _TELLTALES):
                return False
            pending += [function.__globals__.get(name) for name in names]  # type: ignore[misc]
    return True


def _is_a_generator(value: Any) -> bool:
    return isinstance(value, torch.Generator | random.Random) or str(type(value).__module__).startswith("numpy.random")


@contextmanager
def watching(ops: frozenset[str]) -> Iterator[None]:
    """Held around a forward whose backward will run these ops again."""
    before, _watched.ops = _watched.ops, ops
    try:
        yield
    finally:
        _watched.ops = before


def run_kernel(name: str, kernel: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Catches the draws that `looks_repeatable` cannot see, such as those of an extension."""
    if name not in _watched.ops:
        return kernel(*args, **kwargs)
    before = _generator_states()
    result = kernel(*args, **kwargs)
    if not all(map(torch.equal, before, _generator_states())):
        raise OpError(
            f"{name} draws random numbers, so backward cannot run it again to get its outputs. Use the "
            "HEURISTIC policy, which runs no op twice, or pass it its random numbers as a tensor."
        )
    return result


def _generator_states() -> list[torch.Tensor]:
    is_on_gpu = torch.cuda.is_initialized() and not torch.cuda.is_current_stream_capturing()
    return [torch.get_rng_state(), *([torch.cuda.get_rng_state()] if is_on_gpu else [])]
