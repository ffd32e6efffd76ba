"""Deriving report.json and adversarial.safetensors from a run's work units."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from robeval.cost import Cost
from robeval.evaluation.diagnostics import diagnose
from robeval.evaluation.report import AttackResult, ImageResult, Report
from robeval.evaluation.statistics import Accuracy
from robeval.evaluation.verdict import Scores, pick, strongest
from robeval.runs.store import Manifest, Store
from robeval.runs.units import CLEAN, CLEAN_LARGE, attack_row

Facts = list[dict[str, Any]]


def summarise(store: Store, manifest: Manifest) -> Report:
    attacks, units = manifest.spec["attacks"], len(manifest.units())
    rows = [CLEAN, *map(attack_row, range(len(attacks)))]
    tensors, facts = zip(*(_read(store, row, units, Scores._fields) for row in rows), strict=True)
    scores = [Scores(*fields) for fields in tensors]
    (labels,), _ = _read(store, CLEAN, units, ["labels"])
    choice = strongest(scores)
    predictions = pick([candidate.predictions for candidate in scores], choice)
    clean = Accuracy.of(scores[0].predictions, labels)
    results = [
        _attack_result(attack, [scores[0], own], own_facts, labels)
        for attack, own, own_facts in zip(attacks, scores[1:], facts[1:], strict=True)
    ]
    clean_large, large_facts = _clean_large(store, manifest)
    report = Report(
        clean=clean,
        robust=Accuracy.of(predictions, labels),
        clean_large=clean_large,
        attacks=results,
        diagnostics=diagnose(clean, results, manifest.classes, manifest.masked),
        verdict_cost=_total([f for row in (*facts, large_facts) for f in row], "verdict_cost"),
        spec=manifest.spec,
        plan=manifest.plan.record(),
        images=_image_results(manifest, labels, scores[0].predictions, predictions, choice),
    )
    chosen = [
        pick([store.read_unit(row, index, ["images"])[0][0] for row in rows], own_choice)
        for index, own_choice in enumerate(choice.split(manifest.unit_size))
    ]
    adversarial = {"images": torch.cat(chosen), "labels": labels, "ids": torch.tensor(manifest.ids)}
    store.write_tensors("adversarial.safetensors", adversarial)
    store.write("report.json", report.model_dump_json(indent=1).encode())
    return report


def _read(store: Store, row: str, units: int, keys: Sequence[str]) -> tuple[list[Tensor], Facts]:
    tensors, facts = zip(*(store.read_unit(row, i, keys) for i in range(units)), strict=True)
    return [torch.cat(parts) for parts in zip(*tensors, strict=True)], list(facts)


def _total(facts: Facts, key: str) -> Cost:
    return sum((Cost(**unit[key]) for unit in facts), Cost())


def _attack_result(
    attack: dict[str, Any], candidates: list[Scores], facts: Facts, labels: Tensor
) -> AttackResult:
    predictions = pick([scores.predictions for scores in candidates], strongest(candidates))
    cost, steps = _total(facts, "cost"), attack["steps"]
    return AttackResult(
        name=attack["name"],
        robust=Accuracy.of(predictions, labels),
        gradients=facts[0]["gradients"],
        iterations=steps,
        seconds=cost.seconds,
        seconds_per_iteration=cost.seconds / (steps * len(labels)) if steps else 0,
        cost=cost,
        stalled=sum(unit["stalled"] for unit in facts),
        outside_threat_model=sum(unit["outside_threat_model"] for unit in facts),
    )


def _clean_large(store: Store, manifest: Manifest) -> tuple[Accuracy | None, Facts]:
    if not (units := len(manifest.units(range(manifest.spec["clean_n"] or 0)))):
        return None, []
    (predictions, labels), facts = _read(store, CLEAN_LARGE, units, ["predictions", "labels"])
    return Accuracy.of(predictions, labels), facts


def _image_results(
    manifest: Manifest, labels: Tensor, clean: Tensor, robust: Tensor, choice: Tensor
) -> list[ImageResult]:
    names = [None, *(attack["name"] for attack in manifest.spec["attacks"])]
    shares = [(rows == labels[:, None]).double().mean(1).tolist() for rows in (clean, robust)]
    return [
        ImageResult(
            id=image_id,
            file=manifest.files[position] if manifest.files else None,
            label=int(labels[position]),
            clean=shares[0][position],
            robust=shares[1][position],
            attack=names[int(choice[position])],
        )
        for position, image_id in enumerate(manifest.ids)
    ]
