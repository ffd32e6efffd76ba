"""A run: checked and planned first, then done unit by unit into its folder."""

import hashlib
import json
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch

from robeval.attacks.attack import Attack
from robeval.data.dataset import Dataset
from robeval.defenses.defense import Defense
from robeval.errors import InputError
from robeval.evaluation.report import Report
from robeval.gradients.pipeline import Pipeline
from robeval.gradients.system import System
from robeval.hardware import Plan, following, free_memory
from robeval.models.network import Network
from robeval.runs.progress import Progress
from robeval.runs.spec import Protocol
from robeval.runs.store import Manifest, Store
from robeval.runs.summary import summarise
from robeval.runs.units import CLEAN, CLEAN_LARGE, Worker, attack_row
from robeval.threat import Threat

DEFAULT_ROOT = Path("robeval-runs")
_RESPONSE_LOGITS = 10
_LARGEST_UNIT = 128


@dataclass
class Run:
    """Constructing it finds bad input before anything is written."""

    classifier: Network
    defense: Defense
    dataset: Dataset
    threat: Threat
    attacks: dict[str, Attack]
    protocol: Protocol
    plan: Plan

    def __post_init__(self) -> None:
        self.subset = self.protocol.subset or self.dataset.fair_subset()
        self.ids = self.dataset.choose(self.subset, self.protocol.n)
        self.large_ids = self.dataset.choose(self.dataset.fair_subset(), self.protocol.clean_n or 0)
        for ids in self.ids.split(64):
            self.dataset.read(ids)
        self._prepare()
        real = self.system.real
        self._check_labels(real.response.shape[1])
        replayable = all(trait.replayable for trait in real.traits.values())
        self.manifest = Manifest(
            spec=self._spec(),
            plan=self.plan,
            # The fewest images that fill a batch, so that little is lost when a run is stopped.
            unit_size=min(max(real.batching.forward_rows // 2, 1), _LARGEST_UNIT),
            ids=self.ids.tolist(),
            files=self.dataset.names and [self.dataset.names[i] for i in self.ids],
            classes=real.response.shape[1],
            masked=real.masked,
            response=real.response[0, :_RESPONSE_LOGITS].nan_to_num().tolist()
            if replayable
            else None,
        )

    def default_folder(self) -> Path:
        """The same for the same run, so that repeating a command finds its work."""
        digest = hashlib.sha256(json.dumps(self.manifest.spec).encode()).hexdigest()[:10]
        return DEFAULT_ROOT / "-".join([*re.findall(r"\w+", self.defense.name[:40]), digest])

    def execute(self, folder: Path, show_progress: bool) -> Report:
        store = Store(folder)
        manifest = store.begin(self.manifest)
        self._adopt(manifest.plan)
        progress = Progress(self.system.real, self.protocol.selection_draws + self.protocol.draws)
        worker = Worker(self.system.real, self.dataset, self.threat, self.protocol, store, progress)
        pending = [
            (work, job)
            for row, index, work, job in self._units(worker, manifest)
            if not store.has_unit(row, index)
        ]
        with following(self.plan), progress.show(sum(work for work, _ in pending), show_progress):
            for _, job in pending:
                job()
        return summarise(store, manifest)

    def _prepare(self) -> None:
        example = self.dataset.read(self.ids[:1]).to(self.plan.device)
        self.system = System(self.defense, self.classifier, example, self.plan)
        self.views: dict[str, Pipeline] = {n: self.system.view(a) for n, a in self.attacks.items()}

    def _adopt(self, stored: Plan) -> None:
        """Resume under the stored plan, unless this machine cannot follow it."""
        fits = stored.memory_bytes <= free_memory(torch.device(self.plan.device))
        if stored != self.plan and stored.device == self.plan.device and fits:
            self.plan = stored
            self._prepare()

    def _units(
        self, worker: Worker, manifest: Manifest
    ) -> Iterator[tuple[str, int, int, Callable[[], None]]]:
        progress = worker.progress
        for index, ids in enumerate(manifest.units()):
            yield CLEAN, index, len(ids) * progress.verdict_work, partial(worker.clean, index, ids)
            for position, (name, attack) in enumerate(self.attacks.items()):
                row, view = attack_row(position), self.views[name]
                work = attack.steps * progress.iteration_work(attack, view) + progress.verdict_work
                job = partial(worker.attack, row, name, attack, view, index, ids)
                yield row, index, len(ids) * work, job
        for index, ids in enumerate(manifest.units(self.large_ids.tolist())):
            job = partial(worker.clean_large, index, ids)
            yield CLEAN_LARGE, index, len(ids) * progress.single_work, job

    def _check_labels(self, classes: int) -> None:
        if classes < 2:
            raise InputError("The classifier gives one logit. Make it give one for each class.")
        if (
            label := int(self.dataset.labels[torch.cat([self.ids, self.large_ids])].max())
        ) >= classes:
            raise InputError(
                f"The data have the label {label}, but the classifier knows classes 0 to "
                f"{classes - 1}. Labels are indices from 0, or ImageNet's for its class ids."
            )
        if (named := self.dataset.numbered_classes) not in (None, classes):
            raise InputError(
                f"The data name {named} classes and the classifier has {classes}, so sorted names "
                "cannot give the labels. Label the images with class indices."
            )

    def _spec(self) -> dict[str, Any]:
        digest = self.dataset.digest(torch.cat([self.ids, self.large_ids]))
        spec = self.protocol.record() | {
            "n": len(self.ids),
            "subset": self.subset,
            "threat": {"norm": self.threat.norm, "eps": self.threat.eps},
            "defense": self.defense.identity(),
            "attacks": [a.identity() | {"name": name} for name, a in self.attacks.items()],
            "classifier": self.classifier.identity(),
            "data": {"source": self.dataset.source, "sha256": digest},
        }
        return dict(json.loads(json.dumps(spec)))
