"""Translating Dynamo's guards into a guard tree. A guard with no translation is never dropped."""

import inspect
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import torch

from magi_compiler._torch import attributes
from magi_compiler._torch.dynamo import guards as dynamo_guards
from magi_compiler._torch.dynamo.capturing import Capture
from magi_compiler._torch.dynamo.guards import Guard, Untranslatable
from magi_compiler._torch.dynamo.repairs import torch_callees
from magi_compiler.fingerprint.digests import is_versioned_module
from magi_compiler.fingerprint.literals import try_source
from magi_compiler.guards import steps
from magi_compiler.guards.constant_calls import constant_call
from magi_compiler.guards.keyword_order import ignores_order_of, sees_keyword_order
from magi_compiler.guards.relations import Relations
from magi_compiler.guards.rules import Translation, apply_rule, guard_constant, guard_length
from magi_compiler.guards.sources import SourceNodes
from magi_compiler.guards.traced_code import guard_traced_code
from magi_compiler.guards.tree import GuardNode, GuardTree


def translate(capture: Capture, names: Sequence[str], roots: Sequence[Any], streamed: Mapping[int, str]) -> Translation:
    """Build a trace's guard tree. `names` label the `roots`, and `streamed` maps offloaded weights' ids to devices."""
    found = list(dynamo_guards.guards_of(capture))
    notes = [guard for guard in found if guard.meaning == "note"]
    tree = GuardTree(names, roots)
    sources = SourceNodes(capture, tree, {note.source for note in notes if note.options["what"] == "keyed"})
    relations = Relations(tree, sources.node, capture.bytecode)
    translation = Translation(capture, tree, sources, relations, streamed, _unordered_keywords(capture, tree, notes))

    # A function's globals are found through the function, whose own guard may come later, or from our search.
    postponed = [guard for guard in found if guard.meaning != "note" and _try(translation, guard)]
    guard_traced_code(tree, capture.traced_code)
    _guard_global_hooks(translation)
    _guard_leaves(translation)
    _guard_torchs_callees(translation)
    # A postponed guard may lead to a class, in which the search then finds the function that another one needs.
    postponed = [guard for guard in postponed if _try(translation, guard)]
    for note in (each for each in notes if each.options["what"] == "called"):
        with suppress(Untranslatable):  # a class in a closure has no other guard, and its constructor may be traced
            sources.node(note.source)
    tree.obstacles += guard_traced_code(tree, capture.traced_code)
    translation.untranslated += [failure for guard in postponed if (failure := _try(translation, guard))]
    for note in notes:
        with _located(tree, note):
            if note.options["what"] == "constant":
                _guard_constant_call(translation, note)
            elif note.options["what"] not in ("keywords", "passed on", "keyed"):
                relations.add(note)
    return translation


@contextmanager
def _located(tree: GuardTree, guard: Guard) -> Iterator[None]:
    """Add the guard's source line to each reason not to cache that is recorded inside the block."""
    known = len(tree.obstacles)
    yield
    tree.obstacles[known:] = [obstacle + guard.place() for obstacle in tree.obstacles[known:]]


def _guard_constant_call(translation: Translation, note: Guard) -> None:
    function = note.options["function"]
    if not is_versioned_module(function.__module__):
        try:
            call = constant_call(translation.sources, note.options)
            translation.constant_calls[call.key] = call
            return
        except Untranslatable as error:
            why = f"{function.__qualname__} is assumed constant, and cannot be checked by calling it again ({error})"
            translation.tree.obstacles.append(why)
    for value, source in note.options["arguments"]:  # with no call to check, only these very objects will do
        if source is not None and try_source(value) is None and not isinstance(value, torch.Tensor):
            with suppress(Untranslatable):
                translation.tree.pin(translation.sources.node(source))


def _try(translation: Translation, guard: Guard) -> str | None:
    """Translate one guard. Returns None on success, or else the reason why it cannot be translated."""
    try:
        with _located(translation.tree, guard):
            apply_rule(translation, guard)
    except Untranslatable as error:
        return f"{guard.kind} on {guard.source.name} ({error}){guard.place()}"
    return None


def _unordered_keywords(capture: Capture, tree: GuardTree, notes: Sequence[Guard]) -> GuardNode | None:
    """Return the guard node of the function's `**kwargs` if their order cannot matter to the trace, or else None."""
    code = getattr(tree.roots[0].value, "__code__", None)
    if code is None or not code.co_flags & inspect.CO_VARKEYWORDS:
        return None
    calls = [(each.options["code"], each.options["names"]) for each in notes if each.options["what"] == "passed on"]
    if calls and all(callee and ignores_order_of(callee, names) for callee, names in calls):
        return tree.roots[-1]
    is_seen = any(note.options["what"] == "keywords" for note in notes)
    return None if is_seen or sees_keyword_order(capture.traced_code) else tree.roots[-1]


def _guard_global_hooks(translation: Translation) -> None:
    """Guard the global module hooks and `Module`'s call methods, which Dynamo assumes unchanged but does not guard."""
    if any(issubclass(kind, torch.nn.Module) for kind in translation.tree.classes):
        module = translation.tree.module(torch.nn.modules.module)
        for name in attributes.GLOBAL_HOOKS:
            guard_length(translation.tree, translation.tree.load(module, "attr", name))
        for name in attributes.MODULE_METHODS:
            translation.tree.pin(translation.tree.named(torch.nn.modules.module.__name__, f"Module.{name}"))


def _guard_torchs_callees(translation: Translation) -> None:
    """Guard the functions inside torch that the graph's nodes call, so that a monkey-patch causes a recompile."""
    tree = translation.tree
    for callee in torch_callees.callees_in(translation.capture.module):
        if callee.value is None:
            absent = steps.Contains(repr(callee.path.rpartition(".")[2]), False)
            tree.named("torch", "Tensor.__dict__").check(absent)
        elif tree.can_describe(callee.value):
            tree.pin(tree.named(callee.module, callee.path))


def _guard_leaves(translation: Translation) -> None:
    """Guard each tensor's `is_leaf` if the traced code may read it, which Dynamo does not.

    Guarding it always would cost a recompile for code that gets both leaf and non-leaf tensors.
    """
    if any({"is_leaf", "grad_fn"}.intersection(code.co_names) for code in translation.capture.traced_code):
        for node in translation.tensors.values():
            guard_constant(translation.tree, translation.tree.load(node, "attr", "is_leaf"))
