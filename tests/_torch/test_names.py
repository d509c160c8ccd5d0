"""Torch's private names stay in `_torch/`, and each one that is only compared as a string still exists."""

import ast
import functools
import importlib
import inspect
import pkgutil
import re

import pytest
import torch
from support import ROOT

from magi_compiler import _torch
from magi_compiler._torch import names, versions

PACKAGE = ROOT / "magi_compiler"
importlib.import_module("torch._dynamo")  # some names are declared as attributes that its import adds
for module in pkgutil.walk_packages(_torch.__path__, f"{_torch.__name__}."):
    importlib.import_module(module.name)


def exists(declared):
    path, _, attributes = declared.owner.removesuffix(names.IN_SOURCE).removesuffix("()").partition(":")
    try:
        owner = importlib.import_module(path)
    except ModuleNotFoundError:  # a module of the C++ side, which is only an attribute of its parent
        owner = functools.reduce(getattr, path.split(".")[1:], torch)
    owner = functools.reduce(getattr, filter(None, attributes.split(".")), owner)
    if declared.owner.endswith(names.IN_SOURCE):
        return declared.name in inspect.getsource(owner)
    if owner is torch.ops:  # it makes up any namespace that it is asked for
        return any(op.startswith(f"{declared.name}::") for op in torch._C._dispatch_get_all_op_names())
    return hasattr(owner() if declared.owner.endswith("()") else owner, declared.name)


def test_every_declared_name_exists():
    current = [each for each in names.DECLARED if each.since <= versions.release() <= each.until]
    assert len(current) > 30 and [each for each in current if not exists(each)] == []
    assert versions._gone == []


@pytest.mark.parametrize("owner", ["torch._C", "torch:ops", "torch:ops.aten", "torch.nn:Module()", "torch.fx#source"])
def test_a_name_that_has_gone_is_noticed(owner):
    assert not exists(names.Declared(owner, "_renamed_since", (0, 0), (99, 0)))


# Underscored names that are Python's, transformers', PEFT's or our own.
NOT_TORCHS = {
    *("_replace", "_asdict", "_make", "_fields", "_getframe", "_current_frames", "_data", "_lru_cache_wrapper"),
    *("_IF_TRUE", "_IF_FALSE", "_on_", "_abc_", "_abc_impl", "_operator", "_magi_", "_magi_targets", "_magi_methods"),
    *("_output_capturing_hooks_installed", "_attn_implementation", "_exit", "_args_from_interpreter_flags"),
    *("_get_logits_processor", "_active_adapter", "_CAN_RECORD_REGISTRY"),
    *("_diffusers_hook", "_get_parameter_from_args_kwargs", "_has_unfinished_sequences", "_frames", "_stride"),
    *("_pad_token_tensor", "_prefill", "_update_model_kwargs_for_generation"),
}
PRIVATE = re.compile(r"_[A-Za-z]\w+|__t(ensor|orch)_\w+__|torch(\.\w+)*\._\w[\w.]*")


def defined_in(tree):
    stored = (node for node in ast.walk(tree) if isinstance(getattr(node, "ctx", None), ast.Store))
    own = {getattr(node, "id", None) for node in stored} | {
        node.name for node in ast.walk(tree) if isinstance(node, ast.FunctionDef | ast.ClassDef)
    }
    members = (node for node in ast.walk(tree) if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store))
    return own | {node.attr for node in members if ast.unparse(node.value) == "self"}


def strays(source):
    tree, found = ast.parse(source), set()
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute):
            found.add(node.attr)
        elif isinstance(node, ast.Constant) and isinstance(node.value, str):
            found.add(node.value)
        elif isinstance(node, ast.ImportFrom) and (node.module or "").startswith("torch"):
            found.update(f"{node.module}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Import):
            found.update(alias.name for alias in node.names)
    return set(filter(PRIVATE.fullmatch, found)) - NOT_TORCHS - defined_in(tree)


def test_no_private_name_is_used_outside_the_folder():
    files = [path for path in PACKAGE.rglob("*.py") if "_torch" not in path.relative_to(PACKAGE).parts]
    assert {str(path.relative_to(PACKAGE)): found for path in files if (found := strays(path.read_text()))} == {}


def test_the_search_finds_each_way_to_use_one():
    source = "from torch._C import x\nimport torch._dynamo\nt._version\nname == '_sdpa_kernel'\nself._own = self._own"
    assert strays(source) == {"torch._C.x", "torch._dynamo", "_version", "_sdpa_kernel"}
