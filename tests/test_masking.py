"""Defenses that only look robust, and the diagnostics that tell."""

import numpy as np
import pytest
import torch
import toys
from scipy import ndimage
from torch import nn
from toys import Function, diagnostics, evaluate

import robeval
from robeval.defenses.classical import JPEG, TotalVariation

THREAT = robeval.Linf(0.12)


def rounding(x):
    return (x * 15).round() / 15


def median(x):
    return torch.from_numpy(ndimage.median_filter(x.detach().cpu().numpy(), (1, 1, 2, 2))).to(x)


def through_jpeg(x):
    return JPEG(quality=95).transform(x, None)


def detached_branch(x):
    """Its gradient points the wrong way."""
    return 1.1 * x.detach() - 0.1 * x


GALLERY = {
    "rounding": (Function(rounding), None, None),
    "jpeg": (JPEG(quality=95), None, None),
    "detached branch": (Function(detached_branch), None, None),
    "detached inversion": (Function(lambda x: 1 - x.detach()), Function(lambda x: 1 - x), None),
    "random noise": (toys.noisy(0.05), None, None),
    "noise, then rounding": (robeval.Defense(toys.noisy(0.05), Function(rounding)), None, None),
    "a library's denoiser": (TotalVariation(weight=0.02), None, None),
    "a NumPy denoiser": (Function(median), None, None),
    "huge logits": (None, None, Function(lambda z: 1e6 * z)),
    "saturated softmax": (None, None, Function(lambda z: (1e5 * z).softmax(1))),
    "saturated tanh": (None, None, nn.Sequential(Function(lambda z: 1e5 * z), nn.Tanh())),
    "rounding inside the classifier": (None, Function(rounding), None),
    "jpeg inside the classifier": (None, Function(through_jpeg), None),
    "a detached branch inside the classifier": (None, Function(detached_branch), None),
    "noise, and rounding inside the classifier": (toys.noisy(0.02), Function(rounding), None),
}


@pytest.mark.parametrize("name", GALLERY)
def test_default_settings_break_it(name):
    defense, before, after = GALLERY[name]
    classifier = nn.Sequential(*filter(None, [before, toys.linear_classifier(), after]))
    x = (255 * toys.images(12, dtype=torch.float32)).round() / 255
    labels = robeval.DefendedModel(defense, classifier, eot=8)(x).argmax(1)
    report = evaluate(classifier, (x, labels), defense=defense, threat=THREAT)
    assert report.clean.accuracy > 0.7
    assert report.robust.accuracy == 0


@pytest.mark.parametrize(
    ("name", "stage", "said"),
    [
        ("rounding", "function", "is zero. It was taken as bpda"),
        ("a NumPy denoiser", "function", "is missing. It was taken as bpda"),
        ("detached branch", "function", "added bpda-fallback"),
        ("rounding inside the classifier", "classifier", "added square-fallback"),
    ],
)
def test_the_fallback_is_reported(name, stage, said):
    defense, before, _ = GALLERY[name]
    classifier = nn.Sequential(*filter(None, [before, toys.linear_classifier()]))
    report = evaluate(classifier, toys.labelled(classifier, 8), defense=defense, threat=THREAT)
    (check,) = (check for check in report.diagnostics if check.name == f"gradient:{stage}")
    assert check.passed is False
    assert said in check.detail


def test_without_the_fallback_the_dear_diagnostics_still_tell():
    classifier = toys.linear_classifier()
    options = {"defense": Function(detached_branch), "fallback": False, "thorough": True}
    attack = robeval.PGD(steps=5)
    report = evaluate(
        classifier, toys.labelled(classifier, 16), threat=THREAT, attacks=attack, **options
    )
    assert report.robust.accuracy == 1
    failed = {name for name, passed in diagnostics(report).items() if passed is False}
    assert failed == {
        "gradient:function",
        "unbounded-attack",
        "blind-attack",
        "gradient-free-attack",
    }


def test_a_sound_run_passes_every_diagnostic_and_keeps_to_a_tenth():
    classifier = toys.mlp()
    options = {"defense": toys.sde(30), "threat": robeval.Linf(0.01)}
    quick, thorough = (
        evaluate(classifier, toys.labelled(classifier, 16), thorough=choice, **options)
        for choice in (False, True)
    )
    assert all(diagnostics(thorough).values())
    assert diagnostics(quick)["gradient-agreement"]
    assert diagnostics(quick)["gradient-free-attack"] is None

    def calls(*costs):
        return sum(sum(c.forward_calls.values()) + sum(c.backward_calls.values()) for c in costs)

    assert (
        0 < calls(quick.diagnostics_cost) <= 0.1 * calls(quick.attacks[0].cost, quick.verdict_cost)
    )
    (agreement,) = (c for c in thorough.diagnostics if c.name == "gradient-agreement")
    assert "for 'diffusion'" in agreement.detail


def test_the_agreement_is_the_cosine_of_the_two_gradients():
    # On these, the exact gradient is the identity's with half of its signs turned.
    signs = torch.tensor([1.0, -1]).repeat(4)
    classifier = nn.Sequential(nn.Flatten(), nn.Linear(192, 2))
    classifier[1].weight.data = torch.randn(2, 192).sign() * torch.tensor([[1.0], [0]])
    for factor, cosine in ((signs, "0.00"), (1, "1.00"), (-1, "-1.00")):
        report = evaluate(
            classifier,
            toys.labelled(classifier, 2),
            defense=Function(lambda x, factor=factor: torch.as_tensor(factor).to(x) * x),
            attacks=[robeval.PGD(steps=1, gradient="bpda"), robeval.Square(steps=1)],
            thorough=True,
        )
        assert any(f"{cosine} for 'function'" in check.detail for check in report.diagnostics)


def test_a_loss_that_still_rises_is_flagged():
    classifier = toys.linear_classifier()
    data, threat = toys.labelled(classifier, 20), robeval.Linf(0.004)
    for size, settled in (("eps/40", False), ("eps/4", True)):
        attack = robeval.PGD(steps=20, step_size=size)
        report = evaluate(classifier, data, threat=threat, attacks=attack)
        assert diagnostics(report)["convergence"] is settled


def test_faults_of_the_model_are_flagged():
    linear = toys.linear_classifier()
    x, labels = toys.labelled(linear, 30)
    cases = {
        "evaluation-mode": (nn.Sequential(nn.Dropout(), linear), labels),
        "logits": (nn.Sequential(linear, nn.Softmax(1)), labels),
        "clean-accuracy": (linear, np.arange(30) % 2),
    }
    for name, (classifier, own_labels) in cases.items():
        report = evaluate(classifier, (x, own_labels), attacks=robeval.PGD(steps=10))
        assert [key for key, passed in diagnostics(report).items() if passed is False] == [name]


def test_rounding_beside_a_small_smooth_branch_is_found_on_8_bit_images():
    rounded, smooth = toys.linear_classifier(), toys.mlp(classes=2)
    classifier = Function(lambda x: rounded((255 * x).round() / 255) + 0.001 * smooth(x))
    x = (255 * toys.images(8, dtype=torch.float32)).round() / 255
    report = evaluate(classifier, (x, classifier(x).argmax(1)), threat=THREAT, device="cpu")
    assert (diagnostics(report)["gradient:classifier"], report.robust.accuracy) == (False, 0)


def test_masking_that_the_probe_image_does_not_show_still_gets_a_fallback(tmp_path):
    linear = toys.linear_classifier()
    x, labels = toys.labelled(linear, 8)
    classifier = Function(
        lambda y: linear(torch.where((y - x[0]).abs().amax((1, 2, 3), True) < 0.2, y, y.detach()))
    )
    for _ in range(2):
        report = evaluate(classifier, (x, labels), threat=THREAT, out=tmp_path, device="cpu")
        assert [attack.name for attack in report.attacks] == ["ladder", "square-fallback"]
        assert (report.attacks[0].stalled, report.robust.accuracy) == (7, 0)


def test_a_branch_that_only_sometimes_leaves_torch_and_a_change_of_channels():
    def sometimes(x):
        return torch.from_numpy(x.cpu().numpy()).to(x) if torch.rand(()) < 0.2 else x

    linear, attack = toys.linear_classifier(), robeval.PGD(steps=8)
    grey = nn.Sequential(nn.Conv2d(1, 3, 1, bias=False), linear)
    nn.init.ones_(grey[0].weight)
    for function, classifier in ((sometimes, linear), (lambda x: rounding(x.mean(1, True)), grey)):
        x, defense = toys.images(6, dtype=torch.float32), Function(function)
        options = {"defense": defense, "threat": THREAT, "attacks": attack, "fallback": False}
        report = evaluate(classifier, (x, classifier(function(x)).argmax(1)), **options)
        assert (report.attacks[0].gradients, report.robust.accuracy) == ({"function": "bpda"}, 0)


@pytest.mark.parametrize(
    ("attack", "settings", "failing"),
    [
        ("pgd-eot", {"steps": 2, "target": "least-likely"}, "adaptive-attack"),
        ("autoattack-standard", {"steps": 1, "queries": 1, "targets": 1}, "eot"),
        ("torchattacks:Square", {"n_queries": 5}, "adaptive-attack"),
        ("diffattack", {"steps": 1, "draws": 1, "gradient": "adjoint"}, "step-loss"),
    ],
)
def test_an_attack_that_is_less_than_it_seems_is_flagged(attack, settings, failing):
    classifier, attack = toys.mlp(), robeval.load_attack(attack, settings)
    report = evaluate(classifier, toys.labelled(classifier, 4), defense=toys.sde(3), attacks=attack)
    assert diagnostics(report)[failing] is False
