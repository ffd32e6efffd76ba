"""Purifying image files."""

import hashlib
from collections.abc import Sequence
from itertools import groupby
from pathlib import Path

import torch
from torch import Tensor
from tqdm import tqdm

from robeval.data.image_files import image_files, read_image, write_image
from robeval.defenses.defense import Defense
from robeval.errors import InputError, explained
from robeval.files import existing_file, user_path
from robeval.noise import Noise

# Enough to keep a device busy on small images; a large one goes alone.
_BATCH_PIXELS = {"cpu": 2**14, "cuda": 2**18}


def destinations(inputs: Sequence[Path], out: Path) -> dict[Path, Path]:
    """The source of each PNG to be written. Nothing is overwritten, so that is checked first."""
    sources: dict[Path, Path] = {}
    out = user_path(out)
    for given in map(user_path, inputs):
        root, files = (given, image_files(given)) if given.is_dir() else (given.parent, [given])
        if given.is_dir() and out.resolve() != given.resolve():
            files = [file for file in files if not file.resolve().is_relative_to(out.resolve())]
        if not files:
            raise InputError(f"There are no images in '{given}'. Give image files or their folder.")
        for file in map(existing_file, files):
            target = out / file.relative_to(root).with_suffix(".png")
            if sources.setdefault(target, file) != file:
                raise InputError(
                    f"'{sources[target]}' and '{file}' would both become '{target}'. Rename one."
                )
            if target.exists():
                raise InputError(f"'{target}' already exists. Choose another --out.")
    return sources


def purify_files(
    defense: Defense, sources: dict[Path, Path], seed: int, device: torch.device
) -> None:
    # Reading every file first finds a bad one before any is written.
    shapes = {target: read_image(source).shape for target, source in sources.items()}
    defense.to(device)
    with tqdm(total=len(sources), unit="image", leave=False, disable=None) as bar:
        for shape, group in groupby(sorted(sources, key=shapes.__getitem__), shapes.__getitem__):
            alike, rows = list(group), max(_BATCH_PIXELS[device.type] // shape[1:].numel(), 1)
            for targets in (alike[start : start + rows] for start in range(0, len(alike), rows)):
                images = torch.stack([read_image(sources[target]) for target in targets])
                noise = Noise.keyed(seed, [_content_id(image) for image in images], "purify")
                with explained(f"Cannot purify '{sources[targets[0]]}'", "Check that it fits."):
                    purified = defense(images.to(device), noise)
                for image, target in zip(purified, targets, strict=True):
                    with explained(f"Cannot write '{target}'", "Choose another --out."):
                        write_image(image, target)
                bar.update(len(targets))


def _content_id(image: Tensor) -> int:
    """So that an image's noise depends neither on its name nor on the other files."""
    return int.from_bytes(hashlib.sha256(image.numpy().tobytes()).digest()[:7])
