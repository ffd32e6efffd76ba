"""Image files labelled by their folder, or by a CSV."""

import csv
import re
from pathlib import Path
from unicodedata import normalize

import torch
from torch import Tensor

from robeval.data.dataset import Dataset
from robeval.data.image_files import SUFFIXES, image_files, is_hidden, read_image
from robeval.errors import InputError, explained
from robeval.files import read_text

IMAGENET_SIZE = 224
_NUMBER = re.compile(r"[-+]?\d+([.,]\d*)?([eE][-+]?\d\d?)?")
_LABEL_COLUMNS = ("label", "class_index", "class", "target", "wnid")


def from_folder(folder: Path, size: int | None, imagenet: bool = False) -> Dataset:
    if not folder.is_dir():
        raise InputError(f"There is no folder '{folder}'. Check the path.")
    root = folder / "val" if imagenet and (folder / "val").is_dir() else folder
    classes = sorted(sub for sub in root.iterdir() if sub.is_dir() and not is_hidden(sub.name))
    rows = [(file, sub.name) for sub in classes for file in image_files(sub)]
    if not rows:
        raise InputError(f"'{folder}' has no class folders with images. Use FOLDER/CLASS/IMAGE.")
    if imagenet and (stray := [name for _, name in rows if not _is_wnid(name)]):
        raise InputError(f"'{stray[0]}' in '{root}' is no ImageNet class. Name it like n01440764.")
    source = f"imagenet:{folder}" if imagenet else str(folder)
    return _from_files(source, root, rows, size, [sub.name for sub in classes])


def from_csv(path: Path, size: int | None) -> Dataset:
    """Paths start from the CSV's folder, or from a folder named like it."""
    with explained(f"Cannot read '{path}'", "Save it as a UTF-8 CSV of paths and labels."):
        lines = normalize("NFC", read_text(path, "table")).splitlines()
        table = max(
            ([[cell.strip() for cell in row] for row in _split(lines, d)] for d in ",;\t"),
            key=lambda rows: sum(len(row) > 1 and any(map(_is_image, row)) for row in rows),
        )
    first = next((number for number, row in enumerate(table) if any(map(_is_image, row))), None)
    if first is None:
        raise InputError(f"'{path}' names no image file. Write lines like cat/1.png,3.")
    if stray := [c for row in table[:first] for c in row if c and (path.parent / c).is_file()]:
        raise InputError(f"'{stray[0]}' in '{path}' is of no known image type. Convert it to PNG.")
    file_column, label_column = _columns(path, table[:first], table[first])
    root = path.parent
    if not _below(root, table[first][file_column]).exists() and path.with_suffix("").is_dir():
        root = path.with_suffix("")
    rows = []
    for number, row in enumerate(table[first:], first + 1):
        if any(row):
            name, label = ((row[c] if c < len(row) else "") for c in (file_column, label_column))
            file = _below(root, name)
            if not (label and file.is_file()):
                fault = f"there is no file '{file}'" if label else "the label is missing"
                raise InputError(f"Line {number} of '{path}': {fault}. Fix or remove the line.")
            rows.append((file, label))
    return _from_files(str(path), root, rows, size, sorted({label for _, label in rows}))


def _split(lines: list[str], delimiter: str) -> list[list[str]]:
    return list(csv.reader(lines, delimiter=delimiter, skipinitialspace=True))


def _below(root: Path, name: str) -> Path:
    """Windows turns the slashes round, and macOS stores accents as separate characters."""
    forms = [root / normalize(form, name.replace("\\", "/")) for form in ("NFC", "NFD")]
    return next((path for path in forms if path.exists()), forms[0])


def _is_image(cell: str) -> bool:
    return Path(cell).suffix.lower() in SUFFIXES


def _is_wnid(name: str) -> bool:
    return bool(re.fullmatch(r"n\d{8}", name))


def _columns(path: Path, above: list[list[str]], row: list[str]) -> tuple[int, int]:
    file_column = next(column for column, cell in enumerate(row) if _is_image(cell))
    header = next((cells for cells in reversed(above) if any(cells)), [])
    titles = [re.sub(r"\W+", "_", cell.lower()) for cell in header]
    labelled = [titles.index(title) for title in _LABEL_COLUMNS if title in titles]
    others = [column for column, cell in enumerate(row) if cell and column != file_column]
    if not labelled and len(others) != 1:
        raise InputError(f"Cannot tell the label column of '{path}'. Give it the header 'label'.")
    return file_column, (labelled or others)[0]


def _from_files(
    source: str, root: Path, rows: list[tuple[Path, str]], size: int | None, classes: list[str]
) -> Dataset:
    files, names = zip(*rows, strict=True)
    imagenet, numbered = all(map(_is_wnid, names)), None
    numbers = {name: float(name.replace(",", ".")) for name in classes if _NUMBER.fullmatch(name)}
    if imagenet:
        indices, size = _imagenet_indices(), size or IMAGENET_SIZE
    elif numbers:
        indices = {name: int(number) for name, number in numbers.items() if number.is_integer()}
    else:
        indices, numbered = {name: index for index, name in enumerate(classes)}, classes
    for name in names:
        if indices.get(name, -1) < 0:
            raise InputError(
                f"The label '{name}' in '{source}' does not go with the others. "
                "Use class indices from 0, ImageNet class ids or class names throughout."
            )
    # Published ImageNet figures ignore EXIF rotation.
    shape = read_image(files[0], size, upright=not imagenet).shape

    def read(ids: Tensor) -> Tensor:
        images = [read_image(files[i], size, upright=not imagenet) for i in ids.tolist()]
        for image_id, image in zip(ids.tolist(), images, strict=True):
            if image.shape != shape:
                raise InputError(
                    f"'{files[image_id]}' differs in size from '{files[0]}'. "
                    "Resize and crop them all with --image-size."
                )
        return torch.stack(images)

    return Dataset(
        source,
        torch.tensor([indices[name] for name in names]),
        read,
        lambda image_id: f"{size}".encode() + files[image_id].read_bytes(),
        [(f.relative_to(root) if f.is_relative_to(root) else f).as_posix() for f in files],
        numbered,
    )


def _imagenet_indices() -> dict[str, int]:
    from timm.data import ImageNetInfo

    return {wnid: index for index, wnid in enumerate(ImageNetInfo().label_names())}
