"""Inspecting the stages of a defense on a finished run's images."""

from collections import defaultdict
from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor

from robeval.attacks.losses import cross_entropy
from robeval.defenses.super_resolution import Upscaling
from robeval.evaluation import inspection
from robeval.evaluation.inspection import Inspection, StageEffect
from robeval.evaluation.verdict import predicted
from robeval.hardware import arithmetic
from robeval.models.network import Network
from robeval.noise import Noise
from robeval.runs.job import Job
from robeval.runs.results import Results

_BATCH_PIXELS = 2**14


@torch.no_grad()
def inspect_run(job: Job, features: Network) -> Inspection:
    features.to(job.plan.device)
    upscaling = (
        n
        for n, s in job.defense.stages.items()
        if isinstance(s, Upscaling) and s.downscale != "none"
    )
    sr = next(upscaling, None)
    effects: dict[str, list[Tensor]] = defaultdict(list)
    measures: dict[str, list[Tensor]] = defaultdict(list)
    with arithmetic(job.defense.precision):
        for clean, adversarial, labels, noise in _batches(job):
            for name, images in inspection.stage_outputs(job.defense, clean, adversarial, noise):
                logits = job.classifier(images)
                scores = torch.stack(
                    [cross_entropy(logits, labels), predicted(logits) == labels], 1
                )
                distances = inspection.content_distances(features, images, clean)
                effects[name].append(torch.cat([scores, distances], 1))
            if sr:
                g = partial(job.defense.stages[sr], noise=noise.child(sr))
                for key, rows in inspection.premise_measures(
                    g, clean, adversarial - clean, noise
                ).items():
                    measures[key].append(rows)
    means = {name: torch.cat(rows).mean(0).tolist() for name, rows in effects.items()}
    return Inspection(
        n=len(job.manifest.ids),
        features=features.source,
        layers=list(inspection.convolutions(features)),
        stages=[
            StageEffect(name=name, cross_entropy=loss, accuracy=accuracy, content_distance=layers)
            for name, (loss, accuracy, *layers) in means.items()
        ],
        premises=inspection.premises(sr, {k: torch.cat(v) for k, v in measures.items()})
        if sr
        else None,
    )


def _batches(job: Job) -> Iterator[tuple[Tensor, Tensor, Tensor, Noise]]:
    """An attack's own images if it ran alone: selection may prefer the clean ones."""
    results, rows = (
        Results(job.store, job.manifest),
        max(_BATCH_PIXELS // job.example[0, 0].numel(), 1),
    )
    alone = (results.images(results.row_names[1], index) for index in results.indices)
    units = alone if len(results.names) == 1 else results.chosen_images()
    for unit, images in zip(job.manifest.units, units, strict=True):
        for start in range(0, len(unit), rows):
            clean, labels = job.load(ids := unit[start : start + rows])
            noise = Noise.keyed(job.sample.seed, ids, "inspect")
            yield clean, images[start : start + rows].to(clean), labels, noise
