"""Runs that are stopped, grown, damaged, shared or short of memory lose nothing."""

import errno
import json
import multiprocessing
import os
import random
import shutil
import signal
import time
from functools import partial
from pathlib import Path

import long_run
import numpy as np
import pytest
import torch
import toys
from long_run import outcome
from toys import evaluate

import robeval
from robeval.runs.worker import Worker

# Forked from a process that has imported torch, since each start would take seconds.
PROCESSES = multiprocessing.get_context("forkserver")
PROCESSES.set_forkserver_preload(["long_run"])


def started(*arguments):
    process = PROCESSES.Process(target=long_run.run, args=(Path.cwd(), *arguments))
    process.start()
    return process


def written(folder):
    return max((file.stat().st_mtime_ns for file in Path(folder).glob("units/*")), default=0)


def wait_for(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


def test_a_run_killed_at_20_random_moments_ends_as_the_unbroken_one(unbroken):
    generator, kills, finished = random.Random(0), 0, 0
    while kills < 20:
        folder = f"run-{finished}"
        before, process = written(folder), started("--out", folder, "--save-every", 0)
        wait_for(lambda b=before, f=folder, p=process: written(f) > b or not p.is_alive())
        process.join(generator.uniform(0, 0.6))
        if process.is_alive():
            os.kill(process.pid, generator.choice([signal.SIGKILL, signal.SIGTERM, signal.SIGINT]))
            process.join()
            kills += 1
        else:
            assert outcome(folder) == unbroken
            finished += 1
    started("--out", f"run-{finished}").join()
    assert outcome(f"run-{finished}") == unbroken
    assert not [*Path().rglob("*.journal"), *Path().rglob("*.partial")]


def test_a_stop_inside_a_unit_costs_one_iteration_or_one_batch(tmp_path):
    class Stop(BaseException):
        pass

    linear, calls, limit = toys.linear_classifier(), [], [10**6]

    def classify(x):
        if len(x) > 1:  # Not the probes.
            calls.append(len(x))
            if len(calls) > limit[0]:
                raise Stop
        return linear(x.cpu()).to(x.device)

    data, attack = toys.labelled(linear, 4), robeval.PGD(steps=9)
    options = {"defense": toys.sde(2), "attacks": attack, "save_every": 0}
    whole = evaluate(toys.Function(classify), data, **options)
    needed, limit[0], report, made = len(calls), 1, None, 0
    while report is None:
        calls.clear()
        try:
            report = evaluate(toys.Function(classify), data, out=tmp_path, **options)
        except Stop:
            calls.pop()
        made += len(calls)
        assert made <= needed
    assert report.images == whole.images
    assert report.attacks[0].cost.forward_calls == whole.attacks[0].cost.forward_calls


def test_two_processes_share_one_folder(unbroken):
    processes = [started("--out", "shared") for _ in range(2)]
    assert [process.join() or process.exitcode for process in processes] == [0, 0]
    assert outcome("shared") == unbroken


@pytest.mark.parametrize("shards", [("0/3", "1/3", "2/3"), ("2/2", "1/2")])
def test_shards_make_one_report(unbroken, cli, shards):
    for shard in shards[:-1]:
        assert "This shard is done" in cli(*long_run.COMMAND, "--out", "out", "--shard", shard)[1]
        status, out, _ = cli("report", "out")
        assert (status, "unfinished" in out, "Robust" in out) == (0, True, True)
        assert "unfinished" in cli("export", "out")[2]
    assert not Path("out/report.json").exists()
    assert "Robust" in cli(*long_run.COMMAND, "--out", "out", "--shard", shards[-1])[1]
    assert outcome("out") == unbroken


def test_two_workers_agree_with_one_even_if_one_dies(unbroken, cli, monkeypatch):
    Path("die once").touch()
    monkeypatch.setenv("DIE_IN_A_WORKER", "die once")
    status, _, err = cli(*long_run.COMMAND, "--out", "out", "--workers", 2)
    assert (status, err.count("A worker stopped")) == (0, 1)
    assert outcome("out") == unbroken


def test_a_full_disk_is_named_and_loses_nothing(unbroken, cli, monkeypatch):
    room = iter(range(9))

    def fsync(_):
        if next(room, None) is None:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", fsync)
        status, _, err = cli(*long_run.COMMAND, "--out", "out", "--save-every", 0)
    assert (status, "No space left" in err, list(Path().rglob("*.partial"))) == (2, True, [])
    assert "0 of 6 images" in cli("report", "out")[1]
    cli(*long_run.COMMAND, "--out", "out")
    assert outcome("out") == unbroken


def test_damaged_units_are_noticed_and_redone(unbroken, unbroken_folder, cli):
    shutil.copytree(unbroken_folder, "out")
    cut, flipped, empty = (
        Path(f"out/units/{row}/000001.safetensors") for row in ("clean", "attack-1", "attack-2")
    )
    cut.write_bytes(cut.read_bytes()[:-7])
    flipped.write_bytes((data := flipped.read_bytes())[:-9] + bytes([data[-9] ^ 1]) + data[-8:])
    empty.write_bytes(b"")
    assert "4 of 6 images" in cli("report", "out")[1]
    cli(*long_run.COMMAND, "--out", "out")
    assert outcome("out") == unbroken


@pytest.mark.parametrize("out", [("--out", "out"), ()], ids=["named", "default folder"])
def test_more_images_and_another_attack_reuse_what_is_done(unbroken, cli, monkeypatch, out):
    cli(*long_run.FIRST_ATTACK, "-n", 4, *out)
    done, attack = [], Worker.attack
    monkeypatch.setattr(
        Worker, "attack", lambda *given: done.append((given[1], given[3])) or attack(*given)
    )
    assert cli(*long_run.COMMAND, *out)[0] == 0
    assert sorted(done) == [("apgd", 0), ("apgd", 1), ("apgd", 2), ("ladder", 2)]
    assert unbroken in map(outcome, [file.parent for file in Path().rglob("report.json")])


def test_other_weights_images_or_fewer_images_are_refused(tmp_path):
    classifier, options = toys.linear_classifier(), {"attacks": "null", "out": tmp_path}
    x, labels = toys.labelled(classifier, 6)
    evaluate(classifier, (x, labels), n=4, **options)
    with pytest.raises(robeval.InputError, match="n was 4, and is now 3"):
        evaluate(classifier, (x, labels), n=3, **options)
    with pytest.raises(robeval.InputError, match="images or labels differ"):
        evaluate(classifier, (x.flip(3), labels), **options)
    classifier[1].bias.data += 1e-6
    with pytest.raises(robeval.InputError, match=r"classifier\.weights_sha256"):
        evaluate(classifier, (x, labels), **options)
    assert robeval.load_report(tmp_path).clean.n == 4


@pytest.mark.parametrize("attack", ["pgd-coarse", "torchattacks:PGD"])
def test_running_out_of_memory_shrinks_the_batch_and_is_recorded(tmp_path, attack):
    linear, room = toys.linear_classifier(), [4]

    def classify(x):
        if len(x) > room[0]:
            x.new_empty(2**50, dtype=torch.uint8)
        return linear.to(x.device)(x)

    options = {"defense": toys.sde(3), "attacks": attack, "threat": robeval.Linf(0.004)}
    data = toys.labelled(linear, 12)
    report = evaluate(toys.Function(classify), data, out=tmp_path, **options)
    assert report.images == evaluate(linear, data, **options).images or attack != "pgd-coarse"
    assert report.robust.accuracy < report.clean.accuracy
    stored = json.loads((tmp_path / "report.json").read_text())
    assert stored["later_plans"][-1]["memory_bytes"] < stored["plan"]["memory_bytes"]


def test_too_little_memory_for_one_image_is_said():
    def attack(model, images, labels, threat):
        raise torch.OutOfMemoryError

    classifier = toys.linear_classifier()
    with pytest.raises(robeval.InputError, match="one image at a time"):
        evaluate(classifier, toys.labelled(classifier, 2), attacks=attack)


def test_an_added_attack_that_fails_spoils_nothing(unbroken, cli):
    cli(*long_run.COMMAND, "--out", "out")
    broken = ("--attack", "torchattacks:PGD", "--set", "torchattacks:PGD.steps=ten")
    assert cli(*long_run.COMMAND, *broken, "--out", "out")[0] == 2
    assert "Robust" in cli("report", "out")[1]
    assert cli(*long_run.COMMAND, "--out", "out")[0] == 0
    assert outcome("out") == unbroken


def test_a_change_that_no_hash_of_weights_or_code_shows_is_refused(tmp_path):
    def attack_by(share):
        return lambda model, images, labels, threat: images + share * threat.eps

    linear, options = toys.linear_classifier(), {"progress": False, "draws": 5, "device": "cpu"}
    data = toys.labelled(linear, 2)
    evaluate(linear, data, attacks=attack_by(0), out=tmp_path / "run")
    with pytest.raises(robeval.InputError, match="share was 0, and is now 1"):
        evaluate(linear, data, attacks=attack_by(1), out=tmp_path / "run")
    robeval.certify(toys.Function(linear.forward), data, out=tmp_path / "certified", **options)
    with pytest.raises(robeval.InputError, match="other outputs"):
        robeval.certify(
            toys.Function(lambda x: -linear(x)), data, out=tmp_path / "certified", **options
        )


class OwnNoise(torch.nn.Module):
    def __init__(self, sigma):
        super().__init__()
        self.sigma, self.calls, self.generator = sigma, 0, np.random.default_rng()

    def forward(self, x):
        self.calls += 1
        return x + self.sigma * torch.from_numpy(self.generator.normal(size=x.shape)).to(x)


def test_a_changed_setting_is_refused_though_the_outputs_never_repeat(tmp_path):
    linear, defense = toys.linear_classifier(), OwnNoise(0.01)
    data, options = toys.labelled(linear, 2), {"attacks": "null", "out": tmp_path}
    for _ in range(2):
        evaluate(linear, data, defense=defense, **options)
    with pytest.raises(robeval.InputError, match=r"sigma was 0\.01, and is now 5"):
        evaluate(linear, data, defense=OwnNoise(5), **options)


def test_a_mended_gradient_does_not_inherit_the_attack_on_the_masked_one(tmp_path):
    linear, options = toys.linear_classifier(), {"attacks": robeval.PGD(steps=1), "out": tmp_path}
    data = toys.labelled(linear, 2)
    evaluate(linear, data, defense=toys.Function(torch.Tensor.detach), **options)
    with pytest.raises(robeval.InputError, match="gradient of 'function' has changed"):
        evaluate(linear, data, defense=toys.Function(torch.Tensor.clone), **options)


def test_other_noise_is_accepted_only_from_another_kind_of_device(tmp_path):
    linear, options = toys.linear_classifier(), {"attacks": "null", "out": tmp_path}
    again = partial(evaluate, linear, toys.labelled(linear, 2), device="cpu", **options)
    first = again(defense=toys.noisy())
    stored = json.loads((file := tmp_path / "run.json").read_text()) | {"response": [9.0, 9.0]}
    file.write_text(json.dumps(stored))
    with pytest.raises(robeval.InputError, match="other outputs"):
        again(defense=toys.noisy())
    file.write_text(json.dumps(stored | {"plan": stored["plan"] | {"device": "cuda:0"}}))
    assert again(defense=toys.noisy()).robust == first.robust
