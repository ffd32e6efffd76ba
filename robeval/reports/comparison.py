"""Two runs, image by image."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import BaseModel

from robeval.errors import InputError
from robeval.evaluation.statistics import paired_interval
from robeval.runs.manifest import by_name, differences
from robeval.runs.opening import open_results
from robeval.runs.results import Results
from robeval.runs.summary import summarise

_MOST_SHOWN = 70


class Difference(BaseModel):
    """The first run's accuracy less the second's, on the images that both have."""

    first: float
    second: float
    interval: tuple[float, float]

    @classmethod
    def of(cls, first: list[float], second: list[float]) -> "Difference":
        interval = paired_interval(np.subtract(first, second))
        return cls(first=float(np.mean(first)), second=float(np.mean(second)), interval=interval)

    def __str__(self) -> str:
        low, high = (100 * bound for bound in self.interval)
        points = f"{100 * (self.first - self.second):+.1f} points"
        both = f"{self.first:.1%} against {self.second:.1%}"
        return f"{both}: {points} (95% interval {low:+.1f} to {high:+.1f})"


class Comparison(BaseModel):
    names: tuple[str, str]
    n: int
    clean: Difference
    robust: Difference
    attacks: dict[str, Difference]
    """Under each attack alone that both runs have, with the same name and settings."""
    differences: list[tuple[str, Any, Any]]
    """Each key of the specs that differs, with both values."""
    cautions: list[str]

    def conclusion(self) -> str:
        (first, second), (low, high) = self.names, self.robust.interval
        if low <= 0 <= high:
            return f"There is no evidence that {first} is more robust than {second}, or less."
        keys = {key.partition(".")[0] for key, *_ in self.differences}
        stronger, weaker = (first, second) if low > 0 else (second, first)
        if keys & {"threat", "attacks"}:
            return f"{stronger} scores higher than {weaker}, but the attacks or threats differ."
        return f"{stronger} is more robust than {weaker} against these attacks."

    def lines(self) -> Iterator[str]:
        yield f"{' against '.join(self.names)}, paired on {self.n} images"
        yield f"Clean   {self.clean}"
        yield f"Robust  {self.robust}"
        if self.attacks and list(self.attacks.values()) != [self.robust]:
            width = max(map(len, self.attacks))
            yield from (f"  {name:{width}}  {found}" for name, found in self.attacks.items())
        yield self.conclusion()
        yield from self.cautions
        yield "The specs differ in:" if self.differences else "The specs are the same."
        for key, first, second in self.differences:
            yield f"  {key}: {first!s:.{_MOST_SHOWN}} against {second!s:.{_MOST_SHOWN}}"


def _by_attack(results: Results, ids: set[int]) -> dict[str, list[float]]:
    rows = [row for row in results.order().tolist() if results.ids[row] in ids]
    attacks = zip(results.names, results.attacks, strict=True)
    return {name: results.robust_shares(attack)[rows].tolist() for name, attack in attacks}


def compare(first: str | Path, second: str | Path) -> Comparison:
    """The paired difference between two run folders."""
    results = open_results(first), open_results(second)
    shared = set(results[0].image_digests().items()) & set(results[1].image_digests().items())
    if not shared:
        raise InputError(f"'{first}' and '{second}' share no images. Run both on the same data.")
    reports, ids = [summarise(own) for own in results], {image_id for image_id, _ in shared}
    images = [sorted((i for i in r.images if i.id in ids), key=lambda i: i.id) for r in reports]
    cautions, specs = [], list(differences(reports[0].spec, reports[1].spec))
    models = any(key.startswith(("defense", "classifier", "data")) for key, *_ in specs)
    if not (models or results[0].manifest.responds_like(results[1].manifest)):
        cautions.append("The models give other outputs, though no recorded setting differs.")
    for name, report in zip((first, second), reports, strict=True):
        if failed := [check.name for check in report.diagnostics if check.passed is False]:
            cautions.append(f"{name} failed these diagnostics: {', '.join(failed)}.")
        if not report.finished:
            cautions.append(f"{name} is unfinished.")
    own, others = (_by_attack(run, ids) for run in results)
    ours, theirs = (by_name(report.spec["attacks"]) for report in reports)
    both = [name for name in own if name in others]
    alike = [name for name in both if not any(differences(ours.get(name), theirs.get(name)))]
    return Comparison(
        names=(str(first), str(second)),
        n=len(ids),
        clean=Difference.of(*([image.clean for image in own] for own in images)),
        robust=Difference.of(*([image.robust for image in own] for own in images)),
        attacks={name: Difference.of(own[name], others[name]) for name in alike},
        differences=specs,
        cautions=cautions,
    )
