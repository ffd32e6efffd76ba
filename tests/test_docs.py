"""Every snippet of the README and the manual runs."""

import inspect
import re
import shlex
import tomllib
from pathlib import Path

import pytest
import torch

import robeval
from robeval.attacks.attack import ATTACKS
from robeval.data import cifar10, references
from robeval.integrations import art

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
WALK = ROOT / "docs/getting-started.md"
SNIPPETS = [page for page in PAGES if page != WALK]
# .ci/run runs the first three, and test_cli.py the default run.
RUN_ELSEWHERE = {"pip install .", 'pip install ".[test]"', "python -m pytest", "robeval run"}


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)


def having(language):
    pages = [page for page in SNIPPETS if blocks(page, language)]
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


@pytest.mark.parametrize("text", [text for page in SNIPPETS for text in blocks(page, "toml")])
def test_toml_examples(text, cli):
    Path("example.toml").write_text(text, encoding="utf-8")
    keys = tomllib.loads(text)
    option = [] if "defense" in keys else ["--attack" if "type" in keys else "--defense"]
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


def test_getting_started(run_pytest, cli, pytester, monkeypatch):
    monkeypatch.chdir(pytester.path)
    monkeypatch.setattr("robeval.attacks.ladder.DEFAULT_BUDGET", 200)
    for text in blocks(WALK, "python") + blocks(WALK, "toml"):
        Path(text.split()[1]).write_text(text)
    for program, *words in map(shlex.split, "".join(blocks(WALK, "bash")).splitlines()):
        if program == "pytest":
            run_pytest(*words).assert_outcomes(passed=1)
        else:
            status, _, err = cli(*words, *["--set", "attack.steps=2"] * (words[0] == "run"))
            assert status == 0, err
    assert "blur & pocket" in Path("table.tex").read_text()


def test_the_api_reference_has_every_name_and_its_parameters():
    text = (ROOT / "docs/api.md").read_text("utf-8")
    public = {name: getattr(robeval, name) for name in robeval.__all__}
    public |= {name: value for name, value in vars(art).items() if name.startswith("as_")}
    for name, value in public.items():
        assert re.search(rf"`{name}[`(]", text), name
        if (call := re.search(rf"`{name}\((.*?)\)`", text)) and call[1] != "**settings":
            shown = re.findall(r"(?:^|, )\**(\w+)", call[1])
            real = list(inspect.signature(value).parameters)
            assert shown == (real[: len(shown)] if call[1].endswith("...") else real), name


def test_links_lead_somewhere():
    for page in [*PAGES, ROOT / "CONTRIBUTING.md"]:
        for target, anchor in re.findall(r"\]\(([\w./-]+)#?([\w-]*)\)", page.read_text("utf-8")):
            text = (page.parent / target).read_bytes().decode(errors="replace")
            headings = re.findall(r"^#+ (.*)", text, re.M)
            slugs = [re.sub(r"[^\w-]", "", title.lower().replace(" ", "-")) for title in headings]
            assert not anchor or anchor in slugs
