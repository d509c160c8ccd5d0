"""`fullgraph=False`: plain `torch.compile`, with our splitting and piece cache as its backend."""

import contextvars
import functools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch.fx import GraphModule

from magi_compiler import backends, dims
from magi_compiler._torch import dynamo, state, watch
from magi_compiler.errors import CompileError, MagiError
from magi_compiler.frontend.build import Build
from magi_compiler.frontend.job import Job
from magi_compiler.frontend.progress import Progress
from magi_compiler.frontend.record import Record
from magi_compiler.naming.references import Dependencies
from magi_compiler.ops import registry
from magi_compiler.runtime import tensors

if TYPE_CHECKING:
    from magi_compiler.frontend.target import Target

_caller: "contextvars.ContextVar[Target]" = contextvars.ContextVar("magi_compiler_caller")


def prepare(target: "Target", function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Callable[[], Any]:
    family = target.family
    key = (function, target.settings_key)
    if key not in family.with_breaks:
        registry.check_names(target.config)
        # Dynamo reuses a trace only for the same backend object, so instances with equal settings share one.
        compiled = dynamo.compile_with_breaks(function, functools.partial(_compile), target.config.max_variants)
        family.with_breaks[key] = (compiled, family.options.dims_for(function))
    compiled, specs = family.with_breaks[key]
    marks = [(mark.tensor, mark.dim, True) for mark in dims.marks_for_call(function, specs, args, kwargs)]
    return functools.partial(_run, target, compiled, marks, args, kwargs)


def _run(target: "Target", compiled: Any, marks: list[Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    token = _caller.set(target)
    try:
        with dynamo.marked(marks), watch.watching():
            return compiled(*args, **kwargs)
    except dynamo.BackendFailed as error:
        raise error.inner_exception if isinstance(error.inner_exception, MagiError) else error from None
    finally:
        _caller.reset(token)


def _compile(module: GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
    """What came before a break has already run, so on a failure only this graph can run eagerly."""
    target, record = _caller.get(), Record(traces=1, reasons=["fullgraph=False traces each graph at every start"])
    try:
        with dynamo.compiling(), Progress(target.tag, record) as progress:
            job = Job(
                target.config, target.family.shelf(target.config), Dependencies(), record, progress, record.reasons[0]
            )
            return _linked(target, job, module, inputs)
    except CompileError as error:
        if target.config.on_error == "raise":
            raise
        target.warn_once(f"runs a graph eagerly, as on_error is 'eager': {str(error).rstrip('.')}", "on_error")
        module.recompile()
        return module.forward
    finally:
        target.absorb(record)


def _linked(target: "Target", job: Job, module: GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
    backend = backends.find(job.config.backend)(job.config, job.shelf.tuner)
    with backend.session():
        build = Build(module, inputs, backend, job)
        with build.compiling():
            glue, _, _ = build.print_glue((), [])
    build.annotate(glue)
    job.shelf.evict(job.config.cache_max_bytes)
    linked = job.shelf.linker(job.config, job.dependencies).link_glue(glue)
    target.graphs.append(linked)
    target.welcome(linked, job.record)
    written = build.split.plan.written_inputs()
    expected = _overlaps(inputs, written)
    module.recompile()

    def run(*args: Any) -> Any:
        if written and _overlaps(args, written) != expected:  # Dynamo leaves this guard to AOTAutograd
            return module.forward(*args)
        return (linked.run_with_ranges if state.is_profiling() else linked.run)(*args)

    return run


def _overlaps(values: Sequence[Any], written: list[int]) -> set[tuple[int, int]]:
    nothing = torch.empty(0, device="cpu")
    return tensors.overlaps([each if tensors.has_memory(each) else nothing for each in values], written)
