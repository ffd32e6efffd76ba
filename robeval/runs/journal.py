"""What a work unit has done so far, saved now and then so that a stopped run loses little."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, replace

import torch
from torch import Tensor

from robeval.cost import Cost, metered
from robeval.gradients.pipeline import EachBatch
from robeval.runs.store import Store, Tensors


class Journal:
    def __init__(self, store: Store, unit: str, device: torch.device, interval: float) -> None:
        self.store, self.device, self.interval = store, device, interval
        self.name = f"{unit}.journal"
        tensors, costs = store.read(self.name) if store.has(self.name) else ({}, {})
        self.costs = {account: Cost(**cost) for account, cost in costs.items()}
        self._entries: dict[str, Tensors] = {}
        for key, tensor in tensors.items():
            entry, _, field = key.partition("|")
            self._entries.setdefault(entry, {})[field] = tensor.to(device, copy=True)
        self._open: tuple[str, Cost, float] | None = None
        self._saved = time.monotonic()

    def recall(self, entry: str) -> Tensors | None:
        return self._entries.get(entry)

    def note(self, entries: dict[str, Tensors]) -> None:
        self._entries |= entries
        if time.monotonic() - self._saved < self.interval:
            return
        costs = dict(self.costs)
        if self._open:
            account, cost, started = self._open
            costs[account] += replace(cost, seconds=time.perf_counter() - started)
        entries = self._entries
        tensors = {f"{e}|{key}": t for e, fields in entries.items() for key, t in fields.items()}
        self.store.save(self.name, tensors, {name: asdict(cost) for name, cost in costs.items()})
        self._saved = time.monotonic()

    def once(self, entry: str, compute: Callable[[], Tensor]) -> Tensor:
        if entry not in self._entries:
            self.note({entry: {"result": compute()}})
        return self._entries[entry]["result"]

    def batches(self, entry: str, on_rows: Callable[[int], None]) -> EachBatch:
        def each(rows: slice, compute: Callable[[], Tensor]) -> Tensor:
            outputs = self.once(f"{entry} {rows.start} to {rows.stop}", compute)
            on_rows(len(outputs))
            return outputs

        return each

    @contextmanager
    def metering(self, account: str) -> Iterator[None]:
        """Add the block's cost to an account, which outlives a stop."""
        self.costs.setdefault(account, Cost())
        with metered(self.device) as cost:
            self._open = account, cost, time.perf_counter()
            yield
        self._open = None
        self.costs[account] += cost

    def discard(self) -> None:
        self.store.remove(self.name)
