"""NumPy in traced code gives NumPy's results, though Dynamo traces torch's imitation of it."""

import numpy as np
import pytest
import torch
from support import close, compiled_only, settings

from magi_compiler import explain, magi_compile

X = torch.arange(4.0) - 1


def quotient_of_integers(x):
    return x + torch.from_numpy(np.arange(4) / 3)


def choice_of_numbers(x):
    return x + torch.from_numpy(np.where(x.numpy() > 0, 1, 0.1))


def running_count(x):
    return x + torch.from_numpy(np.cumsum(x.numpy() > 0))


def median(x):
    return x.sum() + torch.as_tensor(np.median(x.numpy()))


def class_of_a_result(x):
    return x * (2 if isinstance(np.sqrt(4), float) else 3)


def is_a_scalar(x):
    return x * (2 if np.isscalar(np.sqrt(4)) else 3)


def backward_slice(x):
    return x + np.arange(5)[3:0:-1].sum()


def write_to_a_reversed_view(x):
    array = np.arange(4)
    array[::-1][0] = 9
    return x + torch.from_numpy(array)


def integer_steps(x):
    return x + torch.from_numpy(np.linspace(-8, 0, 4, dtype=int))


def frequencies(x):
    return x * torch.exp(torch.arange(4) * -(np.log(10000.0) / 4))


def loss_in_bits(x):
    return x.mean() / np.log(2)


def list_of_indices(x):
    return x.outer(x)[[np.int64(0), np.int64(1)]]


def updated_scalar(x):
    first = total = np.sqrt(4)
    total += 1
    return x * first * total


def is_a_tensor(x):
    return x + torch.is_tensor(np.sqrt(4))


def function_of_a_tensor(x):
    return np.exp(x.double())


@pytest.mark.filterwarnings("ignore:__array_wrap__", "ignore:Using a non-tuple sequence")
@pytest.mark.parametrize(
    "function",
    [
        *(quotient_of_integers, choice_of_numbers, running_count, median, class_of_a_result, is_a_scalar),
        *(backward_slice, integer_steps, frequencies, loss_in_bits, list_of_indices, updated_scalar, is_a_tensor),
        *(function_of_a_tensor, write_to_a_reversed_view),
    ],
)
def test_what_torch_would_get_wrong(function):
    close(magi_compile(function, config_patch=settings(fullgraph=False))(X), function(X), rtol=1e-12, atol=0)


def test_a_scalar_argument_does_not_widen_a_result():
    def function(x, scale):
        total = x.sum()
        return total * scale

    compiled = magi_compile(function, config_patch=settings(fullgraph=False))
    close(compiled(X, np.float64(2)), function(X, np.float64(2)))
    assert explain(compiled).unique_pieces


def test_items_and_copies_have_their_own_memory():
    def function(x):
        order = np.arange(4)
        order[0], order[1] = order[1], order[0]
        order.flatten()[2] = order.astype(int)[3] = 9
        return x[order], list(order)

    for traces in (1, 0):
        compiled = magi_compile(function)
        assert repr(compiled(X)) == repr(function(X))
        compiled_only(compiled, traces=traces)


def test_a_timestep_that_is_one_of_numpys_scalars():
    def function(x, step):
        dtype = torch.float64 if isinstance(step, float) else torch.int64
        return x + torch.tensor([step], dtype=dtype)

    compiled = magi_compile(function, config_patch=settings(fullgraph=False))
    for step in (np.float64(2.5), np.int64(3)):
        close(compiled(X, step), function(X, step))
    assert explain(compiled).unique_pieces


def test_scalars_and_arrays_leave_as_they_are():
    def function(x, log):
        total = x.numpy().sum()
        log.append(total)
        return x + 1, total, total, np.sqrt(2) * 2, np.array(2.0), x.sum().numpy().copy()

    compiled, logs = magi_compile(function), ([], [])
    assert repr((compiled(X, logs[0]), logs[0])) == repr((function(X, logs[1]), logs[1]))
    compiled_only(compiled)


def test_what_torch_gets_right_stays_in_the_graph():
    def function(x):
        table = np.einsum("m,d->md", np.arange(len(x), dtype=np.float64), 1 / 10 ** np.linspace(0, 1, 3))
        table = np.concatenate([np.sin(table), np.cos(table)], axis=1).astype(np.float32).sum(1)
        return (x + torch.from_numpy(table)) / np.sqrt(x.shape[0]) + isinstance(np.sqrt(2), torch.Tensor)

    compiled = magi_compile(function)
    close(compiled(X), function(X))
    compiled_only(compiled)
