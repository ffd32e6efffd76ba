"""Sweeps, inspections, and the specs of the paper's tables and figures."""

import csv
import json
import re
from functools import cache
from pathlib import Path

import pytest
import torch
import toys
from PIL import Image
from torch import nn

import robeval
from robeval.evaluation import inspection
from robeval.models import classifier, denoiser, latent_upscaler, references, upscaler
from robeval.runs.worker import Worker

SPECS = sorted(Path(__file__).parents[1].glob("examples/*/*.toml"))
SMALL = ("-n", 2, "--attack", "pgd-blind", "--set", "attack.steps=2", "--draws", 1)


def test_a_sweep_gives_each_points_own_run_and_resumes(cli, monkeypatch):
    command = ("sweep", *SMALL, "--vary", "eps=0,8/255", "--out", "grid", "--vary")
    assert cli(*command, "diffusion.t=2")[0] == 0
    done, clean = [], Worker.clean
    monkeypatch.setattr(Worker, "clean", lambda *given: done.append(1) or clean(*given))
    assert cli(*command, "diffusion.t=2, 4")[0] == 0
    assert len(done) == 2
    rows = list(csv.DictReader(Path("grid/sweep.csv").read_text().splitlines()))
    assert [(row["eps"], row["diffusion.t"]) for row in rows] == [
        (e, t) for e in ("0", "8/255") for t in "24"
    ]
    cli("run", *SMALL, "--set", "diffusion.t=4", "--out", "alone")
    assert float(rows[3]["Robust (%)"]) == 100 * robeval.load_report("alone").robust.accuracy
    assert rows[1]["Robust (%)"] == rows[1]["Clean (%)"]
    assert Image.open("grid/sweep.png").width > 1000


@pytest.mark.parametrize(
    ("option", "said"),
    [
        ("--vary=epz=1,2", "Did you mean 'eps'"),
        ("--vary=eps", "like diffusion.t=50,100"),
        ("-n2", "nothing to vary"),
        ("--vary=draws=1,0", "greater than 0"),
        ("--vary=attack.draws=1,20000", "10000"),
    ],
)
def test_a_bad_grid_is_refused_before_any_point_runs(cli, option, said):
    status, _, err = cli("sweep", option)
    assert (status, said in err, Path("robeval-runs").exists()) == (2, True, False)


@pytest.mark.parametrize("name", ["sweep.csv", "sweep.md"])
def test_a_sweep_leaves_a_users_file_alone(cli, name):
    Path(name).write_text("mine")
    status, _, err = cli("sweep", *SMALL, "--vary", "eps=0", "--out", ".")
    assert (status, name in err, Path(name).read_text()) == (2, True, "mine")


def test_the_premises_hold_for_a_projection_with_a_quadratic_remainder():
    x, noise = toys.images(40), toys.keyed(40)
    offset = 0.03 * noise.child("offset").normal(x).sign()

    def blocks(images):
        return nn.functional.interpolate(nn.functional.avg_pool2d(images, 2), scale_factor=2)

    found = inspection.premises(
        "g", inspection.premise_measures(lambda y: blocks(y) + (y - x) ** 2, x, offset, noise)
    )
    assert (found.idempotence_error, found.asymmetry) == pytest.approx((0, 0), abs=1e-12)
    assert found.kept_dimensions == pytest.approx(1 / 4, abs=0.02)
    assert found.random_gain == pytest.approx(1 / 2, abs=0.03)
    assert found.remainder_order == pytest.approx(2)
    shifted = inspection.premises(
        "g", inspection.premise_measures(lambda y: 2 * y, x, offset, noise)
    )
    assert (shifted.idempotence_error, shifted.adversarial_gain) == pytest.approx((1, 2))
    assert shifted.identity_error == pytest.approx(x.square().mean().sqrt().item(), rel=0.01)


def test_content_distance_is_taken_at_each_convolution():
    layers = nn.Sequential(nn.Conv2d(3, 4, 3), nn.ReLU(inplace=True), nn.Conv2d(4, 2, 3)).double()
    x, y = toys.images(), toys.images(seed=1)
    expected = [(part(x) - part(y)).square().mean((1, 2, 3)) for part in (layers[:1], layers)]
    found = inspection.content_distances(robeval.load_classifier(layers), x, y)
    assert torch.allclose(found, torch.stack(expected, 1))


def test_the_inspect_command(cli):
    status, out, _ = cli(
        "inspect", *SMALL[:-2], "--features", "pocket", "--set", "diffusion.t=5", "--out", "out"
    )
    found = json.loads(Path("out/inspection.json").read_text())
    stages = {stage["name"]: stage for stage in found["stages"]}
    assert (status, "Proposition 1" in out) == (0, True)
    assert list(stages) == [
        "clean",
        "adversarial",
        "after sr",
        "after diffusion",
        "diffusion alone",
    ]
    assert stages["clean"]["content_distance"] == [0] * len(found["layers"])
    assert stages["adversarial"]["cross_entropy"] > stages["clean"]["cross_entropy"]
    assert Image.open("out/inspection.png").width > 1000


@pytest.fixture
def small_networks(monkeypatch, tmp_path):
    """Each reference must have a known scheme, and gets a pocket network, or a toy if none fits."""
    load = references.load_reference
    pocket = cache(lambda kind, folder, **options: load(kind, "pocket", folder, **options))

    def swapped(kind, reference, folder, **options):
        scheme = "".join(reference.partition(":")[:2])
        assert scheme in references.loaders_in(folder) or scheme.endswith(".py:")
        if options.get("scale", 2) != 2:
            return toys.upscaler(options["scale"]).float()
        return pocket(kind, folder, **options)

    for module in (classifier, denoiser, upscaler):
        monkeypatch.setattr(module, "load_reference", swapped)
    toys.saved(toys.latent_parts(), tmp_path / "latent")
    monkeypatch.setattr(latent_upscaler.pipelines, "pipeline_folder", lambda _: tmp_path / "latent")
    monkeypatch.setattr("robeval.runs.job.estimates", lambda *_: [])
    monkeypatch.setattr("robeval.reports.terminal.forecast", lambda *_, **__: [])
    monkeypatch.setattr("robeval.reports.html.page", lambda *_: "")


@pytest.mark.parametrize("spec", SPECS, ids=lambda spec: spec.stem)
def test_the_spec_runs_at_small_scale(spec, cli, small_networks):
    text = spec.read_text()
    command = text.split()[2]
    assert text.startswith(f"# robeval {command} examples/{spec.parent.name}/{spec.name}\n")
    options = ["--data", "cifar10-sample", "-n", 1, "--subset", "first"]
    if "imagenet" in text:
        options += ["--set", "diffusion.size=32"]
    if command == "certify":
        options += ["--draws", 20, "--selection-draws", 2]
    else:
        options += ["--set", "attack.steps=1", "--set", "attack.draws=1"]
        options += ["--set", "diffusion.t=2"] * ("iosd" not in text)
    if command in ("run", "sweep"):
        options += ["--draws", 1, "--selection-draws", 1]
    if command == "sweep":
        options += ["--vary", "diffusion.reverse_t=1,3"] * ("reverse_t" in text)
        options += ["--vary", "diffusion.t=2,3"] * bool(re.search(r"diffusion.t = \[", text))
    for setting in (
        "autoattack-standard.queries=2",
        "autoattack-standard.targets=1",
        "bpda-eot.verdict_copies=2",
    ):
        options += ["--set", setting] * (setting.partition(".")[0] in text)
    status, _, err = cli(command, spec, *options, "--out", "out")
    assert status == 0, err
    assert list(Path("out").glob("report.json" if command == "run" else "*.png"))


def test_every_table_and_figure_has_a_spec():
    named = {name for spec in SPECS for name in re.findall(r"\w+-\d", spec.stem)}
    assert named == {f"table-{k}" for k in range(1, 10)} | {f"figure-{k}" for k in range(1, 5)}
