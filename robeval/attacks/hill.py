"""BPDA+EOT, from "Stochastic Security: Adversarial Defense Using Long-Run Dynamics of Energy-Based
Models" (Hill et al.): PGD on the loss of the draws' mean logits.
"""

from dataclasses import replace

import torch
from pydantic import Field
from torch import Tensor

from robeval.attacks.attack import AttackState, OwnVerdict, register_attack
from robeval.attacks.pgd import PGD
from robeval.attacks.problem import Problem
from robeval.limits import MOST_DRAWS


@register_attack("hill")
class Hill(PGD):
    verdict_copies: int = Field(default=0, ge=0, le=MOST_DRAWS)
    """If given, also take the paper's own verdict, which confirms each error on this many draws."""

    def start(self, problem: Problem) -> AttackState:
        defended = torch.ones_like(problem.labels, dtype=torch.bool)
        if self.verdict_copies:
            defended = self._checked(defended, problem.clean, "clean", problem)
        return super().start(problem) | {"defended": defended}

    def step(self, state: AttackState, iteration: int, problem: Problem) -> AttackState:
        images, defended = state["images"], state["defended"]
        slope = problem.slope(images, iteration, replace(self.objective(), mean_logits=True))
        if self.verdict_copies:
            defended = self._checked(defended, images, str(iteration), problem, slope.logits)
        along = iteration / max(self.steps - 1, 1)
        return self.moved(state, slope.gradient, along, problem) | {"defended": defended}

    def own_verdict(self, state: AttackState, problem: Problem) -> OwnVerdict | None:
        if not (self.verdict_copies and problem.view.faithful):
            return None
        untouched = torch.ones_like(state["defended"])
        for check in range(self.steps + 2):
            untouched = self._checked(untouched, problem.clean, f"control {check}", problem)
        return OwnVerdict(
            f"the mean logits of {self.verdict_copies} copies, at any iterate",
            self._checked(state["defended"], state["images"], "last", problem),
            untouched,
        )

    def _checked(
        self,
        defended: Tensor,
        images: Tensor,
        key: str,
        problem: Problem,
        logits: Tensor | None = None,
    ) -> Tensor:
        if logits is None:
            logits = problem.logits(images, f"check {key}", self.draws)
        rows = (defended & (logits.mean(1).argmax(1) != problem.labels)).nonzero()[:, 0]
        if not len(rows):
            return defended
        copies = problem[rows].logits(images[rows], f"confirm {key}", self.verdict_copies)
        return defended.index_copy(0, rows, copies.mean(1).argmax(1) == problem.labels[rows])
