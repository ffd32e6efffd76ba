import pytest
import torch
import toys
from toys import evaluate

import robeval
from robeval.attacks.rounds import Clock
from robeval.cost import metered


def calls(cost, stage):
    return cost.calls().total(stage)


@pytest.mark.parametrize("budget", [200, 800, 3000])
def test_it_keeps_to_its_budget(budget):
    classifier, attack = toys.mlp(), robeval.Ladder(budget=budget)
    data, threat = toys.labelled(classifier, 10), robeval.Linf(0.002)
    report = evaluate(classifier, data, defense=toys.sde(40), threat=threat, attacks=attack)
    assert 0.8 * budget <= calls(report.attacks[0].cost, "diffusion") / 10 <= budget


def test_what_broken_images_save_goes_to_the_others():
    classifier, threat = toys.linear_classifier(), robeval.Linf(0.012)
    x, labels = toys.labelled(classifier, 30)
    attack = robeval.Ladder(budget=300)
    state = toys.last_state(attack, classifier, x, labels, threat, toys.noisy(0.005))
    standing = toys.linear_optimum(classifier, x, labels, threat)
    assert not (state["broken"] & standing).any()
    assert state["spent"][state["broken"]].median() < 100
    assert state["spent"][standing].min() > 400


def test_it_stops_once_every_image_is_broken():
    classifier = toys.linear_classifier()
    with metered() as cost:
        toys.last_state(
            robeval.Ladder(), classifier, *toys.labelled(classifier, 10), robeval.Linf(0.2)
        )
    assert calls(cost, "classifier") <= 10 * 4


class Misleading(robeval.VPSDE):
    """Its coarse form is useless below this many calls."""

    least_calls: int

    def coarse(self, calls, same_noise):
        if calls >= self.least_calls:
            return super().coarse(calls, same_noise)
        return robeval.Defense(toys.Function(lambda x: 1 - x)).stages["function"]


@pytest.mark.parametrize(("least", "mode"), [(1, "(3 calls)"), (12, "(12 calls)"), (99, "exact")])
def test_it_climbs_past_a_useless_coarse_gradient(least, mode):
    classifier, attack = toys.linear_classifier(), robeval.Ladder(steps=40)
    defense = Misleading(model=toys.ideal_denoiser(), t=24, least_calls=least)
    report = evaluate(
        classifier,
        toys.labelled(classifier, 6),
        defense=defense,
        threat=robeval.Linf(0.1),
        attacks=attack,
    )
    assert mode in report.attacks[0].gradients["diffusion"]
    assert report.robust.accuracy == 0


def test_a_sampler_with_no_coarse_form_gets_enough_exact_gradients():
    classifier = toys.linear_classifier()
    defense = robeval.load_defense(
        "diffpure", {"diffusion": {"type": "guided-ddpm", "model": toys.ideal_denoiser()}}
    )
    attack, (x, labels) = robeval.Ladder(), toys.labelled(classifier, 2)
    problem = toys.problem(attack, classifier, x, labels, robeval.Linf(0.001), defense)
    assert Clock.of(attack.start(problem)).pool == 2 * 100 * 200


def test_it_resumes_from_any_state():
    classifier, attack = toys.mlp(), robeval.Ladder()
    arguments = classifier, *toys.labelled(classifier, 6), robeval.Linf(0.01), toys.sde(12)
    states = list(attack.states(toys.problem(attack, *arguments)))
    for first, state in states[7::23]:
        *_, (_, resumed) = attack.states(toys.problem(attack, *arguments), state, first)
        assert torch.equal(resumed["images"], states[-1][1]["images"])


@pytest.mark.parametrize(
    "make",
    [
        lambda: robeval.load_attack("ladder", {"gradient.sr": "bpda"}),
        lambda: robeval.Ladder(gradient={"sr": "bpda"}),
    ],
)
def test_a_mode_for_one_stage_leaves_the_others_coarse(make):
    stages = {
        "sr": robeval.SuperResolution(model=toys.upscaler()),
        **robeval.Defense(toys.sde(40)).stages,
    }
    assert make().apply(stages, set())[1] == {"sr": "bpda", "diffusion": "surrogate (3 calls)"}
