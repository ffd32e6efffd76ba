"""Ancestral sampling from "Denoising Diffusion Probabilistic Models", plain and guided."""

import math
from typing import Literal

from pydantic import NonNegativeFloat
from torch import Tensor

from robeval.defenses.coarse import LinearDiffusion
from robeval.defenses.diffusion import clean_estimate
from robeval.defenses.stage import Stage, State, register_stage
from robeval.errors import InputError
from robeval.noise import Noise


@register_stage("ddpm")
class DDPM(LinearDiffusion):
    """Its coarse form leaves out the clipping, and takes a learned variance as the large one."""

    variance: Literal["fixed-large", "fixed-small", "learned"] = "fixed-large"
    clip: bool = True
    """Clip each clean estimate to [-1, 1]."""

    def step(self, state: State, context: Tensor, level: int, noise: Noise) -> State:
        (v,) = state
        predicted_noise, mixture = self.model.predict(v, level)
        clean = clean_estimate(v, predicted_noise, self.alpha_bar(level))
        mean = self._mean(v, clean.clamp(-1, 1) if self.clip else clean, level)
        variance = self._variance(level, mixture)
        mean = mean + variance * self.guide(v, context, level, noise.child("guide"))
        return (mean + (level > 1) * variance**0.5 * noise.normal(v),)

    def move(self, v: Tensor, predicted_noise: Tensor, z: Tensor, level: int) -> Tensor:
        mean = self._mean(v, clean_estimate(v, predicted_noise, self.alpha_bar(level)), level)
        return mean + (level > 1) * math.sqrt(self._fixed_variance(level)) * z

    def guide(self, v: Tensor, context: Tensor, level: int, noise: Noise) -> Tensor | float:
        """The gradient of the log-likelihood that steers the step."""
        return 0.0

    def _mean(self, v: Tensor, clean: Tensor, level: int) -> Tensor:
        here, there = self.alpha_bar(level), self.alpha_bar(level - 1)
        beta = 1 - here / there
        return (math.sqrt(there) * beta * clean + math.sqrt(1 - beta) * (1 - there) * v) / (
            1 - here
        )

    def _variance_bounds(self, level: int) -> tuple[float, float]:
        # The small variance is 0 at level 1, where its logarithm is taken from level 2.
        betas, k = self.model.schedule.betas, max(level, 2)
        small = betas[k - 1] * (1 - self.alpha_bar(k - 1)) / (1 - self.alpha_bar(k))
        return float(small), float(betas[level - 1])

    def _fixed_variance(self, level: int) -> float:
        return self._variance_bounds(level)[self.variance != "fixed-small"]

    def _variance(self, level: int, mixture: Tensor | None) -> Tensor | float:
        if self.variance != "learned":
            return self._fixed_variance(level)
        if mixture is None:
            raise InputError(
                f"The denoiser '{self.model.network.source}' predicts no variance. "
                "Set variance to fixed-large or fixed-small."
            )
        small, large = self._variance_bounds(level)
        return small * (math.log(large / small) * (mixture + 1) / 2).exp()


@register_stage("guided-ddpm")
class GuidedDDPM(DDPM):
    """From "Guided Diffusion Model for Adversarial Purification", with the squared distance."""

    guidance: NonNegativeFloat = 48000.0
    """The paper's 3 a / gamma: about this for a = 1000 and eps = 8/255."""

    def guide(self, v: Tensor, context: Tensor, level: int, noise: Noise) -> Tensor:
        scale = self.guidance * math.sqrt(1 / self.alpha_bar(level) - 1)
        return 2 * scale / v[0].numel() * (self.noised(context, level, noise) - v)

    def coarse(self, calls: int, same_noise: bool) -> Stage | None:
        """None: a coarse solve would lose the path from the input to every step."""
        return None
