"""Certification by denoised smoothing, divided into work units."""

import math
import time
from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from robeval.errors import InputError
from robeval.evaluation.certification import (
    ABSTAIN,
    Certificate,
    CertifiedCurve,
    CertifiedReport,
    certified_counts,
    certified_radius,
    smoothed,
)
from robeval.evaluation.statistics import clopper_pearson
from robeval.evaluation.verdict import predicted
from robeval.gradients.pipeline import Pipeline
from robeval.gradients.system import System
from robeval.hardware import Plan
from robeval.noise import Noise
from robeval.runs.estimate import Part
from robeval.runs.job import Job, Subject, Unit, response
from robeval.runs.journal import Journal
from robeval.runs.manifest import Manifest
from robeval.runs.results import NothingYet, Row, done_units
from robeval.runs.rows import sigma_row, unit_file
from robeval.runs.spec import Resources, Smoothing
from robeval.runs.store import Facts, Store, Tensors
from robeval.runs.summary import record

PAPERS = [
    "Certified Adversarial Robustness via Randomized Smoothing",
    "(Certified!!) Adversarial Robustness for Free!",
]
_UNIT_SIZE, _RADIUS_STEP = 8, 0.25


class Certification(Job):
    kind = "certify"

    def __init__(
        self, subject: Subject, smoothing: Smoothing, resources: Resources, plan: Plan
    ) -> None:
        self.smoothing = smoothing
        timesteps: Sequence[int | None] = smoothing.timesteps or [None] * len(smoothing.sigmas)
        if len(timesteps) != len(smoothing.sigmas):
            raise InputError("Give one timestep for each sigma, or none.")
        self.rows: dict[str, Facts] = {}
        self.defenses = {}
        for sigma, timestep in zip(smoothing.sigmas, timesteps, strict=True):
            if (name := f"{sigma:g}") in self.rows:
                raise InputError(f"sigma {name} is given twice. Try each timestep in its own run.")
            self.defenses[name], used = smoothed(subject.defense, sigma, timestep)
            self.rows[name] = {"name": name, "sigma": sigma, "timestep": used}
        super().__init__(subject, smoothing, resources, plan)
        spec = {key: getattr(smoothing, key) for key in ("draws", "selection_draws", "alpha")}
        self.describe(spec | {"sigmas": list(self.rows.values())}, _UNIT_SIZE)
        # Without smoothing, since a run that grows may have another first sigma.
        self.manifest.response = response(System(self.defense, self.classifier, self.example, plan))

    def prepare(self) -> None:
        self.systems = {
            name: System(defense, self.classifier, self.example, self.plan)
            for name, defense in self.defenses.items()
        }
        self.system = next(iter(self.systems.values()))

    def parts(self) -> list[Part]:
        draws = self.smoothing.selection_draws + self.smoothing.draws
        workload = self.system.real.workload(draws) * (len(self.ids) * len(self.rows))
        return [Part("certification", workload, draws, self.system.real)]

    def units(self) -> list[Unit]:
        work = self.system.work(self.parts()[0].workload) / len(self.ids) / len(self.rows)
        return [
            Unit(
                unit_file(sigma_row(k), index),
                index,
                len(ids) * work,
                partial(self._unit, row["name"], ids),
            )
            for index, ids in enumerate(self.manifest.units)
            for k, row in enumerate(self.manifest.spec["sigmas"])
        ]

    def _unit(self, name: str, ids: Sequence[int], journal: Journal) -> tuple[Tensors, Facts]:
        images, labels = self.load(ids)
        pipeline, smoothing = self.systems[name].real, self.smoothing
        chosen, hits, seconds = [], [], []
        for image, image_id in zip(images, ids, strict=True):
            votes, key = partial(self._votes, pipeline, image), f"{name} {image_id}"
            with journal.metering("cost"):
                selection = votes(f"{key} selection", smoothing.selection_draws, journal)
                estimation = votes(f"{key} estimation", smoothing.draws, journal)
            chosen.append(selection["votes"].argmax())
            hits.append(estimation["votes"][chosen[-1]])
            seconds.append(selection["seconds"] + estimation["seconds"])
        columns = {"predictions": chosen, "hits": hits, "seconds": seconds}
        tensors = {key: torch.stack(column) for key, column in columns.items()}
        return tensors | {"labels": labels}, {}

    @torch.no_grad()
    def _votes(
        self, pipeline: Pipeline, image: Tensor, key: str, draws: int, journal: Journal
    ) -> Tensors:
        classes, zero = self.manifest.classes, image.new_zeros(())
        tally = journal.recall(key) or {
            "votes": zero.long().repeat(classes),
            "draws": zero.long(),
            "seconds": zero,
        }
        batch, work = pipeline.batching.forward_rows, self.system.work(pipeline.workload(1))
        for first in range(int(tally["draws"]), draws, batch):
            started, numbers = time.perf_counter(), range(first, min(first + batch, draws))
            noise = Noise.keyed(self.smoothing.seed, numbers, f"certify {key}")
            logits = pipeline.outputs(image.expand(len(numbers), -1, -1, -1), noise)[:, 0]
            # Shifted by one, so that a NaN is a vote for no class.
            votes = (predicted(logits) + 1).bincount(minlength=classes + 1)[1:]
            tally = {
                "votes": tally["votes"] + votes,
                "draws": tally["draws"] + len(numbers),
                "seconds": tally["seconds"] + (time.perf_counter() - started),
            }
            journal.note({key: tally})
            self.progress.advance(f"sigma {key.split()[0]}", len(numbers) * work)
        return tally


def summarise_certification(store: Store, manifest: Manifest) -> CertifiedReport:
    spec = manifest.spec
    names = [sigma_row(position) for position in range(len(spec["sigmas"]))]
    if not (indices := done_units(store, manifest, names)):
        raise NothingYet(store, manifest)
    ids = [image_id for index in indices for image_id in manifest.units[index]]
    rows = list(filter(None, (Row.read(store, name, indices) for name in names)))
    reach = certified_radius(spec["draws"], spec["draws"], 1, spec["alpha"]) or 0
    farthest = reach * max(row["sigma"] for row in spec["sigmas"])
    step = _RADIUS_STEP * 2 ** min(math.floor(math.log2(farthest)), 0) if farthest else _RADIUS_STEP
    radii = [step * k for k in range(int(farthest / step) + 1)]
    curves = []
    for own, row in zip(spec["sigmas"], rows, strict=True):
        images = _certificates(ids, row, own["sigma"], manifest)
        counts = certified_counts(images, radii)
        curves.append(
            CertifiedCurve(
                sigma=own["sigma"],
                timestep=own["timestep"],
                largest_radius=reach * own["sigma"],
                abstained=sum(image.prediction == ABSTAIN for image in images) / len(ids),
                accuracy=[count / len(ids) for count in counts],
                intervals=[clopper_pearson(count, len(ids)) for count in counts],
                cost=row.cost(),
                images=images,
            )
        )
    common = record(manifest, rows, len(ids) == spec["n"])
    envelope = [max(column) for column in zip(*(curve.accuracy for curve in curves), strict=True)]
    common["papers"] += PAPERS
    return CertifiedReport(**common, radii=radii, curves=curves, envelope=envelope)


def _certificates(ids: list[int], row: Row, sigma: float, manifest: Manifest) -> list[Certificate]:
    columns = (row.tensors[key].tolist() for key in ("labels", "predictions", "hits", "seconds"))
    certificates = []
    for image_id, label, chosen, hits, seconds in zip(ids, *columns, strict=True):
        radius = certified_radius(hits, manifest.spec["draws"], sigma, manifest.spec["alpha"])
        prediction = ABSTAIN if radius is None else chosen
        certificates.append(
            Certificate(
                id=image_id, label=label, prediction=prediction, radius=radius or 0, seconds=seconds
            )
        )
    return certificates
