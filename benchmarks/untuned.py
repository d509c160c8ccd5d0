"""Ten more architectures at full width, with random weights, to see how speed carries over to other models."""

import functools
from typing import Any

import torch

from magi_compiler.demo.workloads import Workload

LAYERS = 4  # of the models whose layers are all equal


def _model(name: str, **sizes: Any) -> Any:
    import transformers

    kind = getattr(transformers, name)
    torch.manual_seed(0)
    return kind(kind.config_class(**sizes)).eval()


def _images(name: str, batch: int, side: int = 224, **sizes: Any) -> Workload:
    model, pixels = _model(name, **sizes), torch.randn(batch, 3, side, side)
    for norm in (each for each in model.modules() if isinstance(each, torch.nn.BatchNorm2d)):
        norm.momentum = 1.0
        torch.nn.init.ones_(norm.weight)
        torch.nn.init.ones_(norm.bias)  # keeps most values off the activations' bends, where rounding errors grow
    with torch.no_grad():
        model.train()(pixels)  # sets the norms' statistics, without which the activations would fade to zero
    return Workload(model.eval(), {"pixel_values": pixels}, {"pixel_values": 0})


def _texts(name: str, **sizes: Any) -> Workload:
    model = _model(name, **sizes).requires_grad_(False)  # or FlopCounterMode fails on a weight that is an argument
    return Workload(model, {"input_ids": torch.randint(3, 30000, (2, 256))}, {"input_ids": 1})


def _sound() -> Workload:
    model = _model("Wav2Vec2Model", num_hidden_layers=LAYERS)
    return Workload(model, {"input_values": torch.randn(1, 48000)}, {"input_values": 0})


_EFFICIENTNET_B0 = {"width_coefficient": 1.0, "depth_coefficient": 1.0, "hidden_dim": 1280, "initializer_range": 0.1}
_DEBERTA_V3 = {"hidden_size": 768, "num_attention_heads": 12, "intermediate_size": 3072, "vocab_size": 30000}
_DEBERTA_V3 |= {"relative_attention": True, "position_buckets": 256, "pos_att_type": ["p2c", "c2p"]}
_BUILDERS = {
    "convnext": (_images, "ConvNextModel", {"batch": 2}),
    "efficientnet": (_images, "EfficientNetModel", {"batch": 4, **_EFFICIENTNET_B0}),
    "regnet": (_images, "RegNetModel", {"batch": 2}),
    "mobilevit": (_images, "MobileViTModel", {"batch": 2, "side": 256}),
    "segformer": (_images, "SegformerForSemanticSegmentation", {"batch": 1, "side": 512}),
    "dinov2": (_images, "Dinov2Model", {"batch": 2, "num_hidden_layers": LAYERS}),
    "deberta": (_texts, "DebertaV2Model", {"num_hidden_layers": LAYERS, **_DEBERTA_V3}),
    "modernbert": (_texts, "ModernBertModel", {"num_hidden_layers": LAYERS}),
    "t5-encoder": (_texts, "T5EncoderModel", {"num_layers": LAYERS}),
}
WORKLOADS = {name: functools.partial(build, kind, **sizes) for name, (build, kind, sizes) in _BUILDERS.items()}
WORKLOADS["wav2vec2"] = _sound
