"""`spandrel:FILE`: Real-ESRGAN and every other architecture that spandrel recognises."""

import textwrap
from collections import Counter

import spandrel
from spandrel.__helpers.size_req import pad_tensor
from spandrel.architectures.ESRGAN import ESRGAN
from torch import Tensor, nn

from robeval.errors import InputError
from robeval.models.network import LoadedNetwork, Network
from robeval.models.weights import Weights, read_checkpoint, refuse_faulty_keys


class Differentiable(nn.Module):
    """What spandrel's descriptor does, without the inference mode and clamp that cut gradients."""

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
        enlarged: Tensor = self.call(self.network, padded)
        return enlarged[..., : height * self.scale, : width * self.scale]


def load(file: str, scale: int, source: str | None = None) -> Network:
    # Not `read_weights`: the `model.` that it strips is part of the first ESRGAN's keys.
    checkpoint = read_checkpoint(file)
    if not isinstance(checkpoint, dict):
        raise InputError(f"'{file}' holds no state dict. Save `model.state_dict()` instead.")
    descriptor = _recognise(spandrel.canonicalize_state_dict(checkpoint), file)
    return LoadedNetwork(Differentiable(descriptor), source or f"spandrel:{file}")


def _recognise(weights: Weights, file: str) -> spandrel.ImageModelDescriptor[nn.Module]:
    try:
        descriptor = spandrel.ModelLoader().load_from_state_dict(dict(weights))
    except spandrel.UnsupportedModelError:
        descriptor = None
    except (KeyError, RuntimeError) as error:
        # torch names the faulty keys after its first line, and names them all.
        cause = textwrap.shorten(str(error).split("\n", 1)[-1], 160, placeholder=" ...")
        raise InputError(
            f"The keys of '{file}' do not fit the architecture that spandrel took it for "
            f"({type(error).__name__}: {cause}). Check that the checkpoint is complete."
        ) from error
    if not isinstance(descriptor, spandrel.ImageModelDescriptor):
        raise InputError(
            f"spandrel knows no image-to-image architecture with the keys of '{file}'. "
            "Use super-image:NAME for EDSR, MDSR and DRLN, or FILE.py:FACTORY."
        )
    if isinstance(descriptor.model, ESRGAN):
        refuse_faulty_keys({"unexpected": _dropped_keys(weights, descriptor.model)}, file)
    return descriptor


def _dropped_keys(weights: Weights, network: nn.Module) -> list[str]:
    """spandrel renames ESRGAN's keys and drops those it does not know, so compare the values."""
    loaded = Counter(map(_fingerprint, network.state_dict().values()))
    dropped = []
    for key, value in weights.items():
        loaded[fingerprint := _fingerprint(value)] -= 1
        if loaded[fingerprint] < 0:
            dropped.append(key)
    return dropped


def _fingerprint(value: Tensor) -> int:
    return hash(value.detach().float().numpy().tobytes())
