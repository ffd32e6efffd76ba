"""The two ways into a run: Python objects, or a spec."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from torch import nn

from robeval.attacks.attack import Attack
from robeval.data.references import DataReference, load_data
from robeval.defenses.defense import as_defense
from robeval.defenses.stage import Stage
from robeval.errors import InputError
from robeval.evaluation.report import Report
from robeval.hardware import choose_plan, usable_device
from robeval.models.classifier import load_classifier
from robeval.runs.loading import load_defense, load_entries, named_attacks
from robeval.runs.run import Run
from robeval.runs.spec import DEFAULT_ATTACK, Protocol, RunSpec
from robeval.threat import Linf, Threat

_DEFAULT_THREAT = Linf(8 / 255)


def evaluate(
    classifier: nn.Module | str,
    data: DataReference,
    *,
    defense: nn.Module | Stage | str | Path | None = None,
    threat: Threat = _DEFAULT_THREAT,
    attacks: Sequence[Attack | str | Path] | Attack | str = DEFAULT_ATTACK,
    out: str | Path | None = None,
    device: str | torch.device | None = None,
    progress: bool = True,
    **protocol: Any,
) -> Report:
    """Attack `classifier` behind `defense`, and judge the result on fresh noise.

    Args:
        classifier: a module from [0, 1] images to logits, or a model reference.
        data: `(images, labels)`, or a data reference.
        defense: a `Defense`, one stage or module, a catalog name or a TOML file.
        attacks: catalog names, TOML files or `Attack` objects.
        out: the run folder. Repeating the call resumes it. By default nothing is kept.
        protocol: `n`, `subset`, `draws`, `selection_draws`, `seed`, `clean_n`, `image_size`.
    """
    if not isinstance(threat, Threat):
        raise InputError(f"The threat is {threat!r}. Give robeval.Linf(eps) or robeval.L2(eps).")
    settings, target = Protocol(**protocol), usable_device(device)
    named = named_attacks([attacks] if isinstance(attacks, Attack | str | Path) else attacks)
    dataset = load_data(data, settings.image_size)
    defense = load_defense(defense) if isinstance(defense, str | Path) else as_defense(defense)
    network = load_classifier(classifier)
    with _moved(target, network, defense), torch.inference_mode(False), TemporaryDirectory() as tmp:
        run = Run(network, defense, dataset, threat, named, settings, choose_plan(target))
        return run.execute(Path(out or tmp).expanduser(), progress)


def prepare(spec: RunSpec) -> Run:
    threat, device = spec.threat(), usable_device(spec.device)
    dataset = load_data(spec.data, spec.image_size)
    defense, attacks = load_entries(spec.defense, spec.attacks, spec.set)
    classifier, defense = load_classifier(spec.classifier).to(device), defense.to(device)
    named = named_attacks(attacks)
    return Run(classifier, defense, dataset, threat, named, spec.protocol(), choose_plan(device))


@contextmanager
def _moved(device: torch.device, *modules: nn.Module) -> Iterator[None]:
    """The modules are the caller's, so they go back to where they were."""
    homes = [next(iter([*m.parameters(), *m.buffers()]), torch.empty(0)).device for m in modules]
    try:
        for module in modules:
            module.to(device)
        yield
    finally:
        for module, home in zip(modules, homes, strict=True):
            module.to(home)
