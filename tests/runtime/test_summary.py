"""The native checker's summary, which skips the instructions whose dicts, classes and fields have not changed."""

import collections
import sys
import types

import pytest
import torch
from support import Stack, close, compiled_and_eager

from magi_compiler.fingerprint.literals import same_value
from magi_compiler.guards.checker import Op, python_checker
from magi_compiler.runtime import dispatch

pytestmark = pytest.mark.skipif(
    dispatch.native() is None or sys.version_info >= (3, 13), reason="needs the extension, and dicts with versions"
)
SETTLING_CALLS = 12


def make_model():
    cell = object()

    class Base:
        shared = 1.5

        def method(self, default=2):
            return cell

    class Slots:
        __slots__ = ("field",)

    model = type("Model", (Base,), {})()
    model.hooks, model.table, model.pair, model.items = collections.OrderedDict(), {"weight": [1]}, ([], []), [1]
    model.slots, model.module = Slots(), types.ModuleType("module")
    model.slots.field = model.module.name = object()
    return model


def instructions_for(model):
    """Each kind of look-up that can be summarised, and the registers of all that they load."""
    found, values = [], [model]

    def load(op, register, operand):
        found.append((op, register, operand))
        values.append(python_checker(found, 1, [len(values)])(model)[0])
        return len(values) - 1

    def attribute(register, *names):
        for name in names:
            register = load(Op.ATTR, register, name)
        return register

    found += [
        (Op.TYPE_IS, attribute(0, "hooks"), collections.OrderedDict),
        (Op.LENGTH, 1, 0),
        (Op.HAS_ATTR, 0, "shared"),
    ]
    found += [(Op.LACKS, members := attribute(0, "__dict__"), "method"), (Op.CONTAINS, members, "pair")]
    load(Op.ITEM, load(Op.ITEM, members, "table"), "weight")
    load(Op.ITEM, attribute(0, "pair"), 1)
    found.append((Op.LENGTH, attribute(0, "items"), 1))
    found.append((Op.SAME_VALUE, attribute(0, "shared"), model.shared))
    found.append((Op.SAME_AS, attribute(0, "slots", "field"), attribute(0, "module", "name")))
    found.append((Op.SAME_AS, kind := load(Op.APPLY, 0, type), attribute(0, "__class__")))
    method = attribute(kind, "method")
    for name in ("__code__", "__defaults__", "__globals__"):
        attribute(method, name)
    attribute(load(Op.ITEM, attribute(method, "__closure__"), 0), "cell_contents")
    return found, list(range(len(values)))


def base_of(model):
    return type(model).__base__


def other_method(self, cell=None):
    return lambda self, default: cell


CHANGES = {
    "a hook": lambda model: model.hooks.update(hook=print),
    "other hooks": lambda model: setattr(model, "hooks", {}),
    "an item": lambda model: model.table.update(weight=[1]),
    "no item": lambda model: model.table.clear(),
    "another dict": lambda model: setattr(model, "table", {"weight": []}),
    "another tuple": lambda model: setattr(model, "pair", ([], [])),
    "a longer list": lambda model: model.items.append(2),
    "a method on the object": lambda model: setattr(model, "method", print),
    "a shadowed member": lambda model: setattr(model, "shared", 2.5),
    "no attribute": lambda model: delattr(model, "pair"),
    "other members": lambda model: setattr(model, "__dict__", {**vars(model), "table": {"weight": 2}}),
    "another class": lambda model: setattr(model, "__class__", type("Other", (type(model),), {})),
    "other bases": lambda model: setattr(type(model), "__bases__", (base_of(make_model()),)),
    "a member of the base": lambda model: setattr(base_of(model), "shared", 2.5),
    "no member of the base": lambda model: delattr(base_of(model), "shared"),
    "an override": lambda model: setattr(type(model), "method", other_method(None)),
    "a property": lambda model: setattr(base_of(model), "pair", property(lambda _: "ab")),
    "a getter": lambda model: setattr(base_of(model), "__getattribute__", lambda *_: None),
    "a slot": lambda model: setattr(model.slots, "field", 1),
    "an empty slot": lambda model: delattr(model.slots, "field"),
    "a global": lambda model: setattr(model.module, "name", 1),
    "a module's class": lambda model: setattr(
        model.module, "__class__", type("Lazy", (types.ModuleType,), {"name": property(id)})
    ),
    "code": lambda model: setattr(type(model).method, "__code__", other_method(None).__code__),
    "defaults": lambda model: setattr(type(model).method, "__defaults__", (3,)),
    "a cell": lambda model: setattr(type(model).method.__closure__[0], "cell_contents", 1),
    "an empty cell": lambda model: delattr(type(model).method.__closure__[0], "cell_contents"),
}


def assert_agree(native, python, root):
    found, expected = native(root), python(root)
    assert (found is None) == (expected is None)
    assert list(map(id, found or ())) == list(map(id, expected or ()))


@pytest.mark.parametrize("padding", [0, 110, 120])  # which moves the end of a stretch
def test_a_summary_sees_each_change(padding):
    for name, change in CHANGES.items():
        model = make_model()
        instructions, loaded = instructions_for(model)
        instructions[:0] = [(Op.SAME_AS, 0, 0)] * padding
        native, python = dispatch.make_checker(instructions, 1, loaded), python_checker(instructions, 1, loaded)
        for _ in range(SETTLING_CALLS):
            before = native(model)
        assert native.summarised == len(instructions), name
        change(model)
        assert list(map(id, python(model) or ())) != list(map(id, before)), name
        for _ in range(SETTLING_CALLS):
            assert_agree(native, python, model)
        assert_agree(native, python, make_model())


def test_another_object_at_the_same_address():
    instructions = [(Op.ITEM, 0, 0), (Op.LENGTH, 1, 0), (Op.ITEM, 0, 1), (Op.LENGTH, 0, 2)]
    native, python = dispatch.make_checker(instructions, 1, [2]), python_checker(instructions, 1, [2])
    for kind in (dict, lambda: {1: 2}, list, float, dict):
        for second in (None, 1):
            for _ in range(100):
                assert_agree(native, python, (kind(), second))  # from Python's free lists


def test_a_member_that_becomes_a_descriptor():
    class Member:
        pass

    holder = type("Holder", (), {"member": Member()})()
    checker = dispatch.make_checker([(Op.ATTR, 0, "member")] * 8, 1, [8])
    for _ in range(SETTLING_CALLS):
        checker(holder)
    Member.__get__ = lambda *_: 3
    assert checker(holder) == (3,)


def test_what_changes_in_each_call_is_left_out():
    holder = types.SimpleNamespace(count=0)
    instructions = [(Op.ATTR, 0, "count"), *[(Op.TYPE_IS, 0, type(holder))] * 8, (Op.CALL, 0, (same_value, (1, 1)))]
    checker = dispatch.make_checker(instructions, 1, [1])
    for holder.count in range(SETTLING_CALLS):
        assert checker(holder) == (holder.count,)
    assert checker.summarised == 8


def test_a_model_that_changes_after_many_calls():
    x, weight = torch.randn(4, 8), torch.nn.Parameter(torch.randn_like(Stack().head.weight))
    models = compiled_and_eager(Stack())
    for change in (
        lambda model: setattr(model.head, "weight", weight),
        lambda model: model.head.register_forward_hook(lambda *args: args[-1] * 2),
    ):
        for _ in range(SETTLING_CALLS):
            models[0](x)
        assert models[0].forward.target.variants[0].check.summarised > 50
        for model in models:
            change(model)
        close(*(model(x) for model in models))
