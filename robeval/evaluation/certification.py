"""Denoised smoothing, from "(Certified!!) Adversarial Robustness for Free!", with the certificate
of "Certified Adversarial Robustness via Randomized Smoothing".
"""

import math
from typing import Literal

import numpy as np
from pydantic import BaseModel
from scipy.special import betaincinv, ndtri
from torch import Tensor

from robeval.cost import Cost
from robeval.defenses.defense import Defense
from robeval.defenses.diffusion import DenoiserSampler
from robeval.defenses.one_shot import OneShot
from robeval.defenses.stage import Stage, State
from robeval.errors import InputError
from robeval.evaluation.report import Record
from robeval.models.schedule import Schedule
from robeval.noise import Noise

ABSTAIN = -1
NOISE = "smoothing noise"


class _Gaussian(Stage):
    sigma: float

    def transform(self, images: Tensor, noise: Noise) -> Tensor:
        return images + self.sigma * noise.normal(images)


class _Denoise(OneShot):
    """Scales its input to the level and adds nothing: the noise is already there."""

    def start(self, context: Tensor, noise: Noise) -> State:
        return (math.sqrt(self.model.schedule.alpha_bar(self.t)) * context,)


def matching_timestep(schedule: Schedule, sigma: float) -> int:
    """The first 0-based index whose noise is at least `sigma`, doubled for the [-1, 1] range."""
    enough = schedule.alpha_bars[2:] <= 1 / (1 + 4 * sigma**2)
    if not enough.any():
        raise InputError(f"sigma {sigma:g} is past the end of the denoiser's schedule. Lower it.")
    return 1 + int(enough.argmax())


def smoothed(defense: Defense, sigma: float, timestep: int | None) -> tuple[Defense, int | None]:
    """Noise first, unclamped; then the defense, with one denoising call for its diffusion.

    Only noise on the input certifies the input, wherever the defense itself would add it.
    """
    stages: dict[str, Stage] = {NOISE: _Gaussian(sigma=sigma)}
    used = None
    for name, stage in defense.stages.items():
        if not isinstance(stage, DenoiserSampler):
            stages[name] = stage
        elif used is None:
            used = matching_timestep(stage.model.schedule, sigma) if timestep is None else timestep
            # Without its `size`: resizing would leave noise that is no longer white.
            stages[name] = _Denoise(model=stage.model, t=used + 1, clamp=True)
    if used is None and timestep is not None:
        raise InputError(f"'{defense.name}' has no denoiser, so it takes no timestep.")
    return Defense(stages, name=defense.name, precision=defense.precision), used


def certified_radius(hits: int, draws: int, sigma: float, alpha: float) -> float | None:
    """None to abstain. The bound on the class's probability is one-sided Clopper-Pearson."""
    lowest = betaincinv(hits, draws - hits + 1, alpha) if hits else 0
    return sigma * float(ndtri(lowest)) if lowest >= 0.5 else None


class Certificate(BaseModel):
    id: int
    label: int
    prediction: int
    """-1 if the smoothed classifier abstains."""
    radius: float
    seconds: float


class CertifiedCurve(BaseModel):
    sigma: float
    timestep: int | None
    largest_radius: float
    """That this many draws can certify."""
    abstained: float
    accuracy: list[float]
    """At each of the report's radii."""
    intervals: list[tuple[float, float]]
    cost: Cost
    images: list[Certificate]


def certified_counts(images: list[Certificate], radii: list[float]) -> list[int]:
    reached = np.array([image.radius for image in images if image.prediction == image.label])
    return [int((reached >= radius).sum()) for radius in radii]


class CertifiedReport(Record):
    kind: Literal["certify"] = "certify"
    radii: list[float]
    curves: list[CertifiedCurve]
    envelope: list[float]
    """The best sigma's accuracy at each radius. No one classifier has all of these."""
