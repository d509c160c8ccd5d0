"""Building syntax trees, and compiling them in the lexical context of an existing function."""

import ast
import types
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from magi_compiler.code_names import nested_code
from magi_compiler.frontend.breaks import sources, variables
from magi_compiler.frontend.breaks.sources import Source

_OUTER, _INNER = "magi_outer", "magi_function"


class LexicalScope(NamedTuple):
    """A function's lexical context: its code (for free variables), its qualified name and its enclosing class."""

    code: types.CodeType
    qualified_name: str
    class_name: str | None

    def mangled(self, name: str) -> str:
        """The name of a variable in compiled code. Inside a class, `__secret` stands for `_Class__secret`."""
        owner = (self.class_name or "").lstrip("_")
        return f"_{owner}{name}" if owner and name.startswith("__") and not name.endswith("__") else name

    def compiled(self, tree: ast.FunctionDef, free: Iterable[str] = (), constants: Mapping[str, Any] = {}) -> Any:
        """Compile a `definition`, which may refer to the function's free variables and to the names in `free`.

        Each string in `constants` is replaced by its value. The code and all inside it get the function's names.
        """
        names = dict.fromkeys([*self.code.co_freevars, *map(self.mangled, free)])
        outer = parsed(f"def {_OUTER}({', '.join(names)}): pass", tree, body=[tree])
        prefix = f"{_OUTER}.<locals>.{_INNER}"
        if self.class_name is not None:
            outer, prefix = parsed(f"class {self.class_name}: pass", tree, body=[outer]), f"{self.class_name}.{prefix}"
        module = sources.compiled([ast.fix_missing_locations(outer)], self.code)
        made = next(each for each in nested_code(module) if each.co_name == _INNER)
        made = self._finished(made, prefix, constants).replace(co_name=self.code.co_name)
        sources.remember(made, Source(tree, self.class_name))
        return made

    def _finished(self, value: Any, prefix: str, constants: Mapping[str, Any]) -> Any:
        """Substitute `constants` and restore qualified names, including those that code objects hold as constants."""
        if type(value) is str:
            renamed = self.qualified_name + value.removeprefix(prefix) if value.startswith(prefix) else value
            return constants.get(value, renamed)
        if not isinstance(value, types.CodeType):
            return value
        changes: dict[str, Any] = {"co_consts": tuple(self._finished(x, prefix, constants) for x in value.co_consts)}
        if hasattr(value, "co_qualname"):
            changes["co_qualname"] = self._finished(value.co_qualname, prefix, {})
        return value.replace(**changes)


class OwnScope(ast.NodeTransformer):
    """A transformer that leaves nested functions and classes alone."""

    def visit(self, node: Any) -> Any:
        return node if isinstance(node, variables.SCOPES) else super().visit(node)


def definition(parameters: Sequence[str], body: list[ast.stmt], place: Any) -> Any:
    return parsed(f"def {_INNER}({', '.join(parameters)}): pass", place, body=body)


def declaration(word: str, names: Iterable[str], place: Any) -> list[ast.stmt]:
    """A `global` or `nonlocal` statement, if there are any names."""
    listed = ", ".join(sorted(names))
    return [parsed(f"{word} {listed}", place)] if listed else []


def tuple_of(names: Iterable[str]) -> str:
    return f"({''.join(f'{name}, ' for name in names)})"


def parsed(text: str, place: Any, **fields: Any) -> Any:
    """Parse one statement, locate it on the first line of `place`, and replace the given fields."""
    (statement,) = ast.parse(text).body
    for node in ast.walk(statement):
        if hasattr(node, "lineno"):
            vars(node).update(lineno=place.lineno, end_lineno=place.lineno, col_offset=0, end_col_offset=0)
    vars(statement).update(fields)
    return statement
