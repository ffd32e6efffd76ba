"""The Report: data only. It is stored as report.json, and everything shown is read from it."""

from typing import Any

from pydantic import BaseModel

from robeval.cost import Cost
from robeval.evaluation.statistics import Accuracy

FORMAT = 1


class Diagnostic(BaseModel):
    name: str
    passed: bool | None
    """None if it was not run."""
    detail: str


class AttackResult(BaseModel):
    name: str
    robust: Accuracy
    """Of this attack's images or the clean ones, whichever selection found stronger."""
    gradients: dict[str, str]
    iterations: int
    seconds: float
    """Of the attack on all images, without the verdict."""
    seconds_per_iteration: float
    """For one image."""
    cost: Cost
    stalled: int
    """Images on which every gradient was zero."""
    outside_threat_model: int


class ImageResult(BaseModel):
    id: int
    file: str | None
    label: int
    clean: float
    """The share of correct verdict draws."""
    robust: float
    attack: str | None
    """The attack whose image was chosen; None for the clean image."""


class Report(BaseModel):
    format: int = FORMAT
    clean: Accuracy
    robust: Accuracy
    """An upper bound on the true robust accuracy: a stronger attack may exist."""
    clean_large: Accuracy | None = None
    """Clean accuracy on `clean_n` images, one draw each."""
    attacks: list[AttackResult]
    diagnostics: list[Diagnostic]
    verdict_cost: Cost
    spec: dict[str, Any]
    plan: dict[str, Any]
    images: list[ImageResult]
