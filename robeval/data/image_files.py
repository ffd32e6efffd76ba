"""Reading and writing image files."""

from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor

from robeval.errors import InputError, explained

SUFFIXES = {".png", ".jpg", ".jpeg", ".webp", ".bmp", ".tif", ".tiff", ".gif", ".ppm"}
# Pillow's 16-bit and float modes, which `convert` would clip rather than scale.
_WHITE = {"I": 65535, "F": 1}


def is_hidden(name: str) -> bool:
    return name.startswith(".") or name == "__MACOSX"


def image_files(folder: Path) -> list[Path]:
    """Every image below `folder`, in an order that is the same on every system."""
    found = (
        file
        for file in folder.rglob("*")
        if file.suffix.lower() in SUFFIXES
        and not any(map(is_hidden, file.relative_to(folder).parts))
    )
    return sorted(found, key=lambda file: file.parts)


def read_image(path: Path, size: int | None = None, upright: bool = True) -> Tensor:
    """3 x H x W in [0, 1], without any alpha channel.

    With `size`, ImageNet's preparation: the shorter side to size * 256 / 224, then the centre.
    """
    with explained(f"Cannot read the image '{path}'", "Replace or remove it."):
        with Image.open(path) as file:
            picture = ImageOps.exif_transpose(file) if upright else file
            if white := _WHITE.get(picture.mode[0]):
                values = np.asarray(picture) / white
                if not 0 <= values.min() <= values.max() <= 1:
                    raise InputError(f"'{path}' has values outside [0, {white}]. Rescale it.")
                picture = Image.fromarray(np.rint(255 * values).astype(np.uint8))
            picture = picture.convert("RGB")
        if size:
            from torchvision.transforms import functional

            picture = functional.center_crop(functional.resize(picture, round(size * 8 / 7)), size)
    return torch.from_numpy(np.array(picture)).permute(2, 0, 1) / 255


def write_image(image: Tensor, path: Path) -> None:
    if image.isnan().any():
        raise InputError(f"The image for '{path}' holds NaN. Check the defense's arithmetic.")
    pixels = (image.clamp(0, 1) * 255).round().byte().permute(1, 2, 0).cpu().numpy()
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels).save(path)
