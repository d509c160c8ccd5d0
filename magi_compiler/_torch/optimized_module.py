"""The module that `compile` returns, which libraries take for the one that `torch.compile` returns."""

import sys
from collections.abc import Callable
from typing import Any

from torch import nn

from magi_compiler._torch.names import name_in, word_in

_HOME = "torch._dynamo.eval_frame"
_TORCHS_CLASS = name_in(_HOME, "OptimizedModule")
_ORIGINAL = word_in(_HOME, "_orig_mod")
_OWN_MEMBERS = (_ORIGINAL, word_in(_HOME, "dynamo_ctx"), word_in(_HOME, "_super_module_initialized"))


class OptimizedModule(nn.Module):
    """Wraps a module as torch's class of this name does, with the same members, but without importing Dynamo.

    The original is the child `_orig_mod`, which prefixes the keys of a checkpoint. Other attributes are read from it
    and written to it. Pickles name this class.

    Args:
        forward: makes a compiled call of the module. It stays bound to that module even if `_orig_mod` is replaced, as
            Accelerate does to hide a `DistributedDataParallel`.
        compile_more: compiles another function with the same keywords. Lightning applies it to its steps.
        keywords: those keywords, with which Lightning's Fabric compiles the module again after wrapping it.
    """

    _compile_kwargs: dict[str, Any] | None = None

    def __init__(
        self,
        module: nn.Module,
        forward: Callable[..., Any],
        compile_more: Callable[[Any], Any],
        keywords: dict[str, Any],
    ) -> None:
        super().__init__()
        self._orig_mod, self._super_module_initialized = module, True
        self.forward, self.dynamo_ctx, self._compile_kwargs = forward, compile_more, keywords

    @property
    def __class__(self) -> type:
        """Report torch's `OptimizedModule` as the class, once that is imported, so that `isinstance` accepts this."""
        return getattr(sys.modules.get(_HOME), _TORCHS_CLASS, type(self))

    @__class__.setter
    def __class__(self, kind: type) -> None:
        """Set the real class, as `fully_shard` does to give a module a subclass of its class."""
        vars(object)["__class__"].__set__(self, kind)

    @property
    def training(self) -> bool:
        return self._orig_mod.training

    @training.setter
    def training(self, mode: bool) -> None:
        if "_modules" in vars(self):  # `Module.__init__` sets its default first, which must not reach the original
            self._orig_mod.training = mode

    def __getattr__(self, name: str) -> Any:
        if name == _ORIGINAL:
            return self._modules[_ORIGINAL]
        if name == "__deepcopy__":  # the original's own would give an uncompiled copy
            raise AttributeError(name)
        return getattr(self._orig_mod, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in _OWN_MEMBERS or hasattr(type(self), name):
            super().__setattr__(name, value)
        else:
            setattr(self._orig_mod, name, value)

    def __delattr__(self, name: str) -> None:
        if name in _OWN_MEMBERS or hasattr(type(self), name):
            super().__delattr__(name)
        else:
            delattr(self._orig_mod, name)

    def __dir__(self) -> list[str]:
        return sorted({*dir(self._orig_mod), *vars(self)})

    def __len__(self) -> int:
        return len(self._orig_mod)  # type: ignore[arg-type]

    def __bool__(self) -> bool:
        return bool(self._orig_mod)

    def __reduce__(self) -> Any:
        arguments = self._orig_mod, self.forward, self.dynamo_ctx, self._compile_kwargs
        return OptimizedModule, arguments, self.__getstate__()  # which has the wrapper's own hooks
