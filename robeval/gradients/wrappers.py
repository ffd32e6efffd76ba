"""Stages that wrap a real one."""

from dataclasses import replace

import torch
from torch import Tensor

from robeval.defenses.diffusion import resized
from robeval.defenses.stage import Solve, Stage
from robeval.noise import Noise


class RowByRow(Stage):
    """Gives each row its own noise, for a stage that would draw once for the whole batch."""

    real: Stage

    @property
    def forward_steps(self) -> int:
        return self.real.forward_steps

    @property
    def backward_steps(self) -> int:
        return self.real.backward_steps

    def run(self, images: Tensor, noise: Noise, solve: Solve) -> Tensor:
        rows = enumerate(images.split(1))
        return torch.cat([self.real(row.clone(), noise[i : i + 1], solve) for i, row in rows])


class PulledBack(Stage):
    """The real output, with the gradient of `substitute` on the same noise, or else BPDA's."""

    real: Stage
    substitute: Stage | None = None

    @property
    def forward_steps(self) -> int:
        return self.real.forward_steps

    @property
    def backward_steps(self) -> int:
        return self.substitute.forward_steps if self.substitute else 0

    def run(self, images: Tensor, noise: Noise, solve: Solve) -> Tensor:
        with torch.no_grad():
            output = self.real(images, noise, replace(solve, step_loss=None))
        likeness = self.substitute(images, noise, solve) if self.substitute else images
        likeness = resized(likeness, output.shape[2:])
        return output + (likeness - likeness.detach())
