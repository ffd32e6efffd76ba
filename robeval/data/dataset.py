"""Labelled images that are read on demand, and the published ways to choose among them."""

import hashlib
import textwrap
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

import numpy as np
import torch
from torch import Tensor

from robeval.errors import InputError

Subset = Literal["first", "spread", "lee-kim", "one-per-class"]

PUBLISHED_SIZE = 512


@dataclass(frozen=True)
class Dataset:
    """An image's id is its position in the whole set."""

    source: str
    labels: Tensor
    read: Callable[[Tensor], Tensor]
    """From ids to float32 images, N x C x H x W in [0, 1]."""
    fingerprint: Callable[[int], bytes]
    """Bytes that change when the image does."""
    names: list[str] | None = None
    numbered_classes: list[str] | None = None
    """The class names that were numbered in sorted order, if that is where labels came from."""

    def __len__(self) -> int:
        return len(self.labels)

    def fair_subset(self) -> Subset:
        """The first images of a set that is sorted by class would show only a few classes."""
        runs = len(self.labels.unique_consecutive())
        return "spread" if 1 < runs == len(self.labels.unique()) < len(self) else "first"

    def choose(self, subset: Subset, n: int | None) -> Tensor:
        """The ids of `n` images; by default 512, or one of every class."""
        if subset == "one-per-class":
            order = np.sort(np.unique(self.labels.numpy(), return_index=True)[1])
        elif subset == "lee-kim":
            # A prefix of this is NumPy's `choice(len(self), n, replace=False)` at seed 0.
            order = np.random.RandomState(0).permutation(len(self))
        else:
            order = np.arange(len(self))
        if n is None:
            n = len(order) if subset == "one-per-class" else min(len(order), PUBLISHED_SIZE)
        if n > len(order):
            raise InputError(
                f"{n} images were asked for, but '{self.source}' offers {len(order)}. "
                "Ask for fewer, or choose other data."
            )
        if subset == "spread":
            order = np.linspace(0, len(self), n, endpoint=False).astype(np.int64)
        return torch.from_numpy(order[:n].copy())

    def check_labels(self, ids: Tensor, classes: int) -> None:
        if classes < 2:
            raise InputError("The classifier gives one logit. Make it give one for each class.")
        if (label := int(self.labels[ids].max())) >= classes:
            raise InputError(
                f"The data have the label {label}, but the classifier knows classes 0 to "
                f"{classes - 1}. Labels are indices from 0, or ImageNet's for its class ids."
            )
        if (named := self.numbered_classes) and len(named) != classes:
            shown = textwrap.shorten(", ".join(map(repr, sorted(named, key=str.casefold))), 200)
            raise InputError(
                f"The data name {len(named)} classes and the classifier has {classes}, so sorted "
                f"names cannot give the labels: {shown}. Spell each class one way, or label the "
                "images with class indices."
            )

    def digest(self, ids: Tensor) -> str:
        digest = hashlib.sha256(self.labels[ids].numpy().tobytes())
        for image_id in ids.tolist():
            digest.update(self.fingerprint(image_id))
        return digest.hexdigest()
