"""The strided sampler of "Denoising Diffusion Implicit Models", which PuriFlow calls VE-SDE."""

import math
from collections.abc import Sequence

from pydantic import Field, PositiveInt
from torch import Tensor

from robeval.defenses.coarse import LinearDiffusion
from robeval.defenses.diffusion import clean_estimate
from robeval.defenses.stage import register_stage


def strided_step(
    v: Tensor, predicted_noise: Tensor, z: Tensor, here: float, there: float, eta: float
) -> Tensor:
    """From the level whose alpha_bar is `here` to the one whose alpha_bar is `there`."""
    fresh = eta * math.sqrt((1 - here / there) * (1 - there) / (1 - here))
    kept = math.sqrt(max(1 - there - fresh**2, 0))
    clean = clean_estimate(v, predicted_noise, here)
    return math.sqrt(there) * clean + kept * predicted_noise + fresh * z


@register_stage("ddim")
class DDIM(LinearDiffusion):
    """Levels t, t - interval, ..., and then 0."""

    interval: PositiveInt = 1
    eta: float = Field(default=0.0, ge=0, le=1)
    """0 adds no noise after the jump; 1 is a strided DDPM."""

    def levels(self) -> Sequence[int]:
        return range(self.first_level, 0, -self.interval)

    def move(self, v: Tensor, predicted_noise: Tensor, z: Tensor, level: int) -> Tensor:
        there = self.alpha_bar(max(level - self.interval, 0))
        return strided_step(v, predicted_noise, z, self.alpha_bar(level), there, self.eta)
