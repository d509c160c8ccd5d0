"""Python that Dynamo imitates inexactly gives Python's own answer, in the graph or by a graph break.

A case is the body of a function, which is called with several sizes. Lines are separated by " ;; ".
"""

import random
import sys
import textwrap
import warnings
from itertools import product

import pytest
import torch

from magi_compiler import explain, magi_compile
from magi_compiler._torch import versions

SCOPE = """
import collections, contextlib, copy, dataclasses, enum, functools, math, random, types
import numpy as np, torch
from torch.nn import functional as F
from torch.utils._pytree import tree_leaves

@dataclasses.dataclass
class Options:
    steps: int = 1

class Shown:
    def __init__(self, n): self.n = n
    def __repr__(self): return f"Shown({self.n})"
    def read(self): return self.n

class Kind(enum.Enum):
    A = 1

class Counting:
    calls = 0

class Derived(Counting): pass

class Single(type):
    def __call__(kind): return OPTIONS
    def __setattr__(kind, name, value): super().__setattr__(name, value * 2)

class Settings(metaclass=Single):
    steps = 0

class Doubled(functools.partial):
    def __call__(self, x): return super().__call__(x) * 2

class Shifted(torch.autograd.Function):
    @classmethod
    def apply(kind, x): return super().apply(x) + 1
    @staticmethod
    def forward(context, x): return x * 2

class Doubling(collections.OrderedDict):
    def __setitem__(self, key, value): super().__setitem__(key, value * 2)

class Saved(Shown):
    def __getstate__(self): return {"n": 2}

class Passing(Doubling):
    def __init__(self, **items): super().__init__(**items)

class Fixed(property):
    def __get__(self, instance, kind): return 4
    def __set__(self, instance, value): instance.n = value * 2

class Two(staticmethod):
    def __get__(self, instance, kind): return lambda: 2

class Three(classmethod):
    def __get__(self, instance, kind): return lambda: 3

class Described:
    size, two, three = Fixed(lambda self: 1, lambda self, value: None), Two(lambda: 1), Three(lambda kind: 1)
    n = 0

class Child(Described):
    def two(self): return super().two()

class Sized:
    __len__ = Three(lambda kind: 1)

class Record(dict):
    def __init__(self, **items):
        super().__init__(**items)
        self.__dict__ = self

RECORD, DOUBLED, shifted = Record(n=1), Doubled(torch.neg), Shifted.apply
Pair = collections.namedtuple("Pair", "a b")
OPTIONS, SHOWN, COUNTING, LOG, SEEN, GENERATOR = Options(), Shown(1), Derived(), [], {8}, random.Random(3)
BIG, ALSO_BIG, ORDERED, FULL_SCALE = 1000, int("1000"), collections.OrderedDict(a=1), {np.uint8: 255, np.int16: 32767}
KEYS, VALUES, PROXY = ORDERED.keys(), ORDERED.values(), types.MappingProxyType(ORDERED)
FIELDS = types.MappingProxyType(vars(OPTIONS))
EMBEDDING = torch.nn.Embedding(21, 2)

options_of = functools.cache(lambda name, steps=1: Options(steps))
steps_of = functools.cache(lambda name: OPTIONS.steps)
table = functools.cache(lambda size: torch.arange(size) * math.pi)
logged = functools.cache(lambda name: LOG.append(name))
paths = functools.cache(lambda n: 1 if n < 2 else paths(n - 1) + paths(n - 2))

def factor(x):
    return torch.linalg.cholesky(x[2:3, None] * (len(x) - 5))

def tenth(x):
    return x[torch.tensor([10, 0])]

@contextlib.contextmanager
def forgiving():
    try:
        yield
    except RuntimeError:
        LOG.append("forgiven")

@contextlib.contextmanager
def tidy():
    try:
        yield
    finally:
        pass

def between_calls():
    OPTIONS.steps += 1
    SHOWN.n += 1
    options_of("decoder", steps=2).steps += 1
    table(2).add_(1)
"""

TRACED = {
    "an empty OrderedDict of a subclass": "len(Passing())",
    "an ordinary member beside a subclass of property": "Described().n",
    "a proxy of a dict that stays as it is": "value = len(PROXY) ;; FULL_SCALE[np.uint8] = 1",
    "reading an object that is its own dict": "RECORD.n + RECORD['n']",
    "the id of a tensor that is handed back": "id(total.float()) == id(total)",
    "a tag on an input that is handed back": "setattr(x.float(), 'tag', n) ;; value = getattr(x, 'tag', None)",
    "a share of a size": "math.ceil(len(x) * 0.1), int(len(x) * 0.7 + 0.3), int(len(x) * 0.3 * 2), len(x) * 0.1 > 3",
    "a regrouped factor": "(x[:2] * (len(x) * 0.1 * 3)).round(decimals=3), 1 if q * 0.1 * 3 > 0 else 0",
    "the least of two types": "min(len(x), 9.0), max(len(x), 9.0), min(q, 11), min(each for each in (n, 25.0, 22))",
    "a float as a length": "torch.arange(q).shape, x[: int(q)].shape",
    "a tensor's floor": "x[:2] / max(x.sum(), 1), max(x.sum(), x.max())",
    "sets of small ints": "list(set([3, 1, 2, 3])), [*{3, 1, 2}], tuple(frozenset((5, 2))), list({7, 2} | {0})",
    "sets in any order": "sorted({'b', 'a'}), max({30, 9}), any(k in ORDERED for k in {'a', 'z'}), len({'a'} | {'b'})",
    "plain texts": "f'{Kind.A} {x.dtype} {type(x)} {Pair(1, 2)} {[1, None]}' + str({'a': (1,)}), repr(SHOWN)",
    "texts of tensors": "f'{x.mean():.3f} {x.shape} {x[:2]} {[len(x)]}', str(x[:2])",
    "a text that is not shown": "text = f'{OPTIONS} {ORDERED}' ;; value = 1",
    "one object twice": "read, big = SHOWN.read, BIG ;; value = read is read, big is BIG, read is None, BIG is n * 0",
    "a class's own attribute": "Counting.calls += 1 ;; value = Counting.calls",
    "NumPy's classes as keys": "x[:2] / FULL_SCALE[np.int16]",
    "the leaves of a named tuple": "tree_leaves([x[:1], Pair(x[:1] + 1, x[:1] * 2)])",
    "a cached object": "options_of('decoder', steps=2).steps, options_of('a') is options_of('a')",
    "a write to a cached object": "options_of('own').steps += 1 ;; value = options_of('own').steps",
    "a cached value that is stale": "steps_of('a')",
    "a cached tensor": "table(2) * 1, table(4).add_(1) * 1",
    "a cached recursion": "paths(24)",
    "an unused index": "tenth(x) ;; value = 1",
    "an unused factorisation": "factor(x) ;; value = 1",
    "an unused one-hot": "F.one_hot(x.long(), 21) ;; value = 1",
    "an effect before a bad index": "LOG.append(len(x)) ;; value = tenth(x) ;; LOG.append('done')",
    "an unused embedding": "EMBEDDING(x.long()) ;; value = 1",
    "a handler of other errors": "try: value = factor(x) ;; except (KeyError, TypeError): value = 0",
    "a handler around safe ops": "try: value = (x[:2] @ x[:2]).exp() ;; except RuntimeError: value = 0",
    "a context that hides no error": "with tidy(), torch.no_grad(): value = factor(x)",
}
BREAKING = {
    "a share of a share": "x[: math.ceil(len(x) * 0.1 * 3)].shape",
    "a sum of shares": "x[: math.ceil(len(x) * 0.1 + len(x) * 0.2)].shape",
    "a branch on a share": "1 if len(x) * 0.1 * 3 > 9.0 else 0",
    "a floored float": "int(len(x) // 0.1)",
    "a share as a length": "torch.arange(len(x) * 0.1 * 3).shape",
    "a tensor or a number": "max(x.long().sum(), 200.5) * 2",
    "the greatest of many": "max(x, 0)",
    "a set of large ints": "[size for size in set([100, 8, 0, 64, -3])]",
    "a set of strings": "''.join({'q', 'r', 's', 't'})",
    "a set of listed strings": "list(set(['q', 'r', 's', 't']))",
    "a set as arguments": "(lambda *sizes: sizes)(*set([20, 9]))",
    "a set added to a list": "value = [] ;; value += set([20, 9])",
    "a set that lost a member": "sizes = set([8, 0, 1]) ;; sizes.remove(8) ;; value = list(sizes)",
    "the caller's set": "SEEN.add(1) ;; SEEN.add(16) ;; value = list(SEEN)",
    "additions to the caller's set": "SEEN.add(32) ;; SEEN.add(16) ;; SEEN.add(0) ;; value = 1",
    "a set as the result": "set([24, 16, 8, 0])",
    "the text of a dataclass": "str(OPTIONS)",
    "an interpolated dataclass": "'%s' % (OPTIONS,)",
    "a copy under %": "'%d %s' % (1, ORDERED.copy())",
    "an object under % in a try": "try: value = '%s' % SHOWN ;; except TypeError: value = 0",
    "a size under % in a try": "try: value = '%d %s' % (len(x), SHOWN) ;; except Exception: value = 0",
    "the text of a new object": "f'using {Options(3)}'",
    "the text of a changed object": "SHOWN.n += 5 ;; value = f'{SHOWN}'",
    "the text of a tensor before a write": "loss = x.mean() ;; value = f'{loss:.3f}' ;; loss += 1",
    "the text of a list before a write": "sizes = [len(x)] ;; value = f'{sizes}' ;; sizes.append(1)",
    "the text of a dict's copy": "str(ORDERED.copy())",
    "the text of a KeyError": "try: ORDERED['z'] ;; except KeyError as error: value = str(error)",
    "a shape for a legacy constructor": "torch.FloatTensor(x.shape).zero_().shape, torch.Tensor(x.size()).shape",
    "an array for a legacy constructor": "torch.Tensor(np.ones(2))",
    "tensors for a legacy constructor": "torch.FloatTensor([x[:1], x[1:2]])",
    "an integer tensor to fill with": "torch.full((2,), x.argmax())",
    "the base of a view": "x[1:]._base is x",
    "a tag on a tensor that is handed back": "y = x * 2 ;; y.tag = n ;; y += 1 ;; value = y.contiguous().tag",
    "an attribute that a tensor lacks": "try: value = total.missing ;; except AttributeError: value = n",
    "two bound methods": "SHOWN.read is SHOWN.read",
    "two large ints": "BIG is ALSO_BIG",
    "a class's attribute through an instance": "Counting.calls += 1 ;; value = COUNTING.calls",
    "a class's new attribute": "Counting.new = n ;; value = hasattr(Derived, 'new')",
    "a class's dict": "Counting.calls += 1 ;; value = vars(Counting)['calls']",
    "a generator of Python's": "GENERATOR.randint(1, 1000)",
    "a cached side effect": "logged('a')",
    "a cached object for each size": "options_of(len(x)).steps += 1 ;; value = options_of(len(x)).steps",
    "a write to a cached tensor": "table(len(x)).add_(1) ;; value = table(len(x)).sum()",
    "a singleton": "Settings().steps",
    "a write through a metaclass": "Settings.steps = n ;; value = Settings.steps",
    "a subclass of partial": "DOUBLED(total)",
    "a new subclass of partial": "Doubled(torch.neg)(total)",
    "a function's own apply": "Shifted.apply(total)",
    "a function's own apply, bound": "shifted(total)",
    "items given to an OrderedDict": "Doubling(a=total)['a']",
    "an OrderedDict's update": "items = Doubling() ;; items.update(a=total) ;; value = items['a']",
    "items that pass through super": "Passing(a=total)['a']",
    "an OrderedDict's method, unbound": "collections.OrderedDict.update(d := Doubling(), a=total) or d['a']",
    "an OrderedDict's copy": "items = Doubling() ;; items['a'] = total ;; value = items.copy()['a']",
    "an OrderedDict's union": "(Doubling() | {'a': total})['a']",
    "a subclass of property": "Described().size",
    "a write through a subclass of property": "thing = Described() ;; thing.size = n ;; value = thing.n",
    "a subclass of classmethod": "Described.three()",
    "a subclass of staticmethod": "Child().two()",
    "a special method in a subclass of classmethod": "len(Sized())",
    "a kept view of keys": "ORDERED[n] = 1 ;; value = len(KEYS)",
    "a kept view of values": "ORDERED['a'] += 1 ;; value = sum(VALUES)",
    "a kept proxy": "ORDERED[n] = 1 ;; value = len(PROXY)",
    "a kept proxy of attributes": "before = FIELDS['steps'] ;; OPTIONS.steps = n ;; value = before, FIELDS['steps']",
    "an attribute that is an item": "RECORD.n += 1 ;; value = RECORD['n']",
    "an item that is an attribute": "RECORD['n'] += 1 ;; value = RECORD.n",
    "a new object that is its own dict": "record = Record(n=1) ;; record.n = total ;; value = record['n']",
    "a copy with a state of its own": "copy.copy(Saved(1)).n",
    "an assertion": "assert x.sum() > 5 ;; value = 1",
    "an assertion on a number": "assert x.sum().item() > 5, 'small' ;; value = 1",
    "an effect before an error": "LOG.append(1) ;; value = factor(x)",
    "a failed factorisation": "try: value = factor(x) ;; except torch.linalg.LinAlgError: value = 0",
    "an error that is raised again": "try: value = tenth(x) ;; except IndexError as error: raise KeyError from error",
    "a bare except": "try: value = tenth(x) ;; except: value = 0",
    "a suppressed error": "value = 0 ;; with contextlib.suppress(IndexError): value = tenth(x)",
    "an error in a generator's context": "value = 0 ;; with forgiving(): value = factor(x)",
    "the greatest of none": "try: value = x[x > 5].max() ;; except RuntimeError: value = 0",
    "a count of zero": "try: value = 1 / (x > 5).sum().item() ;; except ZeroDivisionError: value = 0",
    "a size of zero": "try: value = 7 // (len(x) - 3) ;; except ArithmeticError: value = 0",
    "a negative root": "try: value = math.sqrt(len(x) - 5) ;; except ValueError: value = 0",
}
# The cases to try in an installed library too. Those of the second list are right there without a break.
IN_A_LIBRARY = [
    *("a cached value that is stale", "a cached tensor", "a cached side effect", "an unused index"),
    *("a set of large ints", "a set as the result", "a tensor or a number", "a size of zero"),
]
UNBROKEN_IN_A_LIBRARY = ["a set of listed strings", "an assertion", "an error that is raised again"]
# The cases that break, or do not, the other way round on these releases of torch.
OTHERWISE_ON = {
    (2, 11): ["a class's own attribute", "the id of a tensor that is handed back"],
    (2, 12): ["a class's own attribute", "the id of a tensor that is handed back"],
    (2, 16): ["texts of tensors", "the text of a dict's copy", "the text of a KeyError"],
}


def outcomes(file, wrap):
    """What each call returns or raises, and then the log."""
    scope, found = {"__name__": "case"}, []
    exec(compile(file.read_text(), file, "exec"), scope)
    target = wrap(scope["function"])
    random.seed(0)
    for rows in (20, 21, 30, 3):
        try:
            found.append(repr(target(torch.arange(rows * 1.0), rows, rows / 2)))
        except (RuntimeError, LookupError, AssertionError) as error:
            found.append(type(error))
        scope["between_calls"]()
    return [*found, scope["LOG"], list(scope["SEEN"])], target


@pytest.mark.parametrize(
    "name, folder",
    [*product([*TRACED, *BREAKING], ["own"]), *product([*IN_A_LIBRARY, *UNBROKEN_IN_A_LIBRARY], ["site-packages"])],
)
def test_a_case(name, folder, tmp_path):
    case = {**TRACED, **BREAKING}[name]
    body = textwrap.indent((case if "value " in case else f"value = {case}").replace(" ;; ", "\n"), "    ")
    source = f"{SCOPE}\ndef function(x, n, q):\n    total = x.sum()\n{body}\n    return total * 2, value\n"
    (file := tmp_path / folder / "case.py").parent.mkdir()
    file.write_text(source)  # or the code around a break could not be compiled
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*(has a graph break|dynamic|lru_cache)")
        found, compiled = outcomes(file, lambda function: magi_compile(function, dynamic_arg_dims={"x": 0}))
    assert found == outcomes(file, lambda function: function)[0]
    report = explain(compiled)
    has_break = (name in BREAKING) != (name in OTHERWISE_ON.get(versions.release(), ()))
    has_break |= name == "sets in any order" and sys.version_info >= (3, 14)  # which turns `any(...)` into a loop
    has_break &= folder == "own" or name not in UNBROKEN_IN_A_LIBRARY
    assert report.unique_pieces > 0 and bool(report.breaks) == has_break, report.breaks
