"""The catalogs and weights are found from a wheel, an editable install and the checkout."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import lazy_loader
import pytest

ROOT = Path(__file__).parents[1]
SHIPPED = ("robeval", "attacks", "defenses")
LOOK = """
import importlib.util, site, sys
site.addsitedir(sys.argv[1])
import robeval
from robeval.runs.catalog import entries
assert robeval.__file__.startswith(sys.argv[2]), robeval.__file__
print(len(entries("attack")), len(entries("defense")), importlib.util.find_spec("attacks"))
"""


def files(folder):
    return {p.relative_to(folder) for p in folder.rglob("*.*") if p.suffix != ".pyc"}


@pytest.fixture
def checkout(tmp_path):
    copy = tmp_path / "checkout"
    for name in SHIPPED:
        shutil.copytree(ROOT / name, copy / name)
    for name in ("setup.cfg", "pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, copy)
    return copy


def install(target, *arguments):
    pip = [sys.executable, "-m", "pip", "install", "--no-deps", "--no-build-isolation"]
    subprocess.run([*pip, "--no-index", "--target", target, *arguments], check=True)
    # All that `import robeval` needs.
    shutil.copytree(Path(lazy_loader.__file__).parent, target / "lazy_loader")


def look(target, expected_home, cwd):
    # -S keeps any other installed copy out of sight.
    command = [sys.executable, "-S", "-c", LOOK, target, expected_home]
    environment = {key: value for key, value in os.environ.items() if key != "PYTHONPATH"}
    attacks, defenses, stray = subprocess.check_output(
        command, cwd=cwd, env=environment, text=True
    ).split(maxsplit=2)
    assert int(attacks) == len(files(ROOT / "attacks"))
    assert int(defenses) == len(files(ROOT / "defenses"))
    return stray.strip()


def test_a_wheel_holds_everything_and_only_one_package(checkout, tmp_path):
    target = tmp_path / "site"
    install(target, checkout)
    assert files(ROOT / "robeval") <= files(target / "robeval")
    assert look(target, target, cwd=tmp_path) == "None"
    look(target, checkout, cwd=checkout)


def test_an_editable_install(checkout, tmp_path):
    install(tmp_path / "site", "--editable", checkout)
    assert look(tmp_path / "site", checkout, cwd=tmp_path) == "None"
