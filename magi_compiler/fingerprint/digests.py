"""Hashing strings and loaded code objects. The loaded code is used since its source file may have changed."""

import hashlib
import os
import sys
import types

from magi_compiler._torch.versions import is_versioned_file
from magi_compiler.fingerprint.literals import try_source


def digest(*parts: str) -> str:
    return hashlib.sha256("\0".join(parts).encode(errors="backslashreplace")).hexdigest()[:32]


def code_digest(code: types.CodeType) -> str:
    """A digest of the bytecode, names and constants, but not the file or line, so a moved checkout still matches."""
    constants = (
        code_digest(item) if isinstance(item, types.CodeType) else try_source(item) or repr(item)
        for item in code.co_consts
    )
    shape = (code.co_argcount, code.co_posonlyargcount, code.co_kwonlyargcount, code.co_flags)
    names = (code.co_names, code.co_varnames, code.co_freevars, code.co_cellvars)
    return digest(code.co_code.hex(), getattr(code, "co_exceptiontable", b"").hex(), repr((shape, names)), *constants)


def is_versioned_module(name: object) -> bool:
    """Whether a module belongs to torch, Python or this package, whose versions are in every cache key.

    `name` is a `__module__` attribute, which need not be a string, as for Cython's function class.
    """
    top = name.partition(".")[0] if isinstance(name, str) else ""
    if top in ("torch", "magi_compiler", "builtins"):
        return True
    return top in sys.stdlib_module_names and is_versioned_file(getattr(sys.modules.get(top), "__file__", os.__file__))
