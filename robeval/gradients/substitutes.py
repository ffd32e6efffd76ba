"""Stages that give the real output, and the gradient of something else."""

from dataclasses import replace

import torch
from torch import Tensor

from robeval.defenses.diffusion import resized
from robeval.defenses.stage import Solve, Stage
from robeval.noise import Noise


class PulledBack(Stage):
    """Backwards through `substitute`, on the same noise; with none, through the identity (BPDA)."""

    real: Stage
    substitute: Stage | None = None

    @property
    def forward_steps(self) -> int:
        return self.real.forward_steps + self.backward_steps

    @property
    def backward_steps(self) -> int:
        return self.substitute.forward_steps if self.substitute else 0

    def run(self, images: Tensor, noise: Noise, solve: Solve) -> Tensor:
        with torch.no_grad():
            output = self.real(images, noise, replace(solve, step_loss=None))
        likeness = self.substitute(images, noise, solve) if self.substitute else images
        likeness = resized(likeness, output.shape[2:])
        return output + (likeness - likeness.detach())
