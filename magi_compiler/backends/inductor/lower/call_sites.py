"""Finding the calls in Inductor's wrapper that become *call sites*, where the kernel is chosen by autotuning.

This is the one way in which our kernels enter a piece. `kernels/sites/` has the sites.
"""

import ast
import json
from collections.abc import Collection

from magi_compiler._torch import generated
from magi_compiler.backends.inductor.lowered import StoredSite
from magi_compiler.passes.site_ops import NAMESPACE

_MM, _ADDMM = (f"{generated.EXTERNS}.{name}" for name in ("mm", "addmm"))
# The kind of site that can replace each of Inductor's library calls.
_LIBRARY_CALLS = {
    _MM: "matmul",
    _ADDMM: "matmul",
    f"torch.ops.aten.{generated.ATTENTION_FORWARD}.default": "attention_forward",
    f"torch.ops.aten.{generated.ATTENTION_BACKWARD}.default": "attention_backward",
}
# The tensors that ATen's flash attention takes by position.
_ATTENTION_TENSORS = {
    "attention_forward": ("q", "k", "v"),
    "attention_backward": ("gradient", "q", "k", "v", "result", "logsumexp"),
}
_NONE: ast.expr = ast.Constant(None)


def as_site(call: ast.Call, library_kinds: Collection[str]) -> StoredSite | None:
    """The site that replaces a call, if any. The call's arguments are then changed to those that the site takes.

    An op that a pass put in always becomes a site. A library call does if its kind is among `library_kinds`.
    """
    callee = ast.unparse(call.func)
    if callee.startswith(f"torch.ops.{NAMESPACE}."):
        return StoredSite(callee.split(".")[3], ast.literal_eval(call.args.pop()))
    if (kind := _LIBRARY_CALLS.get(callee, "")) not in library_kinds:
        return None
    return _matmul(call, has_bias=callee == _ADDMM) if kind == "matmul" else _attention(call, kind)


def _matmul(call: ast.Call, has_bias: bool) -> StoredSite | None:
    if [each.arg for each in call.keywords] != ["out"]:
        return None
    call.args = [*([] if has_bias else [_NONE]), *call.args, call.keywords.pop().value]
    return StoredSite("matmul", "")


def _attention(call: ast.Call, kind: str) -> StoredSite | None:
    tensors = _ATTENTION_TENSORS[kind]
    given = {"dropout_p": ast.Constant(0), "is_causal": ast.Constant(False), "attn_mask": _NONE, "scale": _NONE}
    given.update(zip((*tensors, "dropout_p", "is_causal"), call.args, strict=False))
    given.update((each.arg, each.value) for each in call.keywords if each.arg)
    match given["dropout_p"], given["is_causal"], given["scale"]:
        case ast.Constant(0), ast.Constant(is_causal), ast.Constant(scale):
            others = [name for name in tensors if name not in ("q", "k", "v")]
            call.args, call.keywords = [given[name] for name in ("q", "k", "v", "attn_mask", *others)], []
            return StoredSite(kind, json.dumps([is_causal, scale]))
    return None
