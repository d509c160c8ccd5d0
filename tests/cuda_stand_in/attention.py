"""CPU versions of ATen's fused attention kernels, which exist only for CUDA."""

import torch
from torch.utils._pytree import tree_map_only

aten = torch.ops.aten
_LOG2_E = 1.442695
_ALIGNMENT = 16
_KINDS = ("efficient", "flash", "cudnn")


def _attend(given, query, key, value):
    assert not given.get("dropout_p"), "the stand-in has no dropout in attention"
    options = {"is_causal": given.get("is_causal", False), "scale": given.get("scale"), "enable_gqa": True}
    return aten._scaled_dot_product_attention_math(query, key, value, given.get("attn_bias"), **options)[0]


def _zeros_as_on_cuda(op, given):
    """Results of the shapes and layouts that the real kernel gives."""
    results = op(**tree_map_only(torch.Tensor, lambda x: torch.empty_strided(*_layout(x), **_on(x, "meta")), given))
    return tree_map_only(torch.Tensor, lambda x: torch.empty_strided(*_layout(x), **_on(x, "cpu")).zero_(), results)


def _layout(tensor):
    return tensor.shape, tensor.stride()


def _on(tensor, device):
    return {"dtype": tensor.dtype, "device": device}


def _check_alignment(given):
    """The real kernels load 16 bytes at a time, and ATen copies no operand for its address alone."""
    for name in given.keys() & {"query", "key", "value", "attn_bias", "out", "grad_out", "grad_out_"}:
        if (tensor := given[name]) is not None and tensor.numel() and tensor.stride(-1) == 1:
            assert tensor.data_ptr() % _ALIGNMENT == 0, f"{name} starts at a misaligned address"
    for name in ("query", "key", "value"):
        steps = [stride for size, stride in zip(*_layout(given[name][..., 0]), strict=True) if size > 1]
        assert not any(each * given[name].itemsize % _ALIGNMENT for each in steps), f"{name} has misaligned heads"


def forward(op, given):
    _check_alignment(given)
    if (bias := given.get("attn_bias")) is not None and "efficient" in str(op):
        rows = [stride for size, stride in zip(bias.shape, bias.stride()[:-1], strict=False) if size > 1]
        assert not any(stride % 4 for stride in rows), "attn_bias is not correctly aligned"
        given = {**given, "attn_bias": bias.where(bias.float() * _LOG2_E != -torch.inf, -torch.inf)}  # as it overflows
    results = _zeros_as_on_cuda(op, given)
    results[0].copy_(_attend(given, given["query"], given["key"], given["value"]))
    if results[1].numel():
        logsumexp = _logsumexp(given)
        results[1].flatten(2)[..., : logsumexp.size(2)] = logsumexp
    return results


def _logsumexp(given):
    query, key = given["query"].float(), given["key"].float()
    scale = given.get("scale") or query.shape[-1] ** -0.5
    scores = query @ key.repeat_interleave(query.shape[1] // key.shape[1], 1).mT * scale
    if given.get("is_causal"):
        scores += torch.full(scores.shape[2:], -torch.inf).triu(1)
    return (scores if given.get("attn_bias") is None else scores + given["attn_bias"]).logsumexp(-1)


def backward(op, given):
    """Below the dispatcher there is no autograd, so this works out the gradients itself."""
    _check_alignment(given)
    results, gradient = _zeros_as_on_cuda(op, given), next(iter(given.values())).float()
    query, key, value = (given[name].float() for name in ("query", "key", "value"))
    groups, scale = query.shape[1] // key.shape[1], given.get("scale") or query.shape[-1] ** -0.5
    key, value = key.repeat_interleave(groups, 1), value.repeat_interleave(groups, 1)
    identity = torch.eye(key.shape[2]).expand(*key.shape[:2], -1, -1)
    bias = None if given.get("attn_bias") is None else given["attn_bias"].float()
    weights = _attend({**given, "attn_bias": bias}, query, key, identity)
    of_weights = gradient @ value.mT
    of_scores = weights * (of_weights - (of_weights * weights).sum(-1, keepdim=True))
    shared = [each.unflatten(1, (-1, groups)).sum(2) for each in (of_scores.mT @ query * scale, weights.mT @ gradient)]
    for result, found in zip(results, [of_scores @ key * scale, *shared, of_scores], strict=False):
        if result is not None:
            result.copy_(found.sum_to_size(result.shape))
    return results


KERNELS = {
    **{f"_scaled_dot_product_{kind}_attention": forward for kind in _KINDS},
    **{f"_scaled_dot_product_{kind}_attention_backward": backward for kind in _KINDS},
}
