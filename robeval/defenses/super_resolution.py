"""Super-resolution, and the reduction back to the input's size."""

from typing import Any, Literal

import torch.nn.functional as F
from pydantic import PositiveInt, ValidationInfo, field_validator
from torch import Tensor

from robeval.defenses.stage import Stage, register_stage
from robeval.errors import InputError
from robeval.models.network import Network
from robeval.models.upscaler import load_upscaler
from robeval.noise import Noise


class Upscaling(Stage):
    downscale: Literal["bilinear", "bicubic", "nearest", "none"] = "bilinear"
    """With "none", the later stages and the classifier get the larger image."""
    antialias: bool = False
    """Without it, bilinear halving is exactly the mean of each 2x2 block."""

    role = "sr"

    def reduced(self, large: Tensor, images: Tensor) -> Tensor:
        if self.downscale == "none":
            return large
        antialias = self.antialias and self.downscale != "nearest"
        return F.interpolate(large, images.shape[2:], mode=self.downscale, antialias=antialias)


@register_stage("super-resolution")
class SuperResolution(Upscaling):
    scale: PositiveInt = 2
    model: Network

    @field_validator("model", mode="before")
    @classmethod
    def _load(cls, model: Any, info: ValidationInfo) -> Network:
        return load_upscaler(model, info.data.get("scale", 2))

    def transform(self, images: Tensor, noise: Noise) -> Tensor:
        large = self.model(images)
        if tuple(large.shape[2:]) != tuple(self.scale * side for side in images.shape[2:]):
            raise InputError(
                f"'{self.model.source}' enlarges {large.shape[-1] / images.shape[-1]:g} times, "
                f"but scale is {self.scale}. Set scale to match, or choose another model."
            )
        return self.reduced(large, images)
