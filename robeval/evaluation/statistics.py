"""Accuracy of a random classifier, with intervals in which the image is the sample."""

from statistics import multimode

import numpy as np
from numpy.typing import ArrayLike
from pydantic import BaseModel
from scipy.special import betaincinv, ndtri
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
            majority=sum(map(_vote_share, predictions.tolist(), labels.tolist())) / n,
            any_of_n=int(correct.all(1).sum()) / n,
            n=n,
            draws=draws,
        )


def _vote_share(predictions: list[int], label: int) -> float:
    winners = multimode(predictions)
    return (label in winners) / len(winners)


def paired_interval(differences: ArrayLike) -> tuple[float, float]:
    """For the mean of per-image differences in accuracy.

    One made-up gain and one loss keep it honest when few images differ, as in Bonett and Price's
    adjusted Wald interval.
    """
    padded = np.append(differences, [-1, 1])
    reach = ndtri((1 + CONFIDENCE) / 2) * padded.std(ddof=1) / len(padded) ** 0.5
    return max(float(padded.mean() - reach), -1), min(float(padded.mean() + reach), 1)


def chance_of_fall(before: ArrayLike, after: ArrayLike, draws: int) -> float:
    """The exact one-sided p-value of a fall in per-image accuracies, by flipping their signs."""
    falls = np.rint(draws * (np.asarray(before) - np.asarray(after))).astype(int)
    chances = np.ones(1)
    for size in np.abs(falls[falls != 0]):
        chances = (np.pad(chances, (0, size)) + np.pad(chances, (size, 0))) / 2
    return min(float(chances[falls[falls > 0].sum() :].sum()), 1)


def chance_of_fall_in_draws(before: ArrayLike, after: ArrayLike, draws: int) -> float:
    """The same, if only the defense's noise may differ: each image's draws are dealt out anew."""
    from scipy.stats import hypergeom  # Slow to import.

    first, second = (np.rint(draws * np.asarray(shares)).astype(int) for shares in (before, after))
    mixed = (first + second) % (2 * draws) != 0
    chances, ways = np.ones(1), np.arange(draws + 1)
    for correct in (first + second)[mixed]:
        chances = np.convolve(chances, hypergeom.pmf(ways, 2 * draws, correct, draws))
    return min(float(chances[first[mixed].sum() :].sum()), 1)
