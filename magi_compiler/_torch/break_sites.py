"""Deciding whether the code being traced is the user's, and whether a graph break is acceptable there.

An installed library's code breaks the graph wherever the user's does, but for a few things that real models do in each
call: a loop over a set of strings, a cached function of objects, an `assert`, and a handler that raises again.
"""

import types
from contextlib import AbstractContextManager

from magi_compiler._torch import versions
from magi_compiler._torch.undo import assigned


class _Breaks:
    are_accepted = False


def accepting_breaks(are_accepted: bool) -> AbstractContextManager[None]:
    return assigned(_Breaks, "are_accepted", are_accepted)


def is_users(code: types.CodeType) -> bool:
    """Whether the code belongs to neither Python nor an installed package."""
    return versions.is_users_file(code.co_filename)


def prefers_break(code: types.CodeType) -> bool:
    """Whether a minor difference from Python should break the graph: if allowed, and outside torch and Python."""
    return _Breaks.are_accepted and not versions.is_versioned_file(code.co_filename)
