"""Checking a finished run again: its stored images against the threat model, and on new draws."""

from collections.abc import Iterator
from pathlib import Path

import torch
from pydantic import BaseModel
from safetensors import safe_open
from torch import Tensor, nn

from robeval.data.references import DataReference
from robeval.errors import InputError, explained
from robeval.evaluation.statistics import Accuracy, chance_of_fall_in_draws
from robeval.evaluation.verdict import Judge, admit, correct_shares, predicted
from robeval.files import existing_file
from robeval.gradients.system import System
from robeval.hardware import choose_plan, usable_device
from robeval.noise import Noise
from robeval.runs.job import Subject
from robeval.runs.manifest import differences
from robeval.runs.opening import open_results
from robeval.runs.results import Results
from robeval.runs.rows import CLEAN
from robeval.runs.spec import Protocol
from robeval.threat import THREATS
from robeval.workflows.evaluate import DefenseReference, lent, load_subject

FALSE_ALARM_RATE = 0.001


class Verification(BaseModel):
    outside: list[int]
    """The ids of images that lie outside the threat model."""
    stored: Accuracy
    fresh: Accuracy
    agrees: bool
    """Whether the two accuracies differ by no more than the defense's noise explains."""

    @property
    def passed(self) -> bool:
        return self.agrees and not self.outside


def verify(
    folder: str | Path,
    classifier: nn.Module | str,
    data: DataReference,
    *,
    defense: DefenseReference = None,
    draws: int | None = None,
    seed: int = 0,
    device: str | torch.device | None = None,
) -> Verification:
    """Check the run in `folder` with the models and data that it was made with."""
    results, target = open_results(folder), usable_device(device)
    spec, labels = results.manifest.spec, results.labels
    draws = Protocol(draws=spec["draws"] if draws is None else draws).draws
    subject = load_subject(classifier, data, defense, spec["image_size"])
    _check_same(subject, results)
    threat = THREATS[spec["threat"]["norm"]](spec["threat"]["eps"])
    outside, predictions = [], []
    with lent(subject, target):
        example = subject.dataset.read(torch.tensor(results.ids[:1])).to(target)
        real = System(subject.defense, subject.classifier, example, choose_plan(target)).real
        for ids, images in _stored_images(results):
            outside += ids[admit(images, subject.dataset.read(ids), threat)[1]].tolist()
            judge = Judge(real, subject.dataset.labels[ids], Noise.keyed(seed, ids, "verify"))
            predictions.append(predicted(judge.verdict_logits(images.to(target), draws)).cpu())
    stored, fresh = results.combined().predictions, torch.cat(predictions)
    shared = min(draws, spec["draws"])
    before, after = (correct_shares(own[:, :shared], labels) for own in (stored, fresh))
    chance = 2 * min(
        chance_of_fall_in_draws(before, after, shared),
        chance_of_fall_in_draws(after, before, shared),
    )
    return Verification(
        outside=outside,
        stored=Accuracy.of(stored, labels),
        fresh=Accuracy.of(fresh, labels),
        agrees=chance > FALSE_ALARM_RATE if real.random else torch.equal(before, after),
    )


def _check_same(subject: Subject, results: Results) -> None:
    spec, folder = results.manifest.spec, results.store.folder
    given = {"defense": subject.defense.identity(), "classifier": subject.classifier.identity()}
    for key, old, new in differences({key: spec[key] for key in given}, given):
        if key != "defense.name":
            raise InputError(
                f"'{folder}' is of other models: {key} was {old!s:.60}, and is now {new!s:.60}."
            )
    for index in results.indices:
        ids = torch.tensor(results.manifest.units[index])
        there = int(ids.max()) < len(subject.dataset)
        if not (there and torch.equal(subject.dataset.read(ids), results.images(CLEAN, index))):
            raise InputError(f"'{folder}' is of other images than '{subject.dataset.source}'.")


def _stored_images(results: Results) -> Iterator[tuple[Tensor, Tensor]]:
    path = existing_file(results.store.folder / "adversarial.safetensors")
    with explained(f"Cannot read '{path}'", "Repeat the run's command to write it again."):
        file = safe_open(path, "pt")
        ids, labels = file.get_tensor("ids"), file.get_tensor("labels")
    if ids.tolist() != results.ids or not torch.equal(labels, results.labels):
        raise InputError(f"'{path}' has other ids or labels than its run. Finish the run first.")
    size = results.manifest.unit_size
    for start in range(0, len(ids), size):
        yield ids[start : start + size], file.get_slice("images")[start : start + size]
