"""The real pipeline, and the attacker's views of it."""

from functools import cached_property

import torch
from torch import Tensor

from robeval.cost import Workload
from robeval.defenses.defense import CLASSIFIER, Defense
from robeval.defenses.stage import ModuleStage, Stage
from robeval.gradients.adjoint import AdjointSDE
from robeval.gradients.choice import GradientChoice
from robeval.gradients.pipeline import Pipeline
from robeval.gradients.traits import MISLEADING
from robeval.gradients.wrappers import PulledBack
from robeval.hardware import Plan
from robeval.models.network import Network, name_networks
from robeval.models.unsquashing import are_probabilities, unsquashed


class System:
    """A defense and perhaps a classifier, prepared for images like `example` (a batch of one).

    With `known_noise`, every view follows the real defense's noise, whatever the batch.
    """

    def __init__(
        self,
        defense: Defense,
        classifier: Network | None,
        example: Tensor,
        plan: Plan,
        known_noise: bool = False,
    ) -> None:
        self.defense, self.classifier = defense, classifier
        self.example, self.plan, self.known_noise = example, plan, known_noise
        self._views: dict[str, Pipeline] = {}
        self._last: dict[str, Stage] = {}
        self._same_classes = True
        if classifier is not None:
            name_networks(classifier, CLASSIFIER)
            self._last[CLASSIFIER] = ModuleStage(model=classifier)
        stages = defense.stages_at(defense.precision, example.device) | self._last
        self.real = Pipeline(stages, example, plan, defense.precision, keyed_by_row=known_noise)

    def see_through_squashing(self) -> None:
        """Give the views the scores from before a softmax or the like, which may saturate."""
        if self.classifier is not None:
            images = self.real.traits[CLASSIFIER].example
            if (opened := unsquashed(self.classifier, images)) is not self.classifier:
                self._last, self._views = {CLASSIFIER: ModuleStage(model=opened)}, {}
                # A softmax keeps the top class. A saturated tanh or sigmoid makes ties.
                self._same_classes = are_probabilities(self.real.response)

    @cached_property
    def with_known_noise(self) -> "System":
        system = System(self.defense, self.classifier, self.example, self.plan, known_noise=True)
        system._last, system._same_classes = self._last, self._same_classes
        return system

    def view(self, choice: GradientChoice) -> Pipeline:
        key = repr((choice.modes(), choice.coarse_calls, choice.true_output, choice.extrapolate))
        if key not in self._views:
            self._views[key] = self._view(choice)
        return self._views[key]

    def _view(self, choice: GradientChoice) -> Pipeline:
        # Whoever works in float64 wants the digits.
        precision = self.plan.attack_precision if self.example.dtype == torch.float32 else "float32"
        stages = self.defense.stages_at(precision, self.example.device)
        view, modes = choice.apply(stages, self.real.masked, self.known_noise)
        kept = (s is stages[n] or isinstance(s, PulledBack | AdjointSDE) for n, s in view.items())
        return Pipeline(
            view | self._last,
            self.example,
            self.plan,
            precision,
            modes,
            # A stage that runs without a graph hides its size from the view's own probe.
            row_limit=self.real.batching.forward_rows if view else 0,
            faithful=len(view) == len(stages) and all(kept) and self._same_classes,
            lowered=self.defense.precision == "tf32"
            or any(stage is not self.real.stages[name] for name, stage in stages.items()),
            keyed_by_row=self.known_noise,
        )

    @property
    def squashes(self) -> bool:
        return self._last.get(CLASSIFIER) is not self.real.stages.get(CLASSIFIER)

    def pipelines(self) -> list[Pipeline]:
        return [self.real, *self._views.values()]

    def gradient_faults(self) -> dict[str, str]:
        """What is wrong with each stage's gradient, as an attacker meets it."""
        traits = dict(self.real.traits)
        if self.squashes:
            traits[CLASSIFIER] = self.view(GradientChoice()).traits[CLASSIFIER]
        faults = {n: t.gradient_fault or (t.misleading and MISLEADING) for n, t in traits.items()}
        return {name: fault for name, fault in faults.items() if fault}

    def work(self, workload: Workload) -> float:
        """One number for a workload, free of timing: the activations that it makes."""
        return sum(
            trait.step_bytes * workload.total(name) for name, trait in self.real.traits.items()
        )
