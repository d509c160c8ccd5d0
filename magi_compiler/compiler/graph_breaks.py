"""Describing a graph break: where it is, and what its user can do about it."""

import linecache
import sys
import traceback
import types
from collections.abc import Sequence
from typing import Any

from magi_compiler._torch.frames import SIZE_LOOP
from magi_compiler._torch.versions import is_installed_file, is_users_file, is_versioned_file
from magi_compiler.cache.break_cache import GraphBreak, Place
from magi_compiler.cache.keys import Ingredients, for_any_cpu
from magi_compiler.compiler import call_kinds
from magi_compiler.compiler.miss import Miss
from magi_compiler.errors import CaptureError
from magi_compiler.fingerprint.digests import code_digest, digest

KIND = "kind of call that breaks"
NO_TENSOR_WORK = GraphBreak(None, "", "", [])
_IN_OWN_CODE = (
    "To have one graph, rewrite that code with tensor ops, move it out of the decorated function, or wrap it with "
    "magi_register_custom_op so that it is called rather than traced."
)
_IN_A_LIBRARY = (
    "That code belongs to {}. It costs speed, and changes no result. To have one graph, see whether an option or a "
    "later release of it avoids that code."
)
_FOR_A_LOOP = "Nothing needs to change. With fullgraph=True the loop is unrolled, and compiled again for each count."
_ABOVE_SHARDS = (
    "It calls modules that fully_shard has wrapped, whose collectives must stay outside compiled code. Decorate the "
    "blocks that are sharded, and not the module above them."
)


class BrokenGraph(CaptureError):
    """Raised when a trace meets a graph break. If breaks are allowed, the front end splits the function there."""

    def __init__(self, tag: str, found: GraphBreak) -> None:
        super().__init__(
            f"{tag} cannot be captured as one graph{where(found)}: {found.cause}\n{found.remedy} Graph breaks are "
            "accepted unless fullgraph=True or model_cpu_offload is set."
        )
        self.tag, self.found = tag, found

    def __reduce__(self) -> Any:
        return BrokenGraph, (self.tag, self.found)


def where(found: GraphBreak) -> str:
    if not found.stack:
        return ""
    place = found.stack[-1]
    return f", at {place.file}:{place.line}" + (f" (`{place.text}`)" if place.text else "")


def is_transient(error: BaseException | None) -> bool:
    """Whether an error in a trace came from the system, or from user code that ran, such as an op's fake function.

    Such an error may go away with no change to the traced lines, so its graph break must not be cached.
    """
    while error is not None:
        files = (frame.f_code.co_filename for frame, _ in traceback.walk_tb(error.__traceback__))
        is_users = any(is_users_file(file) and file[:1] != "<" for file in files)
        if is_users or isinstance(error, MemoryError | OSError | RecursionError):
            return True
        error = error.__cause__ or error.__context__
    return False


def key_of(miss: Miss, program_key: Ingredients) -> Ingredients:
    """The cache key under which a graph break of this call is stored."""
    code = miss.signature.code
    function = type(miss.signature.function).__qualname__ if code is None else code_digest(code)
    return {**for_any_cpu(program_key), KIND: digest(function, call_kinds.describe_call(miss.args, miss.kwargs))}


def describe(
    code: types.CodeType | None, cause: str, stack: Sequence[traceback.FrameSummary], is_sharded: bool
) -> GraphBreak:
    """Build the `GraphBreak`, with a remedy. `stack` runs from the traced function (`code`) to the break."""
    is_known = code is not None and stack and (stack[0].filename, stack[0].name) == (code.co_filename, code.co_name)
    offset = (stack[0].lineno or 0) - code.co_firstlineno if code and is_known else None
    if code is not None and not stack:
        stack = [traceback.FrameSummary(code.co_filename, code.co_firstlineno, code.co_name)]
    places = [_place(each) for each in stack if not is_versioned_file(each.filename) and "<magi" not in each.filename]
    if cause.startswith(SIZE_LOOP):
        remedy = _FOR_A_LOOP
    elif is_sharded:
        remedy = _ABOVE_SHARDS
    elif places and not is_installed_file(places[-1].file):
        remedy = _IN_OWN_CODE
    else:
        remedy = _IN_A_LIBRARY.format(places[-1].module.partition(".")[0] or "a library" if places else "torch")
    return GraphBreak(offset, cause, remedy, places or list(map(_place, stack[-1:])))


def _place(frame: traceback.FrameSummary) -> Place:
    filename, line = frame.filename, frame.lineno or 0
    columns = [each for name in ("colno", "end_colno") if (each := getattr(frame, name, None)) is not None]
    modules = ((name, each) for name, each in list(sys.modules.items()) if isinstance(each, types.ModuleType))
    module = next((name for name, each in modules if vars(each).get("__file__") == filename), "")
    return Place(module, "" if module else filename, line, linecache.getline(filename, line).strip(), columns)
