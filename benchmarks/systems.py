"""The workloads, and the ways of running them that are compared."""

import os
import tempfile
from collections.abc import Callable
from typing import Any

import torch

from magi_compiler.demo import dit, workloads
from magi_compiler.demo.workloads import Workload


def tiny(x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
    return (x * y + 1).relu()


WORKLOADS: dict[str, Callable[[], Workload]] = {
    "dit": workloads.diffusion_transformer,
    "thin": lambda: workloads.diffusion_transformer(width=32, heads=2, tokens=4),
    "smol": lambda: workloads.pretrained("HuggingFaceTB/SmolLM2-135M-Instruct"),
    "minilm": lambda: workloads.pretrained("sentence-transformers/all-MiniLM-L6-v2"),
    "vit": lambda: workloads.pretrained("google/vit-base-patch16-224"),
    "tiny": lambda: Workload(tiny, dict(zip("xy", torch.arange(-32.0, 32).view(2, 4, 8).clone(), strict=True)), {}),
    "dit240": lambda: workloads.diffusion_transformer(depth=240),
}
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def load(name: str) -> Workload:
    """`name` may end in `:bfloat16`."""
    name, _, dtype = name.partition(":")
    workload = WORKLOADS[name]()
    return workload.to(DEVICE, getattr(torch, dtype or "float32"))


def _prepare_for_torch(workload: Workload) -> None:
    """The same opaque attention op and the same dynamic dims, in torch's own terms."""
    if isinstance(workload.model, dit.DiT):
        if not hasattr(torch.ops.peer, "attention"):
            op = torch.library.custom_op("peer::attention", mutates_args=())(_attention)
            op.register_fake(lambda q, k, v: torch.empty_like(q))
        workload.model.use_attention(torch.ops.peer.attention.default)
    for name, dim in workload.dynamic.items():
        torch._dynamo.maybe_mark_dynamic(workload.inputs[name], dim)


def _attention(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> torch.Tensor:
    return dit.attention(q, k, v).contiguous()


def torch_compile(workload: Workload, mode: str | None = None) -> Any:
    _prepare_for_torch(workload)
    return torch.compile(workload.model, fullgraph=True, mode=mode)


def torch_compile_blocks(workload: Workload) -> Any:
    if not isinstance(workload.model, torch.nn.Module):
        return None
    _prepare_for_torch(workload)
    torch._dynamo.config.recompile_limit = 64  # a layer that reads its own index is compiled once for each
    blocks = max((each for each in workload.model.modules() if isinstance(each, torch.nn.ModuleList)), key=len)
    for block in blocks:
        block.compile()
    return workload.model


def torch_compile_frozen(workload: Workload) -> Any:
    from torch._inductor import config

    _prepare_for_torch(workload)
    compiled = torch.compile(workload.model, fullgraph=True, options={"freezing": True})  # a backend of its own
    with config.patch(freezing=True):
        workload.run(compiled)
    return compiled


def magi_frozen(workload: Workload) -> Any:
    return workload.magi_compile(config_patch=lambda config: setattr(config, "frozen_weights", True))


def magi_with_graphs(workload: Workload) -> Any:
    return workload.magi_compile(config_patch=lambda config: setattr(config, "cudagraph_mode", "FULL"))


class _MainOutput(torch.nn.Module):
    def __init__(self, workload: Workload) -> None:
        super().__init__()
        self.model, self.names = workload.model, list(workload.inputs)

    def forward(self, *inputs: torch.Tensor) -> Any:
        output = self.model(**dict(zip(self.names, inputs, strict=True)))
        return output if isinstance(output, torch.Tensor) else output[0]


def onnx_runtime(workload: Workload) -> Any:
    """Optional: it needs onnxruntime and onnxscript. It gets static sizes, and only the main output."""
    try:
        import onnxruntime
        import onnxscript  # noqa: F401
    except ImportError:
        return None
    if DEVICE != "cpu" or not isinstance(workload.model, torch.nn.Module):
        return None
    path = os.path.join(tempfile.gettempdir(), "model.onnx")  # the run gives each workload its own TMPDIR
    if not os.path.exists(path):
        inputs, names = tuple(workload.inputs.values()), list(workload.inputs)
        torch.onnx.export(_MainOutput(workload).eval(), inputs, path, input_names=names, dynamo=True, verbose=False)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    options.add_session_config_entry("session.force_spinning_stop", "1")  # or it would slow whoever runs next
    session = onnxruntime.InferenceSession(path, options)
    return lambda **inputs: torch.from_numpy(session.run(None, {k: v.numpy() for k, v in inputs.items()})[0])


# Each returns what to call, or None where it does not apply.
SYSTEMS: dict[str, Callable[[Workload], Any]] = {
    "eager": lambda workload: workload.model,
    "compile": torch_compile,
    "compile-blocks": torch_compile_blocks,
    "compile-frozen": torch_compile_frozen,
    "onnxruntime": onnx_runtime,
    "magi": Workload.magi_compile,
    "magi-frozen": magi_frozen,
    "compile-graphs": lambda workload: torch_compile(workload, "reduce-overhead") if DEVICE == "cuda" else None,
    "magi-graphs": lambda workload: magi_with_graphs(workload) if DEVICE == "cuda" else None,
}
