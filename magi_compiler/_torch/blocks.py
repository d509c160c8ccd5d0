"""Running, op by op, the `with` blocks and checkpoints that Dynamo has made into nodes. Nothing here imports Dynamo."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from typing import Any

import torch
from torch.autograd import forward_ad

from magi_compiler._torch.autocast import AutocastState
from magi_compiler._torch.names import name_in, word_in
from magi_compiler._torch.versions import private

_CHECKPOINT = name_in("torch._higher_order_ops.wrap", "tag_activation_checkpoint")
_FUNCTION = name_in("torch._functorch.autograd_function", "autograd_function_apply")
_POLICY = word_in("torch._higher_order_ops.wrap", "_checkpoint_context_fn")  # of a selective checkpoint
_C: Any = torch._C
_ATTENTION_KERNELS = ("flash", "mem_efficient", "math", "cudnn")
_LEAVE = {
    "Vmap": private("_C._functorch._vmap_decrement_nesting"),
    "Grad": private("_C._functorch._grad_decrement_nesting"),
    "Jvp": private("_C._functorch._jvp_decrement_nesting"),
    "Functionalize": private("_C._functorch._func_decrement_nesting"),
}


class ModesRestoredOnError:
    """Restores grad mode, autocast and other thread-local modes if the block raises.

    A traced `with` block is a pair of nodes in the graph, so an exception between them would skip the second.
    """

    def __enter__(self) -> None:
        self._grad = torch.is_grad_enabled()
        self._autocast = AutocastState()
        self._attention = [getattr(_C, f"_get_{name}_sdp_enabled")() for name in _ATTENTION_KERNELS]
        self._transforms = _C._functorch.get_dynamic_layer_stack_depth()
        self._dual_level = forward_ad._current_level
        self._allows_hooks = _C._autograd._saved_tensors_hooks_is_enabled()

    def __exit__(self, kind: Any, *error: Any) -> None:
        if kind is not None:
            self.restore()

    def restore(self) -> None:
        # Torch 2.11's own function for this pops two layers at a time. The loop can go with that release.
        while _C._functorch.get_dynamic_layer_stack_depth() > self._transforms:
            _LEAVE[_C._functorch.peek_interpreter_stack().key().name]()
        while forward_ad._current_level > self._dual_level:
            forward_ad.exit_dual_level()
        if self._dual_level < 0:  # a graph enters its level in C++ alone, where it cannot be read
            with suppress(RuntimeError):
                _C._exit_dual_level(level=0)
        if self._allows_hooks:  # `torch.func.grad` turns saved-tensor hooks off
            _C._autograd._saved_tensors_hooks_enable()
        for name, was_on in zip(_ATTENTION_KERNELS, self._attention, strict=True):
            getattr(_C, f"_set_sdp_use_{name}")(was_on)
        self._autocast.restore()
        torch.set_grad_enabled(self._grad)


@contextmanager
def modes_restored() -> Iterator[None]:
    """Put grad mode, autocast and the like back as the block ends, whether or not it raises."""
    with (modes := ModesRestoredOnError()):
        yield
    modes.restore()


def checkpointed(body: Any, *args: Any, **options: Any) -> Any:
    from torch.utils.checkpoint import checkpoint

    if _POLICY in body.meta:
        options["context_fn"] = body.meta[_POLICY]
    # Dynamo has made arguments of weights and buffers too. `checkpoint` would save them, and refuse writes to them.
    others = {
        position: each
        for position, each in enumerate(args)
        if isinstance(each, torch.nn.Parameter) or not getattr(each, "requires_grad", False)
    }
    count, saved = len(args), [each for position, each in enumerate(args) if position not in others]
    is_reentrant = options.get("use_reentrant") is not False
    if is_reentrant and torch.is_grad_enabled() and not torch.compiler.is_dynamo_compiling():
        saved = list(map(_with_own_gradient, saved))

    def run(*given: Any) -> Any:
        remaining = iter(given)
        # A recomputation ends with an exception, as soon as it has all that it needs. Dynamo, which traces this in the
        # search for a faulty op, cannot read the modes.
        with nullcontext() if torch.compiler.is_dynamo_compiling() else ModesRestoredOnError():
            return body(*(others[position] if position in others else next(remaining) for position in range(count)))

    return checkpoint(run, *saved, **{**options, "use_reentrant": False})


def _with_own_gradient(tensor: torch.Tensor) -> torch.Tensor:
    """An alias whose gradient is copied, as a reentrant checkpoint's inner backward copies it into a `.grad`."""
    alias = tensor.view_as(tensor)
    alias.register_hook(lambda gradient: gradient if gradient is None else gradient.clone())
    return alias


class _Materialised(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, count: int, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        return tuple(each.clone() for each in tensors[:count])

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> tuple[Any, ...]:
        return None, *gradients, *[None] * (len(ctx.needs_input_grad) - len(gradients) - 1)


def as_if_reentrant(count: int, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
    """Copy a checkpoint's `count` results, and join them and its inputs in one autograd node, as a reentrant one does.

    Autograd gives that node zeros for each result that has no gradient, and goes on from it to each input's history.
    """
    return _Materialised.apply(count, *tensors)  # type: ignore[no-any-return]


def makes_zero_gradients(callee: Any) -> bool:
    """Whether the callee is an `autograd.Function`, which is given zeros where an op's backward would be skipped."""
    return callee is as_if_reentrant or getattr(callee, "__name__", None) == _FUNCTION


def is_checkpoint(callee: Any) -> bool:
    return getattr(callee, "__name__", None) == _CHECKPOINT


def for_eager(callee: Any) -> Any:
    """Swap Dynamo's checkpoint op, which needs a compiler to replay random ops in backward, for a real checkpoint."""
    return checkpointed if is_checkpoint(callee) else callee
