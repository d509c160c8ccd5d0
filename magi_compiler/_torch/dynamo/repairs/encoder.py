"""A traceable `nn.TransformerEncoder.forward` that gives eager's values at padded positions.

In inference, eager code packs a padded batch into a nested tensor, and unpacks it with zeros at the padded positions.
Under a compiler torch leaves that path out, and computes other values there.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch._dynamo.symbolic_convert import InstructionTranslatorBase
from torch._dynamo.variables import UserFunctionVariable

from magi_compiler._torch.patches import WRONG_RESULT, Patches, Wrap, repair

ORIGINAL = nn.TransformerEncoder.forward


def forward(
    self: Any,
    src: Tensor,
    mask: Tensor | None = None,
    src_key_padding_mask: Tensor | None = None,
    is_causal: bool | None = None,
) -> Any:
    if src_key_padding_mask is None or mask is not None or not _packs(self, src):
        return ORIGINAL(self, src, mask, src_key_padding_mask, is_causal)
    padding = src_key_padding_mask != 0
    # Packing keeps as many leading tokens of each row as the mask leaves in it.
    dropped = torch.arange(src.shape[1], device=src.device) >= (~padding).sum(1, keepdim=True)
    if getattr(self, "mask_check", True):  # then a batch is packed only if all its padding is at the end
        dropped = dropped & (dropped == padding).all()
    else:
        padding = dropped
    output = src.masked_fill(dropped.unsqueeze(-1), 0)
    for layer in self.layers:
        output = layer(output, src_mask=None, is_causal=is_causal is True, src_key_padding_mask=padding)
    output = output.masked_fill(dropped.unsqueeze(-1), 0)
    return output if self.norm is None else self.norm(output)


def _packs(encoder: Any, src: Tensor) -> bool:
    """Whether eager takes the nested-tensor path, leaving out the condition that reads the mask's values."""
    first = encoder.layers[0]
    if first.training or not getattr(encoder, "use_nested_tensor", False) or src.dim() != 3 or src.is_nested:
        return False
    if not torch.backends.mha.get_fastpath_enabled() or torch.is_autocast_enabled():
        return False
    tensors = [src, first.self_attn.in_proj_weight, first.self_attn.in_proj_bias]
    for part in (first.self_attn.out_proj, first.norm1, first.norm2, first.linear1, first.linear2):
        tensors += [part.weight, part.bias]
    if torch.overrides.has_torch_function(tuple(tensors)) or src.device.type not in ("cpu", "cuda", "xpu"):
        return False
    return not (torch.is_grad_enabled() and any(each.requires_grad for each in tensors))


def _trace_ours(original: Any, frame: Any, function: Any, *args: Any, **kwargs: Any) -> Any:
    if getattr(function, "fn", None) is ORIGINAL and frame.f_code is not forward.__code__:
        frame.output.tracing_context.traced_code.append(ORIGINAL.__code__)  # so that a patch of it is noticed
        function = UserFunctionVariable(forward)  # type: ignore[arg-type]
    return original(frame, function, *args, **kwargs)


@repair(WRONG_RESULT, "test_an_encoder_gives_eagers_values_at_padded_positions")
def padded_positions() -> Patches:
    yield Wrap(InstructionTranslatorBase, "inline_user_function_return", _trace_ours)
