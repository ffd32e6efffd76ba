"""The default attack: rounds of PGD that spend one budget of network calls where it still counts.

The images of a work unit pool their budgets. After each round, those that are surely broken
retire, and the rest go on with a finer solve or start afresh towards another class.
"""

from dataclasses import replace
from typing import Literal

import torch
from pydantic import Field, PositiveInt
from torch import Tensor

from robeval.attacks.attack import SURE_MARGIN, AttackState, register_attack
from robeval.attacks.losses import gap, likeliest_wrong_classes
from robeval.attacks.pgd import PGD, StepSize
from robeval.attacks.problem import Problem
from robeval.attacks.rounds import TARGETS, Clock, nth_round
from robeval.attacks.rungs import Rungs, lowest_useful_rungs
from robeval.cost import Workload
from robeval.gradients.choice import Modes
from robeval.gradients.system import System
from robeval.limits import MOST_DRAWS, MOST_STEPS
from robeval.threat import by_row

DEFAULT_BUDGET = 800
# By default the budget buys this many draws on the lowest rung, however dear that is.
_LEAST_GRADIENTS = 100
# No image takes more than this many budgets from the pool.
_LARGEST_SHARE = 6
_ASSESSING_DRAWS, _ASSESSING_FINENESS = 4, 7 / 3
# In standard deviations of an image's margin over the draws.
_SURELY = 3
_AIMED_SHARE = 0.6
# By default an image is given up after a round for every target, if none gained this share.
_PATIENCE, _LEAST_GAIN = 12, 0.01


@register_attack("ladder")
class Ladder(PGD):
    budget: PositiveInt | None = None
    """Calls of the dearest network, forwards and backwards, for the mean image."""
    steps: int = Field(default=MOST_STEPS, ge=0, le=MOST_STEPS)
    """A limit on the iterations, whatever is left of the budget."""
    draws: int = Field(default=2, ge=1, le=MOST_DRAWS)
    loss: Literal["cross-entropy", "margin", "dlr"] = "margin"
    step_size: StepSize = "eps/1.5"
    final_step_size: StepSize | None = "eps/12"
    momentum: float = Field(default=0.9, ge=0, le=1)
    normalise_draws: bool = True
    gradient: Modes = "surrogate"
    coarse_calls: PositiveInt = 3
    true_output: bool = False
    extrapolate: bool = True

    length = "at most"

    def _budget(self, rungs: Rungs) -> float:
        return self.budget or max(DEFAULT_BUDGET, _LEAST_GRADIENTS * rungs.gradient_calls(1, 1))

    def workload(self, system: System) -> Workload:
        """As if all went on the cheapest steps, which take the most of the other stages."""
        rungs, view = Rungs(self, system), self.view(system)
        draws = self.draws if view.random else 1
        iterations = self._budget(rungs) / rungs.gradient_calls(1, draws)
        step = view.workload(draws, gradient=True)
        if iterations <= self.steps:
            return step * iterations
        assessment = rungs.view(_ASSESSING_FINENESS).workload(_ASSESSING_DRAWS)
        return step * self.steps + assessment * (1 + self.steps // 8)

    def progress(self, state: AttackState, iteration: int) -> float:
        clock = Clock.of(state)
        return max(1 - clock.pool / clock.whole_pool, super().progress(state, iteration))

    def gradient_modes(self, state: AttackState, problem: Problem) -> dict[str, str]:
        rungs = Rungs(self, problem.system, (clock := Clock.of(state)).climbed)
        lowest, finest = (rungs.view(fineness).gradient_modes for fineness in (1, clock.finest))
        return {name: " to ".join(dict.fromkeys([lowest[name], finest[name]])) for name in lowest}

    def start(self, problem: Problem) -> AttackState:
        count, state = len(problem.clean), super().start(problem)
        rungs = Rungs(self, problem.system)
        rungs, spent = lowest_useful_rungs(rungs, problem, count * self._budget(rungs))
        pool, zero = count * self._budget(rungs), problem.clean.new_zeros(count)
        return {
            **state,
            **Clock(pool - spent, pool, 1, rungs.climbed).stored(),
            **dict.fromkeys(("margin", "sureness"), zero - torch.inf),
            **dict.fromkeys(("broken", "racing"), zero.bool()),
            **dict.fromkeys(("best", "paused"), state["images"]),
            "spent": zero,
            "stale": zero,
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
            state |= {"images": state["best"], "paused": state["images"]}
        return state | clock.stored()

    def _begun(
        self, state: AttackState, clock: Clock, rungs: Rungs, most_steps: int, problem: Problem
    ) -> AttackState | None:
        """The next round that any image needs and the pool can pay for."""
        budget, draws = self._budget(rungs), self.draws if problem.random else 1
        brevity = min(budget / (_LEAST_GRADIENTS * rungs.gradient_calls(1, 1)), 1)
        exhausted = state["stale"] >= (torch.inf if self.budget else _PATIENCE)
        # A polish may find nobody in doubt, and then the round after it is tried.
        for number in range(clock.round + 1, clock.round + 3):
            plan, wanting = nth_round(number), ~(state["broken"] | exhausted)
            each, fixed = (
                rungs.gradient_calls(plan.fineness, draws),
                self._assessing_calls(rungs, problem),
            )
            steps = min(round(plan.steps * brevity), most_steps)
            if plan.kind == "descend":
                steps = min(steps, int((clock.pool / max(int(wanting.sum()), 1) - fixed) / each))
            elif plan.kind == "restart":
                fixed += rungs.forward_calls(rungs.view(1), draws)
            elif plan.kind == "polish" and problem.random:
                wanting = wanting & (state["sureness"] > -_SURELY)
            price = (steps := max(steps, 1)) * each + fixed
            wanting = wanting & (state["spent"] + price <= _LARGEST_SHARE * budget)
            racing = _nearest(wanting, state["margin"], clock.pool // price) | (
                plan.kind == "scout"
            )
            if racing.any():
                clock.round, clock.position, clock.steps = number, 0, steps
                clock.finest = max(clock.finest, plan.fineness)
                return self._lined_up(state | {"racing": racing}, clock, rungs, problem)
        return None

    def _lined_up(
        self, state: AttackState, clock: Clock, rungs: Rungs, problem: Problem
    ) -> AttackState:
        plan, rows = nth_round(clock.round), state["racing"].nonzero()[:, 0]
        if plan.kind == "descend":
            return state | {"images": state["paused"]}
        # The first polish goes on from the descent. Other rounds have no use for its momentum.
        if clock.round > 2:
            state = state | {"velocity": torch.zeros_like(state["velocity"])}
        if plan.kind != "restart":
            return state
        own = replace(problem[rows], view=rungs.view(1))
        logits = own.logits(own.clean, "targets", self.draws)
        clock.pool -= len(rows) * rungs.forward_calls(own.view, logits.shape[1])
        targets = likeliest_wrong_classes(logits.mean(1), own.labels, TARGETS)
        return state | {
            "images": problem.random_start(f"restart {plan.restart}"),
            "aim": state["aim"].index_copy(0, rows, targets[:, plan.restart % targets.shape[1]]),
        }

    def _stepped(
        self, state: AttackState, clock: Clock, rungs: Rungs, iteration: int, problem: Problem
    ) -> AttackState:
        plan, along = nth_round(clock.round), clock.position / max(clock.steps - 1, 1)
        problem = replace(problem, view=rungs.view(plan.fineness))
        objective, classes = self.objective(), None
        # A restart heads for its target at first, and then for whatever error is nearest.
        if plan.kind == "restart" and along < _AIMED_SHARE and problem.targets is None:
            objective = replace(objective, loss=gap)
            classes = torch.stack([problem.labels, state["aim"]], dim=1)
        slope = problem.slope(state["images"], iteration, objective, classes)
        problem.count_iterations(1)
        calls = rungs.gradient_calls(plan.fineness, slope.logits.shape[1])
        state = state | {"spent": state["spent"] + calls}
        if problem.decisive:
            state = _best_kept(state, problem.margins(slope.logits), problem)
        first, last = plan.span
        return self.moved(state, slope.gradient, first + along * (last - first), problem)

    def _assessing(self, rungs: Rungs, problem: Problem) -> tuple[Problem, int]:
        """Noise that is known, or absent, is worth the real defense's price."""
        if problem.random:
            return replace(problem, view=rungs.view(_ASSESSING_FINENESS)), _ASSESSING_DRAWS
        return replace(problem, view=rungs.view(1, true_output=True)), 1

    def _assessing_calls(self, rungs: Rungs, problem: Problem) -> float:
        problem, draws = self._assessing(rungs, problem)
        return rungs.forward_calls(problem.view, draws) * (1 + _follows_batch(problem))

    def _assessed(self, state: AttackState, rungs: Rungs, problem: Problem) -> AttackState:
        """On the same draws after every round, so that the rounds compare fairly."""
        spent = state["spent"] + self._assessing_calls(rungs, problem)
        state = state | {"spent": spent, "stale": state["stale"] + 1}
        problem, draws = self._assessing(rungs, problem)
        if _follows_batch(problem):
            again = problem.margins(problem.logits(state["best"], "assessment", draws)).mean(1)
            state["margin"] = again.where(state["margin"].isfinite(), state["margin"])
        margins = problem.margins(problem.logits(state["images"], "assessment", draws))
        return _best_kept(state, margins, problem)


def _follows_batch(problem: Problem) -> bool:
    """A user's module gives other noise on other rows, so the best must be assessed anew."""
    return problem.random and any(trait.unkeyed for trait in problem.view.traits.values())


def _nearest(wanting: Tensor, margins: Tensor, count: float) -> Tensor:
    """As many of the wanting images as can go, from those nearest to being broken."""
    order = margins.masked_fill(~wanting, -torch.inf).argsort(descending=True, stable=True)
    return wanting & (order.argsort() < count)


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
        "stale": state["stale"] * (margin - _LEAST_GAIN * margin.abs() <= state["margin"]),
        "broken": broken,
        "racing": state["racing"] & ~broken,
    }
