"""Cost, counted where the networks are called."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import TypeVar

import psutil
import torch
from torch import Tensor

Number = TypeVar("Number", int, float)


@dataclass
class Cost:
    """Network calls by stage (one image through one network is one call), time and memory."""

    forward_calls: dict[str, int] = field(default_factory=dict)
    backward_calls: dict[str, int] = field(default_factory=dict)
    seconds: float = 0.0
    peak_memory_bytes: int = 0

    def __add__(self, other: "Cost") -> "Cost":
        return Cost(
            _added(self.forward_calls, other.forward_calls),
            _added(self.backward_calls, other.backward_calls),
            self.seconds + other.seconds,
            max(self.peak_memory_bytes, other.peak_memory_bytes),
        )

    def calls(self) -> "Workload":
        return Workload(dict(self.forward_calls), dict(self.backward_calls))


@dataclass(frozen=True)
class Workload:
    """Steps by stage, forwards and backwards: a cost that is known before it is paid."""

    forward: dict[str, float] = field(default_factory=dict)
    backward: dict[str, float] = field(default_factory=dict)

    def __add__(self, other: "Workload") -> "Workload":
        return Workload(_added(self.forward, other.forward), _added(self.backward, other.backward))

    def total(self, stage: str | None = None) -> float:
        """Both ways, of one stage or of all."""
        both = (*self.forward.items(), *self.backward.items())
        return sum(count for name, count in both if stage in (None, name))

    def __mul__(self, times: float) -> "Workload":
        sides = self.forward, self.backward
        return Workload(*({name: times * steps for name, steps in side.items()} for side in sides))


def _added(first: dict[str, Number], second: dict[str, Number]) -> dict[str, Number]:
    return {name: first.get(name, 0) + second.get(name, 0) for name in first | second}


# Not a context variable: on CUDA, the backward pass runs in another thread.
_open_accounts: list[Cost] = []


def count_call(stage: str, output: Tensor) -> None:
    """Count the call that gave `output`, and later each gradient pulled back through it."""
    rows = len(output)

    def count_backward(_: Tensor) -> None:
        for cost in _open_accounts:
            cost.backward_calls[stage] = cost.backward_calls.get(stage, 0) + rows

    for cost in _open_accounts:
        cost.forward_calls[stage] = cost.forward_calls.get(stage, 0) + rows
        if not output.is_cuda:
            cost.peak_memory_bytes = max(cost.peak_memory_bytes, psutil.Process().memory_info().rss)
    if output.requires_grad:
        output.register_hook(count_backward)


@contextmanager
def metered(device: torch.device | str = "cpu") -> Iterator[Cost]:
    """The cost of the block, complete once the block ends."""
    cost, on_cuda = Cost(), torch.device(device).type == "cuda"
    if on_cuda:
        torch.cuda.synchronize(device)
        torch.cuda.reset_peak_memory_stats(device)
    _open_accounts.append(cost)
    started = time.perf_counter()
    try:
        yield cost
    finally:
        _open_accounts.pop()
    if on_cuda:
        torch.cuda.synchronize(device)
        cost.peak_memory_bytes = torch.cuda.max_memory_allocated(device)
    cost.seconds = time.perf_counter() - started


@contextmanager
def unmetered() -> Iterator[None]:
    """Keep the harness's own probes out of an attack's call counts."""
    suspended, _open_accounts[:] = _open_accounts[:], []
    try:
        yield
    finally:
        _open_accounts[:] = suspended
