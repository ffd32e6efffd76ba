"""The Report: data only. It is stored as report.json, and everything shown is read from it."""

from typing import Any, Literal

from pydantic import BaseModel

from robeval.attacks.attack import Knowledge
from robeval.cost import Cost
from robeval.evaluation.statistics import Accuracy

FORMAT = 2


class Diagnostic(BaseModel):
    name: str
    passed: bool | None
    """None if it was not run."""
    detail: str


class Controlled(BaseModel):
    """A share of images or draws, and what it is under an attack that does nothing."""

    rule: str
    share: float
    control: float


class AttackResult(BaseModel):
    name: str
    robust: Accuracy
    """Of this attack's images or the clean ones, whichever selection found stronger."""
    knowledge: Knowledge
    gradients: dict[str, str]
    iterations: int
    """For the mean image."""
    seconds: float
    """Of the attack on all images, without the verdict."""
    seconds_per_iteration: float
    """For one image."""
    cost: Cost
    stalled: int
    """Images on which every gradient was zero."""
    outside_threat_model: int
    log: dict[str, list[float]]
    """The mean of each term of the loss, and of the margin, as the attack went on."""
    own_verdict: Controlled | None
    """Robust accuracy by the published protocol's own rule."""
    on_target: Controlled | None


def seconds_an_image(attacks: list[AttackResult], images: int) -> float:
    return sum(attack.seconds for attack in attacks) / images


def calls_an_image(attacks: list[AttackResult], images: int, stage: str | None = None) -> float:
    return sum(attack.cost.calls().total(stage) for attack in attacks) / images


class ImageResult(BaseModel):
    id: int
    file: str | None
    label: int
    clean: float
    """The share of correct verdict draws."""
    robust: float
    attack: str | None
    """The attack whose image was chosen; None for the clean image."""


class Record(BaseModel):
    """What every kind of report says of its run."""

    format: int = FORMAT
    finished: bool
    """If not, the figures are of the images that are done."""
    spec: dict[str, Any]
    plan: dict[str, Any]
    later_plans: list[dict[str, Any]]
    """Other plans that did some of the work: after running out of memory, or on another machine."""
    command: str | None
    papers: list[str]


class Report(Record):
    kind: Literal["run"] = "run"
    clean: Accuracy
    robust: Accuracy
    """An upper bound on the true robust accuracy: a stronger attack may exist."""
    clean_large: Accuracy | None = None
    """Clean accuracy on `clean_n` images, one draw each."""
    extra: dict[str, Accuracy]
    """Robust accuracy under the extra verdicts that were asked for."""
    random: bool
    attacks: list[AttackResult]
    diagnostics: list[Diagnostic]
    verdict_cost: Cost
    diagnostics_cost: Cost
    images: list[ImageResult]
