"""Reading and writing image files."""

from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor

from robeval.data.checks import check_side
from robeval.errors import InputError, explained
from robeval.limits import MOST_FILE_PIXELS, within_size

SUFFIXES = {
    ".png",
    ".jpg",
    ".jpeg",
    ".jfif",
    ".pgm",
    ".webp",
    ".bmp",
    ".tif",
    ".tiff",
    ".gif",
    ".ppm",
}
# Passing over these like any other file would drop images without a word.
_UNREAD_PHOTOS = {".heic", ".heif", ".avif", ".jxl", ".jp2"}
# Pillow goes by a file's contents, and would hand PostScript to an interpreter.
_FORMATS = ("PNG", "JPEG", "WEBP", "BMP", "TIFF", "GIF", "PPM")
# Pillow's 16-bit and float modes, which `convert` would clip rather than scale.
_WHITE = {"I": 65535, "F": 1}


def is_hidden(name: str) -> bool:
    return name.startswith(".") or name == "__MACOSX"


def image_files(folder: Path) -> list[Path]:
    """Every image below `folder`, in an order that is the same on every system."""
    found = (
        file
        for file in folder.rglob("*")
        if file.suffix.lower() in SUFFIXES | _UNREAD_PHOTOS
        and not any(map(is_hidden, file.relative_to(folder).parts))
    )
    files = sorted(found, key=lambda file: file.parts)
    if unread := [file for file in files if file.suffix.lower() in _UNREAD_PHOTOS]:
        raise InputError(f"'{unread[0]}' is of a type that is not read. Convert it to PNG.")
    return files


def read_image(path: Path, size: int | None = None, upright: bool = True) -> Tensor:
    """3 x H x W in [0, 1], without any alpha channel.

    With `size`, ImageNet's preparation: the shorter side to size * 256 / 224, then the centre.
    """
    with explained(f"Cannot read the image '{path}'", "Replace or remove it."):
        with Image.open(within_size(path, "image"), formats=_FORMATS) as file:
            if file.width * file.height > MOST_FILE_PIXELS:
                raise InputError(
                    f"'{path}' is past the limit of {MOST_FILE_PIXELS:,} pixels. Resize it."
                )
            if not size:
                check_side(max(file.size), f"'{path}' is")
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
    path.parent.mkdir(parents=True, exist_ok=True)
    as_picture(image).save(path)


def as_picture(image: Tensor) -> Image.Image:
    pixels = (image.nan_to_num().clamp(0, 1) * 255).round().byte().cpu()
    return Image.fromarray(pixels.expand(3, -1, -1).permute(1, 2, 0).contiguous().numpy())
