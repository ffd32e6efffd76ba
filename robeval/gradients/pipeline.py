"""A defense and a classifier, run over many draws in batches that fit the plan."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from robeval.cost import Workload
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
EachBatch = Callable[[slice, Callable[[], Tensor]], Tensor]
"""Given a batch's rows and the way to compute them, it gives their outputs."""


@dataclass(frozen=True)
class Objective:
    loss: Loss
    draws: int = 1
    normalise_draws: bool = False
    """Scale each draw's gradient to unit length, at the input of the first random stage."""
    step_loss: StepLoss | None = None
    mean_logits: bool = False
    """Take the loss of the draws' mean logits, not the mean of their losses."""


class Slope(NamedTuple):
    """Means over the draws, but for `logits`, which are images x draws x classes."""

    gradient: Tensor
    loss: Tensor
    step_loss: Tensor
    logits: Tensor


@dataclass
class Pipeline:
    """The deterministic stages at the front run once an image; the rest run once a draw."""

    stages: Mapping[str, Stage]
    example: Tensor
    plan: Plan
    precision: Precision
    gradient_modes: dict[str, str] = field(default_factory=dict)
    row_limit: int = 0
    faithful: bool = True
    """Its outputs are the real defense's, whatever its gradient is."""
    lowered: bool = False
    """Its arithmetic is not the verdict's."""
    keyed_by_row: bool = False
    """Make even the noise of users' modules independent of the batch."""

    def __post_init__(self) -> None:
        with arithmetic(self.precision):
            self.traits, self.response = probe(self.stages, self.example)
        self.batching = Batching.fitting(self.stages, self.traits, self.plan, self.row_limit)
        self.random = any(trait.random for trait in self.traits.values())
        self.masked = {n: t.gradient_fault for n, t in self.traits.items() if t.gradient_fault}
        self.cut = bool(set(self.masked.values()) - {ZERO, NOT_FINITE})
        """Asking for a gradient would raise an error."""
        self.shared: dict[str, Stage] = {}
        self.per_draw: dict[str, Stage] = {}
        for name, stage in self.stages.items():
            trait = self.traits[name]
            alone = trait.shares_noise or (self.keyed_by_row and trait.unkeyed)
            drawn = self.per_draw or trait.random or name == CLASSIFIER
            (self.per_draw if drawn else self.shared)[name] = (
                RowByRow(real=stage) if alone else stage
            )

    def workload(self, draws: int, gradient: bool = False, recomputing: bool = True) -> Workload:
        """The steps that one image takes through each stage."""
        batching, total = self.batching, Workload()
        kept_share = batching.kept_share(batching.gradient_rows) if recomputing else 1
        for name, stage in self.stages.items():
            forward, backward = (
                stage.gradient_steps(kept_share) if gradient else (stage.forward_steps, 0)
            )
            own = Workload({name: forward}, {name: backward})
            total += own * (draws if name in self.per_draw else 1)
        return total

    def outputs(self, images: Tensor, noise: Noise, draws: int = 1) -> Tensor:
        """The last stage's output for each draw: images x draws x ..."""
        return self.draw_outputs(self.shared_outputs(images, noise), noise, draws)

    def shared_outputs(self, images: Tensor, noise: Noise) -> Tensor:
        return self._in_batches(self.shared, images, noise, 1, None) if self.shared else images

    def draw_outputs(
        self, shared: Tensor, noise: Noise, draws: int, each: EachBatch | None = None
    ) -> Tensor:
        outputs = self._in_batches(self.per_draw, shared, noise, draws, each)
        return torch.unflatten(outputs, 0, (len(shared), draws))

    def _in_batches(
        self,
        stages: Mapping[str, Stage],
        images: Tensor,
        noise: Noise,
        draws: int,
        each: EachBatch | None,
    ) -> Tensor:
        owners = torch.arange(len(images), device=images.device).repeat_interleave(draws)
        solve, noise = Solve(self.batching.kept_share(len(owners))), noise.draws(draws)

        def run(part: slice) -> Tensor:
            return run_stages(stages, images[owners[part]], noise[part], solve)

        parts = even_slices(len(owners), self.batching.forward_rows)
        with arithmetic(self.precision):
            return torch.cat([each(p, partial(run, p)) if each else run(p) for p in parts])

    def slope(self, images: Tensor, labels: Tensor, noise: Noise, objective: Objective) -> Slope:
        """The objective and its gradient, in which non-finite entries count as 0."""
        draws = objective.draws if self.random else 1
        if self.cut:
            with torch.no_grad():
                logits = self.outputs(images, noise, draws)
            loss = objective.loss(logits.mean(1), labels)
            return Slope(torch.zeros_like(images), loss, torch.zeros_like(loss), logits)
        with arithmetic(self.precision), torch.enable_grad():
            return _joined(
                [
                    self._shared_slope(images[p], labels[p], noise[p], objective, draws)
                    for p in even_slices(len(images), self.batching.gradient_rows)
                ]
            )

    def _shared_slope(
        self, images: Tensor, labels: Tensor, noise: Noise, objective: Objective, draws: int
    ) -> Slope:
        owners = torch.arange(len(images), device=images.device).repeat_interleave(draws)
        leaf, draw_noise = images.detach().requires_grad_(), noise.draws(draws)
        solve = Solve(self.batching.kept_share(len(images)), objective.step_loss)
        shared = run_stages(self.shared, leaf.clone(), noise, solve) if self.shared else leaf
        # A loss of mean logits needs all of an image's draws before any is differentiated.
        group = draws if objective.mean_logits else 1
        groups = even_slices(len(owners) // group, max(self.batching.gradient_rows // group, 1))
        parts = [slice(part.start * group, part.stop * group) for part in groups]
        rows = _joined(
            [
                self._draw_slope(
                    shared.detach()[owners[p]], labels[owners[p]], draw_noise[p], objective, group
                )
                for p in parts
            ]
        )
        *terms, logits = (part.unflatten(0, (len(images), draws)) for part in rows)
        gradient, loss, step_loss = (term.mean(1) for term in terms)
        if self.shared:
            gradient = _finite_gradient([shared * gradient, *solve.step_losses], leaf)
        return Slope(gradient, loss, sum(solve.step_losses, step_loss).detach(), logits)

    def _draw_slope(
        self, copies: Tensor, labels: Tensor, noise: Noise, objective: Objective, group: int
    ) -> Slope:
        solve = Solve(self.batching.kept_share(len(copies)), objective.step_loss)
        copies.requires_grad_()
        outputs, step_losses = [], []
        for part in even_slices(len(copies), self.batching.gradient_rows):
            outputs.append(run_stages(self.per_draw, copies[part].clone(), noise[part], solve))
            step_losses.append(sum(solve.step_losses, copies.new_zeros(len(outputs[-1]))))
            solve.step_losses.clear()
        logits, step_loss = torch.cat(outputs), torch.cat(step_losses)
        means = torch.unflatten(logits, 0, (-1, group)).mean(1)
        loss = objective.loss(means, labels[::group]).repeat_interleave(group)
        gradient = _finite_gradient([loss, step_loss], copies)
        if objective.normalise_draws:
            gradient = unit_length(gradient)
        return Slope(gradient, loss.detach(), step_loss.detach(), logits.detach())


def _joined(slopes: list[Slope]) -> Slope:
    return slopes[0] if len(slopes) == 1 else Slope(*map(torch.cat, zip(*slopes, strict=True)))


def _finite_gradient(terms: list[Tensor], leaf: Tensor) -> Tensor:
    total = torch.stack([term.sum() for term in terms]).sum()
    (gradient,) = torch.autograd.grad(total, leaf, materialize_grads=True)
    return gradient.nan_to_num(0, 0, 0)
