"""Choosing a gradient mode for each stage."""

from collections.abc import Container, Mapping
from typing import Any, Literal, get_args

from pydantic import PositiveInt, field_validator

from robeval.defenses.stage import Stage
from robeval.errors import InputError, unknown_name
from robeval.gradients.adjoint import ADJOINTS
from robeval.gradients.wrappers import PulledBack
from robeval.settings import Settings

Mode = Literal["exact", "adjoint", "surrogate", "bpda", "blind"]
Modes = Mode | dict[str, Mode]
BLIND = "blind (non-adaptive)"


def by_stage(modes: Modes) -> dict[str, Mode]:
    return modes if isinstance(modes, dict) else {"default": modes}


class GradientChoice(Settings):
    gradient: Modes = "exact"
    """One mode for all stages, or one for each stage by name, with "default" for the rest."""
    coarse_calls: PositiveInt = 10
    """Network calls of a sampler's coarse form, in `surrogate` mode."""
    true_output: bool = True
    """Run the real sampler too, and pull its loss back through the coarse form."""
    extrapolate: bool = False
    """Extrapolate the coarse form's clean estimate between calls, instead of holding it."""

    @field_validator("gradient", mode="before")
    @classmethod
    def _known_modes(cls, gradient: Any) -> Any:
        for mode in gradient.values() if isinstance(gradient, dict) else [gradient]:
            if mode not in get_args(Mode):
                raise unknown_name("gradient mode", str(mode), get_args(Mode))
        return gradient

    def modes(self) -> dict[str, Mode]:
        return by_stage(self.default_gradient()) | by_stage(self.gradient)

    @classmethod
    def default_gradient(cls) -> Modes:
        default: Modes = cls.model_fields["gradient"].get_default(call_default_factory=True)
        return default

    def apply(
        self, stages: Mapping[str, Stage], masked: Container[str], same_noise: bool = False
    ) -> tuple[dict[str, Stage], dict[str, str]]:
        """The stages as the attacker runs them, and a label for each one's gradient.

        A mode meant for all stages gives way where it cannot work, above all on the `masked`
        stages, which pass no gradient. A mode that names its stage never does.
        """
        named = self.modes()
        for name in named.keys() - {"default", *stages}:
            raise unknown_name("stage", name, [*stages, "default"])
        view, labels = {}, {}
        for name, stage in stages.items():
            if name in named:
                if not (result := self._in_mode(stage, named[name], same_noise)):
                    raise InputError(f"The stage '{name}' has no {named[name]} form. Use exact.")
            else:
                order = _fallbacks(stage, named.get("default", "exact"), name in masked)
                result = next(filter(None, (self._in_mode(stage, m, same_noise) for m in order)))
            attacked, labels[name] = result
            if attacked:
                view[name] = attacked
        return view, labels

    def _in_mode(
        self, stage: Stage, mode: Mode, same_noise: bool
    ) -> tuple[Stage | None, str] | None:
        match mode:
            case "exact":
                return stage, stage.exact_label
            case "blind":
                return None, BLIND
            case "bpda":
                return PulledBack(real=stage), "bpda"
            case "adjoint":
                adjoint = ADJOINTS.get(type(stage))
                return (adjoint(**stage.values()), "adjoint (approximate)") if adjoint else None
            case "surrogate":
                return self._surrogate(stage, same_noise or self.true_output)

    def _surrogate(self, stage: Stage, same_noise: bool) -> tuple[Stage, str] | None:
        if substitute := stage.surrogate():
            return PulledBack(real=stage, substitute=substitute), "surrogate"
        form = stage.extrapolated if self.extrapolate else stage.coarse
        if not (coarse := form(self.coarse_calls, same_noise)):
            return None
        label = f"surrogate ({coarse.forward_steps} calls)"
        return (PulledBack(real=stage, substitute=coarse) if self.true_output else coarse), label


def _fallbacks(stage: Stage, mode: Mode, masked: bool) -> list[Mode]:
    if masked and mode not in ("bpda", "blind"):
        return ["surrogate", "bpda"] if stage.surrogate() else ["bpda"]
    return [mode, "exact"]
