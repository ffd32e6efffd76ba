"""Cost, counted where the networks are called."""

import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

import psutil
import torch
from torch import Tensor


@dataclass
class Cost:
    """Network calls by stage (one image through one network is one call), time and memory."""

    forward_calls: dict[str, int] = field(default_factory=dict)
    backward_calls: dict[str, int] = field(default_factory=dict)
    seconds: float = 0.0
    peak_memory_bytes: int = 0

    def __add__(self, other: "Cost") -> "Cost":
        return Cost(
            dict(Counter(self.forward_calls) + Counter(other.forward_calls)),
            dict(Counter(self.backward_calls) + Counter(other.backward_calls)),
            self.seconds + other.seconds,
            max(self.peak_memory_bytes, other.peak_memory_bytes),
        )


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
