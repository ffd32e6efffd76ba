"""RobustBench's model_info files."""

import json
import re
from pathlib import Path
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, Field

from robeval.errors import InputError, explained
from robeval.evaluation.report import Report
from robeval.files import read_text
from robeval.reports import wording
from robeval.settings import Settings, validating
from robeval.threat import parse_number

Percent = Annotated[float, Field(ge=0, le=100)]
_MARK = "Measured by robeval"
_DATASETS = ("cifar100", "cifar10", "imagenet")


class ModelInfo(BaseModel):
    """As much as a leaderboard reads."""

    name: str
    dataset: str
    eps: Annotated[float, BeforeValidator(parse_number)]
    clean_acc: Percent
    autoattack_acc: Percent
    external: Annotated[
        Percent | None, BeforeValidator(lambda text: None if text == "" else text)
    ] = None
    link: str | None = None
    authors: str | None = None
    venue: str | None = None
    architecture: str | None = None
    footnote: str | None = None
    unreliable: bool | None = None

    def from_robeval(self) -> bool:
        return _MARK in (self.footnote or "")


def read_model_info(file: Path) -> tuple[ModelInfo, dict[str, Any]]:
    """With its threat model, whose norm the file leaves to its folder's name or to its eps."""
    try:
        with explained("It is not JSON in UTF-8", "Check the file."), validating():
            fields = json.loads(read_text(file, "settings"))
            info = ModelInfo(**fields)
    except InputError as error:
        raise InputError(
            f"'{file}' is no RobustBench entry for L-infinity or L2. {error}"
        ) from error
    folder, stated = (
        file.parent.name.lower(),
        re.search(rf"{_MARK} in the (\w+) norm", info.footnote or ""),
    )
    by_radius = "linf" if info.eps < 0.2 else "l2"
    norm = next(n for n in (stated and stated[1], folder, by_radius) if n in wording.NORM_TITLES)
    return info, {"norm": norm, "eps": info.eps}


def is_model_info(file: Path) -> bool:
    return b'"autoattack_acc"' in file.read_bytes()


class Credits(Settings):
    """The fields that a run cannot know."""

    name: str | None = None
    link: str = ""
    authors: str = ""
    venue: str = ""
    architecture: str | None = None
    dataset: str | None = None
    additional_data: bool = False


def model_info(report: Report, credits: Credits) -> dict[str, Any]:
    spec, standard = report.spec, _standard_accuracy(report)
    source = spec["data"]["source"]
    known = (name for name in _DATASETS if name in source.lower().replace("cifar-", "cifar"))
    headline = f"{100 * report.robust.accuracy:.2f}"
    info = {
        "link": credits.link,
        "name": credits.name or spec["defense"]["name"],
        "authors": credits.authors,
        "additional_data": credits.additional_data,
        "number_forward_passes": 1,
        "dataset": credits.dataset or next(known, wording.short(source)),
        "venue": credits.venue,
        "architecture": credits.architecture or wording.short(spec["classifier"]["source"]),
        "eps": wording.radius(spec["threat"]),
        "clean_acc": f"{100 * (report.clean_large or report.clean).accuracy:.2f}",
        "reported": headline,
        "autoattack_acc": headline if standard is None else f"{100 * standard:.2f}",
        "unreliable": any(check.passed is False for check in report.diagnostics),
        "footnote": _footnote(report, standard is not None),
    }
    lower = standard is not None and report.robust.accuracy < standard
    return info | ({"external": headline} if lower else {})


def _standard_accuracy(report: Report) -> float | None:
    published = {
        "type": "autoattack",
        "version": "standard",
        "steps": 100,
        "targets": 9,
        "queries": 5000,
    }
    rows = zip(report.spec["attacks"], report.attacks, strict=False)
    found = (row for own, row in rows if published.items() <= own.items())
    return next((row.robust.accuracy for row in found if row.knowledge == "white-box"), None)


def _footnote(report: Report, ran_standard: bool) -> str:
    norm, subset = report.spec["threat"]["norm"], report.spec["subset"]
    text = f"{_MARK} in the {norm} norm on {report.robust.n} images ({subset})."
    if not ran_standard:
        text += " autoattack_acc is the result of other attacks than AutoAttack standard."
    if report.random:
        text += (
            " The defense is randomized, which is outside RobustBench's rules: this is not an "
            "eligible entry. Accuracies are the expectation for one draw on fresh noise."
        )
    return text
