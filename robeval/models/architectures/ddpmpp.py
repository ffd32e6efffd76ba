"""The DDPM++ U-Net, which score_sde's and EDM's CIFAR-10 checkpoints share.

From "Score-Based Generative Modeling through Stochastic Differential Equations".
"""

import math
from collections.abc import Sequence
from typing import Literal, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

# Each residual sum is scaled back to the variance of one of its terms.
_RESCALE = math.sqrt(0.5)


class Scale(NamedTuple):
    """One resolution of the U-Net; `depth` counts its encoder blocks."""

    width: int
    depth: int
    attends: bool


def _norm(width: int) -> nn.GroupNorm:
    return nn.GroupNorm(min(width // 4, 32), width, eps=1e-6)


class Attention(nn.Module):
    """Self-attention over pixels, with one head. Second derivatives need the MATH backend."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm = _norm(width)
        self.query, self.key, self.value, self.out = (nn.Linear(width, width) for _ in range(4))

    def forward(self, features: Tensor) -> Tensor:
        pixels = self.norm(features).permute(0, 2, 3, 1)
        tokens = pixels.flatten(1, 2)[:, None]  # The fused kernels need an axis for the heads.
        mixed = F.scaled_dot_product_attention(
            self.query(tokens), self.key(tokens), self.value(tokens)
        )
        update: Tensor = self.out(mixed).reshape(pixels.shape).permute(0, 3, 1, 2)
        return (features + update) * _RESCALE


class Block(nn.Module):
    """A residual block that may change the resolution, and may end in attention."""

    def __init__(
        self,
        inputs: int,
        width: int,
        embedding_width: int,
        *,
        resize: Literal["down", "up"] | None = None,
        attends: bool = False,
    ) -> None:
        super().__init__()
        self.resize = resize
        self.silu = nn.SiLU()
        self.norm1 = _norm(inputs)
        self.conv1 = nn.Conv2d(inputs, width, 3, padding=1)
        self.time = nn.Linear(embedding_width, width)
        self.norm2 = _norm(width)
        self.conv2 = nn.Conv2d(width, width, 3, padding=1)
        self.shortcut = nn.Conv2d(inputs, width, 1) if resize or inputs != width else None
        self.attention = Attention(width) if attends else None

    def forward(self, features: Tensor, embedding: Tensor) -> Tensor:
        update = self.conv1(self._resized(self.silu(self.norm1(features))))
        update = update + self.time(embedding)[:, :, None, None]
        update = self.conv2(self.silu(self.norm2(update)))
        if self.shortcut is not None:
            features = self.shortcut(self._resized(features))
        output: Tensor = (features + update) * _RESCALE
        if self.attention is not None:
            output = self.attention(output)
        return output

    def _resized(self, features: Tensor) -> Tensor:
        if self.resize == "down":
            return F.avg_pool2d(features, 2)
        return F.interpolate(features, scale_factor=2.0) if self.resize == "up" else features


class DDPMpp(nn.Module):
    """Maps images and one real-valued timestep an image to an output of the images' shape."""

    def __init__(self, channels: int, stem_width: int, scales: Sequence[Scale]) -> None:
        super().__init__()
        embedding_width = 4 * stem_width
        self.size_multiple: int = 2 ** (len(scales) - 1)
        self.embed1 = nn.Linear(stem_width, embedding_width)
        self.embed2 = nn.Linear(embedding_width, embedding_width)
        self.stem = nn.Conv2d(channels, stem_width, 3, padding=1)

        self.encoder = nn.ModuleList()
        skips = [stem_width]
        for index, (width, depth, attends) in enumerate(scales):
            if index:
                self.encoder.append(Block(skips[-1], skips[-1], embedding_width, resize="down"))
                skips.append(skips[-1])
            for _ in range(depth):
                self.encoder.append(Block(skips[-1], width, embedding_width, attends=attends))
                skips.append(width)

        inputs = skips[-1]
        self.middle = nn.ModuleList(
            Block(inputs, inputs, embedding_width, attends=attends) for attends in (True, False)
        )

        self.decoder = nn.ModuleList()
        for index, (width, depth, attends) in enumerate(reversed(scales)):
            if index:
                self.decoder.append(Block(inputs, inputs, embedding_width, resize="up"))
            # Unlike the encoder, the decoder attends only once a scale, at its end.
            for last in [False] * depth + [True]:
                self.decoder.append(
                    Block(inputs + skips.pop(), width, embedding_width, attends=attends and last)
                )
                inputs = width

        self.norm, self.silu = _norm(inputs), nn.SiLU()
        self.head = nn.Conv2d(inputs, channels, 3, padding=1)

    def blocks(self) -> dict[str, Block]:
        """The blocks by name, in the order in which they run."""
        return {name: part for name, part in self.named_modules() if isinstance(part, Block)}

    def forward(self, images: Tensor, timestep: Tensor) -> Tensor:
        embedding = self._embed(timestep)
        skips = [self.stem(images)]
        for block in self.encoder:
            skips.append(block(skips[-1], embedding))
        features = skips[-1]
        for block in self.middle:
            features = block(features, embedding)
        for block in self.decoder:
            if not block.resize:
                features = torch.cat([features, skips.pop()], dim=1)
            features = block(features, embedding)
        output: Tensor = self.head(self.silu(self.norm(features)))
        return output

    def _embed(self, timestep: Tensor) -> Tensor:
        # Angles reach 999 radians, which bfloat16 would round to a multiple of 4.
        dtype = self.embed1.weight.dtype
        precise = torch.promote_types(dtype, torch.float32)
        count = self.embed1.in_features // 2
        exponents = torch.arange(count, dtype=precise, device=timestep.device) / (count - 1)
        angles = timestep.to(precise)[:, None] * 10_000**-exponents
        waves = torch.cat([angles.sin(), angles.cos()], dim=1).to(dtype)
        return F.silu(self.embed2(F.silu(self.embed1(waves))))
