"""Losses on each step of a sampler, and the settings that add one to an attack."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, PositiveInt
from torch import Tensor

from robeval.attacks.attack import Attack
from robeval.defenses.diffusion import Diffusion
from robeval.defenses.stage import Step, StepLoss
from robeval.errors import unknown_name
from robeval.plugins import import_object


def deviation(step: Step) -> Tensor | None:
    """DiffAttack's deviated-reconstruction loss: how far the reverse sample is from the forward.

    The forward sample has the stage's own input and the noise of the jump, and is not detached.
    """
    if not isinstance(step.sampler, Diffusion):
        return None
    forward_sample = step.sampler.noised(step.context, step.level, step.start_noise)
    return (step.state[0] - forward_sample).square().mean((1, 2, 3))


def _function(name: Any) -> Any:
    if name == "deviation":
        return deviation
    if isinstance(name, str) and ":" not in name:
        raise unknown_name("step loss", name, ["deviation", "FILE.py:FUNCTION"])
    return import_object(name) if isinstance(name, str) else name


class WithStepLoss(Attack):
    step_loss: Annotated[StepLoss, BeforeValidator(_function)] | None = None
    """A function of each sampler step, which is added to the loss."""
    step_loss_weight: float = 1.0
    step_loss_levels: list[PositiveInt] | None = None
    step_loss_every: PositiveInt | None = None
    """Without a list of levels, take the second of the sampler's and every so many after it."""
    step_loss_reduction: Literal["sum", "mean"] = "sum"

    def weighted_step_loss(self) -> StepLoss | None:
        function = self.step_loss
        if function is None:
            return None

        def weighted(step: Step) -> Tensor | None:
            levels = step.sampler.levels()
            if self.step_loss_levels is not None:
                levels = set(levels) & set(self.step_loss_levels)
            elif self.step_loss_every:
                levels = levels[1 :: self.step_loss_every]
            if step.level not in levels or (term := function(step)) is None:
                return None
            count = len(levels) if self.step_loss_reduction == "mean" else 1
            return self.step_loss_weight / count * term

        return weighted
