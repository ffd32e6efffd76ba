"""The one contract on images: floating-point N x C x H x W, in [0, 1]."""

import torch
from torch import Tensor

from robeval.errors import InputError
from robeval.limits import LARGEST_SIDE

# Attacks that estimate gradients by finite differences query just outside the range.
_SLACK = 0.1


def check_side(side: int, subject: str) -> None:
    if side > LARGEST_SIDE:
        raise InputError(
            f"{subject} {side} pixels across, past the limit of {LARGEST_SIDE}. "
            "Resize first, or use --image-size."
        )


def check_images(images: Tensor, slack: bool = False) -> None:
    if images.ndim != 4 or images.shape[1] not in (1, 3) or not images.numel():
        raise InputError(
            f"The images have shape {tuple(images.shape)}. "
            "Give a batch of N x C x H x W with 1 or 3 channels."
        )
    check_side(max(images.shape[2:]), "The images are")
    if not images.is_floating_point():
        raise InputError(f"The images are {images.dtype}. Divide them by 255.")
    low, high = torch.stack(images.detach().aminmax()).tolist()
    margin = _SLACK if slack else 1e-6
    if -margin <= low and high <= 1 + margin:
        return
    if low != low:
        raise InputError("The images contain NaN. Give pixel values in [0, 1].")
    remedy = (
        "Divide them by 255."
        if low >= 0 and high > 3
        else "Undo any normalisation, and normalise inside the classifier."
    )
    raise InputError(f"The images span [{low:.4g}, {high:.4g}], outside [0, 1]. {remedy}")
