"""Input as people have it, and input past the limits."""

import os
import pickle
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch
import toys
from PIL import Image

import robeval
from robeval import limits
from robeval.data.references import load_data


def test_a_folder_of_every_kind_of_file_reads_as_the_plain_one(tmp_path):
    grey = Image.fromarray(np.tile(np.arange(0, 256, 16, dtype=np.uint8), (16, 1)))
    (folder := tmp_path / "mes données" / "0").mkdir(parents=True)
    kinds = {
        "l.PNG": "L",
        "p.png": "P",
        "rgba é.png": "RGBA",
        "la.png": "LA",
        "cmyk.JPEG": "CMYK",
        "rgb.webp": "RGB",
    }
    for name, mode in kinds.items():
        grey.convert(mode).save(folder / name, quality=100, lossless=True)
    Image.fromarray(np.asarray(grey, dtype=np.uint16) * 257).save(folder / "16.png")
    for stray in (
        folder / ".DS_Store",
        folder / "._l.PNG",
        folder.parent / ".DS_Store",
        folder / "Thumbs.db",
    ):
        stray.write_bytes(b"\0\5\26\7")
    images = load_data(folder.parent).read(torch.arange(7))
    assert torch.allclose(images, torch.tensor(np.asarray(grey) / 255).float(), atol=1.1 / 255)


@pytest.mark.parametrize(
    "keys", [("X_test", "y_test"), ("image", "label"), ("data", "targets"), ("arr_0", "arr_1")]
)
def test_the_usual_key_names(keys, tmp_path):
    np.savez(
        tmp_path / "a.npz",
        **dict(zip(keys, (np.zeros((2, 4, 4, 3), np.uint8), [[1], [0]]), strict=True)),
    )
    assert load_data(tmp_path / "a.npz").labels.tolist() == [1, 0]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_csv_and_a_spec_as_windows_saves_them(cli, encoding):
    Image.new("RGB", (32, 32)).save("é 1.jfif", "JPEG")
    Path("labels.csv").write_bytes("sep=;\r\nFile;Label\r\né 1.jfif;3\r\n;\r\n".encode(encoding))
    Path("spec.toml").write_bytes('data = "labels.csv"\r\ndefense = "none"\r\n'.encode(encoding))
    assert cli("run", "spec.toml", "--attack", "null", "--out", "out")[0] == 0
    assert [(i.file, i.label) for i in robeval.load_report("out").images] == [("é 1.jfif", 3)]


class Payload:
    def __reduce__(self):
        return os.mkdir, ("ran",)


MODELS = """
import torch

class Model(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x.flatten(1)[:, :10])

def nan():
    return Model(lambda z: z * torch.nan)

def one_row():
    return Model(lambda z: z[:1])
"""


@pytest.fixture
def files(cli):
    np.savez("pickled.npz", images=np.array([Payload()]), labels=[0])
    Path("plain pickle.npz").write_bytes(pickle.dumps(Payload()))
    torch.save(Payload(), "pickled.pt")
    np.savez("whole.npz", images=np.zeros((9, 3, 8, 8)), labels=[0] * 9)
    Path("cut.npz").write_bytes(Path("whole.npz").read_bytes()[:999])
    torch.save({"weight": torch.zeros(999)}, "cut.pt")
    os.truncate("cut.pt", 999)
    np.savez("wide.npz", images=np.zeros((1, 1, 1, 5000), np.uint8), labels=[0])
    for name in ("cut", "wide", "script"):
        Path(name, "0").mkdir(parents=True)
    Image.effect_noise((32, 32), 50).save("cut/0/a.png")
    os.truncate("cut/0/a.png", 200)
    Image.new("L", (5000, 1)).save("wide/0/a.png")
    Image.new("L", (8, 8)).save("script/0/a.png", "EPS")
    Path("large.toml").touch()
    os.truncate("large.toml", 2**21)
    Path("empty.toml").write_text("\n")
    Path("typo.toml").write_text("selection_drws = 3")
    Path("ansi.toml").write_text('data = "é"', encoding="cp1252")
    Path("models.py").write_text(MODELS)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("--data|pickled.npz", "Cannot read"),
        ("--data|plain pickle.npz", "Cannot read"),
        ("--set|sr.model=spandrel:pickled.pt", "runs no pickled code"),
        ("--data|script", "Cannot read the image"),
        ("--data|cut.npz", "Cannot read 'cut.npz'"),
        ("--data|cut", "truncated"),
        ("--set|sr.model=spandrel:cut.pt", "Download it again"),
        ("--data|wide.npz", "limit of 4096"),
        ("--data|wide", "limit of 4096"),
        ("--image-size|99999", "4096"),
        ("--set|diffusion.size=99999", "4096"),
        ("--set|diffusion.repeats=99999", "10000"),
        ("--draws|99999", "10000"),
        ("--set|attack.draws=99999", "10000"),
        ("--workers|9999", "1024"),
        ("large.toml", "limit of 1 MiB"),
        ("empty.toml", "is empty"),
        ("--defense|empty.toml", "is empty"),
        ("typo.toml", "Did you mean 'selection_draws'"),
        ("ansi.toml", "UTF-8"),
        ("--attack|foolbox:L2PGD", "an L2 attack"),
        ("--shard|3/2", "like 2/8"),
        ("--extra|8bit", "'8-bit'"),
        ("--set|attack.target=10", "0 to 9"),
        ("--classifier|models.py:nan", "gave NaN"),
        ("--classifier|models.py:one_row|--defense|none", "a row for each image"),
    ],
)
def test_it_gets_one_line_that_names_the_cause_and_runs_no_code(cli, files, arguments, cause):
    status, _, err = cli("run", *arguments.split("|"))
    assert (status, err.count("\n")) == (2, 1)
    assert cause in err
    assert not (Path("ran").exists() or Path("robeval-runs").exists())


def test_an_archive_is_measured_by_what_it_unpacks_to(tmp_path, monkeypatch):
    np.savez_compressed(
        file := tmp_path / "a.npz", images=np.zeros((99, 3, 32, 32)), labels=[0] * 99
    )
    assert file.stat().st_size < 2**20 < sum(m.file_size for m in zipfile.ZipFile(file).infolist())
    monkeypatch.setitem(limits.MOST_BYTES, "arrays", 2**20)
    with pytest.raises(robeval.InputError, match="past the limit"):
        load_data(file)


def test_a_dry_run_predicts_the_calls_of_a_fixed_attack(cli):
    command = ("run", "-n", 2, "--attack", "pgd-eot", "--set", "diffusion.t=3", "--out", "out")
    command += ("--set", "attack.steps=2", "--set", "attack.draws=3")
    out = cli(*command, "--dry-run")[1]
    assert not Path("out").exists()
    cli(*command)
    cost = robeval.load_report("out").attacks[0].cost
    for stage, calls in cost.forward_calls.items():
        assert f"{stage} {calls} + {cost.backward_calls[stage]} backward" in out
    assert "GB of memory" in out


def test_a_row_count_that_goes_wrong_only_in_a_batch_is_refused():
    classifier = toys.Function(lambda x: x.flatten(1)[:5, :2])
    with pytest.raises(robeval.InputError, match="a row for each image"):
        toys.evaluate(classifier, (toys.images(9), [0] * 9), attacks="null")
