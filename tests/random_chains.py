"""Random chains of ops, as Python source, on tensors of ragged sizes, odd layouts and many dtypes.

A chain is grown one statement at a time, and a statement is kept only if eager can run it at both of the chain's sizes.
A value is exact if compiled code must give its very bits. Only exact values may lead to a comparison, an integer or an
index, since a last bit would decide the result there.
"""

import random
from dataclasses import dataclass, field

import torch
import torch.nn.functional as F

DTYPES = ["float32"] * 5 + ["bfloat16"] * 3 + ["int64", "int32", "int32", "uint8", "int8", "bool", "float64", "int16"]
SIZES = [1, 2, 3, 4, 5, 7, 8, 9, 15, 16, 17, 19, 31, 32, 33, 35, 48, 67]
MOST_ELEMENTS, LARGEST_VALUE = 40_000, 1000

# In a template, a and b are tensors, d and e are dims of a, k is 1 to 3, and t is a dtype.
MOVES = [
    *("{a}.transpose({d}, {e})", "{a}.movedim({d}, -1)", "{a}.flatten()", "{a}.flatten(-2)", "{a}.unsqueeze({d})"),
    *("{a}.select({d}, -1)", "{a}[..., {k}:]", "{a}[..., ::2]", "{a}[:-1]", "{a}[1::{k}]", "{a}.diagonal(0, {d}, {e})"),
    *("{a}.flip({d})", "{a}.roll({k}, {d})", "{a}.repeat_interleave(2, {d})", "{a}.tile(2)", "{a}.tril()"),
    *("{a}.clone()", "{a}.contiguous()", "{a}.reshape({a}.shape[::-1])", "{a}.unfold({d}, 2, {k})"),
    *("{a}.chunk(2, {d})[-1]", "{a}.expand(2, *{a}.shape)", "{a}.index_select({d}, indices({a}, {d}))"),
    *("{a}[indices({a}, 0)]", "torch.cat([{a}, {b}], {d})", "torch.cat([{a}, {a}.flip({e})], {d})"),
    *("torch.stack([{a}, {b}], {d})", "F.pad({a}, ({k}, 2))", "F.pad({a}, (0, 0, 1, 17), value=1)"),
    *("F.pad({a}, (1, {k}), 'reflect')", "{a}.select_scatter({a}.select({d}, 0), {d}, -1)"),
    "{a}.slice_scatter({b}[1:], 0, 0, -1)",
]
ARITHMETIC = [
    *("{a} + {b}", "{a} - {b}", "{a} * {b}", "{a} + {b}", "{a} * {k}", "{a} - {k}", "-{a}", "{a}.abs()", "{a}.relu()"),
    *("{a}.clamp(1, 5)", "torch.maximum({a}, {b})", "{a} + {a}.shape[{d}]", "{a} + torch.arange({a}.shape[-1])"),
    *("{a}.amax({d})", "{a}.amin({d}, keepdim=True)", "{a}.max()", "{a} - {a}.amax({d}, keepdim=True)"),
    *("{a} + {a}.transpose({d}, {e})", "F.max_pool2d({a}, 3, 2, 1)", "{a}.cummax({d})[0]", "{a} / 5.3"),
]
DECISIONS = [
    *("{a}.to(torch.{t})", "{a}.to(torch.{t})", "{a} > {b}", "{a} == {a}.amax({d}, keepdim=True)", "{a}.argmax({d})"),
    *("{a}.min({d})[1]", "{a}.argmin()", "torch.where({a} > 1, {a}, {b})", "{a}.masked_fill({b} < 1, {k})"),
    *("{a} // {k}", "{a} % 3", "{a}.div({b}.abs() % 5 + 1, rounding_mode='trunc')", "{a}.floor()", "{a}.sign()"),
    *("{a} & {b}", "{a} ^ {b}", "~{a}", "{a} * 1 >> 1", "{a} * 1 << {k}", "{a}.any({d})", "({a} != 0).all({d})"),
    *("{a}.gather({d}, {b}.long().remainder({a}.shape[{d}]))", "{a}.sort({d})[0]"),
]
# These are exact only for integers.
SUMS = [
    *("{a}.sum({d})", "{a}.sum({d}, keepdim=True)", "{a}.sum(({d}, {e}))", "{a}.sum()", "{a}.cumsum({d})"),
    *("{a}.mean({d})", "{a} - {a}.mean({d}, keepdim=True)", "{a}.var({d}, correction=0)", "{a}.softmax({d})"),
    *("{a}.log_softmax({d})", "{a}.logsumexp({d})", "{a} @ {b}.mT", "({a} * {b}).sum({d})"),
    *("F.layer_norm({a}, {a}.shape[-1:], eps=0.1)", "F.avg_pool2d({a}, 3, 2, 1, ceil_mode=True)"),
    *("{a}.index_add({d}, indices({a}, {d}) // 2, {b})", "F.interpolate({a}, scale_factor=2.0)"),
    *("{a}.tanh()", "{a}.sigmoid()", "{a}.erf()", "F.gelu({a})", "F.softplus({a})", "({a}.abs() + 1).sqrt()"),
]
WRITES = [
    *("{a}.add_({b})", "{a}.mul_({k})", "{a}.zero_()", "{a}.copy_({b}.clone())", "{a}.clamp_(0, 4)", "{a}.neg_()"),
    *("{a}.copy_({a}.flip({d}))", "{a}[1:] = {a}[:-1].clone()", "{a}[..., ::2] = {k}", "{a}[..., -1] += 1"),
    *("{a}[0] = {b}[-1].clone()", "{a}[indices({a}, 0)] = {b}.clone()", "{a}[indices({a}, 0)[:2]] = {k}"),
    *("{a}.index_copy_({d}, indices({a}, {d}), {b}.clone())", "{a}.diagonal(0, {d}, {e}).fill_({k})"),
    "{a}.copy_({a}.transpose({d}, {e}).clone())",
]
KINDS = [MOVES] * 3 + [ARITHMETIC] * 2 + [DECISIONS, SUMS, SUMS, WRITES, WRITES]


def indices(tensor, dim):
    """Each position along the dim, in reverse."""
    return torch.arange(tensor.shape[dim] - 1, -1, -1)


SCOPE = {"torch": torch, "F": F, "indices": indices}


@dataclass
class Chain:
    """`v0` and `v1` are its arguments, and statement number n makes `v{n + 2}` unless it is a write."""

    seed: str
    layouts: list  # each argument's dtype, the order of its dims in memory, and the step between its elements
    shapes: list  # one for each call
    statements: list = field(default_factory=list)
    results: list = field(default_factory=list)
    inexact: set = field(default_factory=set)  # the names of the values that may differ by rounding

    def source(self, name="chain"):
        lines = [*self.statements, f"return {', '.join(self.results)},"]
        return f"def {name}(v0, v1):\n" + "".join(f"    {line}\n" for line in lines)

    def arguments(self, call):
        generator, made = torch.Generator().manual_seed(random.Random(self.seed).getrandbits(32)), []
        for dtype, order, step in self.layouts:
            shape, dtype = self.shapes[call], getattr(torch, dtype)
            values = torch.randint(-40, 41, shape, generator=generator)
            values = values / 8 if dtype.is_floating_point else values > 0 if dtype is torch.bool else values % 60 + 3
            whole = torch.empty_permuted((*shape, step), (*order, len(order)), dtype=dtype).zero_()
            made.append(whole[..., 0].copy_(values))
        return made

    def values(self, call):
        """All the tensors that eager makes on the way."""
        return list(_run(self, self.statements, call).values())

    def __str__(self):
        return f"{self.shapes} {self.layouts}: {'; '.join(self.statements)}; return {', '.join(self.results)}"


def chain_from(seed, rows):
    """`rows` has the size of the chain's dynamic dim in each call, or is empty if it has none."""
    chooser = random.Random(seed)
    while True:
        sizes = chooser.choices(SIZES, k=chooser.choice([1, 2, 2, 2, 3, 3, 4]))
        if chooser.random() < 0.3:
            sizes[-1] = sizes[0]
        dynamic = chooser.sample(range(len(sizes)), min(len(sizes), chooser.choice([1, 1, 2])))
        shapes = [tuple(row if dim in dynamic else size for dim, size in enumerate(sizes)) for row in rows] or [
            tuple(sizes)
        ]
        if all(torch.Size(shape).numel() < MOST_ELEMENTS / 4 for shape in shapes):
            break
    dtype, dims = chooser.choice(DTYPES), list(range(len(sizes)))
    layouts = [
        (each, chooser.choice([dims, chooser.sample(dims, len(dims))]), chooser.choice([1, 1, 1, 1, 3]))
        for each in (dtype, chooser.choice([dtype, dtype, chooser.choice(DTYPES)]))
    ]
    chain, names, length = Chain(seed, layouts, shapes), ["v0", "v1"], chooser.randint(3, 7)
    for _ in range(200):
        if len(chain.statements) < length:
            _try_a_statement(chain, names, chooser)
    chain.results = sorted({names[-1], chooser.choice(names)})
    return chain


def _run(chain, statements, call):
    scope = {**SCOPE, **dict(zip(("v0", "v1"), chain.arguments(call), strict=True))}
    exec("\n".join(statements), scope)
    return {name: value for name, value in scope.items() if isinstance(value, torch.Tensor)}


def _try_a_statement(chain, names, chooser):
    kind, before = chooser.choice(KINDS), _run(chain, chain.statements, 0)
    template = chooser.choice(kind)
    a, b = (
        names[-1] if chooser.random() < (0.4 if kind is WRITES else 0.85) else chooser.choice(names),
        chooser.choice(names),
    )
    d, e = (chooser.randrange(max(before[a].dim(), 1)) for _ in range(2))
    text = template.format(a=a, b=b, d=d, e=e, k=chooser.randint(1, 3), t=chooser.choice(DTYPES))
    name = a if kind is WRITES else f"v{len(chain.statements) + 2}"
    statement = text if kind is WRITES else f"{name} = {text}"
    operands = {a, b} if "{b}" in template else {a}
    is_inexact = bool(operands & chain.inexact)
    shares = [each for each in names if _address(before[each]) == _address(before[a])]
    if kind is WRITES and (_overlaps_itself(before[a]) or ("{b})" in template and b in shares)):
        return  # eager leaves the result open
    try:
        after = [_run(chain, [*chain.statements, statement], call) for call in range(len(chain.shapes))]
    except (RuntimeError, IndexError, TypeError, ValueError, AssertionError):
        return
    if not all(_is_moderate(each[name]) for each in after):
        return
    is_float = after[0][name].is_floating_point()
    if is_inexact and (kind is DECISIONS or not is_float):
        return
    if is_inexact or (kind is SUMS and is_float):
        chain.inexact.update(shares if kind is WRITES else [name])
    chain.statements.append(statement)
    if kind is not WRITES:
        names.append(name)


def _address(tensor):
    return tensor.untyped_storage().data_ptr()


def _overlaps_itself(tensor):
    places = torch.arange(tensor.untyped_storage().nbytes()).as_strided(tensor.shape, tensor.stride())
    return places.unique().numel() < tensor.numel()


def _is_moderate(tensor):
    is_small = not tensor.is_floating_point() or bool((tensor.abs() < LARGEST_VALUE).all())
    return 0 < tensor.numel() < MOST_ELEMENTS and tensor.dim() < 6 and is_small
