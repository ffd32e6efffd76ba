"""A defense and a classifier, run over many draws in batches that fit the plan."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

import torch
from torch import Tensor

from robeval.defenses.defense import CLASSIFIER, run_stages
from robeval.defenses.stage import Solve, Stage, StepLoss
from robeval.gradients.batching import Batching, even_slices
from robeval.gradients.traits import NOT_FINITE, ZERO, probe
from robeval.gradients.wrappers import RowByRow
from robeval.hardware import Plan, Precision, arithmetic
from robeval.noise import Noise
from robeval.threat import unit_length

Loss = Callable[[Tensor, Tensor], Tensor]
"""From logits and labels to one value a row, which the attacker maximises."""
OnRows = Callable[[Mapping[str, Stage], int], None] | None
"""Told of each batch: the stages that ran, and on how many rows."""


@dataclass(frozen=True)
class Objective:
    loss: Loss
    draws: int = 1
    normalise_draws: bool = False
    """Scale each draw's gradient to unit length, at the input of the first random stage."""
    step_loss: StepLoss | None = None


@dataclass
class Pipeline:
    """The deterministic stages at the front run once an image; the rest run once a draw."""

    stages: Mapping[str, Stage]
    example: Tensor
    plan: Plan
    precision: Precision
    gradient_modes: dict[str, str] = field(default_factory=dict)
    row_limit: int = 0

    def __post_init__(self) -> None:
        with arithmetic(self.precision):
            self.traits, self.response = probe(self.stages, self.example)
        self.batching = Batching.fitting(self.stages, self.traits, self.plan, self.row_limit)
        self.random = any(trait.random for trait in self.traits.values())
        self.masked = {n: t.gradient_fault for n, t in self.traits.items() if t.gradient_fault}
        self.shared: dict[str, Stage] = {}
        self.per_draw: dict[str, Stage] = {}
        for name, stage in self.stages.items():
            run = RowByRow(real=stage) if self.traits[name].shares_noise else stage
            drawn = self.per_draw or self.traits[name].random or name == CLASSIFIER
            (self.per_draw if drawn else self.shared)[name] = run

    def outputs(self, images: Tensor, noise: Noise, draws: int = 1) -> Tensor:
        """The last stage's output for each draw: images x draws x ..."""
        return self.draw_outputs(self.shared_outputs(images, noise), noise, draws)

    def shared_outputs(self, images: Tensor, noise: Noise, on_rows: OnRows = None) -> Tensor:
        return self._in_batches(self.shared, images, noise, 1, on_rows)

    def draw_outputs(
        self, shared: Tensor, noise: Noise, draws: int, on_rows: OnRows = None
    ) -> Tensor:
        outputs = self._in_batches(self.per_draw, shared, noise, draws, on_rows)
        return torch.unflatten(outputs, 0, (len(shared), draws))

    def _in_batches(
        self, stages: Mapping[str, Stage], images: Tensor, noise: Noise, draws: int, on_rows: OnRows
    ) -> Tensor:
        owners = torch.arange(len(images), device=images.device).repeat_interleave(draws)
        solve, noise, outputs = Solve(self.batching.kept_share(len(owners))), noise.draws(draws), []
        with arithmetic(self.precision):
            for part in even_slices(len(owners), self.batching.forward_rows):
                outputs.append(run_stages(stages, images[owners[part]], noise[part], solve))
                if on_rows:
                    on_rows(stages, len(outputs[-1]))
        return torch.cat(outputs)

    def gradient(
        self, images: Tensor, labels: Tensor, noise: Noise, objective: Objective
    ) -> Tensor:
        """The mean over draws of the objective's gradient. Non-finite entries count as 0."""
        if set(self.masked.values()) - {ZERO, NOT_FINITE}:
            return torch.zeros_like(images)
        parts = even_slices(len(images), self.batching.gradient_rows)
        with arithmetic(self.precision), torch.enable_grad():
            return torch.cat(
                [self._shared_gradient(images[p], labels[p], noise[p], objective) for p in parts]
            )

    def _shared_gradient(
        self, images: Tensor, labels: Tensor, noise: Noise, objective: Objective
    ) -> Tensor:
        draws = objective.draws if self.random else 1
        owners = torch.arange(len(images), device=images.device).repeat_interleave(draws)
        leaf, draw_noise = images.detach().requires_grad_(), noise.draws(draws)
        solve = Solve(self.batching.kept_share(len(images)), objective.step_loss)
        shared = run_stages(self.shared, leaf.clone(), noise, solve)
        per_draw = torch.cat(
            [
                self._draw_gradient(
                    shared.detach()[owners[p]], labels[owners[p]], draw_noise[p], objective
                )
                for p in even_slices(len(owners), self.batching.gradient_rows)
            ]
        )
        mean = per_draw.unflatten(0, (len(images), draws)).mean(1)
        return _finite_gradient([shared * mean, *solve.step_losses], leaf)

    def _draw_gradient(
        self, copies: Tensor, labels: Tensor, noise: Noise, objective: Objective
    ) -> Tensor:
        solve = Solve(self.batching.kept_share(len(copies)), objective.step_loss)
        logits = run_stages(self.per_draw, copies.requires_grad_().clone(), noise, solve)
        gradient = _finite_gradient([objective.loss(logits, labels), *solve.step_losses], copies)
        return unit_length(gradient) if objective.normalise_draws else gradient


def _finite_gradient(terms: list[Tensor], leaf: Tensor) -> Tensor:
    total = torch.stack([term.sum() for term in terms]).sum()
    (gradient,) = torch.autograd.grad(total, leaf, materialize_grads=True)
    return gradient.nan_to_num(0, 0, 0)
