"""The manual's Python and TOML examples run."""

import re
import tomllib
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)


@pytest.mark.parametrize("page", [p for p in PAGES if blocks(p, "python")], ids=lambda p: p.name)
def test_python_examples(page, capsys):
    exec("\n".join(blocks(page, "python")), {})
    assert capsys.readouterr().out


@pytest.mark.parametrize("text", [text for page in PAGES for text in blocks(page, "toml")])
def test_toml_examples(text, cli):
    Path("example.toml").write_text(text, encoding="utf-8")
    option = [] if "defense" in tomllib.loads(text) else ["--defense"]
    assert cli("run", *option, "example.toml", "--dry-run")[0] == 0


def test_links_lead_somewhere():
    for page in PAGES:
        for target, anchor in re.findall(r"\]\(([\w./-]+)#?([\w-]*)\)", page.read_text("utf-8")):
            headings = re.findall(r"^#+ (.*)", (page.parent / target).read_text("utf-8"), re.M)
            assert not anchor or anchor in [title.lower().replace(" ", "-") for title in headings]
