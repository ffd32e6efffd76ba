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
    def graph_steps(self) -> int:
        return self.real.graph_steps

    def gradient_steps(self, kept_share: float) -> tuple[int, int]:
        return self.real.gradient_steps(kept_share)

    def run(self, images: Tensor, noise: Noise, solve: Solve) -> Tensor:
        solves = [replace(solve, step_losses=[]) for _ in images]
        rows = [
            self.real(x[None].clone(), noise[i : i + 1], solves[i]) for i, x in enumerate(images)
        ]
        solve.step_losses += map(torch.cat, zip(*(own.step_losses for own in solves), strict=True))
        return torch.cat(rows)


class PulledBack(Stage):
    """The real output, with the gradient of `substitute` on the same noise, or else BPDA's."""

    real: Stage
    substitute: Stage | None = None

    @property
    def forward_steps(self) -> int:
        return self.real.forward_steps

    @property
    def graph_steps(self) -> int:
        return self.substitute.forward_steps if self.substitute else 0

    def gradient_steps(self, kept_share: float) -> tuple[int, int]:
        forward, backward = (
            self.substitute.gradient_steps(kept_share) if self.substitute else (0, 0)
        )
        return self.real.forward_steps + forward, backward

    def run(self, images: Tensor, noise: Noise, solve: Solve) -> Tensor:
        with torch.no_grad():
            output = self.real(images, noise, replace(solve, step_loss=None))
        if not (torch.is_grad_enabled() and images.requires_grad):
            return output
        likeness = self.substitute(images, noise, solve) if self.substitute else images
        likeness = resized(likeness, output.shape[2:])
        if likeness.shape[1] != output.shape[1]:
            likeness = likeness.mean(1, keepdim=True)
        return output + (likeness - likeness.detach())
