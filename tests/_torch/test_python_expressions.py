"""Python's own operations give Python's answer on dynamic sizes, changing numbers and tensors."""

import operator
import warnings

import numpy as np
import pytest
import torch
from support import compiled_only

from magi_compiler import explain, magi_compile


class Named:
    def __init__(self, name):
        self.name = name

    def __eq__(self, other):
        return self.name == getattr(other, "name", other)

    def __hash__(self):
        return hash(self.name)

    def read(self):
        return self.name


THREE, FOUR = Named(3), Named(4)


TRACED = [
    "3 in x.shape, 3 not in x.size(), 3.0 in [len(x) * 1.0], 3 in [n, 9]",
    "(3, 2) in [(1, 1), (len(x), 2)], (3, 2) in [x.shape]",
    "len(x) in (3, 7), 1 in [len(x) > 3]",
    "'a' in [Named('b'), Named('a')]",
    "None in (x, y), None in (x, None), 'a' in [x, len(x), print]",
    "(len(x) > 3) is True, (n > 3) is not False, True is (q > 2)",
    "(len(x) > 3) is (n > 4), operator.is_(n > 3, False)",
    "(len(x) > 3) == 1, (n > 3) != 0",
    "len(x).__class__ is int, q.__class__ is float",
    "round(len(x) * 5, -1), round(n * 5, ndigits=-1)",
    "len(x) // 2 // -2, (n + 2) // 2 // (2 - n)",
    "f'{len(x):04}', f'{n}', f'{q}', f'{q:.2f}' == '1.50'",
    "format(q, '.2f'), format(len(x), '04'), format('a{}', '>5'), format(n)",
]
MAY_BREAK = [
    "x in [x]",
    "y in [y + 1, y]",
    "y in (0, 1)",
    "1 in [y]",
    "3 in {'rows': len(x)}.values()",
    "f'{tuple(x.shape)}' == '(3, 2)'",
    "'3' in ['{}'.format(len(x))]",
    "{'(3, 2)': 1}.get(f'{tuple(x.shape)}')",
    "len({f'{x.shape}', f'{x.shape}'})",
    "{THREE: 1}.get(Named(3))",
    "3 in {THREE}",
    "len(x) == THREE, THREE != n, n in [THREE], THREE in x.shape",
    "THREE.read == FOUR.read, THREE.read != FOUR.read, THREE.read == THREE.read",
    "{3: 1}.get(ARRAY[0])",
]


@pytest.mark.parametrize("expression", TRACED + MAY_BREAK)
def test_an_expression(expression, tmp_path):
    scope = {"Named": Named, "THREE": THREE, "FOUR": FOUR, "ARRAY": np.array([3]), "operator": operator}
    source = f"def function(x, y, n, q):\n    value = ({expression})\n    return x * 2, value\n"
    (file := tmp_path / "expression.py").write_text(source)  # or the code around a break could not be compiled
    exec(compile(source, file, "exec"), scope)
    compiled = magi_compile(scope["function"], dynamic_arg_dims={"x": 0})
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*(has a graph break|dynamic)")
        for rows in (4, 5, 3):
            arguments = torch.ones(rows, 2), torch.tensor(rows % 3), rows, rows / 2
            assert repr(compiled(*arguments)) == repr(scope["function"](*arguments))
    assert not compiled_only(compiled).breaks or expression in MAY_BREAK


def test_what_no_size_can_change_takes_no_trace(inductor):
    def function(x):
        is_long = len(x) > 3
        assert x.ndim == 2, f"{len(x)} rows of {x.shape}"
        return x + (is_long is None) + (0 in x.shape) + (None in x.shape)

    compiled = magi_compile(function, dynamic_arg_dims={"x": 0})
    for rows in (2, 5):
        assert torch.equal(compiled(torch.ones(rows, 2)), torch.ones(rows, 2))
    assert explain(compiled).traces == 1


def test_a_tensor_is_unequal_to_a_string_in_one_graph():
    def function(x, slots):
        return [x + (slot == "empty") + 2 * ("empty" != slot) for slot in slots]

    compiled, x = magi_compile(function), torch.zeros(2)
    for slots in ([x + 1, "empty"], ["empty", x + 1]):
        torch.testing.assert_close(compiled(x, slots), function(x, slots))
    assert not compiled_only(compiled).breaks
