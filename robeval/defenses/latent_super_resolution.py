"""Super-resolution from "High-Resolution Image Synthesis with Latent Diffusion Models"."""

from collections.abc import Sequence
from typing import Annotated

import torch
from pydantic import BeforeValidator, Field, PositiveInt
from torch import Tensor

from robeval.defenses.ddim import strided_step
from robeval.defenses.sampler import Sampler
from robeval.defenses.stage import State, register_stage
from robeval.defenses.super_resolution import Upscaling
from robeval.models.latent_upscaler import LatentUpscaler, load_latent_upscaler
from robeval.noise import Noise


@register_stage("latent-super-resolution")
class LatentSuperResolution(Sampler, Upscaling):
    """DDIM from random latents, conditioned on the image, and then the decoder."""

    model: Annotated[LatentUpscaler, BeforeValidator(load_latent_upscaler)]
    steps: PositiveInt = 5
    eta: float = Field(default=0.0, ge=0, le=1)

    # The decoder rounds latents to its codebook, and passes gradients straight through.
    exact_label = "exact, with bpda through the quantiser"

    def levels(self) -> Sequence[int]:
        return self.model.levels(self.steps)

    def context(self, images: Tensor) -> Tensor:
        return 2 * images - 1

    def start(self, context: Tensor, noise: Noise) -> State:
        return (noise.normal(context[:, :1].expand(-1, self.model.latent_channels, -1, -1)),)

    def step(self, state: State, context: Tensor, level: int, noise: Noise) -> State:
        (latents,), schedule = state, self.model.schedule
        timestep = torch.full((len(latents),), level - 1, device=latents.device)
        predicted_noise = self.model(torch.cat([latents, context], dim=1), timestep)
        last_level = 0 if self.model.scheduler.config.set_alpha_to_one else 1
        there = schedule.alpha_bar(max(level - len(schedule) // self.steps, last_level))
        here, z = schedule.alpha_bar(level), noise.normal(latents)
        return (strided_step(latents, predicted_noise, z, here, there, self.eta),)

    def finish(self, state: State, images: Tensor) -> Tensor:
        return self.reduced((self.model.decoder(state[0]).clamp(-1, 1) + 1) / 2, images)
