"""Noise schedules. Level k is 1-based: level 0 is the clean image, and its array index is k - 1."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor


class Schedule:
    """A variance-preserving schedule, given by its betas."""

    def __init__(self, betas: Sequence[float]) -> None:
        self.betas = np.asarray(betas, dtype=np.float64)
        self.alpha_bars = np.concatenate([[1.0], np.cumprod(1 - self.betas)])
        line = np.linspace(self.betas[0], self.betas[-1], len(self))
        self._linear = np.allclose(self.betas, line, rtol=1e-5, atol=0)

    @classmethod
    def linear(cls, levels: int = 1000) -> "Schedule":
        """DDPM's schedule: beta(t) rises from 0.1 to 20, in `levels` steps."""
        return cls((np.linspace(0.1, 20, levels) / levels).tolist())

    def __len__(self) -> int:
        return len(self.betas)

    def alpha_bar(self, level: float) -> float:
        """The discrete product of 1 - beta up to `level`."""
        return float(np.interp(level, np.arange(len(self) + 1), self.alpha_bars))

    def rate(self, level: float) -> float:
        """The continuous beta(t) dt of one level. A linear schedule has DiffPure's closed form."""
        if self._linear:
            return float(self.betas[0] + (self.betas[-1] - self.betas[0]) * level / len(self))
        return float(np.interp(level, np.arange(1, len(self) + 1), self.betas))

    def continuous_alpha_bar(self, level: float) -> float:
        if self._linear:
            return math.exp(-level * (self.rate(0) + self.rate(level)) / 2)
        return self.alpha_bar(level)

    def level_of(self, sigma: Tensor) -> Tensor:
        """The real-valued level at which sqrt((1 - alpha_bar) / alpha_bar) is `sigma`."""
        with np.errstate(divide="ignore"):
            sigmas = torch.from_numpy(np.sqrt(1 / self.alpha_bars - 1)).to(sigma)
        above = torch.searchsorted(sigmas, sigma.contiguous()).clamp(1, len(self))
        return above - (sigmas[above] - sigma) / (sigmas[above] - sigmas[above - 1])
