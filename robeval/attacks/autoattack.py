"""AutoAttack, run by its own package."""

import logging
import sys
from typing import Any, Literal

import torch
from pydantic import Field, PositiveInt
from torch import Tensor

from robeval.attacks.attack import AttackState, OwnVerdict, register_attack
from robeval.attacks.problem import Problem
from robeval.attacks.whole import AttackedModel, WholeAttack
from robeval.cost import Workload
from robeval.gradients.system import System
from robeval.limits import MOST_STEPS
from robeval.threat import by_row

_LEAST_CLASSES = {"apgd-dlr": 3, "apgd-t": 4}
_CHOOSING_DRAWS = 4
# Its checks only log, and robeval's diagnostics cover them.
_SILENT = logging.Logger("auto-attack", logging.CRITICAL)


@register_attack("autoattack")
class AutoAttack(WholeAttack):
    """On a random model the package returns a lucky iterate or the clean image, and skips images
    that fail by chance. So its best-loss and last points are candidates too, and none is skipped.
    """

    version: Literal["standard", "rand"] = "standard"
    steps: int = Field(default=100, ge=1, le=MOST_STEPS)
    targets: PositiveInt = 9
    queries: PositiveInt = 5000
    target: None = None

    length = "at most"

    def workload(self, system: System) -> Workload:
        view = self.view(system)
        gradient, query = view.workload(1, gradient=True), view.workload(1)
        run = gradient * ((self.steps + 1) * (self.draws if view.random else 1))
        checks = query * (3 + 2 * _CHOOSING_DRAWS)
        if self.version == "rand":
            return (run + checks) * 2 + checks
        targets = min(self.targets, view.response.shape[1] - 1)
        fab = (gradient + query) * self.steps
        return (run + checks) * (1 + targets) + fab * targets + query * self.queries + checks * 4

    def rows_at_once(self, problem: Problem) -> int:
        return problem.view.batching.gradient_rows

    def run(self, problem: Problem) -> AttackState:
        package = self._package(model := AttackedModel(problem, 1), problem)
        clean, labels = problem.clean, problem.labels
        best_points: list[tuple[Tensor, Tensor]] = []
        if problem.random:
            for apgd in (package.apgd, package.apgd_targeted):
                _keep_best_points(apgd, clean, best_points)
        tracer = sys.gettrace()  # One of its checks clears it, which would detach a debugger.
        try:
            images, predictions = package.run_standard_evaluation(
                clean, labels, batch_size=len(clean)
            )
        finally:
            sys.settrace(tracer)
        if problem.random:
            skipped = torch.ones_like(labels, dtype=torch.bool)
            for rows, _ in best_points:
                skipped[rows] = False
            if skipped.any():
                package.apgd.loss = "ce"
                package.apgd.perturb(clean[skipped], labels[skipped], best_loss=True)
            images = self._strongest(images, best_points, problem)
        problem.count_iterations(model.gradients / package.apgd.eot_iter / len(clean))
        chain = torch.full_like(labels, 1 + len(package.attacks_to_run))
        return {"images": images.detach(), "survived": predictions == labels, "chain": chain}

    def _package(self, model: AttackedModel, problem: Problem) -> Any:
        import pyautoattack
        from pyautoattack.autopgd_base import APGDAttack, APGDAttack_targeted

        classes = problem.view.response.shape[1]
        common = {
            "norm": problem.threat.norm.capitalize(),
            "eps": problem.threat.eps,
            "seed": int(problem.noise.keys[0]) % 2**31,
            "device": problem.clean.device,
        }
        package = pyautoattack.AutoAttack(model, version=self.version, **common)
        package.logger, package.verbose = _SILENT, False
        package.attacks_to_run = [
            name for name in package.attacks_to_run if classes >= _LEAST_CLASSES.get(name, 2)
        ]
        # Built anew: setting n_iter afterwards would leave the checkpoints where they were.
        draws = self.draws if problem.random else 1
        apgd = common | {"n_iter": self.steps, "eot_iter": draws, "logger": _SILENT}
        targets = min(self.targets, classes - 1)
        package.apgd = APGDAttack(model, **apgd)
        package.apgd_targeted = APGDAttack_targeted(model, n_target_classes=targets, **apgd)
        package.fab.n_iter, package.fab.n_target_classes = self.steps, targets
        package.square.n_queries = self.queries
        return package

    def _strongest(
        self, images: Tensor, candidates: list[tuple[Tensor, Tensor]], problem: Problem
    ) -> Tensor:
        def margins(points: Tensor) -> Tensor:
            return problem.margins(problem.logits(points, "choice", _CHOOSING_DRAWS)).mean(1)

        # Whole batches: a user's module repeats its noise only on the same rows.
        best = margins(images)
        for rows, points in candidates:
            found = margins(candidate := images.index_copy(0, rows, points))
            images, best = candidate.where(by_row(found > best), images), found.maximum(best)
        return images

    def own_verdict(self, state: AttackState, problem: Problem) -> OwnVerdict | None:
        if not problem.view.faithful:
            return None
        draws = int(state["chain"][0]) if problem.random else 1
        predictions = problem.logits(problem.clean, "control", draws).argmax(2)
        untouched = (predictions == problem.labels[:, None]).all(1)
        rule = "right when clean, and on one draw after each attack"
        return OwnVerdict(rule, state["survived"], untouched)


def _keep_best_points(apgd: Any, clean: Tensor, kept: list[tuple[Tensor, Tensor]]) -> None:
    single_run = apgd.attack_single_run

    def recorded(images: Tensor, labels: Tensor) -> Any:
        result = single_run(images, labels)
        rows = [(clean == image).flatten(1).all(1).nonzero()[0, 0] for image in images]
        kept.extend((torch.stack(rows), x) for x in (result[0].detach(), apgd.model.latest))
        return result

    apgd.attack_single_run = recorded
