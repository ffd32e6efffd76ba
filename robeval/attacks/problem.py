"""What an attack is given: images, the threat model, and its view of the defended classifier."""

from dataclasses import dataclass, field, replace
from typing import Self

import torch
from torch import Tensor

from robeval.attacks.losses import loss_named
from robeval.gradients.pipeline import Objective, Pipeline, Slope
from robeval.gradients.system import System
from robeval.noise import Noise
from robeval.threat import Threat

LOG_BINS = 20
LOGGED = ("loss", "step_loss", "margin")


def empty_log(images: Tensor) -> dict[str, Tensor]:
    """Each image's sums of the `LOGGED` terms, and their count, in each part of the attack."""
    return {
        "terms": images.new_zeros(len(images), LOG_BINS, len(LOGGED) + 1),
        "iterations": images.new_zeros(len(images)),
        "asked": images.new_zeros(len(images), dtype=torch.bool),
        "moved": images.new_zeros(len(images), dtype=torch.bool),
    }


@dataclass
class Problem:
    """The images of one work unit. Index it for the same problem on some of them."""

    clean: Tensor
    classes: Tensor
    """One column of labels, and one of targets if the attack is targeted."""
    ids: Tensor
    threat: Threat
    noise: Noise
    """The attack's own, keyed by image."""
    system: System
    view: Pipeline
    known_noise: Noise | None = None
    """The defense's noise, if the attacker knows it."""
    progress: float = 0.0
    log: dict[str, Tensor] = field(default_factory=dict)
    rows: Tensor = field(default_factory=lambda: torch.empty(0))
    """Where these images lie in the log."""

    def __post_init__(self) -> None:
        if not self.log:
            self.log = empty_log(self.clean)
            self.rows = torch.arange(len(self.clean), device=self.clean.device)

    def __getitem__(self, rows: slice | Tensor) -> Self:
        keys = rows.cpu() if isinstance(rows, Tensor) else rows
        return replace(
            self,
            clean=self.clean[rows],
            classes=self.classes[rows],
            ids=self.ids[keys],
            noise=self.noise[keys],
            known_noise=self.known_noise and self.known_noise[keys],
            rows=self.rows[rows],
        )

    @property
    def labels(self) -> Tensor:
        return self.classes[:, 0]

    @property
    def targets(self) -> Tensor | None:
        return self.classes[:, 1] if self.classes.shape[1] > 1 else None

    @property
    def random(self) -> bool:
        return self.view.random and not self.known_noise

    @property
    def decisive(self) -> bool:
        """One error in the view is an error in the verdict, so the image is finished."""
        return self.view.faithful and not (self.random or self.view.lowered)

    def random_start(self, key: str | int = "start") -> Tensor:
        offset = self.threat.random_offset(self.clean, self.noise.child(key))
        return self.threat.project(self.clean + offset, self.clean)

    @torch.no_grad()
    def logits(self, images: Tensor, key: str | int, draws: int = 1) -> Tensor:
        """images x draws x classes. The same `key` gives the same noise."""
        return self.view.outputs(images, self._noise(key), draws if self.random else 1)

    def margins(self, logits: Tensor) -> Tensor:
        """images x draws, positive where the attack has what it wants."""
        classes = self.classes.repeat_interleave(logits.shape[1], dim=0)
        margins = loss_named("margin")(logits.flatten(0, 1), classes)
        return margins.nan_to_num().view(logits.shape[:2])

    def slope(
        self, images: Tensor, key: str | int, objective: Objective, classes: Tensor | None = None
    ) -> Slope:
        """The objective's value and gradient, which are logged. `classes` aims it elsewhere."""
        slope = self.view.slope(
            images,
            self.classes if classes is None else classes,
            self._noise(key),
            objective if self.random else replace(objective, draws=1),
        )
        margins = self.margins(slope.logits).mean(1)
        terms = torch.stack([slope.loss, slope.step_loss, margins, torch.ones_like(margins)], 1)
        part = min(int(self.progress * LOG_BINS), LOG_BINS - 1)
        self.log["terms"][self.rows, part] += terms.nan_to_num(0, 0, 0)
        self.note_gradient(slope.gradient.flatten(1).any(1))
        return slope

    def note_gradient(self, nonzero: Tensor) -> None:
        self.log["asked"][self.rows] = True
        self.log["moved"][self.rows] |= nonzero

    def count_iterations(self, iterations: float) -> None:
        self.log["iterations"][self.rows] += iterations

    def _noise(self, key: str | int) -> Noise:
        return self.known_noise or self.noise.child(key)
