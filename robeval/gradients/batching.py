"""Batch sizes and the share of steps that keep their graph, from the plan's memory budget."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

from robeval.defenses.stage import Stage
from robeval.gradients.traits import Traits
from robeval.hardware import Plan

# A larger batch is no faster once one step's activations reach this size.
_SATURATING_BYTES = {"cpu": 2**30, "cuda": 2**35}
_MOST_ROWS = {"cpu": 256, "cuda": 2048}
# Work units are small, so that they spread over workers, yet fill a batch with two draws.
_UNIT_BYTES = {"cpu": 2**26, "cuda": 2**31}
_LARGEST_UNIT = 256
# What a step costs however small its batch, as the activations that would take as long.
CALL_BYTES = {"cpu": 2**20, "cuda": 2**31}


@dataclass(frozen=True)
class Batching:
    budget: int
    forward_rows: int
    least_bytes: int
    """A row's graph when every step is recomputed."""
    most_bytes: int
    """A row's graph when none is."""
    step_bytes: int
    """That of the largest step."""
    unit_size: int

    @classmethod
    def fitting(
        cls, stages: Mapping[str, Stage], traits: Mapping[str, Traits], plan: Plan, limit: int = 0
    ) -> "Batching":
        kind = plan.kind
        largest = max((trait.step_bytes for trait in traits.values()), default=1)
        rows = min(min(_SATURATING_BYTES[kind], plan.memory_bytes) // largest, _MOST_ROWS[kind])
        steps = [(traits[name], stage.graph_steps) for name, stage in stages.items()]
        least = 1 + sum(trait.step_bytes + count * trait.example.nbytes for trait, count in steps)
        most = least + sum(count * trait.step_bytes for trait, count in steps if count > 1)
        rows = _power_of_two(min(rows, limit or rows))
        filling = _power_of_two(_SATURATING_BYTES[kind] // largest // 2)
        unit = max(_power_of_two(_UNIT_BYTES[kind] // largest), min(filling, 8))
        return cls(plan.memory_bytes, rows, least, most, largest, min(unit, _LARGEST_UNIT))

    @property
    def gradient_rows(self) -> int:
        """Recomputing costs half as much again; that is worth up to a fourfold smaller batch."""
        keeping_all = max(self.budget // self.most_bytes, self.forward_rows // 4)
        return _power_of_two(min(self.forward_rows, keeping_all, self.budget // self.least_bytes))

    def bytes_in_use(self, rows: int | None = None, gradient: bool = True) -> int:
        forward = min(rows or self.forward_rows, self.forward_rows) * self.step_bytes
        rows = min(rows or self.gradient_rows, self.gradient_rows)
        graph = self.least_bytes + self.kept_share(rows) * (self.most_bytes - self.least_bytes)
        return max(forward, int(rows * graph)) if gradient else forward

    def is_smallest(self) -> bool:
        return self.forward_rows == 1 and not self.kept_share(1)

    def kept_share(self, rows: int) -> float:
        spare = self.budget / rows - self.least_bytes
        return min(max(spare / max(self.most_bytes - self.least_bytes, 1), 0), 1)


def _power_of_two(rows: int) -> int:
    """Rounded down, so that a little more or less free memory leaves the batches as they are."""
    return 1 << max(rows.bit_length() - 1, 0)


def even_slices(count: int, most: int) -> list[slice]:
    size = math.ceil(count / math.ceil(count / most))
    return [slice(start, start + size) for start in range(0, count, size)]
