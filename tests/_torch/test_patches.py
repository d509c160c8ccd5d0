"""The table of repairs: each row has a witness, fails loudly, spares other threads, and no patch is outside it."""

import ast
import functools
import math
import re
import subprocess
import sys
import threading
import types
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import witnesses
from support import ROOT, agrees, compiled_only, unstored
from torch import Tensor

from magi_compiler import MagiError, magi_compile, magi_register_custom_op
from magi_compiler._torch import patches, undo
from magi_compiler._torch.inductor import codegen
from magi_compiler._torch.patches import HOOK, Put, Repair, Shadow, Wrap

PACKAGE = ROOT / "magi_compiler"
TABLE = patches.table()
PATCHES = [(row, patch) for row in TABLE if row.is_needed for patch in witnesses.patches_of(row)]
X = torch.arange(4.0)


def row_of(*changes, until=(99, 0)):
    """A row that is not in the table."""
    return Repair(lambda: iter(changes), HOOK, "", (0, 0), until, None)


def on_another_thread(function):
    found = []
    (thread := threading.Thread(target=lambda: found.append(function()))).start()
    thread.join()
    return found[0]


def test_each_row_has_its_own_name_and_a_witness_that_exists():
    assert len({row.name for row in TABLE}) == len(TABLE) > 100
    tests = witnesses.files_by_test()
    assert [row.witness for row in TABLE if witnesses.name_and_case(row.witness)[0] not in tests] == []


def test_every_target_is_there_on_this_torch():
    for row, patch in PATCHES:
        with patch.applied(row):
            assert patch.target


@pytest.mark.parametrize("owner", [type("Emptied", (), {}), types.ModuleType("emptied"), {}], ids=type)
def test_a_target_that_has_gone_is_an_error_only_within_the_rows_releases(owner):
    kept = types.SimpleNamespace(function=len)
    changes = Wrap(kept, "function", print), Wrap(owner, "__call__", print)  # which a class has from its metaclass
    with pytest.raises(MagiError, match="lacks .*__call__.*Install torch"), row_of(*changes)():
        pass
    with row_of(*changes, until=(2, 0))():
        assert kept.function is len


def test_a_compile_fails_if_a_target_has_gone(monkeypatch):
    monkeypatch.delattr(torch._dynamo.variables.TensorVariable, "_method_register_hook")
    with pytest.raises(MagiError, match=r"lacks .*TensorVariable\._method_register_hook.*gradient_hooks"):
        magi_compile(lambda x: x + 1)(X)


def test_other_threads_get_the_original():
    class Owner:
        method = lambda self: 1  # noqa: E731
        static, of_class = staticmethod(lambda: 1), classmethod(lambda cls: 1)

    module, table = types.SimpleNamespace(math=math), {"key": lambda: 1}

    def ask():
        owner = Owner()
        return [owner.method(), owner.static(), owner.of_class(), table["key"](), table["new"](), module.math.floor(1)]

    def doubled(original, *args):
        return original(*args) * 2

    changes = [Wrap(Owner, name, doubled) for name in ("method", "static", "of_class")]
    changes += [Wrap(table, "key", doubled), Wrap(table, "new", doubled, default=lambda: 1)]
    with row_of(*changes, Shadow(module, "math", types.SimpleNamespace(floor=lambda _: 2)))():
        assert (ask(), on_another_thread(ask)) == ([2] * 6, [1] * 6)
        kept = table["key"]
    assert (kept(), list(table), module.math) == (1, ["key"], math)


def test_only_these_rows_change_what_other_threads_see():
    """Each of them adds or removes data, so there is no call to pass on. Their values are right for any thread.

    On a CUDA build, one more is meant for the other threads: it makes them wait for the end of a capture.
    """
    assert {row.name for row, patch in PATCHES if type(patch) is Put} == {
        *("containers.unread_lists", "copied_marks.copied_marks", "costly.copies_kept", "pooling.strided_indices"),
        *("random_ops.equal_calls_kept_apart", "random_ops.layouts_of_random_ops", "slow_ops.slow_on_a_cpu"),
        "slow_ops.rearranged_rows",
        *("resizing.uneven_factors_and_bytes", "special_values.zeros_of_softshrink", "value_checks.checks_of_values"),
        *(["captures.deferring_synchronisation"] if torch.backends.cuda.is_built() else []),
    }


class During:
    """What the fake kernel of `probed` calls, each time that Dynamo or Inductor runs it."""

    call = None


@magi_register_custom_op("patches::probed", infer_output_meta_fn=lambda x: (During.call(), torch.empty_like(x))[1])
def probed(x: Tensor) -> Tensor:
    return x + 1


def compile_calling(function, monkeypatch):
    monkeypatch.setattr(During, "call", function)
    agrees(compiled := magi_compile(lambda x: probed(x.sin())), X)
    compiled_only(compiled)


@unstored
def test_a_pool_that_works_for_a_compile_sees_its_patches(inductor, monkeypatch):
    def repairs_seen():
        return set(patches._in_force.value)

    def compare():
        with ThreadPoolExecutor(1) as pool:
            found.append((repairs_seen(), pool.submit(repairs_seen).result(), on_another_thread(repairs_seen)))

    found = []
    compile_calling(compare, monkeypatch)
    in_inductor = [each for each in found if codegen._unbuilt_kernels in each[0]]
    assert in_inductor and all(own == pools and not others for own, pools, others in in_inductor)


@unstored
def test_autograd_stays_on_the_thread_that_compiles(monkeypatch):
    """Dynamo may run a backward on fake tensors, for which autograd would use the thread of their GPU."""
    found = []
    compile_calling(lambda: found.append(torch.autograd.is_multithreading_enabled()), monkeypatch)
    assert found and not found[0] and torch.autograd.is_multithreading_enabled()


def is_ours(value):
    """Whether the value is a function or an object that this package defines."""
    value = value.__func__ if type(value) in (staticmethod, classmethod, types.MethodType) else value
    value = value.fget if type(value) is property else value.func if type(value) is functools.partial else value
    if type(value) is types.FunctionType:
        return value.__code__.co_filename.startswith(str(PACKAGE))
    return is_ours(value) if type(value) is types.MethodType else type(value).__module__.startswith("magi_compiler")


def our_code_in_torch():
    """The places in torch's modules, and in their classes and dicts, that hold something of ours."""
    names = [name for name in list(sys.modules) if name.partition(".")[0] == "torch"]
    modules = [vars(sys.modules[name]) for name in names if ".compile_tasks." not in name]  # which is generated code
    members = {id(each): each for scope in modules for each in list(scope.values())}.values()
    classes = [vars(each) for each in members if issubclass(type(each), type) and "torch" in str(each.__module__)]
    scopes = [*modules, *classes, *(each for each in members if type(each) is dict)]
    return {id(value): name for scope in scopes for name, value in list(scope.items()) if is_ours(value)}


@unstored
def test_a_compile_makes_no_patch_outside_the_table(inductor, monkeypatch):
    made, assigned, strays, counts = [], undo.assigned, {}, {}
    monkeypatch.setattr(patches, "assigned", lambda *change: made.append(change[-1]) or assigned(*change))
    before = our_code_in_torch()

    def search():
        if (rows := frozenset(patches._in_force.value)) not in counts:
            counts[rows] = len(found := our_code_in_torch())
            strays.update({key: found[key] for key in found.keys() - before.keys() - set(map(id, made))})

    compile_calling(search, monkeypatch)
    assert not strays and len(counts) > 1 and max(counts.values()) > 50
    assert frozenset(TABLE).issuperset(row for rows in counts for row in rows)


def test_a_compile_leaves_no_patch_behind(inductor):
    before = our_code_in_torch()
    agrees(compiled := magi_compile(lambda x: x.sin() + 1), X)
    assert compiled_only(compiled) and our_code_in_torch() == before


def writes_to_torch(source):
    """The statements that set an attribute or an item of something that the source imports from torch."""
    tree, imported = ast.parse(source), {"torch"}
    for node in ast.walk(tree):
        if isinstance(node, ast.ImportFrom) and node.module.partition(".")[0] == "torch":
            imported.update(alias.asname or alias.name for alias in node.names)
    found = []
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute | ast.Subscript) and not isinstance(node.ctx, ast.Load):
            found.append(node)
        elif isinstance(node, ast.Call) and ast.unparse(node.func) in ("setattr", "delattr", "assigned"):
            found.append(node.args[0])
    return [text for text in map(ast.unparse, found) if re.match(r"\w*", text)[0] in imported and "(" not in text]


def test_no_source_file_patches_torch_by_itself():
    found = {text for path in PACKAGE.rglob("*.py") for text in writes_to_torch(path.read_text())}
    assert found == {"torch.compile", "torch.random.default_generator"}  # by `install`, and in a forked worker of ours
    source = "from torch.fx import Node as N\nN.a = 1\nassigned(torch._C, 'b', 2)\ndel N.table[0]\nown.a = 1"
    assert sorted(writes_to_torch(source)) == ["N.a", "N.table[0]", "torch._C"]


@pytest.mark.slow
def test_the_command_finds_that_a_witness_needs_its_repair():
    command = [sys.executable, witnesses.__file__, "rounded_ints"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0 and "needed: 1\n" in done.stdout, done.stdout + done.stderr
