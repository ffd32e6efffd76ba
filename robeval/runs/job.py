"""What runs and certifications share: a plan, a manifest, and the folder that it may grow."""

import gc
import hashlib
import json
import re
import shutil
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, Literal, NamedTuple, TypeVar

import torch
from torch import Tensor

from robeval.data.dataset import Dataset
from robeval.defenses.defense import Defense
from robeval.errors import InputError
from robeval.evaluation.findings import Findings
from robeval.gradients.system import System
from robeval.hardware import Plan, can_follow, is_out_of_memory
from robeval.models.network import Network
from robeval.models.users_modules import users_modules
from robeval.runs.estimate import Estimate, Part, estimates
from robeval.runs.journal import Journal
from robeval.runs.manifest import Manifest, in_units
from robeval.runs.progress import Progress
from robeval.runs.spec import Resources, Sample
from robeval.runs.store import NEW_FOLDER, Facts, Store, Tensors

T = TypeVar("T")
DEFAULT_ROOT = Path("robeval-runs")
_RESPONSE_LOGITS = 10


class Subject(NamedTuple):
    """What is evaluated."""

    classifier: Network
    defense: Defense
    dataset: Dataset


@dataclass(frozen=True)
class Unit:
    file: str
    position: int | None
    """Units of one position go to one shard; None is for whichever finishes last."""
    work: float
    do: Callable[[Journal], tuple[Tensors, Facts]]
    needs: Sequence[str] = ()


def response(system: System) -> list[float] | None:
    replayable = all(trait.replayable for trait in system.real.traits.values())
    return system.real.response[0, :_RESPONSE_LOGITS].nan_to_num().tolist() if replayable else None


class Job:
    """Constructing it finds bad input before anything is written."""

    kind: ClassVar[Literal["run", "certify"]]
    system: System
    manifest: Manifest
    store: Store

    def __init__(self, subject: Subject, sample: Sample, resources: Resources, plan: Plan) -> None:
        self.classifier, self.defense, self.dataset = subject
        self.sample, self.resources = sample, resources
        self.subset = sample.subset or self.dataset.fair_subset()
        self.ids = self.dataset.choose(self.subset, sample.n)
        for ids in self.ids.split(64):
            self.dataset.read(ids)
        self.progress = Progress(0, visible=False)
        self.follow(plan)
        self.dataset.check_labels(self.checked_ids(self.ids), self.system.real.response.shape[1])

    def follow(self, plan: Plan) -> None:
        self.plan, self.example = plan, self.dataset.read(self.ids[:1]).to(plan.device)
        self.prepare()

    def prepare(self) -> None:
        """Make all that depends on the plan."""
        raise NotImplementedError

    def units(self) -> list[Unit]:
        raise NotImplementedError

    def parts(self) -> list[Part]:
        """The work of the whole job, for an estimate."""
        raise NotImplementedError

    def checked_ids(self, ids: Tensor) -> Tensor:
        """All the images that a job on `ids` reads."""
        return ids

    def describe(self, spec: dict[str, Any], unit_size: int) -> None:
        real, names = self.system.real, self.dataset.names
        spec = self.sample.part(Sample).record() | spec
        spec |= {
            "n": len(self.ids),
            "subset": self.subset,
            "defense": self.defense.identity(),
            "classifier": self.classifier.identity(),
            "data": {"source": self.dataset.source, "sha256": self._digest(self.ids)},
        }
        unit_size = self.resources.unit_size or unit_size
        self.manifest = Manifest(
            kind=self.kind,
            spec=json.loads(json.dumps(spec)),
            plan=self.plan,
            unit_size=unit_size,
            units=in_units(self.ids.tolist(), unit_size),
            files={i: names[i] for i in self.ids.tolist()} if names else None,
            classes=real.response.shape[1],
            findings=Findings.of(self.system),
            response=response(self.system),
            modules={name: users_modules(stage.networks()) for name, stage in real.stages.items()},
        )

    def _digest(self, ids: Tensor) -> str:
        return self.dataset.digest(self.checked_ids(ids))

    def default_folder(self) -> Path:
        """The same for the same run, so that repeating a command finds its work."""
        digest = hashlib.sha256(json.dumps(self.manifest.spec).encode()).hexdigest()[:10]
        return DEFAULT_ROOT / "-".join([*re.findall(r"\w+", self.defense.name[:40]), digest])

    def adopt(self, stored: Manifest) -> None:
        """Take over what the stored run added of its own accord."""

    def follow_up(self) -> bool:
        """Add the work that the finished job turns out to need, if any."""
        return False

    def obstacle(self, stored: Manifest) -> str | None:
        if obstacle := stored.obstacle(self.manifest):
            return obstacle
        digest = self.manifest.spec["data"]["sha256"]
        if len(stored.ids) != len(self.ids):
            digest = self._digest(self.dataset.choose(self.subset, len(stored.ids)))
        if digest != stored.spec["data"]["sha256"]:
            return "its images or labels differ"
        return stored.hidden_change(self.manifest)

    def check_folder(self, folder: Path) -> Manifest | None:
        """The stored run, if there is one. Anything that this job would spoil is refused."""
        if (store := Store(folder)).is_free():
            return None
        if not store.is_run():
            raise InputError(f"'{folder}' exists and is not a run. Choose another --out.")
        self.adopt(stored := store.manifest())
        # An attack that failed before it saved anything may be corrected, or left out.
        stored = stored.trimmed(store.has_begun)
        if obstacle := self.obstacle(stored):
            raise InputError(f"'{folder}' holds another run: {obstacle}. {NEW_FOLDER}")
        return stored

    def begin(self, folder: Path, sharers: int | None = 1) -> None:
        """Start or grow the stored run, and take up its plan if `sharers` processes can."""
        self.check_folder(folder)
        self.store = Store(folder)
        with self.store.claimed("run.json"):
            stored = self.check_folder(folder) or self._inherit(folder)
            if stored:
                self.manifest = stored.grown(self.manifest)
            if not self.store.is_run() or self.manifest != self.store.manifest():
                self.store.write_text("run.json", self.manifest.model_dump_json(indent=1))
        plan = self.resources.overriding(self.manifest.plan)
        if sharers and can_follow(plan, self.plan, sharers):
            plan = plan.replace(device=self.plan.device)
            if plan != self.plan:
                self.follow(plan)

    def _inherit(self, folder: Path) -> Manifest | None:
        """A new default folder starts from the fullest of its neighbours that can grow into it."""
        if folder != self.default_folder():
            return None
        found = []
        for file in DEFAULT_ROOT.glob(f"{folder.name.rpartition('-')[0]}*/run.json"):
            try:
                stored = Store(file.parent).manifest()
            except InputError:
                continue
            if not self.obstacle(stored) and stored.grown(self.manifest).spec == self.manifest.spec:
                found.append((list(file.parent.glob("units/*/*.safetensors")), file.parent, stored))
        if not found:
            return None
        units, source, stored = max(found, key=lambda neighbour: len(neighbour[0]))
        # The manifest goes first, so that a stop in between leaves a run that lacks some units.
        self.store.write_text("run.json", stored.model_dump_json(indent=1))
        for unit in units:
            (target := folder / unit.relative_to(source)).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(unit, target)
        return stored

    def estimates(self) -> list[Estimate]:
        return self.within_memory(
            lambda: estimates(self.system, self.parts(), len(self.manifest.units[0]))
        )

    def within_memory(self, action: Callable[[], T]) -> T:
        while True:
            try:
                return action()
            except Exception as error:
                if not is_out_of_memory(error):
                    raise
            # Out here, since the exception holds on to the graphs.
            gc.collect()
            torch.cuda.empty_cache()
            self.follow(self._smaller_plan())

    def _smaller_plan(self) -> Plan:
        batchings = [pipeline.batching for pipeline in self.system.pipelines()]
        if all(batching.is_smallest() for batching in batchings):
            raise InputError(
                f"The device '{self.plan.device}' runs out of memory on one image at a time. Use a "
                "larger device or smaller images, then repeat the command."
            )
        in_use = max(batching.bytes_in_use() for batching in batchings)
        return self.plan.replace(memory_bytes=max(min(in_use, self.plan.memory_bytes) // 2, 1))

    def load(self, ids: Sequence[int]) -> tuple[Tensor, Tensor]:
        positions, device = torch.tensor(ids), self.example.device
        return self.dataset.read(positions).to(device), self.dataset.labels[positions].to(device)
