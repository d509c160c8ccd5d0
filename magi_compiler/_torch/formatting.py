"""Text that is formatted from a dynamic size, a changing number or a tensor, where Dynamo's is not Python's."""

from typing import Any

from torch._dynamo.symbolic_convert import InstructionTranslatorBase
from torch._dynamo.variables import BuiltinVariable, ConstantVariable, SymNodeVariable
from torch._dynamo.variables.lazy import LazySymNodeFormatString
from torch._dynamo.variables.misc import StringFormatVariable

from magi_compiler._torch.breaks import break_graph
from magi_compiler._torch.dispatchers import OnBuiltin
from magi_compiler._torch.equality import COMPARING, HASHING


def _format(original: Any, builtin: Any, frame: Any, args: Any, kwargs: Any) -> Any:
    """Dynamo takes the value that `format` is given for the template."""
    if len(args) in (1, 2):
        template = ConstantVariable.create("{:" + "".join(each.as_python_constant() for each in args[1:]) + "}")
        builtin, args = BuiltinVariable(str.format), [template, args[0]]
    return original(builtin, frame, args, kwargs)


def _without_source(original: Any, frame: Any, *args: Any) -> Any:
    """Up to torch 2.13 a field keeps its number's source, and the number is returned in the text's place."""
    if isinstance(value := frame.stack[-1], SymNodeVariable):
        frame.stack[-1] = SymNodeVariable(value.proxy, value.sym_num)
    return original(frame, *args)


def _field(original: Any, field: Any) -> Any:
    """Dynamo applies the format to the number's text, so `f"{3:04}"` would be 3000."""
    return field.fmt_var.as_python_constant().format(field.sym_node_var.evaluate_expr())


def _needed_now(*args: Any) -> None:
    """Dynamo formats such a text after the graph has run, and until then takes it for unequal to every other."""
    break_graph("A text that is formatted from a tensor or a dynamic size is compared, or used as a key")


def _method(original: Any, text: Any, frame: Any, name: str, *args: Any) -> Any:
    """Before torch 2.13, a comparison arrives here."""
    return _needed_now() if name in ("__eq__", "__ne__") else original(text, frame, name, *args)


def repairs() -> list[Any]:
    return [
        OnBuiltin([format], _format),
        (InstructionTranslatorBase, "_format_value", _without_source),
        (LazySymNodeFormatString, "__repr__", _field),
        (StringFormatVariable, "call_method", _method),
        *((StringFormatVariable, name, _needed_now) for name in (*HASHING, *COMPARING)),
    ]
