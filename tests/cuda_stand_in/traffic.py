"""Counting the bytes that kernels move, other than those for products and attention, which are bound by arithmetic."""

import collections
import re
from contextlib import contextmanager
from unittest import mock

import numpy as np
import torch
from torch.utils._pytree import tree_leaves

from cuda_stand_in import aten, interpreter, kernels

_PRODUCT_IN_TRITON = re.compile(rb"\btt\.dot\b")


@contextmanager
def counting():
    """Yields a list with the bytes of each launch: each that it reads, once, and each that it writes."""
    moved, touched, with_products = [], collections.defaultdict(list), set()
    parse, run_triton, run_aten = kernels._parse, kernels._run, aten._Kernel._run

    def noting(name, mask_at):
        access = interpreter._OTHERS[name]

        def noted(op, addresses, *others):
            mask = np.broadcast_to(others[mask_at] if len(others) > mask_at else True, addresses.shape)
            touched[name, interpreter._in_memory(interpreter._pointee(op)).itemsize].append(addresses[mask])
            return access(op, addresses, *others)

        return noted

    def parsed(text):
        parameters, body = parse(text)
        if _PRODUCT_IN_TRITON.search(text):
            with_products.add(id(body))
        return parameters, body

    def triton_kernel(body, *launch):
        touched.clear()
        run_triton(body, *launch)
        if id(body) not in with_products:
            moved.append(sum(size * len(np.unique(np.concatenate(found))) for (_, size), found in touched.items()))

    def aten_kernel(kernel, operands):
        results = run_aten(kernel, operands)
        if kernel.name not in aten._PRODUCTS and "attention" not in kernel.name:
            distinct = {id(each): each for each in tree_leaves([operands, results]) if isinstance(each, torch.Tensor)}
            moved.append(sum(each.nbytes for each in distinct.values()))
        return results

    with (
        mock.patch.dict(interpreter._OTHERS, {"tt.load": noting("tt.load", 0), "tt.store": noting("tt.store", 1)}),
        mock.patch.multiple(kernels, _parse=parsed, _run=triton_kernel),
        mock.patch.object(aten._Kernel, "_run", aten_kernel),
    ):
        yield moved
