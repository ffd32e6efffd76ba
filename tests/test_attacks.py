"""Each attack against a closed form or the peer library."""

import json
import sys
from pathlib import Path

import pytest
import torch
import toys
from pyautoattack import AutoAttack
from pyautoattack.autopgd_base import APGDAttack, APGDAttack_targeted
from safetensors.torch import load_file
from torch import nn
from toys import evaluate

import robeval
from robeval.attacks import losses
from robeval.attacks.apgd import checkpoints
from robeval.attacks.attack import ATTACKS
from robeval.cost import metered
from robeval.evaluation.verdict import rounded_to_8_bits
from robeval.gradients.pipeline import Objective
from robeval.runs.catalog import entries

THREATS = [robeval.Linf(0.004), robeval.L2(0.05)]
attack_named = robeval.load_attack


@pytest.mark.parametrize(
    ("name", "settings"),
    {
        "bpda-eot": {"steps": 50, "draws": 15, "gradient": "bpda"},
        "pgd-eot": {"steps": 200, "draws": 20},
        "pgd-blind": {"steps": 100, "gradient": "blind"},
        "square": {"steps": 5000},
        "autoattack-rand": {"steps": 100, "draws": 20},
        "diffattack": {"steps": 100, "draws": 20, "step_loss_weight": 1},
    }.items(),
)
def test_the_catalog_has_the_papers_settings(name, settings):
    assert settings.items() <= attack_named(name).values().items()


@pytest.mark.parametrize("threat", THREATS, ids=lambda threat: threat.norm)
def test_every_attack_runs_on_a_random_defense_and_stays_inside(threat):
    classifier, short = toys.mlp(), {"steps": 2, "draws": 2}
    changes = {"null": {}, "autoattack-standard": short | {"queries": 5, "targets": 1}}
    attacks = [attack_named(name, changes.get(name, short)) for name in entries("attack")]
    data = toys.labelled(classifier, 4)
    report = evaluate(classifier, data, defense=toys.sde(12), threat=threat, attacks=attacks)
    assert [attack.name for attack in report.attacks] == list(entries("attack"))
    assert toys.diagnostics(report)["threat-model"]
    for attack in report.attacks:
        idle = attack.name == "null"
        assert (attack.cost.peak_memory_bytes > 0, attack.seconds_per_iteration > 0) == (
            not idle,
        ) * 2


@pytest.mark.parametrize("threat", THREATS, ids=lambda threat: threat.norm)
@pytest.mark.parametrize("name", ["apgd-targeted", "ladder"])
def test_targeted_restarts_reach_the_optimum_of_a_linear_classifier(threat, name):
    classifier = toys.linear_classifier(classes=5)
    x, labels = toys.labelled(classifier, 100)
    report = evaluate(classifier, (x, labels), threat=threat, attacks=name)
    expected = toys.linear_optimum(classifier, x, labels, threat)
    assert [image.robust for image in report.images] == expected.tolist()
    assert 0.1 < report.robust.accuracy < 0.9


def test_the_losses_are_autoattacks():
    logits, labels, targets = torch.randn(50, 7), torch.randint(7, (50,)), torch.randint(7, (50,))
    peer = APGDAttack_targeted(None, eps=1)
    peer.y_target = targets
    both = torch.stack([labels, targets], 1)
    assert torch.allclose(losses.dlr(logits, labels), peer.dlr_loss(logits, labels))
    assert torch.allclose(losses.targeted_dlr(logits, both), peer.dlr_loss_targeted(logits, labels))
    assert list(checkpoints(100)) == [22, 41, 57, 70, 80, 87, 93, 99]


@pytest.mark.parametrize("threat", [robeval.Linf(0.05), robeval.L2(0.5)], ids=lambda t: t.norm)
def test_apgd_follows_the_packages_path(threat):
    # Class 0 always wins, so that no image is retired.
    classifier = nn.Sequential(toys.Function(lambda x: (25 * x).sin()), toys.mlp()).double()
    classifier[1][-1].bias.data[0] += 5
    x, labels, attack = toys.images(12), torch.zeros(12, dtype=torch.long), robeval.APGD(steps=30)
    problem = toys.problem(attack, classifier, x, labels, threat)
    *_, (_, state) = attack.states(problem)
    peer = APGDAttack(classifier, 30, threat.norm.capitalize(), eps=threat.eps, device="cpu")
    peer.init_hyperparam(x)
    torch.set_default_dtype(torch.float64)
    try:
        best, *_ = peer.attack_single_run(x, labels, x_init=problem.random_start("start 0"))
    finally:
        torch.set_default_dtype(torch.float32)
    same = (state["best"] - best).flatten(1).abs().amax(1) < 1e-6
    # The package compares the first loss with 0, and so counts one rise too many for some.
    assert same.sum() >= 10
    assert (state["size"] < 2 * threat.eps).all()


@pytest.mark.parametrize("name", ["apgd", "square", "autoattack-rand", "ladder"])
def test_lucky_errors_do_not_end_the_search(name):
    classifier, threat = toys.linear_classifier(), robeval.Linf(0.01)
    x, labels = toys.labelled(classifier, 24)
    changes = {"square": {"steps": 1200, "draws": 1}, "ladder": {}}.get(
        name, {"steps": 8, "draws": 4}
    )
    defense, attack = toys.noisy(0.3), attack_named(name, changes)
    images = toys.last_state(attack, classifier, x, labels, threat, defense)["images"]
    gained = losses.margin(classifier(images), labels) - losses.margin(classifier(x), labels)
    reach = threat.eps * classifier[1].weight.diff(dim=0).norm(1)
    # The package's own step control follows one draw, and may go back to a lucky start.
    assert (gained / reach).min() > (0 if name == "autoattack-rand" else 0.3)
    assert (gained / reach).mean() > 0.65


@pytest.mark.parametrize("threat", [robeval.Linf(0.02), robeval.L2(0.3)], ids=lambda t: t.norm)
def test_square_is_as_strong_as_the_packages_and_takes_no_gradient(threat):
    classifier = toys.linear_classifier()
    x, labels = toys.labelled(classifier, 100)
    report = evaluate(classifier, (x, labels), threat=threat, attacks=robeval.Square(steps=400))
    peer = AutoAttack(
        classifier,
        attacks=["square"],
        version="custom",
        seed=0,
        eps=threat.eps,
        norm=threat.norm.capitalize(),
    )
    peer.square.n_queries = 400
    theirs = (classifier(peer.square.perturb(x, labels)).argmax(1) == labels).float().mean()
    assert report.robust.accuracy <= theirs + 0.03 < 0.8
    assert not report.attacks[0].cost.backward_calls


def test_autoattack_gives_the_packages_figure_on_a_deterministic_model():
    classifier, threat = toys.linear_classifier(classes=4), robeval.Linf(0.004)
    x, labels = toys.labelled(classifier, 30)
    attack = attack_named("autoattack-standard", {"steps": 10, "queries": 20})
    sys.settrace(tracer := sys.gettrace() or (lambda *_: None))
    report = evaluate(classifier, (x, labels), threat=threat, attacks=attack)
    assert sys.gettrace() is tracer
    sys.settrace(None)
    own, expected = (
        report.attacks[0].own_verdict,
        toys.linear_optimum(classifier, x, labels, threat),
    )
    assert own.share == report.robust.accuracy == pytest.approx(expected.float().mean().item())
    assert own.control == 1


class Unreliable(nn.Module):
    """Right four times in five, whatever it is shown."""

    def forward(self, x):
        wrong = torch.rand(len(x), 1) > 0.8
        return torch.eye(3)[wrong.long()[:, 0]].to(x) + 1e-4 * x.flatten(1)[:, :3]


def test_published_verdicts_stand_beside_ours_with_their_controls():
    data = toys.images(500, side=2, dtype=torch.float32), torch.zeros(500)
    attacks = [
        attack_named("autoattack-rand", {"steps": 5, "draws": 1}),
        attack_named("bpda-eot", {"steps": 3, "verdict_copies": 150}),
    ]
    report = evaluate(Unreliable(), data, attacks=attacks, fallback=False)
    chained, hill = (attack.own_verdict for attack in report.attacks)
    assert report.robust.accuracy == pytest.approx(0.8, abs=0.03)
    assert (chained.share, chained.control) == pytest.approx((0.8**3, 0.8**3), abs=0.06)
    assert hill.share == hill.control == 1


@pytest.mark.parametrize("memory", [1, 2**30])
def test_bpda_eot_takes_the_loss_of_the_mean_logits(memory):
    classifier, defense = toys.mlp().double(), robeval.Defense(toys.sde(5))
    x, labels, threat = toys.images(), torch.tensor([0, 1, 2]), robeval.L2(0.1)
    attack = attack_named("bpda-eot", {"steps": 1})
    images = toys.last_state(attack, classifier, x, labels, threat, defense, memory)["images"]
    noise = toys.keyed().child(0).draws(15)
    purified = defense(x.repeat_interleave(15, 0), noise).requires_grad_()
    loss = losses.cross_entropy(classifier(purified).view(3, 15, -1).mean(1), labels).sum()
    gradient = torch.autograd.grad(loss, purified)[0].unflatten(0, (3, 15)).mean(1)
    assert torch.allclose(images, x + threat.eps / 4 * threat.direction(gradient))


def sr_and_sde(t):
    stage = robeval.VPSDE(model=toys.denoiser(), t=t)
    return robeval.Defense(robeval.SuperResolution(model=toys.upscaler()), stage)


def test_diffattack_with_weight_0_is_apgd():
    arguments = toys.mlp().double(), toys.images(2), torch.tensor([0, 1]), robeval.Linf(0.03)
    plain, zero, weighted = (
        toys.last_state(
            attack_named(name, {"steps": 2, "draws": 2} | own), *arguments, sr_and_sde(3)
        )["point"]
        for name, own in (
            ("apgd", {}),
            ("diffattack", {"step_loss_weight": 0}),
            ("diffattack", {"step_loss_weight": 1e3}),
        )
    )
    assert torch.equal(plain, zero)
    assert not torch.equal(plain, weighted)


@pytest.mark.parametrize("memory", [1, 2**30])
def test_diffattacks_gradient_equals_plain_backpropagation(memory):
    classifier, defense, labels = toys.mlp().double(), sr_and_sde(13), torch.tensor([0, 1])
    (sr, sde), x, noise = defense.stages.values(), toys.images(2).requires_grad_(), toys.keyed(2)
    own = noise.draws(1).child("diffusion").child(0)
    v, e = 2 * sr(x, noise) - 1, own.child("start").normal(x)
    alpha_bars = sde.model.schedule.alpha_bars
    forward = {k: alpha_bars[k] ** 0.5 * v + (1 - alpha_bars[k]) ** 0.5 * e for k in (13, 12, 2)}
    state, deviation = forward[13], 0
    for position, level in enumerate(range(13, 0, -1)):
        if level in (12, 2):
            deviation += (state - forward[level]).square().mean((1, 2, 3)) / 2
        state = sde.move(state, sde.model(state, level), own.child(position).normal(x), level)
    loss = losses.cross_entropy(classifier((state + 1) / 2), labels)
    (expected,) = torch.autograd.grad((loss + 50 * deviation).sum(), x)
    attack = attack_named("diffattack", {"step_loss_weight": 50})
    view = toys.problem(attack, classifier, x.detach(), labels, robeval.L2(1), defense, memory).view
    objective = Objective(losses.cross_entropy, step_loss=attack.weighted_step_loss())
    slope = view.slope(x.detach(), labels, noise, objective)
    assert torch.allclose(slope.gradient, expected, atol=1e-12)
    assert torch.allclose(slope.loss, loss)
    assert torch.allclose(slope.step_loss, 50 * deviation)


def test_diffattacks_graph_memory_does_not_grow_with_t():
    class Saved:
        alive = peak = 0

        def __init__(self, tensor):
            self.tensor, self.size = tensor.detach(), tensor.nbytes
            Saved.alive += self.size
            Saved.peak = max(Saved.peak, Saved.alive)

        def __del__(self):
            Saved.alive -= self.size

    def peak(t):
        attack, x, label = attack_named("diffattack"), toys.images(1), torch.tensor([0])
        view = toys.problem(
            attack, toys.mlp().double(), x, label, robeval.L2(1), sr_and_sde(t), 1
        ).view
        objective = Objective(losses.margin, step_loss=attack.weighted_step_loss())
        Saved.peak = 0
        with torch.autograd.graph.saved_tensors_hooks(Saved, lambda saved: saved.tensor):
            view.slope(x, label, toys.keyed(1), objective)
        return Saved.peak

    # Each step keeps its state, and refers to the stage's input and the running loss.
    state = 2 * toys.images(1).nbytes + 8
    assert peak(45) - peak(5) <= 40 * state
    assert peak(5) > 50 * state


def test_a_users_step_loss_meets_its_levels_and_is_logged():
    seen = set()

    def unit(step):
        seen.add(step.level)
        return step.context.new_ones(len(step.context))

    attack = robeval.PGD(steps=3, step_loss=unit, step_loss_levels=[2, 4], step_loss_weight=1.5)
    classifier = toys.mlp()
    report = evaluate(classifier, toys.labelled(classifier, 3), defense=toys.sde(5), attacks=attack)
    log = report.attacks[0].log
    assert (seen, log["step_loss"]) == ({2, 4}, [3, 3, 3])
    assert log["loss"][0] < log["loss"][2]


@pytest.mark.parametrize("target", [3, "next", "random", "runner-up", "least-likely"])
@pytest.mark.parametrize("name", ["pgd-eot", "apgd", "square", "ladder", "torchattacks:PGD"])
def test_a_targeted_attack_reaches_its_target(name, target):
    classifier = toys.linear_classifier(classes=5)
    x, labels = toys.labelled(classifier, 8)
    attack = attack_named(name, {"target": target, "steps": 300 if name == "square" else 10})
    report = evaluate(classifier, (x, labels), threat=robeval.Linf(0.15), attacks=attack)
    assert (report.attacks[0].on_target.share, report.attacks[0].on_target.control) == (1, 0)
    targets = toys.problem(attack, classifier, x, labels, robeval.L2(1)).targets
    ranks = classifier(x).argsort(1)
    expected = {
        3: 3,
        "next": (labels + 1) % 5,
        "runner-up": ranks[:, -2],
        "least-likely": ranks[:, 0],
    }
    assert (targets == expected[target]).all() if target in expected else (targets != labels).all()


def test_transfer_scores_another_runs_images(tmp_path):
    classifier, threat = toys.linear_classifier(), robeval.Linf(0.005)
    x, labels = toys.labelled(classifier, 40)
    source = evaluate(classifier, (x, labels), threat=threat, n=30, out=tmp_path)
    options = {"threat": threat, "attacks": f"transfer:{tmp_path}"}
    assert (
        evaluate(classifier, (x, labels), n=20, **options).images[7].robust
        == source.images[7].robust
    )
    assert evaluate(classifier, (x, labels), n=30, **options).robust == source.robust
    with pytest.raises(robeval.InputError, match="lacks image 30"):
        evaluate(classifier, (x, labels), **options)
    with pytest.raises(robeval.InputError, match="other images"):
        evaluate(classifier, (x, 1 - labels), n=30, **options)


OWN = """
import torch

def fgsm(model, images, labels, threat, share=1.0):
    loss = torch.nn.functional.cross_entropy(model(images.requires_grad_()), labels)
    return images + share * threat.eps * torch.autograd.grad(loss, images)[0].sign()
"""


def test_a_users_attack_by_file_entry_point_and_decorator(cli, monkeypatch):
    Path("own_attack.py").write_text(OWN)
    Path("plugin-1.dist-info").mkdir()
    Path("plugin-1.dist-info/METADATA").write_text("Name: plugin\nVersion: 1\n")
    Path("plugin-1.dist-info/entry_points.txt").write_text(
        "[robeval.attacks]\nquick = own_attack:fgsm"
    )
    monkeypatch.syspath_prepend(Path.cwd())
    monkeypatch.setattr(ATTACKS, "factories", dict(ATTACKS.factories))

    @robeval.register_attack("stepwise")
    class Stepwise(robeval.Attack):
        steps: int = 1

        def step(self, state, iteration, problem):
            slope = problem.slope(
                state["images"], iteration, robeval.Objective(losses.loss_named("cross-entropy"))
            )
            return {"images": state["images"] + problem.threat.eps * slope.gradient.sign()}

    attacks = [f"--attack={name}" for name in ("own_attack.py:fgsm", "quick", "stepwise")]
    assert (
        cli("run", "--defense", "none", *attacks, "--set", "quick.share=1.0", "--out", "out")[0]
        == 0
    )
    report = json.loads(Path("out/report.json").read_text())
    (accuracy,) = {attack["robust"]["accuracy"] for attack in report["attacks"]}
    assert accuracy < report["clean"]["accuracy"]
    assert all(a["cost"]["backward_calls"] == {"classifier": 20} for a in report["attacks"])
    assert "Did you mean 'share'" in cli("run", "--attack", "quick", "--set", "quick.shar=1")[2]


@pytest.mark.parametrize("defense", [toys.noisy(0.1), toys.sde()], ids=["global", "keyed"])
def test_an_attacker_who_knows_the_noise_breaks_what_can_be_broken_on_that_draw(defense):
    # The classifier ignores the sign of each pixel, so the gradient depends on the noise.
    classifier = nn.Sequential(
        toys.Function(lambda x: (60 * x).cos() / 2 + 0.5), toys.linear_classifier()
    )
    data, attack = toys.labelled(classifier, 30), robeval.PGD(steps=10, loss="margin")
    report = evaluate(classifier, data, defense=defense, attacks=attack, extra="known-noise")
    assert report.extra["known-noise"].accuracy == 0
    assert report.robust.accuracy > 0.15


def test_rounding_to_8_bits_is_a_verdict_of_its_own(tmp_path):
    classifier = toys.linear_classifier()
    x = (255 * toys.images(100, dtype=torch.float32)).round() / 255
    labels = classifier(x).argmax(1)
    report = evaluate(
        classifier, (x, labels), threat=robeval.Linf(1.9 / 255), extra="8-bit", out=tmp_path
    )
    expected = toys.linear_optimum(classifier, x, labels, robeval.Linf(1 / 255)).double().mean()
    assert report.robust.accuracy < report.extra["8-bit"].accuracy
    assert report.extra["8-bit"].accuracy == pytest.approx(expected.item(), abs=0.03)
    images, threat = load_file(tmp_path / "adversarial.safetensors")["images"], robeval.L2(0.04)
    rounded = rounded_to_8_bits(threat.project(images, x), x, threat)
    assert torch.allclose(255 * rounded, (255 * rounded).round(), atol=1e-4)
    assert (rounded - x).flatten(1).norm(dim=1).max() <= 0.04 + 1e-6
    kept = ((rounded - x) * (threat.project(images, x) - x)).sum((1, 2, 3)) / 0.04**2
    assert kept.min() > 0.7


def test_a_fixed_attack_makes_the_calls_that_it_predicts():
    classifier, x, labels = toys.mlp().double(), toys.images(2), torch.tensor([0, 1])
    for gradient in ("exact", "adjoint", "surrogate", "bpda"):
        for memory in (1, 2**30):
            attack = robeval.PGD(steps=2, draws=3, gradient=gradient, coarse_calls=2)
            problem = toys.problem(
                attack, classifier, x, labels, robeval.L2(1), sr_and_sde(4), memory
            )
            with metered() as cost:
                list(attack.states(problem))
            predicted = attack.workload(problem.system) * 2
            slack = 12 * 3 * (gradient == "adjoint")  # torchsde's own shape checks
            assert cost.forward_calls == pytest.approx(predicted.forward, abs=slack)
            assert cost.backward_calls == {k: v for k, v in predicted.backward.items() if v}
