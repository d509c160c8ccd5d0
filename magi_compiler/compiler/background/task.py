"""The worker process's side of a background compile: compiling one call into the cache, and reporting by a file."""

import gc
import os
import pickle
import sys
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

import torch

from magi_compiler._torch import forked
from magi_compiler.cache.break_cache import GraphBreak
from magi_compiler.cache.entries import BadEntry
from magi_compiler.cache.keys import Ingredients, differences
from magi_compiler.cache.program_cache import ProgramCache
from magi_compiler.compiler import driver, graph_breaks
from magi_compiler.compiler.background import process, tensors
from magi_compiler.compiler.graph_breaks import BrokenGraph
from magi_compiler.compiler.miss import Miss
from magi_compiler.config import CompileConfig
from magi_compiler.diagnostics.stats import Stats
from magi_compiler.errors import CompileError, MagiError, MagiWarning, Malformed, first_line
from magi_compiler.runtime.link import Variant

_OUTCOME, _SNAPSHOT = "outcome", "snapshot"


@dataclass(frozen=True)
class Task:
    """The input of a background worker: the call to compile, its settings and its cache key."""

    miss: Miss
    config: CompileConfig
    key: Ingredients  # the cache key that the caller will look up
    unrelated: frozenset[str]  # the stored programs that have no say in which dims become dynamic
    keeps_values: bool  # keep the values of large tensors, because an earlier worker turned out to read one
    gpu: int | None  # the caller's current device, for which a forked process may not ask


@dataclass
class JobResult:
    failure: str = ""  # why no program will come of this kind of call
    is_traced: bool = False  # False if the cache had a program by then
    graph_break: tuple[Ingredients, GraphBreak] | None = None  # with its key
    warnings: list[str] = field(default_factory=list)


def needs_new_interpreter() -> bool:
    """Whether the worker must exec: a fork may not use its parent's GPU context, nor macOS's system libraries.

    Torch's compiler calls into CUDA wherever there is a GPU, even for a model on the CPU.
    """
    return sys.platform != "linux" or torch.accelerator.is_available()


def current_gpu() -> int | None:
    return torch.cuda.current_device() if torch.cuda.is_initialized() else None


def outcome_in(folder: Path) -> JobResult | None:
    with suppress(OSError, EOFError, pickle.UnpicklingError):
        return pickle.loads((folder / _OUTCOME).read_bytes())  # type: ignore[no-any-return]
    return None


def run(task: Task, cache: ProgramCache, folder: Path, must_exec: bool) -> None:
    """The worker's entry point. Workers compile one at a time, so that each can reuse what earlier ones stored."""
    parent = os.getppid()
    gc.unfreeze()
    released = [] if task.keeps_values else tensors.release(gc.get_objects())
    gc.freeze()
    gc.enable()
    forked.forget_other_threads()
    process.wait_for_lock(folder.parent / "turn")
    if must_exec:
        _exec_new_interpreter(task, cache, folder, parent)
    else:
        _finish(task, cache, folder)
    del released


def _exec_new_interpreter(task: Task, cache: ProgramCache, folder: Path, parent: int) -> None:
    """Exec a new interpreter, which inherits no GPU context and no memory. Returns only if that fails."""
    with _reporting_snapshot_errors(folder):
        from magi_compiler.compiler.background import snapshot

        with open(folder / _SNAPSHOT, "wb") as file:
            snapshot.dump((task, cache.tag), task.config, task.keeps_values, file)
        process.start_afresh(parent, folder, resume)


def resume(folder: Path) -> None:
    """The new interpreter's entry point: load the snapshot and compile."""
    with _reporting_snapshot_errors(folder):
        from magi_compiler.compiler.background import snapshot

        with open(folder / _SNAPSHOT, "rb") as file, snapshot.loaded(file) as ((task, tag), left_out):
            if task.gpu is not None:
                torch.cuda.set_device(task.gpu)
            _finish(task, ProgramCache(tag, task.config), folder, left_out)


@contextmanager
def _reporting_snapshot_errors(folder: Path) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        _write_outcome(JobResult(f"The call cannot be carried to a new interpreter ({first_line(error)})."), folder)


def _finish(task: Task, cache: ProgramCache, folder: Path, left_out: Sequence[str] = ()) -> None:
    """Compile, and write the outcome. `left_out` names the classes of objects that the snapshot could not carry."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", MagiWarning)
        try:
            outcome = _compile(task, cache, left_out)
        except Exception as error:
            outcome = JobResult(str(error) if isinstance(error, MagiError) else f"{type(error).__name__}: {error}")
    if outcome.failure and left_out:
        outcome.failure = f"{outcome.failure.rstrip('.')}. {_left_out_note(left_out)}."
    outcome.warnings = [str(each.message) for each in caught if issubclass(each.category, MagiWarning)]
    _write_outcome(outcome, folder)


def _write_outcome(outcome: JobResult, folder: Path) -> None:
    (folder / _OUTCOME).write_bytes(pickle.dumps(outcome))


def _compile(task: Task, cache: ProgramCache, left_out: Sequence[str]) -> JobResult:
    miss, config, stats = task.miss, task.config.model_copy(update={"compile_on_miss": True}), Stats()
    if changes := differences(task.key, driver.key_of(miss, config)):
        raise CompileError(f"The worker differs from this process ({'; '.join(changes)}).")
    _load_earlier_programs(task, cache)
    try:
        found = driver.handle_miss(miss, config, cache, stats)
    except BrokenGraph as error:
        if not miss.accepts_breaks:
            raise
        found = error.found
        if left_out:  # the caller's own trace might not have stopped there, so no other process is to learn of it
            cause = found.cause and f"{found.cause.rstrip('.')}. {_left_out_note(left_out)}"
            found = found._replace(cause=cause, is_lasting=False)
        driver.remember_break(miss, config, cache, found)
    if isinstance(found, GraphBreak):
        return JobResult(graph_break=(graph_breaks.key_of(miss, task.key), found))
    if isinstance(found, driver.Refusal):  # the caller's eager run has readied the model for the next worker
        return JobResult()
    assert isinstance(found, Variant)
    if obstacle := found.program.glue.obstacle:
        raise CompileError(f"Its program cannot be stored: {obstacle}.")
    if not cache.is_stored(found.program):
        raise CompileError(
            f"Its program could not be written to the cache at {config.cache_root_dir}, which must be writable and "
            "private."
        )
    return JobResult(is_traced=stats.traces > 0)


def _left_out_note(left_out: Sequence[str]) -> str:
    return f"These could not be carried to the worker: {', '.join(left_out)}"


def _load_earlier_programs(task: Task, cache: ProgramCache) -> None:
    """Load the programs that earlier workers stored, since the sizes they saw decide which dims become dynamic."""
    with suppress(BadEntry):
        for listing in cache.listings():
            if not differences(listing.ingredients, task.key) and listing.id not in task.unrelated:
                with suppress(BadEntry, Malformed):
                    cache.note_hit(listing, cache.read_program(listing))
