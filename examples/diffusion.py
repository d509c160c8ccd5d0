"""A diffusers pipeline with a step cache and a VAE. It is a small, untrained Flux, so that nothing is downloaded.

The step cache decides in Python whether to skip the later blocks. That is a graph break, which gives one warning.
"""

import torch
from diffusers import (
    AutoencoderKL,
    FirstBlockCacheConfig,
    FlowMatchEulerDiscreteScheduler,
    FluxPipeline,
    FluxTransformer2DModel,
)

from magi_compiler import explain, magi_compile

torch.manual_seed(0)
transformer = FluxTransformer2DModel(
    in_channels=16,
    num_layers=3,
    num_single_layers=0,
    attention_head_dim=16,
    num_attention_heads=2,
    joint_attention_dim=24,
    pooled_projection_dim=12,
    axes_dims_rope=(4, 6, 6),
)
vae = AutoencoderKL(block_out_channels=(16,), norm_num_groups=4, shift_factor=0.1)
no_text = dict.fromkeys(["text_encoder", "tokenizer", "text_encoder_2", "tokenizer_2"])
pipe = FluxPipeline(FlowMatchEulerDiscreteScheduler(), vae.eval(), transformer=transformer.eval(), **no_text)
pipe.transformer.enable_cache(FirstBlockCacheConfig(threshold=0.2))
magi_compile(pipe)

result = []
for steps in (12, 20):
    prompt = {"prompt_embeds": torch.randn(1, 7, 24), "pooled_prompt_embeds": torch.randn(1, 12)}
    result.append(pipe(**prompt, height=16, width=24, num_inference_steps=steps, output_type="pt").images)
print(explain(pipe.transformer), explain(pipe.vae), sep="\n")
