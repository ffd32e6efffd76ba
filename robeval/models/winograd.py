"""Winograd's F(4x4, 3x3) convolution, which cuDNN has and PyTorch's CPU kernels lack.

From "Fast Algorithms for Convolutional Neural Networks": a quarter of the multiplications, the
same result up to float32 rounding.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

_INPUT = torch.tensor(
    [
        [4.0, 0, -5, 0, 1, 0],
        [0, -4, -4, 1, 1, 0],
        [0, 4, -4, -1, 1, 0],
        [0, -2, -1, 2, 1, 0],
        [0, 2, -1, -2, 1, 0],
        [0, 4, 0, -5, 0, 1],
    ]
).float()
_FILTER = (
    torch.tensor([[6, 0, 0], [-4, -4, -4], [-4, 4, -4], [1, 2, 4], [1, -2, 4], [0, 0, 24]]) / 24
).float()
_OUTPUT = torch.tensor(
    [[1.0, 1, 1, 1, 1, 0], [0, 1, -1, 2, -2, 0], [0, 1, 1, 4, 4, 0], [0, 1, -1, 8, -8, 1]]
).float()

# Below these, the transforms or the reading of the larger filters cost more than they save.
_MIN_CHANNELS = 128
_MIN_TILES = 32
# Transformed filters take eight times the memory, which the very widest layers cannot afford.
_MAX_FILTERS = 512 * 1024
# Tiles are transformed in pieces that stay in the processor's cache.
_PIECE_BYTES = 2**24


def _convolve(images: Tensor, filters: Tensor) -> Tensor:
    count, channels, height, width = images.shape
    result = images.new_empty(count, height // 4, 4, width // 4, 4, filters.shape[2])
    rows = max(1, _PIECE_BYTES // (9 * height * width * max(filters.shape[1:])))
    for piece, target in zip(images.split(rows), result.split(rows), strict=True):
        padded = F.pad(piece.permute(0, 2, 3, 1), (0, 0, 1, 1, 1, 1))
        tiles = padded.unfold(1, 6, 4).unfold(2, 6, 4).permute(4, 5, 0, 1, 2, 3).reshape(6, -1)
        spectra = _INPUT @ (_INPUT @ tiles).view(6, 6, -1)
        products = spectra.view(36, -1, channels) @ filters
        tiles = _OUTPUT @ (_OUTPUT @ products.view(6, -1)).view(4, 6, -1)
        in_tile_order = target.permute(2, 4, 0, 1, 3, 5)
        in_tile_order.copy_(tiles.view(in_tile_order.shape))
    return result.view(count, height, width, -1).permute(0, 3, 1, 2)


class _Convolution(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, images: Tensor, layer: "WinogradConv2d", transposed: bool) -> Tensor:
        ctx.layer, ctx.transposed = layer, transposed
        # Detached, since autograd forbids in-place changes to a view made here.
        return _convolve(images, layer.filters(transposed)).detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return _Convolution.apply(gradient, ctx.layer, not ctx.transposed), None, None


class WinogradConv2d(nn.Conv2d):
    """A frozen 3x3 convolution that takes the faster route for float32 batches on a CPU."""

    transformed: dict[bool, Tensor]
    transformed_from: tuple[int, int] | None = None

    def filters(self, transposed: bool) -> Tensor:
        if self.transformed_from != (current := (self.weight.data_ptr(), self.weight._version)):
            self.transformed, self.transformed_from = {}, current
        if transposed not in self.transformed:
            weight = self.weight.flip(2, 3).transpose(0, 1) if transposed else self.weight
            spectra = torch.einsum("ai,bj,kcij->abck", _FILTER, _FILTER, weight)
            self.transformed[transposed] = spectra.flatten(0, 1).contiguous()
        return self.transformed[transposed]

    def forward(self, input: Tensor) -> Tensor:
        count, _, height, width = input.shape
        fits = height % 4 == width % 4 == 0 and count * height * width >= 16 * _MIN_TILES
        if self.weight.requires_grad or not (fits and input.is_cpu and input.dtype == _INPUT.dtype):
            return super().forward(input)
        output: Tensor = _Convolution.apply(input, self, False)
        return output if self.bias is None else output.add_(self.bias[:, None, None])


def use_winograd(module: nn.Module) -> nn.Module:
    for layer in module.modules():
        if (
            type(layer) is nn.Conv2d
            and (layer.kernel_size, layer.stride, layer.dilation) == ((3, 3), (1, 1), (1, 1))
            and (layer.padding, layer.padding_mode, layer.groups) == ((1, 1), "zeros", 1)
            and min(layer.in_channels, layer.out_channels) >= _MIN_CHANNELS
            and layer.in_channels * layer.out_channels <= _MAX_FILTERS
        ):
            layer.__class__ = WinogradConv2d
    return module
