"""The pocket networks: small configurations of library architectures, and their weights."""

from pathlib import Path

from torch import nn

from robeval.models.weights import load_strictly, read_weights

WEIGHTS = Path(__file__).parents[1] / "pocket_weights"
PIXEL_MEAN = (0.4914, 0.4822, 0.4465)
PIXEL_STD = (0.2470, 0.2435, 0.2616)


def trained(network: nn.Module, name: str) -> nn.Module:
    return load_strictly(network, read_weights(WEIGHTS / f"{name}.safetensors"), "pocket")


def classifier() -> nn.Module:
    """A three-block timm ResNet for CIFAR-10 images normalised by `PIXEL_MEAN` and `PIXEL_STD`."""
    from timm.models.byobnet import ByoBlockCfg, ByobNet, ByoModelCfg

    blocks = tuple(
        ByoBlockCfg(type="basic", d=1, c=width, s=stride)
        for width, stride in ((64, 1), (128, 2), (192, 2))
    )
    config = ByoModelCfg(blocks=blocks, stem_chs=64, stem_type="3x3", stem_pool="")
    network: nn.Module = ByobNet(config, num_classes=10, zero_init_last=False)
    return network


def upscaler() -> nn.Module:
    """spandrel's Real-ESRGAN Compact at x2."""
    from spandrel.architectures.Compact import Compact

    network: nn.Module = Compact(num_feat=32, num_conv=4, upscale=2)
    return network


def unet() -> nn.Module:
    """A diffusers UNet on 2x2 patches, which is twice as fast on a CPU as one on pixels."""
    from diffusers import UNet2DModel

    network: nn.Module = UNet2DModel(
        sample_size=16,
        in_channels=12,
        out_channels=12,
        block_out_channels=(32, 48),
        layers_per_block=1,
        down_block_types=("DownBlock2D",) * 2,
        up_block_types=("UpBlock2D",) * 2,
        norm_num_groups=4,
        add_attention=False,
    )
    return network
