"""The entry points of a decorated module other than `forward`, such as `encode` or a trainer's step.

Methods that `integrations/conventions.py` knows are compiled too. Others warn if they compute before `forward` has run.
"""

import dataclasses
import functools
import inspect
import sys
import types
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch.compiler import is_dynamo_compiling

from magi_compiler import containers, switches
from magi_compiler.config import CompileConfig
from magi_compiler.errors import warn
from magi_compiler.frontend import mentions
from magi_compiler.frontend.breaks.parts import CallableWrapper
from magi_compiler.frontend.decoration import Decoration, Options, qualified_name
from magi_compiler.frontend.target import Target, UntilForward
from magi_compiler.frontend.wrappers import BoundMethod, InstanceMethod, ShadowingMethod
from magi_compiler.integrations import conventions, lightning
from magi_compiler.integrations.transformers import generation, logits, loop, stock


class _Origin(NamedTuple):
    """The decorated module whose settings an entry point, such as `encode`, is compiled with."""

    kind: type[torch.nn.Module]
    options: Options
    config: Callable[[], CompileConfig]  # gives a copy of its settings
    warned: set[str]  # shared, because a break in an entry that `forward` calls is met by both


def cover(module: torch.nn.Module, options: Options) -> None:
    """Wrap the other methods of a module whose `forward` has just been decorated: to compile them, or to warn."""
    warned = module.forward.target.decoration.warned if isinstance(module.forward, InstanceMethod) else set()
    _add_known_entries(module, _Origin(type(module), options, options.config, warned))
    if isinstance(module.forward, InstanceMethod) and not conventions.modules_run_by_generate(module):
        watch(module)
    else:
        _watch_steps(module)


def watch(module: torch.nn.Module) -> None:
    """Wrap a module's methods other than `forward`. They stay eager, but may warn."""
    _watch_steps(module)
    names = (name for name in mentions.working_methods(module) if isinstance(vars(module).get(name), Watcher | None))
    vars(module).update({name: Watcher(module, name) for name in names if _is_free(module, name)})


def rebind_in_copies(kind: Any) -> None:
    """Wrap a decorated class's `__setstate__`, so that the wrappers in a `copy.copy` call the copy's own methods."""
    own = vars(kind).get("__setstate__")

    def __setstate__(self: torch.nn.Module, state: Any) -> None:
        own(self, state) if own else super(kind, self).__setstate__(state)
        wrappers = (each for each in vars(self).values() if type(each) in (Watcher, FirstStep))
        if any(getattr(each, "__self__", self) is not self for each in wrappers):
            watch(self)

    kind.__setstate__ = __setstate__


def _add_known_entries(module: torch.nn.Module, origin: _Origin) -> None:
    for part in conventions.modules_run_by_generate(module):
        _add_entry(part, "forward", origin)
    if generation.drops_masks(module) and _is_free(module, generation.PREPARE_STEP):
        vars(module).pop(generation.PREPARE_STEP, None)
        if origin.options.dims is None:
            vars(module)[generation.PREPARE_STEP] = MaskKeeper(module, generation.PREPARE_STEP)
    if generation.can_generate(module) and _is_free(module, logits.MAKE_PROCESSORS):
        vars(module)[logits.MAKE_PROCESSORS] = ProcessorShortcuts(module, logits.MAKE_PROCESSORS)
    if generation.can_generate(module) and _is_free(module, loop.GENERATE) and loop.is_known(module):
        vars(module)[loop.GENERATE] = QuickLoop(module, loop.GENERATE)
    for name in mentions.working_methods(module):
        if conventions.is_entry_method(type(module), name):
            _add_entry(module, name, origin)


def _watch_steps(module: torch.nn.Module) -> None:
    for name in lightning.steps_of(module):
        if _is_free(module, name) and isinstance(forward := module.forward, InstanceMethod | BoundMethod):
            vars(module)[name] = FirstStep(module, name, forward)


def _is_inside_forward(kind: type[torch.nn.Module]) -> bool:
    """Whether the `forward` of the class `kind` is running eagerly up the stack. Its callees then stay eager too."""
    code = getattr(inspect.unwrap(kind.forward), "__code__", None)
    frame: types.FrameType | None = sys._getframe()
    while frame is not None and frame.f_code is not code:
        frame = frame.f_back
    return frame is not None


def _is_free(module: torch.nn.Module, name: str) -> bool:
    """Whether a method may be wrapped: it is the class's plain function, shadowed by nothing but our own wrappers."""
    is_plain = type(inspect.getattr_static(type(module), name, None)) is types.FunctionType
    return is_plain and isinstance(vars(module).get(name), EntryMethod | ShadowingMethod | None)


def _add_entry(owner: torch.nn.Module, name: str, origin: _Origin, label: str = "") -> None:
    if _is_free(owner, name):
        options = dataclasses.replace(origin.options, dims=None)  # the dims that were named are those of `forward`
        config = origin.config()
        config.on_error = "eager"  # the user did not ask for this method, so it must go on working
        target = Target(Decoration(options, qualified_name(type(owner), name)), config)
        target.decoration.warned = origin.warned
        vars(owner)[name] = EntryMethod(InstanceMethod(owner, name, None, target), origin.kind, label)


def _layers_in(module: torch.nn.Module) -> Iterator[torch.nn.Module]:
    """The module, or a ModuleList's or ModuleDict's members. One with no weights (a loss, a metric) is left out."""
    if isinstance(module, torch.nn.ModuleList | torch.nn.ModuleDict):
        for each in module.children():
            yield from _layers_in(each)
    elif next(module.parameters(), None) is not None:
        yield module


def _has_run(method: Any) -> bool:
    target = method.resolve()[0] if isinstance(method, BoundMethod | InstanceMethod) else None
    return target is not None and bool(target.variants or target.breaks or target.stats.eager_calls)


def _warn_of(module: torch.nn.Module, name: str) -> None:
    kind = type(module).__name__
    warn(
        f"{kind}.{name} ran uncompiled: magi_compile compiles {kind}.forward, which has not been called. "
        f"To compile this method, pass method_name={name!r}, or decorate the module that it calls."
    )


def _has_data(*values: Any) -> bool:
    return any(not isinstance(tensor, torch.nn.Parameter) for tensor in containers.tensors_in(values))


class _Transparent(ShadowingMethod, CallableWrapper):
    """A wrapper that is skipped when a function with a graph break calls it, so that the method itself is compiled."""

    original = ShadowingMethod.__wrapped__

    def is_part_of(self, running: tuple[Any, ...]) -> bool:
        return True


# Pickles name the six classes below.
class EntryMethod(InstanceMethod):
    # A method that is compiled because the `forward` of its module, or of an enclosing one (`outer`), was decorated.

    def __init__(self, method: InstanceMethod, outer: type[torch.nn.Module], label: str = "") -> None:
        super().__init__(method.__self__, method.name, method.function, method.target)
        self.outer = outer
        self.target.decoration.label = label or f"{type(self.__self__).__name__}.{self.name}"

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling() or _is_inside_forward(self.outer) or not _has_data(args, kwargs):
            return getattr(type(self.__self__), self.name)(self.__self__, *args, **kwargs)
        return super().__call__(*args, **kwargs)

    def __reduce__(self) -> Any:
        method = InstanceMethod(self.__self__, self.name, self.function, self.target)
        return EntryMethod, (method, self.outer, self.target.decoration.label)


class Watcher(_Transparent, UntilForward):
    """Wraps an uncompiled method, and warns if it returns tensors while the compiled `forward` has never run."""

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        module, name = self.__self__, self.__name__
        result = getattr(type(module), name)(module, *args, **kwargs)
        if is_dynamo_compiling() or vars(module).get(name) is not self or not _has_data(result):
            return result
        vars(module).pop(name, None)
        if not (_has_run(module.forward) or _is_inside_forward(type(module))):
            _warn_of(module, name)
        return result


class FirstStep(ShadowingMethod):
    """Wraps a trainer's step method until its first call, which decorates the layers that the step calls directly.

    The step itself stays in Python, as it logs. Its layers may be built as late as the trainer's set-up.
    """

    def __init__(self, instance: torch.nn.Module, name: str, forward: InstanceMethod | BoundMethod) -> None:
        super().__init__(instance, name)
        self.forward = forward

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        module, name = self.__self__, self.__name__
        if is_dynamo_compiling() or vars(module).get(name) is not self:
            return getattr(type(module), name)(module, *args, **kwargs)
        del vars(module)[name]
        self._cover_layers()
        result = self.__wrapped__(*args, **kwargs)
        methods = (method for each in module.modules() for method in (each.forward, *vars(each).values()))
        if _has_data(result) and not any(map(_has_run, methods)):
            _warn_of(module, name)
        return result

    def _cover_layers(self) -> None:
        target = self.forward.resolve()[0]
        options = dataclasses.replace(target.decoration.options, dims=None)
        config = functools.partial(target.config.model_copy, deep=True)
        origin = _Origin(type(self.__self__), options, config, target.decoration.warned)
        for name, child in mentions.children_used_by(self.__self__, self.__name__).items():
            for layer in _layers_in(child):
                known = vars(layer).get("forward")
                is_covered = isinstance(known, EntryMethod) and known.target.decoration.options == options
                if _is_free(layer, "forward") and not is_covered:
                    _add_entry(layer, "forward", origin, f"self.{name}")
                    _add_known_entries(layer, origin)


class MaskKeeper(ShadowingMethod):
    """Wraps a transformers model's `prepare_inputs_for_generation`, to restore the attention mask of ones.

    `generate()` drops the mask of a batch with no padding, so padded and unpadded batches would need separate traces.
    """

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if args and (switches.are_untouched() or switches.is_enabled()):
            kwargs = generation.with_dropped_mask(self.__self__, args[0], kwargs)
        return self.__wrapped__(*args, **kwargs)


class ProcessorShortcuts(ShadowingMethod):
    """Wraps a transformers model's `_get_logits_processor`, from which its `generate()` gets the logits processors.

    The list that it returns gives the same scores, but takes the shortcuts of `integrations/transformers/logits.py`.
    """

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        processors = self.__wrapped__(*args, **kwargs)
        return logits.with_shortcuts(processors) if switches.is_enabled() else processors


class QuickLoop(_Transparent):
    """Wraps a transformers model's `generate`, to run it through our quicker decoding loop where that fits."""

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        model = self.__self__
        if is_dynamo_compiling() or not (switches.is_enabled() and loop.is_known(model)):
            return type(model).generate(model, *args, **kwargs)
        return loop.quick_generate(model, self._is_unchanged)(model, *args, **kwargs)

    def _is_unchanged(self, name: str) -> bool:
        own = vars(self.__self__).get(name)
        if name == "forward":
            return type(own) is InstanceMethod
        return isinstance(own, MaskKeeper | None) and stock.inherits(self.__self__, name)
