"""`pocket`: the small CIFAR-10 classifier that ships in the package."""

from robeval.models.architectures import pocket
from robeval.models.classifier import Preprocessed
from robeval.models.network import LoadedNetwork, Network


def load(_: str) -> Network:
    network = pocket.trained(pocket.classifier(), "classifier")
    model = Preprocessed(network, pocket.PIXEL_MEAN, pocket.PIXEL_STD, (32, 32))
    return LoadedNetwork(model, "pocket")
