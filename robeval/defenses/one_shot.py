"""One-shot denoising: PuriFlow's Algorithm 2, with the clean estimate in its VP form."""

from collections.abc import Sequence

from torch import Tensor

from robeval.defenses.diffusion import Diffusion, clean_estimate
from robeval.defenses.stage import State, register_stage
from robeval.noise import Noise


@register_stage("one-shot")
class OneShot(Diffusion):
    def levels(self) -> Sequence[int]:
        return super().levels()[:1]

    def step(self, state: State, context: Tensor, level: int, noise: Noise) -> State:
        (v,) = state
        return (clean_estimate(v, self.model(v, level), self.model.schedule.alpha_bar(level)),)
