"""A few of a run's images, on their way through the defense."""

from typing import NamedTuple

import torch
from torch import Tensor

from robeval.data.cifar10 import class_name
from robeval.defenses.defense import CLASSIFIER, run_stages
from robeval.defenses.stage import Solve
from robeval.evaluation.verdict import Judge
from robeval.hardware import arithmetic
from robeval.runs.results import Results
from robeval.runs.rows import CLEAN, checks_file
from robeval.runs.store import Tensors

COUNT = 6


class Example(NamedTuple):
    id: int
    label: str
    clean: Tensor
    adversarial: Tensor
    perturbation: Tensor
    """Stretched to [0, 1], with grey for no change."""
    stages: dict[str, Tensor]
    """The adversarial image after each."""
    clean_prediction: str
    prediction: str


@torch.no_grad()
def stage_outputs(results: Results, judge: Judge) -> Tensors:
    """The judge's images, as chosen, after each stage of the first verdict draw."""
    real, count = judge.pipeline, len(judge.labels)
    images = next(results.chosen_images())[:count].to(real.example)
    noise, stages = judge.verdict_noise.draws(1), real.shared | real.per_draw
    del stages[CLASSIFIER]
    kept: dict[str, list[Tensor]] = {}
    for rows in torch.arange(count).split(real.batching.forward_rows):
        outputs = images[rows]
        for position, (name, stage) in enumerate(stages.items()):
            with arithmetic(real.precision):
                outputs = run_stages({name: stage}, outputs.clone(), noise[rows], Solve())
            kept.setdefault(f"stage {position}", []).append(outputs)
    return {key: torch.cat(parts) for key, parts in kept.items()}


def examples(results: Results) -> list[Example]:
    """Predictions are those of the first verdict draw."""
    store, spec = results.store, results.manifest.spec
    clean, adversarial = results.images(CLEAN, results.indices[0]), next(results.chosen_images())
    outputs = store.read(checks_file(spec))[0] if store.has(checks_file(spec)) else {}
    stages = [stage["name"] for stage in spec["defense"]["stages"]] if outputs else []
    predictions = results.clean.scores.predictions, results.combined().predictions
    found = []
    for row, image_id in enumerate(results.ids[: min(COUNT, len(clean))]):
        change = adversarial[row] - clean[row]
        label, before, after = (
            class_name(spec["data"]["source"], int(index))
            for index in (results.labels[row], *(own[row, 0] for own in predictions))
        )
        stretched = 0.5 + change / (2 * change.abs().max() + 1e-12)
        shown = {name: outputs[f"stage {k}"][row] for k, name in enumerate(stages)}
        found.append(
            Example(image_id, label, clean[row], adversarial[row], stretched, shown, before, after)
        )
    return found
