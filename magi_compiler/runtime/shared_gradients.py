"""Giving each gradient that leaves compiled code memory of its own.

Inductor returns a view of one buffer for several gradients, where eager computes each, and autograd does not know them
for views. It would take each for a leaf's `.grad` without a copy, and then accumulate into the one buffer for all.
"""

from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

from magi_compiler._torch.memory import has_memory
from magi_compiler.runtime.plan import WHOLE, Plan


def doubtful_results(backward: Plan) -> list[int]:
    """The positions of the gradients that may share memory. Any other is all that is returned of a new buffer."""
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
    """The inputs' gradients, with a copy for each at a `doubtful` position that shares memory with another gradient.

    `stays_inside` says whether the gradient at a position goes to another piece, which will do the same.
    """
    gradients, starts = list(of_inputs), [_start_of(of_inputs[position]) for position in doubtful]
    users = Counter([*starts, *map(_start_of, of_outputs)])
    for position, start in zip(doubtful, starts, strict=True):
        if start and users[start] > 1 and not stays_inside(position):
            gradients[position] = gradients[position].clone()
            users[start] -= 1
    return gradients


def _start_of(gradient: Any) -> int:
    """The address of a gradient's storage, or 0. A Python storage object would stop autograd adding to it in place."""
    if not has_memory(gradient) or not (address := gradient.data_ptr()):
        return 0
    return int(address - gradient.storage_offset() * gradient.element_size())
