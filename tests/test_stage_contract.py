"""What every registered stage must do."""

import pytest
import torch
import toys

import robeval
from robeval.defenses.stage import STAGES, Solve
from robeval.gradients.traits import probe

DIFFUSION = {
    "vp-sde": {"t": 4},
    "vp-sde decoupled, repeated and resized": {"t": 9, "reverse_t": 2, "repeats": 2, "size": 12},
    "probability-flow": {"t": 4},
    "ddpm": {"t": 4},
    "ddpm learned": {"t": 4, "variance": "learned"},
    "guided-ddpm": {"t": 4},
    "guided-ddpm repeated": {"t": 2, "repeats": 2},
    "ddim": {"t": 90, "interval": 30, "eta": 0.5},
    "one-shot": {"t": 100},
    "scoreopt-o": {"iterations": 3},
    "scoreopt-n": {"iterations": 3},
    "iterative-one-shot": {"iterations": 3},
    "iterative-one-shot printed": {"iterations": 2, "shared_noise": False, "optimizer": "sgd"},
}
UPSCALING = {
    "super-resolution": {"scale": 2},
    "super-resolution x4": {"scale": 4, "downscale": "bicubic", "antialias": True},
    "super-resolution x8": {"scale": 8, "downscale": "nearest"},
    "super-resolution large": {"scale": 2, "downscale": "none"},
}
NOT_DIFFERENTIABLE = ["wavelet", "total-variation", "non-local-means", "jpeg", "bit-depth", "art"]
EXACT = [*DIFFUSION, *UPSCALING, "module"]
CASES = [*EXACT, *NOT_DIFFERENTIABLE, "latent-super-resolution"]


@pytest.fixture
def stage(case, tmp_path):
    settings = {}
    if case in DIFFUSION:
        settings = DIFFUSION[case] | {"model": toys.denoiser(out_channels=6)}
    elif case in UPSCALING:
        settings = UPSCALING[case] | {"model": toys.upscaler(UPSCALING[case]["scale"])}
    elif case == "art":
        settings = {"preprocessor": "SpatialSmoothing"}
    elif case == "module":
        settings = {"model": toys.upscaler(1)}
    elif case == "latent-super-resolution":
        settings = {"model": toys.saved(toys.latent_parts(), tmp_path), "steps": 2}
    built = STAGES.find(case.split()[0])(**settings)
    robeval.Defense(built).double()
    return built


def test_every_stage_type_has_a_case():
    own = {name for name, kind in STAGES.factories.items() if kind.__module__.startswith("robeval")}
    assert own == {case.split()[0] for case in CASES}


@pytest.mark.parametrize("case", CASES)
def test_a_stage_is_a_function_of_each_image_and_its_key(case, stage):
    x, noise = toys.images(), toys.keyed()
    output = stage(x, noise)
    side = 16 if case.endswith("large") else 8
    assert (output.shape, output.dtype) == ((3, 3, side, side), x.dtype)
    assert output.isfinite().all()
    assert torch.equal(x, toys.images())
    assert torch.equal(stage(x, noise), output)
    assert torch.allclose(stage(x[1:2], noise[1:2]), output[1:2], atol=1e-6)
    traits = probe({case: stage}, x[:1])[0][case]
    assert traits.random == (not torch.equal(stage(x, toys.keyed(seed=1)), output))
    assert bool(traits.gradient_fault) == (case in NOT_DIFFERENTIABLE)


@pytest.mark.parametrize("case", EXACT)
def test_the_exact_gradient_equals_backpropagation_and_finite_differences(case, stage):
    x, noise = toys.images(2), toys.keyed(2)
    kept, half, recomputed = (
        toys.input_gradient(lambda x, share=share: stage(x, noise, Solve(share)), x)
        for share in (1, 0.5, 0)
    )
    assert torch.allclose(recomputed, kept, rtol=1e-9, atol=1e-10)
    assert torch.allclose(half, kept, rtol=1e-9, atol=1e-10)
    direction = noise.child("direction").normal(x)
    slope = toys.finite_difference(lambda x: stage(x, noise), x, direction, h=1e-7)
    assert (recomputed * direction).sum().item() == pytest.approx(slope.item(), rel=1e-4)


@pytest.mark.parametrize("case", CASES)
def test_an_attacker_gets_a_gradient_through_every_stage(case, stage):
    side = 16 if case.endswith("large") else 8
    model = robeval.DefendedModel(robeval.Defense(stage), toys.linear_classifier(side).double())
    gradient = toys.input_gradient(model, toys.images(2))
    assert gradient.isfinite().all()
    assert gradient.flatten(1).any(1).all()
    (label,) = model.gradient_modes.values()
    assert (label == "exact") == (case in EXACT)
