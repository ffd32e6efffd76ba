"""Samplers with a linear update, and the coarse solve that follows from it."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import torch
from torch import Tensor

from robeval.defenses.diffusion import Diffusion, clean_estimate, implied_noise
from robeval.defenses.stage import Stage, State
from robeval.noise import Noise

# Extrapolation goes with calls that crowd towards the end, where the fine detail is settled.
_CROWDING = 1.5


class LinearDiffusion(Diffusion):
    """Subclasses write `move`, and get a coarse form for nothing."""

    def move(self, v: Tensor, predicted_noise: Tensor, z: Tensor, level: int) -> Tensor:
        """The next state: linear in the state, the network's output and the standard normal `z`."""
        raise NotImplementedError(f"{type(self).__name__} has no move method")

    def alpha_bar(self, level: int) -> float:
        return self.model.schedule.alpha_bar(level)

    def step(self, state: State, context: Tensor, level: int, noise: Noise) -> State:
        (v,) = state
        return (self.move(v, self.model(v, level), noise.normal(v), level),)

    def coarse(self, calls: int, same_noise: bool) -> Stage | None:
        levels = self.levels()
        if calls >= len(levels) or not self._follows_move():
            return None
        edges = [round(call * len(levels) / calls) for call in range(calls + 1)]
        strides = {levels[a]: self._stride(range(a, b)) for a, b in pairwise(edges)}
        return CoarseSolve(**self.part(Diffusion).values(), strides=strides, same_noise=same_noise)

    def extrapolated(self, calls: int, same_noise: bool) -> Stage | None:
        if not isinstance(coarse := self.coarse(calls, same_noise), CoarseSolve):
            return coarse
        levels = self.levels()
        left = ((1 - call / calls) ** _CROWDING for call in range(calls + 1))
        edges = sorted({round(len(levels) * (1 - share)) for share in left})
        strides = {
            levels[a]: self._stride(range(a, b), levels[edges[k - 1]] if k else None)
            for k, (a, b) in enumerate(pairwise(edges))
        }
        return coarse.replace(strides=strides)

    def _follows_move(self) -> bool:
        """A subclass that changes more than `move` does things that a coarse solve would miss."""
        kind = type(self)
        author = next(base for base in kind.__mro__ if "move" in vars(base))
        kept = ("context", "noised", "start", "advance", "finish", "run")
        return kind.step is getattr(author, "step", None) and all(
            getattr(kind, name) is getattr(Diffusion, name) for name in kept
        )

    def _stride(self, positions: range, earlier_level: int | None = None) -> "Stride":
        """Take the steps on basis vectors, which leaves the weight of each term in the result."""
        levels = self.levels()[positions.start : positions.stop]
        v, predicted_noise, earlier, *draws = torch.eye(3 + len(levels), dtype=torch.float64)
        first = clean_estimate(v, predicted_noise, alpha_bar := self.alpha_bar(levels[0]))
        trend = (first - earlier) / (earlier_level - levels[0]) if earlier_level else 0
        for level, z in zip(levels, draws, strict=True):
            clean = first + (levels[0] - level) * trend
            v = self.move(v, implied_noise(v, clean, self.alpha_bar(level)), z, level)
        state, prediction, past, *weights = v.tolist()
        return Stride(
            state, prediction, past, dict(zip(positions, weights, strict=True)), alpha_bar
        )


@dataclass(frozen=True)
class Stride:
    """Several fine steps as one, whose clean estimate is held or moves on along a line."""

    state_weight: float
    prediction_weight: float
    earlier_weight: float
    """That of the clean estimate of the stride before."""
    noise_weights: dict[int, float]
    alpha_bar: float


class CoarseSolve(Diffusion):
    strides: dict[int, Stride]
    same_noise: bool
    """Follow the fine solve's own noise. Otherwise one draw of equal variance serves a stride."""

    def levels(self) -> Sequence[int]:
        return list(self.strides)

    def step_noise(self, noise: Noise, position: int) -> Noise:
        return noise

    def step(self, state: State, context: Tensor, level: int, noise: Noise) -> State:
        (v, *earlier), stride = state, self.strides[level]
        weights, predicted_noise = stride.noise_weights, self.model(v, level)
        if not self.same_noise:
            weights = {min(weights): sum(weight**2 for weight in weights.values()) ** 0.5}
        z = sum(w * noise.child(position).normal(v) for position, w in weights.items() if w)
        following = stride.state_weight * v + stride.prediction_weight * predicted_noise + z
        if stride.earlier_weight:
            following = following + stride.earlier_weight * earlier[0]
        return following, clean_estimate(v, predicted_noise, stride.alpha_bar)
