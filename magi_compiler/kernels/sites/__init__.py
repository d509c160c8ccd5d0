"""Call sites: the objects through which generated code runs an operation, each with its autotuned kernel.

Which kernels are eligible depends on the exact operands, while one measurement serves a whole size class. Each kind
of site has a file here and a row in `_KINDS`. A pass asks for one with `passes/site_ops.py`, and
`backends/inductor/lower/call_sites.py` puts it in the piece's plan, as it does for some of Inductor's library calls.
"""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from magi_compiler.kernels.sites.base import Site

_KINDS = {
    "linear": "linear.LinearSite",
    "sibling_linear": "linear.SiblingLinearSite",
    "projection": "projections.ProjectionSite",
    "sibling_projections": "projections.SiblingProjectionsSite",
    "masked_linear": "uneven_linear.MaskedLinearSite",
    "grouped_linear": "uneven_linear.GroupedLinearSite",
    "frozen_linear": "frozen_linear.FrozenLinearSite",
    "attention": "attention.AttentionSite",
    "gpu_attention": "gpu_attention.GpuAttentionSite",
    "gpu_attention_forward": "gpu_trained_attention.ForwardSite",
    "gpu_attention_backward": "gpu_trained_attention.BackwardSite",
    "gpu_attention_sparse_backward": "gpu_trained_attention.SparseBackwardSite",
    "quantised_linear": "quantised_linear.QuantisedLinearSite",
    "quantised_siblings": "quantised_linear.QuantisedSiblingsSite",
    "fused_convolution": "fused_convolution.FusedConvolutionSite",
    "group_norm": "group_norm.GroupNormSite",
    "channel_norm": "channel_norm.ChannelNormSite",
    "matmul": "matmul.MatmulSite",
    "attention_forward": "training_attention.AttentionForwardSite",
    "attention_backward": "training_attention.AttentionBackwardSite",
}


def site_class(kind: str) -> "type[Site]":
    """The class for a kind of site, imported on demand so that a warm start pays only for the kinds it uses."""
    file, name = _KINDS[kind].split(".")
    return getattr(importlib.import_module(f"{__name__}.{file}"), name)  # type: ignore[no-any-return]
