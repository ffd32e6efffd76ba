"""Time every command and public function on a small and a large input.

The classifier is linear and the purifier adds noise, so that the time is robeval's own. Commands
are timed as whole processes, and functions after the imports.
"""

import argparse
import contextlib
import subprocess
import sys
import time
from collections import defaultdict
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import torch
from PIL import Image

import robeval
from robeval.reports import tables

MODELS = """
import torch

def linear():
    return torch.nn.Sequential(torch.nn.Conv2d(3, 10, 48), torch.nn.Flatten())

class Noisy(torch.nn.Module):
    def forward(self, images):
        return images + 0.05 * torch.randn_like(images)
"""
SUBJECT = "--classifier models.py:linear --data images.npz --defense noisy.toml -n {n}"
ATTACK = f"{SUBJECT} --attack pgd-coarse --set attack.steps=2"
COMMANDS = {
    "list": "list",
    "run --dry-run": f"run {ATTACK} --dry-run",
    "run": f"run {ATTACK} --out run",
    "run, when finished": f"run {ATTACK} --out run",
    "certify": f"certify {SUBJECT} --sigma 0.25 --draws 10 --selection-draws 2",
    "sweep, 2 points": f"sweep {ATTACK} --vary eps=1/255,2/255",
    "inspect": f"inspect {ATTACK} --features models.py:linear",
    "purify": "purify files --defense noisy.toml",
    "report": "report run",
    "verify": "verify run",
    "compare": "compare run run",
    "export": "export run",
    "leaderboard": "leaderboard run",
}


def write_inputs(n):
    chance = np.random.default_rng(0)
    images = chance.integers(0, 256, (n, 48, 48, 3), dtype=np.uint8)
    np.savez("images.npz", images=images, labels=chance.integers(0, 10, n))
    Path("models.py").write_text(MODELS)
    Path("noisy.toml").write_text('[noise]\ntype = "models.py:Noisy"\n')
    Path("files").mkdir()
    for number, image in enumerate(images):
        Image.fromarray(image).save(f"files/{number}.png")


def actions(n):
    for name, line in COMMANDS.items():
        words = [sys.executable, "-m", "robeval", *line.format(n=n).split()]
        yield f"robeval {name}", lambda w=words: subprocess.run(w, check=True, capture_output=True)
    classifier, data, images = "models.py:linear", "images.npz", torch.rand(n, 3, 48, 48)
    defense = robeval.load_defense("noisy.toml")
    model, attack = robeval.DefendedModel(defense, classifier), robeval.PGD(steps=2, draws=2)
    common = {"defense": defense, "progress": False}
    yield from {
        "evaluate": lambda: robeval.evaluate(classifier, data, attacks=attack, n=n, **common),
        "benchmark": lambda: robeval.benchmark(
            classifier, n, data, eps=0.03, attacks=attack, **common
        ),
        "certify": lambda: robeval.certify(
            classifier, data, sigmas=0.25, draws=10, selection_draws=2, n=n, **common
        ),
        "verify": lambda: robeval.verify("run", classifier, data, defense=defense),
        "load_report": lambda: robeval.load_report("run"),
        "compare": lambda: robeval.compare("run", "run"),
        "check_stage": lambda: robeval.check_stage(defense, images),
        "Defense": lambda: defense(images),
        "DefendedModel, a gradient": lambda: model(images.requires_grad_()).sum().backward(),
    }.items()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("-n", type=int, nargs="+", default=[4, 1000])
    parser.add_argument("--only", nargs="*", default=[""], help="the starts of some rows' names")
    options, rows = parser.parse_args(), defaultdict(dict)
    for name in robeval.__all__:
        getattr(robeval, name)
    for n in options.n:
        with TemporaryDirectory() as folder, contextlib.chdir(folder):
            write_inputs(n)
            for name, action in actions(n):
                if name.startswith(tuple(options.only)):
                    started = time.perf_counter()
                    action()
                    rows[name][f"Seconds, {n:,} images"] = time.perf_counter() - started
    print(tables.as_markdown([{"Call": name} | row for name, row in rows.items()]))


if __name__ == "__main__":
    main()
