"""A trial: one run of a piece, compiled or op by op, on copies of a call's operands and with no effect on the call."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor

from magi_compiler import tensors
from magi_compiler._torch import blocks, dispatch_modes, memory
from magi_compiler._torch.memory import dim_order
from magi_compiler._torch.pytree import tree_leaves
from magi_compiler.comparison.outcome import Convert, Outcome, gradients
from magi_compiler.runtime.check.layouts import Orders
from magi_compiler.runtime.check.surrogates import Surrogates
from magi_compiler.runtime.functions import PieceFunction

# An operand that should only be read is copied too, in case compiled code writes to it, unless it is larger than this.
_MOST_COPIED_BYTES = 2**22
LAYOUT = "the layout of output"  # how a difference in strides begins


class Trial(NamedTuple):
    """The operands of one call of a subgraph. `run` runs a function on copies of them and records the outcome."""

    args: Sequence[Any]
    written: Collection[int]
    visible: Collection[int]  # the outputs whose strides must match eager's
    with_gradients: bool

    def run(self, function: PieceFunction, surrogates: Surrogates, convert: Convert | None = None) -> Outcome:
        with _isolated():
            operands = [_operand(each, at in self.written, convert) for at, each in enumerate(self.args)]
            args = [each.value for each in operands]
            state = {f"input {at}": each.value for at, each in enumerate(operands) if each.is_copy}
            leaves = {f"input {at}": each.leaf for at, each in enumerate(operands) if each.leaf is not None}
            with surrogates:
                results = function(list(args))
                states = {
                    f"the generator of random op {at + 1}": each for at, each in enumerate(surrogates.generator_states)
                }
                outputs = _by_name(results)
                changed = [args[at] for at in self.written if operands[at].leaf is not args[at]]
                roots = [each for each in (*outputs.values(), *changed) if getattr(each, "requires_grad", False)]
                of_leaves = gradients(roots, leaves) if self.with_gradients else {}
        outputs.update(_layouts(args, results, self.visible))
        return Outcome(outputs, state, of_leaves, states, surrogates.used_gpu_generator)


@contextmanager
def _isolated() -> Iterator[None]:
    """Hide the caller's saved-tensor hooks and autocast's cache, and undo what the piece does to torch's modes."""
    with ExitStack() as stack:
        stack.enter_context(blocks.modes_restored())
        torch.set_autocast_cache_enabled(False)
        if dispatch_modes.has_saved_tensor_hooks():
            stack.enter_context(torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda tensor: tensor))
        yield


class _Operand(NamedTuple):
    value: Any
    leaf: Tensor | None = None  # which collects its gradient
    is_copy: bool = False


def _operand(given: Any, is_written: bool, convert: Convert | None) -> _Operand:
    if not isinstance(given, Tensor):
        return _Operand(given)
    value, is_copy = given.detach(), is_written or _is_cheap_to_copy(given)
    if convert is not None and (value.is_floating_point() or value.is_complex()):
        value = convert(value)
    elif is_copy:
        value = tensors.strided_copy(value, value.device) if tensors.has_memory(value) else value.clone()
    if not given.requires_grad:
        return _Operand(value, None, is_copy)
    with torch.inference_mode(value.is_inference()), torch.enable_grad():
        if given.is_leaf or not is_written:
            return _Operand(value, value.requires_grad_(), is_copy)
        leaf = value.clone().requires_grad_()  # autograd allows no write to a leaf
        return _Operand(value.copy_(leaf), leaf, is_copy)


def _is_cheap_to_copy(tensor: Tensor) -> bool:
    is_plain = type(tensor) is Tensor and tensors.has_memory(tensor) and not (tensor.is_conj() or tensor.is_neg())
    return is_plain and tensors.span(tensor) * tensor.itemsize <= _MOST_COPIED_BYTES


def _by_name(results: Sequence[Any]) -> dict[str, Any]:
    """Flatten the results, and name each leaf. Ints become tensors, so that they too may differ by rounding."""
    named = {
        f"output {at}" + (f", item {item}" if leaf is not output else ""): leaf
        for at, output in enumerate(results)
        for item, leaf in enumerate(tree_leaves(output))
    }
    return {name: torch.tensor(each, device="cpu") if _is_count(each) else each for name, each in named.items()}


def _is_count(value: Any) -> bool:
    return isinstance(value, int) and abs(value) < 2**63


def orders_in(outcome: Outcome, visible: Collection[int]) -> Orders:
    """List the dim order in memory of each output in `visible`, unless it aliases an input or another output."""
    found = outcome.outputs
    owners = {each for each in found.values() if isinstance(each, str)}
    alone = {
        at: found[f"output {at}"]
        for at in visible
        if found.get(f"the memory of output {at}") == "its own" and f"that of output {at}" not in owners
    }
    return [(at, dim_order(output.shape, output.stride())) for at, output in alone.items()]


def _layouts(args: Sequence[Any], results: Sequence[Any], visible: Collection[int]) -> dict[str, str]:
    """Describe what each output aliases, and the strides of the `visible` outputs, except in dims of size 1."""
    owners = {memory.storage_id(x): f"that of input {at}" for at, x in enumerate(args) if tensors.has_memory(x)}
    found = {}
    for at, output in enumerate(results):
        if tensors.has_memory(output) and output.numel():
            found[f"the memory of output {at}"] = owners.get(storage := memory.storage_id(output), "its own")
            owners.setdefault(storage, f"that of output {at}")
            if at in visible:
                strides = [
                    stride if size > 1 else 0 for size, stride in zip(output.shape, output.stride(), strict=True)
                ]
                found[f"{LAYOUT} {at}"] = f"strides {strides}"
    return found
