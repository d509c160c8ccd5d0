"""The workloads, and the ways of running them that are compared."""

import importlib.util
from collections.abc import Callable
from typing import Any

import more_workloads
import torch
import untuned
from decoding import Decoding

from magi_compiler.demo import dit, workloads
from magi_compiler.demo.workloads import Workload


def tiny(x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
    return (x * y + 1).relu()


def long_dit() -> Workload:
    workload = workloads.diffusion_transformer()
    return Workload(workload.model, workload.model.example(1, 1024), workload.dynamic)


def prompt(name: str, tokens: int) -> Workload:
    workload = workloads.pretrained(name)
    ids = torch.randint(workload.model.config.vocab_size, (1, tokens))
    return Workload(workload.model, {"input_ids": ids}, workload.dynamic)


def images(name: str, batch: int) -> Workload:
    workload = workloads.pretrained(name)
    pixels = torch.randn(batch, *workload.inputs["pixel_values"].shape[1:])
    return Workload(workload.model, {"pixel_values": pixels}, workload.dynamic)


def vae_decoder() -> Workload:
    """Stable Diffusion's decoder, with random weights. It gives 256 x 256 pixels."""
    from diffusers.models.autoencoders.vae import Decoder

    torch.manual_seed(0)
    model = Decoder(4, 3, ("UpDecoderBlock2D",) * 4, block_out_channels=(128, 256, 512, 512), layers_per_block=2)
    return Workload(model.eval(), {"sample": torch.randn(1, 4, 32, 32)}, {"sample": 0})


def decoding(name: str) -> Decoding:
    workload = workloads.pretrained(name)
    ids = workload.inputs["input_ids"]
    return Decoding(workload.model, {"input_ids": ids, "attention_mask": torch.ones_like(ids)}, {})


SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
MINILM = "sentence-transformers/all-MiniLM-L6-v2"
VIT = "google/vit-base-patch16-224"
WORKLOADS: dict[str, Callable[[], Workload]] = {
    "dit": workloads.diffusion_transformer,
    "thin": lambda: workloads.diffusion_transformer(width=32, heads=2, tokens=4),
    "smol": lambda: workloads.pretrained(SMOL),
    "minilm": lambda: workloads.pretrained(MINILM),
    "vit": lambda: workloads.pretrained(VIT),
    "tiny": lambda: Workload(tiny, dict(zip("xy", torch.arange(-32.0, 32).view(2, 4, 8).clone(), strict=True)), {}),
    "dit-1k": long_dit,
    "smol-512": lambda: prompt(SMOL, 512),
    "minilm-batch": lambda: more_workloads.padded_texts(MINILM, torch.linspace(128, 64, 32), 128),
    "vit-batch": lambda: images(VIT, 8),
    "resnet": lambda: images("microsoft/resnet-50", 8),
    "vae": vae_decoder,
    "decode": lambda: decoding(SMOL),
    "rerank": more_workloads.rerank,
    "depthwise": more_workloads.depthwise,
    "windows": more_workloads.windows,
    "speech": more_workloads.speech,
    "experts": more_workloads.experts,
    "unet": more_workloads.unet,
    "dit1": lambda: workloads.diffusion_transformer(depth=1),
    "dit240": lambda: workloads.diffusion_transformer(depth=240),
    **untuned.WORKLOADS,
}
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def load(name: str) -> Workload:
    """`name` may end in `:bfloat16`."""
    name, _, dtype = name.partition(":")
    workload = WORKLOADS[name]()
    return workload.to(DEVICE, getattr(torch, dtype or "float32"))


def with_size_one(workload: Workload) -> Workload | None:
    """The same model with each dynamic dim cut to 1, which needs a variant of its own. None if it is no new case."""
    if all(workload.inputs[name].shape[dim] == 1 for name, dim in workload.dynamic.items()):
        return None
    cut = {name: workload.inputs[name].narrow(dim, 0, 1) for name, dim in workload.dynamic.items()}
    dense = {name: each.clone(memory_format=torch.contiguous_format) for name, each in cut.items()}
    return Workload(workload.model, workload.inputs | dense, workload.dynamic)


def _prepare_for_torch(workload: Workload) -> None:
    """The same opaque attention op and the same dynamic dims, in torch's own terms."""
    use_opaque_attention(workload)
    mark_dynamic(workload)


def use_opaque_attention(workload: Workload) -> None:
    if isinstance(workload.model, dit.DiT):
        if not hasattr(torch.ops.peer, "attention"):
            op = torch.library.custom_op("peer::attention", mutates_args=())(_attention)
            op.register_fake(lambda q, k, v: torch.empty_like(q))
        workload.model.use_attention(torch.ops.peer.attention.default)


def mark_dynamic(workload: Workload) -> None:
    for name, dim in workload.dynamic.items():
        torch._dynamo.maybe_mark_dynamic(workload.inputs[name], dim)


def _attention(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> torch.Tensor:
    return dit.attention(q, k, v).contiguous()


def torch_compile(workload: Workload, **options: Any) -> Any:
    _prepare_for_torch(workload)
    if isinstance(workload, Decoding):  # `generate` calls the model itself, not a wrapper around it
        workload.model.forward = torch.compile(workload.model.forward, fullgraph=True, **options)
        return workload.model
    return torch.compile(workload.model, fullgraph=True, **options)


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

    compiled = torch_compile(workload, options={"freezing": True})  # a backend of its own
    with config.patch(freezing=True):
        workload.run(compiled)
    return compiled


def zentorch(workload: Workload) -> Any:
    """AMD's backend for `torch.compile`, with freezing as its guide advises. It is optional."""
    if DEVICE != "cpu" or importlib.util.find_spec("zentorch") is None:
        return None
    from torch._inductor import config

    importlib.import_module("zentorch")  # registers the backend
    compiled = torch_compile(workload, backend="zentorch")
    with config.patch(freezing=True):
        workload.run(compiled)
    return compiled


def magi_frozen(workload: Workload) -> Any:
    return workload.magi_compile(config_patch=lambda config: setattr(config, "frozen_weights", True))


def magi_with_graphs(workload: Workload) -> Any:
    return workload.magi_compile(config_patch=lambda config: setattr(config, "cudagraph_mode", "FULL"))


# Each returns what to call, or None where it does not apply. The peers that need an export are in `runtimes.py`.
SYSTEMS: dict[str, Callable[[Workload], Any]] = {
    "eager": lambda workload: workload.model,
    "compile": torch_compile,
    "compile-autotune": lambda workload: torch_compile(workload, mode="max-autotune"),
    "compile-blocks": torch_compile_blocks,
    "compile-frozen": torch_compile_frozen,
    "magi": lambda workload: workload.magi_compile(),
    "magi-frozen": magi_frozen,
    "zentorch": zentorch,
    "compile-graphs": lambda workload: torch_compile(workload, mode="reduce-overhead") if DEVICE == "cuda" else None,
    "magi-graphs": lambda workload: magi_with_graphs(workload) if DEVICE == "cuda" else None,
}
