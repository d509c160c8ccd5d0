"""The models that the demo and the benchmarks run, each with example inputs and their dynamic dims."""

from dataclasses import dataclass
from typing import Any

import torch

from magi_compiler.demo import dit
from magi_compiler.errors import MagiError


@dataclass
class Workload:
    model: Any
    inputs: dict[str, torch.Tensor]
    dynamic: dict[str, int]

    def run(self, model: Any = None) -> torch.Tensor:
        """Call the model on the example inputs, and return its first output."""
        output = (self.model if model is None else model)(**self.inputs)
        return output if isinstance(output, torch.Tensor) else output[0]  # type: ignore[no-any-return]

    def to(self, device: str, dtype: torch.dtype = torch.float32) -> "Workload":
        model = self.model.to(device, dtype) if isinstance(self.model, torch.nn.Module) else self.model
        inputs = {name: x.to(device, dtype if x.is_floating_point() else None) for name, x in self.inputs.items()}
        return Workload(model, inputs, self.dynamic)

    def magi_compile(self, **options: Any) -> Any:
        from magi_compiler.api import magi_compile

        if isinstance(self.model, dit.DiT):
            self.model.use_attention(dit.register_attention())
        return magi_compile(self.model, dynamic_arg_dims=self.dynamic, **options)


def diffusion_transformer(depth: int = 24, width: int = 384, heads: int = 6, tokens: int = 128) -> Workload:
    torch.manual_seed(0)
    model = dit.DiT(depth, width, heads).eval()
    return Workload(model, model.example(2, tokens), {"x": 1})


def pretrained(name: str) -> Workload:
    """Load a Hugging Face model, with an input of 1 x 32 tokens for a text model or one image for an image model."""
    try:
        import transformers
    except ImportError:
        raise MagiError("A Hugging Face model needs transformers. Install it: pip install transformers") from None
    transformers.logging.disable_progress_bar()
    try:
        config = transformers.AutoConfig.from_pretrained(name)
        kind = getattr(transformers, (config.architectures or ["AutoModel"])[0], transformers.AutoModel)
        model = kind.from_pretrained(name, dtype=torch.float32).eval()
    except (OSError, ValueError) as error:
        cause = str(error).strip().splitlines()[0]
        raise MagiError(f"The model {name!r} cannot be loaded: {cause} Check its name, and your connection.") from None
    torch.manual_seed(0)
    if model.main_input_name == "input_ids":
        names = ["input_ids", *(["decoder_input_ids"] if config.is_encoder_decoder else [])]
        vocabulary = model.get_input_embeddings().num_embeddings
        return Workload(model, {each: torch.randint(vocabulary, (1, 32)) for each in names}, dict.fromkeys(names, 1))
    if model.main_input_name == "pixel_values" and not config.is_encoder_decoder:
        side = getattr(config, "image_size", 224)
        image = torch.randn(1, getattr(config, "num_channels", 3), side, side)
        return Workload(model, {"pixel_values": image}, {"pixel_values": 0})
    raise MagiError(
        f"The demo cannot make an input for {name!r}, which takes {model.main_input_name}. Pick a text or image model."
    )
