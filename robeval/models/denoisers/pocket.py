"""`pocket`: the small CIFAR-10 denoiser that ships in the package."""

from robeval.models.architectures import pocket
from robeval.models.denoiser import Denoiser
from robeval.models.denoisers.diffusers import as_denoiser


def load(_: str) -> Denoiser:
    return as_denoiser(pocket.trained(pocket.unet(), "unet"), "pocket")
