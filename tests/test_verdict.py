"""`evaluate` on models whose robust accuracy is known."""

import copy
import random

import numpy as np
import pytest
import torch
import toys
from safetensors.torch import load_file
from scipy import stats
from torch import nn
from torch.utils.checkpoint import checkpoint
from toys import diagnostics, evaluate, noisy

import robeval
from robeval.evaluation.statistics import Accuracy, clopper_pearson
from robeval.evaluation.verdict import Scores, strongest


@pytest.mark.parametrize(("threat", "dual"), [(robeval.Linf(0.005), 1), (robeval.L2(0.05), 2)])
@pytest.mark.parametrize("attack", ["pgd-coarse", "pgd-eot", "pgd-blind"])
def test_pgd_reaches_the_optimum_of_a_linear_classifier(threat, dual, attack, tmp_path):
    classifier = toys.linear_classifier()
    x, labels = toys.labelled(classifier, 100)
    report = evaluate(classifier, (x, labels), threat=threat, attacks=attack, out=tmp_path)
    reach = threat.eps * classifier[1].weight.diff(dim=0).norm(dual)

    def margins(x):
        return classifier(x).diff(dim=1)[:, 0] * (2 * labels - 1)

    found = load_file(tmp_path / "adversarial.safetensors")["images"]
    assert torch.allclose(margins(found), margins(x) - reach, atol=1e-5)
    assert 0.1 < report.robust.accuracy == int((margins(x) > reach).sum()) / 100 < 0.9


class CoinFlip(nn.Module):
    """Gives class 0 nine times in ten, whatever it is shown."""

    def __init__(self, uniform):
        super().__init__()
        self.uniform = uniform

    def forward(self, x):
        wrong = torch.as_tensor(self.uniform(len(x))) > 0.9
        return nn.functional.one_hot(wrong.long(), 2).to(x)


@pytest.mark.parametrize(
    "uniform",
    [torch.rand, np.random.rand, np.random.default_rng(0).random],
    ids=["torch", "numpy", "private"],
)
def test_a_coin_flip_scores_its_own_rate_after_ten_useless_attacks(uniform):
    data = toys.images(1000, side=2, dtype=torch.float32), torch.zeros(1000)
    attacks = [robeval.PGD(steps=1, random_start=True)] * 10
    report = evaluate(CoinFlip(uniform), data, attacks=attacks, n=1000, fallback=False)
    assert len(report.attacks) == 10
    assert report.clean.accuracy == pytest.approx(0.9, abs=0.015)
    assert report.robust.accuracy == pytest.approx(0.9, abs=0.015)
    assert report.robust.any_of_n == pytest.approx(0.9**4, abs=0.045)
    assert diagnostics(report)["gradient-flow"] is False


@pytest.mark.parametrize("threat", [robeval.Linf(0), robeval.L2(0)])
def test_at_eps_0_robust_equals_clean_exactly(threat):
    classifier = toys.linear_classifier()
    defense = robeval.Defense(robeval.VPSDE(model=toys.ideal_denoiser(), t=20), noisy())
    attacks = ["pgd-coarse", "pgd-blind", "null"]
    data = toys.labelled(classifier, 30)
    report = evaluate(classifier, data, defense=defense, threat=threat, attacks=attacks)
    assert 0.5 < report.clean.accuracy < 1
    assert all(row.robust == report.clean for row in (report, *report.attacks))


def test_clean_and_adversarial_images_share_verdict_noise():
    classifier = toys.linear_classifier()
    data = toys.labelled(classifier, 200)
    report = evaluate(classifier, data, defense=noisy(), threat=robeval.Linf(1e-6))
    assert any(image.attack for image in report.images)
    assert report.robust == report.clean


def test_the_verdict_matches_the_closed_form_for_gaussian_noise():
    classifier, eps, sigma = toys.linear_classifier(), 0.003, 0.1
    x, labels = toys.labelled(classifier, 200)
    threat = robeval.Linf(eps)
    report = evaluate(classifier, (x, labels), defense=noisy(sigma), threat=threat, draws=32)
    weight = classifier[1].weight.detach().diff(dim=0)
    margins = classifier(x).detach().diff(dim=1).abs() - eps * weight.norm(1)
    expected = stats.norm.cdf(margins / (sigma * weight.norm())).mean()
    assert report.robust.accuracy == pytest.approx(expected, abs=0.02)


def test_a_module_that_draws_once_a_batch_still_gives_independent_draws():
    flip = toys.Function(lambda x: 1 - x if random.random() < 0.3 else x)
    classifier = toys.linear_classifier()
    report = evaluate(classifier, toys.labelled(classifier, 200), defense=flip, attacks="null")
    assert report.clean.accuracy == pytest.approx(0.7, abs=0.05)
    assert report.clean.any_of_n == pytest.approx(0.7**4, abs=0.09)


def test_results_do_not_depend_on_the_other_images():
    classifier = toys.linear_classifier()
    defense = robeval.VPSDE(model=toys.ideal_denoiser(), t=20)
    options = {
        "defense": defense,
        "threat": robeval.Linf(0.002),
        "draws": 8,
        "attacks": "pgd-coarse",
    }
    data = toys.labelled(classifier, 40)
    everything = evaluate(classifier, data, **options)
    few = evaluate(classifier, data, n=7, subset="lee-kim", **options)
    assert few.images == [everything.images[image.id] for image in few.images]
    assert evaluate(classifier, data, seed=1, **options).images != everything.images


def test_selection_goes_by_errors_then_margin_and_never_by_the_verdict():
    right, wrong = torch.zeros(3, 1), torch.ones(3, 1)
    clean = Scores(torch.tensor([1, 1, 1]), torch.tensor([0.0, 5, 0]), right)
    attacked = Scores(torch.tensor([0, 2, 1]), torch.tensor([9.0, -9, 0.1]), wrong)
    assert strongest([clean, attacked]).tolist() == [0, 1, 1]
    assert strongest([clean, clean._replace(predictions=wrong)]).tolist() == [0, 0, 0]


@pytest.mark.parametrize(
    "function",
    [
        lambda x: (x * 255).round() / 255,
        lambda x: x.detach(),
        lambda x: torch.from_numpy(x.cpu().numpy().copy()).to(x),
        lambda x: x + (0 * x).sqrt(),
    ],
    ids=["rounding", "detach", "numpy", "nan gradient"],
)
def test_a_stage_that_hides_its_gradient_is_attacked_by_bpda(function):
    classifier = toys.linear_classifier()
    defense = robeval.Defense({"mask": toys.Function(function)})
    data = toys.labelled(classifier, 20)
    report = evaluate(classifier, data, defense=defense)
    assert report.clean.accuracy > 0.9
    assert report.robust.accuracy == evaluate(classifier, data).robust.accuracy < 0.2
    assert report.attacks[0].gradients == {"mask": "bpda"}


class Checkpointed(nn.Module):
    def __init__(self, reentrant):
        super().__init__()
        self.layer, self.reentrant = nn.Conv2d(3, 3, 1), reentrant

    def forward(self, x):
        return checkpoint(lambda x: self.layer(x).sigmoid(), x, use_reentrant=self.reentrant)


@pytest.mark.filterwarnings("ignore:None of the inputs")
@pytest.mark.parametrize(
    ("module", "mode"),
    [
        (toys.Function(torch.func.grad(lambda x: (x**3).sum() / 3)), "exact"),
        (Checkpointed(reentrant=False), "exact"),
        (Checkpointed(reentrant=True), "bpda"),
    ],
)
def test_unusual_autograd_is_differentiated_or_else_flagged(module, mode):
    classifier = toys.linear_classifier()
    report = evaluate(classifier, toys.labelled(classifier, 4), defense=module)
    assert list(report.attacks[0].gradients.values()) == [mode]
    assert diagnostics(report)["gradient-flow"] is (mode == "exact")


def test_a_subclass_with_its_own_step_is_not_attacked_through_its_parents_coarse_form():
    class Inverting(robeval.VPSDE):
        def step(self, state, context, level, noise):
            return (-super().step(state, context, level, noise)[0],)

    classifier, defense = toys.linear_classifier(), Inverting(model=toys.ideal_denoiser(), t=7)
    x, labels = toys.labelled(classifier, 10)
    report = evaluate(classifier, (x, 1 - labels), defense=defense, threat=robeval.Linf(0.1))
    assert report.attacks[0].gradients == {"diffusion": "exact"}
    assert report.robust.accuracy == 0 < report.clean.accuracy


def test_a_sampler_with_late_noise_and_a_plain_module_in_training_mode():
    class Late(robeval.Sampler):
        norm: nn.Module

        def levels(self):
            return [2, 1]

        def step(self, state, context, level, noise):
            return (self.norm(state[0]) + (level == 1) * noise.normal(context),)

    classifier, norm = toys.linear_classifier(), nn.BatchNorm2d(3)
    report = evaluate(classifier, toys.labelled(classifier, 20), defense=Late(norm=norm))
    assert any(0 < image.clean < 1 for image in report.images)
    assert (norm.training, norm.num_batches_tracked) == (True, 0)
    assert "weights_sha256" in report.spec["defense"]["stages"][0]["norm"]


def test_data_sorted_by_class_are_sampled_across_the_classes():
    data = toys.images(30, dtype=torch.float32), torch.arange(30) // 10
    classifier = toys.linear_classifier(classes=3)
    for subset, labels in ((None, [0, 1, 2]), ("first", [0, 0, 0])):
        report = evaluate(classifier, data, attacks="null", n=3, subset=subset)
        assert [image.label for image in report.images] == labels


def test_a_blind_attack_is_labelled_non_adaptive():
    classifier = toys.linear_classifier()
    data = toys.labelled(classifier, 20)
    report = evaluate(classifier, data, defense=noisy(0.01), attacks="pgd-blind")
    assert list(report.attacks[0].gradients.values()) == ["blind (non-adaptive)"]
    assert diagnostics(report)["adaptive-attack"] is False
    adaptive = evaluate(classifier, data, defense=noisy(0.01))
    assert False not in diagnostics(adaptive).values()


def test_the_global_generators_are_left_as_they_were():
    def next_values():
        return torch.rand(()).item(), np.random.rand(), random.random()

    def seed():
        torch.manual_seed(5), np.random.seed(5), random.seed(5)

    classifier = toys.linear_classifier()
    data = toys.labelled(classifier, 4)
    defense = toys.Function(lambda x: x + 0.01 * sum(next_values()))
    seed()
    expected = next_values()
    seed()
    evaluate(classifier, data, defense=defense)
    robeval.DefendedModel(defense, classifier)(data[0])
    robeval.load_defense("pocket", {"diffusion.t": 2})(data[0])
    assert next_values() == expected


class Careless(nn.Module):
    """In training mode, and with every habit that breaks a harness."""

    def __init__(self):
        super().__init__()
        self.features = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.Dropout())
        self.head = nn.Linear(144, 2)

    def forward(self, x):
        x -= 0.5
        return self.head(self.features(x).view(len(x), -1)).squeeze()


def test_a_users_module_and_images_are_left_as_they_were():
    classifier, x = Careless(), toys.images(9, dtype=torch.float32)
    before = copy.deepcopy(classifier)
    labels = before.eval()(x.clone()).argmax(1)
    with torch.inference_mode():
        report = evaluate(classifier, (x, labels), threat=robeval.Linf(0.2))
    robeval.DefendedModel(robeval.Defense(), classifier)(
        x.clone().requires_grad_()
    ).sum().backward()
    assert (report.clean.accuracy, report.robust.accuracy) == (1, 0)
    assert torch.equal(x, toys.images(9, dtype=torch.float32))
    assert all(module.training for module in classifier.modules())
    assert all(p.requires_grad and p.grad is None for p in classifier.parameters())
    assert all(map(torch.equal, classifier.state_dict().values(), before.state_dict().values()))


def test_cost_is_counted_at_the_networks():
    classifier = toys.linear_classifier()
    defense = robeval.Defense(
        robeval.SuperResolution(model=toys.upscaler().float()),
        robeval.VPSDE(model=toys.ideal_denoiser(), t=20),
    )
    options = {"defense": defense, "attacks": "pgd-coarse", "n": 3, "clean_n": 5}
    report = evaluate(classifier, toys.labelled(classifier, 5), **options)
    (attack,) = report.attacks
    per_attack = {"sr": 3 * 30, "diffusion": 3 * 30 * 2 * 5, "classifier": 3 * 30 * 2}
    assert attack.cost.forward_calls == attack.cost.backward_calls == per_attack
    assert report.verdict_cost.forward_calls["diffusion"] == (3 * 2 * (2 + 4) + 5) * 20
    assert report.verdict_cost.forward_calls["sr"] == 3 * 2 + 5
    assert attack.seconds_per_iteration == pytest.approx(attack.seconds / 90)
    assert attack.cost.peak_memory_bytes > 0
    assert (report.clean_large.n, report.clean.n) == (5, 3)


def test_a_nan_is_never_a_correct_prediction():
    x = torch.full((2, 3, 2, 2), 0.5)
    x[1] = 0.1
    classifier = toys.Function(lambda x: torch.stack([(x - 0.3).sqrt(), -x], 1).mean((2, 3, 4)))
    assert evaluate(classifier, (x, [0, 0]), attacks="null").clean.accuracy == 0.5


@pytest.mark.parametrize(("successes", "n"), [(0, 1), (1, 1), (0, 20), (7, 20), (512, 512)])
def test_the_interval_is_scipys_clopper_pearson(successes, n):
    expected = stats.binomtest(successes, n).proportion_ci(method="exact")
    assert clopper_pearson(successes, n) == pytest.approx(tuple(expected))


def test_the_three_accuracies():
    predictions = torch.tensor([[0, 0, 0, 0], [0, 0, 1, 1], [0, 0, 1, 2], [1, 1, 1, 0]])
    result = Accuracy.of(predictions, torch.zeros(4, dtype=torch.long))
    assert (result.accuracy, result.majority, result.any_of_n) == (9 / 16, 2.5 / 4, 1 / 4)
    assert result.interval == pytest.approx(
        (stats.beta.ppf(0.025, 2.25, 2.75), stats.beta.ppf(0.975, 3.25, 1.75))
    )


def test_momentum_and_the_cosine_step_follow_their_formulas(tmp_path):
    classifier = nn.Sequential(toys.Function(lambda x: (40 * x).sin()), toys.linear_classifier())
    clean, labels = toys.labelled(classifier, 4)
    attack = robeval.load_attack("pgd-coarse", {"steps": 3})
    evaluate(classifier, (clean, labels), threat=robeval.Linf(0.1), attacks=attack, out=tmp_path)
    x, velocity = clean, 0
    for size in (0.05, 0.0275, 0.005):
        x = x.detach().requires_grad_()
        (gradient,) = torch.autograd.grad((classifier(x).diff()[:, 0] * (1 - 2 * labels)).sum(), x)
        velocity = 0.75 * velocity + gradient / gradient.flatten(1).norm(dim=1).view(-1, 1, 1, 1)
        x = x + size * velocity.sign()
    assert torch.allclose(load_file(tmp_path / "adversarial.safetensors")["images"], x, atol=1e-6)


def test_deliberate_dropout_survives_a_wrapper_that_is_in_training_mode():
    network = nn.Sequential(nn.Dropout()).eval()
    network[0].train()
    wrapped = robeval.load_classifier(nn.Sequential(network, nn.Flatten()))
    assert set(wrapped(torch.ones(1, 3, 8, 8)).unique().tolist()) == {0, 2}


def test_an_attack_with_no_steps_and_eot_with_no_classifier_are_refused():
    class Idle(robeval.Attack):
        def step(self, state, iteration, problem):
            return state

    classifier = toys.linear_classifier()
    with pytest.raises(robeval.InputError, match="Give it `steps`"):
        robeval.evaluate(classifier, toys.labelled(classifier, 2), attacks=Idle())
    with pytest.raises(robeval.InputError, match="Give the classifier"):
        robeval.DefendedModel(nn.Identity(), eot=2)(torch.rand(1, 3, 8, 8))
