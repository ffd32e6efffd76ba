import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file

import robeval
from robeval.data import cifar10
from robeval.runs.worker import Worker

QUICK = ("-n", 3, "--set", "diffusion.t=8", "--set", "attack.steps=2")
MODELS = """
import torch

def linear():
    return torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(3072, 10))

def broken():
    raise KeyError("oops")

def nothing():
    return 3

def rows():
    return torch.nn.Sequential(torch.nn.Flatten(0, 1), torch.nn.Flatten())
"""


def report(folder="out"):
    return json.loads(Path(folder, "report.json").read_text())


def test_the_default_run_breaks_the_pocket_defense(cli):
    status, out, err = cli("run")
    (folder,) = Path("robeval-runs").iterdir()
    result, stored = report(folder), load_file(folder / "adversarial.safetensors")
    assert status == 0
    assert result["format"] == 2
    assert result["robust"]["accuracy"] <= result["clean"]["accuracy"] - 0.2
    low, high = result["robust"]["interval"]
    assert low <= result["robust"]["accuracy"] <= high
    assert [check["name"] for check in result["diagnostics"] if not check["passed"]] == [
        "gradient-free-attack"
    ]
    (attack,) = result["attacks"]
    assert attack["gradients"] == {
        "sr": "exact",
        "diffusion": "surrogate (3 calls) to surrogate (5 calls)",
    }
    assert f"{result['robust']['accuracy']:.1%}" in out
    assert "s per iteration per image" in out
    assert "ETA" in err
    assert (folder / "report.html").exists()
    sample = cifar10.sample()
    assert stored["images"].dtype == torch.float32
    assert stored["ids"].tolist() == list(range(20))
    assert torch.equal(stored["labels"], sample.labels)
    assert (stored["images"] - sample.read(stored["ids"])).abs().max() == pytest.approx(
        8 / 255, 1e-4
    )


def test_repeating_a_command_does_only_what_is_missing_and_gives_the_same_bits(cli, monkeypatch):
    command = ("run", *QUICK, "--attack", "pgd-coarse", "--attack", "pgd-blind", "--out", "out")
    cli(*command)
    first, images = report(), Path("out/adversarial.safetensors").read_bytes()
    Path("out/units/attack-1/000000.safetensors").unlink()
    monkeypatch.setattr(Worker, "clean", lambda *_: pytest.fail("A finished unit was redone."))
    assert cli(*command)[0] == 0
    assert report()["attacks"][1] == first["attacks"][1]
    assert report()["images"] == first["images"]
    assert Path("out/adversarial.safetensors").read_bytes() == images


def test_another_run_in_the_same_folder_is_refused_and_nothing_is_lost(cli):
    cli("run", *QUICK, "--out", "out")
    before = report()
    for change, cause in (
        (("--set", "diffusion.t=9"), "diffusion.t was 8, and is now 9"),
        (("--eps", "4/255"), "threat.eps"),
        (("--attack", "null"), "attacks was ['ladder'], and is now ['null']"),
    ):
        status, _, err = cli("run", *QUICK, *change, "--out", "out")
        assert status == 2
        assert cause in err
    assert report() == before
    assert "not a run" in cli("run", *QUICK, "--out", "out/units")[2]


def test_a_model_that_changed_without_its_weights_is_noticed(tmp_path):
    data, model = (torch.rand(2, 3, 2, 2), [0, 1]), torch.nn.Sequential(torch.nn.Flatten())
    robeval.evaluate(model, data, attacks="null", out=tmp_path)
    with pytest.raises(robeval.InputError, match="other outputs"):
        robeval.evaluate(model.append(torch.nn.Tanh()), data, attacks="null", out=tmp_path)


def test_other_code_or_arguments_of_a_users_stage_make_another_run(cli):
    Path("mine.toml").write_text('[drop]\ntype = "mine.py:drop"\np = 0.1')
    code = "import torch\ndef drop(p): return torch.nn.Dropout(p)\n"
    for text, p in ((code, 0.1), (code, 0.1), (code, 0.2), (code + "# changed", 0.2)):
        Path("mine.py").write_text(text)
        assert (
            cli("run", "--defense", "mine.toml", "--attack", "null", "--set", f"drop.p={p}")[0] == 0
        )
    assert len(list(Path("robeval-runs").iterdir())) == 3


def test_a_spec_file_with_options_over_it(cli):
    Path("my models.py").write_text(MODELS)
    Path("[red].toml").write_text('[jpeg]\ntype = "jpeg"\n')
    Path("spec.toml").write_text(
        '\ufeffdefense = "[red].toml"\r\nclassifier = "my models.py:linear"\r\nn = 9\r\n'
        'norm = "l2"\r\nattacks = ["pgd-eot", "null"]\r\n[set]\r\njpeg.quality = 50\r\n'
        "pgd-eot.steps = 2\r\n",
        encoding="utf-8",
    )
    assert "[red]" in cli("run", "spec.toml", "--dry-run")[1]
    assert not Path("robeval-runs").exists()
    assert cli("run", "spec.toml", "-n", 2, "--clean-n", 5, "--out", "out")[0] == 0
    spec = report()["spec"]
    assert (spec["n"], spec["threat"]) == (2, {"norm": "l2", "eps": 0.5})
    assert spec["defense"]["stages"][0]["quality"] == 50
    assert [attack["steps"] for attack in spec["attacks"]] == [2, 0]
    assert len(spec["classifier"]["weights_sha256"]) == 64
    assert report()["clean_large"]["n"] == 5


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("--data bytes.npz", "span [0, 255], outside [0, 1]. Divide them by 255"),
        ("--data normalised.npz", "Undo any normalisation"),
        ("--data flat.npz", "shape (2, 3072)"),
        ("--data grey.npz", "cannot take images of shape (1, 32, 32)"),
        ("--data labels.npz", "label 10"),
        ("--data models.py", "Give an .npz"),
        ("--data missing.npz", "no file 'missing.npz'"),
        ("--data cifar10-smaple", "Did you mean 'cifar10-sample'"),
        ("-n 21", "offers 20"),
        ("-n 0", "greater than 0"),
        ("--defense difpure", "Did you mean 'diffpure'"),
        ("--defense missing.toml", "no file"),
        ("--attack pgd_eot", "Did you mean 'pgd-eot'"),
        ("--classifier pockt", "Did you mean 'pocket'"),
        ("--classifier tim:resnet18", "Did you mean 'timm:'"),
        ("--classifier timm:resnet18.a1_in1", "Did you mean 'resnet18.a1_in1k'"),
        ("--classifier missing.py:net", "no file 'missing.py'"),
        ("--classifier models.py:liner", "Did you mean 'linear'"),
        ("--classifier models.py:broken", "KeyError"),
        ("--classifier models.py:nothing", "not a torch.nn.Module"),
        ("--classifier models.py:rows", "one row of logits"),
        ("--set diffusion.model=diffusers:nobody/nothing", "Cannot download 'nobody/nothing'"),
        ("--set sr.model=spandrel:page.pth", "a web page"),
        ("--set sr.scale=4", "enlarges 2 times"),
        ("--set difusion.t=5", "Did you mean 'diffusion'"),
        ("--set diffusion.revers_t=5", "Did you mean 'reverse_t'"),
        ("--set diffusion.t=0.1", "Bad value 0.1 for 't'"),
        ("--set diffusion.t=1001", "from 0 to 1000"),
        ("--set diffusion.type=vpsde", "Did you mean 'vp-sde'"),
        ("--set attack.gradient=bdpa", "Did you mean 'bpda'"),
        ("--set t", "like diffusion.t=50"),
        ("--eps 8", "did you mean 8/255"),
        ("--norm l1", "'linf' or 'l2'"),
        ("--device gpu", "Choose cpu, cuda"),
    ],
)
def test_bad_input_gets_one_line_and_status_2(cli, arguments, cause):
    Path("models.py").write_text(MODELS)
    Path("page.pth").write_text("<!DOCTYPE html><title>Quota exceeded</title>")
    unit = np.linspace(0, 1, 6144).reshape(2, 3, 32, 32)
    forms = {"bytes": 255 * unit, "normalised": 2 * unit - 1, "flat": unit.reshape(2, -1)}
    for name, images in (forms | {"grey": unit[:, :1]}).items():
        np.savez(name, images=images, labels=[0, 1])
    np.savez("labels", images=unit, labels=[0, 10])
    status, _, err = cli("run", *arguments.split())
    assert status == 2
    assert cause in err
    assert err.count("\n") == 1
    assert not Path("robeval-runs").exists()


def test_purify_writes_each_image_whatever_the_others_are(cli):
    photo = cifar10.sample().read(torch.tensor([0]))[0].permute(1, 2, 0)
    picture = Image.fromarray((255 * photo).round().byte().numpy())
    Path("in/deep").mkdir(parents=True)
    picture.save("in/a.png")
    picture.rotate(90).save("in/b.png")
    picture.resize((37, 21)).convert("L").save("in/deep/c.JPG")
    assert cli("purify", "in", "--out", "all", "--set", "diffusion.t=20")[0] == 0
    assert cli("purify", "in/b.png", "--out", "one", "--set", "diffusion.t=20")[0] == 0
    pixels = {name: np.asarray(Image.open(name), float) for name in ("all/b.png", "one/b.png")}
    assert np.abs(pixels["all/b.png"] - pixels["one/b.png"]).max() <= 1
    assert 1 < np.abs(np.asarray(Image.open("all/a.png"), float) - picture).mean() < 10
    assert Image.open("all/deep/c.png").size == (37, 21)
    status, _, err = cli("purify", "in", "--out", "in")
    assert (status, "already exists" in err) == (2, True)
    assert np.array_equal(Image.open("in/a.png"), picture)


def test_list_shows_the_catalogs_without_importing_torch():
    code = (
        "import sys, robeval.cli as c; c.app(['list'], standalone_mode=False); print(*sys.modules)"
    )
    words = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert {"puriflow", "scoreopt-n-imagenet", "pgd-eot"} <= set(words)
    assert "torch" not in words


def test_the_version(cli):
    assert cli("--version")[:2] == (0, f"robeval {robeval.__version__}\n")


def test_a_tilde_that_names_no_user_is_part_of_the_path(cli):
    assert cli("run", "-n", 1, "--defense", "none", "--attack", "null", "--out", "~no-one")[0] == 0
    assert report("~no-one")["finished"]
    assert cli("run", "--data", "~no-one/images.npz")[0] == 2


@pytest.mark.parametrize(
    ("command", "file", "out"), [("export", "a.tex", "~/a.tex"), ("leaderboard", "index.html", "~")]
)
def test_a_file_behind_a_tilde_is_not_overwritten(command, file, out, cli, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    Path(file).write_text("mine")
    assert cli(command, Path(__file__).parent / "stored/format-2", f"--out={out}")[0] == 2
    assert Path(file).read_text() == "mine"
