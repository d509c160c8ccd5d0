"""Fingerprints of untraced code: what must differ, what must not, and what cannot be described."""

import re
import sys
import types

import pytest
import torch
from support import close, compiled_only, gradients, unstored
from torch import Tensor, nn

from magi_compiler import magi_compile, magi_register_custom_op, register_pass, unregister_pass
from magi_compiler.fingerprint import behaviour as behaviour_module
from magi_compiler.fingerprint.behaviour import behaviour
from magi_compiler.fingerprint.identity import describe

X = torch.tensor([-1.0, 0.5, 2.0, 3.0])
IMPORTS = """\
import abc, argparse, collections, contextvars, dataclasses, enum, fractions, functools, logging, math, operator, os
import pathlib, re, threading, types, numpy, torch
from torch import Tensor, nn
from torch.nn import functional as F
"""


def version(text, number):
    """`«first¦second»` marks what an edit changes."""
    return re.sub("«(.*?)¦(.*?)»", rf"\{number}", text, flags=re.DOTALL)


def both(text):
    """The `f` of each version. A text that defines none is an expression, which `f` reads as a global."""
    text = text if "def f(" in text else f"value = {text}\ndef f(): return value"
    found = []
    for number in (1, 2):
        exec(compile(IMPORTS + version(text, number), f"/{number}/model.py", "exec"), scope := {"__name__": "model"})
        found.append(scope["f"])
    return found


DIFFER = [
    "«1¦1.0»",
    "«0.0¦-0.0»",
    "{«'a': len, 'b': abs¦'b': abs, 'a': len»}",
    "{«torch.sin¦torch.cos», len}",
    "[[len], «[abs], []¦[], [abs]»]",
    "[a := [len], b := [abs], «a¦b»]",
    "[[[[[[[[len, «1¦2»]]]]]]]]",
    "collections.deque([«1¦2»])",
    "collections.deque([1], maxlen=«1¦2»)",
    "collections.defaultdict(«int¦float»)",
    "types.MappingProxyType({'k': «1¦2»})",
    "torch.full((4,), «2.0¦3.0»)",
    "torch.zeros(4, dtype=torch.«int32¦float32»)",
    "torch.arange(4.0).bfloat16()[«::2¦1::2»]",
    "torch.tensor([1j])«¦.conj()»",
    "nn.LeakyReLU(«0.1¦0.2»)",
    "(torch.manual_seed(«1¦2»), nn.Linear(2, 2))[1]",
    "torch.Generator().manual_seed(«1¦2»)",
    "numpy.arange(5000) * «1¦2»",
    "numpy.float32(«1¦2»)",
    "numpy.«sin¦cos»",
    "fractions.Fraction(1, «2¦3»)",
    "pathlib.Path('«a¦b»')",
    "re.compile('«a¦b»')",
    "operator.itemgetter(«0¦1»)",
    "bytearray(b'«a¦b»')",
    "«math¦torch».sin",
    "Tensor.«sin¦cos»",
    "F.«max_pool2d¦adaptive_max_pool2d»",
    "torch.full((1,), «2¦3»).mul",
    "{'k': «1¦2»}.get",
    "functools.partial(F.softmax, dim=«0¦1»)",
    "functools.cache(lambda: «1¦2»)",
    "functools.singledispatch(lambda x: «1¦2»)",
    "g = functools.singledispatch(len)\ng.register(int, lambda x: «1¦2»)\ndef f(): return g(1)",
    "class P(functools.partial):\n def __call__(self): return «1¦2»\np = P(len)\ndef f(): return p()",
    "class P(property):\n def __get__(self, *_): return «1¦2»\nclass A:\n k = P()\ndef f(): return A().k",
    "class M(type):\n def __call__(cls): return «1¦2»\nclass A(metaclass=M): pass\ndef f(): return A()",
    "torch.«no_grad¦enable_grad»()(lambda: 1)",
    "torch.autocast('cpu', enabled=«True¦False»)(lambda: 1)",
    "enum.Enum('Mode', {'A': «1¦2»}).A",
    "contextvars.ContextVar('v', default=«1¦2»)",
    "args = argparse.Namespace(k=«1¦2»)\ndef f(): return args.k",
    "args = argparse.Namespace(k=«1¦2»)\ndef f(): return dict(**vars(args))",
    "class A:\n __slots__ = ('k',)\na = A(); a.k = «1¦2»\ndef f(): return a.k",
    "class A:\n @classmethod\n def __torch_dispatch__(cls): return «1¦2»\ndef f(): return A",
    "class A(nn.«ReLU¦Tanh»): pass\ndef f(): return A()",
    "local = threading.local(); local.k = «1¦2»\ndef f(): return local.k",
    "def f(): return f.k\nf.k = «1¦2»",
    "def f(k=torch.«sin¦cos»): return k",
    "m = types.ModuleType('m'); m.k = «1¦2»\ndef g(m): return m.k\ndef f(): return g(m)",
    "m = types.ModuleType('m'); m.k = «1¦2»\ndef f(): return getattr(m, 'k')",
    "m = types.ModuleType('m'); m.sin_backward = lambda: «1¦2»\ndef f(k): return getattr(m, f'{k}_backward')",
    "m = types.ModuleType('m'); m.k = «1¦2»\ndef f(name): return vars(m)[name.lower()]",
    "m = types.ModuleType('m'); m.__getattr__ = lambda name: «1¦2»\ndef f(): return m.k",
]
AGREE = [
    "«¦\n# a comment\n»def f(): return 1",
    "unused = «1¦2»\ndef f(x): return x.unused",
    "{«torch.sin, torch.cos¦torch.cos, torch.sin»}",
    "torch.«ones(4)¦ones(9)[:4]»",
    "object()",
    "threading.Lock()",
    "logging.getLogger('model')",
    "nn.ReLU()",
    "numpy.linalg.norm",
    "args = argparse.Namespace(k=1, seed=«1¦2»)\ndef f(): return args.k",
    "m = types.ModuleType('m'); m.k = 1; m.unused = «1¦2»\ndef f(): return m.k",
    "import copy\nclass A: pass\n«¦copy.copy(A())»\ndef f(): return A",
    "@dataclasses.dataclass\nclass A:\n k: list = dataclasses.field(default_factory=list)\ndef f(): return A()",
    "g = torch.autocast('cpu')(lambda: 1)\n«¦g()»\ndef f(): return g()",
    "g = functools.cache(lambda: 1)\n«¦g()»\ndef f(): return g()",
    "def f(path): open(path, 'w')",
]
CANNOT_BE_DESCRIBED = {
    "(n for n in [1])": "the state of a generator",
    "memoryview(b'a')": "the state of a memoryview",
    "torch.ones(2).to_sparse()": "not dense",
    "torch.zeros(1).expand(2**25)": "more than 64 MiB",
    "def f(): return open('k').read()": "open()",
    "def f(): return pathlib.Path('k').read_text()": "read_text()",
    "def f(name): return globals()[name]": "globals()",
    "import sys\ndef f(name): return getattr(sys.modules[__name__], name)": "sys.modules",
}


@pytest.mark.parametrize("text", DIFFER)
def test_these_differ(text):
    one, other = map(behaviour, both(text))
    assert one != other and one.gap is other.gap is None
    assert behaviour(both(text)[0]) == one


@pytest.mark.parametrize("text", AGREE)
def test_these_agree(text):
    one, other = map(behaviour, both(text))
    assert one == other and one.gap is None


@pytest.mark.parametrize("text", CANNOT_BE_DESCRIBED)
def test_these_equal_only_themselves(text):
    one, other = both(text)
    assert CANNOT_BE_DESCRIBED[text] in behaviour(one).gap
    assert behaviour(one) == behaviour(one) != behaviour(other)


def test_too_much_cannot_be_described(monkeypatch):
    monkeypatch.setattr(behaviour_module, "MAX_OBJECTS", 10)
    assert "more than 10 objects" in behaviour([object() for _ in range(20)]).gap


@pytest.mark.parametrize(
    "source",
    [
        "def get(name): return os.getenv(name)\ndef f(): return get('LEAKY_SLOPE')",
        "NAMES = ('BIAS', 'LEAKY_SLOPE')\ndef f(): return [os.getenv(name) for name in NAMES]",
        "NAMES = {'slope': ['LEAKY_SLOPE']}\ndef f(): return os.environ.get(NAMES['slope'][0])",
        "def f(option='slope'): return os.getenv(f'LEAKY_{option.upper()}')",
    ],
    ids=["argument", "tuple", "dict", "prefix"],
)
def test_the_environment_variables_that_code_names(monkeypatch, source):
    function = both(source)[0]
    before = behaviour(function)
    monkeypatch.setenv("UNRELATED", "1")
    assert behaviour(function) == before
    monkeypatch.setenv("LEAKY_SLOPE", "1")
    assert behaviour(function) != before


def test_an_import_inside_a_function(monkeypatch):
    function, helper = both("def f():\n from helper import slope\n return slope")[0], types.ModuleType("helper")
    monkeypatch.setitem(sys.modules, "helper", helper)
    helper.slope = 1
    before = behaviour(function)
    helper.unused = 1
    assert behaviour(function) == before
    helper.slope = 2
    assert behaviour(function) != before


def test_a_librarys_cache_does_not_count_but_its_tables_do():
    source = "seen, table = {}, {}\ndef look(k): return table[k]\ndef f(k): return seen.setdefault(k, look(k))"
    exec(compile(source, "/site-packages/library.py", "exec"), scope := {})
    before = behaviour(scope["f"])
    scope["seen"][1] = 1
    assert behaviour(scope["f"]) == before
    scope["table"][1] = 1
    assert behaviour(scope["f"]) != before


def test_another_library_counts_by_its_code_and_constants():
    def caller(gain):
        source = f"state, GAIN = iter(()), {gain}\ndef scale(x): return next(state, x) * GAIN"
        exec(compile(source, "/site-packages/library.py", "exec"), scope := {"__name__": "library"})
        scale = scope["scale"]
        return behaviour(lambda x: scale(x))

    assert caller(1) == caller(1) != caller(2) and caller(1).gap is None


def test_functions_with_one_code_are_described_apart():
    assert describe(nn.functional.max_pool2d) != describe(nn.functional.adaptive_max_pool2d)


@unstored
def test_what_a_backward_hides_keeps_only_training_from_the_cache(cache):
    slopes = memoryview(b"\x02")

    @magi_register_custom_op("fingerprints::opaque", backward_fn=lambda ctx, grad: grad * slopes[0])
    def opaque(x: Tensor) -> Tensor:
        return x.clone()

    class Model(nn.Linear):
        def forward(self, x):
            return opaque(super().forward(x))

    model = magi_compile(Model(4, 4))
    gradients(model, X)
    assert "the backward of fingerprints::opaque reads the state of a memoryview" in compiled_only(model).notes[0]
    assert not [*cache.rglob("*.program"), *cache.rglob("*.piece")]
    with torch.no_grad():
        model(X)
    assert list(cache.rglob("*.program")) and list(cache.rglob("*.piece"))


@unstored
def test_what_a_pass_hides_keeps_its_results_from_the_cache(cache):
    hidden = memoryview(b"a")
    register_pass(lambda module: hidden[0], name="opaque")
    try:
        close((fn := magi_compile(lambda x: x * 2 + 1))(X), X * 2 + 1)
    finally:
        unregister_pass("opaque")
    assert "the pass opaque reads" in compiled_only(fn).notes[0]
    assert not [*cache.rglob("*.program"), *cache.rglob("*.piece")]


OP = """
@magi_register_custom_op(__name__ + "::op", backward_fn=backward)
def op(x: Tensor) -> Tensor: return x.clone()
def f(x): return op(x) + 1
"""
EDITS = {
    "dataclass_default": """
@dataclasses.dataclass
class Options:
    scale: float = «2.0¦3.0»
    names: list = dataclasses.field(default_factory=list)
def f(x): return x * Options().scale""",
    "backward_tensor": "SLOPE = torch.full((4,), «2.0¦3.0»)\ndef backward(ctx, g): return g * SLOPE" + OP,
    "backward_import": "def backward(ctx, g):\n    from helper import slope\n    return slope(g)" + OP,
    "subclass": """
class Scaled(Tensor):
    def __new__(cls, inner): return Tensor._make_wrapper_subclass(cls, inner.shape, dtype=inner.dtype)
    def __init__(self, inner): self.inner = inner
    def __repr__(self): return "Scaled"
    def __tensor_flatten__(self): return ["inner"], None
    @staticmethod
    def __tensor_unflatten__(parts, *_): return Scaled(parts["inner"])
    __torch_function__ = torch._C._disabled_torch_function_impl
    @classmethod
    def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
        if op is torch.ops.aten.detach.default: return Scaled(args[0].inner)
        return op(*[each.inner * GAIN if isinstance(each, Scaled) else each for each in args], **(kwargs or {}))
GAIN, weight = «2¦3», Scaled(torch.ones(4))
def f(x): return x.detach() * weight + 1""",
    "sentinel": "A, B = object(), object()\nmode = «A¦B»\ndef f(x): return x + (mode is A)",
    "registered": """
class Base(abc.ABC): pass
class Thing: pass
«pass¦Base.register(Thing)»
thing = Thing()
def f(x): return x + isinstance(thing, Base)""",
    "set_order": "names = {«0, 8¦8, 0»}\ndef f(x): return torch.stack([x * n for n in names])",
}
DRIVER = """
    import importlib
    def observe(f):
        x = torch.tensor([-1.0, 0.5, 2.0, 3.0], requires_grad=True)
        y = f(x)
        return torch.cat([y.flatten(), *(torch.autograd.grad(y.sum(), x) if y.requires_grad else ())])
    counts = {}
    for name in sys.argv[1:]:
        f = importlib.import_module("case_" + name).f
        same(observe(fn := magi_compile(f, model_tag=name)), observe(f))
        counts[name] = [explain(fn).traces, explain(fn).piece_compiles]
    emit(fn, counts=counts)
"""


@pytest.mark.parametrize("backend", ["eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_a_restart_notices_an_edit_and_hits_without_one(project, backend):
    def run(number):
        for name, text in EDITS.items():
            project.write(f"case_{name}.py", IMPORTS + version(text, number))
        project.write("helper.py", version("def slope(g): return g * «2¦3»", number))
        return project.run("main.py", *EDITS, MAGI_COMPILE_BACKEND=backend)["counts"]

    project.write("main.py", DRIVER)
    run(1)
    assert {name: traces for name, (traces, _) in run(2).items()} == dict.fromkeys(EDITS, 1)
    assert run(2) == dict.fromkeys(EDITS, [0, 0])
