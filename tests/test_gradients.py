import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import toys
from torch import nn

import robeval
from robeval.attacks.losses import cross_entropy
from robeval.cost import metered
from robeval.defenses.classical import BitDepth
from robeval.defenses.stage import Solve
from robeval.gradients.choice import GradientChoice
from robeval.gradients.pipeline import Objective
from robeval.gradients.system import System
from robeval.models.classifier import load_classifier

LABELS = torch.tensor([0, 1, 1])


@pytest.fixture
def defense():
    return robeval.Defense(
        robeval.SuperResolution(model=toys.upscaler()), robeval.VPSDE(model=toys.denoiser(), t=6)
    )


@pytest.fixture
def classifier():
    return toys.linear_classifier().double()


def view(defense, classifier, memory=2**30, **choice):
    system = System(defense, load_classifier(classifier), toys.images(1), toys.plan(memory))
    return system.view(GradientChoice(**choice))


def test_exact_equals_plain_backpropagation_and_finite_differences_through_sr_and_sde(defense):
    x, noise = toys.images(), toys.keyed()
    upscaler, unet = toys.upscaler(), toys.unet().double()

    def by_hand(x):
        own = noise.child("diffusion").child(0)
        alpha_bar = (1 - torch.linspace(1e-4, 0.02, 1000, dtype=x.dtype))[:6].prod()
        v = 2 * F.avg_pool2d(upscaler(x), 2) - 1
        v = alpha_bar.sqrt() * v + (1 - alpha_bar).sqrt() * own.child("start").normal(v)
        for position, level in enumerate(range(6, 0, -1)):
            t, h = level / 1000, 1e-3 if level > 1 else 0.99e-3
            beta, spread = 0.1 + 19.9 * t, (1 - np.exp(-0.1 * t - 9.95 * t**2)) ** 0.5
            v = v + h * beta * (v / 2 - unet(v, level - 1).sample / spread)
            v = v + (beta * h) ** 0.5 * own.child(position).normal(v)
        return (v + 1) / 2

    exact = toys.input_gradient(lambda x: defense(x, noise), x)
    assert torch.allclose(exact, toys.input_gradient(by_hand, x), rtol=1e-8, atol=1e-12)
    direction = noise.normal(x)
    slope = toys.finite_difference(lambda x: defense(x, noise), x, direction)
    assert (exact * direction).sum().item() == pytest.approx(slope.item(), rel=1e-6)


def test_eot_is_the_mean_over_draws_under_any_budget_and_shares_the_prefix(defense, classifier):
    x, noise, draws = toys.images(), toys.keyed(), 4
    leaf = x.clone().requires_grad_()
    purified = defense(leaf.repeat_interleave(draws, 0), noise.draws(draws))
    loss = cross_entropy(classifier(purified), LABELS.repeat_interleave(draws)).sum() / draws
    (expected,) = torch.autograd.grad(loss, leaf)
    for memory, sampler_calls in ((2**30, 72), (1, 144)):
        pipeline = view(defense, classifier, memory)
        with metered() as cost:
            gradient = pipeline.slope(x, LABELS, noise, Objective(cross_entropy, draws)).gradient
        assert torch.allclose(gradient, expected, atol=1e-12)
        assert cost.forward_calls == {"sr": 3, "diffusion": sampler_calls, "classifier": 12}
        assert cost.backward_calls == {"sr": 3, "diffusion": 72, "classifier": 12}


def test_recomputation_stores_only_the_states():
    def saved_bytes(t):
        sizes = []
        stage = robeval.VPSDE(model=toys.denoiser(), t=t)
        x = toys.images(1).requires_grad_()
        stage(x, toys.keyed(1))
        with torch.autograd.graph.saved_tensors_hooks(lambda y: sizes.append(y.nbytes), id):
            stage(x, toys.keyed(1))
        return sum(sizes)

    assert (saved_bytes(12) - saved_bytes(2)) / 10 < 3 * toys.images(1).nbytes


def test_the_adjoint_converges_to_exact_as_the_step_shrinks():
    x, errors = toys.images(2), []
    for levels in (250, 1000, 4000):
        model = toys.ideal_denoiser(mean=0.4, std=0.4, levels=levels)
        defense = robeval.Defense(robeval.VPSDE(model=model, t=levels // 10))
        exact, adjoint = (
            robeval.DefendedModel(defense, nn.Flatten(), gradient=mode)
            for mode in ("exact", "adjoint")
        )
        leaf = x.clone().requires_grad_()
        assert torch.allclose(adjoint(leaf), exact(leaf), atol=1e-10)
        truth, estimate = toys.input_gradient(exact, x), toys.input_gradient(adjoint, x)
        errors.append(((estimate - truth).norm() / truth.norm()).item())
    assert adjoint.gradient_modes == {"diffusion": "adjoint (approximate)"}
    assert errors[0] > 2 * errors[1] > 4 * errors[2] > 0
    assert errors[2] < 0.01


@pytest.mark.parametrize("mode", ["exact", "adjoint", "surrogate", "bpda"])
def test_adaptive_modes_change_the_gradient_but_not_the_output(defense, classifier, mode):
    x, noise = toys.images().requires_grad_(), toys.keyed()
    real = view(defense, classifier).outputs(x, noise, 2)
    attacked = view(defense, classifier, gradient=mode, coarse_calls=2).outputs(x, noise, 2)
    assert torch.allclose(attacked, real, atol=1e-10)


def test_bpda_and_blind_per_stage(defense, classifier):
    x, noise, sr = toys.images(), toys.keyed(), robeval.Defense(defense.stages["sr"])

    def gradient(mode):
        pipeline = view(defense, classifier, gradient=mode)
        return toys.input_gradient(lambda x: pipeline.outputs(x, noise)[:, 0], x)

    assert torch.allclose(gradient("bpda"), toys.input_gradient(classifier, x))
    assert torch.allclose(gradient("blind"), toys.input_gradient(classifier, x))
    through_sr = toys.input_gradient(lambda x: classifier(sr(x)), x)
    assert torch.allclose(gradient({"diffusion": "bpda"}), through_sr)
    assert torch.allclose(gradient({"default": "blind", "sr": "exact"}), through_sr)
    blind = view(defense, classifier, gradient="blind")
    assert torch.equal(blind.outputs(x, noise)[:, 0], classifier(x))


def test_the_surrogate_approaches_exact_with_more_calls():
    defense = robeval.Defense(robeval.VPSDE(model=toys.ideal_denoiser(0.4, 0.3), t=100))

    def gradient(**options):
        model = robeval.DefendedModel(defense, nn.Flatten(), **options)
        return toys.input_gradient(model, toys.images())

    exact = gradient()
    errors = [(gradient(gradient="surrogate", coarse_calls=n) - exact).norm() for n in (1, 5, 50)]
    assert errors[0] > errors[1] > 5 * errors[2]
    assert torch.equal(gradient(gradient="surrogate", coarse_calls=100), exact)


def test_a_stand_in_module_lends_its_gradient(classifier):
    stage = BitDepth(stand_in=toys.Function(lambda x: 3 * x))
    model = robeval.DefendedModel(robeval.Defense(stage), classifier, gradient="surrogate")
    x = toys.images()
    assert torch.allclose(toys.input_gradient(model, x), 3 * toys.input_gradient(classifier, x))


def test_a_mode_that_a_named_stage_lacks_is_refused(defense, classifier):
    with pytest.raises(robeval.InputError, match="'sr' has no adjoint form"):
        robeval.DefendedModel(defense, classifier, gradient={"sr": "adjoint"})
    with pytest.raises(robeval.InputError, match="Did you mean 'diffusion'"):
        robeval.DefendedModel(defense, classifier, gradient={"difusion": "bpda"})


class Shaky(robeval.Sampler):
    """Multiplies by noise from `source`, so the gradient is the output over the input."""

    source: object

    def levels(self):
        return range(3)

    def step(self, state, context, level, noise):
        return (state[0] * (1 + self.source()),)


@pytest.mark.parametrize(
    "source",
    [lambda: torch.rand(()), np.random.rand, random.random, np.random.default_rng(0).random],
    ids=["torch", "numpy", "random", "private generator"],
)
def test_a_step_with_noise_of_its_own_still_gets_the_exact_gradient(source):
    x = toys.images().requires_grad_()
    output = Shaky(source=source)(x, toys.keyed(), Solve(kept_share=0))
    assert torch.allclose(torch.autograd.grad(output.sum(), x)[0], output / x)


def test_step_losses_are_summed_and_differentiated(classifier):
    stage = robeval.VPSDE(model=toys.denoiser(), t=6)
    x, noise = toys.images(), toys.keyed()

    def deviation(step):
        if step.level % 2 == 0:
            forward = step.sampler.noised(step.context, step.level, step.start_noise)
            return (step.state[0] - forward).square().mean((1, 2, 3))
        return None

    def by_hand(x):
        own, total = noise.draws(1).child("diffusion").child(0), 0
        state = stage.start(2 * x - 1, own.child("start"))
        for position, level in enumerate(stage.levels()):
            if level % 2 == 0:
                forward = stage.noised(2 * x - 1, level, own.child("start"))
                total += (state[0] - forward).square().sum() / 192
            state = stage.step(state, 2 * x - 1, level, own.child(position))
        return total

    leaf = x.clone().requires_grad_()
    (expected,) = torch.autograd.grad(by_hand(leaf), leaf)
    objective = Objective(lambda logits, labels: 0 * logits[:, 0], step_loss=deviation)
    for memory in (1, 2**30):
        gradient = (
            view(robeval.Defense(stage), classifier, memory)
            .slope(x, LABELS, noise, objective)
            .gradient
        )
        assert expected.any()
        assert torch.allclose(gradient, expected, atol=1e-14)


@pytest.mark.parametrize("borrowed", [False, True])
def test_only_the_attackers_denoiser_drops_to_bfloat16(borrowed):
    model = robeval.Denoiser(toys.unet()) if borrowed else toys.denoiser().float()
    defense, x = robeval.Defense(robeval.VPSDE(model=model, t=5)), toys.images(dtype=torch.float32)
    full, lowered = (
        robeval.DefendedModel(defense, toys.linear_classifier(), plan=toys.plan(precision=name))
        for name in ("float32", "bfloat16")
    )
    truth, estimate = toys.input_gradient(full, x), toys.input_gradient(lowered, x)
    assert estimate.dtype == torch.float32
    assert not torch.equal(estimate, truth)
    assert toys.cosine(estimate, truth) > 0.999
    assert torch.equal(lowered(x), full(x))


def test_defended_model_with_eot_gives_the_log_mean_softmax_on_fresh_noise(defense, classifier):
    model, x = robeval.DefendedModel(defense, classifier, eot=3), toys.images()
    noise = robeval.Noise.keyed(0, range(3), "call 1").draws(3)
    logits = classifier(defense(x.repeat_interleave(3, 0), noise)).view(3, 3, 2)
    torch.manual_seed(0)
    assert torch.allclose(first := model(x), logits.softmax(2).mean(1).log())
    torch.manual_seed(0)
    assert not torch.allclose(model(x), first)
