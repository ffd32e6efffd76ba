import sys
from pathlib import Path

import pytest
import torch
import toys

import robeval
from robeval.defenses.stage import STAGES
from robeval.models import classifiers
from robeval.runs.catalog import entries, read_toml

EXAMPLES = Path(__file__).parents[1] / "examples"


@pytest.mark.parametrize("name", entries("defense"))
def test_every_defense_cites_its_paper_and_can_be_attacked(name, tmp_path):
    table = read_toml(entries("defense")[name])
    assert name == "none" or (table["paper"] and table["departures"])
    small = {
        "sr": {"model": toys.upscaler().float()},
        "diffusion": {"model": toys.denoiser().float()},
    }
    if name.endswith("ldm"):
        small["sr"] = {"model": toys.saved(toys.latent_parts(), tmp_path), "steps": 2}
    overrides = {stage: settings for stage, settings in small.items() if stage in table}
    for key, value in {"t": 7, "iterations": 2, "size": 12}.items():
        if key in table.get("diffusion", {}):
            overrides["diffusion"][key] = value
    classifier = toys.linear_classifier()
    report = robeval.evaluate(
        classifier,
        toys.labelled(classifier, 2),
        defense=robeval.load_defense(name, overrides),
        attacks=robeval.load_attack("pgd-coarse", {"steps": 1}),
        draws=1,
    )
    assert report.attacks[0].stalled == 0
    assert not any(mode == "bpda" for mode in report.attacks[0].gradients.values())


def test_a_users_sampler_gets_exact_gradients_eot_and_step_losses(cli):
    example = EXAMPLES / "langevin.py"
    assert len(example.read_text().splitlines()) < 30
    Path("mine.toml").write_text(f"[mine]\ntype = '{example}:Langevin'\nmodel = 'pocket'\nt = 3")
    defense = robeval.load_defense("mine.toml").double()
    x, noise = toys.images(1), toys.keyed(1)
    slope = toys.finite_difference(lambda x: defense(x, noise), x, noise.normal(x))
    gradient = toys.input_gradient(lambda x: defense(x, noise), x)
    assert (gradient * noise.normal(x)).sum().item() == pytest.approx(slope.item(), rel=1e-5)
    command = ("run", "--defense", "mine.toml", "-n", 2, "--set", "attack.steps=2", "--set")
    step_loss = ("--set", f"attack.step_loss={example}:deviation")
    cli(*command, "attack.draws=2", "--out", "plain")
    cli(*command, "attack.step_loss_weight=0", *step_loss, "--out", "zero")
    status, out, _ = cli(*command, "attack.step_loss_weight=1e4", *step_loss, "--out", "heavy")
    images = [Path(f, "adversarial.safetensors").read_bytes() for f in ("plain", "zero", "heavy")]
    assert status == 0
    assert "mine exact" in out
    assert images[0] == images[1] != images[2]


def test_stages_register_by_decorator_and_by_entry_point(tmp_path, monkeypatch):
    monkeypatch.setattr(STAGES, "factories", dict(STAGES.factories))
    robeval.register_stage("dim")(lambda by=0.5: toys.Function(lambda x: by * x))
    package = tmp_path / "plugin-1.dist-info"
    package.mkdir()
    (package / "METADATA").write_text("Name: plugin\nVersion: 1\n")
    (package / "entry_points.txt").write_text("[robeval.stages]\nblur = torch.nn:AvgPool2d\n")
    monkeypatch.setattr(sys, "path", [*sys.path, str(tmp_path)])
    file = tmp_path / "mine.toml"
    file.write_text('[a]\ntype = "dim"\nby = 0.25\n[b]\ntype = "blur"\nkernel_size = 2')
    x = toys.images()
    assert torch.allclose(robeval.load_defense(file)(x), torch.nn.functional.avg_pool2d(x, 2) / 4)
    with pytest.raises(robeval.InputError, match="Did you mean 'kernel_size'"):
        robeval.load_defense(file, {"b.kernelsize": 3})


def test_a_declared_precision_is_the_real_defenses():
    x, noise = toys.images(dtype=torch.float32), toys.keyed()
    full, lowered = (
        robeval.load_defense("pocket", {"diffusion.t": 3, "precision": precision})(x, noise)
        for precision in ("float32", "bfloat16")
    )
    assert lowered.dtype == torch.float32
    assert 0 < (lowered - full).abs().max() < 0.01


def test_a_loader_is_one_new_file(tmp_path, monkeypatch):
    (tmp_path / "my_hub.py").write_text(
        "import torch\ndef load(name): return torch.nn.Linear(1, int(name))"
    )
    monkeypatch.setattr(classifiers, "__path__", [*classifiers.__path__, str(tmp_path)])
    assert robeval.load_classifier("my-hub:7").module.out_features == 7
