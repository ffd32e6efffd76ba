"""What probing tells of the models before a run, and the attacks that it calls for."""

from collections.abc import Iterator, Mapping

from pydantic import BaseModel
from torch import nn

from robeval.attacks.attack import Attack
from robeval.attacks.pgd import PGD
from robeval.attacks.square import Square
from robeval.defenses.defense import CLASSIFIER
from robeval.gradients.system import System
from robeval.gradients.traits import MISLEADING
from robeval.models.unsquashing import are_probabilities

FALLBACKS = BPDA_FALLBACK, SQUARE_FALLBACK, BLIND_FALLBACK = (
    "bpda-fallback",
    "square-fallback",
    "blind-fallback",
)
SHORT_PGD = PGD(steps=20, loss="margin", momentum=0.75, normalise_draws=True)
BLIND_PGD = SHORT_PGD.replace(gradient="blind")
_MODAL_LAYERS = (nn.modules.batchnorm._BatchNorm, nn.modules.dropout._DropoutNd)


class Findings(BaseModel):
    random: bool
    masked: dict[str, str]
    """What is wrong with the gradient of each stage that has a fault."""
    training: list[str] | None = None
    """The stages with batch norm or dropout in training mode."""
    probabilities: bool | None = None

    @classmethod
    def of(cls, system: System) -> "Findings":
        real = system.real
        layers = {n: nn.ModuleList(stage.networks()).modules() for n, stage in real.stages.items()}
        return cls(
            random=real.random,
            masked=system.gradient_faults(),
            training=[
                name
                for name, own in layers.items()
                if any(isinstance(layer, _MODAL_LAYERS) and layer.training for layer in own)
            ],
            probabilities=system.squashes or are_probabilities(real.response),
        )


def fallback_attack(name: str, system: System, first: Attack) -> Attack:
    """One of the `FALLBACKS`, for a run whose first white-box attack is `first`."""
    if name == BPDA_FALLBACK:
        bypassed = dict.fromkeys(_misleading(system.gradient_faults()), "bpda")
        return first.replace(name=name, gradient=first.modes() | bypassed)
    return (cheap_square(system) if name == SQUARE_FALLBACK else BLIND_PGD).replace(name=name)


def foreseen_fallbacks(system: System, first: Attack) -> Iterator[str]:
    """A stage with no gradient is bypassed within each attack. Other faults need more attacks."""
    faults, modes, stages = system.gradient_faults(), first.modes(), system.real.stages
    if any(modes.get(name, modes.get("default")) != "bpda" for name in _misleading(faults)):
        yield BPDA_FALLBACK
    opaque = any(
        stages[name].runs_users_code()
        and not (stages[name].surrogate() or system.real.traits[name].near_identity)
        for name in faults
    )
    affordable = all(stage.forward_steps == 1 for stage in stages.values())
    if CLASSIFIER in faults or (opaque and affordable):
        yield SQUARE_FALLBACK


def _misleading(faults: Mapping[str, str]) -> list[str]:
    return [name for name, fault in faults.items() if fault == MISLEADING and name != CLASSIFIER]


def cheap_square(system: System) -> Square:
    if not system.real.random:
        return Square()
    return Square(steps=1000, draws=2, gradient="surrogate", coarse_calls=2, true_output=False)
