"""An attack is a state and a step."""

from dataclasses import dataclass, field
from typing import Any

import torch
from pydantic import Field
from torch import Tensor

from robeval.gradients.choice import GradientChoice
from robeval.gradients.pipeline import Objective, Pipeline
from robeval.noise import Noise
from robeval.plugins import Registry
from robeval.threat import Threat

ATTACKS = Registry("attack type", entry_point_group="robeval.attacks")

AttackState = dict[str, Tensor]
"""Tensors with one row an image. "images" holds the candidates."""


@dataclass
class Problem:
    """The images of one work unit, and the attacker's view of the defended classifier."""

    clean: Tensor
    labels: Tensor
    threat: Threat
    noise: Noise
    view: Pipeline
    stalled: Tensor | None = field(default=None, init=False)
    """The images whose every gradient so far was zero."""

    def gradient(self, images: Tensor, iteration: int, objective: Objective) -> Tensor:
        gradient = self.view.gradient(images, self.labels, self.noise.child(iteration), objective)
        zero = ~gradient.flatten(1).any(1)
        self.stalled = zero if self.stalled is None else torch.logical_and(self.stalled, zero)
        return gradient


class Attack(GradientChoice):
    """Subclasses write `step`, and perhaps `start`."""

    name: str | None = None
    steps: int = Field(0, ge=0)
    draws: int = Field(1, ge=1)
    """Noise draws behind each step (EOT)."""

    def start(self, problem: Problem) -> AttackState:
        return {"images": problem.clean}

    def step(self, state: AttackState, iteration: int, problem: Problem) -> AttackState:
        return state

    def identity(self) -> dict[str, Any]:
        return ATTACKS.identify(type(self)) | self.record()


@ATTACKS.register("null")
class Null(Attack):
    """Returns the clean images: the control for any verdict."""

    steps: int = Field(0, ge=0, le=0)
