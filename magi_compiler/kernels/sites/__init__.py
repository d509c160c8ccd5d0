"""Call sites: the places where generated code runs an operation through the kernel that won there.

Which kernels are fit is decided for the exact operands, while one measurement serves a whole class of sizes. Each kind
of site has a file here and a row in `_KINDS`. A pass asks for one with `passes/site_ops.py`.
"""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from magi_compiler.kernels.sites.base import PieceSite

_KINDS = {
    "linear": "linear.LinearSite",
    "sibling_linear": "linear.SiblingLinearSite",
    "frozen_linear": "frozen_linear.FrozenLinearSite",
    "attention": "attention.AttentionSite",
    "quantised_linear": "quantised_linear.QuantisedLinearSite",
    "convolution": "convolution.ConvolutionSite",
    "fused_convolution": "fused_convolution.FusedConvolutionSite",
    "group_norm": "group_norm.GroupNormSite",
}


def site_class(kind: str) -> "type[PieceSite]":
    """Its file is imported only now, so a warm start pays only for the kinds that its model has."""
    file, name = _KINDS[kind].split(".")
    return getattr(importlib.import_module(f"{__name__}.{file}"), name)  # type: ignore[no-any-return]
