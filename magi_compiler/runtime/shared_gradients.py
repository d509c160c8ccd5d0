"""Copying the gradients of a compiled backward that share memory, so that each leaf gets a `.grad` of its own.

Inductor returns a view of one buffer for several gradients, where eager computes each, and autograd does not know them
for views. It would take each for a leaf's `.grad` without a copy, and then accumulate into the one buffer for all.
"""

from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

from magi_compiler._torch.memory import has_memory
from magi_compiler.runtime.plan import WHOLE, Plan


def doubtful_results(backward: Plan) -> list[int]:
    """List the positions of the gradients that may share memory: all but those that have a new buffer to themselves."""
    values = enumerate(backward.values[index] for index in backward.steps[-1].operands)
    storages = {position: value.storage for position, value in values if value.kind >= WHOLE}
    foreign = {each for each in storages.values() if backward.storages[each].layout < 0}
    if any(each >= backward.inputs for each in foreign):  # an op's result, which may be a view of any buffer
        return list(storages)
    users = Counter(storages.values())
    return [position for position, each in storages.items() if each in foreign or users[each] > 1]


def unshared(
    of_inputs: Sequence[Any], of_outputs: Sequence[Any], doubtful: Sequence[int], stays_inside: Callable[[int], bool]
) -> list[Any]:
    """Return the inputs' gradients, cloning each one in `doubtful` that shares its storage with another gradient.

    A gradient is not cloned if `stays_inside(position)` says that it goes to another compiled subgraph, whose backward
    makes the same check.
    """
    gradients, starts = list(of_inputs), [_start_of(of_inputs[position]) for position in doubtful]
    users = Counter([*starts, *map(_start_of, of_outputs)])
    for position, start in zip(doubtful, starts, strict=True):
        if start and users[start] > 1 and not stays_inside(position):
            gradients[position] = gradients[position].clone()
            users[start] -= 1
    return gradients


def _start_of(gradient: Any) -> int:
    """The address of a gradient's storage, or 0. Taking `untyped_storage()` would stop in-place accumulation."""
    if not has_memory(gradient) or not (address := gradient.data_ptr()):
        return 0
    return int(address - gradient.storage_offset() * gradient.element_size())
