"""The reverse VP-SDE of "Diffusion Models for Adversarial Purification", and its ODE."""

import math
from typing import ClassVar

from torch import Tensor

from robeval.defenses.coarse import LinearDiffusion
from robeval.defenses.stage import register_stage

LAST_LEVEL = 0.01
"""DiffPure stops at t = 1e-5, so its last step is a little shorter than the others."""


@register_stage("vp-sde")
class VPSDE(LinearDiffusion):
    """Euler-Maruyama, one step a level. Time is counted in levels, so no rounding can skip one."""

    score_weight: ClassVar[float] = 1.0

    def alpha_bar(self, level: float) -> float:
        return self.model.schedule.continuous_alpha_bar(level)

    def drift(self, v: Tensor, predicted_noise: Tensor, level: float) -> Tensor:
        score = predicted_noise / -math.sqrt(1 - self.alpha_bar(level))
        return self.model.schedule.rate(level) * (v / 2 + self.score_weight * score)

    def diffusion(self, level: float) -> float:
        return math.sqrt(self.model.schedule.rate(level))

    def move(self, v: Tensor, predicted_noise: Tensor, z: Tensor, level: int) -> Tensor:
        h = min(1, level - LAST_LEVEL)
        shake = self.diffusion(level) * math.sqrt(h) * z
        return v + h * self.drift(v, predicted_noise, level) + shake


@register_stage("probability-flow")
class ProbabilityFlow(VPSDE):
    """The ODE with the same marginals: half the score and no noise after the jump."""

    score_weight = 0.5

    def diffusion(self, level: float) -> float:
        return 0.0
