"""The real pipeline, and the attacker's views of it."""

import torch
from torch import Tensor

from robeval.defenses.defense import CLASSIFIER, Defense
from robeval.defenses.stage import ModuleStage, Stage
from robeval.gradients.choice import GradientChoice
from robeval.gradients.pipeline import Pipeline
from robeval.hardware import Plan
from robeval.models.network import Network, name_networks


class System:
    """A defense and perhaps a classifier, prepared for images like `example` (a batch of one)."""

    def __init__(
        self, defense: Defense, classifier: Network | None, example: Tensor, plan: Plan
    ) -> None:
        self.defense, self.example, self.plan = defense, example, plan
        self._last: dict[str, Stage] = {}
        if classifier is not None:
            name_networks(classifier, CLASSIFIER)
            self._last[CLASSIFIER] = ModuleStage(model=classifier)
        stages = defense.stages_at(defense.precision, example.device)
        self.real = Pipeline(stages | self._last, example, plan, defense.precision)

    def view(self, choice: GradientChoice) -> Pipeline:
        # Whoever works in float64 wants the digits.
        precision = self.plan.attack_precision if self.example.dtype == torch.float32 else "float32"
        stages = self.defense.stages_at(precision, self.example.device)
        view, modes = choice.apply(stages, self.real.masked)
        # A stage that runs without a graph hides its size from the view's own probe.
        limit = self.real.batching.forward_rows if view else 0
        return Pipeline(view | self._last, self.example, self.plan, precision, modes, limit)
