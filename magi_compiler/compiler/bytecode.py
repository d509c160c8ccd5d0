"""Serialising the bytecode that Dynamo generates for a trace."""

import builtins
import dis
import marshal
import types
from typing import Any

from magi_compiler._torch.attributes import TORCH_FUNCTION
from magi_compiler._torch.dynamo.capturing import Capture
from magi_compiler._torch.versions import is_versioned_file
from magi_compiler.fingerprint.identity import module_of_scope
from magi_compiler.fingerprint.literals import is_immutable
from magi_compiler.fingerprint.references import Reference, keep_live, reference_to
from magi_compiler.guards.scope import Scope
from magi_compiler.guards.tree import GuardTree
from magi_compiler.runtime.program import Bytecode


def store_bytecode(capture: Capture, tree: GuardTree) -> Bytecode:
    """Marshal Dynamo's bytecode, replacing the objects that it uses by references for the linker to resolve."""
    references: dict[str, Reference] = {}
    unmarshallable: list[tuple[int, Reference]] = []
    scope = capture.entry.__globals__
    glue = Reference("glue", _has_traced_torch_function(capture))
    renamed: dict[str, str] = {}
    loaded = (step.argval for step in dis.get_instructions(capture.bytecode) if step.opname == "LOAD_GLOBAL")
    for name in dict.fromkeys(name for name in loaded if name in scope):
        renamed[name] = f"global{len(renamed)}"  # Dynamo's names hold addresses
        references[renamed[name]] = glue if name == capture.graph_name else _reference(scope[name], tree)
    constants = list(capture.bytecode.co_consts)
    for index, value in enumerate(constants):
        if isinstance(value, types.CodeType) and id(value) not in tree.slots:
            constants[index] = _without_path(value)
        elif not is_immutable(value):
            unmarshallable.append((index, _reference(value, tree)))
            constants[index] = None
    names = tuple(renamed.get(name, name) for name in capture.bytecode.co_names)
    named: dict[str, Any] = {"co_qualname": "entry"} if hasattr(capture.bytecode, "co_qualname") else {}
    code = marshal.dumps(capture.bytecode.replace(co_consts=tuple(constants), co_names=names, co_name="entry", **named))
    return Bytecode(code, references, unmarshallable)


def _has_traced_torch_function(capture: Capture) -> bool:
    """Whether a `__torch_function__` from outside torch was traced. It is then in the graph, and must not rerun."""
    return any(
        code.co_name == TORCH_FUNCTION and not is_versioned_file(code.co_filename) for code in capture.traced_code
    )


def _without_path(code: types.CodeType) -> types.CodeType:
    constants = tuple(_without_path(item) if isinstance(item, types.CodeType) else item for item in code.co_consts)
    return code.replace(co_filename="<magi_compiler>", co_consts=constants)


def _reference(value: Any, tree: GuardTree) -> Reference:
    if value is vars(builtins):
        return Reference("builtins", None)
    if isinstance(value, Scope) and id(vars(value)) in tree.slots:
        return Reference("scope", tree.slots[id(vars(value))])
    if isinstance(value, types.FunctionType) and id(value) in tree.functions and reference_to(value) is None:
        tree.pin(tree.functions[id(value)])  # which gives it a slot
    if id(value) in tree.slots and not isinstance(value, types.ModuleType):
        return Reference("slot", tree.slots[id(value)])
    if type(value) is dict and (module := module_of_scope(value)) is not None:  # for a function that it makes
        return Reference("name", f"{module.__name__}:__dict__")
    if (reference := reference_to(value)) is not None:
        return reference
    if _is_class_method(value):  # such as `_make`, with which the bytecode builds a named tuple
        return Reference("method", [list(_reference(value.__self__, tree)), value.__name__])
    tree.obstacles.append(f"its result or side effects use a {type(value).__qualname__} that has no name")
    return keep_live(value, tree.live)


def _is_class_method(value: Any) -> bool:
    is_bound_to_class = isinstance(value, types.MethodType) and isinstance(value.__self__, type)
    return is_bound_to_class and getattr(value.__self__, getattr(value, "__name__", ""), None) == value
