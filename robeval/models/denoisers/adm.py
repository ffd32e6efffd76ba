"""`adm:FILE`: an unconditional guided-diffusion checkpoint, such as 256x256_diffusion_uncond.pt.

From "Diffusion Models Beat GANs on Image Synthesis". The weights go into diffusers' `UNet2DModel`.
Sizes come from the file. It does not record the width of an attention head, the order of the fused
projection or the noise schedule, so these are taken from that checkpoint: 64, head by head, linear.
"""

from itertools import count
from typing import Any

import torch

from robeval.errors import InputError
from robeval.models.denoiser import Denoiser
from robeval.models.denoisers.diffusers import as_denoiser
from robeval.models.key_conversion import (
    Origins,
    from_convolution,
    from_fused,
    load_converted,
    renamed,
    shape_of,
)
from robeval.models.weights import Weights, read_weights

HEAD_WIDTH = 64

_END_LAYERS = {
    "time_embedding.linear_1": "time_embed.0",
    "time_embedding.linear_2": "time_embed.2",
    "conv_in": "input_blocks.0.0",
    "conv_norm_out": "out.0",
    "conv_out": "out.2",
}
_BLOCK_LAYERS = {
    "norm1": "in_layers.0",
    "conv1": "in_layers.2",
    "time_emb_proj": "emb_layers.1",
    "norm2": "out_layers.0",
    "conv2": "out_layers.3",
}


def load(reference: str) -> Denoiser:
    from diffusers import UNet2DModel

    weights = read_weights(reference)
    if "label_emb.weight" in weights:
        raise InputError(
            f"'{reference}' is class-conditional, and a purifier does not know the label. "
            "Use an unconditional checkpoint, such as 256x256_diffusion_uncond.pt."
        )
    config = _config(weights, reference)
    with torch.device("meta"):
        unet = UNet2DModel(**config)
    load_converted(unet, weights, _origins(unet), reference)
    return as_denoiser(unet, f"adm:{reference}")


def _config(weights: Weights, source: str) -> dict[str, Any]:
    channels = shape_of(weights, "input_blocks.0.0.weight", source)[1]
    depth = _depth(weights)
    # Each scale has `depth` input blocks and then, but for the last, one that halves the image.
    widths: list[int] = []
    attends: list[bool] = []
    for index in count(1, depth + 1):
        key = f"input_blocks.{index}.0.in_layers.2.weight"
        if widths and key not in weights:
            break
        widths.append(shape_of(weights, key, source)[0])
        attends.append(f"input_blocks.{index}.1.qkv.weight" in weights)
    # The middle block, at the last width, always attends.
    for width, attending in zip(widths, [*attends[:-1], True], strict=True):
        if attending and width % HEAD_WIDTH:
            raise InputError(
                f"'{source}' attends over {width} channels, which do not split into heads of "
                f"{HEAD_WIDTH}. Build the network yourself and name it as FILE.py:FACTORY."
            )
    return {
        "in_channels": channels,
        "out_channels": shape_of(weights, "out.2.weight", source)[0],
        "block_out_channels": widths,
        "layers_per_block": depth,
        "down_block_types": [
            "AttnDownBlock2D" if a else "ResnetDownsampleBlock2D" for a in attends
        ],
        "up_block_types": [
            "AttnUpBlock2D" if a else "ResnetUpsampleBlock2D" for a in attends[::-1]
        ],
        "downsample_type": "resnet",
        "upsample_type": "resnet",
        "resnet_time_scale_shift": "scale_shift",
        "attention_head_dim": HEAD_WIDTH,
        # With scale-shift conditioning, the middle attention has no norm unless this is given.
        "attn_norm_num_groups": 32,
    }


def _depth(weights: Weights) -> int:
    """Blocks a scale. The decoder has one more, and the last of those also doubles the image."""
    for index in count():
        doubles = any(f"output_blocks.{index}.{i}.in_layers.2.weight" in weights for i in (1, 2))
        if doubles or f"output_blocks.{index + 1}.0.in_layers.2.weight" not in weights:
            break
    return index


def _origins(unet: Any) -> Origins:
    origins = renamed("", "", _END_LAYERS)
    for theirs, parts in _groups(unet).items():
        for index, ours in enumerate(parts):
            if ".attentions." in ours:
                origins |= _attention_origins(f"{ours}.", f"{theirs}.{index}.")
                continue
            projects = unet.get_submodule(ours).conv_shortcut is not None
            shortcut = {"conv_shortcut": "skip_connection"} if projects else {}
            origins |= renamed(f"{ours}.", f"{theirs}.{index}.", _BLOCK_LAYERS | shortcut)
    return origins


def _groups(unet: Any) -> dict[str, list[str]]:
    """Each of the file's numbered groups of layers, with the UNet's names for its members."""
    inputs: list[list[str]] = []
    for index, scale in enumerate(unet.down_blocks):
        inputs += _blocks_with_attention(f"down_blocks.{index}", scale)
        if scale.downsamplers:
            inputs.append([f"down_blocks.{index}.downsamplers.0"])
    outputs: list[list[str]] = []
    for index, scale in enumerate(unet.up_blocks):
        outputs += _blocks_with_attention(f"up_blocks.{index}", scale)
        if scale.upsamplers:
            outputs[-1].append(f"up_blocks.{index}.upsamplers.0")
    return {
        **{f"input_blocks.{index}": parts for index, parts in enumerate(inputs, start=1)},
        "middle_block": ["mid_block.resnets.0", "mid_block.attentions.0", "mid_block.resnets.1"],
        **{f"output_blocks.{index}": parts for index, parts in enumerate(outputs)},
    }


def _blocks_with_attention(name: str, scale: Any) -> list[list[str]]:
    kinds = ["resnets", "attentions"] if hasattr(scale, "attentions") else ["resnets"]
    return [[f"{name}.{kind}.{index}" for kind in kinds] for index in range(len(scale.resnets))]


def _attention_origins(ours: str, theirs: str) -> Origins:
    return (
        renamed(ours, theirs, {"group_norm": "norm"})
        | from_convolution(f"{ours}to_out.0", f"{theirs}proj_out")
        | from_fused([f"{ours}to_{name}" for name in "qkv"], f"{theirs}qkv", HEAD_WIDTH)
    )
