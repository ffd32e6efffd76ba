"""The attacks of torchattacks, ART and foolbox, under robeval's verdict and cost counting."""

import re
from collections.abc import Callable
from typing import Any, ClassVar, cast

import torch
from torch import Tensor, nn

from robeval.attacks.attack import register_attack
from robeval.attacks.problem import Problem
from robeval.attacks.whole import ForeignAttack
from robeval.data.dataset import Dataset
from robeval.errors import InputError
from robeval.gradients.system import System
from robeval.plugins import library_class
from robeval.threat import Threat, parse_length

_LENGTH = re.compile(r"eps|(eps|[\d.]+) */ *[\d.]+")


class LibraryAttack(ForeignAttack):
    attack: str | type
    """Its class, or the name of that."""

    module: ClassVar[str]

    def implementation(self) -> Callable[..., Any]:
        named = isinstance(self.attack, str)
        return library_class(self.module, str(self.attack)) if named else cast(type, self.attack)

    def check(self, system: System, threat: Threat, dataset: Dataset, ids: Tensor) -> None:
        """An L2 attack would take an L-infinity eps for its radius, and hardly move."""
        super().check(system, threat, dataset, ids)
        named = re.search(r"L(\d|[iI]nf)", self.implementation().__name__)
        if named and named[0].lower() != threat.norm:
            raise InputError(
                f"'{self.name}' is an {named[0]} attack, but the norm is {threat.norm}."
            )

    def built(self, problem: Problem, *first: Any, **defaults: Any) -> Any:
        arguments = {
            key: parse_length(value, problem.threat.eps) if _LENGTH.fullmatch(str(value)) else value
            for key, value in self.arguments.items()
        }
        return self.implementation()(*first, **self.offered(**defaults) | arguments)


@register_attack("torchattacks")
class Torchattacks(LibraryAttack):
    module = "torchattacks"

    def generate(self, model: nn.Module, problem: Problem) -> Tensor:
        eps, classes = problem.threat.eps, problem.view.response.shape[1]
        norm = problem.threat.norm.capitalize()
        attack = self.built(problem, model, eps=eps, alpha=eps / 4, norm=norm, n_classes=classes)
        if self.target is not None:
            attack.set_mode_targeted_by_label(quiet=True)
        images: Tensor = attack(problem.clean.clone(), problem.classes[:, -1])
        return images


@register_attack("art")
class ART(LibraryAttack):
    module = "art.attacks.evasion"

    def generate(self, model: nn.Module, problem: Problem) -> Tensor:
        # ART puts everything on the current device.
        with torch.cuda.device_of(problem.clean):
            return self._generate(model, problem)

    def _generate(self, model: nn.Module, problem: Problem) -> Tensor:
        from art.estimators.classification import PyTorchClassifier

        clean, eps, classes = problem.clean, problem.threat.eps, problem.view.response.shape[1]
        if self.target is not None and not self.offered(targeted=True):
            raise InputError(f"ART's {self.attack} takes no target. Leave the target out.")
        estimator = PyTorchClassifier(
            model,
            nn.CrossEntropyLoss(),
            tuple(clean.shape[1:]),
            classes,
            clip_values=(0, 1),
            device_type="gpu" if clean.is_cuda else "cpu",
        )
        attack = self.built(
            problem,
            estimator,
            eps=eps,
            eps_step=eps / 4,
            norm=torch.inf if problem.threat.norm == "linf" else 2,
            targeted=self.target is not None,
            batch_size=len(clean),
            verbose=False,
        )
        one_hot = nn.functional.one_hot(problem.classes[:, -1], classes).float()
        return torch.from_numpy(attack.generate(clean.cpu().numpy(), one_hot.cpu().numpy()))


@register_attack("foolbox")
class Foolbox(LibraryAttack):
    module = "foolbox.attacks"

    def generate(self, model: nn.Module, problem: Problem) -> Tensor:
        import foolbox

        wrapped = foolbox.PyTorchModel(model, bounds=(0, 1), device=problem.clean.device)
        targets = problem.targets
        goal = problem.labels if targets is None else foolbox.TargetedMisclassification(targets)
        _, clipped, _ = self.built(problem)(
            wrapped, problem.clean, goal, epsilons=problem.threat.eps
        )
        return torch.as_tensor(clipped)
