"""Serving workloads from other families of models. Those with random weights have a checkpoint's sizes or smaller."""

import torch

from magi_compiler.demo import workloads
from magi_compiler.demo.workloads import Workload


def padded_texts(name: str, lengths: torch.Tensor, tokens: int) -> Workload:
    """A text model on a batch of random texts with these lengths, each padded to `tokens`."""
    model = workloads.pretrained(name).model
    mask = torch.arange(tokens) < lengths[:, None]
    ids = torch.randint(model.config.vocab_size, mask.shape).where(mask, model.config.pad_token_id)
    inputs = {"input_ids": ids, "attention_mask": mask.long()}
    return Workload(model, inputs, dict.fromkeys(inputs, 1))


def rerank() -> Workload:
    """A cross-encoder on 16 pairs that are padded to 128 tokens. Half of the tokens are padding."""
    return padded_texts("cross-encoder/ms-marco-MiniLM-L6-v2", torch.linspace(112, 16, 16), 128)


def depthwise() -> Workload:
    """MobileNetV2 on 8 images, with random weights."""
    import transformers

    torch.manual_seed(0)
    model = transformers.MobileNetV2ForImageClassification(transformers.MobileNetV2Config(num_labels=1000))
    pixels = torch.randn(8, 3, 224, 224)
    for norm in (each for each in model.modules() if isinstance(each, torch.nn.BatchNorm2d)):
        norm.momentum = 1.0
        torch.nn.init.ones_(norm.bias)  # keeps most values between ReLU6's bends, so that rounding errors do not grow
    with torch.no_grad():
        model.train()(pixels[:2])  # sets the norms' statistics, without which the activations would fade to zero
    return Workload(model.eval(), {"pixel_values": pixels}, {"pixel_values": 0})


def windows() -> Workload:
    """Swin-T on 4 images, with random weights."""
    import transformers

    torch.manual_seed(0)
    model = transformers.SwinForImageClassification(transformers.SwinConfig(num_labels=1000))
    return Workload(model.eval(), {"pixel_values": torch.randn(4, 3, 224, 224)}, {"pixel_values": 0})


def speech() -> Workload:
    """The encoder of whisper-tiny on 30 seconds of sound."""
    import transformers

    encoder = transformers.WhisperModel.from_pretrained("openai/whisper-tiny", dtype=torch.float32).encoder
    torch.manual_seed(0)
    return Workload(encoder.eval(), {"input_features": torch.randn(1, 80, 3000)}, {"input_features": 0})


def experts() -> Workload:
    """A Mixtral of 4 layers on 512 tokens, with random weights. Each token goes to 2 of 8 experts."""
    import transformers

    torch.manual_seed(0)
    sizes = {"hidden_size": 512, "intermediate_size": 1024, "num_attention_heads": 8, "num_key_value_heads": 4}
    config = transformers.MixtralConfig(vocab_size=8000, num_hidden_layers=4, use_cache=False, **sizes)
    inputs = {"input_ids": torch.randint(config.vocab_size, (1, 512))}
    return Workload(transformers.MixtralModel(config).eval(), inputs, {"input_ids": 1})


def unet() -> Workload:
    """A text-conditioned UNet of diffusers on two latents of 32 x 32, with random weights."""
    import diffusers

    torch.manual_seed(0)
    model = diffusers.UNet2DConditionModel(
        block_out_channels=(128, 256, 256),
        down_block_types=("CrossAttnDownBlock2D", "CrossAttnDownBlock2D", "DownBlock2D"),
        up_block_types=("UpBlock2D", "CrossAttnUpBlock2D", "CrossAttnUpBlock2D"),
        layers_per_block=1,
        attention_head_dim=4,
        cross_attention_dim=512,
    )
    inputs = {
        "sample": torch.randn(2, 4, 32, 32),
        "timestep": torch.tensor([500, 500]),
        "encoder_hidden_states": torch.randn(2, 77, 512),
    }
    return Workload(model.eval(), inputs, dict.fromkeys(inputs, 0))
