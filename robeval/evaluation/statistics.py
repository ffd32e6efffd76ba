"""Accuracy of a random classifier, with intervals in which the image is the sample."""

from pydantic import BaseModel
from scipy.special import betaincinv
from torch import Tensor

CONFIDENCE = 0.95


def clopper_pearson(successes: float, n: int) -> tuple[float, float]:
    """`successes` may be a sum of per-image means, which vary no more than coin flips."""
    tail = (1 - CONFIDENCE) / 2
    low = betaincinv(successes, n - successes + 1, tail) if successes > 0 else 0
    high = betaincinv(successes + 1, n - successes, 1 - tail) if successes < n else 1
    return float(low), float(high)


class Accuracy(BaseModel):
    accuracy: float
    """The expected accuracy of a single draw."""
    interval: tuple[float, float]
    majority: float
    """The accuracy of a vote among the draws, with ties broken at random."""
    any_of_n: float
    """The accuracy if any one wrong draw breaks the image."""
    n: int
    draws: int

    @classmethod
    def of(cls, predictions: Tensor, labels: Tensor) -> "Accuracy":
        n, draws = predictions.shape
        correct = predictions == labels[:, None]
        successes = int(correct.sum()) / draws
        return cls(
            accuracy=successes / n,
            interval=clopper_pearson(successes, n),
            majority=sum(map(_vote_share, predictions, labels)) / n,
            any_of_n=int(correct.all(1).sum()) / n,
            n=n,
            draws=draws,
        )


def _vote_share(predictions: Tensor, label: Tensor) -> float:
    classes, votes = predictions.unique(return_counts=True)
    winners = classes[votes == votes.max()]
    return (label in winners) / len(winners)
