"""The function that the op sweep traces. It puts calls before, at and after a cut, all in one trace."""

import torch

PLACEMENTS = ("before", "at", "after")


def mapped(function, value):
    """Apply the function to each tensor in nested lists, tuples and dicts. Dynamo traces this faster than a pytree."""
    if isinstance(value, torch.Tensor):
        return function(value)
    if isinstance(value, dict):
        return {key: mapped(function, item) for key, item in value.items()}
    if type(value) is list:
        return [mapped(function, item) for item in value]
    if isinstance(value, tuple) and not isinstance(value, torch.Size):
        return tuple([mapped(function, item) for item in value])
    return value


def without_gaps(tensor):
    return tensor[..., 1]


def cloned(tensor):
    return tensor.clone()


def made_in_the_piece(operands, has_gaps):
    operands = mapped(cloned, operands)
    return mapped(without_gaps, operands) if has_gaps else operands


def left_out_of_pieces(callee, args, kwargs):
    """The sweep's backend declines every node that comes from here, which makes a cut."""
    return callee(*args, **kwargs)


def declining_the_left_out(supports):
    """Wraps a backend's `supports`."""

    def narrowed(backend, node):
        return left_out_of_pieces.__name__ not in (node.meta.get("stack_trace") or "") and supports(backend, node)

    return narrowed


def placed(before, at, after, token):
    """Each list holds calls, as (callee, (args, kwargs), has_gaps). Returns a list for each, in the same order.

    A call before the cut works on the function's own arguments. The others work on values that the first piece makes,
    which are returned too, so that writes to them and aliases of them can be seen. The second piece reads the results
    of the calls before and at the cut. `token` makes sure of a cut, even if the calls leave no node in the graph.
    """
    first = [callee(*operands[0], **operands[1]) for callee, operands, _ in before]
    for_at = [made_in_the_piece(operands, has_gaps) for _, operands, has_gaps in at]
    for_after = [made_in_the_piece(operands, has_gaps) for _, operands, has_gaps in after]

    token = left_out_of_pieces(torch.neg, (token,), {})
    second = [left_out_of_pieces(at[index][0], *for_at[index]) for index in range(len(at))]

    third = [after[index][0](*for_after[index][0], **for_after[index][1]) for index in range(len(after))]
    return (
        [(result, mapped(cloned, result), None) for result in first],
        [(second[index], mapped(cloned, second[index]), for_at[index]) for index in range(len(at))],
        [(third[index], None, for_after[index]) for index in range(len(after))],
        token,
    )
