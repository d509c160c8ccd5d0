"""The sweep over random chains of ops. An entry is one compile of many chains, which share no tensor.

Every other entry has a dynamic size, and is called at two values of it. The check of pieces is off, so that it hides no
miscompile.
"""

import random

import torch
from random_chains import SCOPE, chain_from
from support import settings
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only

from magi_compiler import explain, magi_compile
from magi_compiler.comparison import numerics
from sweep.cases import aliases

CHAINS = 20  # in an entry
ROWS = [(5, 7), (19, 21), (35, 37), (37, 19), (21, 67), (17, 5)]


class NotCompiled(Exception):
    """The chains agree with eager, but Inductor failed on their piece."""


def names(options):
    return [f"chains {first}-{min(first + CHAINS, options.count) - 1}" for first in range(0, options.count, CHAINS)]


def check(name, options):
    first, last = map(int, name.split()[1].split("-"))
    rows = random.Random(f"{options.seed} {name}").choice(ROWS) if first // CHAINS % 2 else ()
    return check_together([chain_from(f"{options.seed} {number}", rows) for number in range(first, last + 1)])


def check_together(chains):
    """An exception, or a piece that Inductor fails on, does not say which chain caused it, so each half is tried."""
    try:
        found = differences(chains)
    except Exception as error:
        detail = f"{type(error).__name__}: {' '.join(str(error).split())[:500]}"
        status = "runs op by op" if isinstance(error, NotCompiled) else "error"
        if len(chains) == 1:
            return [result(chains[0], status, detail)]
        parts = check_together(chains[: len(chains) // 2]) + check_together(chains[len(chains) // 2 :])
        are_all_right = all(each["status"] == "agrees" for each in parts)
        return [*parts, {"case": "these together", "status": status, "detail": detail}] if are_all_right else parts
    return [
        result(chain, "wrong" if each else "agrees", "; ".join(each[:3]))
        for chain, each in zip(chains, found, strict=True)
    ]


def result(chain, status, detail):
    return {"case": f"{chain.seed}: {chain}", "status": status, "detail": detail}


def differences(chains):
    """What differs from eager, for each chain."""
    scope, pairs = dict(SCOPE), [f"a{number}, b{number}" for number in range(len(chains))]
    calls = ", ".join(f"chain{number}({pair})" for number, pair in enumerate(pairs))
    sources = [chain.source(f"chain{number}") for number, chain in enumerate(chains)]
    exec("".join(sources) + f"def all_chains({', '.join(pairs)}):\n    return [{calls}]", scope)
    dims = {
        f"{letter}{number}": [dim for dim, sizes in enumerate(zip(*chain.shapes, strict=True)) if len(set(sizes)) > 1]
        for number, chain in enumerate(chains)
        for letter in "ab"
    }
    target = magi_compile(
        scope["all_chains"],
        model_tag=f"chains {chains[0].seed} {len(chains)}",
        dynamic_arg_dims={name: each for name, each in dims.items() if each},
        config_patch=settings(check_pieces=False),
    )
    found = [[] for _ in chains]
    for call in range(len(chains[0].shapes)):
        arguments = [chain.arguments(call) for chain in chains]
        results = target(*(each for pair in arguments for each in pair))
        for number, chain in enumerate(chains):
            found[number] += compare(chain, call, scope[f"chain{number}"], [*arguments[number], *results[number]])
    report = explain(target)
    assert report.unique_pieces and not report.eager_calls, report.notes
    if "op by op" in str(report.notes) and not any(found):
        raise NotCompiled(report.notes)
    return found


class InFloat64(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        return tree_map_only(torch.Tensor, widened, function(*args, **(kwargs or {})))


def widened(tensor):
    return tensor.double() if tensor.is_floating_point() else tensor


def compare(chain, call, function, actual):
    """`actual` has the arguments as the compiled call left them, and then its results."""
    arguments, precise = chain.arguments(call), list(map(widened, chain.arguments(call)))
    expected = [*arguments, *function(*arguments)]
    with InFloat64():
        precise += function(*precise)
    if aliases(dict(enumerate(actual))) != aliases(dict(enumerate(expected))):
        yield "other tensors share memory"
    narrowest = max(numerics.tolerance(each.dtype) for each in chain.values(call))
    for name, mine, theirs, reference in zip(["v0", "v1", *chain.results], actual, expected, precise, strict=True):
        if (text := numerics.form_difference(mine, theirs)) is None and strides(mine) != strides(theirs):
            text = f"its strides are {mine.stride()}, and eager's are {theirs.stride()}"
        if text is None and (text := numerics.value_difference(mine, theirs)) and theirs.is_floating_point():
            floor = narrowest * max(float(theirs.abs().max()), 1) / 4
            text = None if numerics.is_within_noise(mine, theirs, [reference], floor) else text
        if text is not None:
            yield f"{name} of call {call}: {text}"


def strides(tensor):
    return [stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True) if size > 1]
