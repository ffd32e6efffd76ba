"""The default attack: rounds of PGD that spend one budget of network calls where it still counts.

The images of a work unit pool their budgets. After each round, those that are surely broken
retire, and the rest go on with a finer solve or start afresh towards another class.
"""

from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

import torch
from pydantic import Field, PositiveInt
from torch import Tensor

from robeval.attacks.attack import SURE_MARGIN, AttackState, register_attack
from robeval.attacks.losses import gap, likeliest_wrong_classes
from robeval.attacks.pgd import PGD, StepSize
from robeval.attacks.problem import Problem
from robeval.attacks.rungs import Rungs, lowest_useful_rungs
from robeval.cost import Workload
from robeval.gradients.choice import Modes
from robeval.gradients.system import System
from robeval.limits import MOST_DRAWS, MOST_STEPS
from robeval.threat import by_row

DEFAULT_BUDGET = 800
# By default the budget buys this many draws on the main rung, however dear that is.
_LEAST_GRADIENTS = 80
_LARGEST_SHARE = 6
_TARGETS, _RESTARTS_A_POLISH = 9, 3
_ASSESSING_DRAWS, _ASSESSING_FINENESS = 4, 2
# In standard deviations of an image's margin over the draws.
_SURELY = 3


class Round(NamedTuple):
    kind: Literal["scout", "climb", "polish", "restart"]
    fineness: float
    """Its coarse solve's calls, as a multiple of the main rung's."""
    steps: int
    rank: int = 0
    """That of a restart's target, among the likeliest wrong classes."""


def nth_round(number: int) -> Round:
    if number < 2:
        return (Round("scout", 0.4, 15), Round("climb", 1, 24))[number]
    group, place = divmod(number - 2, _RESTARTS_A_POLISH + 1)
    restart = group * _RESTARTS_A_POLISH + place - 1
    # Once every target has been tried, each round is twice as long, and the polish finer.
    longer = 2 ** (max(restart, 0) // _TARGETS)
    if not place:
        return Round("polish", longer, 16 * longer)
    return Round("restart", 0.6, 24 * longer, restart)


@dataclass
class Clock:
    """What the images of a unit have in common."""

    pool: float
    whole_pool: float
    climbed: int
    round: int = -1
    position: int = 0
    steps: int = 0

    @classmethod
    def of(cls, state: AttackState) -> "Clock":
        pool, whole_pool, *counts = state["clock"].tolist()
        return cls(pool, whole_pool, *map(int, counts))

    def stored(self) -> AttackState:
        return {"clock": torch.tensor(list(vars(self).values()), dtype=torch.float64)}


@register_attack("ladder")
class Ladder(PGD):
    budget: PositiveInt | None = None
    """Calls of the dearest network, forwards and backwards, for the mean image."""
    steps: int = Field(default=MOST_STEPS, ge=0, le=MOST_STEPS)
    """A limit on the iterations, whatever is left of the budget."""
    draws: int = Field(default=2, ge=1, le=MOST_DRAWS)
    loss: Literal["cross-entropy", "margin", "dlr"] = "margin"
    step_size: StepSize = "eps"
    final_step_size: StepSize | None = "eps/16"
    momentum: float = Field(default=0.85, ge=0, le=1)
    normalise_draws: bool = True
    gradient: Modes = "surrogate"
    coarse_calls: PositiveInt = 5
    true_output: bool = False
    extrapolate: bool = True

    length = "at most"

    def _budget(self, rungs: Rungs) -> float:
        return self.budget or max(DEFAULT_BUDGET, _LEAST_GRADIENTS * rungs.gradient_calls(1, 1))

    def workload(self, system: System) -> Workload:
        """As if all went on the cheapest steps, which take the most of the other stages."""
        rungs = Rungs(self, system)
        draws, fineness = self.draws if self.view(system).random else 1, nth_round(0).fineness
        iterations = self._budget(rungs) / rungs.gradient_calls(fineness, draws)
        if self.steps < iterations:
            assessment = rungs.view(_ASSESSING_FINENESS).workload(_ASSESSING_DRAWS)
            steps = rungs.view(1).workload(draws, gradient=True) * self.steps
            return steps + assessment * (1 + self.steps // 8)
        return rungs.view(fineness).workload(draws, gradient=True) * iterations

    def progress(self, state: AttackState, iteration: int) -> float:
        clock = Clock.of(state)
        return max(1 - clock.pool / clock.whole_pool, super().progress(state, iteration))

    def gradient_modes(self, state: AttackState, problem: Problem) -> dict[str, str]:
        return Rungs(self, problem.system, Clock.of(state).climbed).view(1).gradient_modes

    def start(self, problem: Problem) -> AttackState:
        count, state = len(problem.clean), super().start(problem)
        rungs = Rungs(self, problem.system)
        rungs, spent = lowest_useful_rungs(rungs, problem, count * self._budget(rungs))
        pool, zero = count * self._budget(rungs), problem.clean.new_zeros(count)
        return {
            **state,
            **Clock(pool - spent, pool, rungs.climbed).stored(),
            **dict.fromkeys(("margin", "sureness"), zero - torch.inf),
            **dict.fromkeys(("broken", "racing"), zero.bool()),
            "best": state["images"],
            "spent": zero,
            "aim": problem.labels,
        }

    def advance(self, state: AttackState, iteration: int, problem: Problem) -> AttackState | None:
        """Between rounds, "images" is each image's best so far."""
        clock = Clock.of(state)
        rungs = Rungs(self, problem.system, clock.climbed)
        if clock.position == clock.steps:
            if (begun := self._begun(state, clock, rungs, self.steps - iteration, problem)) is None:
                return None
            state = begun
        rows = state["racing"].nonzero()[:, 0]
        own = {key: part[rows] for key, part in state.items() if key != "clock"}
        own = self._stepped(own, clock, rungs, iteration, problem[rows])
        clock.position += 1
        if not own["racing"].any():
            clock.position = clock.steps
        elif clock.position == clock.steps:
            own = self._assessed(own, rungs, problem[rows])
        clock.pool -= float((own["spent"] - state["spent"][rows]).sum())
        state = {key: state[key].index_copy(0, rows, part) for key, part in own.items()}
        if clock.position == clock.steps:
            state["images"] = state["best"]
        return state | clock.stored()

    def _begun(
        self, state: AttackState, clock: Clock, rungs: Rungs, most_steps: int, problem: Problem
    ) -> AttackState | None:
        """The next round that any image needs and the pool can pay for."""
        budget, draws = self._budget(rungs), self.draws if problem.random else 1
        brevity = min(budget / (_LEAST_GRADIENTS * rungs.gradient_calls(1, 1)), 1)
        for number in range(clock.round + 1, clock.round + 3):
            plan = nth_round(number)
            steps = min(max(round(plan.steps * brevity), 1), most_steps)
            price = steps * rungs.gradient_calls(plan.fineness, draws) + self._assessing_calls(
                rungs, problem
            )
            if plan.kind == "restart":
                price += rungs.forward_calls(rungs.view(nth_round(0).fineness), draws)
            wanting = ~state["broken"] & (state["spent"] + price <= _LARGEST_SHARE * budget)
            if plan.kind == "polish" and problem.random:
                wanting &= state["sureness"] > -_SURELY
            # Nearest to being broken first, if not all can go. Every image is scouted.
            order = (
                state["margin"]
                .masked_fill(~wanting, -torch.inf)
                .argsort(descending=True, stable=True)
            )
            racing = wanting & (order.argsort() < clock.pool // price) | (plan.kind == "scout")
            if racing.any():
                clock.round, clock.position, clock.steps = number, 0, steps
                state = state | {"racing": racing, "velocity": torch.zeros_like(state["velocity"])}
                return (
                    self._restarted(state, plan.rank, rungs, clock, problem)
                    if plan.kind == "restart"
                    else state
                )
        return None

    def _restarted(
        self, state: AttackState, rank: int, rungs: Rungs, clock: Clock, problem: Problem
    ) -> AttackState:
        rows = state["racing"].nonzero()[:, 0]
        own = replace(problem[rows], view=rungs.view(nth_round(0).fineness))
        logits = own.logits(own.clean, "targets", self.draws).mean(1)
        calls = rungs.forward_calls(own.view, self.draws if own.random else 1)
        clock.pool -= calls * len(rows)
        targets = likeliest_wrong_classes(logits, own.labels, _TARGETS)
        return state | {
            "images": problem.random_start(f"restart {rank}"),
            "aim": state["aim"].index_copy(0, rows, targets[:, rank % targets.shape[1]]),
        }

    def _stepped(
        self, state: AttackState, clock: Clock, rungs: Rungs, iteration: int, problem: Problem
    ) -> AttackState:
        plan, along = nth_round(clock.round), clock.position / max(clock.steps - 1, 1)
        problem = replace(problem, view=rungs.view(plan.fineness))
        objective, classes = self.objective(), None
        # A restart heads for its target at first, and then for whatever error is nearest.
        if plan.kind == "restart" and along < 0.6 and problem.targets is None:
            objective = replace(objective, loss=gap)
            classes = torch.stack([problem.labels, state["aim"]], dim=1)
        slope = problem.slope(state["images"], iteration, objective, classes)
        problem.count_iterations(1)
        calls = rungs.gradient_calls(plan.fineness, slope.logits.shape[1])
        state = state | {"spent": state["spent"] + calls}
        if problem.decisive:
            state = _best_kept(state, problem.margins(slope.logits), problem)
        return self.moved(
            state, slope.gradient, 0.5 + along / 2 if plan.kind == "polish" else along, problem
        )

    def _assessing(self, rungs: Rungs, problem: Problem) -> tuple[Problem, int]:
        """Noise that is known, or absent, is worth the real defense's price."""
        if problem.random:
            return replace(problem, view=rungs.view(_ASSESSING_FINENESS)), _ASSESSING_DRAWS
        return replace(problem, view=rungs.view(1, true_output=True)), 1

    def _assessing_calls(self, rungs: Rungs, problem: Problem) -> float:
        problem, draws = self._assessing(rungs, problem)
        return rungs.forward_calls(problem.view, draws)

    def _assessed(self, state: AttackState, rungs: Rungs, problem: Problem) -> AttackState:
        """On the same draws after every round, so that the rounds compare fairly."""
        state = state | {"spent": state["spent"] + self._assessing_calls(rungs, problem)}
        problem, draws = self._assessing(rungs, problem)
        margins = problem.margins(problem.logits(state["images"], "assessment", draws))
        return _best_kept(state, margins, problem)


def _best_kept(state: AttackState, margins: Tensor, problem: Problem) -> AttackState:
    margin = margins.mean(1)
    spread = margins.std(1) if margins.shape[1] > 1 else torch.zeros_like(margin)
    better = margin > state["margin"]
    sureness = margin / (spread + SURE_MARGIN / _SURELY)
    broken = state["broken"] | better & (sureness > _SURELY) & (problem.random or problem.decisive)
    return state | {
        "best": state["images"].where(by_row(better), state["best"]),
        "margin": margin.where(better, state["margin"]),
        "sureness": sureness.where(better, state["sureness"]),
        "broken": broken,
        "racing": state["racing"] & ~broken,
    }
