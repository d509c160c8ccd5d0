"""The public decorators, `magi_compile` and `magi_register_custom_op`."""

from collections.abc import Callable
from typing import Any, TypeVar, overload

from magi_compiler import dims
from magi_compiler.config import ConfigPatch
from magi_compiler.dims import DimsArgument
from magi_compiler.errors import TargetError, suggest
from magi_compiler.frontend import keywords
from magi_compiler.frontend.decorate import decorate
from magi_compiler.frontend.decoration import Options
from magi_compiler.ops.custom_op import magi_register_custom_op

__all__ = ["magi_compile", "magi_register_custom_op"]

_T = TypeVar("_T")
_ARGUMENTS = ("model_tag", "dynamic_arg_dims", "enable_if", "config_patch", "method_name")


@overload
def magi_compile(
    obj: None = None,
    *,
    model_tag: str | None = None,
    dynamic_arg_dims: DimsArgument | None = None,
    enable_if: Callable[[], bool] | None = None,
    config_patch: ConfigPatch | None = None,
    method_name: str | None = None,
) -> Callable[[_T], _T]: ...


@overload
def magi_compile(
    obj: _T,
    *,
    model_tag: str | None = None,
    dynamic_arg_dims: DimsArgument | None = None,
    enable_if: Callable[[], bool] | None = None,
    config_patch: ConfigPatch | None = None,
    method_name: str | None = None,
) -> _T: ...


def magi_compile(
    obj: Any = None,
    *,
    model_tag: str | None = None,
    dynamic_arg_dims: DimsArgument | None = None,
    enable_if: Callable[[], bool] | None = None,
    config_patch: ConfigPatch | None = None,
    method_name: str | None = None,
    **unknown: Any,
) -> Any:
    """Compile a class, an instance, a function or a method at its first call, or load it from the cache.

    Args:
        obj: the target. A class or an instance is changed in place and returned; anything else gets a wrapper.
            Left out, the result is a decorator with these options.
        model_tag: the target's place in the cache. The default is its name.
        dynamic_arg_dims: argument name, or dotted path, to the dim or dims whose size varies. The default is dim 0
            of each parameter that is annotated as a tensor.
        enable_if: asked on each call; if it returns False, the call runs eagerly.
        config_patch: gets a private copy of the global `CompileConfig`, and returns the one to use.
        method_name: the method of a class or instance to compile. The default is `forward`.
    """
    for name, value in unknown.items():
        if (advice := keywords.advice_for(name, value)) is None:
            raise TargetError(f"magi_compile has no argument {name!r}.{suggest(name, _ARGUMENTS)}")
        raise TargetError(
            f"{name} is a keyword of torch.compile, and not of magi_compile. Call magi_compiler.compile(model, "
            f"{name}={value!r}), which takes all of torch's, or {advice}."
        )
    for name, text in (("model_tag", model_tag), ("method_name", method_name)):
        if text is not None and not isinstance(text, str):
            raise TargetError(f"{name} is {text!r}. Give a string.")
    for name, function, example in (
        ("enable_if", enable_if, "lambda: True"),
        ("config_patch", config_patch, "lambda config: config"),
    ):
        if function is not None and not callable(function):
            raise TargetError(f"{name} is {function!r}. Give a function, such as `{example}`.")
    options = Options(model_tag or "", dims.parse(dynamic_arg_dims), enable_if, config_patch)

    def decorator(target: Any) -> Any:
        return decorate(target, options, method_name)

    return decorator if obj is None else decorator(obj)
