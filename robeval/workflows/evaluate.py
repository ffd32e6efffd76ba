"""Evaluating and certifying Python objects."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from torch import nn

from robeval.data.references import DataReference, load_data
from robeval.defenses.defense import as_defense
from robeval.defenses.stage import Stage
from robeval.errors import InputError
from robeval.evaluation.certification import CertifiedReport
from robeval.evaluation.report import Report
from robeval.files import user_path
from robeval.hardware import Plan, usable_device
from robeval.models.classifier import load_classifier
from robeval.reports.files import publish
from robeval.reports.notebook import displayed
from robeval.runs.certification import Certification
from robeval.runs.execution import finish
from robeval.runs.job import Job, Subject
from robeval.runs.loading import AttackReference, load_defense, named_attacks
from robeval.runs.opening import OpenedRun
from robeval.runs.run import Run
from robeval.runs.spec import DEFAULT_ATTACK, Protocol, Resources, Smoothing
from robeval.threat import Linf, Threat

DefenseReference = nn.Module | Stage | str | Path | None
_DEFAULT_THREAT = Linf(8 / 255)


class _Evaluating(Protocol, Resources):
    pass


class _Certifying(Smoothing, Resources):
    pass


def evaluate(
    classifier: nn.Module | str,
    data: DataReference,
    *,
    defense: DefenseReference = None,
    threat: Threat = _DEFAULT_THREAT,
    attacks: Sequence[AttackReference] | AttackReference = DEFAULT_ATTACK,
    out: str | Path | None = None,
    device: str | torch.device | None = None,
    progress: bool = True,
    **settings: Any,
) -> Report:
    """Attack `classifier` behind `defense`, and judge the result on fresh noise.

    Args:
        classifier: a module from [0, 1] images to logits, or a model reference.
        data: `(images, labels)`, or a data reference.
        defense: a `Defense`, one stage or module, a catalog name or a TOML file.
        attacks: catalog names, TOML files, `Attack` objects or functions.
        out: the run folder. Repeating the call resumes it. By default nothing is kept.
        settings: `n`, `subset`, `draws`, `seed` and the other options of `robeval run`.
    """
    if not isinstance(threat, Threat):
        raise InputError(f"The threat is {threat!r}. Give robeval.Linf(eps) or robeval.L2(eps).")
    own = _Evaluating(device=str(usable_device(device)), **settings)
    several = isinstance(attacks, Sequence) and not isinstance(attacks, str)
    named = named_attacks(attacks if several else [attacks])  # type: ignore[arg-type, list-item]
    subject = load_subject(classifier, data, defense, own.image_size)
    report = _done(partial(Run, subject, threat, named, own, own), subject, own, out, progress)
    assert isinstance(report, Report)
    return report


def certify(
    classifier: nn.Module | str,
    data: DataReference,
    *,
    defense: DefenseReference = None,
    out: str | Path | None = None,
    device: str | torch.device | None = None,
    progress: bool = True,
    **settings: Any,
) -> CertifiedReport:
    """Certify L2 radii by denoised smoothing. The arguments are as for `evaluate`.

    Args:
        settings: `sigmas`, `draws`, `alpha` and the other options of `robeval certify`.
    """
    own = _Certifying(device=str(usable_device(device)), **settings)
    subject = load_subject(classifier, data, defense, own.image_size)
    report = _done(partial(Certification, subject, own, own), subject, own, out, progress)
    assert isinstance(report, CertifiedReport)
    return report


def load_subject(
    classifier: nn.Module | str, data: DataReference, defense: DefenseReference, size: int | None
) -> Subject:
    dataset = load_data(data, size)
    defense = load_defense(defense) if isinstance(defense, str | Path) else as_defense(defense)
    return Subject(load_classifier(classifier), defense, dataset)


def _done(
    build: Callable[[Plan], Job],
    subject: Subject,
    resources: Resources,
    out: str | Path | None,
    progress: bool,
) -> Report | CertifiedReport:
    with lent(subject, usable_device(resources.device)), TemporaryDirectory() as scratch:
        job = build(resources.plan())
        job.begin(user_path(out or scratch))
        finish(job, progress)
        return displayed(publish(job.store) if out else OpenedRun(job.store))


@contextmanager
def lent(subject: Subject, device: torch.device) -> Iterator[None]:
    """The modules are the caller's, so they go back to where they were."""
    modules: list[nn.Module] = [subject.classifier, subject.defense]
    homes = [next(iter([*m.parameters(), *m.buffers()]), torch.empty(0)).device for m in modules]
    with torch.inference_mode(False):
        try:
            for module in modules:
                module.to(device)
            yield
        finally:
            for module, home in zip(modules, homes, strict=True):
                module.to(home)
