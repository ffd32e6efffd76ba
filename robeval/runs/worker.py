"""Doing a run's work units: the clean images, or one attack, on a few images."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from robeval.attacks.attack import Attack, AttackState
from robeval.attacks.problem import Problem
from robeval.cost import Cost
from robeval.errors import InputError
from robeval.evaluation.verdict import Judge, Scores, admit, combined, predicted, rounded_to_8_bits
from robeval.gradients.pipeline import EachBatch
from robeval.gradients.system import System
from robeval.noise import Noise
from robeval.runs.job import Job
from robeval.runs.journal import Journal
from robeval.runs.rows import CLEAN, unit_file
from robeval.runs.spec import Protocol
from robeval.runs.store import Facts, Tensors
from robeval.threat import Threat

Result = tuple[Tensors, Facts]


@dataclass(frozen=True)
class Worker:
    job: Job
    threat: Threat
    protocol: Protocol

    def clean(self, ids: Sequence[int], journal: Journal) -> Result:
        images, labels = self.job.load(ids)
        return self._scored(images, ids, "clean", journal) | {"labels": labels}, {}

    def clean_large(self, ids: Sequence[int], journal: Journal) -> Result:
        images, labels = self.job.load(ids)
        with journal.metering("verdict_cost"):
            logits = self.judge(ids, "clean", journal).verdict_logits(images, 1)
        return {"predictions": predicted(logits), "labels": labels}, {}

    def attack(
        self, name: str, attack: Attack, index: int, ids: Sequence[int], journal: Journal
    ) -> Result:
        clean, _ = self.job.load(ids)
        with journal.metering("cost"):
            problem = self.problem(name, attack, ids, self.job.system)
            state, problem = self.attacked(name, attack, problem, journal)
        images, outside = admit(state["images"].detach(), clean, self.threat)
        store, clean_unit = self.job.store, unit_file(CLEAN, index)
        if torch.equal(images, clean) and store.has(clean_unit):
            tensors = store.read(clean_unit, [*Scores._fields, "images"])[0]
            journal.costs["verdict_cost"] = Cost()
        else:
            tensors = self._scored(images, ids, f"verdict on {name}", journal)
        log = problem.log
        tensors["log"] = log["terms"]
        facts = {
            "gradients": attack.gradient_modes(state, problem),
            "iterations": float(log["iterations"].sum()),
            "stalled": int((log["asked"] & ~log["moved"]).sum()),
            "differentiated": bool(log["asked"].any()),
            "outside_threat_model": int(outside.sum()),
        }
        if problem.targets is not None:
            tensors["targets"] = problem.targets
        with journal.metering("verdict_cost"):
            if own := attack.own_verdict(state, problem):
                tensors["own_verdict"] = torch.stack([own.attacked, own.untouched], dim=1)
                facts["rule"] = own.rule
        return tensors, facts

    def attack_known_noise(
        self, name: str, attack: Attack, ids: Sequence[int], journal: Journal
    ) -> Result:
        """One draw serves the attack, selection and the verdict alike."""
        system, (clean, labels) = self.job.system.with_known_noise, self.job.load(ids)
        judge = Judge(system.real, labels, self.judge(ids, name, journal).noise)
        problem = self.problem(name, attack, ids, system)
        problem.known_noise = judge.verdict_noise
        with journal.metering("verdict_cost"):
            state, _ = self.attacked(f"{name}, known noise", attack, problem, journal)
            images, _ = admit(state["images"].detach(), clean, self.threat)
            draws = [judge.verdict_logits(candidate, 1) for candidate in (clean, images)]
        return combined([Scores.of(logits, logits, labels) for logits in draws])._asdict(), {}

    def rounded(self, attack_unit: str, ids: Sequence[int], journal: Journal) -> Result:
        clean, _ = self.job.load(ids)
        images = self.job.store.read(attack_unit, ["images"])[0]["images"].to(clean)
        images, _ = admit(rounded_to_8_bits(images, clean, self.threat), clean, self.threat)
        return self._scored(images, ids, "8-bit verdict", journal), {}

    def problem(self, name: str, attack: Attack, ids: Sequence[int], system: System) -> Problem:
        clean, labels = self.job.load(ids)
        noise = Noise.keyed(self.protocol.seed, ids, f"attack {name}")
        view = attack.view(system)
        return Problem(clean, labels[:, None], torch.tensor(ids), self.threat, noise, system, view)

    def attacked(
        self, activity: str, attack: Attack, problem: Problem, journal: Journal, entry: str = ""
    ) -> tuple[AttackState, Problem]:
        """The attack's last state, from wherever the journal leaves off."""
        state, first = journal.recall(f"{entry}state"), 0
        if saved := journal.recall(f"{entry}place"):
            problem.classes, first = saved["classes"], int(saved["iteration"])
            problem.log = {key: saved[key] for key in problem.log}
        else:
            problem = attack.aimed(problem)
        work = len(problem.clean) * problem.system.work(attack.workload(problem.system))
        shown = 0.0
        for iteration, last in attack.states(problem, state, first):
            if not ("images" in last and all(isinstance(part, Tensor) for part in last.values())):
                raise InputError(
                    f"The state of '{activity}' must be tensors, with 'images' among them."
                )
            place = problem.log | {"classes": problem.classes, "iteration": torch.tensor(iteration)}
            journal.note({f"{entry}state": last, f"{entry}place": place})
            progress = attack.progress(last, iteration)
            self.job.progress.advance(activity, work * (progress - shown))
            shown = progress
        return last, problem

    def judge(self, ids: Sequence[int], activity: str, journal: Journal) -> Judge:
        job, real = self.job, self.job.system.real
        work = job.system.work(real.workload(1))

        def batches(purpose: str) -> EachBatch:
            entry = f"{activity.replace('|', ' ')} {purpose}"
            return journal.batches(entry, lambda rows: job.progress.advance(activity, rows * work))

        labels = job.dataset.labels[list(ids)].to(job.example.device)
        return Judge(real, labels, Noise.keyed(self.protocol.seed, ids, "judge"), batches)

    def _scored(
        self, images: Tensor, ids: Sequence[int], activity: str, journal: Journal
    ) -> Tensors:
        judge, protocol = self.judge(ids, activity, journal), self.protocol
        with journal.metering("verdict_cost"):
            scores = judge.score(images, protocol.selection_draws, protocol.draws)
        return scores._asdict() | {"images": images}
