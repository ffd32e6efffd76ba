import csv
import json
from pathlib import Path

import pytest
import torch
import toys
from PIL import Image
from scipy import stats

import robeval
from robeval.defenses.one_shot import OneShot
from robeval.evaluation.certification import certified_radius, matching_timestep, smoothed


def test_timesteps_are_those_of_denoised_smoothing():
    schedule = robeval.Schedule.linear()
    assert [matching_timestep(schedule, sigma) for sigma in (0.25, 0.5, 1)] == [145, 259, 396]


@pytest.mark.parametrize(
    ("hits", "draws"), [(100, 100), (990, 1000), (600, 1000), (520, 1000), (0, 9)]
)
def test_the_radius_is_cohens(hits, draws):
    low = stats.binomtest(hits, draws, alternative="greater").proportion_ci(0.999).low
    expected = pytest.approx(0.5 * stats.norm.ppf(low)) if low >= 0.5 else None
    assert certified_radius(hits, draws, 0.5, 0.001) == expected


@pytest.mark.parametrize("shrinking", [False, True])
def test_radii_exceed_a_linear_classifiers_true_distance_no_more_often_than_alpha(shrinking):
    """With a stage that stretches its input, noise added after it would certify too much."""
    classifier, alpha, count = toys.linear_classifier(), 0.05, 400
    x, labels = toys.labelled(classifier, count)
    stretch = toys.Function(lambda x: 0.5 + 4 * (x - 0.5))
    defense = (
        robeval.Defense(stretch, OneShot(model=toys.ideal_denoiser(std=0.05), t=50))
        if shrinking
        else None
    )
    options = {
        "sigmas": 0.25,
        "draws": 250,
        "selection_draws": 20,
        "alpha": alpha,
        "unit_size": count,
    }
    report = robeval.certify(classifier, (x, labels), defense=defense, progress=False, **options)
    distances = classifier(x).diff().abs()[:, 0] / classifier[1].weight.diff(dim=0).norm()
    images = report.curves[0].images
    true = torch.where(torch.tensor([i.prediction == i.label for i in images]), distances, 0)
    radii = torch.tensor([image.radius for image in images])
    assert (radii > true).sum() <= stats.binom.ppf(0.999, count, alpha)
    assert radii.sum() > 0.6 * distances.sum()
    assert 0 < report.curves[0].abstained < 0.3


def test_noise_comes_first_unclamped_and_the_denoiser_adds_none():
    denoiser, sr = toys.denoiser(), robeval.SuperResolution(model=toys.upscaler())
    printed_order = robeval.Defense(sr, OneShot(model=denoiser, t=10))
    x, noise = toys.images(), toys.keyed()
    for override, index in ((None, 259), (100, 100)):
        defense, timestep = smoothed(printed_order, 0.5, override)
        noisy = x + 0.5 * noise.child("smoothing noise").normal(x)
        alpha_bar = (1 - torch.linspace(1e-4, 0.02, 1000).double())[: index + 1].prod()
        v = alpha_bar.sqrt() * (2 * sr(noisy, noise) - 1)
        predicted = denoiser.network(v, torch.full((3,), index))
        estimate = ((v - (1 - alpha_bar).sqrt() * predicted) / alpha_bar.sqrt()).clamp(-1, 1)
        assert timestep == index
        assert torch.allclose(defense(x, noise), (estimate + 1) / 2, atol=1e-5)


def test_the_command_writes_curves_a_plot_and_cohens_table_and_can_grow(cli):
    command = ("certify", "--draws", 40, "--selection-draws", 8, "--sigma", "1/4", "--out", "out")
    assert cli(*command, "-n", 2)[0] == 0
    first = Path("out/units/sigma-1/000000.safetensors").read_bytes()
    status, out, _ = cli(*command, "--sigma", 0.5, "-n", 3)
    assert (status, Path("out/units/sigma-1/000000.safetensors").read_bytes()) == (0, first)
    report = json.loads(Path("out/report.json").read_text())
    assert [curve["timestep"] for curve in report["curves"]] == [145, 259]
    assert report["envelope"] == [*map(max, *(curve["accuracy"] for curve in report["curves"]))]
    with Path("out/sigma-0.25.tsv").open() as file:
        rows = list(csv.DictReader(file, delimiter="\t"))
    assert list(rows[0]) == ["idx", "label", "predict", "radius", "correct", "time"]
    for radius, accuracy in zip(report["radii"], report["curves"][0]["accuracy"], strict=True):
        assert (
            accuracy == sum(r["correct"] == "1" and float(r["radius"]) >= radius for r in rows) / 3
        )
    assert report["envelope"][0] > 0
    assert Image.open("out/certified.png").width > 500
    assert "Envelope" in out
    assert "Envelope" in cli("report", "out")[1]
    assert "envelope" in cli("export", "out")[1]
    assert "from robeval certify" in cli("run", "--out", "out")[2]
    assert (
        "timestep was 145"
        in cli(*command, "--sigma", 0.5, "-n", 3, "--timestep=9", "--timestep=9")[2]
    )
