"""A grid of runs, each in a folder of its own, so that each resumes as any run does."""

import hashlib
import json
import math
import re
from collections.abc import Mapping
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

from robeval.errors import InputError, unknown_name
from robeval.files import user_path
from robeval.limits import MOST_SWEEP_POINTS
from robeval.runs.catalog import flattened, parse_value
from robeval.runs.job import DEFAULT_ROOT
from robeval.runs.loading import attack_title, load_attacks, without
from robeval.runs.spec import Launch, RunSpec

Grid = dict[str, list[Any]]
"""Each key's values. A value that is a table sets several keys at once, and may have a `label`."""


class Point(NamedTuple):
    labels: dict[str, str | int | float]
    spec: RunSpec


def parse_grid(variations: list[str]) -> Grid:
    grid = {}
    for variation in variations:
        key, equals, text = (part.strip() for part in variation.partition("="))
        if not (key and equals and text):
            raise InputError(f"Cannot read --vary {variation}. Write it like diffusion.t=50,100.")
        values = parse_value(text)
        listed = isinstance(values, list)
        grid[key] = values if listed else [parse_value(part.strip()) for part in text.split(",")]
    return grid


def sweep_folder(base: RunSpec, grid: Grid) -> Path:
    """The same when the values or `n` change, so that a larger sweep finds the finished work."""
    return user_path(
        base.out or DEFAULT_ROOT / f"sweep-{_digest([base.replace(n=None).request(), list(grid)])}"
    )


def points(base: RunSpec, grid: Grid) -> list[Point]:
    if not grid:
        raise InputError(
            "There is nothing to vary. Add an option such as --vary diffusion.t=50,100."
        )
    for key, values in grid.items():
        if not (isinstance(values, list) and values):
            raise InputError(f"The sweep's '{key}' is {values!r}. Give a list of values.")
    if (count := math.prod(map(len, grid.values()))) > MOST_SWEEP_POINTS:
        raise InputError(f"The grid has {count} points, past the limit of {MOST_SWEEP_POINTS}.")
    folder = sweep_folder(base, grid)
    rows = product(*grid.values())
    found = [_point(base, dict(zip(grid, row, strict=True)), folder) for row in rows]
    everyones = {attack_title(name) for point in found for name in point.spec.attacks}
    return [point._replace(spec=_checked(point.spec, everyones)) for point in found]


def _checked(spec: RunSpec, everyones_attacks: set[str]) -> RunSpec:
    """Without the settings of attacks that only other points run."""
    spec.threat()
    load_attacks(spec.attacks, spec.set)
    others = everyones_attacks - set(map(attack_title, spec.attacks))
    return spec.replace(set=without(spec.set, others))


def _point(base: RunSpec, values: Mapping[str, Any], folder: Path) -> Point:
    changes: dict[str, Any] = {}
    labels = {}
    for key, value in values.items():
        own = flattened(value) if isinstance(value, dict) else {key: value}
        label = own.pop("label", None) or (
            value if key in own else ", ".join(map(str, own.values()))
        )
        labels[key] = label if type(label) in (int, float) else str(label)
        changes |= own
    fields = RunSpec.model_fields.keys() - {"set", *Launch.model_fields}
    settings = {"attacks" if key == "attack" else key: value for key, value in changes.items()}
    overrides = {key: settings.pop(key) for key in changes if "." in key or key == "precision"}
    for key in settings.keys() - fields:
        raise unknown_name("sweep key", key, [*fields, "STAGE.SETTING"])
    name = "-".join(
        [*re.findall(r"[A-Za-z0-9]+", " ".join(map(str, labels.values()))[-60:]), _digest(changes)]
    )
    return Point(labels, base.replace(**settings, set=base.set | overrides, out=folder / name))


def _digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=str).encode()).hexdigest()[:8]
