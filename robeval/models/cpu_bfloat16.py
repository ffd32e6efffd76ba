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


def _choose_attention(layer: Any, inputs: tuple[Tensor, ...]) -> None:
    """Plain matrix products are quicker than the fused kernel, but keep the attention's weights.

    So they serve only where those take no more room than the features.
    """
    from diffusers.models.attention_processor import AttnProcessor, AttnProcessor2_0

    pixels = inputs[0][0].numel() // layer.query_dim
    small = layer.heads * pixels <= layer.query_dim
    layer.set_processor(AttnProcessor() if small else AttnProcessor2_0())


def use_quick_bfloat16(module: nn.Module) -> None:
    for layer in module.modules():
        if type(layer) is nn.GroupNorm and layer.affine:
            layer.__class__ = ChannelwiseGroupNorm
        elif type(getattr(layer, "processor", None)).__name__ == "AttnProcessor2_0":
            layer.register_forward_pre_hook(_choose_attention)
