"""verify, compare, export, the leaderboard and the pages, on a few stored runs."""

import csv
import html
import io
import json
import re
import shutil
from pathlib import Path

import pytest
import torch
import toys
from playwright.sync_api import sync_playwright
from safetensors.torch import load_file, save_file
from toys import evaluate

import robeval
from robeval.evaluation.verdict import Scores, combined
from robeval.reports.robustbench import Credits, model_info

NAMES = ["<script>alert(1)</script>", "=1+1", "a_b & 50%"]
THREAT = robeval.Linf(1 / 255)
LISTED = {
    "link": "javascript:alert(1)",
    "name": "A Listed Model",
    "authors": "",
    "additional_data": False,
    "number_forward_passes": 1,
    "dataset": "cifar10",
    "venue": "",
    "architecture": "WideResNet-28-10",
    "eps": "8/255",
    "clean_acc": "88.61",
    "reported": "61.04",
    "autoattack_acc": "61.04",
}


def models(sigma, name=None):
    classifier = toys.linear_classifier()
    defense = robeval.Defense(Noisy(sigma=sigma), name=name)
    return {"classifier": classifier, "data": toys.labelled(classifier, 60), "defense": defense}


class Noisy(robeval.Stage):
    sigma: float

    def transform(self, images, noise):
        return images + self.sigma * noise.normal(images)


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    root, weak = tmp_path_factory.mktemp("runs"), robeval.PGD(steps=1, name=NAMES[0])
    strong = robeval.PGD(steps=4)
    for folder, sigma, name, options in (
        ("a", 0.01, NAMES[0], {"attacks": [strong, weak]}),
        ("b", 1, NAMES[1], {"attacks": strong}),
        ("b again", 1, NAMES[1], {"attacks": weak, "seed": 1}),
        ("blind", 0.02, NAMES[2], {"attacks": "pgd-blind"}),
        ("other threat", 0.01, NAMES[2], {"attacks": strong, "threat": robeval.L2(0.1)}),
    ):
        evaluate(**models(sigma, name), **{"threat": THREAT} | options, out=root / folder)
    return root


@pytest.fixture
def site(runs, cli):
    Path("Linf").mkdir()
    Path("Linf/Listed.json").write_text(json.dumps(LISTED | {"external": "60.50"}))
    assert "5 entries" in cli("leaderboard", runs, "Linf", "--out", "site")[1]
    return Path("site/index.html").resolve()


def test_verify_passes_a_sound_run_and_finds_tampering(runs, tmp_path):
    folder = shutil.copytree(runs / "a", tmp_path / "a")
    result = robeval.verify(folder, **models(0.01))
    assert result.passed
    assert result.fresh != result.stored
    stored = load_file(folder / "adversarial.safetensors")
    stored["images"] = models(0.01)["data"][0]
    save_file(stored, folder / "adversarial.safetensors")
    assert not robeval.verify(folder, **models(0.01)).agrees
    stored["images"][7, 0, 0, 0] += 1.01 / 255
    save_file(stored, folder / "adversarial.safetensors")
    assert robeval.verify(folder, **models(0.01)).outside == [7]
    with pytest.raises(robeval.InputError, match=r"sigma was 0\.01, and is now 0\.02"):
        robeval.verify(folder, **models(0.02))


def test_the_verify_command_loads_what_the_run_names(cli):
    cli("run", "-n", 2, "--set", "diffusion.t=3", "--set", "attack.steps=1", "--out", "out")
    assert cli("verify", "out", "--draws", 6)[0] == 0
    stored = load_file("out/adversarial.safetensors")
    save_file(stored | {"images": 1 - stored["images"]}, "out/adversarial.safetensors")
    status, out, _ = cli("verify", "out")
    assert (status, "2 images lie outside" in out) == (1, True)


def test_compare_pairs_the_images_and_says_it_in_words(runs, cli):
    a, b = (robeval.load_report(runs / name) for name in ("a", "other threat"))
    comparison = robeval.compare(runs / "a", runs / "other threat")
    assert (comparison.robust.first, comparison.robust.second) == pytest.approx(
        (a.robust.accuracy, b.robust.accuracy)
    )
    assert 0 < comparison.robust.interval[0] < a.robust.accuracy - b.robust.accuracy
    assert "threats differ" in comparison.conclusion()
    out = cli("compare", runs / "b", runs / "b again")[1]
    assert "no evidence that" in out
    assert "seed: 0 against 1" in out


def test_compare_pairs_each_shared_attack(cli):
    common = ("run", "--defense", "none", "--set", "attack.steps=3", "--attack", "pgd-eot")
    cli(*common, "--attack", "null", "--attack", "apgd", "-n", 6, "--out", "strong")
    other = ("--attack", "null", "--attack", "apgd", "--set", "apgd.steps=1")
    cli(*common, *other, "-n", 8, "--eps", 0, "--out", "weak")
    attacks, strong = robeval.compare("strong", "weak").attacks, robeval.load_report("strong")
    assert list(attacks) == ["pgd-eot", "null"]
    assert attacks["pgd-eot"].first == strong.attacks[0].robust.accuracy < strong.clean.accuracy
    assert attacks["pgd-eot"].second == attacks["null"].first == strong.clean.accuracy
    assert f"  null     {attacks['null']}" in cli("compare", "strong", "weak")[1]


def test_entries_of_one_name_show_what_tells_them_apart(cli):
    for seed in (0, 1):
        torch.manual_seed(seed)
        defense = robeval.Defense(torch.nn.Conv2d(3, 3, 1), name="mixer")
        evaluate(**models(0) | {"defense": defense}, attacks=["null"], out=f"runs/{seed}")
    cli("leaderboard", "runs", "--no-pages", "--out", "site")
    page = Path("site/index.html").read_text("utf-8")
    assert len(set(re.findall(r"\.model=Conv2d \(\w{6}\)", page))) == 2


def test_a_leaderboard_without_pages_holds_no_image(runs, cli):
    assert cli("leaderboard", runs / "a", "--no-pages", "--out", "bare")[0] == 0
    (page,) = Path("bare").rglob("*.html")
    assert not any(text in page.read_text("utf-8") for text in ("data:image", "runs/"))
    cli("leaderboard", runs / "a", "--out", "bare")
    status, _, err = cli("leaderboard", runs / "a", "--no-pages", "--out", "bare")
    assert (status, "may hold pages" in err) == (2, True)


def test_names_stay_text_in_tables(runs, cli):
    folders = [runs / name for name in ("a", "b", "blind")]
    rows = list(csv.DictReader(io.StringIO(cli("export", *folders, "--format", "csv")[1])))
    assert [row["Defense"] for row in rows[-3:]] == [NAMES[0], "'=1+1", NAMES[2]]
    assert float(rows[-1]["Robust (%)"]) == pytest.approx(
        100 * robeval.load_report(folders[2]).robust.accuracy, 1e-5
    )
    cli("export", *folders, "--out", "table.tex")
    latex = Path("table.tex").read_text(encoding="utf-8")
    assert r"a\_b \& 50\%" in latex
    assert r"\textless{}script\textgreater{}" in latex
    assert latex.isascii()
    assert r"\<script\>" in cli("export", *folders)[1]
    assert "already exists" in cli("export", *folders, "--out", "table.tex")[2]


def test_the_robustbench_file_has_its_fields_and_claims_no_eligibility(runs, cli):
    cli("export", runs / "a", "--out", "Mine.json", "--authors", "A. Team")
    info = json.loads(Path("Mine.json").read_text())
    assert {key: type(info[key]) for key in LISTED} == {
        key: type(value) for key, value in LISTED.items()
    }
    assert info["autoattack_acc"] == f"{100 * robeval.load_report(runs / 'a').robust.accuracy:.2f}"
    assert "not an eligible entry" in info["footnote"]
    assert "other attacks than AutoAttack" in info["footnote"]
    assert cli("leaderboard", "Mine.json")[0] == 0


@pytest.mark.parametrize(("knowledge", "standard"), [("white-box", True), ("blind", False)])
def test_only_an_adaptive_autoattack_counts_as_the_standard_one(runs, knowledge, standard):
    report = robeval.load_report(runs / "a")
    report.spec["attacks"][0] = robeval.load_attack("autoattack-standard").identity()
    report.attacks[0].knowledge = knowledge
    assert ("other attacks" not in model_info(report, Credits())["footnote"]) == standard


def test_runs_of_one_defense_merge_by_selection_draws(runs, site):
    units = [
        load_file(file)
        for name in ("b", "b again")
        for file in sorted((runs / name).glob("units/[ac][tl]*/*"))
    ]
    predictions = combined(
        [Scores(*(unit[key] for key in Scores._fields)) for unit in units]
    ).predictions
    expected = (predictions == units[1]["labels"][:, None]).double().mean().item()
    assert f'data-value="{expected}"' in site.read_text(encoding="utf-8")


def test_a_site_is_rebuilt_but_other_pages_are_left_alone(runs, site, cli):
    assert cli("leaderboard", runs / "a", "--out", "site")[0] == 0
    site.write_text("mine")
    assert cli("leaderboard", runs / "a", "--out", "site")[0] == 2
    assert site.read_text() == "mine"


def test_a_report_shows_itself_in_a_notebook(runs):
    report = robeval.load_report(runs / "a")
    assert f"{report.robust.accuracy:.1%}" in html.unescape(report._repr_html_())
    assert "<script>" not in html.unescape(report._repr_html_())
    assert report == robeval.Report.model_validate_json((runs / "a/report.json").read_text("utf-8"))


def test_the_examples_are_those_of_the_first_verdict_draw(runs):
    report, own = robeval.load_report(runs / "b"), models(1)
    for example in report._examples:
        (purified,) = example.stages.values()
        assert example.prediction == f"class {int(own['classifier'](purified[None]).argmax())}"
        assert torch.equal(example.clean, own["data"][0][example.id])


@pytest.fixture(scope="module")
def browser():
    if not (program := shutil.which("chromium")):
        pytest.skip("There is no chromium on the PATH.")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program)


@pytest.fixture
def page(browser):
    page, faults = browser.new_page(viewport={"width": 380, "height": 800}, offline=True), []
    page.on("console", lambda message: faults.append(message.text))
    page.on("pageerror", faults.append)
    page.on("dialog", lambda dialog: faults.append(dialog.message) or dialog.dismiss())
    page.on(
        "request",
        lambda r: r.url.startswith("data:") or r.is_navigation_request() or faults.append(r.url),
    )
    yield page
    assert page.evaluate("document.documentElement.scrollWidth") <= 380
    assert faults == []


def test_the_report_in_a_browser(runs, page):
    page.goto((runs / "a/report.html").as_uri())
    assert page.inner_text("h1") == NAMES[0]
    assert page.inner_text(".lead b") == f"{robeval.load_report(runs / 'a').robust.accuracy:.1%}"
    assert NAMES[0] in page.text_content("svg")
    assert page.evaluate("[...document.images].map(image => image.naturalWidth)") == [8] * 24
    light = page.evaluate("getComputedStyle(document.body).backgroundColor")
    page.emulate_media(color_scheme="dark")
    assert page.evaluate("getComputedStyle(document.body).backgroundColor") != light


def test_the_leaderboard_in_a_browser(site, page):
    page.goto(site.as_uri())
    board = page.locator(".board").first

    def column(number):
        return board.locator(f"tbody tr:visible > :nth-child({number})").all_inner_texts()

    assert page.locator(".board").count() == 3
    assert column(1) == ["1", "2", "\N{EN DASH}"]
    assert {text.split("\n")[0] for text in column(2)} == set(NAMES)
    assert "adaptive-attack" in column(2)[2]
    assert "60.5%" in page.locator(".board").last.inner_text()
    assert not page.locator("a[href^=javascript]").count()
    for descending in (False, True):
        board.get_by_role("button", name="Clean").click()
        assert column(6) == sorted(column(6), key=lambda text: float(text[:-1]), reverse=descending)
    page.fill("input", "1+1")
    assert (len(column(1)), page.locator(".board:visible").count()) == (1, 1)
    board.get_by_role("link", name="run 2").click()
    assert page.inner_text("h1") == NAMES[1]


def test_modules_that_differ_only_in_an_attribute_are_not_merged(cli):
    classifier = toys.linear_classifier()
    for sigma in (0.01, 0.6):
        options = {"defense": toys.noisy(sigma), "attacks": "null", "threat": robeval.L2(0.1)}
        evaluate(classifier, toys.labelled(classifier, 4), out=f"runs/{sigma}", **options)
    assert "give other outputs" in cli("compare", "runs/0.01", "runs/0.6")[1]
    cli("export", "runs/0.6", "--out", "runs/exported.json")
    assert "3 entries" in cli("leaderboard", "runs")[1]
    assert "L∞" not in Path("leaderboard/index.html").read_text(encoding="utf-8")
