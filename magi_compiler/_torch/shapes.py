"""Reading the symbolic sizes of fake tensors without adding guards, and making fresh fake inputs for a compile."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import sympy
import torch
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.fx.experimental import symbolic_shapes
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv
from torch.utils._python_dispatch import is_traceable_wrapper_subclass
from torch.utils._sympy.functions import CeilToInt, FloorToInt, RoundToInt, TruncToInt
from torch.utils._sympy.printers import PythonPrinter

from magi_compiler._torch import distributed, loose_symbols, memory
from magi_compiler._torch.memory import storage_id as storage_id
from magi_compiler._torch.names import word_in

FLOAT_TENSOR = object()  # the example for a Python float that a piece takes as a 0-d float64 tensor
_PLACEMENT = word_in("torch.distributed.tensor._api", "_spec")  # of a DTensor
_UNKNOWN_SIZE = 1024  # what plans take a data-dependent size to be
ROUNDINGS = (CeilToInt, FloorToInt, RoundToInt, TruncToInt)
_LONG_EXPRESSION = 10  # in nodes. `int(size * 0.5)` has 5


def expression(size: Any) -> Any:
    """A sympy expression, or an int where the size is fixed."""
    if isinstance(size, int):
        return size
    return int(size.node.expr) if size.node.expr.is_Integer else size.node.expr


def as_symbol(value: Any) -> Any:
    is_symbol = isinstance(value, torch.SymInt) and value.node.is_symbolic() and value.node.expr.is_Symbol
    return value.node.expr if is_symbol else None


def _sorted_symbols(expr: Any) -> list[Any]:
    return [] if isinstance(expr, int) else sorted(expr.free_symbols, key=_text_of)


def _extents(example: Any) -> list[Any]:
    if isinstance(example, torch.Tensor):
        return [*example.shape, *example.stride(), *(e for inner in _inner(example).values() for e in _extents(inner))]
    return [example] if isinstance(example, torch.SymInt) else []


def _inner(tensor: Any) -> dict[str, Any]:
    names = tensor.__tensor_flatten__()[0] if is_traceable_wrapper_subclass(tensor) else []
    return {name: getattr(tensor, name) for name in names}


def sizes_of(example: Any) -> list[Any]:
    """A tensor's sizes as ints and SymPy expressions, which can be compared without adding a guard."""
    return list(map(expression, example.shape))


def traced_layout(tensor: torch.Tensor) -> tuple[list[int], list[int]]:
    """A fake tensor's sizes and strides in the call that is being traced. Reading them adds no guard."""
    return list(map(guess, tensor.shape)), list(map(guess, tensor.stride()))


def dim_order(example: Any) -> list[int]:
    """A tensor's dims from the outermost in memory to the innermost, at the traced sizes."""
    return memory.dim_order(*traced_layout(example))


def symbols_in(example: Any) -> list[Any]:
    return list(dict.fromkeys(s for extent in _extents(example) for s in _sorted_symbols(expression(extent))))


def terms_in(example: Any) -> list[torch.SymInt]:
    """The terms of the example's sizes and strides that a piece takes as symbols of its own.

    They are the symbols, and the ints that come of long float arithmetic on sizes, as when an image is scaled to fit a
    box. A compiler can learn nothing from such a formula, and takes minutes to simplify each index that holds it.
    """
    extents = [extent.node for extent in _extents(example) if isinstance(extent, torch.SymInt)]
    terms = {term: node.shape_env for node in extents for term in sorted(_terms(node.expr), key=_text_of)}
    return [shape_env.create_symintnode(term, hint=None) for term, shape_env in terms.items()]


@functools.lru_cache(maxsize=1024)
def _terms(expr: Any) -> frozenset[Any]:
    is_long = isinstance(expr, ROUNDINGS) and len(list(sympy.preorder_traversal(expr))) > _LONG_EXPRESSION
    if expr.is_Symbol or (is_long and not _has_unbacked_symbols(expr)):
        return frozenset([expr])
    return frozenset().union(*map(_terms, expr.args))


def depends_on_data(value: Any) -> bool:
    """Whether a size has unbacked symbols, even if an assertion has since tied it to a backed one."""
    if isinstance(value, tuple | list):
        return any(map(depends_on_data, value))
    return hasattr(value, "node") and _has_unbacked_symbols(value.node._expr)


@functools.lru_cache(maxsize=1024)  # each layer asks about the same few expressions
def _has_unbacked_symbols(expr: Any) -> bool:
    return bool(symbolic_shapes.free_unbacked_symbols(expr))


def is_plain_tensor(example: Any) -> bool:
    return type(example) is FakeTensor and example.layout is torch.strided and not example.is_nested


def real_object(example: Any) -> Any:
    """The process group or device mesh that a traced example value stands for, if any."""
    found = getattr(example, "real_obj", None) if type(example).__name__ == "FakeScriptObject" else example
    return found if distributed.is_group_or_mesh(found) else None


def can_be_input(example: Any) -> bool:
    if isinstance(example, torch.Tensor) and is_traceable_wrapper_subclass(example) and not example.is_nested:
        return all(map(can_be_input, _inner(example).values()))
    is_number = example is FLOAT_TENSOR or type(example) in (int, torch.SymInt)
    return is_number or is_plain_tensor(example) or real_object(example) is not None


def fake_mode_of(examples: Sequence[Any]) -> Any:
    return next((each.fake_mode for each in examples if isinstance(each, FakeTensor)), None) or FakeTensorMode()


def is_plainly_contiguous(tensor: torch.Tensor) -> bool:
    """Whether the tensor is contiguous at the traced call's sizes. Unlike `is_contiguous`, this adds no guard."""
    sizes, strides = traced_layout(tensor)
    return all(stride == math.prod(sizes[dim + 1 :]) for dim, stride in enumerate(strides) if sizes[dim] > 1)


def has_gaps(tensor: torch.Tensor) -> bool:
    """Whether the tensor's elements skip or repeat places in memory, at the sizes of the call that is being traced."""
    dims = sorted((stride, size) for size, stride in zip(*traced_layout(tensor), strict=True) if size > 1)
    return any(stride != math.prod(size for _, size in dims[:dim]) for dim, (stride, _) in enumerate(dims))


def is_broadcast(tensor: torch.Tensor) -> bool:
    return any(expression(stride) == 0 for stride in tensor.stride())


def has_own_history(tensor: torch.Tensor) -> bool:
    """Whether the tensor needs gradients, and autograd does not treat it as a view of another tensor."""
    return tensor.requires_grad and not memory.is_view(tensor)


def was_written(tensor: torch.Tensor) -> bool:
    return not tensor.is_inference() and tensor._version > 0


def subgraph_options(module: torch.fx.GraphModule) -> dict[str, Any]:
    """The options that a higher-order op keeps in its subgraph's meta, such as the policy of a selective checkpoint."""
    return {
        key: value for key, value in module.meta.items() if key in ("_checkpoint_context_fn", "nested_region_config")
    }


def python_template(expr: Any) -> tuple[str, list[Any]]:
    """Python source for the expression, with `{0}` for the math module and `{1}`, `{2}`, ... for its symbols."""
    symbols = _sorted_symbols(expr)
    fields = {symbol: sympy.Symbol(f"{{{index + 1}}}", **symbol.assumptions0) for index, symbol in enumerate(symbols)}
    return PythonPrinter().doprint(expr.xreplace(fields)).replace("math.", "{0}."), symbols


def _hint(symbol: Any) -> int | None:
    return None if depends_on_data(symbol) else symbol.node.hint  # type: ignore[no-any-return]


def guess(size: Any) -> int:
    """The value of a size in the call that is being traced."""
    if isinstance(size, int):
        return size
    expr, known = size.node.expr, size.node.shape_env.backed_var_to_val
    return int(expr.xreplace({each: known.get(each, sympy.Integer(_UNKNOWN_SIZE)) for each in expr.free_symbols}))


def formula(size: Any, symbols: Sequence[torch.SymInt]) -> str:
    """A size as Python source in t0, t1, ..., which stand for the symbols."""
    template, used = python_template(expression(size)) if not isinstance(expression(size), int) else (str(size), [])
    names = {symbol.node.expr: f"t{index}" for index, symbol in enumerate(symbols)}
    return template.format("math", *(names.get(symbol, _UNKNOWN_SIZE) for symbol in used))


def evaluate_formula(formula: str, symbols: Sequence[torch.SymInt]) -> int:
    sizes = {f"t{index}": guess(symbol) for index, symbol in enumerate(symbols)}
    return int(eval(formula, {"math": math, "torch": torch, **sizes}))


def _bounds(symbol: Any) -> Any:
    return symbol.node.shape_env.var_to_range[symbol.node.expr]


def _is_size(symbol: torch.SymInt) -> bool:
    return bool(_bounds(symbol).lower >= 2 if symbol.node.expr.is_Symbol else guess(symbol) >= 2)


def _looseness(symbol: torch.SymInt) -> loose_symbols.Kind | None:
    return loose_symbols.kind_of(symbol.node.shape_env, symbol.node.expr)


def _kind(symbol: torch.SymInt) -> str:
    if _hint(symbol) is None:
        return str(_bounds(symbol))
    return _looseness(symbol) or f"size={_is_size(symbol)}"


def _facts(symbols: Sequence[Any]) -> list[Any]:
    """The runtime assertions of the trace that mention only data-dependent sizes among `symbols`."""
    own = {symbol.node.expr for symbol in symbols}
    asserts = (symbol.node.shape_env.deferred_runtime_asserts.get(symbol.node.expr, ()) for symbol in symbols)
    return [each.expr for group in asserts for each in group if each.expr.free_symbols <= own]


@functools.lru_cache(maxsize=1024, typed=True)
def _text_of(expr: Any) -> str:
    """The expression as text. It is cached, since SymPy prints slowly and each layer's pieces have the same sizes."""
    return str(expr)


def describe_inputs(examples: Sequence[Any], symbols: Sequence[torch.SymInt]) -> list[str]:
    """Describe a piece's inputs as text: all that a compiler sees of them, except the symbols' present values."""
    terms = enumerate(symbol.node.expr for symbol in symbols)
    names = {term: sympy.Symbol(f"t{index}", **(term.assumptions0 or {"integer": True})) for index, term in terms}

    def extent(size: Any) -> str:
        expr = expression(size)
        return str(expr) if isinstance(expr, int) else _text_of(expr.xreplace(names))

    def describe(example: Any) -> str:
        if not can_be_input(example) or example is FLOAT_TENSOR:
            return type(example).__name__
        if not isinstance(example, torch.Tensor):
            return distributed.describe(real_object(example)) or extent(example)
        text = (
            f"{example.dtype} {example.device} {list(map(extent, example.shape))} {list(map(extent, example.stride()))}"
        )
        text += f" grad={example.requires_grad} conj={example.is_conj()} neg={example.is_neg()}"
        if inner := _inner(example):
            context = distributed.describe(getattr(example, _PLACEMENT, None)) or repr(example.__tensor_flatten__()[1])  # type: ignore[attr-defined]
            text += f" {type(example)} {context} { ({name: describe(each) for name, each in inner.items()}) }"
        return text

    return [*map(_kind, symbols), *map(describe, examples), *(str(fact.xreplace(names)) for fact in _facts(symbols))]


class Examples:
    """A piece's inputs, made again in a shape environment of their own.

    A compiler then knows nothing of the program around the piece, so all that it assumes shows up as a guard here.
    """

    def __init__(self, examples: Sequence[Any], symbols: Sequence[torch.SymInt]) -> None:
        self.shape_env = ShapeEnv(duck_shape=False)
        self.mode = FakeTensorMode(shape_env=self.shape_env, allow_non_fake_inputs=True)
        self._symbols = [self._symbol(index, symbol) for index, symbol in enumerate(symbols)]
        self._renamed = {old.node.expr: new.node.expr for old, new in zip(symbols, self._symbols, strict=True)}
        self._by_expression = {new.node.expr: new for new in self._symbols}
        for fact in _facts(symbols):
            self.shape_env.guard_or_defer_runtime_assert(fact.xreplace(self._renamed), "asserted by the program")
        with self.mode, torch.inference_mode(False), torch.enable_grad():
            self.values = [self._value(example) for example in examples]

    def _symbol(self, index: int, old: torch.SymInt) -> Any:
        from torch._dynamo.source import LocalSource

        if (hint := _hint(old)) is None:
            with self.shape_env.ignore_fresh_unbacked_symbols():
                new = self.shape_env.create_unbacked_symint()
            self.shape_env.constrain_symbol_range(new.node.expr, _bounds(old).lower, _bounds(old).upper)
            return new
        source = LocalSource(f"t{index}")
        if kind := _looseness(old):
            symbol = self.shape_env.create_symbol(hint, source, DimDynamic.DYNAMIC, do_not_specialize_zero_one=True)
            loose_symbols.loosen(self.shape_env, symbol, kind)
        else:
            create = self.shape_env.create_symbol if _is_size(old) else self.shape_env.create_unspecified_symbol
            symbol = create(hint, source, DimDynamic.DYNAMIC)
        return self.shape_env.create_symintnode(symbol, hint=hint, source=source)

    def _extent(self, size: Any) -> Any:
        expr = expression(size)
        if isinstance(expr, int):
            return expr
        expr = expr.xreplace(self._renamed)
        if expr not in self._by_expression:
            self._by_expression[expr] = self.shape_env.create_symintnode(expr, hint=None)
        return self._by_expression[expr]

    def _value(self, example: Any) -> Any:
        if example is FLOAT_TENSOR:
            return torch.empty((), dtype=torch.float64, device="cpu")
        if not isinstance(example, torch.Tensor):
            return self._extent(example) if real_object(example) is None else real_object(example)
        sizes, strides = [tuple(map(self._extent, extents)) for extents in (example.shape, example.stride())]
        if inner := _inner(example):
            subclass: Any = example
            parts = {name: self._value(each) for name, each in inner.items()}
            made = type(subclass).__tensor_unflatten__(parts, subclass.__tensor_flatten__()[1], sizes, strides)
        else:
            made = torch.empty_strided(sizes, strides, dtype=example.dtype, device=example.device)
            memory.with_flags(made, example.is_conj(), example.is_neg())
        made.requires_grad_(example.requires_grad)
        # Autograd allows a write to an intermediate value, but not to a leaf.
        return _NonLeaf.apply(made) if example.requires_grad and not example.is_leaf and was_written(example) else made

    def formula(self, size: Any) -> str:
        """A size as Python source in t0, t1, ..., for `evaluate_formula`."""
        return formula(size, self._symbols)

    def assumptions(self) -> str:
        """The guards that the compiler has added on the dynamic sizes, as a Python condition on t0, t1, ..."""
        backed = [symbol for symbol in self._symbols if _hint(symbol) is not None]
        loose_symbols.discharge_capacities(self.shape_env, self.values)
        guards = self.shape_env.get_pruned_guards(backed)
        return self.shape_env.produce_guards_expression(backed, guards=guards) or "True"


class _NonLeaf(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: torch.Tensor) -> torch.Tensor:
        return tensor.new_empty_strided(tensor.shape, tensor.stride()) if is_plain_tensor(tensor) else tensor.clone()


def hints(symbols: Sequence[torch.SymInt]) -> tuple[int | None, ...]:
    return tuple(map(_hint, symbols))


def assumptions_hold(assumptions: str, symbols: Sequence[torch.SymInt]) -> bool:
    values = [hint for hint in hints(symbols) if hint is not None]
    return _evaluate(assumptions, values)


def adopt_assumptions(assumptions: str, symbols: Sequence[torch.SymInt]) -> None:
    """Add the assumptions to the guards of the trace that the symbols belong to."""
    _evaluate(assumptions, [symbol for symbol in symbols if _hint(symbol) is not None])


def _evaluate(assumptions: str, values: Sequence[Any]) -> bool:
    scope = {**symbolic_shapes.SYMPY_INTERP, "L": {f"t{index}": value for index, value in enumerate(values)}}
    return bool(eval(assumptions, scope))
