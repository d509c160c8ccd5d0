"""Leaving to ATen the calls of `interpolate` that its kernels treat specially.

The kernels ignore a scale factor where it leaves a side as long as it was, or doubles it, and they blend bytes in fixed
point. Which kernels do depends on the sizes and the layout, and the decompositions never do.

Training on a CPU uses the kernels too, since a decomposition's backward adds atomically and takes four times as long.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._C import DispatchKey
from torch._decomp.decompositions import upsample_compute_output_size
from torch._subclasses.fake_impls import op_implementations_dict

from magi_compiler._torch.inductor.repairs.overrides import in_aten
from magi_compiler._torch.patches import WRONG_RESULT, Patches, Put, Wrap, repair
from magi_compiler._torch.undo import ABSENT

aten = torch.ops.aten

_NAMES = (
    *(f"{kind}{rank}d" for kind in ("upsample_nearest", "_upsample_nearest_exact") for rank in (1, 2, 3)),
    *("upsample_linear1d", "upsample_bilinear2d", "upsample_trilinear3d", "upsample_bicubic2d"),
)
_DECOMPOSING = (DispatchKey.Autograd, DispatchKey.CompositeImplicitAutograd)


@repair(WRONG_RESULT, "test_gradients_of_pooling_and_resizing", issue=198201)
def uneven_factors_and_bytes() -> Patches:
    """Route the `vec` overloads, which `interpolate` calls, through `_resize`, and leave the `default` ones to ATen."""
    for name in _NAMES:
        op, backward = getattr(aten, name), getattr(aten, f"{name}_backward").default
        choose = functools.partial(_resize, op.default)
        for key in _DECOMPOSING:
            yield Wrap(op.vec.py_kernels, key, choose, clear_cache=op.vec._dispatch_cache.clear)
            yield Put(op.default.py_kernels, key, ABSENT, op.default._dispatch_cache.clear)
        yield from in_aten([op.default, backward])
        yield Put(op_implementations_dict, backward, _fake_gradient)


def _resize(whole: Any, decompose: Callable[..., Tensor], image: Tensor, size: Any, *options: Any) -> Tensor:
    """Resize by ATen's kernel or by the decomposition. `options` are `align_corners`, if any, and the scale factors."""
    *blending, factors = options
    is_uneven = any(isinstance(each, float) and each > 0.5 and not each.is_integer() for each in factors or ())
    is_trained_on_cpu = image.is_cpu and image.requires_grad and torch.is_grad_enabled()
    if not (is_uneven or is_trained_on_cpu or (blending and not image.is_floating_point())):
        return decompose(image, size, *options)
    size = upsample_compute_output_size(image.size(), size, factors)
    return whole(image, size, *blending, *(factors or ()))  # type: ignore[no-any-return]


def _fake_gradient(mode: Any, op: Any, gradient: Tensor, size: Any, image_shape: Any, *args: Any, **kwargs: Any) -> Any:
    """A fake kernel for the backward of an upsample op. Some of torch's own take no symbolic sizes."""
    with mode:
        layout = torch._prims_common.suggest_memory_format(gradient)
        return torch.empty(image_shape, dtype=gradient.dtype, device=gradient.device, memory_format=layout)
