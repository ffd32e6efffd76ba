"""What probing tells of the models before a run, and the attacks that it calls for."""

from collections.abc import Iterator, Mapping

from pydantic import BaseModel
from torch import nn

from robeval.attacks.attack import Attack
from robeval.attacks.square import Square
from robeval.defenses.defense import CLASSIFIER
from robeval.gradients.system import System
from robeval.gradients.traits import MISLEADING
from robeval.models.unsquashing import are_probabilities

BPDA_FALLBACK, SQUARE_FALLBACK = "bpda-fallback", "square-fallback"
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
            probabilities=are_probabilities(real.response),
        )


def fallback_attacks(
    system: System, faults: Mapping[str, str], attacks: Mapping[str, Attack]
) -> Iterator[tuple[str, Attack]]:
    """A stage with no gradient is bypassed within each attack. Other faults need more attacks."""
    knowledge = {name: attack.knowledge(system) for name, attack in attacks.items()}
    first = next((attacks[name] for name, kind in knowledge.items() if kind == "white-box"), None)
    if first is None:
        return
    misleading = [n for n, fault in faults.items() if fault == MISLEADING and n != CLASSIFIER]
    modes = first.modes()
    if bypassed := {n: "bpda" for n in misleading if modes.get(n, modes.get("default")) != "bpda"}:
        yield BPDA_FALLBACK, first.replace(gradient=modes | bypassed, name=BPDA_FALLBACK)
    # The identity is a poor likeness of some stages, and only their author knows of which.
    stages = system.real.stages
    opaque = any(stages[name].runs_users_code() and not stages[name].surrogate() for name in faults)
    affordable = all(stage.forward_steps == 1 for stage in stages.values())
    if (
        CLASSIFIER in faults or (opaque and affordable)
    ) and "gradient-free" not in knowledge.values():
        yield SQUARE_FALLBACK, cheap_square(system).replace(name=SQUARE_FALLBACK)


def cheap_square(system: System) -> Square:
    if not system.real.random:
        return Square()
    return Square(steps=1000, draws=2, gradient="surrogate", coarse_calls=2, true_output=False)
