"""Reading a run's work units back, as far as they go."""

import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from robeval.cost import Cost
from robeval.errors import InputError
from robeval.evaluation.verdict import Scores, combined, correct_shares, pick, strongest
from robeval.runs.manifest import Manifest
from robeval.runs.rows import CLEAN, attack_row, unit_file
from robeval.runs.store import Facts, Store, Tensors

_SMALL = (*Scores._fields, "labels", "log", "targets", "own_verdict", "hits", "seconds")


@dataclass
class Row:
    """Some units of one row, joined, without their images."""

    tensors: Tensors
    facts: list[Facts]

    @classmethod
    def read(cls, store: Store, row: str, indices: Sequence[int]) -> "Row | None":
        """None unless all of them are done."""
        files = [unit_file(row, index) for index in indices]
        if not (files and all(map(store.has, files))):
            return None
        parts, facts = zip(*(store.read(file, _SMALL) for file in files), strict=True)
        keys = [key for key in parts[0] if all(key in part for part in parts)]
        return cls({key: torch.cat([part[key] for part in parts]) for key in keys}, list(facts))

    @property
    def scores(self) -> Scores:
        return Scores(*(self.tensors[field] for field in Scores._fields))

    def cost(self, account: str = "cost") -> Cost:
        return sum((Cost(**unit.get(account, {})) for unit in self.facts), Cost())


def done_units(store: Store, manifest: Manifest, rows: Sequence[str]) -> list[int]:
    """The units whose images every row has finished."""
    indices = range(len(manifest.units))
    return [index for index in indices if all(store.has(unit_file(row, index)) for row in rows)]


def later_plans(manifest: Manifest, rows: Sequence[Row]) -> list[dict[str, Any]]:
    """Workers on several GPUs follow one plan, so a device's number does not count."""

    def key(plan: dict[str, Any]) -> str:
        return repr(plan | {"device": plan["device"].partition(":")[0]})

    plans = {key(f["plan"]): f["plan"] for row in rows for f in row.facts if "plan" in f}
    return [plan for known, plan in plans.items() if known != key(manifest.plan.record())]


class NothingYet(InputError):
    def __init__(self, store: Store, manifest: Manifest) -> None:
        super().__init__(
            f"'{store.folder}' is unfinished: 0 of {manifest.spec['n']} images are done. "
            "Repeat its command to go on."
        )


class Results:
    """The clean images and every attack, on the images that all of them have finished."""

    def __init__(self, store: Store, manifest: Manifest) -> None:
        self.store, self.manifest = store, manifest
        # An attack that was added and has finished nothing does not hide those that have.
        begun = manifest.trimmed(lambda row: bool(done_units(store, manifest, [row])))
        self.names = [attack["name"] for attack in begun.spec["attacks"]]
        self.row_names = [CLEAN, *map(attack_row, range(len(self.names)))]
        self.indices = done_units(store, manifest, self.row_names)
        if not (self.names and self.indices):
            raise NothingYet(store, manifest)
        self.clean, *self.attacks = filter(None, map(self.row, self.row_names))
        self.ids = [image_id for index in self.indices for image_id in manifest.units[index]]
        self.knowledge = {name: manifest.knowledge[name] for name in self.names}
        for name, row in zip(self.names, self.attacks, strict=True):
            # Whether another library's attack takes gradients shows only once it has run.
            if self.knowledge[name] == "white-box" and not any(
                f.get("differentiated", True) for f in row.facts
            ):
                self.knowledge[name] = "gradient-free"
        self.labels = self.clean.tensors["labels"]
        self.choice = strongest([row.scores for row in (self.clean, *self.attacks)])

    def row(self, name: str) -> Row | None:
        return Row.read(self.store, name, self.indices)

    def knowing(self, knowledge: str | None) -> dict[str, Row]:
        rows = zip(self.names, self.attacks, strict=True)
        return {n: row for n, row in rows if knowledge in (None, self.knowledge[n])}

    def combined(self, knowledge: str | None = None) -> Scores:
        """Of all attacks, or of those with this knowledge."""
        return combined([row.scores for row in (self.clean, *self.knowing(knowledge).values())])

    def alone(self, row: Row) -> Scores:
        """As if the run had no other attack."""
        return combined([self.clean.scores, row.scores])

    def robust_shares(self, row: Row) -> Tensor:
        """Each image's share of right draws, under one attack alone."""
        return correct_shares(self.alone(row).predictions, self.labels)

    def images(self, row: str, index: int) -> Tensor:
        return self.store.read(unit_file(row, index), ["images"])[0]["images"]

    def order(self) -> Tensor:
        """By id. A run that grew may hold its images in another order."""
        return torch.tensor(self.ids).argsort()

    def image_digests(self) -> dict[int, bytes]:
        """Of each clean image with its label."""
        images = (image for index in self.indices for image in self.images(CLEAN, index))
        return {
            image_id: hashlib.sha256(image.numpy().tobytes() + f"{label}".encode()).digest()
            for image_id, label, image in zip(self.ids, self.labels.tolist(), images, strict=True)
        }

    def chosen_images(self) -> Iterator[Tensor]:
        """Unit by unit, so that memory does not grow with the run."""
        sizes = [len(self.manifest.units[index]) for index in self.indices]
        for index, choice in zip(self.indices, self.choice.split(sizes), strict=True):
            yield pick([self.images(row, index) for row in self.row_names], choice)
