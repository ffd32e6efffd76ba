"""Threat models: the geometry that attacks and the verdict share."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from fractions import Fraction
from typing import ClassVar

import torch
from torch import Tensor

from robeval.errors import InputError
from robeval.noise import Noise


def parse_number(text: str | float) -> float:
    """Read `8/255`, `8 / 255` or `0.031`."""
    numerator, slash, denominator = str(text).partition("/")
    try:
        return float(Fraction(numerator) / Fraction(denominator if slash else 1))
    except (ValueError, ArithmeticError):
        raise InputError(f"'{text}' is not a number. Write it like 8/255 or 0.031.") from None


def parse_length(text: str | float, eps: float) -> float:
    """Read a number, or a share of the radius such as `eps/4`."""
    numerator, slash, denominator = str(text).partition("/")
    if numerator.strip() == "eps":
        return eps * parse_number(f"1{slash}{denominator}")
    return parse_number(text)


def by_row(values: Tensor) -> Tensor:
    """One value an image, shaped to broadcast against the batch."""
    return values[:, None, None, None]


def lengths(rows: Tensor, order: float = 2) -> Tensor:
    """Each image's norm, shaped to broadcast against the batch."""
    norms: Tensor = torch.linalg.vector_norm(rows, order, dim=(1, 2, 3), keepdim=True)
    return norms


def unit_length(rows: Tensor) -> Tensor:
    tiny = torch.finfo(rows.dtype).tiny
    # Scaled first, or the squares of a confident classifier's gradient would underflow.
    rows = rows / lengths(rows, torch.inf).clamp_min(tiny)
    return rows / lengths(rows).clamp_min(tiny)


@dataclass(frozen=True)
class Threat(ABC):
    """All images in [0, 1] within `eps` of the clean one."""

    eps: float
    norm: ClassVar[str]

    def __post_init__(self) -> None:
        object.__setattr__(self, "eps", parse_number(self.eps))
        if self.eps < 0:
            raise InputError(f"eps is {self.eps:g}, below zero. Give a radius such as 8/255.")

    @abstractmethod
    def direction(self, gradient: Tensor) -> Tensor:
        """The step of unit norm that follows `gradient` furthest."""

    @abstractmethod
    def shrink(self, offset: Tensor) -> Tensor:
        """The nearest perturbation of norm `eps` or less."""

    @abstractmethod
    def random_offset(self, clean: Tensor, noise: Noise) -> Tensor:
        """A perturbation drawn uniformly from the ball."""

    def project(self, images: Tensor, clean: Tensor) -> Tensor:
        return (clean + self.shrink(images - clean)).clamp(0, 1)


class Linf(Threat):
    """No pixel changes by more than `eps`, on a scale where pixels span [0, 1]."""

    norm = "linf"

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.eps > 1:
            raise InputError(
                f"An L-infinity eps of {self.eps:g} exceeds the pixel range [0, 1]: "
                f"did you mean {self.eps:g}/255?"
            )

    def direction(self, gradient: Tensor) -> Tensor:
        return gradient.sign()

    def shrink(self, offset: Tensor) -> Tensor:
        return offset.clamp(-self.eps, self.eps)

    def random_offset(self, clean: Tensor, noise: Noise) -> Tensor:
        return self.eps * (2 * noise.uniform(clean) - 1)


class L2(Threat):
    """The perturbation's Euclidean length is at most `eps`."""

    norm = "l2"

    def direction(self, gradient: Tensor) -> Tensor:
        return unit_length(gradient)

    def shrink(self, offset: Tensor) -> Tensor:
        length = lengths(offset)
        return offset * torch.where(length > self.eps, self.eps / length, 1)

    def random_offset(self, clean: Tensor, noise: Noise) -> Tensor:
        radius = noise.child("radius").uniform(clean[:, :1, :1, :1]) ** (1 / clean[0].numel())
        return self.eps * radius * unit_length(noise.normal(clean))


THREATS: dict[str, type[Linf | L2]] = {"linf": Linf, "l2": L2}
