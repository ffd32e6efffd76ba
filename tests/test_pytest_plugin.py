import shutil
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest
import torch
import toys

import robeval

ROOT = Path(__file__).parents[1]
CHECKS = """
import os, robeval, toys

def test_it(robustness):
    classifier = toys.linear_classifier()
    data = toys.labelled(classifier, 60)
    defense = toys.Function(lambda x: x + 0.02 * toys.torch.randn_like(x) + {shift})
    options = dict(threat=robeval.Linf({eps}), attacks=robeval.PGD(steps=4), seed={seed})
    result = robustness(classifier, data, defense={defense}, **options)
    result.{check}
"""


@pytest.fixture
def run(pytester, run_pytest):
    def run(check=None, *options, shift=0, eps=0.002, seed=0, defense="defense"):
        if check:
            pytester.makepyfile(test_it=CHECKS.format(**locals()))
        sys.modules.pop("test_it", None)
        return run_pytest(*options)

    return run


def test_an_unrelated_run_imports_no_torch(pytester, monkeypatch, plugin_options):
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    pytester.makepyfile(
        "from sys import modules as m\ndef test(): assert 'robeval' in m and 'torch' not in m"
    )
    pytester.runpytest_subprocess(*plugin_options).assert_outcomes(passed=1)


def test_the_example_project(run, pytester):
    shutil.copytree(ROOT / "examples/guarded_project", pytester.path, dirs_exist_ok=True)
    run(None, "--robeval-update", "-k", "worse").assert_outcomes(passed=1)
    result = run(None, "--junitxml=out.xml")
    result.assert_outcomes(passed=3)
    result.stdout.fnmatch_lines(["*= robeval =*", "*fair_price: clean *%, robust *"])
    found = {p.get("name"): p.get("value") for p in ElementTree.parse("out.xml").iter("property")}
    assert float(found["robeval.robust_low"]) < float(found["robeval.robust"])
    assert Path(found["robeval.report"]).exists()


@pytest.mark.parametrize(
    ("check", "options", "said"),
    [
        ("assert_accuracy(0.95)", {}, "*Images that flipped: * (100% to *"),
        ("assert_accuracy(result.report.robust.accuracy, lower_end=True)", {}, "*The lower end*"),
        ("assert_cost(calls=15)", {}, "*took 16 network calls an image*"),
        (
            "assert_gradients_not_masked()",
            {"defense": "robeval.Defense(toys.Function(toys.torch.Tensor.detach))", "eps": 0.3},
            "*is missing*",
        ),
    ],
)
def test_a_failure_says_why_and_where_the_report_is(run, check, options, said):
    result = run(check, **options)
    result.assert_outcomes(failed=1)
    result.stdout.fnmatch_lines([said, "Report: *report.html"])


def test_a_regression_is_caught_on_the_stored_images_and_noise_is_not_one(run):
    check = "assert_no_regression('baselines/it.safetensors')"
    run(check).stdout.fnmatch_lines(["*does not exist*--robeval-update*"])
    run(check, "--robeval-update").assert_outcomes(passed=1)
    for seed in (1, 2):
        run(check, seed=seed).assert_outcomes(passed=1)
    worse = run(check, shift="toys.torch.randn_like(x)")
    worse.stdout.fnmatch_lines(["On the baseline's own images, robust accuracy fell*"])
    run(check, eps=0.003).stdout.fnmatch_lines(["*threat.eps was 0.002*"])


private = torch.Generator()


@pytest.mark.parametrize(
    ("function", "said"),
    [
        (lambda x: x - x.mean(), "other images of its batch"),
        (lambda x: x + torch.rand(x.shape, generator=private), "same noise"),
        (lambda x: x + x.detach() ** 2, "finite differences"),
        (lambda x: x.round(), "is zero"),
        (lambda x: x[:1], "one finite image for each"),
    ],
)
def test_the_stage_contract_names_the_fault(function, said):
    robeval.check_stage(robeval.Defense(toys.noisy(), toys.sde(3)), toys.images())
    with pytest.raises(AssertionError, match=said):
        robeval.check_stage(toys.Function(function), toys.images())
