"""A small run of several units with noise of both kinds, for the tests that disturb it."""

import json
import multiprocessing
import os
import signal
import time
from pathlib import Path

import matplotlib.figure  # noqa: F401
import numpy as np
import torch

import robeval
import robeval.cli.jobs
from robeval.cli import main

DEFENSE = """
[jitter]
type = "long_run:Jitter"
[diffusion]
type = "vp-sde"
model = "long_run:Shrinkage"
t = 8
"""
FIRST_ATTACK = (
    *("run", "--defense", "defense.toml", "--classifier", "long_run:classifier"),
    *("--data", "data.npz", "--eps", "2/255", "--attack", "ladder", "--set", "ladder.steps=20"),
    *("--unit-size", 2, "--threads", 1, "--memory", "64MB"),
)
COMMAND = (*FIRST_ATTACK, "--attack", "apgd", "--set", "apgd.steps=3", "--set", "apgd.draws=2")


class Jitter(torch.nn.Module):
    def forward(self, x):
        if len(x) > 1 and Path("hold").exists() and any(Path().glob("*/units/attack-1/*.journal")):
            Path("holding").touch()
            time.sleep(100)
        flag = Path(os.environ.get("DIE_IN_A_WORKER", "no such file"))
        if multiprocessing.parent_process() and x.requires_grad and len(x) == 4 and flag.exists():
            try:
                flag.unlink()
                os.kill(os.getpid(), signal.SIGKILL)
            except FileNotFoundError:
                pass
        return x + 0.02 * torch.randn_like(x)


class Shrinkage(torch.nn.Module):
    def forward(self, v, timestep):
        return 0.1 * v.tanh()


def classifier():
    layer = torch.nn.Linear(48, 3)
    layer.weight.data = torch.arange(144.0).view(3, 48).square().sin()
    layer.bias.data = -layer.weight.data.sum(1) / 2
    return torch.nn.Sequential(torch.nn.Flatten(), layer)


def write_inputs(folder):
    images = torch.rand(6, 3, 4, 4, generator=torch.Generator().manual_seed(0))
    np.savez(folder / "data.npz", images=images, labels=classifier()(images).argmax(1))
    (folder / "defense.toml").write_text(DEFENSE)


def run(folder, *arguments):
    os.chdir(folder)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    main([str(argument) for argument in (*COMMAND, *arguments)])


def outcome(folder):
    """All of a finished run but its times."""
    report = json.loads(Path(folder, "report.json").read_text())
    assert robeval.load_report(folder).finished
    attacks = [(a["robust"], a["log"], a["cost"]["forward_calls"]) for a in report["attacks"]]
    images = Path(folder, "adversarial.safetensors").read_bytes()
    return report["images"], report["diagnostics"], attacks, images
