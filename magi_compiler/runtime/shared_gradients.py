"""Giving each gradient that leaves compiled code memory of its own.

Inductor returns a view of one buffer for several gradients, where eager computes each, and autograd does not know them
for views. It would take each for a leaf's `.grad` without a copy, and then accumulate into the one buffer for all.
"""

from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

from magi_compiler._torch.memory import has_memory


def unshared(of_inputs: Sequence[Any], of_outputs: Sequence[Any], stays_inside: Callable[[int], bool]) -> list[Any]:
    """The inputs' gradients, with a copy for each that shares memory with another gradient.

    `stays_inside` says whether the gradient at a position goes to another piece, which will do the same.
    """
    gradients, starts = list(of_inputs), list(map(_start_of, (*of_inputs, *of_outputs)))
    users = Counter(starts)
    for position, start in enumerate(starts[: len(gradients)]):
        if start and users[start] > 1 and not stays_inside(position):
            gradients[position] = gradients[position].clone()
            users[start] -= 1
    return gradients


def _start_of(gradient: Any) -> int:
    """The address of a gradient's storage, or 0. A Python storage object would stop autograd adding to it in place."""
    if not has_memory(gradient) or not (address := gradient.data_ptr()):
        return 0
    return int(address - gradient.storage_offset() * gradient.element_size())
