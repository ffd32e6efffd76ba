import random

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

from robeval import Noise
from robeval.noise import _GAMMA, _mix


def test_the_mixer_is_splitmix64():
    # The first outputs of the reference generator from state 0.
    words = _mix(torch.tensor([1, 2, 3]) * _GAMMA).tolist()
    assert [w % 2**64 for w in words] == [
        0xE220A8397B1DCDAF,
        0x6E789E6AA1B965F4,
        0x06C45D188009454F,
    ]


@settings(derandomize=True, deadline=None, max_examples=50)
@given(st.lists(st.integers(0, 2**40), min_size=1, max_size=9), st.integers(), st.integers(1, 40))
def test_an_images_noise_does_not_depend_on_its_batch(ids, seed, width):
    def draw(ids):
        return Noise.keyed(seed, ids).draws(2).child(7).normal(torch.empty(2 * len(ids), 3, width))

    assert torch.equal(draw(ids), torch.cat([draw([i]) for i in ids]))


@pytest.mark.parametrize(("method", "law"), [("normal", "norm"), ("uniform", "uniform")])
def test_values_follow_their_law(method, law):
    values = getattr(Noise.keyed(0, range(100)), method)(torch.empty(100, 3, 32, 32))
    assert stats.kstest(values.flatten().numpy(), law).pvalue > 0.01


def test_every_part_of_the_key_gives_independent_noise():
    base, like = Noise.keyed(0, [0]), torch.empty(1, 40000)
    sources = [
        base,
        Noise.keyed(1, [0]),
        Noise.keyed(0, [1]),
        Noise.keyed(0, [0], "verdict"),
        *(base.child(1), base.child(2), base.child(1).child(2), base.child(2).child(1)),
        *(base.draws(2)[:1], base.draws(2)[1:]),
    ]
    rows = torch.cat([source.normal(like) for source in sources])
    shifted = torch.cat([rows, rows.roll(1, 1), rows.roll(20000, 1)])
    assert (shifted.corrcoef() - torch.eye(len(shifted))).abs().max() < 4.5 / 200


def test_global_generators_replay_under_a_key_and_differ_from_each_other():
    def draw(seed):
        with Noise.keyed(seed, [0]).seeding_generators(torch.device("cpu")):
            return torch.rand(()).item(), np.random.rand(), random.random()

    assert draw(0) == draw(0)
    assert len({*draw(0), *draw(1)}) == 6
