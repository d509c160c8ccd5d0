"""Finding a function's syntax tree. Source is accepted only if it compiles to the code object that is running."""

import __future__

import ast
import functools
import linecache
import sys
import types
import warnings
from collections.abc import Iterator
from typing import Any, NamedTuple

from magi_compiler.code_names import nested_code

Function = ast.FunctionDef | ast.Lambda


class Source(NamedTuple):
    node: Function
    class_name: str | None  # the enclosing class, which decides how a name like `__secret` is mangled


_generated: dict[int, tuple[types.CodeType, Source]] = {}  # by the id of code that `rewrite.py` made


def source_of(function: types.FunctionType) -> Source | None:
    code = function.__code__
    if id(code) in _generated:
        return _generated[id(code)][1]
    found = _find(code, _text(code.co_filename, function.__globals__))
    if found is None:  # the text that `linecache` holds may be older than the code
        linecache.checkcache(code.co_filename)
        found = _find(code, _text(code.co_filename, function.__globals__))
    return found


def remember(code: types.CodeType, source: Source) -> None:
    """Record the syntax trees of the functions defined inside rewritten code, which has no source file to parse."""
    inner = [each for each in code.co_consts if isinstance(each, types.CodeType)]
    for each in inner:
        if (found := _only_match(source.node, each, source.class_name)) is not None:
            _generated[id(each)] = (each, found)
            remember(each, found)


def compiled(statements: list[ast.stmt], like: types.CodeType) -> types.CodeType:
    flags = like.co_flags & __future__.annotations.compiler_flag
    with warnings.catch_warnings():  # the user has seen them once
        warnings.simplefilter("ignore")
        return compile(ast.Module(statements, []), like.co_filename, "exec", flags, dont_inherit=True)


def _text(filename: str, scope: dict[str, Any]) -> str:
    text = "".join(linecache.getlines(filename, scope))
    if not text and filename == "<string>" and sys.argv[:1] == ["-c"]:
        return sys.orig_argv[-len(sys.argv)] if len(sys.argv) <= len(sys.orig_argv) else ""
    return text


@functools.lru_cache(maxsize=8)
def _parsed(text: str) -> ast.Module:
    return ast.parse(text)


def _find(code: types.CodeType, text: str) -> Source | None:
    try:
        module = _parsed(text)
        around = [each for each in module.body if _first_line(each) <= code.co_firstlineno <= (each.end_lineno or 0)]
        # Python calls a member of an imported name in another way. A notebook compiles each statement alone.
        imports = [each for each in module.body if isinstance(each, ast.Import | ast.ImportFrom)]
        units = ([*imports, *around], around, module.body)
        if around and any(code in nested_code(compiled(unit, code)) for unit in units):
            return _only_match(ast.Module(around, []), code, None)
    except (SyntaxError, ValueError):  # the file has been replaced by something else
        pass
    return None


def _only_match(root: ast.AST, code: types.CodeType, class_name: str | None) -> Source | None:
    found = [
        each
        for each in _functions(root, class_name)
        if getattr(each.node, "name", "<lambda>") == code.co_name and _first_line(each.node) == code.co_firstlineno
    ]
    return found[0] if len(found) == 1 else None


def _functions(node: ast.AST, class_name: str | None) -> Iterator[Source]:
    if isinstance(node, Function):
        yield Source(node, class_name)
    for child in ast.iter_child_nodes(node):
        yield from _functions(child, node.name if isinstance(node, ast.ClassDef) else class_name)


def _first_line(node: ast.stmt | ast.expr) -> int:
    return min(each.lineno for each in (node, *getattr(node, "decorator_list", ())))
