"""The stages between Dynamo's guards and a checker, each on its own."""

import json
import types

import pytest
import torch

from magi_compiler._torch import state
from magi_compiler._torch.dynamo import capturing, dynamic_dims, guards
from magi_compiler.guards import steps
from magi_compiler.guards.assemble import assemble
from magi_compiler.guards.bind import Mismatch, bind
from magi_compiler.guards.flatten import FlatTree
from magi_compiler.guards.scope import Scope
from magi_compiler.guards.translate import translate
from magi_compiler.guards.tree import GuardTree
from magi_compiler.runtime.signature import Signature


def scaled(x, options):
    return x * options["scale"] if x.shape[0] > 4 else x


def test_a_trace_becomes_guards_with_no_compile():
    signature, x = Signature(scaled), torch.ones(6, 3)
    roots = signature.bind(x, {"scale": 2})
    with capturing.compile_session(), dynamic_dims.marked([(x, 0, True)]):
        capture = capturing.capture(signature.entry, roots, dynamic_dims.SeenSizes([]), Scope, guards.is_plain_path)
        translation = translate(capture, signature.names, roots, {})
        made, obstacles = assemble(translation, state.describe_state(), [], {})
        assert not obstacles and assemble(translation, state.describe_state(), [], {}) == (made, [])
        capture.release()

    stored = steps.Guards.from_json(json.loads(json.dumps(made.to_json())))
    [tensor] = [step for step in stored.steps if isinstance(step, steps.TensorMatch)]
    assert (tensor.register, tensor.dtype, tensor.sizes) == (1, "float32", [None, 3])
    bind(stored, signature.bind(torch.ones(9, 3), {"scale": 2}), {})
    with pytest.raises(Mismatch, match=r"x.size\(0\).* no longer holds: x.size\(0\) is 3"):
        bind(stored, signature.bind(torch.ones(3, 3), {"scale": 2}), {})
    with pytest.raises(Mismatch, match=r"options\['scale'\]: 2 -> '2'"):
        bind(stored, signature.bind(x, {"scale": "2"}), {})


def test_flattening_puts_arguments_before_models_and_leaves_out_what_is_not_checked():
    tree = GuardTree(["f", "model", "options"], [scaled, torch.nn.ReLU(), types.SimpleNamespace(read=1, unread=2)])
    _, model, options = tree.roots
    model.check(steps.NotNone())
    tree.load(options, "attr", "unread")
    tree.load(options, "attr", "read").check(steps.Equals("1"))
    flat = FlatTree(tree)
    assert flat.arguments == [steps.Load("attr", "read").at(2), steps.Equals("1").at(3)]
    assert flat.rest == [steps.NotNone().at(1)]


def test_every_kind_of_step_has_a_check():
    assert all("check" in vars(kind) for kind in steps.KINDS.values())


@pytest.mark.parametrize("row", [["Unknown", 0], ["Length", 0], ["Length", 0, 1, 2], [], 3])
def test_a_malformed_step_is_refused(row):
    with pytest.raises((TypeError, ValueError, LookupError)):
        steps.Guards.from_json([["f"], [row], []])
