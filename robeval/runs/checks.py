"""A run's last work unit: the dear diagnostics, and the example images of its report."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple, cast

import torch
from torch import Tensor

from robeval.attacks.attack import Attack
from robeval.attacks.losses import margin
from robeval.cost import Workload
from robeval.errors import InputError
from robeval.evaluation import diagnostics
from robeval.evaluation.diagnostics import AGREEMENT, DEAR, NO_WHITE_BOX, RIVALS, UNBOUNDED
from robeval.evaluation.findings import BLIND_PGD, SHORT_PGD, cheap_square
from robeval.evaluation.report import Diagnostic
from robeval.evaluation.verdict import correct_shares, predicted
from robeval.gradients.batching import CALL_BYTES
from robeval.gradients.choice import GradientChoice, Mode
from robeval.gradients.pipeline import Objective
from robeval.noise import Noise
from robeval.runs import examples
from robeval.runs.estimate import Part
from robeval.runs.journal import Journal
from robeval.runs.results import Results
from robeval.runs.worker import Result, Worker
from robeval.threat import Linf, Threat, unit_length

BUDGET_SHARE = 0.1
_LEAST_IMAGES, _MOST_IMAGES = 2, 16
_VERDICT_DRAWS, _QUERIES = 2, 500


class Check(NamedTuple):
    workload: Workload
    """For one image."""
    run: Callable[[Sequence[int], Journal], Diagnostic]


@dataclass
class Checks:
    """They share a tenth of the run's work, counted in network calls so that it is repeatable."""

    worker: Worker
    attacks: dict[str, Attack]

    def __post_init__(self) -> None:
        self.job = self.worker.job
        self.knowledge = self.job.manifest.knowledge
        self.draws = min(_VERDICT_DRAWS, self.worker.protocol.draws)

    def run(self, journal: Journal) -> Result:
        job, manifest = self.job, self.job.manifest
        self.results = Results(job.store, manifest)
        self.knowledge = self.results.knowledge
        verdict = job.system.real.workload(
            manifest.spec["draws"] + manifest.spec["selection_draws"]
        )
        spent = verdict * (len(manifest.ids) * (1 + len(self.attacks)))
        for row in self.results.attacks:
            spent += row.cost().calls()
        found = {}
        with journal.metering("cost"):
            for name, check, count in self._planned(spent):
                if isinstance(check, str):
                    found[name] = diagnostics.not_run(name, check)
                else:
                    found[name] = check.run(manifest.units[0][:count], journal)
        with journal.metering("verdict_cost"):
            judge = self.worker.judge(manifest.units[0][: examples.COUNT], "examples", journal)
            shown = examples.stage_outputs(self.results, judge)
        return shown, {"diagnostics": [check.model_dump() for check in found.values()]}

    def parts(self, others: list[Part]) -> Iterator[Part]:
        real = self.job.system.real
        workload = real.workload(1) * min(examples.COUNT, len(self.job.manifest.units[0]))
        for _, check, count in self._planned(sum((part.workload for part in others), Workload())):
            workload += Workload() if isinstance(check, str) else check.workload * count
        yield Part("diagnostics and examples", workload, 1, real)

    def _planned(self, spent: Workload) -> Iterator[tuple[str, Check | str, int]]:
        """Each check and its number of images, or the reason why it does not run."""
        manifest = self.job.manifest
        most = min(len(manifest.units[0]), _MOST_IMAGES)
        counts = range(min(most, _LEAST_IMAGES), most + 1)
        whole = sum(self._price(spent * (1 / len(manifest.ids)), len(u)) for u in manifest.units)
        left = torch.inf if manifest.spec["thorough"] else BUDGET_SHARE * whole
        for position, name in enumerate(DEAR):
            check, count = self._check(name), 0
            if isinstance(check, Check):
                prices = {n: self._price(check.workload, n) for n in counts}
                share = left / (len(DEAR) - position)
                count = max((n for n in counts if prices[n] <= share), default=counts[0])
                if prices[count] > left:
                    check = "It would cost over a tenth of the run. Add --thorough."
                else:
                    left -= prices[count]
            yield name, check, count

    def _price(self, workload: Workload, images: int) -> float:
        steps = workload.total()
        return (
            images * self.job.system.work(workload)
            + steps * CALL_BYTES[self.job.example.device.type]
        )

    def _check(self, name: str) -> Check | str:
        system, knowledge = self.job.system, self.knowledge
        first = next((a for n, a in self.attacks.items() if knowledge[n] == "white-box"), None)
        if first is None:
            return NO_WHITE_BOX
        if name == AGREEMENT:
            return self._agreement(first)
        if name == UNBOUNDED:
            attack: Attack = SHORT_PGD.replace(
                **first.part(GradientChoice).values(), step_size=0.1, final_step_size=0.02
            )
            return self._attacking(attack, partial(self._unbounded, attack))
        kind = next(kind for kind, title in RIVALS.items() if title == name)
        if kind in knowledge.values():
            return "The run has such an attack."
        if kind == "blind" and not system.defense.stages:
            return "There is no defense to be blind to."
        attack = BLIND_PGD if kind == "blind" else cheap_square(system).replace(steps=_QUERIES)
        try:
            return self._attacking(attack, partial(self._rival, kind, attack))
        except InputError:
            return "The classifier cannot take the images without the defense."

    def _attacking(
        self, attack: Attack, run: Callable[[Sequence[int], Journal], Diagnostic]
    ) -> Check:
        system = self.job.system
        return Check(attack.workload(system) + system.real.workload(self.draws), run)

    def _shares(
        self, name: str, attack: Attack, threat: Threat, ids: Sequence[int], journal: Journal
    ) -> Tensor:
        problem = self.worker.problem(name, attack, ids, self.job.system)
        problem.threat = threat
        state, _ = self.worker.attacked(name, attack, problem, journal, entry=f"{name} ")
        logits = self.worker.judge(ids, name, journal).verdict_logits(state["images"], self.draws)
        return correct_shares(predicted(logits), problem.labels).cpu()

    def _unbounded(self, attack: Attack, ids: Sequence[int], journal: Journal) -> Diagnostic:
        shares = self._shares(UNBOUNDED, attack, Linf(1), ids, journal)
        clean = correct_shares(self.results.clean.scores.predictions, self.results.labels)
        return diagnostics.unbounded(shares[clean[: len(ids)] > 0.5], self.job.manifest.classes)

    def _rival(self, kind: str, attack: Attack, ids: Sequence[int], journal: Journal) -> Diagnostic:
        shares = self._shares(RIVALS[kind], attack, self.worker.threat, ids, journal)
        predictions = self.results.combined("white-box").predictions[: len(ids), : self.draws]
        white_box = correct_shares(predictions, self.results.labels[: len(ids)])
        random = self.job.manifest.findings.random
        return diagnostics.rivalry(kind, white_box, shares, self.draws if random else None)

    def _agreement(self, attack: Attack) -> Check | str:
        system = self.job.system
        choices = {
            stage: attack.part(GradientChoice).replace(
                gradient={stage: cast(Mode, label.split()[0])}
            )
            for stage, label in attack.view(system).gradient_modes.items()
            if not (label.startswith("exact") or stage in system.real.masked)
        }
        if not choices:
            return "Every stage that has a gradient was differentiated exactly."
        views = [system.view(choice) for choice in (GradientChoice(), *choices.values())]
        workload = sum((view.workload(1, True, recomputing=False) for view in views), Workload())
        return Check(workload, partial(self._cosines, choices))

    def _cosines(
        self, choices: dict[str, GradientChoice], ids: Sequence[int], journal: Journal
    ) -> Diagnostic:
        system, (images, labels) = self.job.system.with_known_noise, self.job.load(ids)
        noise = Noise.keyed(self.worker.protocol.seed, ids, AGREEMENT)

        def direction(choice: GradientChoice) -> Tensor:
            slope = system.view(choice).slope(images, labels, noise, Objective(margin))
            return unit_length(slope.gradient)

        exact, *others = (
            journal.once(f"{AGREEMENT} {position}", partial(direction, choice))
            for position, choice in enumerate([GradientChoice(), *choices.values()])
        )
        cosines = ", ".join(
            f"{float((exact * other).sum()) / len(ids):.2f} for '{stage}'"
            for stage, other in zip(choices, others, strict=True)
        )
        detail = f"On the same noise and {len(ids)} images, the cosine with exact is {cosines}."
        return diagnostics.outcome(AGREEMENT, None, detail)
