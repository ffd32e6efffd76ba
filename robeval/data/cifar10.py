"""CIFAR-10's test images: all of them by download, or the first 20 from foolbox."""

import importlib.util
from pathlib import Path

import torch

from robeval.data.arrays import from_arrays
from robeval.data.dataset import Dataset
from robeval.data.image_files import read_image
from robeval.errors import explained


def sample() -> Dataset:
    # Found rather than imported: importing foolbox is slow and needs git.
    package = importlib.util.find_spec("foolbox")
    assert package is not None and package.origin is not None
    files = sorted(Path(package.origin).parent.glob("data/cifar10_*.png"))
    labels = [int(file.stem.rpartition("_")[2]) for file in files]
    return from_arrays(torch.stack([read_image(file) for file in files]), labels, "cifar10-sample")


def test_set() -> Dataset:
    from torchvision.datasets import CIFAR10

    with explained("Cannot download CIFAR-10", "Give an .npz file, or use cifar10-sample."):
        images = CIFAR10(Path(torch.hub.get_dir(), "robeval"), train=False, download=True)
    return from_arrays(images.data, images.targets, "cifar10")
