"""Recognising the calls in a wrapper that become call sites. This is the one way in which our kernels enter a piece."""

import ast
from collections.abc import Collection

from magi_compiler._torch import generated
from magi_compiler.backends.inductor.lowered import StoredSite
from magi_compiler.passes.site_ops import NAMESPACE

_MM, _ADDMM = (f"{generated.EXTERNS}.{name}" for name in ("mm", "addmm"))
# The kind of site that can replace each of Inductor's library calls.
_LIBRARY_CALLS = {
    _MM: "matmul",
    _ADDMM: "matmul",
    generated.CONVOLUTION: "convolution",
    f"torch.ops.aten.{generated.ATTENTION_FORWARD}.default": "attention_forward",
    f"torch.ops.aten.{generated.ATTENTION_BACKWARD}.default": "attention_backward",
}


def as_site(call: ast.Call, library_kinds: Collection[str]) -> StoredSite | None:
    """The site that replaces a call, if any. The call's arguments are then changed to those that the site takes.

    An op that a pass put in always becomes a site. A library call does if its kind is among `library_kinds`.
    """
    callee = ast.unparse(call.func)
    if callee.startswith(f"torch.ops.{NAMESPACE}."):
        return StoredSite(callee.split(".")[3], ast.literal_eval(call.args.pop()))
    if callee in (_MM, _ADDMM):
        call.keywords = [each for each in call.keywords if ast.unparse(each) not in ("alpha=1", "beta=1")]
    if (kind := _LIBRARY_CALLS.get(callee, "")) not in library_kinds:
        return None
    if kind == "matmul":
        if [each.arg for each in call.keywords] != ["out"]:
            return None
        no_bias = [ast.Constant(None)] if callee == _MM else []
        call.args = [*no_bias, *call.args, call.keywords.pop().value]
    return StoredSite(kind, "")
