"""CIFAR-10's test images: all of them by download, or the first 20 from foolbox."""

import importlib.util
import re
from pathlib import Path
from typing import Any

import torch

from robeval.data.arrays import from_arrays
from robeval.data.dataset import Dataset
from robeval.data.image_files import read_image
from robeval.errors import explained

_CLASSES = (
    "airplane",
    "automobile",
    "bird",
    "cat",
    "deer",
    "dog",
    "frog",
    "horse",
    "ship",
    "truck",
)


def class_name(source: str, index: int) -> str:
    """Its name if the data are CIFAR-10, and else its number."""
    named = re.search(r"cifar-?10(?!0)", source.lower()) and 0 <= index < len(_CLASSES)
    return _CLASSES[index] if named else f"class {index}" if index >= 0 else "NaN"


def sample() -> Dataset:
    # Found rather than imported: importing foolbox is slow and needs git.
    package = importlib.util.find_spec("foolbox")
    assert package is not None and package.origin is not None
    files = sorted(Path(package.origin).parent.glob("data/cifar10_*.png"))
    labels = [int(file.stem.rpartition("_")[2]) for file in files]
    return from_arrays(torch.stack([read_image(file) for file in files]), labels, "cifar10-sample")


def test_set() -> Dataset:
    return from_arrays(*test_arrays("cifar10", Path(torch.hub.get_dir(), "robeval")), "cifar10")


def test_arrays(name: str, folder: Path) -> tuple[Any, Any]:
    """Of `cifar10` or `cifar100`."""
    from torchvision import datasets

    with explained(f"Cannot download {name}", "Give an .npz file, or use cifar10-sample."):
        images = getattr(datasets, name.upper())(folder, train=False, download=True)
    return images.data, images.targets
