"""The defended classifier as an ordinary module, for other libraries to attack."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from robeval.data.checks import check_images
from robeval.defenses.defense import as_defense
from robeval.defenses.stage import Stage
from robeval.errors import InputError
from robeval.gradients.choice import GradientChoice, Modes
from robeval.gradients.pipeline import Pipeline
from robeval.gradients.system import System
from robeval.hardware import Plan, choose_plan
from robeval.models.classifier import load_classifier
from robeval.noise import CallNoise


class Attackable(nn.Module):
    """Runs the real defense, or the attacker's view of it when the images want a gradient.

    Noise is fresh on every call, and reseeding the global generators does not freeze it.
    """

    def __init__(
        self,
        defense: nn.Module | Stage | None,
        classifier: nn.Module | str | None = None,
        *,
        gradient: Modes = "exact",
        eot: int = 1,
        coarse_calls: int = 10,
        seed: int = 0,
        plan: Plan | None = None,
    ) -> None:
        super().__init__()
        if not isinstance(eot, int) or eot < 1:
            raise InputError(f"eot is {eot!r}. Give the number of draws, 1 or more.")
        self.defense = as_defense(defense)
        self.classifier = None if classifier is None else load_classifier(classifier)
        self.choice = GradientChoice(gradient=gradient, coarse_calls=coarse_calls)
        self.eot, self.plan, self.noise = eot, plan, CallNoise(seed)
        self.gradient_modes = self.choice.apply(self.defense.stages, set())[1]
        """How each stage is differentiated. The first gradient may find a mode that cannot work."""
        self._systems: dict[Any, System] = {}

    def draws(self, images: Tensor, count: int) -> Tensor:
        """images x draws x ...; a single draw where all would be the same."""
        pipeline = self._pipeline(images)
        return pipeline.outputs(
            images, self.noise.next(len(images)), count if pipeline.random else 1
        )

    def _pipeline(self, images: Tensor) -> Pipeline:
        check_images(images, slack=True)
        kind = (images.shape[1:], images.dtype, images.device)
        if kind not in self._systems:
            plan = self.plan or choose_plan(images.device)
            self._systems[kind] = System(self.defense, self.classifier, images[:1].detach(), plan)
        system = self._systems[kind]
        if not wants_gradient(images):
            return system.real
        view = system.view(self.choice)
        self.gradient_modes = view.gradient_modes
        return view


def wants_gradient(images: Tensor) -> bool:
    return torch.is_grad_enabled() and images.requires_grad


class DefendedModel(Attackable):
    """`DefendedModel(defense, classifier, gradient="exact", eot=20)` maps images to logits.

    With `eot` above 1 it gives the log of the mean softmax over that many draws, since a module
    cannot average their losses.
    """

    def forward(self, images: Tensor) -> Tensor:
        if self.classifier is None and self.eot > 1:
            raise InputError("eot averages a classifier's outputs. Give the classifier too.")
        logits = self.draws(images, self.eot)
        return logits[:, 0] if self.eot == 1 else log_mean_softmax(logits)


def log_mean_softmax(logits: Tensor) -> Tensor:
    return logits.log_softmax(2).logsumexp(1) - math.log(logits.shape[1])
