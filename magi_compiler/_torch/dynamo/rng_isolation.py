"""Keeping a compile apart from the process's random numbers.

Dynamo, AOTAutograd and Inductor each save the generators as they start, and restore them as they end. That undoes the
compile's own use of random numbers, but also that of every other thread, which then gets the same numbers again. So
where there are other threads, nothing is rewound, and the compile uses generators of its own.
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

from magi_compiler._torch import library
from magi_compiler._torch.dynamo import watch
from magi_compiler._torch.names import word_in
from magi_compiler._torch.patches import WRONG_RESULT, Patches, Shadow, Wrap, repair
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
        stack.enter_context(_own_cache_keys())
        if is_alone:  # then the random numbers that a user's pass or backend takes can be given back too
            stack.callback(random.setstate, random.getstate())
        else:
            stack.enter_context(_not_rewinding_torchs())
            stack.enter_context(_not_rewinding_pythons())
        yield


@repair(WRONG_RESULT, "test_a_piece_that_torch_loads_acts_as_any_other", until=(2, 14))
def _own_cache_keys() -> Patches:
    """Give AOTAutograd its own generator for the random key of a graph that it cannot hash."""
    yield Shadow(autograd_cache, "random", random.Random())


@repair(WRONG_RESULT, "test_a_compile_neither_rewinds_nor_takes_another_threads_random_numbers[eager]")
def _not_rewinding_torchs() -> Patches:
    trace_rules.get_torch_obj_rule_map()  # made once, and to be made of the real functions
    for module in (torch.random, torch.cuda, torch.xpu):
        yield Wrap(module, "set_rng_state", lambda *args, **kwargs: None)


@repair(WRONG_RESULT, "test_a_compile_neither_rewinds_nor_takes_another_threads_random_numbers[eager]", until=(2, 11))
def _not_rewinding_pythons() -> Patches:
    yield Shadow(convert_frame, "random", random.Random())


class _OwnGenerators:
    """Torch's functions for random tensors, made to take no numbers from the default generators."""

    def __init__(self) -> None:
        self._generator = functools.cache(torch.Generator)

    def randn(self, *size: Any, device: Any = "cpu", **options: Any) -> torch.Tensor:
        return torch.randn(*size, device=device, generator=self._generator(device), **options)

    def randint(self, *args: Any, device: Any = "cpu", **options: Any) -> torch.Tensor:
        return torch.randint(*args, device=device, generator=self._generator(device), **options)

    def randn_like(self, tensor: torch.Tensor) -> torch.Tensor:
        return torch.empty_like(tensor).normal_(generator=self._generator(tensor.device))


@repair(WRONG_RESULT, "test_the_operands_that_inductor_makes_up_take_no_numbers")
def from_own_generators() -> Patches:
    """Give the operands that Inductor makes up during the block their own generators."""
    functions = _OwnGenerators()
    for name in _MODULES_WITH_RANDOM_OPERANDS:
        yield Shadow(importlib.import_module(name), "torch", functions)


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
        with _lazy_modules(initialise):
            yield
    finally:
        restore()


@repair(WRONG_RESULT, "test_lazy_layers_get_eagers_weights_and_use_up_their_numbers")
def _lazy_modules(initialise: Callable[..., None]) -> Patches:
    yield Wrap(nn_module, "initialize_lazy_module", initialise)


def _can_initialise_early(module: torch.nn.Module, tracers: list[Any]) -> bool:
    """Whether the module needs only its input's shape, as torch's own do, and no op before it may be random."""
    home = getattr(module.initialize_parameters, "__module__", "")
    observed = [node.meta.get(watch.OBSERVED) for tracer in tracers for node in tracer.graph.nodes]
    may_be_random = any(seen.random_ops or any(map(_is_opaque, seen.ops)) for seen in observed if seen)
    return home.startswith("torch.nn.") and not may_be_random


def _is_opaque(op: Any) -> bool:
    """Whether the op is a user's, or runs a subgraph or a kernel."""
    return library.is_users_op(op) or library.schema_of(op) is None


@repair(WRONG_RESULT, "test_the_call_that_compiles_draws_as_eager_does_beside_another_thread[eager]")
def _examples_from_a_copy() -> Patches:
    """Take Dynamo's example values for `random.random` and the like from a copy of Python's generator.

    Dynamo records the call to be made again at run time, so the real generator must not advance.
    """
    generator = random.Random()
    generator.setstate(random.getstate())

    def call_random_fn(original: Any, tx: Any, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        is_global = isinstance(getattr(function, "__self__", None), random.Random)
        redirected = getattr(generator, function.__name__) if is_global else function
        result = original(tx, lambda *args, **kwargs: _in_full_precision(redirected(*args, **kwargs)), args, kwargs)
        tx.output.random_calls[-1] = (function, *tx.output.random_calls[-1][1:])
        return result

    yield Wrap(user_defined, "call_random_fn", call_random_fn)
    yield Wrap(misc, "call_random_fn", call_random_fn)


def _in_full_precision(example: Any) -> Any:
    """Turn a float example into `numpy.float64`, whose dtype Dynamo keeps.

    Dynamo makes a float32 tensor of a plain float, but passes float64 at run time, which a kernel then misreads. This
    can go when Dynamo makes both tensors in one way.
    """
    return numpy.float64(example) if type(example) is float else example
