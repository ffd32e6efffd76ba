"""Ways round the two kernels that are slow in bfloat16 on a CPU: group norm and attention."""

from typing import Any

import torch
from torch import Tensor, nn


class ChannelwiseGroupNorm(nn.GroupNorm):
    """Sums all channels at once. On channels-last input, torch's kernel takes a group at a time,
    which leaves most of each vector register empty.
    """

    def forward(self, input: Tensor) -> Tensor:
        # Centred first, since bfloat16 has too few digits for a difference of two moments.
        centred = input + self._group_means(input).neg().to(input.dtype)
        inverse = (self._group_means(centred * centred) + self.eps).rsqrt()
        return self.scaled(centred, (self.weight.view_as(inverse[0]) * inverse).to(input.dtype))

    def scaled(self, centred: Tensor, scale: Tensor) -> Tensor:
        return torch.addcmul(self.bias.view_as(scale[0]), centred, scale)

    def _group_means(self, features: Tensor) -> Tensor:
        sums = features.sum(tuple(range(2, features.ndim)), keepdim=True)
        groups = sums.float().view(len(sums), self.num_groups, -1)
        means = groups.mean(2, keepdim=True) * (sums.numel() / features.numel())
        return means.expand_as(groups).reshape(sums.shape)


def use_quick_bfloat16(module: nn.Module) -> None:
    from diffusers.models.attention_processor import AttnProcessor, AttnProcessor2_0

    layer: Any
    for layer in module.modules():
        if type(layer) is nn.GroupNorm and layer.affine:
            layer.__class__ = ChannelwiseGroupNorm
        elif isinstance(getattr(layer, "processor", None), AttnProcessor2_0):
            # Plain matrix products reach the processor's bfloat16 units; the fused kernel does not.
            layer.set_processor(AttnProcessor())
