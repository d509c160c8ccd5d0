"""Calls to try, from torch's `op_db` and `module_db`.

Importing those freezes `torch.backends`' flags and sets the seed, so only the sweep's worker imports this file.
"""

import inspect
import itertools
from dataclasses import dataclass

import torch
from torch.testing._internal import common_methods_invocations
from torch.testing._internal.common_modules import module_db

MOST_SAMPLES = 60  # of one op; some have thousands


def _keep_the_seed(op, *args, **kwargs):
    return op(*args, **kwargs)


# Torch wraps its random ops in a function that sets the seed, which would hide a wrong use of the generator.
common_methods_invocations.wrapper_set_seed = _keep_the_seed


@dataclass(frozen=True)
class Sample:
    callee: object  # a function or a module
    args: tuple
    kwargs: dict


def _takes_inplace(function):
    try:
        return "inplace" in inspect.signature(function).parameters
    except (TypeError, ValueError):
        return False


class Op:
    def __init__(self, info):
        self.info, self.name = info, info.full_name

    def samples(self, dtype, with_gradients, in_place):
        info, supported = self.info, self.info.supported_dtypes("cpu")
        dtype = next((each for each in (dtype, torch.float32, torch.int64, torch.complex64) if each in supported), None)
        dtype = dtype or min(supported, key=str, default=None)
        is_differentiable = info.supports_autograd and dtype in info.supported_backward_dtypes("cpu")
        callee, extra = info.op, {}
        if in_place:
            callee, extra = (info.op, {"inplace": True}) if _takes_inplace(info.op) else (info.inplace_variant, {})
        if dtype is None or callee is None or (with_gradients and not is_differentiable):
            return []
        found = itertools.islice(info.sample_inputs("cpu", dtype, requires_grad=with_gradients), MOST_SAMPLES)
        usable = (each for each in found if not (in_place and each.broadcasts_input))
        return [Sample(callee, (each.input, *each.args), {**each.kwargs, **extra}) for each in usable]


class Module:
    def __init__(self, info):
        self.info, self.name = info, f"module {info.name}"

    def samples(self, dtype, with_gradients, in_place):
        """A module is in training mode when gradients are taken, and else in eval mode."""
        info = self.info
        if in_place and not _takes_inplace(info.module_cls):
            return []
        dtype = dtype if dtype in info.dtypes else torch.float32
        inputs = info.module_inputs_func(info, "cpu", dtype, requires_grad=with_gradients, training=with_gradients)
        found = []
        for each in itertools.islice((each for each in inputs if each.forward_input is not None), MOST_SAMPLES):
            made, call = each.constructor_input, each.forward_input
            module = info.module_cls(*made.args, **made.kwargs).to(dtype).train(with_gradients)
            if info.is_lazy:
                module(*call.args, **call.kwargs)
            if in_place:
                module.inplace = True
            found.append(Sample(module, call.args, call.kwargs))
        return found


ENTRIES = {each.name: each for each in (*map(Op, common_methods_invocations.op_db), *map(Module, module_db))}
