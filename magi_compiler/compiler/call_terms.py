"""Rewording guard failures and reports with the argument names that the caller sees.

Guards name the parameters of the function's code. Behind a library's decorator, those are only `*args` and `**kwargs`.
"""

import inspect
import re

from magi_compiler.runtime.signature import AS_WRITTEN, FUNCTION, Signature
from magi_compiler.signatures import signature_of

_Parameter = inspect.Parameter


def in_terms_of_the_call(text: str, signature: Signature) -> str:
    """Replace `args[0]`, `kwargs['mask']` and the like in a guard's message by the names that the caller uses."""
    kinds = dict(zip(signature.kinds, signature.names[1:], strict=True))
    if (name := kinds.get(_Parameter.VAR_KEYWORD)) is not None:
        text = _reword_keywords(text, name)
    if (name := kinds.get(_Parameter.VAR_POSITIONAL)) is not None:
        text = _reword_positions(text, name, signature)
    cells = dict(enumerate(signature.code.co_freevars if signature.code else ()))
    closure = rf"(?:{FUNCTION}|{re.escape(signature.names[0])})\.__closure__"
    text = _with_items_named(text, closure, cells, after=r"\.cell_contents")
    written = getattr(signature.function, AS_WRITTEN, {})
    return re.sub(r"\w+", lambda match: written.get(match[0], match[0]), text)


def module_path(where: str, signature: Signature) -> str:
    """The path of a module as `named_modules` gives it, such as `model.layers.0` for `args.0.model.layers.0`."""
    return re.sub(r"^(self|__import_\w+)\b\.?", "", in_terms_of_the_call(where, signature))


def _reword_keywords(text: str, name: str) -> str:
    if match := re.fullmatch(rf"keys of {name}: (.*) -> (.*)", text):
        old, new = (re.findall(r"'(\w+)'", side) for side in match.groups())
        added, dropped = [each for each in new if each not in old], [each for each in old if each not in new]
        return _passing(added, dropped) or f"the call passes its keywords in another order: {', '.join(new)}"
    if match := re.fullmatch(rf"'(\w+)' in {name}: \w+ -> (\w+)", text):
        return _passing([match[1]], []) if match[2] == "True" else _passing([], [match[1]])
    if match := re.fullmatch(rf"len\({name}\): (\d+) -> (\d+)", text):
        return f"the number of keyword arguments: {match[1]} -> {match[2]}"
    return re.sub(rf"(?<![\w.]){name}\['(\w+)'\]", r"\1", text)


def _passing(added: list[str], dropped: list[str]) -> str:
    changes = (("now passes", added), ("no longer passes", dropped))
    said = " and ".join(f"{verb} {', '.join(names)}" for verb, names in changes if names)
    return said and f"the call {said}"


def _reword_positions(text: str, name: str, signature: Signature) -> str:
    """Replace `args[i]` by the parameter's name in the signature of the wrapped function."""
    shown = [each.name for each in signature_of(signature.function).parameters.values() if _is_positional(each.kind)]
    before = sum(map(_is_positional, signature.kinds))
    if match := re.fullmatch(rf"len\({name}\): (\d+) -> (\d+)", text):
        old, new = (before + int(count) - (shown[:1] == ["self"]) for count in match.groups())
        return f"the number of positional arguments: {old} -> {new}"
    return _with_items_named(text, name, dict(enumerate(shown[before:])))


def _with_items_named(text: str, sequence: str, names: dict[int, str], after: str = "") -> str:
    """Replace each `sequence[i]` or `sequence.i` by its name. `sequence` and `after` are regular expressions."""
    item = rf"(?<![\w.]){sequence}(?:\[(\d+)\]|\.(\d+)){after}"
    return re.sub(item, lambda match: names.get(int(match[1] or match[2]), match[0]), text)


def _is_positional(kind: int) -> bool:
    return kind <= _Parameter.POSITIONAL_OR_KEYWORD
