"""Doing the work units: a row (the clean images, or one attack) on a few images."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass

import torch
from torch import Tensor

from robeval.attacks.attack import Attack, Problem
from robeval.cost import Cost, metered
from robeval.data.dataset import Dataset
from robeval.evaluation.verdict import Judge, Scores, admit
from robeval.gradients.pipeline import Pipeline
from robeval.noise import Noise
from robeval.runs.progress import Progress
from robeval.runs.spec import Protocol
from robeval.runs.store import Store
from robeval.threat import Threat

CLEAN, CLEAN_LARGE = "clean", "clean-large"


def attack_row(position: int) -> str:
    """By position: an attack's name is the user's text, and may be no good as a folder's."""
    return f"attack-{position + 1}"


@dataclass(frozen=True)
class Worker:
    real: Pipeline
    dataset: Dataset
    threat: Threat
    protocol: Protocol
    store: Store
    progress: Progress

    def clean(self, index: int, ids: Sequence[int]) -> None:
        images, judge = self._load(ids, "clean")
        with metered(images.device) as cost:
            scores = self._score(judge, images)
        tensors = scores._asdict() | {"images": images, "labels": judge.labels}
        self.store.write_unit(CLEAN, index, tensors, {"verdict_cost": asdict(cost)})

    def clean_large(self, index: int, ids: Sequence[int]) -> None:
        images, judge = self._load(ids, "clean")
        with metered(images.device) as cost:
            tensors = {"predictions": judge.predict_once(images), "labels": judge.labels}
        self.store.write_unit(CLEAN_LARGE, index, tensors, {"verdict_cost": asdict(cost)})

    def attack(
        self, row: str, name: str, attack: Attack, view: Pipeline, index: int, ids: Sequence[int]
    ) -> None:
        clean, judge = self._load(ids, f"verdict on {name}")
        noise = Noise.keyed(self.protocol.seed, ids, f"attack {name}")
        problem = Problem(clean.clone(), judge.labels, self.threat, noise, view)
        with metered(clean.device) as cost, noise.seeding_generators(clean.device):
            state = attack.start(problem)
            for iteration in range(attack.steps):
                state = attack.step(state, iteration, problem)
                self.progress.advance(name, len(ids) * self.progress.iteration_work(attack, view))
        images, outside = admit(state["images"].detach(), clean, self.threat)
        if torch.equal(images, clean):
            verdict_cost = Cost()
            scores = Scores(*self.store.read_unit(CLEAN, index, Scores._fields)[0])
            self.progress.advance(name, len(ids) * self.progress.verdict_work)
        else:
            with metered(clean.device) as verdict_cost:
                scores = self._score(judge, images)
        facts = {
            "cost": asdict(cost),
            "verdict_cost": asdict(verdict_cost),
            "gradients": view.gradient_modes if attack.steps else {},
            "stalled": 0 if problem.stalled is None else int(problem.stalled.sum()),
            "outside_threat_model": int(outside.sum()),
        }
        self.store.write_unit(row, index, scores._asdict() | {"images": images}, facts)

    def _score(self, judge: Judge, images: Tensor) -> Scores:
        return judge.score(images, self.protocol.selection_draws, self.protocol.draws)

    def _load(self, ids: Sequence[int], activity: str) -> tuple[Tensor, Judge]:
        positions, device = torch.tensor(ids), self.real.example.device
        judge = Judge(
            self.real,
            self.dataset.labels[positions].to(device),
            Noise.keyed(self.protocol.seed, ids, "judge"),
            lambda stages, rows: self.progress.advance(activity, rows * self.progress.work(stages)),
        )
        return self.dataset.read(positions).to(device), judge
