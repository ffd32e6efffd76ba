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
# Images go in pieces of this many numbers, whose temporaries stay in the processor's cache.
_PIECE_SIZE = 2**20


def _spectra(lines: Tensor) -> Tensor:
    """From lines x pixels x rest to tiles x 6 x rest."""
    return _times(_INPUT, lines.unfold(1, 6, 4).mT.flatten(0, 1))


def _times(matrix: Tensor, tiles: Tensor, out: Tensor | None = None) -> Tensor:
    return torch.bmm(matrix.expand(len(tiles), -1, -1), tiles, out=out)


def _convolve(images: Tensor, filters: Tensor) -> Tensor:
    """Down the columns, and then along each of the six rows of frequencies in turn."""
    (count, inputs, height, width), outputs = images.shape, filters.shape[-1]
    result = images.new_empty(count, height // 4, 4, width * outputs)
    size = max(1, _PIECE_SIZE // (height * width * max(inputs, outputs)))
    for piece, target in zip(images.split(size), result.split(size), strict=True):
        padded = F.pad(piece.permute(0, 2, 3, 1), (0, 0, 1, 1, 1, 1))
        rows = _spectra(padded.flatten(2)).unflatten(2, (-1, inputs))
        filtered = images.new_empty(len(rows), 6, width * outputs)
        for row in range(6):
            products = torch.bmm(_spectra(rows[:, row]).transpose(0, 1), filters[row])
            filtered[:, row] = _times(_OUTPUT, products.transpose(0, 1)).view(len(rows), -1)
        _times(_OUTPUT, filtered, out=target.flatten(0, 1))
    return result.view(count, height, width, outputs).permute(0, 3, 1, 2)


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
            self.transformed[transposed] = spectra.contiguous()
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
