"""Samplers against torchsde, diffusers, torch's optimisers and closed forms."""

import math
import sys

import pytest
import torch
import torchsde
import toys
from diffusers import DDIMScheduler, DDPMScheduler, LDMSuperResolutionPipeline
from diffusers.schedulers import scheduling_ddim, scheduling_ddpm

import robeval
from robeval.data import cifar10
from robeval.defenses.stage import STAGES
from robeval.models.denoiser import Prediction
from robeval.models.denoisers.diffusers import as_denoiser


def jump_and_draws(stage, x, noise):
    """The noisy start and each step's normal draw, as `stage` will use them."""
    own = noise.child(0)
    e = own.child("start").normal(x)
    return e, [own.child(position).normal(x) for position in range(len(stage.levels()))]


def feed(monkeypatch, module, draws):
    remaining = iter(draws)
    monkeypatch.setattr(module, "randn_tensor", lambda *_, **__: next(remaining))


@pytest.mark.parametrize(
    ("level", "discrete", "continuous", "spread", "sigma"),
    [
        (10, 0.998105, 0.998007, 0.04353, 0.0436),
        (90, 0.914996, 0.914301, 0.29155, 0.3048),
        (100, 0.897018, 0.896282, 0.32091, 0.3388),
        (150, 0.788321, 0.787513, 0.46009, 0.5182),
        (250, 0.524085, 0.523680, 0.68987, 0.9529),
    ],
)
def test_schedule_values(level, discrete, continuous, spread, sigma):
    for schedule in (robeval.Schedule.linear(), robeval.Schedule(DDPMScheduler().betas.tolist())):
        assert schedule.alpha_bar(level) == pytest.approx(discrete, abs=6e-7)
        assert schedule.continuous_alpha_bar(level) == pytest.approx(continuous, abs=6e-7)
        assert math.sqrt(1 - schedule.alpha_bar(level)) == pytest.approx(spread, abs=6e-6)
        assert schedule.level_of(torch.tensor([sigma])).item() == pytest.approx(level, abs=0.02)


@pytest.mark.parametrize(("kind", "weight"), [("vp-sde", 1), ("probability-flow", 0.5)])
def test_the_sde_equals_torchsdes_euler_solve_on_the_same_path(kind, weight):
    unet, x, noise, t = toys.unet().double(), toys.images(2), toys.keyed(2), 20
    stage = STAGES.find(kind)(model=as_denoiser(unet, "toy"), t=t)
    e, draws = jump_and_draws(stage, x, noise)

    class Equation:
        noise_type, sde_type = "diagonal", "ito"

        def f(self, clock, y):
            time = 1 - clock
            noise = unet(y.view(x.shape), round(1000 * time.item()) - 1).sample.flatten(1)
            score = -noise / (1 - torch.exp(-0.1 * time - 9.95 * time**2)).sqrt()
            return (0.1 + 19.9 * time) * (y / 2 + weight * score)

        def g(self, clock, y):
            return (weight == 1) * (0.1 + 19.9 * (1 - clock)).sqrt().expand_as(y)

    class Path:
        levy_area_approximation, shape = "none", (2, 192)

        def __call__(self, start, end):
            return (end - start).sqrt() * draws[t - round(1000 * (1 - start.item()))].flatten(1)

    alpha_bar = (1 - torch.linspace(1e-4, 0.02, 1000, dtype=torch.float64))[:t].prod()
    start = alpha_bar.sqrt() * (2 * x - 1) + (1 - alpha_bar).sqrt() * e
    clock = torch.tensor([1 - t / 1000, 1 - 1e-5], dtype=torch.float64)
    solved = torchsde.sdeint(Equation(), start.flatten(1), clock, Path(), method="euler", dt=1e-3)
    assert torch.allclose(stage(x, noise), (solved[-1].view(x.shape) + 1) / 2, atol=1e-9)


@pytest.mark.parametrize(
    ("variance", "theirs", "target", "betas"),
    [
        ("fixed-small", "fixed_small", "epsilon", "linear"),
        ("fixed-large", "fixed_large", "v_prediction", "squaredcos_cap_v2"),
        ("fixed-large", "fixed_large", "sample", "scaled_linear"),
        ("learned", "learned_range", "epsilon", "linear"),
    ],
)
def test_ddpm_equals_diffusers(variance, theirs, target, betas, tmp_path, monkeypatch):
    unet = toys.unet(out_channels=6 if variance == "learned" else 3)
    scheduler = DDPMScheduler(variance_type=theirs, prediction_type=target, beta_schedule=betas)
    model = toys.saved({"unet": unet, "scheduler": scheduler}, tmp_path)
    stage = STAGES.find("ddpm")(model=model, t=30, variance=variance)
    x, noise = toys.images(2, dtype=torch.float32).round(), toys.keyed(2)
    e, draws = jump_and_draws(stage, x, noise)
    feed(monkeypatch, scheduling_ddpm, draws)
    v = scheduler.add_noise(2 * x - 1, e, torch.tensor(29))
    for index in range(29, -1, -1):
        v = scheduler.step(unet(v, index).sample, index, v).prev_sample
    # diffusers keeps its schedule in float32, where 1 - alpha_bar has four digits.
    assert torch.allclose(stage(x, noise), (v + 1) / 2, atol=1e-3)


@pytest.mark.parametrize(("interval", "eta", "calls"), [(5, 0, 18), (15, 1, 6), (40, 0.5, 3)])
def test_ddim_equals_diffusers(interval, eta, calls):
    unet, x, noise = toys.unet().double(), toys.images(2), toys.keyed(2)
    stage = STAGES.find("ddim")(model=as_denoiser(unet, "toy"), t=90, interval=interval, eta=eta)
    scheduler = DDIMScheduler(clip_sample=False)
    scheduler.set_timesteps(1000 // interval)
    e, draws = jump_and_draws(stage, x, noise)
    v = scheduler.add_noise(2 * x - 1, e, torch.tensor(89))
    for index, z in zip(range(89, -1, -interval), draws, strict=True):
        v = scheduler.step(unet(v, index).sample, index, v, eta, variance_noise=z).prev_sample
    assert len(draws) == calls
    assert torch.allclose(stage(x, noise), (v + 1) / 2, atol=1e-4)


def test_latent_super_resolution_equals_the_diffusers_pipeline(tmp_path, monkeypatch):
    parts, x, noise = toys.latent_parts(), toys.images(2, dtype=torch.float32), toys.keyed(2)
    stage = STAGES.find("latent-super-resolution")(
        model=toys.saved(parts, tmp_path), steps=5, eta=0.5, downscale="none"
    )
    latents, draws = jump_and_draws(stage, x, noise)
    pipeline = LDMSuperResolutionPipeline(**parts)
    feed(monkeypatch, sys.modules[type(pipeline).__module__], [latents])
    feed(monkeypatch, scheduling_ddim, draws)
    theirs = pipeline(2 * x - 1, num_inference_steps=5, eta=0.5, output_type="np").images
    assert torch.allclose(stage(x, noise), torch.tensor(theirs).permute(0, 3, 1, 2), atol=1e-4)


@pytest.mark.parametrize(
    ("kind", "settings"),
    [("vp-sde", {}), ("ddpm", {"clip": False}), ("ddim", {"eta": 1}), ("one-shot", {})],
)
def test_samplers_recover_the_posterior_of_a_gaussian(kind, settings):
    prior, t, clean = 0.5**2, 200, 0.6
    stage = STAGES.find(kind)(model=toys.ideal_denoiser(), t=t, **settings)
    output = 2 * stage(torch.full((8, 3, 32, 32), (clean + 1) / 2), toys.keyed(8)) - 1
    added = 1 / robeval.Schedule.linear().alpha_bar(t) - 1
    gain = prior / (prior + added)
    posterior_variance = 0 if kind == "one-shot" else gain * added
    assert output.mean().item() == pytest.approx(gain * clean, abs=0.01)
    assert output.var().item() == pytest.approx(gain**2 * added + posterior_variance, rel=0.04)


@pytest.mark.parametrize("kind", ["probability-flow", "ddim"])
def test_deterministic_samplers_carry_a_gaussian_onto_the_prior(kind):
    stage = STAGES.find(kind)(model=toys.ideal_denoiser(), t=200)
    x, noise = toys.images(), toys.keyed()
    alpha_bar = robeval.Schedule.linear().alpha_bar(200)
    start = stage.noised(2 * x - 1, 200, noise.child(0).child("start"))
    expected = start * 0.5 / math.sqrt(alpha_bar * 0.25 + 1 - alpha_bar)
    assert torch.allclose(2 * stage(x, noise) - 1, expected, rtol=0.01)


def test_guidance_is_the_gradient_of_the_distance_and_keeps_the_output_near_the_input():
    x, noise, model = toys.images(side=32), toys.keyed(), toys.ideal_denoiser()
    plain, unguided, guided = (
        STAGES.find(kind)(model=model, **settings)
        for kind, settings in (("ddpm", {}), ("guided-ddpm", {"guidance": 0}), ("guided-ddpm", {}))
    )
    assert torch.equal(unguided(x, noise), plain(x, noise))
    assert (guided(x, noise) - x).norm() < 0.9 * (plain(x, noise) - x).norm()
    v = x[:1].flip(2).requires_grad_()
    distance = torch.nn.functional.mse_loss(v, guided.noised(x[:1], 100, noise[:1]))
    expected = -48000 * 0.3388 * torch.autograd.grad(distance, v)[0]
    assert torch.allclose(guided.guide(v, x[:1], 100, noise[:1]), expected, rtol=1e-3)


@pytest.mark.parametrize("kind", ["scoreopt-o", "scoreopt-n", "iterative-one-shot", "as printed"])
def test_inner_optimisation_equals_torchs_optimisers(kind):
    model, x, noise, sigma = toys.denoiser(), toys.images(1), toys.keyed(1), 0.25
    printed = kind == "as printed"
    settings = {"shared_noise": False, "optimizer": "sgd"} if printed else {}
    stage = STAGES.find("iterative-one-shot" if printed else kind)(model=model, **settings)
    e, draws = jump_and_draws(stage, x, noise)
    v = 2 * x - 1
    u = (v + sigma * e if kind == "scoreopt-n" else v.clone()).requires_grad_()
    optimizer = (torch.optim.SGD if printed else torch.optim.Adam)([u], lr=0.1)

    def denoised(u, sigma=sigma):
        return model.denoise(u, torch.full((1, 1, 1, 1), sigma, dtype=u.dtype))

    def score(u):
        return (denoised(u) - u) / sigma**2

    for position, z in enumerate(draws):
        own = noise.child(0).child(position)
        if kind == "scoreopt-o":
            jittered = sigma - 0.1 + 0.2 * own.child("sigma").uniform(x[:, :1, :1, :1]).item()
            squares = (denoised(u + jittered * z, jittered) - u) ** 2
        elif kind == "scoreopt-n":
            squares = ((u - denoised(u)) / sigma - e) ** 2
        else:
            own_copy = u + sigma * z
            input_copy = v + sigma * (own.child("input").normal(x) if printed else z)
            squares = (own_copy + sigma**2 * score(own_copy) - u) ** 2
            squares = squares + (u - v + sigma**2 * (score(own_copy) - score(input_copy))) ** 2
        optimizer.zero_grad()
        (squares.sum() if printed else squares.mean()).backward()
        optimizer.step()
    expected = denoised(u) if kind == "scoreopt-n" else u
    assert torch.allclose(stage(x, noise), (expected + 1) / 2, atol=1e-7)


def test_denoising_at_a_sigma_gives_the_posterior_mean():
    u, sigma = toys.images(), torch.full((3, 1, 1, 1), 0.4, dtype=torch.float64)
    expected = u * 0.25 / (0.25 + 0.16)
    assert torch.allclose(toys.ideal_denoiser().denoise(u, sigma), expected, atol=1e-5)


def test_the_reverse_process_may_start_from_another_level():
    x, noise = toys.images(), toys.keyed()
    stage = robeval.VPSDE(model=toys.ideal_denoiser(), t=90, reverse_t=0)
    e, _ = jump_and_draws(stage, x, noise)
    expected = math.sqrt(0.914996) * (2 * x - 1) + 0.29155 * e
    assert torch.allclose(2 * stage(x, noise) - 1, expected, atol=1e-4)
    assert list(stage.replace(reverse_t=110).levels()) == list(range(110, 0, -1))


@pytest.mark.parametrize(
    ("kind", "settings"),
    [("vp-sde", {}), ("ddpm", {"clip": False}), ("ddim", {"eta": 0.5, "interval": 3})],
)
def test_the_coarse_solve_is_exact_when_the_clean_estimate_never_changes(kind, settings):
    class Constant(robeval.Denoiser):
        def predict(self, v, level):
            alpha_bar = stage.alpha_bar(level)
            return Prediction((v - alpha_bar**0.5 * 0.3) / (1 - alpha_bar) ** 0.5, None)

    stage = STAGES.find(kind)(model=Constant(torch.nn.Identity()), t=100, **settings)
    x, noise = toys.images(), toys.keyed()
    coarse = stage.coarse(7, same_noise=True)
    assert coarse.forward_steps == 7
    assert torch.allclose(coarse(x, noise), stage(x, noise), atol=1e-9)


def test_the_coarse_solve_with_merged_noise_has_the_same_law():
    stage = robeval.VPSDE(model=toys.ideal_denoiser(), t=100)
    x, noise = torch.full((8, 3, 32, 32), 0.7), toys.keyed(8)
    same, merged = (stage.coarse(5, same_noise)(x, noise) for same_noise in (True, False))
    assert merged.mean().item() == pytest.approx(same.mean().item(), abs=0.005)
    assert merged.std().item() == pytest.approx(same.std().item(), rel=0.02)
    fine = stage(x, noise)
    assert toys.cosine(same - 0.7, fine - 0.7) > 0.95 > 0.8 > toys.cosine(merged - 0.7, fine - 0.7)


def test_an_extrapolated_solve_equals_its_fine_steps():
    stage, x, noise = (
        robeval.VPSDE(model=toys.ideal_denoiser(0.5, 0.1)),
        toys.images(20),
        toys.keyed(20),
    )
    coarse, own = stage.extrapolated(5, True), noise.child(0)
    (v,), estimates = stage.start(2 * x - 1, own.child("start")), []
    for position, level in enumerate(range(100, 0, -1)):
        signal, spread = stage.alpha_bar(level) ** 0.5, (1 - stage.alpha_bar(level)) ** 0.5
        if level in (100, 72, 46, 25, 9):
            estimates.append((level, (v - spread * stage.model(v, level)) / signal))
        (there, older), (here, clean) = (estimates[:1] + estimates)[-2:]
        clean = clean + (clean - older) * (here - level) / max(there - here, 1)
        v = stage.move(v, (v - signal * clean) / spread, own.child(position).normal(v), level)
    assert torch.allclose(coarse(x, noise), (v + 1) / 2)


def test_on_photographs_extrapolating_comes_closer_than_holding():
    stage, noise = robeval.VPSDE(model="pocket"), toys.keyed(2)
    x = cifar10.sample().read(torch.arange(2))
    real = stage(x, noise)
    errors = [
        (form(5, True)(x, noise) - real).norm() for form in (stage.extrapolated, stage.coarse)
    ]
    assert errors[0] < 0.9 * errors[1]
