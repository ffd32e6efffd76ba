"""Counter-based noise: a pure function of (seed, image id, purpose, draw, step)."""

import hashlib
import math
import pickle
import random
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Self

import numpy as np
import torch
from torch import Tensor

# SplitMix64, from "Fast Splittable Pseudorandom Number Generators", as signed 64-bit integers.
_GAMMA = 0x9E3779B97F4A7C15 - 2**64
_ROUNDS = ((30, 0xBF58476D1CE4E5B9 - 2**64), (27, 0x94D049BB133111EB - 2**64), (31, None))
# With half a unit added, 23 bits are exact in float32 and never give 0 or 1.
_BITS = 23


def _mix(state: Tensor) -> Tensor:
    for shift, multiplier in _ROUNDS:
        state = (state >> shift).bitwise_and_(2 ** (64 - shift) - 1).bitwise_xor_(state)
        if multiplier:
            state.mul_(multiplier)
    return state


@lru_cache(maxsize=4096)
def _hash(label: str) -> int:
    return int.from_bytes(hashlib.blake2b(label.encode(), digest_size=8).digest(), signed=True)


@dataclass(frozen=True)
class Noise:
    """A noise source with one key for each row of a batch.

    Asking twice gives the same numbers; `child` gives an independent source.
    """

    keys: Tensor
    uses: list[str] | None = None
    """If a list, every use of this source or its children is noted in it."""

    @classmethod
    def keyed(cls, seed: int, ids: Tensor | Sequence[int], purpose: str = "") -> Self:
        keys = torch.as_tensor(ids, dtype=torch.int64, device="cpu") * _GAMMA
        return cls(_mix(keys + _hash(f"{seed}/{purpose}")))

    def child(self, label: str | int) -> Self:
        return replace(self, keys=_mix(self.keys + _hash(str(label))))

    def draws(self, count: int) -> Self:
        """`count` independent rows for each row, ordered as by `repeat_interleave`."""
        labels = torch.tensor([_hash(f"draw {draw}") for draw in range(count)])
        return replace(self, keys=_mix(self.keys[:, None] + labels).flatten())

    def __getitem__(self, rows: slice | Tensor) -> Self:
        return replace(self, keys=self.keys[rows])

    def uniform(self, like: Tensor) -> Tensor:
        """Uniform numbers in (0, 1) with the shape, type and device of `like`."""
        if self.uses is not None:
            self.uses.append("keyed")
        size = math.prod(like.shape[1:])
        counters = torch.arange(1, (size + 1) // 2 + 1, device=like.device) * _GAMMA
        words = _mix(self.keys.to(like.device, non_blocking=True)[:, None] + counters)
        bits: Tensor = words.view(torch.int32)[:, :size] & (2**_BITS - 1)
        return bits.float().add_(0.5).div_(1 << _BITS).reshape(like.shape).to(like.dtype)

    def normal(self, like: Tensor) -> Tensor:
        """Standard normal numbers with the shape, type and device of `like`."""
        half = (math.prod(like.shape[1:]) + 1) // 2
        pairs = self.uniform(like.new_empty((len(like), 2, half), dtype=torch.float32))
        radius, angle = pairs[:, :1].log().mul_(-2).sqrt_(), pairs[:, 1:].mul_(2 * math.pi)
        values = torch.cat([angle.cos(), angle.sin()], dim=1).mul_(radius).flatten(1)
        return values[:, : math.prod(like.shape[1:])].reshape(like.shape).to(like.dtype)

    @contextmanager
    def seeding_generators(self, device: torch.device) -> Iterator[None]:
        """Make code that draws from the global generators replayable under this key."""
        seed = int(_mix(self.keys + torch.arange(len(self.keys))).sum())
        with forked_generators(seed, device):
            before = None if self.uses is None else _generator_states(device)
            yield
            if self.uses is not None and before != _generator_states(device):
                self.uses.append("global")


def _torch_generators(device: torch.device | None) -> list[torch.Generator]:
    if device is None or device.type != "cuda":
        return [torch.default_generator]
    index = torch.cuda.current_device() if device.index is None else device.index
    return [torch.default_generator, torch.cuda.default_generators[index]]


def _generator_states(device: torch.device) -> bytes:
    states = [generator.get_state().numpy() for generator in _torch_generators(device)]
    return pickle.dumps((states, np.random.get_state(), random.getstate()))


@contextmanager
def forked_generators(seed: int, device: torch.device | None = None) -> Iterator[None]:
    """Seed torch, NumPy and `random`, and afterwards put them back as they were."""
    generators = _torch_generators(device)
    torch_states = [generator.get_state() for generator in generators]
    numpy_state, python_state = np.random.get_state(), random.getstate()
    try:
        for generator in generators:
            generator.manual_seed(seed % 2**63)
        # Other bits than torch's, whose CPU generator is the same Mersenne Twister.
        np.random.seed((seed >> 32) % 2**32 ^ 0x5EED)
        random.seed(seed)
        yield
    finally:
        for generator, state in zip(generators, torch_states, strict=True):
            generator.set_state(state)
        np.random.set_state(numpy_state)
        random.setstate(python_state)


class CallNoise:
    """Fresh noise for each call of a module whose callers pass no image ids."""

    def __init__(self, seed: int) -> None:
        self.seed = seed
        self.calls = 0

    def next(self, rows: int) -> Noise:
        self.calls += 1
        return Noise.keyed(self.seed, range(rows), f"call {self.calls}")
