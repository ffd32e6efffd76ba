"""APGD, from "Reliable Evaluation of Adversarial Robustness with an Ensemble of Diverse
Parameter-free Attacks", made sound for random models.

Step control follows the loss averaged over the draws, the strongest iterate is what is returned,
and only a deterministic model's error ends the search.
"""

from typing import Annotated, Literal

import torch
from pydantic import BeforeValidator, Field, PositiveInt
from torch import Tensor

from robeval.attacks.attack import SURE_MARGIN, AttackState, register_attack
from robeval.attacks.losses import likeliest_wrong_classes, loss_named
from robeval.attacks.problem import Problem
from robeval.attacks.step_losses import WithStepLoss
from robeval.cost import Workload
from robeval.gradients.pipeline import Objective
from robeval.gradients.system import System
from robeval.limits import MOST_STEPS
from robeval.threat import by_row

LossName = Literal["cross-entropy", "dlr", "margin", "targeted-dlr"]
_MOMENTUM, _LEAST_RISING = 0.75, 0.75


def checkpoints(steps: int) -> dict[int, int]:
    """The iterations after which the step may halve, each with the gap that it closes."""
    gaps, gap, position = {}, max(int(0.22 * steps), 1), 0
    while (position := position + gap) <= steps:
        gaps[position] = gap
        gap = max(gap - max(int(0.03 * steps), 1), int(0.06 * steps), 1)
    return gaps


@register_attack("apgd")
class APGD(WithStepLoss):
    """One run from a random start for each loss; `targeted-dlr` takes one for each target."""

    steps: int = Field(default=100, ge=0, le=MOST_STEPS)
    loss: Annotated[
        list[LossName],
        BeforeValidator(lambda loss: [loss] if isinstance(loss, str) else loss),
        Field(min_length=1),
    ] = Field(default=["cross-entropy"])
    targets: PositiveInt = 9
    """How many of the likeliest wrong classes `targeted-dlr` tries."""
    restarts: PositiveInt = 1

    length = "at most"

    def _runs(self) -> list[tuple[LossName, int | None]]:
        """Each run's loss and the rank of its target. Targets come last: they may run out."""
        ranked = "targeted-dlr" if self.target is None else None
        runs: list[tuple[LossName, int | None]] = [(n, None) for n in self.loss if n != ranked]
        if ranked in self.loss:
            runs += [("targeted-dlr", rank) for rank in range(self.targets)]
        return [run for run in runs for _ in range(self.restarts)]

    @property
    def iterations(self) -> int:
        return len(self._runs()) * (self.steps + 1)

    def workload(self, system: System) -> Workload:
        # The last of them has no backward pass.
        second_looks = self.view(system).random * (
            len({*checkpoints(self.steps), self.steps}) + 0.5
        )
        return super().workload(system) * (1 + second_looks / (self.steps + 1))

    def start(self, problem: Problem) -> AttackState:
        clean, zero = problem.clean, problem.clean.new_zeros(len(problem.clean))
        state = {"images": clean, "margin": zero - torch.inf, "done": zero.bool()}
        if self._runs()[-1][1] is not None:
            logits = problem.logits(clean, "targets", self.draws).mean(1)
            state["targets"] = likeliest_wrong_classes(logits, problem.labels, self.targets)
        return state | self._fresh(clean, problem)

    def _fresh(self, point: Tensor, problem: Problem) -> AttackState:
        zero = point.new_zeros(len(point))
        return {
            **dict.fromkeys(("point", "previous", "best", "best_gradient"), point),
            **dict.fromkeys(("loss", "best_loss", "checked_loss"), zero - torch.inf),
            "size": zero + 2 * problem.threat.eps,
            "rises": zero,
            "halved": ~zero.bool(),
        }

    def step(self, state: AttackState, iteration: int, problem: Problem) -> AttackState:
        run, position = divmod(iteration, self.steps + 1)
        loss, rank = self._runs()[run]
        if not position:
            state = state | self._fresh(problem.random_start(f"start {run}"), problem)
        classes = None
        if rank is not None:
            if rank >= state["targets"].shape[1]:
                return state | {"done": torch.ones_like(state["done"])}
            classes = torch.stack([problem.labels, state["targets"][:, rank]], dim=1)
        objective = Objective(loss_named(loss), self.draws, step_loss=self.weighted_step_loss())
        gap, last = checkpoints(self.steps).get(position), position == self.steps
        if problem.random and position and (gap or last):
            # The best loss was partly luck. On this iteration's draws it meets the point fairly.
            again = problem.slope(state["best"], iteration, objective, classes)
            state = state | {
                "best_loss": again.loss + again.step_loss,
                "best_gradient": again.gradient,
            }
        slope = problem.slope(state["point"], iteration, objective, classes)
        state = _best_kept(state, slope.loss + slope.step_loss, slope.gradient, first=not position)
        if not problem.random:
            state = _strongest_kept(state, state["point"], slope.logits, problem)
        elif last:
            logits = problem.logits(state["best"], "choice", self.draws)
            state = _strongest_kept(state, state["best"], logits, problem)
        gradient = slope.gradient
        if gap:
            state = _checked(state, gap)
            gradient = state["best_gradient"].where(by_row(state["halved"]), gradient)
        return _moved(state, gradient, _MOMENTUM if position else 1, problem)


def _strongest_kept(
    state: AttackState, images: Tensor, logits: Tensor, problem: Problem
) -> AttackState:
    """By the margin, which runs with different losses have in common."""
    margin = problem.margins(logits).mean(1)
    return state | {
        "images": images.where(by_row(margin > state["margin"]), state["images"]),
        "margin": margin.maximum(state["margin"]),
        "done": (margin > SURE_MARGIN) & problem.decisive,
    }


def _best_kept(state: AttackState, loss: Tensor, gradient: Tensor, first: bool) -> AttackState:
    better = loss > state["best_loss"]
    return state | {
        "best": state["point"].where(by_row(better), state["best"]),
        "best_gradient": gradient.where(by_row(better), state["best_gradient"]),
        "best_loss": loss.where(better, state["best_loss"]),
        "checked_loss": loss if first else state["checked_loss"],
        "rises": state["rises"] + (not first) * (loss > state["loss"]),
        "loss": loss,
    }


def _checked(state: AttackState, gap: int) -> AttackState:
    """Halve the step and go back to the best point if the loss oscillates or has stalled."""
    stalled = ~state["halved"] & (state["checked_loss"] >= state["best_loss"])
    halved = (state["rises"] <= _LEAST_RISING * gap) | stalled
    return state | {
        "point": state["best"].where(by_row(halved), state["point"]),
        "size": state["size"] / (1 + halved),
        "halved": halved,
        "checked_loss": state["best_loss"],
        "rises": torch.zeros_like(state["rises"]),
    }


def _moved(state: AttackState, gradient: Tensor, weight: float, problem: Problem) -> AttackState:
    point, threat = state["point"], problem.threat
    plain = threat.project(
        point + by_row(state["size"]) * threat.direction(gradient), problem.clean
    )
    mixed = point + weight * (plain - point) + (1 - weight) * (point - state["previous"])
    return state | {"point": threat.project(mixed, problem.clean), "previous": point}
