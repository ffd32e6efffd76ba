"""What a job will cost, from timing one step of each stage."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

import psutil
import torch

from robeval.cost import Cost, Workload, metered
from robeval.defenses.stage import Solve
from robeval.gradients.choice import GradientChoice
from robeval.gradients.pipeline import Pipeline
from robeval.gradients.system import System
from robeval.gradients.traits import pull_back
from robeval.hardware import arithmetic, following
from robeval.noise import Noise

_MOST_ROWS, _MOST_SECONDS, _MOST_REPEATS = 64, 0.3, 5
# An attack that retires images is left with small batches, which cost more a call.
_SMALL_BATCHES = 1.5
# Reading, hashing, writing and reporting an image, which shows only beside a tiny network.
_SECONDS_A_STORED_BYTE = 3e-8


class Part(NamedTuple):
    name: str
    workload: Workload
    draws: int
    pipeline: Pipeline
    length: str = "fixed"
    stored_images: int = 0


@dataclass(frozen=True)
class Estimate:
    part: Part
    calls: Workload
    seconds: float
    memory_bytes: int


def estimates(system: System, parts: list[Part], images: int) -> list[Estimate]:
    """`images` is the size of a work unit."""

    @cache
    def step(name: str, rows: int, real: bool, gradient: bool) -> Cost:
        pipeline = system.real if real else system.view(GradientChoice())
        return _one_step(pipeline, name, rows, gradient)

    def estimate(part: Part) -> Estimate:
        pipeline, calls, seconds = part.pipeline, Workload(), 0.0
        batching, differentiated = pipeline.batching, any(part.workload.backward.values())
        limit = batching.gradient_rows if differentiated else batching.forward_rows
        batch = min(images * (part.draws if pipeline.random else 1), limit)
        for name, forward in part.workload.forward.items():
            rows = min(batch, images if name in pipeline.shared else batch, _MOST_ROWS)
            backward = part.workload.backward.get(name, 0)
            for count, gradient in ((forward - backward, False), (backward, True)):
                if count > 0:
                    cost = step(name, rows, pipeline is system.real and not gradient, gradient)
                    seconds += cost.seconds * count / rows
                    calls += cost.calls() * (count / rows)
        seconds *= _SMALL_BATCHES if part.length == "at most" else 1
        seconds += part.stored_images * system.example.nbytes * _SECONDS_A_STORED_BYTE
        return Estimate(part, calls, seconds, held + batching.bytes_in_use(batch, differentiated))

    device = system.example.device
    on_cuda = device.type == "cuda"
    held = torch.cuda.memory_allocated(device) if on_cuda else psutil.Process().memory_info().rss
    with following(system.plan):
        return list(map(estimate, parts))


def _one_step(pipeline: Pipeline, name: str, rows: int, gradient: bool) -> Cost:
    stage = (pipeline.shared | pipeline.per_draw)[name]
    images = pipeline.traits[name].example.repeat(rows, 1, 1, 1)
    noise = Noise.keyed(0, range(rows), "estimate")
    with arithmetic(pipeline.precision), torch.no_grad():
        if gradient and name not in pipeline.masked:
            return _quickest(lambda: pull_back(stage, images, noise), images.device)
        return _quickest(lambda: stage(images.clone(), noise, Solve(probing=True)), images.device)


def _quickest(action: Callable[[], object], device: torch.device) -> Cost:
    costs: list[Cost] = []
    deadline = time.perf_counter() + _MOST_SECONDS
    while len(costs) < 2 or (len(costs) < _MOST_REPEATS and time.perf_counter() < deadline):
        with metered(device) as cost:
            action()
        costs.append(cost)
    return min(costs, key=lambda cost: cost.seconds)
