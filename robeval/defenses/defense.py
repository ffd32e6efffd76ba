"""A defense: named stages, run in order."""

from collections.abc import Iterable, Mapping
from typing import Any, TypeVar, get_args

import torch
from torch import Tensor, nn

from robeval.data.checks import check_images
from robeval.defenses.stage import STAGES, ModuleStage, Solve, Stage
from robeval.errors import InputError, unknown_name
from robeval.hardware import Precision, arithmetic
from robeval.models.network import name_networks
from robeval.noise import CallNoise, Noise

T = TypeVar("T")
CLASSIFIER = "classifier"


class Defense(nn.Module):
    """Purifies N x C x H x W images in [0, 1], with fresh noise on every call.

    Args:
        stages: stages or plain modules, or dicts that give them names.
        precision: the arithmetic of the real defense, and so of every verdict.
        seed: keys the noise of calls that pass none.
    """

    def __init__(
        self,
        *stages: Stage | nn.Module | Mapping[str, Stage | nn.Module],
        name: str | None = None,
        precision: Precision = "float32",
        seed: int = 0,
    ) -> None:
        super().__init__()
        if precision not in get_args(Precision):
            raise unknown_name("precision", precision, get_args(Precision))
        self.stages = uniquely_named(pair for entry in stages for pair in _named_stages(entry))
        if reserved := self.stages.keys() & {CLASSIFIER, "default", "attack"}:
            raise InputError(f"A stage cannot be called '{reserved.pop()}'. Rename it.")
        self.name = name or " + ".join(self.stages) or "none"
        self.precision = precision
        self.noise = CallNoise(seed)
        self.networks = nn.ModuleList()
        for stage_name, stage in self.stages.items():
            for network in stage.networks():
                name_networks(network, stage_name)
                self.networks.append(network)
        self._lowered: dict[torch.device, dict[str, Stage]] = {}

    def forward(self, images: Tensor, noise: Noise | None = None) -> Tensor:
        """Gradients are exact. Pass `Noise.keyed(seed, ids)` to fix each image's noise."""
        check_images(images)
        with arithmetic(self.precision):
            stages = self.stages_at(self.precision, images.device)
            noise = noise or self.noise.next(len(images))
            # Whatever comes next may call `.view`, which needs the default layout.
            return run_stages(stages, images, noise, Solve()).contiguous()

    def stages_at(self, precision: Precision, device: torch.device) -> dict[str, Stage]:
        if precision != "bfloat16":
            return self.stages
        if device not in self._lowered:
            self._lowered[device] = {name: s.in_bfloat16() for name, s in self.stages.items()}
        return self._lowered[device]

    def identity(self) -> dict[str, Any]:
        stages = [{"name": name, **stage.identity()} for name, stage in self.stages.items()]
        return {"name": self.name, "precision": self.precision, "stages": stages}


def as_defense(defense: nn.Module | Stage | None) -> Defense:
    if isinstance(defense, Defense):
        return defense
    if isinstance(defense, str):
        raise InputError(f"The defense is a name. Pass robeval.load_defense({defense!r}).")
    return Defense() if defense is None else Defense(defense)


def run_stages(stages: Mapping[str, Stage], images: Tensor, noise: Noise, solve: Solve) -> Tensor:
    for name, stage in stages.items():
        images = stage(images, noise.child(name), solve)
    return images


def uniquely_named(pairs: Iterable[tuple[str, T]]) -> dict[str, T]:
    """Repeated names become NAME-2, NAME-3 and so on."""
    named: dict[str, T] = {}
    for name, value in pairs:
        choices = [name, *(f"{name}-{count + 2}" for count in range(len(named)))]
        named[next(choice for choice in choices if choice not in named)] = value
    return named


def _named_stages(entry: Any) -> list[tuple[str, Stage]]:
    if isinstance(entry, Defense):
        return list(entry.stages.items())
    if isinstance(entry, Mapping):
        return [(name, _as_stage(stage)) for name, stage in entry.items()]
    stage = _as_stage(entry)
    return [(stage.role or STAGES.name_of(type(entry)).rpartition(".")[2].lower(), stage)]


def _as_stage(entry: Any) -> Stage:
    return entry if isinstance(entry, Stage) else ModuleStage(model=entry)
