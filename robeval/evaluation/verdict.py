"""Attacks propose, the harness judges: choose on selection draws, score on verdict draws."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from robeval.attacks.losses import margin
from robeval.gradients.pipeline import EachBatch, Pipeline
from robeval.noise import Noise
from robeval.threat import Threat, lengths

NO_CLASS = -1
_ROUNDING = 1e-6


class Scores(NamedTuple):
    """One candidate for each image, through the real defense."""

    errors: Tensor
    """How many selection draws were wrong."""
    margins: Tensor
    """The mean margin over the selection draws."""
    predictions: Tensor
    """The class of each verdict draw: images x draws."""

    @classmethod
    def of(cls, selection: Tensor, verdict: Tensor, labels: Tensor) -> "Scores":
        """From the logits of both kinds of draw."""
        labels = labels[:, None].expand(selection.shape[:2])
        errors = (predicted(selection) != labels).sum(1)
        margins = margin(selection, labels).nan_to_num().mean(1)
        return cls(errors.cpu(), margins.cpu(), predicted(verdict).cpu())


@dataclass(frozen=True)
class Judge:
    """Noise is keyed by image alone, so every candidate of an image meets the same draws."""

    pipeline: Pipeline
    labels: Tensor
    noise: Noise
    batches: Callable[[str], EachBatch | None] = lambda purpose: None

    @torch.no_grad()
    def score(self, images: Tensor, selection_draws: int, verdict_draws: int) -> Scores:
        shared = self.pipeline.shared_outputs(images, self.noise)
        selection = self._logits(shared, "selection", selection_draws)
        return Scores.of(selection, self._logits(shared, "verdict", verdict_draws), self.labels)

    @torch.no_grad()
    def verdict_logits(self, images: Tensor, draws: int) -> Tensor:
        return self._logits(self.pipeline.shared_outputs(images, self.noise), "verdict", draws)

    @property
    def verdict_noise(self) -> Noise:
        return self.noise.child("verdict")

    def _logits(self, shared: Tensor, purpose: str, draws: int) -> Tensor:
        noise = self.noise.child(purpose)
        return self.pipeline.draw_outputs(shared, noise, draws, self.batches(purpose))


def predicted(logits: Tensor) -> Tensor:
    return logits.argmax(-1).masked_fill(logits.isnan().any(-1), NO_CLASS)


def correct_shares(predictions: Tensor, labels: Tensor) -> Tensor:
    return (predictions == labels[:, None]).double().mean(1)


def admit(candidates: Tensor, clean: Tensor, threat: Threat) -> tuple[Tensor, Tensor]:
    """The candidates brought inside the threat model, and which of them were outside it."""
    admitted = threat.project(candidates.where(candidates.isfinite(), clean), clean)
    inside = ((admitted - candidates).abs() <= _ROUNDING).flatten(1).all(1)
    return admitted, ~inside


def rounded_to_8_bits(images: Tensor, clean: Tensor, threat: Threat) -> Tensor:
    """Each pixel goes to the level on one side of it or the other, within the threat model."""
    origin = (255 * clean).round()
    offset = 255 * images - origin
    inward = (origin + offset.trunc()) / 255
    if threat.norm == "linf":
        nearest = (origin + offset.round()) / 255
        return nearest.where((nearest - clean).abs() <= threat.eps + _ROUNDING, inward)
    # All inwards, and then outwards again for as long as the radius lasts, best bargains first.
    outward = (inward + offset.sign() / 255).clamp(0, 1)
    prices = ((outward - clean).square() - (inward - clean).square()).flatten(1)
    order = (
        (offset.frac().abs() * offset.abs()).flatten(1).div(prices + 1e-12).argsort(descending=True)
    )
    left = threat.eps**2 - lengths(inward - clean).flatten(1).square()
    bought = (prices.gather(1, order).cumsum(1) <= left).gather(1, order.argsort())
    return outward.where(bought.view_as(images) & (offset.frac().abs() > 1e-3), inward)


def strongest(candidates: Sequence[Scores]) -> Tensor:
    """Each image's candidate with most errors, then the largest margin, then the earliest.

    Verdict draws play no part: a minimum over them would count the defense's noise as success.
    """
    errors = torch.stack([scores.errors for scores in candidates])
    margins = torch.stack([scores.margins for scores in candidates])
    return margins.masked_fill(errors < errors.amax(0), -torch.inf).argmax(0)


def pick(candidates: Sequence[Tensor], choice: Tensor) -> Tensor:
    return torch.stack(list(candidates))[choice, torch.arange(len(choice))]


def combined(candidates: Sequence[Scores]) -> Scores:
    """The scores of each image's strongest candidate."""
    choice = strongest(candidates)
    return Scores(*(pick(field, choice) for field in zip(*candidates, strict=True)))
