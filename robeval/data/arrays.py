"""Images and labels held in arrays: a pair in memory, or an .npz file."""

from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from robeval.data.checks import check_images
from robeval.data.dataset import Dataset
from robeval.errors import InputError, explained
from robeval.limits import within_size

_KEYS = (
    *product(
        ("images", "image", "x", "X", "data"), ("labels", "label", "y", "Y", "targets", "target")
    ),
    *product(
        ("x_test", "X_test", "test_x", "test_images"), ("y_test", "Y_test", "test_y", "test_labels")
    ),
    ("arr_0", "arr_1"),
)


def from_npz(path: Path) -> Dataset:
    with (
        explained(f"Cannot read '{path}'", "Save it with numpy.savez(images=..., labels=...)."),
        np.load(path) as arrays,
    ):
        within_size(path, "arrays", sum(member.file_size for member in arrays.zip.infolist()))
        for images, labels in _KEYS:
            if images in arrays and labels in arrays:
                return from_arrays(arrays[images], arrays[labels], str(path))
        raise InputError(f"'{path}' holds {list(arrays)}. Name its arrays 'images' and 'labels'.")


def from_arrays(images: Any, labels: Any, source: str = "arrays") -> Dataset:
    """Channels may come first or last; pixels are bytes, or floats in [0, 1]."""
    pixels, classes = _tensor(images, "images"), _class_indices(_tensor(labels, "labels"))
    if pixels.ndim == 3 and len(pixels) == len(classes):
        pixels = pixels[:, None]
    if pixels.ndim == 4 and pixels.shape[1] not in (1, 3) and pixels.shape[3] in (1, 3):
        pixels = pixels.permute(0, 3, 1, 2)
    divisor = 1 if pixels.is_floating_point() else 255
    if divisor == 255 and pixels.dtype != torch.uint8:
        if not torch.equal(pixels.byte().to(pixels.dtype), pixels):
            raise InputError("The images hold integers outside 0 to 255. Scale them to [0, 1].")
        pixels = pixels.byte()
    check_images(pixels if divisor == 1 else torch.zeros(()).expand_as(pixels[:1]))
    if len(classes) != len(pixels):
        raise InputError(
            f"There are {len(pixels)} images and {len(classes)} labels. Give one each."
        )

    def read(ids: Tensor) -> Tensor:
        return (pixels[ids].float() / divisor).clamp(0, 1).contiguous()

    return Dataset(source, classes, read, lambda i: read(torch.tensor([i])).numpy().tobytes())


def _tensor(array: Any, kind: str) -> Tensor:
    if isinstance(array, Tensor):
        return array.detach().cpu()
    with explained(f"The {kind} are not an array of numbers", "Give a tensor or a NumPy array."):
        return torch.from_numpy(np.require(array, requirements=["C", "W"]))


def _class_indices(labels: Tensor) -> Tensor:
    values = labels.double()
    if values.ndim == 2 and values.shape[1] == 1:
        values = values[:, 0]
    elif values.ndim == 2 and ((values == 0) | (values == 1)).all() and (values.sum(1) == 1).all():
        values = values.argmax(1).double()
    if values.ndim != 1 or (values % 1 != 0).any() or (values < 0).any():
        raise InputError(
            f"The labels, of shape {tuple(labels.shape)}, are neither class indices nor one-hot. "
            "Give one whole number from 0 up for each image."
        )
    return values.long()
