"""Every snippet of the README and the manual runs."""

import re
import shlex
import tomllib
from pathlib import Path

import pytest
import torch

from robeval.attacks.attack import ATTACKS
from robeval.data import cifar10, references

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
# .ci/run runs the first three, and test_cli.py the default run.
RUN_ELSEWHERE = {"pip install .", 'pip install ".[test]"', "python -m pytest", "robeval run"}


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)


def having(language):
    pages = [page for page in PAGES if blocks(page, language)]
    return pytest.mark.parametrize("page", pages, ids=lambda page: page.name)


def test_no_snippet_is_in_another_language():
    for page in PAGES:
        fences = re.findall(r"^```(\w*)$", page.read_text("utf-8"), re.M)
        assert set(fences[::2]) <= {"python", "toml", "bash", "text"}


@having("python")
def test_python_examples(page, capsys, monkeypatch, run_pytest, pytester):
    monkeypatch.setattr(ATTACKS, "factories", dict(ATTACKS.factories))
    exec("\n".join(blocks(page, "python")), {})
    assert capsys.readouterr().out
    for test in (text for text in blocks(page, "python") if text.startswith("def test_")):
        pytester.makepyfile(test_snippet=f"import robeval\n{test}")
        run_pytest().assert_outcomes(passed=1)


@pytest.mark.parametrize("text", [text for page in PAGES for text in blocks(page, "toml")])
def test_toml_examples(text, cli):
    Path("example.toml").write_text(text, encoding="utf-8")
    option = [] if "defense" in tomllib.loads(text) else ["--defense"]
    assert cli("run", *option, "example.toml", "--dry-run")[0] == 0


@having("bash")
def test_commands(page, cli, monkeypatch):
    """Attacks are cut short, downloads are stood in for, and clusters get only a dry run."""
    Path("models.py").write_text(
        "import robeval\ndef resnet56(): return robeval.load_classifier('pocket')"
    )
    many = cifar10.sample().read(torch.arange(40) % 20), [0] * 40
    monkeypatch.setitem(references.NAMED, "cifar10", lambda: references.load_data(many))
    lines = "".join(blocks(page, "bash")).replace(" && ", "\n").splitlines()
    for line in (line for line in lines if line not in RUN_ELSEWHERE):
        program, command, *options = shlex.split(line)
        if command in ("run", "sweep", "inspect"):
            options = ["--set", "diffusion.t=2", "--set", "diffusion.model=pocket", *options]
            options += ["--set", "attack.steps=1", *["--dry-run"] * ("--workers" in options)]
        status, _, err = cli(command, *options)
        assert (program, status) == ("robeval", 0), err


def test_links_lead_somewhere():
    for page in PAGES:
        for target, anchor in re.findall(r"\]\(([\w./-]+)#?([\w-]*)\)", page.read_text("utf-8")):
            text = (page.parent / target).read_bytes().decode(errors="replace")
            headings = re.findall(r"^#+ (.*)", text, re.M)
            slugs = [re.sub(r"[^\w-]", "", title.lower().replace(" ", "-")) for title in headings]
            assert not anchor or anchor in slugs
