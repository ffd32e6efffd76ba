from itertools import product

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

from robeval.evaluation.statistics import (
    Accuracy,
    chance_of_fall,
    chance_of_fall_in_draws,
    clopper_pearson,
    paired_interval,
)

quick = settings(derandomize=True, deadline=None, max_examples=60)


@pytest.mark.parametrize("n", [1, 3, 20, 200])
@pytest.mark.parametrize("truth", [0.002, 0.05, 0.5, 0.95, 0.998])
@pytest.mark.parametrize("concentration", [0.01, 1, 100])
def test_the_interval_covers(n, truth, concentration):
    """Images range from nearly deterministic to all alike."""
    generator, trials, draws = np.random.default_rng(0), 2000, 4
    chances = generator.beta(concentration * truth, concentration * (1 - truth), (trials, n))
    totals, counts = np.unique(generator.binomial(draws, chances).sum(1), return_counts=True)
    low, high = np.array([clopper_pearson(total / draws, n) for total in totals]).T
    assert counts[(low <= truth) & (truth <= high)].sum() >= 0.95 * trials


@pytest.mark.parametrize("n", [5, 20, 200])
@pytest.mark.parametrize(("gain", "loss"), [(0, 0), (0.02, 0), (0.1, 0.1), (0.3, 0.05), (0.9, 0)])
def test_the_paired_interval_covers(n, gain, loss):
    samples = np.random.default_rng(0).choice(
        [1, -1, 0], (1000, n), p=[gain, loss, 1 - gain - loss]
    )
    low, high = np.array([paired_interval(sample) for sample in samples]).T
    assert ((low <= gain - loss) & (gain - loss <= high)).mean() >= 0.935


@quick
@given(st.lists(st.tuples(st.integers(0, 4), st.integers(0, 4)), min_size=1, max_size=8))
def test_the_chance_of_a_fall_counts_every_flip_of_signs(pairs):
    before, after = np.array(pairs).T
    flips = np.array(list(product((1, -1), repeat=len(pairs)))) @ (before - after)
    expected = (flips >= (before - after).sum()).mean()
    assert chance_of_fall(before / 4, after / 4, 4) == pytest.approx(expected)


def test_with_one_draw_it_is_the_sign_test():
    before, after = [1] * 30 + [0] * 9, [0] * 19 + [1] * 20
    expected = stats.binomtest(19, 28, alternative="greater").pvalue
    assert chance_of_fall(before, after, 1) == pytest.approx(expected)


@quick
@given(st.integers(1, 30), st.integers(1, 6), st.integers(0, 1000))
def test_the_accuracies_are_ordered_and_ignore_the_order_of_images(n, draws, seed):
    predictions = torch.randint(3, (n, draws), generator=torch.Generator().manual_seed(seed))
    result = Accuracy.of(predictions, torch.zeros(n, dtype=torch.long))
    assert 0 <= result.interval[0] <= result.accuracy <= result.interval[1] <= 1
    assert result.any_of_n <= min(result.accuracy, result.majority)
    turned = Accuracy.of(predictions.flip(0, 1), torch.zeros(n, dtype=torch.long))
    assert (turned.interval, turned.majority) == (result.interval, pytest.approx(result.majority))


def test_for_one_image_the_chance_of_a_fall_in_draws_is_fishers():
    expected = stats.fisher_exact([[7, 1], [2, 6]], alternative="greater").pvalue
    assert chance_of_fall_in_draws([7 / 8, 1, 0], [2 / 8, 1, 0], 8) == pytest.approx(expected)
    assert chance_of_fall_in_draws([1] * 3, [0] * 3, 2) == pytest.approx(6.0**-3)
