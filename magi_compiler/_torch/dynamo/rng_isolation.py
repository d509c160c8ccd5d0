"""Keeping a compile apart from the process's random numbers.

Dynamo, AOTAutograd and Inductor each save the generators as they start, and restore them as they end. That undoes the
compile's own use of random numbers, but also that of every other thread, which then gets the same numbers again. So
where there are other threads, nothing is rewound, and the compile uses generators of its own. This can go when torch
does that.
"""

import functools
import importlib
import random
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy
import torch
from torch._dynamo import convert_frame, trace_rules
from torch._dynamo.variables import misc, nn_module, user_defined
from torch._functorch._aot_autograd import autograd_cache

from magi_compiler._torch import library, versions
from magi_compiler._torch.dynamo import watch
from magi_compiler._torch.names import word_in
from magi_compiler._torch.patches import replaced, wrapped
from magi_compiler.errors import NeedsEagerCall

_OUR_THREADS = "magi-"  # the prefix of their names; they use no random numbers
# The modules that make random operands, on which Inductor times its candidates.
_MODULES_WITH_RANDOM_OPERANDS = {
    "torch._inductor.fx_passes.pad_mm": "torch.randn",
    "torch._inductor.select_algorithm": "torch.randn",
    "torch._inductor.quantized_lowerings": "torch.randint",
    "torch._inductor.kernel.custom_op": "torch.randn",
    "torch._dynamo.testing": "torch.randn",
}
for _module, _call in _MODULES_WITH_RANDOM_OPERANDS.items():
    word_in(_module, _call)


@contextmanager
def isolated() -> Iterator[None]:
    own = threading.current_thread()
    is_alone = all(thread is own or thread.name.startswith(_OUR_THREADS) for thread in threading.enumerate())
    with ExitStack() as stack:
        stack.enter_context(_examples_from_a_copy())
        stack.enter_context(_keeping_rng_use_of_lazy_modules(is_rewound=is_alone))
        if hasattr(autograd_cache, "random"):  # it picks a random key for a graph that it cannot hash
            stack.enter_context(replaced(autograd_cache, "random", random.Random()))
        if is_alone:  # then the random numbers that a user's pass or backend takes can be given back too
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
        if threading.get_ident() not in compiling:
            original(*args, **kwargs)

    try:
        with replaced(module, "set_rng_state", set_rng_state):
            yield
    finally:
        compiling.clear()  # a module that was imported meanwhile may have kept the replacement


class _TorchWithOwnGenerators:
    """A proxy for the module `torch`, whose random tensors take no numbers from the default generators."""

    def __init__(self) -> None:
        self._generator = functools.cache(torch.Generator)

    def __getattr__(self, name: str) -> Any:
        return getattr(torch, name)

    def randn(self, *size: Any, device: Any = "cpu", **options: Any) -> torch.Tensor:
        return torch.randn(*size, device=device, generator=self._generator(device), **options)

    def randint(self, *args: Any, device: Any = "cpu", **options: Any) -> torch.Tensor:
        return torch.randint(*args, device=device, generator=self._generator(device), **options)

    def randn_like(self, tensor: torch.Tensor) -> torch.Tensor:
        return torch.empty_like(tensor).normal_(generator=self._generator(tensor.device))


@contextmanager
def from_own_generators() -> Iterator[None]:
    """Give the operands that Inductor makes up during the block their own generators."""
    substitute = _TorchWithOwnGenerators()
    with ExitStack() as stack:
        for name in _MODULES_WITH_RANDOM_OPERANDS:
            stack.enter_context(replaced(importlib.import_module(name), "torch", substitute))
        yield


@contextmanager
def _keeping_rng_use_of_lazy_modules(is_rewound: bool) -> Iterator[None]:
    """Keep the generators advanced by a lazy module's initialisation, which runs for real in the trace, as in eager.

    Raises `NeedsEagerCall` where the weights would not be eager's.
    """
    states: dict[torch.Generator, torch.Tensor] = {}  # after the latest such module

    def restore() -> None:
        for generator, state in states.items():
            generator.set_state(state)

    def initialise(original: Any, tx: Any, module: torch.nn.Module, *args: Any) -> None:
        if "_initialize_hook" not in vars(module):
            return original(tx, module, *args)  # type: ignore[no-any-return]
        if not _can_initialise_early(module, tx.output.tracers):
            raise NeedsEagerCall
        restore()  # the trace may have been started again
        original(tx, module, *args)
        if is_rewound:
            generators = (torch.default_generator, *torch.cuda.default_generators)
            states.update({each: each.get_state() for each in generators})

    try:
        with wrapped(nn_module, "initialize_lazy_module", initialise):
            yield
    finally:
        restore()


def _can_initialise_early(module: torch.nn.Module, tracers: list[Any]) -> bool:
    """Whether the module needs only its input's shape, as torch's own do, and no op before it may be random."""
    home = getattr(module.initialize_parameters, "__module__", "")
    observed = [node.meta.get(watch.OBSERVED) for tracer in tracers for node in tracer.graph.nodes]
    may_be_random = any(seen.random_ops or any(map(_is_opaque, seen.ops)) for seen in observed if seen)
    return home.startswith("torch.nn.") and not may_be_random


def _is_opaque(op: Any) -> bool:
    """Whether the op is a user's, or runs a subgraph or a kernel."""
    return library.is_users_op(op) or library.schema_of(op) is None


@contextmanager
def _examples_from_a_copy() -> Iterator[None]:
    """Take Dynamo's example values for `random.random` and the like from a copy of Python's generator.

    Dynamo records the call to be made again at run time, so the real generator must not advance.
    """
    original, generator = user_defined.call_random_fn, random.Random()
    generator.setstate(random.getstate())

    def call_random_fn(tx: Any, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        is_global = isinstance(getattr(function, "__self__", None), random.Random)
        redirected = getattr(generator, function.__name__) if is_global else function
        result = original(tx, lambda *args, **kwargs: _in_full_precision(redirected(*args, **kwargs)), args, kwargs)
        tx.output.random_calls[-1] = (function, *tx.output.random_calls[-1][1:])
        return result

    with replaced(user_defined, "call_random_fn", call_random_fn), replaced(misc, "call_random_fn", call_random_fn):
        yield


def _in_full_precision(example: Any) -> Any:
    """Turn a float example into `numpy.float64`, whose dtype Dynamo keeps.

    Dynamo makes a float32 tensor of a plain float, but passes float64 at run time, which a kernel then misreads. This
    can go when Dynamo makes both tensors in one way.
    """
    return numpy.float64(example) if type(example) is float else example
