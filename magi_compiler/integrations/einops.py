"""Filling einops' cache of backends, which otherwise gains an entry when einops first meets each class of array.

A trace that saw the entry being added would serve only a first call, and one that did not would miss in a new process.
So the cache is filled before each trace, and before stored guards read it.
"""

import sys

import torch

BACKENDS_MODULE = "einops._backends"


def fill_backend_cache() -> None:
    """Add the entries for tensors and parameters. Does nothing unless einops has been imported."""
    if (get_backend := getattr(sys.modules.get(BACKENDS_MODULE), "get_backend", None)) is not None:
        tensor = torch.empty(0, device="cpu")
        get_backend(tensor)
        get_backend(torch.nn.Parameter(tensor))
