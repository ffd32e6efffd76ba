"""Projected gradient descent with expectation over transformation."""

import math
from typing import Annotated, Literal

import torch
from pydantic import AfterValidator, Field
from torch import Tensor

from robeval.attacks.attack import AttackState, register_attack
from robeval.attacks.losses import loss_named
from robeval.attacks.problem import Problem
from robeval.attacks.step_losses import WithStepLoss
from robeval.errors import InputError
from robeval.gradients.pipeline import Objective
from robeval.limits import MOST_STEPS
from robeval.threat import parse_length


def _positive(size: str | float) -> str | float:
    if parse_length(size, 1) <= 0:
        raise InputError(f"The step size {size} is not positive. Write it like eps/4 or 2/255.")
    return size


StepSize = Annotated[str | float, AfterValidator(_positive)]


@register_attack("pgd")
class PGD(WithStepLoss):
    """Follows the mean gradient over `draws`, and returns its last iterate."""

    steps: int = Field(default=100, ge=0, le=MOST_STEPS)
    loss: Literal["cross-entropy", "margin", "dlr"] = "cross-entropy"
    step_size: StepSize = "eps/4"
    final_step_size: StepSize | None = None
    """If given, the step falls to this on a cosine."""
    momentum: float = Field(default=0.0, ge=0, le=1)
    normalise_draws: bool = False
    random_start: bool = False

    def start(self, problem: Problem) -> AttackState:
        images = problem.random_start() if self.random_start else problem.clean
        return {"images": images, "velocity": torch.zeros_like(images)}

    def step(self, state: AttackState, iteration: int, problem: Problem) -> AttackState:
        gradient = problem.slope(state["images"], iteration, self.objective()).gradient
        return self.moved(state, gradient, iteration / max(self.steps - 1, 1), problem)

    def objective(self) -> Objective:
        loss = loss_named(self.loss)
        return Objective(loss, self.draws, self.normalise_draws, self.weighted_step_loss())

    def moved(
        self, state: AttackState, gradient: Tensor, along: float, problem: Problem
    ) -> AttackState:
        """`along` runs from 0 to 1 as the step falls."""
        threat = problem.threat
        first = parse_length(self.step_size, threat.eps)
        last = parse_length(self.final_step_size or self.step_size, threat.eps)
        size = last + (first - last) * (1 + math.cos(math.pi * along)) / 2
        velocity = self.momentum * state["velocity"] + gradient
        images = threat.project(state["images"] + size * threat.direction(velocity), problem.clean)
        return state | {"images": images, "velocity": velocity}
