"""Taking the function `call` out of the module that Inductor generates, so that it runs without Inductor."""

import ast
import builtins
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch

from magi_compiler._torch import generated
from magi_compiler._torch.inductor.codegen import BareCall
from magi_compiler.backends.inductor.lower import extract_gpu_call, fewer_views, quicker_calls
from magi_compiler.backends.inductor.lower.plan_call import plan_call
from magi_compiler.runtime.plan import Plan

_OUR_OPS = "torch.ops.magi_compiler."

KeyOf = Callable[[Sequence[str], str], str]  # a kernel's key, from its argument types and its source


@dataclass
class ExtractedCall:
    """The source of a function `run(args)`, and what `load_call` must put in its scope."""

    source: str
    kernels: dict[str, str]  # the key of each kernel, by the name that the source calls it
    sites: dict[str, list[str]]  # [kind, options] of each call site, by its name in the source
    plan: Plan | None  # the same steps, for the native runner
    around_plan: str | None  # the source of a `run` that calls the runner as `planned`, if there is more to do


def extract(bare: BareCall, key_of: KeyOf, contexts: Sequence[str], tune_convolutions: bool) -> ExtractedCall | None:
    """Extract `call` for CPU inference, with call sites and a plan. None if it needs Inductor's own loader."""
    if (module := _parse(bare, key_of)) is None:
        return None
    sites: dict[str, list[str]] = {}
    body = _with_sites(_without_input_checks(module.body), sites, tune_convolutions)
    if not _is_self_contained(body, {*module.kernels, *bare.constants, *sites}):
        return None
    twin = _function(_lines(body), bare.written, contexts)
    plan = plan_call(body, bare.layouts, module.argument_types, sites, list(bare.constants))
    around_plan = _function(["return planned(args)"], bare.written, contexts) if bare.written or contexts else None
    return ExtractedCall(twin, module.kernels, sites, plan, around_plan)


def extract_whole(bare: BareCall, key_of: KeyOf, contexts: Sequence[str], is_backward: bool) -> ExtractedCall | None:
    """Like `extract`, for training or a GPU, with neither call sites nor a plan. Only a backward checks its inputs."""
    if (module := _parse(bare, key_of)) is None:
        return None
    body, provided, first = module.body, {*module.kernels, *bare.constants}, []
    if bare.gpu is not None:
        if (portable := extract_gpu_call.for_any_device(body)) is None:
            return None
        body, first = portable, extract_gpu_call.alignment_check(bare.gpu.inputs)
        provided.update(bare.gpu.kernels, extract_gpu_call.PROVIDED)
    body = body if is_backward else _without_input_checks(body)
    if not _is_self_contained(body, provided):
        return None
    if bare.gpu is not None:
        fewer_views.rewrite(body, bare.gpu.kernels)
        quicker_calls.rewrite(body, _inputs(body))
    return ExtractedCall(_function(_lines(body), bare.written, contexts, first), module.kernels, {}, None, None)


class _Module(NamedTuple):
    body: list[ast.stmt]  # of `call`
    kernels: dict[str, str]
    argument_types: dict[str, Sequence[str]]  # of each kernel


def _parse(bare: BareCall, key_of: KeyOf) -> _Module | None:
    module = ast.parse(bare.source)
    functions = (node for node in ast.walk(module) if isinstance(node, ast.FunctionDef))
    calls = [node for node in functions if node.name == generated.ENTRY_POINT]
    if len(calls) != 1 or any(tensor.layout is not torch.strided for tensor in bare.constants.values()):
        return None
    found = _Module(calls[0].body, {}, {})
    for node in module.body:
        match node:
            case ast.Assign(
                [ast.Name(name)], ast.Call(ast.Attribute(attr=generated.DEFINES_CPP_KERNEL), [types, source])
            ):
                found.argument_types[name] = ast.literal_eval(types)
                found.kernels[name] = key_of(found.argument_types[name], ast.literal_eval(source))
    return found


def _lines(body: list[ast.stmt]) -> list[str]:
    return "\n".join(map(ast.unparse, body)).split("\n")


def _function(lines: list[str], written: Sequence[int], contexts: Sequence[str], first: Sequence[str] = ()) -> str:
    if contexts:
        lines = [f"with {', '.join(contexts)}:", *(f"    {line}" for line in lines)]
    if written:  # autograd must see that the kernels change these
        lines.insert(0, f"increment_version([{', '.join(f'args[{index}]' for index in written)}])")
    return "def run(args):\n" + "".join(f"    {line}\n" for line in (*first, *lines))


def _checked_name(statement: ast.stmt) -> str | None:
    match statement:
        case ast.Expr(ast.Call(ast.Name(function), [ast.Name(name), *_])) if function in generated.LAYOUT_CHECKS:
            return name
        case ast.Expr(ast.Call(ast.Name(generated.GROUPED_LAYOUT_CHECK), [ast.Tuple([ast.Name(name), *_]), *_])):
            return name  # a group holds only inputs
    return None


def _inputs(body: list[ast.stmt]) -> set[str]:
    return {node.id for node in ast.walk(body[0]) if isinstance(node, ast.Name)}


def _without_input_checks(body: list[ast.stmt]) -> list[ast.stmt]:
    """Drop the checks of the inputs' layouts, which the guards and the glue have already made."""
    inputs = _inputs(body)
    for block in (statement for statement in body if isinstance(statement, ast.With)):  # which selects a GPU
        block.body = [statement for statement in block.body if _checked_name(statement) not in inputs]
    return [statement for statement in body if _checked_name(statement) not in inputs]


def _with_sites(body: list[ast.stmt], sites: dict[str, list[str]], tune_convolutions: bool) -> list[ast.stmt]:
    """Replace our ops, and convolutions if tuned, with call sites. Our ops' results lose their layout checks."""
    results = set()
    for statement in body:
        match statement:
            case ast.Assign([ast.Name(name)], ast.Name(source) | ast.Subscript(ast.Name(source))) if source in results:
                results.add(name)
            case ast.Assign([ast.Name(name)], ast.Call() as call):
                callee, site = ast.unparse(call.func), f"site{len(sites)}"
                if callee.startswith(_OUR_OPS):
                    sites[site] = [callee.split(".")[3], ast.literal_eval(call.args.pop())]
                    results.add(name)
                elif callee == generated.CONVOLUTION and tune_convolutions:
                    sites[site] = ["convolution", "none"]
                else:
                    continue
                call.func = ast.Name(site, ast.Load())
    return [statement for statement in body if _checked_name(statement) not in results]


def _is_self_contained(body: list[ast.stmt], provided: set[str]) -> bool:
    nodes = [node for statement in body for node in ast.walk(statement)]
    names = [node for node in nodes if isinstance(node, ast.Name)]
    assigned = {node.id for node in names if isinstance(node.ctx, ast.Store)}
    known = {"args", *provided, *generated.WRAPPER_NAMES, *vars(builtins), *assigned}
    paths = {ast.unparse(node) for node in nodes if isinstance(node, ast.Attribute)}
    externs = {path.split(".")[1] for path in paths if path.startswith(f"{generated.EXTERNS}.")}
    return (
        all(node.id in known for node in names)
        and externs <= set(vars(generated.EXTERN_KERNELS))
        and not any(path.startswith((*generated.NEEDS_INDUCTOR, _OUR_OPS)) for path in paths)
    )
