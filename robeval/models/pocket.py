"""`pocket`: the small CIFAR-10 networks that ship in the package."""

from pathlib import Path

from torch import nn

from robeval.models import pocket_architectures as architectures
from robeval.models.classifier import Preprocessed
from robeval.models.denoiser import Denoiser
from robeval.models.diffusers_models import as_denoiser
from robeval.models.network import LoadedNetwork, Network
from robeval.models.weights import load_strictly, read_weights

WEIGHTS = Path(__file__).with_name("pocket_weights")


def _trained(network: nn.Module, name: str) -> nn.Module:
    return load_strictly(network, read_weights(WEIGHTS / f"{name}.safetensors"), "pocket")


def load_classifier(_: str) -> Network:
    network = _trained(architectures.classifier(), "classifier")
    model = Preprocessed(network, architectures.PIXEL_MEAN, architectures.PIXEL_STD, (32, 32))
    return LoadedNetwork(model, "pocket")


def load_upscaler(_: str, scale: int) -> Network:
    from robeval.models import spandrel_models

    return spandrel_models.load_upscaler(str(WEIGHTS / "upscaler.safetensors"), scale, "pocket")


def load_denoiser(_: str) -> Denoiser:
    return as_denoiser(_trained(architectures.unet(), "unet"), "pocket")
