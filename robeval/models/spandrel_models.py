"""`spandrel:FILE`: Real-ESRGAN and every other architecture that spandrel recognises."""

import spandrel
from spandrel.__helpers.size_req import pad_tensor
from torch import Tensor, nn

from robeval.errors import InputError
from robeval.models.network import LoadedNetwork, Network
from robeval.models.weights import read_weights


class Differentiable(nn.Module):
    """What spandrel's descriptor does, without its inference mode and clamp, which cut gradients."""

    def __init__(self, descriptor: spandrel.ImageModelDescriptor[nn.Module]) -> None:
        super().__init__()
        self.network = descriptor.model
        self.call = descriptor._call_fn
        self.sizes = descriptor.size_requirements
        self.scale = descriptor.scale

    def forward(self, images: Tensor) -> Tensor:
        height, width = images.shape[2:]
        # Several architectures call `.view` on activations that are laid out like their input.
        padded = pad_tensor(images.contiguous(), self.sizes)[1]
        return self.call(self.network, padded)[..., : height * self.scale, : width * self.scale]


def load_upscaler(file: str, scale: int, source: str | None = None) -> Network:
    weights = spandrel.canonicalize_state_dict(read_weights(file))
    try:
        descriptor = spandrel.ModelLoader().load_from_state_dict(weights)
    except spandrel.UnsupportedModelError:
        descriptor = None
    if not isinstance(descriptor, spandrel.ImageModelDescriptor):
        raise InputError(
            f"spandrel knows no image-to-image architecture with the keys of '{file}'. "
            "Use super-image:NAME for EDSR, MDSR and DRLN, or FILE.py:FACTORY."
        )
    return LoadedNetwork(Differentiable(descriptor), source or f"spandrel:{file}")
