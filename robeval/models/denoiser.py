"""One calling convention for every diffusion network."""

import copy
from collections.abc import Callable
from typing import Any, Literal, NamedTuple, Self, get_args

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from robeval.errors import InputError, unknown_name
from robeval.models.network import as_network
from robeval.models.references import load_reference
from robeval.models.schedule import Schedule

Target = Literal["noise", "sample", "v", "edm"]


class Prediction(NamedTuple):
    noise: Tensor
    variance: Tensor | None
    """Improved DDPM's output in [-1, 1], between the two fixed variances, if the network has it."""


class Denoiser(nn.Module):
    """Predicts the noise in images scaled to [-1, 1].

    Args:
        network: called as `network(noisy, timestep)`, with one timestep an image. If it
            `predicts` "edm", it is called as `network(image + sigma * noise, sigma)` and returns
            the clean image.
        predicts: what the network returns: "noise", "sample", "v" or "edm".
        schedule: the schedule it was trained on; DDPM's linear one by default.
        timestep: maps 1-based levels to the network's timesteps; `level - 1` by default.
        size_multiple: images are padded to a multiple of this, and the result is cropped.
    """

    def __init__(
        self,
        network: nn.Module,
        *,
        predicts: Target = "noise",
        schedule: Schedule | None = None,
        timestep: Callable[[Tensor], Tensor] | None = None,
        size_multiple: int = 1,
    ) -> None:
        super().__init__()
        if predicts not in get_args(Target):
            raise unknown_name("prediction type", predicts, get_args(Target))
        self.network = as_network(network)
        self.predicts = predicts
        self.schedule = schedule or Schedule.linear()
        self.timestep = timestep
        self.size_multiple = size_multiple

    def forward(self, noisy: Tensor, level: float) -> Tensor:
        """The noise in `sqrt(alpha_bar) * image + sqrt(1 - alpha_bar) * noise`."""
        return self.predict(noisy, level).noise

    def predict(self, noisy: Tensor, level: float) -> Prediction:
        # Whole levels stay integers, for networks that look their timestep up in a table.
        dtype = torch.int64 if level == int(level) else noisy.dtype
        levels = torch.full((len(noisy),), level, dtype=dtype, device=noisy.device)
        alpha_bar = noisy.new_full((len(noisy), 1, 1, 1), self.schedule.alpha_bar(level))
        variance = torch.full_like(alpha_bar, 1 - self.schedule.alpha_bar(level))
        return self._predict(noisy, levels, alpha_bar.sqrt(), variance.sqrt())

    def denoise(self, noisy: Tensor, sigma: Tensor) -> Tensor:
        """The clean estimate D(u, sigma) of `image + sigma * noise`; `sigma` is N x 1 x 1 x 1."""
        signal = (1 + sigma**2).rsqrt()
        levels = self.schedule.level_of(sigma.flatten())
        return noisy - sigma * self._predict(signal * noisy, levels, signal, signal * sigma).noise

    def _predict(self, noisy: Tensor, levels: Tensor, signal: Tensor, spread: Tensor) -> Prediction:
        if self.predicts == "edm":
            output = self._call(noisy / signal, (spread / signal).flatten())
        else:
            output = self._call(noisy, self.timestep(levels) if self.timestep else levels - 1)
        channels = noisy.shape[1]
        output, variance = output[:, :channels], output[:, channels:]
        if self.predicts == "v":
            output = signal * output + spread * noisy
        elif self.predicts != "noise":
            output = (noisy - signal * output) / spread
        return Prediction(output, variance if variance.numel() else None)

    def _call(self, noisy: Tensor, condition: Tensor) -> Tensor:
        count, channels, height, width = noisy.shape
        padded = mirrored_to_multiple(noisy, self.size_multiple)
        output: Tensor = self.network(padded, condition)
        if output.shape not in [(count, c, *padded.shape[2:]) for c in (channels, 2 * channels)]:
            raise InputError(
                f"The denoiser '{self.network.source}' turned shape {tuple(padded.shape)} into "
                f"{tuple(output.shape)}. It must return its input's shape."
            )
        # The noise has the default layout, and arithmetic across two layouts is slow.
        return output[:, :, :height, :width].contiguous()

    def in_bfloat16(self) -> Self:
        lowered = copy.copy(self)
        lowered._modules = {"network": self.network.in_bfloat16()}
        return lowered

    def identity(self) -> dict[str, Any]:
        levels = torch.tensor([1.0, len(self.schedule)])
        return self.network.identity() | {
            "predicts": self.predicts,
            "betas": [float(beta) for beta in np.quantile(self.schedule.betas, [0, 0.5, 1])],
            "timesteps": (self.timestep(levels) if self.timestep else levels - 1).tolist(),
        }


def mirrored_to_multiple(images: Tensor, multiple: int) -> Tensor:
    height, width = images.shape[2:]
    if height % multiple == width % multiple == 0:
        return images
    # Repeating the border would put streaks where the network expects white noise.
    mode = "reflect" if min(height, width) >= multiple else "replicate"
    return F.pad(images, (0, -width % multiple, 0, -height % multiple), mode=mode)


def load_denoiser(model: str | nn.Module) -> Denoiser:
    """A denoiser from a reference, or from a module that predicts noise."""
    loaded = load_reference("denoiser", model, "denoisers") if isinstance(model, str) else model
    if isinstance(loaded, Denoiser):
        return loaded
    return Denoiser(as_network(loaded, model))
