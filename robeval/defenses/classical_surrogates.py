"""scikit-image's denoisers again in torch, batched, to lend their gradients to the real ones."""

from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from robeval.defenses.recompute import recomputed

_HAAR = torch.tensor([[1.0, 1, 1, 1], [1, -1, 1, -1], [1, 1, -1, -1], [1, -1, -1, 1]]) / 2
_MEDIAN_OF_ABSOLUTE_NORMAL = 0.6744897501960817
_MOST_ITERATIONS, _TOLERANCE = 200, 2e-4


def haar_shrinkage(images: Tensor, sigma: float | None) -> Tensor:
    planes = images.flatten(0, 1)[:, None]
    levels = max(min(images.shape[2:]).bit_length() - 4, 1)
    return _shrunk(planes, levels, sigma).reshape(images.shape)


def _shrunk(planes: Tensor, levels: int, sigma: Tensor | float | None) -> Tensor:
    if not levels:
        return planes
    height, width = planes.shape[2:]
    filters = _HAAR.to(planes).view(4, 1, 2, 2)
    bands = F.conv2d(F.pad(planes, (0, width % 2, 0, height % 2), "replicate"), filters, stride=2)
    average, details = bands[:, :1], bands[:, 1:]
    if sigma is None:
        diagonal = details[:, 2].detach().flatten(1).abs()
        median = diagonal.where(diagonal > 1e-7, torch.nan).nanquantile(0.5, dim=1).nan_to_num()
        sigma = median.view(-1, 1, 1, 1) / _MEDIAN_OF_ABSOLUTE_NORMAL
    signal = details.square().mean((2, 3), keepdim=True) - sigma**2
    threshold = sigma**2 / signal.clamp_min(torch.finfo(planes.dtype).eps).sqrt()
    details = details - details.clamp(-threshold, threshold)
    bands = torch.cat([_shrunk(average, levels - 1, sigma), details], dim=1)
    return F.conv_transpose2d(bands, filters, stride=2)[:, :, :height, :width]


def total_variation(images: Tensor, weight: float) -> Tensor:
    """Chambolle's iterations. As in the library, each channel stops once its energy settles."""
    down, across, denoised = torch.zeros_like(images), torch.zeros_like(images), images
    energies: list[Tensor] = []
    moving = torch.ones_like(images[:, :, :1, :1], dtype=torch.bool)
    for _ in range(_MOST_ITERATIONS - 1):
        slope_down = F.pad(denoised.diff(dim=2), (0, 0, 0, 1))
        slope_across = F.pad(denoised.diff(dim=3), (0, 1))
        slope = (slope_down**2 + slope_across**2).clamp_min(1e-20).sqrt()
        energy = ((denoised - images) ** 2 + weight * slope).detach().sum((2, 3), keepdim=True)
        if energies:
            moving = moving & ((energies[-1] - energy).abs() >= _TOLERANCE * energies[0])
        if not moving.any():
            break
        energies.append(energy)
        damping = 1 + slope / (4 * weight)
        down, across = (down - slope_down / 4) / damping, (across - slope_across / 4) / damping
        divergence = F.pad(down, (0, 0, 1, 0)).diff(dim=2) + F.pad(across, (1, 0)).diff(dim=3)
        denoised = torch.where(moving, images - divergence, denoised)
    return denoised


def non_local_means(images: Tensor, patch_size: int, patch_distance: int, h: float) -> Tensor:
    radius = max(patch_size // 2, 1)
    padded = _reflected(images, radius + patch_distance)
    bandwidth = images.shape[1] * (h * (2 * radius + 1)) ** 2
    total, weight = torch.zeros_like(images), torch.zeros_like(images[:, :1])
    for row_shift in range(2 * patch_distance + 1):
        # Recomputed: the graph of all shifts at once is thousands of times the image.
        row = partial(_row_of_shifts, row_shift, radius, patch_distance, bandwidth)
        row_total, row_weight = recomputed(row, padded)
        total, weight = total + row_total, weight + row_weight
    return total / weight


def _row_of_shifts(
    row_shift: int, radius: int, reach: int, bandwidth: float, padded: Tensor
) -> tuple[Tensor, Tensor]:
    centre = padded[:, :, reach:-reach, reach:-reach]
    height, width = centre.shape[2:]
    shifted = padded[:, :, row_shift : row_shift + height].unfold(3, width, 1).transpose(2, 3)
    squares = (shifted - centre[:, :, None]).square().sum(1)
    # The library's fast mode sums a window one pixel smaller than the patch.
    side = 2 * radius
    window = squares.new_ones(squares.shape[1], 1, side, side)
    distances = F.conv2d(squares[:, :, 1:, 1:], window, groups=len(window)) / bandwidth
    weights = (torch.exp(-distances.clamp_max(5)) * (distances <= 5))[:, None]
    return (weights * shifted[..., radius:-radius, radius:-radius]).sum(2), weights.sum(2)


def _reflected(images: Tensor, margin: int) -> Tensor:
    """Reflection padding of any width; torch's own stops at the image's size."""
    for dimension in (2, 3):
        last = max(images.shape[dimension] - 1, 1)
        positions = torch.arange(-margin, images.shape[dimension] + margin, device=images.device)
        mirrored = last - (positions % (2 * last) - last).abs()
        images = images.index_select(dimension, mirrored.clamp_max(images.shape[dimension] - 1))
    return images
