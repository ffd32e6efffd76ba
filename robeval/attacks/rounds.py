"""The order of the ladder's rounds, and where a work unit stands in it."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

import torch

from robeval.attacks.attack import AttackState

TARGETS = 9
_RESTARTS_A_POLISH = 3


class Round(NamedTuple):
    kind: Literal["scout", "descend", "polish", "restart"]
    steps: int
    span: tuple[float, float]
    """The part of the step size's cosine that it covers."""
    fineness: float = 1
    """Its coarse solve's calls, as a multiple of the lowest rung's."""
    restart: int = 0


def nth_round(number: int) -> Round:
    # One descent, with a pause to let the easy images go.
    if number < 2:
        return (Round("scout", 14, (0, 0.3)), Round("descend", 32, (0.3, 1)))[number]
    group, place = divmod(number - 2, _RESTARTS_A_POLISH + 1)
    restart = group * _RESTARTS_A_POLISH + place - 1
    # Once every target has been tried, each round is twice as long, and the polish twice as fine.
    longer = 2 ** (max(restart, 0) // TARGETS)
    if not place:
        return Round("polish", 16 * longer, (0.6, 1), 5 / 3 * longer)
    return Round("restart", 24 * longer, (0, 1), restart=restart)


@dataclass
class Clock:
    """What the images of a unit have in common."""

    pool: float
    whole_pool: float
    finest: float
    climbed: int
    round: int = -1
    position: int = 0
    steps: int = 0

    @classmethod
    def of(cls, state: AttackState) -> "Clock":
        pool, whole_pool, finest, *counts = state["clock"].tolist()
        return cls(pool, whole_pool, finest, *map(int, counts))

    def stored(self) -> AttackState:
        return {"clock": torch.tensor(list(vars(self).values()), dtype=torch.float64)}
