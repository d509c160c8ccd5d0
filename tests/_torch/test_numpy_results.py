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


@pytest.mark.parametrize(
    "function", [quotient_of_integers, choice_of_numbers, running_count, median, class_of_a_result, is_a_scalar]
)
def test_what_torch_would_get_wrong(function):
    close(magi_compile(function, config_patch=settings(fullgraph=False))(X), function(X), rtol=1e-12, atol=0)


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
