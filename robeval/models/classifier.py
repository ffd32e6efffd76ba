"""One calling convention for every classifier: [0, 1] images in, logits out."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from robeval.models.network import Network, as_network
from robeval.models.references import load_reference


class Preprocessed(nn.Module):
    """A classifier with its own size and normalisation inside.

    Images below `size` are enlarged. Larger ones are reduced only for a network of `fixed_size`,
    so that a convolutional one can classify a super-resolved image as it is.
    """

    mean: Tensor
    std: Tensor

    def __init__(
        self,
        network: nn.Module,
        mean: Sequence[float],
        std: Sequence[float],
        size: Sequence[int],
        fixed_size: bool = False,
    ) -> None:
        super().__init__()
        self.network = network
        self.size = tuple(size)
        self.fixed_size = fixed_size
        self.register_buffer("mean", torch.tensor(mean).view(-1, 1, 1))
        self.register_buffer("std", torch.tensor(std).view(-1, 1, 1))

    def forward(self, images: Tensor) -> object:
        size = tuple(images.shape[2:])
        if size != self.size and (self.fixed_size or min(size) < min(self.size)):
            images = F.interpolate(images, self.size, mode="bicubic", antialias=True)
        return self.network((images - self.mean) / self.std)


def load_classifier(model: str | nn.Module) -> Network:
    """A module from [0, 1] images to logits, given a reference such as `timm:resnet50.a1_in1k`."""
    loaded = load_reference("classifier", model, "classifiers") if isinstance(model, str) else model
    return as_network(loaded, model)
