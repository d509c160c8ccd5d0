"""Turning the guards on symbolic sizes, from the trace and from the backend, into steps that can be stored."""

import ast
import builtins
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from magi_compiler._torch.dynamo import guards as dynamo_guards
from magi_compiler._torch.dynamo.capturing import Capture
from magi_compiler._torch.dynamo.guards import Untranslatable
from magi_compiler.guards import steps
from magi_compiler.guards.sources import SourceNodes
from magi_compiler.guards.steps import GuardStep
from magi_compiler.guards.steps.shapes import SHAPE_NAMES, fields_of
from magi_compiler.guards.tree import GuardNode


class Condition(NamedTuple):
    template: str  # Python, with a field for each term
    terms: dict[str, tuple[GuardNode, str]]  # for each field a node and what to ask its value, such as ".size(0)"


def shape_conditions(capture: Capture, sources: SourceNodes) -> list[Condition]:
    fields: dict[tuple[GuardNode, str], str] = {}

    def field_for(source: Any, query: str) -> str:
        node = sources.node(source)
        node.keep()
        return "{" + fields.setdefault((node, query), f"t{len(fields)}") + "}"

    templates = dict.fromkeys(dynamo_guards.shape_conditions(capture, field_for))
    terms = {name: term for term, name in fields.items()}
    return [_condition(template, terms) for template in templates]


def _condition(template: str, terms: Mapping[str, tuple[GuardNode, str]]) -> Condition:
    """Build a condition from its template. Raises `Untranslatable` if it uses a name that the check would lack."""
    try:
        used = {name: terms[name] for name in fields_of(template)}
        parsed = ast.parse(template.format_map({name: name for name in used}), mode="eval")
    except (KeyError, ValueError, SyntaxError):
        raise Untranslatable(template) from None
    names = {each.id for each in ast.walk(parsed) if isinstance(each, ast.Name)}
    if names.difference(used, SHAPE_NAMES, vars(builtins)) or any(node.is_internal for node, _ in used.values()):
        raise Untranslatable(template.format_map({name: node.label + query for name, (node, query) in used.items()}))
    return Condition(template, used)


def shape_steps(conditions: Sequence[Condition], registers: Mapping[GuardNode, int]) -> list[GuardStep]:
    terms = {name: (registers[node], query) for each in conditions for name, (node, query) in each.terms.items()}
    return [steps.Shapes([each.template for each in conditions], terms)] if conditions else []
