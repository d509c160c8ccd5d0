"""`magi_register_custom_op`, which registers a Python function as a torch custom op."""

import inspect
import itertools
import keyword
import re
import sys
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from magi_compiler._torch import library
from magi_compiler.errors import OpError
from magi_compiler.ops.outputs import LikeInputs
from magi_compiler.ops.signature import OpSignature
from magi_compiler.recompute import repeats
from magi_compiler.signatures import signature_of

Function = Callable[..., Any]


class CustomOp(library.CustomOpDef):
    """A custom op as `torch.library.custom_op` defines one, extended with the options of `magi_register_custom_op`."""

    def __init__(
        self, signature: OpSignature, schema: str, fn: Function, like: LikeInputs | None, declaration: dict[str, Any]
    ) -> None:
        namespace, name = signature.op_name.split("::")
        super().__init__(namespace, name, schema, fn)
        self.declaration = declaration
        self.function = fn
        self._python_signature = signature
        self._like = like
        self.kernels: dict[str | None, Function] = {}  # by device type, without the check of their outputs
        self.__name__, self.__doc__, self.__signature__ = name, fn.__doc__, signature.signature
        if like is not None:
            super().register_fake(like.fake)
        self.register_kernel(None, fn)

    def register_kernel(self, device_types: Any, fn: Function | None = None, /) -> Any:
        if fn is None:
            return lambda fn: self.register_kernel(device_types, fn)
        name, flat = self._python_signature.op_name, self._python_signature.on_leaves(fn)
        checked = flat if self._like is None else self._like.checked(flat)

        def kernel(*args: Any, **kwargs: Any) -> Any:
            return repeats.run_kernel(name, flat if self._like is None else checked, args, kwargs)

        for device_type in [device_types] if device_types is None or isinstance(device_types, str) else device_types:
            super().register_kernel(device_type, kernel)
            library.replace_kernel(self, device_type, kernel)
            self.kernels[device_type] = flat
        return fn

    def __deepcopy__(self, memo: dict[int, Any]) -> "CustomOp":
        return self  # as for a function, so that a module may hold one

    def register_fake(self, fn: Function, /) -> Function:
        self._like = None
        super().register_fake(self._python_signature.on_leaves(fn))
        return fn

    def register_autograd(self, backward: Function, /, *, setup_context: Function | None = None) -> None:
        super().register_autograd(backward, setup_context=setup_context and _by_position(setup_context))


def _by_position(setup_context: Function) -> Function:
    """Adapt `setup_context` to be called by position. Torch uses keywords, which would dictate its parameter names."""

    def setup(ctx: Any, inputs: Any, output: Any, **keyword_only: Any) -> None:
        if keyword_only and "keyword_only_inputs" in signature_of(setup_context).parameters:
            setup_context(ctx=ctx, inputs=inputs, output=output, **keyword_only)
        else:
            setup_context(ctx, inputs, output)

    return setup


class DataclassOp(CustomOp):
    """An op with dataclass or enum parameters. Torch sees fields as separate arguments, and members as names."""

    _flatten: Callable[..., tuple[Any, ...]]

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return library.overload_of(self)(*self._flatten(*args, **kwargs))

    def register_autograd(self, backward: Function, /, *, setup_context: Function | None = None) -> None:
        signature = self._python_signature

        def flat_setup(ctx: Any, inputs: Any, output: Any) -> None:
            if setup_context is not None:
                flat, ctx.needs_input_grad = ctx.needs_input_grad, signature.grouped(ctx.needs_input_grad)
                setup_context(ctx, signature.rebuild(inputs), output)
                ctx.needs_input_grad = flat

        def flat_backward(ctx: Any, *grads: Any) -> tuple[Any, ...]:
            ctx.needs_input_grad = signature.grouped(ctx.needs_input_grad)  # torch restores it
            result = backward(ctx, *grads)
            given = dict(enumerate(result if isinstance(result, tuple) else (result,)))
            return tuple(
                g for i, argument in enumerate(signature.arguments) for g in argument.flatten_gradient(given.get(i))
            )

        super().register_autograd(flat_backward, setup_context=flat_setup)


def magi_register_custom_op(
    name: str | Function | None = None,
    mutates_args: Sequence[str] | str = (),
    infer_output_meta_fn: Function | Sequence[str] | None = None,
    setup_context_fn: Function | None = None,
    backward_fn: Function | None = None,
    is_compute_sensitive: bool = False,
    is_subgraph_boundary: bool = False,
    is_repeatable: bool = False,
) -> Any:
    """Register the decorated function as an op that compilers call but do not look into.

    Args:
        name: `"namespace::op"`. The default is `<source file's stem>::<function name>`, with the file's folder in
            front if another function has taken that.
        mutates_args: the parameters that the function writes to.
        infer_output_meta_fn: what the outputs look like. None: output i is like tensor input i. A list of parameter
            names: output i is like that parameter. Or a function with the op's signature that returns empty tensors.
        setup_context_fn: `(ctx, inputs, output)`, saves what `backward_fn` needs.
        backward_fn: `(ctx, *grads)`, returns one gradient for each parameter.
        is_compute_sensitive: under a memory budget, run a repeatable op again only when nothing else will do.
        is_subgraph_boundary: cut the graph at this op.
        is_repeatable: equal arguments always give equal outputs, and a call has no other effect. A memory budget may
            then have backward run the op again, rather than keep its outputs.
    """
    scope = dict(sys._getframe(1).f_locals)  # postponed annotations may name the caller's local classes

    def register(fn: Function) -> CustomOp:
        if not (inspect.isfunction(fn) or inspect.ismethod(fn)):
            raise OpError(f"magi_register_custom_op takes a function, not {fn!r}. Wrap it in an annotated function.")
        op_name = _generated_name(fn) if name is None or callable(name) else _checked_name(name)
        declaration = {
            "is_subgraph_boundary": is_subgraph_boundary,
            "is_compute_sensitive": is_compute_sensitive,
            "is_repeatable": is_repeatable,
        }
        _check_autograd(op_name, mutates_args, setup_context_fn, backward_fn)
        op = _define(op_name, fn, scope, mutates_args, infer_output_meta_fn, declaration)
        if backward_fn is not None:
            op.register_autograd(backward_fn, setup_context=setup_context_fn)
        return op

    return register(name) if callable(name) else register


def _define(
    name: str, fn: Function, scope: Mapping[str, Any], mutates: Any, meta: Any, declaration: dict[str, Any]
) -> CustomOp:
    signature = OpSignature(name, fn, scope)
    if mutates == "unknown":
        mutated = [leaf for leaf in signature.leaves if leaf.holds_tensors]
    else:
        mutated = [
            leaf for path in _names("mutates_args", mutates) for leaf in signature.tensor_leaves("mutates_args", path)
        ]
    schema = signature.schema([leaf.flat_name for leaf in mutated])
    if signature.is_flat and any(leaf.holds_tensors for leaf in signature.leaves[signature.positional :]):
        raise OpError(f"{name} has a keyword-only tensor parameter, which torch's ops cannot. Make it positional.")
    like = None
    if not callable(meta) and (meta or signature.returns is not None):
        names = None if meta is None else _names("infer_output_meta_fn", meta)
        like = LikeInputs(signature, names)
        declaration["like"] = like.positions
    if library.op_exists(name) and library.definition_of(name) is None and not library.was_defined_in_python(name):
        raise OpError(f"{name} is already an op of another library. Choose another name.")
    op = (CustomOp if signature.is_flat else DataclassOp)(signature, schema, fn, like, declaration)
    if isinstance(op, DataclassOp):
        op._flatten = signature.flattener()
    if callable(meta):
        op.register_fake(meta)
    return op


def _names(option: str, value: Any) -> list[str]:
    if isinstance(value, str):
        return [value]
    if not isinstance(value, list | tuple | set | frozenset):
        raise OpError(f"{option} is {value!r}. Give a list of parameter names.")
    return list(value)


def _check_autograd(name: str, mutates: Any, setup: Function | None, backward: Function | None) -> None:
    for option, value in (("setup_context_fn", setup), ("backward_fn", backward)):
        if value is not None and not callable(value):
            raise OpError(f"{option} of {name} is {value!r}. Give a function.")
    if setup is not None and backward is None:
        raise OpError(f"{name} has a setup_context_fn but no backward_fn to use it. Give both.")
    if backward is not None and mutates:
        raise OpError(f"{name} mutates its arguments, so it cannot have a backward_fn. Return new tensors instead.")


def _checked_name(name: Any) -> str:
    parts = name.split("::") if isinstance(name, str) else []
    if len(parts) != 2 or parts != [_identifier(part) for part in parts]:
        raise OpError(
            f"{name!r} cannot be an op's name. Write 'namespace::op', each part a Python identifier in ASCII that is "
            "not a keyword, such as 'mylib::attention'."
        )
    return str(name)


def _generated_name(fn: Function) -> str:
    """The default op name. A redefined function keeps its name; a different one that would clash gets a longer one."""
    file = Path(inspect.unwrap(fn).__code__.co_filename).absolute()
    stem, name = _identifier(file.stem), _identifier(fn.__name__)
    longer = f"{_identifier(file.parent.name)}_{stem}::{name}"
    candidates = itertools.chain([f"{stem}::{name}", longer], (f"{longer}_{number}" for number in itertools.count(2)))
    return next(each for each in candidates if _replaces(fn, getattr(library.definition_of(each), "function", fn)))


def _replaces(fn: Function, old: Function) -> bool:
    """Whether `fn` is `old`, or its reloaded version. Closures or bound methods that share code are different ops."""
    code, old_code = inspect.unwrap(fn).__code__, inspect.unwrap(old).__code__
    is_namesake = (code.co_filename, fn.__qualname__) == (old_code.co_filename, old.__qualname__)
    return fn == old or (is_namesake and code is not old_code)


def _identifier(text: str) -> str:
    word = re.sub(r"[^A-Za-z0-9_]", lambda match: "_" if match[0].isascii() else f"u{ord(match[0]):x}", text)
    word = word if word.isidentifier() else f"_{word}"
    return f"{word}_" if keyword.iskeyword(word) else word
