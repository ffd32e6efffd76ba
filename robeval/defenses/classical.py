"""Classical denoisers and codecs. Each runs the real library routine, which has no gradient."""

import io
import warnings
from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from pydantic import Field, PositiveFloat, PositiveInt
from torch import Tensor

from robeval.defenses import classical_surrogates as surrogates
from robeval.defenses.stage import Stage, register_stage
from robeval.noise import Noise

Pixels = NDArray[np.floating]


class LibraryStage(Stage):
    def filter(self, image: Pixels) -> Pixels:
        """One image, with its channels last."""
        raise NotImplementedError(f"{type(self).__name__} has no filter method")

    def likeness(self) -> Callable[[Tensor], Tensor] | None:
        """The same filter on a batch, in torch."""
        return None

    def transform(self, images: Tensor, noise: Noise) -> Tensor:
        batch = images.detach().permute(0, 2, 3, 1).contiguous().cpu().numpy()
        filtered = np.stack([self.filter(image).reshape(image.shape) for image in batch])
        return torch.from_numpy(filtered).permute(0, 3, 1, 2).to(images)

    def surrogate(self) -> Stage | None:
        function = self.likeness()
        return super().surrogate() or (function and _Function(function=function, clamp=self.clamp))


class _Function(Stage):
    function: Callable[[Tensor], Tensor]

    def transform(self, images: Tensor, noise: Noise) -> Tensor:
        return self.function(images)


@register_stage("wavelet")
class Wavelet(LibraryStage):
    """Soft thresholding of Haar coefficients by BayesShrink, channel by channel."""

    sigma: PositiveFloat | None = None
    """The noise's standard deviation; estimated from each image by default."""

    def filter(self, image: Pixels) -> Pixels:
        from skimage.restoration import denoise_wavelet

        # A flat image has no detail coefficients to estimate the noise from.
        with np.errstate(all="ignore"), warnings.catch_warnings(action="ignore"):
            filtered: Pixels = denoise_wavelet(image, self.sigma, channel_axis=-1)
        return np.where(np.isnan(filtered), image, filtered)

    def likeness(self) -> Callable[[Tensor], Tensor]:
        return partial(surrogates.haar_shrinkage, sigma=self.sigma)


@register_stage("total-variation")
class TotalVariation(LibraryStage):
    """Chambolle's algorithm, channel by channel."""

    weight: PositiveFloat = 0.1

    def filter(self, image: Pixels) -> Pixels:
        from skimage.restoration import denoise_tv_chambolle

        filtered: Pixels = denoise_tv_chambolle(image, self.weight, channel_axis=-1)
        return filtered

    def likeness(self) -> Callable[[Tensor], Tensor]:
        return partial(surrogates.total_variation, weight=self.weight)


@register_stage("non-local-means")
class NonLocalMeans(LibraryStage):
    patch_size: PositiveInt = 7
    patch_distance: PositiveInt = 11
    h: PositiveFloat = 0.1

    def filter(self, image: Pixels) -> Pixels:
        from skimage.restoration import denoise_nl_means

        sizes = (self.patch_size, self.patch_distance)
        filtered: Pixels = denoise_nl_means(image, *sizes, self.h, channel_axis=-1)
        return filtered

    def likeness(self) -> Callable[[Tensor], Tensor]:
        return partial(
            surrogates.non_local_means,
            patch_size=self.patch_size,
            patch_distance=self.patch_distance,
            h=self.h,
        )


@register_stage("jpeg")
class JPEG(LibraryStage):
    """Pillow's codec, with its default 4:2:0 chroma subsampling."""

    quality: int = Field(default=75, ge=1, le=100)

    def filter(self, image: Pixels) -> Pixels:
        pixels, file = np.rint(image.clip(0, 1) * 255).astype(np.uint8), io.BytesIO()
        picture = Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels)
        picture.save(file, "JPEG", quality=self.quality)
        return np.asarray(Image.open(file), dtype=image.dtype) / 255


@register_stage("bit-depth")
class BitDepth(Stage):
    bits: int = Field(default=4, ge=1, le=16)

    def transform(self, images: Tensor, noise: Noise) -> Tensor:
        top: int = 2**self.bits - 1
        return (images.clamp(0, 1) * top).round() / top
