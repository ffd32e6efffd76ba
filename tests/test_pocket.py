"""The limits that keep the pocket networks quick."""

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from robeval.models.architectures import pocket
from robeval.models.classifier import load_classifier
from robeval.models.denoiser import load_denoiser
from robeval.models.upscaler import load_upscaler


def test_the_weights_fit_in_8_mb():
    assert 0 < sum(file.stat().st_size for file in pocket.WEIGHTS.iterdir()) <= 8_000_000


@pytest.mark.parametrize(
    ("call", "limit"),
    [
        (lambda x: load_classifier("pocket")(x), 0.15e9),
        (lambda x: load_upscaler("pocket", 2)(x), 0.15e9),
        (lambda x: load_denoiser("pocket")(x, 100), 0.4e9),
    ],
)
def test_arithmetic_for_one_image(call, limit):
    with FlopCounterMode(display=False) as counter:
        call(torch.rand(1, 3, 32, 32))
    assert 0 < counter.get_total_flops() <= limit
