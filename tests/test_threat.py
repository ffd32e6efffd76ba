import pytest
import torch
import toys
from hypothesis import given, settings
from hypothesis import strategies as st

from robeval import L2, InputError, Linf
from robeval.evaluation.verdict import admit
from robeval.threat import parse_number

NORMS = {Linf: torch.inf, L2: 2}


@pytest.mark.parametrize("kind", NORMS)
@settings(derandomize=True, deadline=None, max_examples=40)
@given(eps=st.floats(0, 1), spread=st.floats(0, 5), seed=st.integers(0, 1000))
def test_projection_lands_inside_and_leaves_what_is_inside(kind, eps, spread, seed):
    threat, clean = kind(eps), toys.images(seed=seed)
    projected = threat.project(clean + spread * toys.keyed(seed=seed).normal(clean), clean)
    assert (projected - clean).flatten(1).norm(NORMS[kind], dim=1).max() <= eps + 1e-12
    assert 0 <= projected.min() <= projected.max() <= 1
    assert torch.allclose(threat.project(projected, clean), projected)
    offset = threat.random_offset(clean, toys.keyed(seed=seed))
    assert offset.flatten(1).norm(NORMS[kind], dim=1).max() <= eps + 1e-12


def test_the_l2_direction_of_a_tiny_gradient_has_unit_length():
    direction = L2(1).direction(torch.full((1, 3, 8, 8), 1e-30))
    assert direction.norm().item() == pytest.approx(1)


def test_candidates_outside_the_threat_model_are_projected_and_counted():
    clean = toys.images(3, dtype=torch.float32)
    candidates = clean + torch.tensor([0.01, 0.5, torch.nan]).view(3, 1, 1, 1)
    admitted, outside = admit(candidates, clean, Linf(0.1))
    assert outside.tolist() == [False, True, True]
    assert (admitted - clean).amax((1, 2, 3)).tolist() == pytest.approx([0.01, 0.1, 0], abs=1e-6)


def test_radii_as_people_type_them():
    assert parse_number("8/255") == parse_number(" 8 / 255 ") == parse_number("8.0/255") == 8 / 255
    assert parse_number("0.031") == parse_number("3.1e-2") == 0.031
    for text in ("", "eight", "1/0", "nan", "inf", "0,031"):
        with pytest.raises(InputError, match="not a number"):
            parse_number(text)
    with pytest.raises(InputError, match="did you mean 8/255"):
        Linf(8)
