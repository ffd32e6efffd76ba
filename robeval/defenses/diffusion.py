"""What diffusion purifiers share: the denoiser, the [-1, 1] range and the forward jump."""

import math
from collections.abc import Sequence
from typing import Annotated, Any, Self

import torch.nn.functional as F
from pydantic import BeforeValidator, Field, NonNegativeInt
from torch import Tensor

from robeval.defenses.sampler import Sampler
from robeval.defenses.stage import State
from robeval.errors import InputError
from robeval.limits import LARGEST_SIDE
from robeval.models.denoiser import Denoiser, load_denoiser
from robeval.noise import Noise


def resized(images: Tensor, size: Sequence[int]) -> Tensor:
    if tuple(images.shape[2:]) == tuple(size):
        return images
    return F.interpolate(images, tuple(size), mode="bilinear")


class DenoiserSampler(Sampler):
    """A sampler whose state and context are in [-1, 1] units, with a denoiser as `model`."""

    model: Annotated[Denoiser, BeforeValidator(load_denoiser)]
    size: Annotated[int, Field(gt=0, le=LARGEST_SIDE)] | None = None
    """Purify at this many pixels square, resizing bilinearly there and back."""

    role = "diffusion"

    def context(self, images: Tensor) -> Tensor:
        return 2 * (resized(images, (self.size, self.size)) if self.size else images) - 1

    def finish(self, state: State, images: Tensor) -> Tensor:
        return resized((state[0] + 1) / 2, images.shape[2:])

    def in_bfloat16(self) -> Self:
        return self.model_copy(update={"model": self.model.in_bfloat16()})


class Diffusion(DenoiserSampler):
    """Jump to level `t`, then step back down: by default one level at a time."""

    t: NonNegativeInt = 100
    reverse_t: NonNegativeInt | None = None
    """The level that the reverse process starts from, if not `t`."""

    def model_post_init(self, _: Any) -> None:
        if (level := max(self.t, self.first_level)) > len(self.model.schedule):
            raise InputError(
                f"Level {level} is past the end of the denoiser's schedule. "
                f"Choose t and reverse_t from 0 to {len(self.model.schedule)}."
            )

    @property
    def first_level(self) -> int:
        return self.t if self.reverse_t is None else self.reverse_t

    def levels(self) -> Sequence[int]:
        return range(self.first_level, 0, -1)

    def noised(self, clean: Tensor, level: int, noise: Noise) -> Tensor:
        alpha_bar = self.model.schedule.alpha_bar(level)
        return math.sqrt(alpha_bar) * clean + math.sqrt(1 - alpha_bar) * noise.normal(clean)

    def start(self, context: Tensor, noise: Noise) -> State:
        return (self.noised(context, self.t, noise),)


def clean_estimate(noisy: Tensor, predicted_noise: Tensor, alpha_bar: float) -> Tensor:
    return (noisy - math.sqrt(1 - alpha_bar) * predicted_noise) / math.sqrt(alpha_bar)


def implied_noise(noisy: Tensor, clean: Tensor, alpha_bar: float) -> Tensor:
    return (noisy - math.sqrt(alpha_bar) * clean) / math.sqrt(1 - alpha_bar)
