"""Translating Dynamo's guards into steps that can be stored. A guard with no translation is never dropped."""

import builtins
import inspect
import re
import types
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from magi_compiler import tensors
from magi_compiler._torch import guards as dynamo_guards
from magi_compiler._torch import state
from magi_compiler._torch.dynamo import Capture
from magi_compiler._torch.guards import Guard, Untranslatable
from magi_compiler.fingerprint.behaviour import gaps
from magi_compiler.fingerprint.contents import contents
from magi_compiler.fingerprint.digests import is_versioned_module
from magi_compiler.fingerprint.literals import try_source
from magi_compiler.fingerprint.references import reference_to
from magi_compiler.guards import tensor_checks
from magi_compiler.guards.bind import SHAPE_NAMES
from magi_compiler.guards.relations import Relations, sees_keyword_order
from magi_compiler.guards.scope import Scope
from magi_compiler.guards.steps import GuardStep
from magi_compiler.guards.traced_code import guard_traced_code
from magi_compiler.guards.tree import Flattener, GuardNode, GuardTree


class Translation:
    def __init__(
        self, capture: Capture, names: Sequence[str], roots: Sequence[Any], streamed: Mapping[int, str]
    ) -> None:
        """`streamed` gives the device of each offloaded weight, by its id."""
        self.capture, self._streamed = capture, streamed
        self.tree = GuardTree(names, roots)
        self.untranslated: list[str] = []
        self._locals = dict(zip(capture.entry.__code__.co_varnames, self.tree.roots, strict=False))
        self._by_source: dict[int, tuple[Any, GuardNode]] = {}
        self._relations = Relations(self.tree, self.node, capture.bytecode)
        self._pairs: list[tuple[GuardNode, GuardNode, bool]] = []
        self._tensors: dict[int, GuardNode] = {}
        found = list(dynamo_guards.guards_of(capture))
        notes = [guard for guard in found if guard.kind == "NOTE"]
        self._keywords = self._unordered_keywords(notes)
        # A function's globals are found through the function, whose own guard may come later, or from our search.
        postponed = [guard for guard in found if guard.kind != "NOTE" and self._try(guard)]
        guard_traced_code(self.tree, capture.traced_code)
        self._guard_global_hooks()
        self._guard_leaves()
        # A postponed guard may lead to a class, in which the search then finds the function that another one needs.
        postponed = [guard for guard in postponed if self._try(guard)]
        self.tree.obstacles += guard_traced_code(self.tree, capture.traced_code)
        self.untranslated += filter(None, map(self._try, postponed))
        for note in notes:
            if note.options["what"] != "keywords":
                self._relations.add(note)

    def _unordered_keywords(self, notes: Sequence[Guard]) -> GuardNode | None:
        """The target's `**kwargs`, if it has any and the traced code cannot tell in which order they came."""
        code = getattr(self.tree.roots[0].value, "__code__", None)
        if code is None or not code.co_flags & inspect.CO_VARKEYWORDS:
            return None
        is_seen = any(note.options["what"] == "keywords" for note in notes)
        return None if is_seen or sees_keyword_order(self.capture.traced_code) else self.tree.roots[-1]

    def _guard_global_hooks(self) -> None:
        """Dynamo skips a module's `__call__` while there are no global hooks, and does not guard that."""
        if any(issubclass(kind, torch.nn.Module) for kind in self.tree.classes):
            module = self.tree.module(torch.nn.modules.module)
            for name in dynamo_guards.GLOBAL_HOOKS:
                self._length(self.tree.load(module, "attr", name))

    def _guard_leaves(self) -> None:
        """Dynamo takes `is_leaf` for a constant. Guarding it always would cost most models a second variant."""
        if any({"is_leaf", "grad_fn"}.intersection(code.co_names) for code in self.capture.traced_code):
            for node in self._tensors.values():
                self._constant(self.tree.load(node, "attr", "is_leaf"))

    def _try(self, guard: Guard) -> str | None:
        try:
            self._translate(guard)
        except Untranslatable as error:
            return f"{guard.kind} on {guard.source.name} ({error})"
        return None

    def node(self, source: Any) -> GuardNode:
        if id(source) not in self._by_source:
            self._by_source[id(source)] = (source, self._find(source))
        return self._by_source[id(source)][1]

    def _find(self, source: Any) -> GuardNode:
        if (root := dynamo_guards.root_of(source)) is not None:
            return self._root(*root)
        node = self.node(source.base)
        for kind, operand in dynamo_guards.loads_of(source):
            if isinstance(node.value, Scope) and kind in ("attr", "generic_attr"):
                scope = self._scope(vars(node.value))
                node = scope if operand == "__dict__" else self.tree.load(scope, "dict_item", operand)
            else:
                node = self.tree.load(node, kind, operand)
        return node

    def _root(self, kind: str, name: Any) -> GuardNode:
        if kind == "local":
            return self._locals.get(name) or GuardNode(None, name, is_internal=True)  # the entry's last parameter
        if kind == "mode":  # only a default device gets this far, and the state step checks that
            return GuardNode(state.function_mode_at(name), "mode", is_internal=True)
        value = __import__(name, fromlist=["_"]) if kind == "module" else self.capture.entry.__globals__[name]
        if isinstance(value, types.ModuleType):
            return self.tree.module(value)
        if isinstance(value, Scope):
            return GuardNode(value, "globals", is_internal=True)
        if isinstance(value, types.FunctionType):  # one that Dynamo reached with no source, such as a constructor
            if id(value) not in self.tree.functions:
                raise Untranslatable(f"no guard leads to the function {value.__qualname__}")
            return self.tree.functions[id(value)]
        if value is vars(builtins):
            return self.tree.builtins()
        if isinstance(value, dict) and str(value.get("__name__")).startswith("namedtuple_"):
            return GuardNode(value, "namedtuple", is_internal=True)
        return self._scope(value)

    def _scope(self, names: Any) -> GuardNode:
        if id(names) not in self.tree.scopes:
            raise Untranslatable("globals that no guarded function leads to")
        return self.tree.scopes[id(names)]

    def _translate(self, guard: Guard) -> None:
        if guard.kind in dynamo_guards.IN_THE_STATE_STEP or guard.kind == "SHAPE_ENV":
            return
        if guard.kind == "AUTOGRAD_SAVED_TENSORS_HOOKS":
            if dynamo_guards.bakes_in_saved_tensor_hooks():
                raise Untranslatable("the hooks are compiled in")
            return
        node = self.node(guard.source)
        if guard.kind == "DUPLICATE_INPUT":
            self._relations.same_object(node, self.node(guard.options["source_b"]))
        elif node.is_internal:
            return
        elif guard.kind in dynamo_guards.BY_IDENTITY:
            self.tree.pin(node)
        elif (rule := _RULES.get(guard.kind)) is not None:
            rule(self, node, guard)
        else:
            raise Untranslatable("a kind of guard that cannot be stored")
        if getattr(node.value, "_dynamo_marked_constant", False) is True and not is_versioned_module(
            node.value.__module__
        ):
            self.tree.obstacles.append(
                f"the result of {node.value.__name__}, which is assumed constant, is compiled in"
            )

    def _type(self, node: GuardNode, guard: Guard) -> None:
        self.tree.type_of(node)

    def _function(self, node: GuardNode, guard: Guard) -> None:
        self.tree.pin_function(node)

    def _constant(self, node: GuardNode, guard: Guard | None = None) -> None:
        value = node.value
        if (source := try_source(value)) is not None:
            node.check("equals", source)
        elif type(value) in (tuple, list):
            self._length(node)
            for index in range(len(value)):
                self._constant(self.tree.load(node, "item", index))
        elif type(value).__module__ == "numpy" and hasattr(value, "item"):
            self.tree.type_of(node)
            self._constant(self.tree.load(self.tree.load(node, "attr", "item"), "call"))
        elif (
            type(value).__eq__ is object.__eq__
            or isinstance(value, types.CodeType)
            or hasattr(type(value), "__members__")
        ):
            self.tree.pin(node)
        else:
            self._contents(node)

    def _contents(self, node: GuardNode, guard: Guard | None = None) -> None:
        if (text := contents(node.value)) is None:
            raise Untranslatable(f"a {type(node.value).__qualname__} is not a plain value")
        self.tree.type_of(node)
        node.check("contents", text)

    def _subclass_metadata(self, node: GuardNode, guard: Guard) -> None:
        self._contents(self.tree.load(node, "subclass_metadata"))

    def _length(self, node: GuardNode, guard: Guard | None = None) -> None:
        if not isinstance(node.value, dict):
            self.tree.type_of(node)
        node.check("length", len(node.value))

    def _keys(self, node: GuardNode, guard: Guard) -> None:
        mapping = node.value
        if dynamo_guards.is_node_registry(mapping):
            raise Untranslatable("the pytree registry differs between processes")
        keys = tuple(mapping.keys() if type(mapping) is not dict and hasattr(mapping, "move_to_end") else mapping)
        if (source := try_source(keys)) is not None:
            node.check("keys", [source, node is not self._keywords])
        elif isinstance(mapping, dict):
            self._length(node)
            for index in range(len(mapping)):
                self._constant(self.tree.load(node, "key_at", index))
        else:
            raise Untranslatable("its keys are not plain values")

    def _contains(self, node: GuardNode, guard: Guard) -> None:
        key, expected = guard.options["key"], "NOT" not in guard.kind
        if (source := try_source(key)) is not None:
            node.check("contains", [source, expected])
        elif isinstance(key, type) and isinstance(node.value, set | frozenset | dict):
            self._pairs.append((node, self.tree.class_node(key), expected))
            node.check("keep")
            self.tree.class_node(key).check("keep")
        else:
            raise Untranslatable("its key is not a plain value")

    def _absent_from_dict(self, node: GuardNode, guard: Guard) -> None:
        self.tree.load(node, "attr" if isinstance(node.value, type) else "generic_attr", "__dict__").check(
            "contains", [repr(guard.options["attr"]), False]
        )

    def _has_attr(self, node: GuardNode, guard: Guard) -> None:
        node.check("has_attr", [guard.options["attr"], hasattr(node.value, guard.options["attr"])])

    def _not_none(self, node: GuardNode, guard: Guard) -> None:
        node.check("not_none")

    def _tensor(self, node: GuardNode, guard: Guard) -> None:
        if not isinstance(node.value, torch.Tensor) or node.value.layout is not torch.strided:
            raise Untranslatable("not a dense tensor")
        first = self._tensors.setdefault(id(node.value), node)
        if first is not node:
            self._relations.same_object(first, node)
        else:
            layout = dynamo_guards.tensor_layout(self.capture, guard.source)
            node.check("tensor", tensor_checks.description(node.value, *layout, self._streamed.get(id(node.value))))
            if state.has_own_dispatch(kind := type(node.value)) and not is_versioned_module(kind.__module__):
                self._subclass(node)

    def _subclass(self, tensor: GuardNode) -> None:
        """Its handling of each op is compiled in. Between processes, the pieces' dependencies cover that by name."""
        kind = self.tree.type_of(tensor)
        handler = self.tree.load(kind, "attr", "__torch_dispatch__")
        is_method = isinstance(handler.value, types.MethodType)
        self.tree.pin_function(self.tree.load(handler, "attr", "__func__") if is_method else handler)
        if reference_to(kind.value) is None:
            self.tree.pin_address(kind)

    def steps(
        self, ambient: dict[str, Any], written: Sequence[int], dependencies: Mapping[str, str]
    ) -> list[GuardStep]:
        """`written` lists the inputs that are written to. Call this once the pieces have added their assumptions."""
        conditions = self._attempt(self._shape_conditions, "a guard on sizes") or []
        inputs = self._attempt(lambda: self._graph_tensors(written), "a guard on shared memory")
        for source in self.capture.weights:
            self.node(source).check("keep")
        flattener = Flattener(self.tree)
        flattener.steps.append(["state", 0, ambient])
        for emit in (flattener.arguments, flattener.rest):
            emit()
            ready = [each for each in conditions if all(node.register is not None for node in each[1].values())]
            conditions = [each for each in conditions if each not in ready]
            flattener.steps += [["tensors", 0, None], *_shape_steps(ready)]
        steps = flattener.steps
        steps += self._relations.steps()
        steps += [["has_member", where.register, [key.register, expected]] for where, key, expected in self._pairs]
        if inputs:
            nodes, positions = inputs
            pairs = sorted(tensors.overlaps([node.value for node in nodes], positions))
            steps.append(["overlaps", 0, [[node.register for node in nodes], positions, pairs]])
        steps += [["dependency", 0, [name, digest]] for name, digest in dependencies.items()]
        self.tree.obstacles += gaps(dependencies.items())
        gpus = {node.value.device.index for node in self._tensors.values() if node.value.is_cuda}
        steps += [["gpu", 0, [index, state.describe_gpu(index)]] for index in sorted(gpus)]
        if self.untranslated:
            self.tree.obstacles.append(f"only Dynamo can check {self.untranslated[0]}")
            self.tree.live.append(dynamo_guards.DynamoChecker(self.capture))
            steps.append(["live_predicate", 0, len(self.tree.live) - 1])
        return steps

    def weight_registers(self) -> list[Any]:
        """Where the checker finds the weights that it gathers for the entry. Call this after `steps`."""
        return [self.node(source).register for source in self.capture.weights]

    def _attempt(self, work: Callable[[], Any], what: str) -> Any:
        try:
            return work()
        except Untranslatable as error:
            self.untranslated.append(f"{what} ({error})")
            return None

    def _shape_conditions(self) -> list[tuple[str, dict[str, GuardNode]]]:
        variables: dict[str, GuardNode] = {}

        def spell(source: Any) -> str:
            node = self.node(source)
            node.check("keep")
            variables[f"node{id(node)}"] = node
            return f"node{id(node)}"

        conditions = []
        for text in dict.fromkeys(dynamo_guards.shape_conditions(self.capture, spell)):
            text = text.replace("__math_isnan", "math.isnan")
            used = {name: variables[name] for name in re.findall(r"node\d+", text)}
            called = set(re.findall(r"(?<![\w.])([A-Za-z_]\w*)\(", text)) - {
                *SHAPE_NAMES,
                *vars(builtins),
                "not",
                "and",
                "or",
            }
            if called or any(node.is_internal for node in used.values()):
                raise Untranslatable(text)
            conditions.append((text, used))
        return conditions

    def _graph_tensors(self, written: Sequence[int]) -> tuple[list[GuardNode], list[int]] | None:
        if not written:
            return None
        inputs = {
            index: source for index, (source, value) in enumerate(self.capture.inputs()) if tensors.has_memory(value)
        }
        # A Python number that the graph takes as a tensor has no memory to share.
        nodes = {index: self.node(each) for index, each in inputs.items() if tensors.has_memory(self.node(each).value)}
        for node in nodes.values():
            node.check("keep")
        return list(nodes.values()), [position for position, index in enumerate(nodes) if index in written]


def _shape_steps(conditions: Sequence[tuple[str, dict[str, GuardNode]]]) -> list[GuardStep]:
    registers = {name: node.register for _, used in conditions for name, node in used.items()}
    texts = [re.sub(r"node\d+", lambda match: f"r{registers[match[0]]}", text) for text, _ in conditions]
    return [["shapes", 0, [texts, list(registers.values())]]] if texts else []


_RULES: dict[str, Callable[[Translation, GuardNode, Guard], None]] = {
    "TYPE_MATCH": Translation._type,
    **dict.fromkeys(("CLOSURE_MATCH", "FUNCTION_CODE_MATCH"), Translation._function),
    **dict.fromkeys(("ORDERED_DICT_KEYS_MATCH", "ORDERED_DICT_ORDER_MATCH"), Translation._keys),
    "TENSOR_MATCH": Translation._tensor,
    "TENSOR_SUBCLASS_METADATA_MATCH": Translation._subclass_metadata,
    **dict.fromkeys(
        ("DTENSOR_SPEC_MATCH", "FAKE_SCRIPT_TYPE_MATCH", "OPAQUE_OBJ_GUARD_FN_MATCH"), Translation._contents
    ),
    "HASATTR": Translation._has_attr,
    "NOT_PRESENT_IN_GENERIC_DICT": Translation._absent_from_dict,
    **dict.fromkeys(("CONSTANT_MATCH", "EQUALS_MATCH", "BOOL_MATCH", "NONE_MATCH"), Translation._constant),
    **dict.fromkeys(("SEQUENCE_LENGTH", "EMPTY_NN_MODULE_HOOKS_DICT"), Translation._length),
    **dict.fromkeys(("DICT_KEYS_MATCH", "MAPPING_KEYS_CHECK"), Translation._keys),
    **dict.fromkeys(("DICT_CONTAINS", "DICT_NOT_CONTAINS", "SET_CONTAINS", "SET_NOT_CONTAINS"), Translation._contains),
    **dict.fromkeys(("NOT_NONE_MATCH", "WEAKREF_ALIVE"), Translation._not_none),
}
