"""Data references: a name, `imagenet:DIR`, an .npz or CSV file, a folder, or arrays."""

from pathlib import Path
from typing import Any

from robeval.data import cifar10
from robeval.data.arrays import from_arrays, from_npz
from robeval.data.dataset import Dataset
from robeval.data.folders import from_csv, from_folder
from robeval.errors import InputError, unknown_name
from robeval.files import existing_file, user_path

NAMED = {"cifar10-sample": cifar10.sample, "cifar10": cifar10.test_set}

DataReference = str | Path | tuple[Any, Any]


def load_data(data: DataReference, image_size: int | None = None) -> Dataset:
    dataset = _load(data, image_size)
    if image_size and dataset.names is None:
        raise InputError(
            f"'{dataset.source}' is not made of image files. Leave out the image size."
        )
    return dataset


def _load(data: DataReference, image_size: int | None) -> Dataset:
    if not isinstance(data, str | Path):
        if not isinstance(data, tuple | list) or len(data) != 2:
            raise InputError(f"The data are a {type(data).__name__}. Give (images, labels).")
        return from_arrays(*data)
    if data in NAMED:
        return NAMED[str(data)]()
    path = user_path(str(data).removeprefix("imagenet:"))
    if (imagenet := str(data).startswith("imagenet:")) or path.is_dir():
        return from_folder(path, image_size, imagenet)
    if len(path.parts) == 1 and not path.suffix:
        raise unknown_name("data set", str(data), [*NAMED, "imagenet:DIR"])
    match existing_file(path).suffix.lower():
        case ".npz":
            return from_npz(path)
        case ".csv" | ".tsv" | ".txt":
            return from_csv(path, image_size)
    raise InputError(f"Cannot use '{path}' as data. Give an .npz, a CSV or a folder of classes.")
