"""The network of "Wide Residual Networks", in the two layouts of published CIFAR checkpoints."""

import itertools
import re
from dataclasses import dataclass

import torch.nn.functional as F
from torch import Tensor, nn

from robeval.models.weights import Weights


@dataclass(frozen=True)
class Layout:
    """What a family of checkpoints calls its layers, and the two things that its keys hide."""

    stem: str
    stages: tuple[str, str, str]
    block: tuple[str, str, str, str, str]
    final_norm: str
    head: str
    activation: type[nn.Module]
    tensorflow_padding: bool


TRADES = Layout(
    stem="conv1",
    stages=("block1.layer", "block2.layer", "block3.layer"),
    block=("bn1", "conv1", "bn2", "conv2", "convShortcut"),
    final_norm="bn1",
    head="fc",
    activation=nn.ReLU,
    tensorflow_padding=False,
)
DEEPMIND = Layout(
    stem="init_conv",
    stages=("layer.0.block", "layer.1.block", "layer.2.block"),
    block=("batchnorm_0", "conv_0", "batchnorm_1", "conv_1", "shortcut"),
    final_norm="batchnorm",
    head="logits",
    activation=nn.SiLU,
    tensorflow_padding=True,
)


class Block(nn.Module):
    def __init__(self, layout: Layout, inputs: int, outputs: int, stride: int) -> None:
        super().__init__()
        self.pads_unevenly = layout.tensorflow_padding and stride == 2
        self.activation = layout.activation()
        layers = [
            nn.BatchNorm2d(inputs),
            nn.Conv2d(inputs, outputs, 3, stride, 0 if self.pads_unevenly else 1, bias=False),
            nn.BatchNorm2d(outputs),
            nn.Conv2d(outputs, outputs, 3, 1, 1, bias=False),
        ]
        if inputs != outputs:
            layers.append(nn.Conv2d(inputs, outputs, 1, stride, bias=False))
        for name, layer in zip(layout.block, layers, strict=False):
            self.add_module(name, layer)

    def forward(self, features: Tensor) -> Tensor:
        activation, first_norm, first_conv, second_norm, second_conv, *projection = self.children()
        branch = activation(first_norm(features))
        shortcut: Tensor = projection[0](branch) if projection else features
        if self.pads_unevenly:
            # TensorFlow's SAME: an even side is padded only at its end.
            height, width = branch.shape[2:]
            branch = F.pad(branch, (width % 2, 1, height % 2, 1))
        residual: Tensor = second_conv(activation(second_norm(first_conv(branch))))
        return shortcut + residual


def wide_resnet(layout: Layout, depth: int, width: int, classes: int = 10) -> nn.Module:
    layers: dict[str, nn.Module] = {layout.stem: nn.Conv2d(3, 16, 3, padding=1, bias=False)}
    channels = 16
    for stage, index in itertools.product(range(3), range((depth - 4) // 6)):
        inputs, channels = channels, 16 * width * 2**stage
        stride = 2 if stage > 0 and index == 0 else 1
        layers[f"{layout.stages[stage]}.{index}"] = Block(layout, inputs, channels, stride)
    layers[layout.final_norm] = nn.BatchNorm2d(channels)
    layers["activation"] = layout.activation()
    # Global, where the published code pools 8x8 and so gives a 64x64 image four rows of logits.
    layers["pool"] = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten())
    layers[layout.head] = nn.Linear(channels, classes)
    return _nested_sequence(layers)


def wide_resnet_for(weights: Weights, layout: Layout, depth: int, width: int) -> nn.Module:
    """A network of the size that `weights` has, given the `depth` and `width` it should have."""
    head = weights.get(f"{layout.head}.weight")
    pattern = re.compile(rf"(?:{'|'.join(map(re.escape, layout.stages))})\.(\d+)\.")
    indices = [int(match[1]) for key in weights if (match := pattern.match(key))]
    if head is None or not indices:
        return wide_resnet(layout, depth, width)
    # The longest stage sets the depth, so that blocks lost from another count as missing.
    found_depth, found_width = 6 * (max(indices) + 1) + 4, max(1, head.shape[-1] // 64)
    if found_width == width:
        # Fewer blocks at the published width are a damaged file rather than another network.
        found_depth = max(found_depth, depth)
    return wide_resnet(layout, found_depth, found_width, classes=len(head))


def _nested_sequence(layers: dict[str, nn.Module]) -> nn.Module:
    """The layers run in order, each under its dotted path."""
    root = nn.Sequential()
    for path, layer in layers.items():
        *groups, name = path.split(".")
        parent: nn.Module = root
        for group in groups:
            if not hasattr(parent, group):
                parent.add_module(group, nn.Sequential())
            parent = parent.get_submodule(group)
        parent.add_module(name, layer)
    return root
