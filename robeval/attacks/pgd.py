"""Projected gradient descent with expectation over transformation."""

import math
from typing import Annotated, Any, Literal

import torch
from pydantic import AfterValidator, BeforeValidator, Field
from torch import Tensor

from robeval.attacks.attack import ATTACKS, Attack, AttackState, Problem
from robeval.attacks.losses import LOSSES
from robeval.defenses.stage import Step, StepLoss
from robeval.errors import InputError
from robeval.gradients.pipeline import Objective
from robeval.plugins import import_object
from robeval.threat import parse_number


def _length(size: str | float, eps: float) -> float:
    numerator, slash, denominator = str(size).partition("/")
    if numerator.strip() == "eps":
        return eps * parse_number(f"1{slash}{denominator}")
    return parse_number(size)


def _positive(size: str | float) -> str | float:
    if _length(size, 1) <= 0:
        raise InputError(f"The step size {size} is not positive. Write it like eps/4 or 2/255.")
    return size


def _imported(function: Any) -> Any:
    return import_object(function) if isinstance(function, str) else function


StepSize = Annotated[str | float, AfterValidator(_positive)]


@ATTACKS.register("pgd")
class PGD(Attack):
    """Follows the mean gradient over `draws`, and returns its last iterate."""

    steps: int = Field(100, ge=0)
    loss: Literal["cross-entropy", "margin"] = "cross-entropy"
    step_size: StepSize = "eps/4"
    final_step_size: StepSize | None = None
    """If given, the step falls to this on a cosine."""
    momentum: float = Field(0.0, ge=0, le=1)
    normalise_draws: bool = False
    random_start: bool = False
    step_loss: Annotated[StepLoss, BeforeValidator(_imported)] | None = None
    """A function of each sampler step, whose sum is added to the loss."""
    step_loss_weight: float = 1.0

    def start(self, problem: Problem) -> AttackState:
        images, threat = problem.clean, problem.threat
        if self.random_start:
            offset = threat.random_offset(images, problem.noise.child("start"))
            images = threat.project(images + offset, images)
        return {"images": images, "velocity": torch.zeros_like(images)}

    def step(self, state: AttackState, iteration: int, problem: Problem) -> AttackState:
        step_loss = self._weighted_step_loss if self.step_loss else None
        objective = Objective(LOSSES[self.loss], self.draws, self.normalise_draws, step_loss)
        gradient = problem.gradient(state["images"], iteration, objective)
        velocity = self.momentum * state["velocity"] + gradient
        threat = problem.threat
        moved = state["images"] + self._size(iteration, threat.eps) * threat.direction(velocity)
        return {"images": threat.project(moved, problem.clean), "velocity": velocity}

    def _size(self, iteration: int, eps: float) -> float:
        first = _length(self.step_size, eps)
        last = _length(self.final_step_size or self.step_size, eps)
        return (
            last + (first - last) * (1 + math.cos(math.pi * iteration / max(self.steps - 1, 1))) / 2
        )

    def _weighted_step_loss(self, step: Step) -> Tensor | None:
        term = self.step_loss(step) if self.step_loss else None
        return None if term is None else self.step_loss_weight * term
