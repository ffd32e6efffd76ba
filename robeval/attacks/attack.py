"""An attack is a state and a step."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any, ClassVar, Literal, NamedTuple

import torch
from pydantic import Field, NonNegativeInt
from torch import Tensor

from robeval.attacks.losses import likeliest_wrong_classes
from robeval.attacks.problem import Problem
from robeval.cost import Workload
from robeval.data.dataset import Dataset
from robeval.errors import InputError
from robeval.gradients.choice import BLIND, GradientChoice
from robeval.gradients.pipeline import Pipeline
from robeval.gradients.system import System
from robeval.limits import MOST_DRAWS, MOST_STEPS
from robeval.plugins import Registry
from robeval.threat import Threat

ATTACKS = Registry("attack type", entry_point_group="robeval.attacks")
register_attack = ATTACKS.register

AttackState = dict[str, Tensor]
"""Tensors with one row an image. "images" holds the candidates; rows marked "done" are left be."""

Knowledge = Literal["white-box", "targeted", "gradient-free", "blind", "none"]
# Wider than the rounding by which two batches of the same image can differ.
SURE_MARGIN = 1e-3


class OwnVerdict(NamedTuple):
    """The images that a published protocol's own rule counts as robust."""

    rule: str
    attacked: Tensor
    untouched: Tensor
    """Under an attack that does nothing."""


class Attack(GradientChoice):
    """Subclasses write `step`, and perhaps `start`."""

    name: str | None = None
    steps: int = Field(default=0, ge=0, le=MOST_STEPS)
    draws: int = Field(default=1, ge=1, le=MOST_DRAWS)
    """Noise draws behind each step (EOT)."""
    target: NonNegativeInt | Literal["random", "next", "runner-up", "least-likely"] | None = None
    """The class that the attack tries to get, or the rule that gives each image one."""

    needs_gradient: ClassVar[bool] = True
    length: ClassVar[str] = "fixed"
    """How far `workload` can be trusted: "fixed", "at most" or "unknown"."""

    def start(self, problem: Problem) -> AttackState:
        return {"images": problem.clean}

    def step(self, state: AttackState, iteration: int, problem: Problem) -> AttackState:
        return state

    @property
    def iterations(self) -> int:
        return self.steps

    def progress(self, state: AttackState, iteration: int) -> float:
        """The share of the attack that lies before this iteration."""
        return iteration / max(self.iterations, 1)

    def advance(self, state: AttackState, iteration: int, problem: Problem) -> AttackState | None:
        """A step on the images that are not done; None if all are."""
        if "done" not in state or not state["done"].any():
            problem.count_iterations(1)
            return self.step(state, iteration, problem)
        if not len(rows := (~state["done"]).nonzero()[:, 0]):
            return None
        (remaining := problem[rows]).count_iterations(1)
        stepped = self.step({key: part[rows] for key, part in state.items()}, iteration, remaining)
        return {key: part.index_copy(0, rows, stepped[key]) for key, part in state.items()}

    def states(
        self, problem: Problem, state: AttackState | None = None, first: int = 0
    ) -> Iterator[tuple[int, AttackState]]:
        """Each state with the number of iterations behind it. Any of them can be resumed from."""
        device = problem.clean.device
        if state is None:
            with problem.noise.child("start").seeding_generators(device):
                state = self.start(problem)
        yield first, state
        for iteration in range(first, self.iterations):
            problem.progress = self.progress(state, iteration)
            with problem.noise.child(f"global {iteration}").seeding_generators(device):
                following = self.advance(state, iteration, problem)
            if following is None:
                return
            yield iteration + 1, (state := following)

    def aimed(self, problem: Problem) -> Problem:
        """The problem with this attack's target beside each label."""
        labels, classes = problem.labels, problem.view.response.shape[1]
        match self.target:
            case None:
                return problem
            case "next":
                targets = (labels + 1) % classes
            case "random":
                share = problem.noise.child("target").uniform(problem.clean[:, 0, 0, :1])[:, 0]
                targets = (labels + 1 + (share * (classes - 1)).long()) % classes
            case "runner-up" | "least-likely":
                logits = problem.logits(problem.clean, "target", self.draws).mean(1)
                sign = 1 if self.target == "runner-up" else -1
                targets = likeliest_wrong_classes(sign * logits, labels, 1)[:, 0]
            case _:
                targets = torch.full_like(labels, self.target)
        return replace(problem, classes=torch.stack([labels, targets], dim=1))

    def view(self, system: System) -> Pipeline:
        return system.view(self)

    def gradient_modes(self, state: AttackState, problem: Problem) -> dict[str, str]:
        return problem.view.gradient_modes if self.needs_gradient and self.iterations else {}

    def knowledge(self, system: System) -> Knowledge:
        if not self.iterations:
            return "none"
        if BLIND in self.view(system).gradient_modes.values():
            return "blind"
        if self.target is not None:
            return "targeted"
        return "white-box" if self.needs_gradient else "gradient-free"

    def workload(self, system: System) -> Workload:
        """Of one image."""
        view = self.view(system)
        return (
            view.workload(self.draws if view.random else 1, self.needs_gradient) * self.iterations
        )

    def own_verdict(self, state: AttackState, problem: Problem) -> OwnVerdict | None:
        return None

    def check(self, system: System, threat: Threat, dataset: Dataset, ids: Tensor) -> None:
        """Raise `InputError` now for what would fail later."""
        unset = "steps" not in self.model_fields_set and not self.iterations
        if unset and type(self).step is not Attack.step:
            raise InputError(f"{type(self).__name__} would take no step. Give it `steps`.")
        classes = self.view(system).response.shape[1]
        if isinstance(self.target, int) and self.target >= classes:
            raise InputError(f"The target {self.target} is no class. Choose 0 to {classes - 1}.")

    def identity(self) -> dict[str, Any]:
        return ATTACKS.identify(type(self)) | self.record()


@register_attack("null")
class Null(Attack):
    """Returns the clean images: the control for any verdict."""

    steps: int = Field(default=0, ge=0, le=0)
