"""A diffusers denoising loop, at two resolutions, with and without guidance. The model is small and untrained."""

import copy

import torch
from diffusers import FlowMatchEulerDiscreteScheduler, SD3Transformer2DModel

from magi_compiler import explain, magi_compile

torch.manual_seed(0)
eager = SD3Transformer2DModel(
    sample_size=16,
    in_channels=4,
    out_channels=4,
    num_layers=4,
    attention_head_dim=16,
    num_attention_heads=2,
    joint_attention_dim=24,
    caption_projection_dim=32,
    pooled_projection_dim=12,
    pos_embed_max_size=16,
).eval()
batched = {"timestep": 0, "encoder_hidden_states": 0, "pooled_projections": 0}
model = magi_compile(copy.deepcopy(eager), dynamic_arg_dims={"hidden_states": [0, 2, 3], **batched})


@torch.no_grad()
def denoise(transformer, height: int, width: int, guidance: float) -> torch.Tensor:
    torch.manual_seed(1)
    scheduler = FlowMatchEulerDiscreteScheduler()
    scheduler.set_timesteps(6)
    copies = 2 if guidance > 1 else 1  # guidance runs each latent with and without its prompt
    latents = torch.randn(2, 4, height, width)
    prompt, pooled = torch.randn(2 * copies, 5, 24), torch.randn(2 * copies, 12)
    for timestep in scheduler.timesteps:
        noise = transformer(
            hidden_states=torch.cat([latents] * copies),
            timestep=timestep.expand(2 * copies),
            encoder_hidden_states=prompt,
            pooled_projections=pooled,
        ).sample
        if copies == 2:
            noise = torch.lerp(*noise.chunk(2), guidance)
        latents = scheduler.step(noise, timestep, latents).prev_sample
    return latents


for settings in ((16, 16, 4.0), (24, 12, 4.0), (16, 16, 1.0)):
    torch.testing.assert_close(denoise(model, *settings), denoise(eager, *settings), rtol=1e-3, atol=1e-3)
print(explain(model))
