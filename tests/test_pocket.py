"""The limits that keep the pocket networks quick."""

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from robeval.models import pocket


def test_the_weights_fit_in_8_mb():
    assert 0 < sum(file.stat().st_size for file in pocket.WEIGHTS.iterdir()) <= 8_000_000


@pytest.mark.parametrize(
    ("call", "limit"),
    [
        (lambda x: pocket.load_classifier("")(x), 0.15e9),
        (lambda x: pocket.load_upscaler("", 2)(x), 0.15e9),
        (lambda x: pocket.load_denoiser("")(x, 100), 0.4e9),
    ],
)
def test_arithmetic_for_one_image(call, limit):
    with FlopCounterMode(display=False) as counter:
        call(torch.rand(1, 3, 32, 32))
    assert 0 < counter.get_total_flops() <= limit
