"""The ladder's views of a defense, from coarse to exact, and what each costs."""

from dataclasses import dataclass, replace
from functools import cached_property

from torch import Tensor

from robeval.attacks.losses import margin
from robeval.attacks.problem import Problem
from robeval.gradients.choice import GradientChoice, Mode
from robeval.gradients.pipeline import Objective, Pipeline
from robeval.gradients.system import System
from robeval.threat import unit_length

# Each climb doubles the coarse solve's calls, and this one goes to exact.
_TOP = 3
# With the true output, useful coarse solves reach 0.8 and more; the identity about 0.2.
_LEAST_COSINE = 0.4
_IMAGES_A_PROBE = 32


@dataclass(frozen=True)
class Rungs:
    main: GradientChoice
    system: System
    climbed: int = 0

    def choice(self, fineness: float, true_output: bool = False) -> GradientChoice:
        modes: dict[str, Mode] = self.main.modes()
        if self.climbed == _TOP:
            masked = self.system.real.masked
            modes = {
                k: "exact" if m == "surrogate" and k not in masked else m for k, m in modes.items()
            }
        calls = max(round(self.main.coarse_calls * fineness * 2**self.climbed), 1)
        true_output |= self.main.true_output
        return GradientChoice(
            gradient=modes,
            coarse_calls=calls,
            true_output=true_output,
            extrapolate=self.main.extrapolate,
        )

    def view(self, fineness: float, true_output: bool = False) -> Pipeline:
        return self.system.view(self.choice(fineness, true_output))

    @cached_property
    def _dearest(self) -> str:
        real = self.system.real
        return max(
            self.view(1).stages,
            key=lambda n: real.stages[n].forward_steps * real.traits[n].step_bytes,
        )

    def gradient_calls(self, fineness: float, draws: int, true_output: bool = False) -> float:
        """Recomputing is left out, so that the plan does not change what a budget buys."""
        workload = self.view(fineness, true_output).workload(
            draws, gradient=True, recomputing=False
        )
        return workload.total(self._dearest)

    def forward_calls(self, view: Pipeline, draws: int) -> float:
        return view.workload(draws).total(self._dearest)


def lowest_useful_rungs(rungs: Rungs, problem: Problem, pool: float) -> tuple[Rungs, float]:
    """Climb until the gradient resembles the exact one. Also gives the calls that this took."""
    system, top = rungs.system, replace(rungs, climbed=_TOP)
    own = problem[: 1 + len(problem.clean) // _IMAGES_A_PROBE]
    price = len(own.clean) * top.gradient_calls(1, 1)
    if rungs.view(1).gradient_modes == top.view(1).gradient_modes or price > pool / 2:
        return rungs, 0
    # Both gradients must meet the same noise and the same output: a classifier's gradients at two
    # slightly different images can be at right angles.
    following = system if system.known_noise else system.with_known_noise

    def direction(candidate: Rungs) -> Tensor:
        view = following.view(candidate.choice(1, true_output=True))
        slope = view.slope(own.clean, own.labels, own.noise.child("rungs"), Objective(margin))
        return unit_length(slope.gradient)

    exact = direction(top)
    while rungs.climbed < _TOP:
        price += len(own.clean) * rungs.gradient_calls(1, 1, true_output=True)
        # An image whose exact gradient is zero counts on neither side.
        if (direction(rungs) * exact).sum() >= _LEAST_COSINE * exact.square().sum():
            break
        rungs = replace(rungs, climbed=rungs.climbed + 1)
    return rungs, price
