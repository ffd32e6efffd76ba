"""torchsde's continuous adjoint, which published evaluations use. It is approximate."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from robeval.defenses.stage import Solve, State
from robeval.defenses.vp_sde import LAST_LEVEL, VPSDE, ProbabilityFlow
from robeval.noise import Noise


class _Equation(nn.Module):
    """The sampler's SDE on flattened images. Time is minus the level, as it must increase."""

    noise_type, sde_type = "diagonal", "ito"

    def __init__(self, sampler: VPSDE, shape: torch.Size) -> None:
        super().__init__()
        self.sampler, self.shape = sampler, shape

    def f(self, time: Tensor, y: Tensor) -> Tensor:
        v, level = y.view(self.shape), -float(time)
        # No network was trained below level 1, where the backward solve begins.
        return self.sampler.drift(v, self.sampler.model(v, max(level, 1)), level).flatten(1)

    def g(self, time: Tensor, y: Tensor) -> Tensor:
        return torch.full_like(y, self.sampler.diffusion(-float(time)))


class _KeyedPath:
    """The Brownian path through the sampler's own draws, straight within each level."""

    levy_area_approximation = "none"

    def __init__(self, noise: Noise, like: Tensor, first_level: int) -> None:
        self.noise, self.like, self.first_level = noise, like, first_level
        self.shape, self.dtype, self.device = like.shape, like.dtype, like.device

    def __call__(self, start: Tensor, end: Tensor, **_: Any) -> Tensor:
        high, low = -float(start), -float(end)
        increment = torch.zeros_like(self.like)
        for level in range(math.floor(low) + 1, math.ceil(high) + 1):
            floor = max(level - 1, LAST_LEVEL)
            overlap = min(high, level) - max(low, floor)
            z = self.noise.child(self.first_level - level).normal(self.like)
            increment += overlap / math.sqrt(level - floor) * z
        return increment


class AdjointSDE(VPSDE):
    """The same forward solve; backwards, states are rebuilt by integrating from the output."""

    @property
    def graph_steps(self) -> int:
        return 1

    def gradient_steps(self, kept_share: float) -> tuple[int, int]:
        return 2 * self.forward_steps, self.forward_steps

    def advance(self, state: State, context: Tensor, noise: Noise, solve: Solve) -> State:
        if solve.probing or not self.first_level:
            return super().advance(state, context, noise, solve)
        import torchsde

        (v,) = state
        flat = v.flatten(1)
        solution = torchsde.sdeint_adjoint(
            _Equation(self, v.shape),
            flat,
            torch.tensor([-self.first_level, -LAST_LEVEL], dtype=torch.float64, device=v.device),
            bm=_KeyedPath(noise, flat.detach(), self.first_level),
            method="euler",
            adjoint_method="euler",
            dt=1,
            adjoint_params=(),
        )
        return (solution[-1].view(v.shape),)


class AdjointFlow(AdjointSDE, ProbabilityFlow):
    pass


ADJOINTS: dict[type, type[AdjointSDE]] = {VPSDE: AdjointSDE, ProbabilityFlow: AdjointFlow}
