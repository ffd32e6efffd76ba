"""Run folders that releases wrote open whole, and what is written follows its schema."""

import json
import shlex
import shutil
import sys
from pathlib import Path

import jsonschema
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file

import robeval
from robeval.cli import app
from robeval.evaluation.report import FORMAT
from robeval.runs.spec import RunSpec

STORED = Path(__file__).with_name("stored")
SCHEMAS = Path(robeval.__file__).parent / "runs/schemas"
MODELS = ("--defense", "noisy.toml", "--classifier", "toy.py:classifier", "--data", "data.npz")
ATTACKS = ("--attack", "pgd-coarse", "--attack", "pgd-blind", "--attack", "null")
every_format = pytest.mark.parametrize("folder", [f"format-{k + 1}" for k in range(FORMAT)])


@pytest.fixture(autouse=True)
def copies(cli):
    shutil.copytree(STORED, ".", dirs_exist_ok=True)


def read(*parts):
    return json.loads(Path(*parts).read_text())


def assert_holds(new, old, key=""):
    if isinstance(old, dict):
        for name in old:
            assert_holds(new[name], old[name], f"{key}.{name}")
    elif isinstance(old, list):
        for pair in zip(new, old, strict=True):
            assert_holds(*pair, key)
    else:
        assert new == (pytest.approx(old) if isinstance(old, float) else old), key


@every_format
def test_a_stored_run_opens_whole_without_importing_what_it_names(folder, cli):
    old = read(folder, "report.json")
    Path("toy.py").write_text("raise SystemExit('imported')")
    new, modules = robeval.load_report(folder).model_dump(mode="json"), set(sys.modules)
    checks = {check["name"]: check["passed"] for check in new["diagnostics"]}
    assert all(checks[check["name"]] == check["passed"] for check in old.pop("diagnostics"))
    assert_holds(new, old | {"format": FORMAT})
    for command in (
        ("report", "--html", "page.html"),
        ("export",),
        ("leaderboard",),
        ("compare", folder),
    ):
        assert cli(*command, folder)[0] == 0
    assert not [name for name in sys.modules.keys() - modules if name.startswith("_robeval_")]
    assert Path(folder, "run.json").read_bytes() == (STORED / folder / "run.json").read_bytes()


@every_format
def test_a_stored_run_is_verified_resumed_and_grown(folder, cli):
    assert cli("verify", folder, "--defense", "noisy.toml")[0] == 0
    Path(folder, "units/attack-2/000001.safetensors").unlink()
    command = ("run", *MODELS, *ATTACKS, "--clean-n", 6, "--out", folder)
    assert cli(*command)[0] == 0
    assert read(folder, "report.json")["images"] == read(STORED, folder, "report.json")["images"]
    new, old = (load_file(root / folder / "adversarial.safetensors") for root in (Path(), STORED))
    assert all(torch.allclose(new[key], old[key]) for key in old)
    assert cli(*command, "--attack", "square", "--set", "square.steps=3")[0] == 0
    assert len(read(folder, "report.json")["attacks"]) == 4


def test_a_newer_format_is_refused(cli):
    Path("format-1/run.json").write_text(json.dumps({"format": FORMAT + 1}))
    for command in (("report",), ("export",), ("leaderboard",), ("verify",), ("run", "--out")):
        status, _, err = cli(*command, "format-1")
        assert (status, "from a newer robeval" in err) == (2, True)


@pytest.mark.parametrize(
    "command", [("run", "--extra", "8-bit", "--set", "attack.steps=2"), ("certify", "--draws", 9)]
)
def test_the_files_follow_their_schemas(cli, command):
    cli(*command, *MODELS, "--out", "out")
    for name in ("run", "report"):
        schema, written = read(SCHEMAS, f"{name}.schema.json"), read("out", f"{name}.json")
        jsonschema.validate(written, schema)
        known = [
            model.get("properties", {}).keys() for model in (schema, *schema["$defs"].values())
        ]
        assert written.keys() in known, "Run scripts/write_schemas.py."
        with pytest.raises(jsonschema.ValidationError):
            jsonschema.validate(written | {"plan": 3}, schema)


text = st.text(st.characters(exclude_categories=["Cs", "Cc"]), min_size=1)
values = st.one_of(
    text, st.integers(-99, 99), st.floats(-9, 9), st.booleans(), st.lists(st.integers(0, 9))
)
specs = st.fixed_dictionaries(
    {},
    optional={
        "defense": text,
        "attacks": st.lists(text, min_size=1, max_size=3),
        "eps": st.sampled_from(["8/255", "8 / 255", "0.031"]),
        "n": st.integers(1, 9999),
        "seed": st.integers(-9, 2**40),
        "extra": st.lists(st.sampled_from(["8-bit", "known-noise"]), max_size=2),
        "thorough": st.booleans(),
        "fallback": st.booleans(),
        "set": st.dictionaries(
            st.from_regex(r"[a-z]+\.[a-z_]+", fullmatch=True), values, max_size=3
        ),
    },
)


@settings(derandomize=True, deadline=None, max_examples=60)
@given(specs)
def test_a_spec_survives_its_record_and_its_command(fields):
    spec, parsed = RunSpec(**fields), []
    assert RunSpec(**json.loads(json.dumps(spec.request()))) == spec
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("robeval.cli.jobs.carry_out", lambda spec, _: parsed.append(spec))
        app(shlex.split(spec.command())[1:], standalone_mode=False)
    assert parsed == [spec]
