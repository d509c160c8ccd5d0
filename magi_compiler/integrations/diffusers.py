"""The conventions of diffusers."""

from typing import Any

from magi_compiler.integrations.base import is_from


def is_model(value: Any) -> bool:
    """Whether the value is a denoiser, an autoencoder or the like. All its tensor arguments may vary in size."""
    return is_from(value, "diffusers.models.modeling_utils")


def is_pipeline(value: Any) -> bool:
    return is_from(value, "diffusers.pipelines.pipeline_utils")
