"""Attacks that take a module and run from start to end in one call, as other libraries' do."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from robeval.attacks.attack import Attack, AttackState
from robeval.attacks.problem import Problem
from robeval.errors import InputError, explained
from robeval.gradients.batching import even_slices
from robeval.gradients.defended_model import log_mean_softmax, wants_gradient
from robeval.noise import CallNoise
from robeval.settings import Forwarding


class AttackedModel(nn.Module):
    """The attacker's view as a module. Its noise is fresh on each call, whatever is reseeded."""

    def __init__(self, problem: Problem, draws: int) -> None:
        super().__init__()
        self.problem, self.draws = problem, draws if problem.random else 1
        self.noise = CallNoise(int(problem.noise.keys[0]))
        self.queries = self.gradients = 0
        self.latest = problem.clean
        # Libraries take the device from the first parameter.
        self.anchor = nn.Parameter(problem.clean.new_zeros(1), requires_grad=False)
        self.eval()

    def forward(self, images: Tensor) -> Tensor:
        self.latest = images.detach()
        self.queries += len(images)
        known, view = self.problem.known_noise, self.problem.view
        noise = known[torch.zeros(len(images), dtype=torch.long)] if known else None
        if wants_gradient(images):
            self.gradients += len(images)
            images = images.view_as(images)
            # Rows cannot be told apart here, so one gradient speaks for all the images.
            images.register_hook(lambda gradient: self.problem.note_gradient(gradient.any()))
        given = images.detach() if view.cut else images
        logits = view.outputs(given, noise or self.noise.next(len(images)), self.draws)
        if view.cut:
            # Tied to the images, so that the gradient is zero and not an error.
            logits = logits + 0 * images.sum()
        return logits[:, 0] if self.draws == 1 else log_mean_softmax(logits)


class WholeAttack(Attack):
    """Subclasses write `run`. They resume by work unit, as their state cannot be seen."""

    length = "unknown"

    @property
    def iterations(self) -> int:
        return 1

    def run(self, problem: Problem) -> AttackState:
        raise NotImplementedError(f"{type(self).__name__} has no run method")

    def rows_at_once(self, problem: Problem) -> int:
        return max(problem.view.batching.gradient_rows // (self.draws if problem.random else 1), 1)

    def advance(self, state: AttackState, iteration: int, problem: Problem) -> AttackState:
        # A module is not told which image a row is, so known noise needs one image at a time.
        rows = 1 if problem.known_noise else self.rows_at_once(problem)
        with explained(f"The attack '{self.name}' failed", "Check its settings."):
            parts = [self.run(problem[part]) for part in even_slices(len(problem.clean), rows)]
        return {key: torch.cat([part[key] for part in parts]) for key in parts[0]}


class ForeignAttack(WholeAttack, Forwarding):
    """Someone else's code. Subclasses write `generate`."""

    forwarded = ("steps",)

    def generate(self, model: nn.Module, problem: Problem) -> Tensor:
        raise NotImplementedError(f"{type(self).__name__} has no generate method")

    def run(self, problem: Problem) -> AttackState:
        images = self.generate(model := AttackedModel(problem, self.draws), problem)
        if not isinstance(images, Tensor) or images.shape != problem.clean.shape:
            raise InputError(f"'{self.name}' must return a tensor with the shape of its images.")
        problem.count_iterations((model.gradients or model.queries) / len(images))
        return {"images": images.detach().to(problem.clean)}


class FunctionAttack(ForeignAttack):
    """`function(model, images, labels, threat, **arguments)`, which returns the images."""

    function: Callable[..., Tensor]

    def implementation(self) -> Callable[..., Any]:
        return self.function

    def generate(self, model: nn.Module, problem: Problem) -> Tensor:
        targets = self.offered(targets=problem.targets)
        if self.target is not None and not targets:
            raise InputError(f"'{self.name}' has no `targets` parameter, so it takes no target.")
        inputs = problem.clean.clone(), problem.labels.clone(), problem.threat
        return self.function(model, *inputs, **targets, **self.arguments)
