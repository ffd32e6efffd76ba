"""Attacks propose, the harness judges: choose on selection draws, score on verdict draws."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from robeval.attacks.losses import margin
from robeval.gradients.pipeline import OnRows, Pipeline
from robeval.noise import Noise
from robeval.threat import Threat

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


@dataclass(frozen=True)
class Judge:
    """Noise is keyed by image alone, so every candidate of an image meets the same draws."""

    pipeline: Pipeline
    labels: Tensor
    noise: Noise
    on_rows: OnRows

    @torch.no_grad()
    def score(self, images: Tensor, selection_draws: int, verdict_draws: int) -> Scores:
        shared = self._shared(images)
        logits = self._logits(shared, "selection", selection_draws)
        labels = self.labels[:, None].expand(-1, selection_draws)
        errors = (_classes(logits) != labels).sum(1)
        margins = margin(logits, labels).nan_to_num().mean(1)
        predictions = _classes(self._logits(shared, "verdict", verdict_draws))
        return Scores(errors.cpu(), margins.cpu(), predictions.cpu())

    @torch.no_grad()
    def predict_once(self, images: Tensor) -> Tensor:
        return _classes(self._logits(self._shared(images), "verdict", 1)).cpu()

    def _shared(self, images: Tensor) -> Tensor:
        return self.pipeline.shared_outputs(images, self.noise, self.on_rows)

    def _logits(self, shared: Tensor, purpose: str, draws: int) -> Tensor:
        return self.pipeline.draw_outputs(shared, self.noise.child(purpose), draws, self.on_rows)


def _classes(logits: Tensor) -> Tensor:
    return logits.argmax(-1).masked_fill(logits.isnan().any(-1), NO_CLASS)


def admit(candidates: Tensor, clean: Tensor, threat: Threat) -> tuple[Tensor, Tensor]:
    """The candidates brought inside the threat model, and which of them were outside it."""
    admitted = threat.project(candidates.where(candidates.isfinite(), clean), clean)
    inside = ((admitted - candidates).abs() <= _ROUNDING).flatten(1).all(1)
    return admitted, ~inside


def strongest(candidates: Sequence[Scores]) -> Tensor:
    """Each image's candidate with most errors, then the largest margin, then the earliest.

    Verdict draws play no part: a minimum over them would count the defense's noise as success.
    """
    errors = torch.stack([scores.errors for scores in candidates])
    margins = torch.stack([scores.margins for scores in candidates])
    return margins.masked_fill(errors < errors.amax(0), -torch.inf).argmax(0)


def pick(candidates: Sequence[Tensor], choice: Tensor) -> Tensor:
    return torch.stack(list(candidates))[choice, torch.arange(len(choice))]
