"""Write the baseline once with `pytest --robeval-update`; after that, run `pytest`."""

import pytest
import torch
from purifier import NoisyBlur

import robeval


@pytest.fixture
def result(robustness):
    options = {"threat": robeval.Linf(1 / 255), "attacks": robeval.Ladder(budget=40)}
    return robustness("pocket", "cifar10-sample", defense=NoisyBlur(), **options)


def test_it_is_robust_at_a_fair_price(result):
    result.assert_accuracy(at_least=0.4)
    result.assert_gradients_not_masked()
    result.assert_cost(calls=40, stage="classifier")


def test_it_is_no_worse_than_it_was(result):
    result.assert_no_regression("baseline.safetensors")


def test_it_keeps_the_stage_contract(check_stage):
    check_stage(NoisyBlur(), torch.rand(2, 3, 8, 8))
