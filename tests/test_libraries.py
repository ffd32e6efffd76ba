"""Other libraries attack robeval's models, and robeval runs theirs."""

import json
from pathlib import Path

import foolbox
import numpy as np
import pytest
import torch
import torchattacks
import toys
from art.attacks import evasion
from art.defences import preprocessor
from pyautoattack import AutoAttack
from safetensors.torch import load_file
from test_art import estimator
from toys import evaluate

import robeval
from robeval.integrations.art import as_attack, as_stage

LINF, L2 = robeval.Linf(0.005), robeval.L2(0.05)


@pytest.mark.parametrize(
    ("name", "threat", "settings"),
    [
        ("torchattacks:PGD", LINF, {"steps": 12}),
        ("torchattacks:PGDL2", L2, {"steps": 40, "alpha": "eps/2"}),
        ("torchattacks:MIFGSM", LINF, {}),
        ("art:ProjectedGradientDescent", LINF, {"max_iter": 6}),
        ("art:FastGradientMethod", L2, {}),
        ("art:BasicIterativeMethod", LINF, {"max_iter": 6}),
        ("foolbox:LinfPGD", LINF, {"steps": 12, "rel_stepsize": 0.25}),
        ("foolbox:L2FastGradientAttack", L2, {}),
    ],
)
def test_a_librarys_attack_reaches_the_linear_optimum_and_is_counted(name, threat, settings):
    classifier = toys.linear_classifier()
    x, labels = toys.labelled(classifier, 40)
    report = evaluate(
        classifier, (x, labels), threat=threat, attacks=robeval.load_attack(name, settings)
    )
    assert [i.robust for i in report.images] == toys.linear_optimum(
        classifier, x, labels, threat
    ).tolist()
    (attack,) = report.attacks
    steps = settings.get("steps", settings.get("max_iter", attack.iterations))
    assert attack.cost.backward_calls == {"classifier": 40 * steps}
    assert (attack.name, attack.iterations, attack.outside_threat_model) == (name, steps, 0)


def test_a_librarys_attack_gets_the_chosen_gradient_and_eot():
    classifier, attack = (
        toys.linear_classifier(),
        as_attack(evasion.FastGradientMethod, gradient="bpda", draws=3),
    )
    report = evaluate(classifier, toys.labelled(classifier, 4), defense=toys.sde(5), attacks=attack)
    assert report.attacks[0].gradients == {"diffusion": "bpda"}
    assert report.attacks[0].cost.backward_calls == {"classifier": 12}


def test_mistyped_names_and_arguments_get_a_suggestion():
    with pytest.raises(robeval.InputError, match="Did you mean 'LinfPGD'"):
        robeval.load_attack("foolbox:LinfPDG")
    with pytest.raises(robeval.InputError, match="Did you mean 'max_iter'"):
        robeval.load_attack("art:ProjectedGradientDescent", {"maxiter": 3})


def test_pgd_with_eot_equals_torchattacks_on_the_same_draws(tmp_path):
    classifier, defense = toys.mlp(), robeval.Defense(toys.sde(5))
    x, labels = toys.labelled(classifier, 6)
    own = robeval.Noise.keyed(0, range(6), "attack pgd-eot")
    draws = iter(own.child(step).draws(4)[draw::4] for step in range(5) for draw in range(4))
    replaying = torch.nn.Sequential(toys.Function(lambda x: defense(x, next(draws))), classifier)
    theirs = torchattacks.EOTPGD(replaying, steps=5, eot_iter=4, random_start=False)(x, labels)
    attack = robeval.load_attack("pgd-eot", {"steps": 5, "draws": 4})
    evaluate(classifier, (x, labels), defense=defense, attacks=attack, out=tmp_path)
    assert torch.allclose(
        load_file(tmp_path / "units/attack-1/000000.safetensors")["images"], theirs
    )


def by_autoattack(model, x, labels):
    attack = AutoAttack(model, attacks=["apgd-ce"], version="custom", eps=0.1, seed=0)
    attack.apgd.n_restarts, attack.apgd.n_iter = 1, 5
    return attack.run_standard_evaluation(x, labels)[0]


@pytest.mark.parametrize(
    "attack",
    [
        lambda model, x, labels: torchattacks.APGD(model, eps=0.1, steps=5)(x, labels),
        lambda model, x, labels: foolbox.attacks.LinfPGD(rel_stepsize=0.5, steps=5)(
            foolbox.PyTorchModel(model.eval(), (0, 1), x.device), x, labels, epsilons=0.1
        )[1],
        by_autoattack,
    ],
    ids=["torchattacks", "foolbox", "autoattack"],
)
def test_libraries_attack_a_defended_model_and_cannot_freeze_its_noise(attack):
    classifier, seen = toys.linear_classifier(), []

    def noisy_rounding(x):
        noise = torch.randn_like(x)
        seen.append(noise.flatten()[0].item() if len(x) > 1 else None)
        return ((x + 0.005 * noise) * 63).round() / 63

    model = robeval.DefendedModel(toys.Function(noisy_rounding), classifier, gradient="bpda", eot=3)
    x, labels = toys.labelled(classifier, 10)
    model(x.clone().requires_grad_())
    seen.clear()
    for _ in range(2):
        assert (classifier(attack(model, x, labels)).argmax(1) != labels).float().mean() >= 0.8
    assert len(set(filter(None, seen))) == len([*filter(None, seen)]) > 10


@pytest.mark.parametrize(
    ("attack", "settings"),
    [
        (evasion.ProjectedGradientDescent, {"eps_step": 0.05, "max_iter": 3, "num_random_init": 2}),
        (
            evasion.AutoProjectedGradientDescent,
            {"eps_step": 0.1, "max_iter": 4, "nb_random_init": 1},
        ),
        (evasion.SquareAttack, {"max_iter": 150}),
    ],
)
@pytest.mark.parametrize("eot", [1, 3])
def test_arts_attacks_run_through_the_preprocessor(attack, settings, eot):
    classifier, defense = toys.linear_classifier(), toys.sde(2)
    x, labels = toys.labelled(classifier, 10)
    model = estimator(classifier, defense, (3, 8, 8), 2, eot=eot)
    np.random.seed(0)
    images = attack(model, eps=0.1, verbose=False, **settings).generate(x.numpy(), labels.numpy())
    assert model.predict(images).shape == (10, 2)
    assert (model.predict(images).argmax(1) == labels.numpy()).mean() <= 0.3


def test_the_preprocessor_splits_a_large_batch():
    sizes, classifier = [], toys.linear_classifier()
    defense = toys.Function(lambda x: sizes.append(len(x)) or x)
    model = estimator(classifier, defense, (3, 8, 8), 2, plan=toys.plan(2**18))
    assert model.predict(toys.images(100, dtype=torch.float32).numpy()).shape == (100, 2)
    assert max(sizes) <= 16


@pytest.mark.parametrize(
    ("name", "arguments", "mode"),
    [
        ("FeatureSqueezing", {"clip_values": (0, 1), "bit_depth": 5}, "bpda"),
        ("JpegCompression", {"clip_values": (0, 1), "quality": 95}, "bpda"),
        ("SpatialSmoothing", {"window_size": 2}, "bpda"),
        ("CutoutPyTorch", {"length": 1, "apply_predict": True}, "exact"),
    ],
)
def test_an_art_preprocessor_is_a_stage(name, arguments, mode, tmp_path):
    own, x = getattr(preprocessor, name)(**arguments), toys.images(8, dtype=torch.float32)
    (tmp_path / "art.toml").write_text(f'[art]\ntype = "art"\npreprocessor = "{name}"')
    from_file = robeval.load_defense(tmp_path / "art.toml", {"art": arguments})
    defense, classifier = robeval.Defense(as_stage(own)), toys.linear_classifier()
    if mode == "bpda":
        expected = (
            torch.from_numpy(own(x.permute(0, 2, 3, 1).numpy())[0]).permute(0, 3, 1, 2).float()
        )
        assert torch.equal(defense(x), expected)
        assert torch.equal(from_file(x), expected)
    labels = classifier(defense(x)).argmax(1)
    report = evaluate(classifier, (x, labels), defense=defense, threat=robeval.Linf(0.15))
    assert (report.attacks[0].gradients, report.robust.accuracy) == ({"art": mode}, 0)


def test_benchmark_has_robustbenchs_call_and_file(cli):
    classifier = toys.linear_classifier()
    x, labels = toys.labelled(classifier, 30)
    np.savez("cifar10_mine.npz", images=x, labels=labels)
    found = robeval.benchmark(
        classifier, 20, "cifar10_mine.npz", "Linf", True, "Mine", eps=1 / 255, log_path="log"
    )
    expected = (
        toys.linear_optimum(classifier, x, labels, robeval.Linf(1 / 255))[:20].double().mean()
    )
    assert found == (1, pytest.approx(expected.item()))
    (file,) = Path("model_info").rglob("Linf/Mine.json")
    info = json.loads(file.read_text())
    assert (info["clean_acc"], info["eps"]) == ("100.00", "1/255")
    assert "randomized" not in info["footnote"]
    assert "Robust" in Path("log").read_text()
