"""Leaving to ATen the calls of `interpolate` that its kernels treat specially.

The kernels ignore a scale factor where it leaves a side as long as it was, or doubles it, and they blend bytes in fixed
point. Which kernels do depends on the sizes and the layout, and the decompositions never do (pytorch#198201).
"""

import functools
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor
from torch._C import DispatchKey
from torch._decomp.decompositions import upsample_compute_output_size
from torch._subclasses.fake_impls import op_implementations_dict

from magi_compiler._torch.inductor.repairs.overrides import in_aten, python_kernels
from magi_compiler._torch.patches import updated

aten = torch.ops.aten

_NAMES = (
    *(f"{kind}{rank}d" for kind in ("upsample_nearest", "_upsample_nearest_exact") for rank in (1, 2, 3)),
    *("upsample_linear1d", "upsample_bilinear2d", "upsample_trilinear3d", "upsample_bicubic2d"),
)
_DECOMPOSING = (DispatchKey.Autograd, DispatchKey.CompositeImplicitAutograd)


def repairs() -> list[AbstractContextManager[None]]:
    """Route the `vec` overloads, which `interpolate` calls, through `_resize`, and leave the `default` ones to ATen."""
    found: list[AbstractContextManager[None]] = []
    for name in _NAMES:
        op, backward = getattr(aten, name), getattr(aten, f"{name}_backward").default
        choose = functools.partial(_resize, op.default, op.vec.py_kernels[DispatchKey.CompositeImplicitAutograd])
        found += [
            python_kernels(op.vec, dict.fromkeys(_DECOMPOSING, choose)),
            python_kernels(op.default, dict.fromkeys(_DECOMPOSING)),
            in_aten([op.default, backward]),
            updated(op_implementations_dict, {backward: _fake_gradient}),
        ]
    return found


def _resize(whole: Any, decomposed: Callable[..., Tensor], image: Tensor, size: Any, *options: Any) -> Tensor:
    """Resize by ATen's kernel or by the decomposition. `options` are `align_corners`, if any, and the scale factors."""
    *blending, factors = options
    is_uneven = any(isinstance(each, float) and each > 0.5 and not each.is_integer() for each in factors or ())
    if not (is_uneven or (blending and not image.is_floating_point())):
        return decomposed(image, size, *options)
    size = upsample_compute_output_size(image.size(), size, factors)
    return whole(image, size, *blending, *(factors or ()))  # type: ignore[no-any-return]


def _fake_gradient(mode: Any, op: Any, gradient: Tensor, size: Any, image_shape: Any, *args: Any, **kwargs: Any) -> Any:
    """A fake kernel for the backward of an upsample op. Some of torch's own take no symbolic sizes."""
    with mode:
        layout = torch._prims_common.suggest_memory_format(gradient)
        return torch.empty(image_shape, dtype=gradient.dtype, device=gradient.device, memory_format=layout)
