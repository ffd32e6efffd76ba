"""One calling convention for every super-resolution network: [0, 1] in, unclamped out."""

from torch import nn

from robeval.models.network import Network, as_network
from robeval.models.references import load_reference


def load_upscaler(model: str | nn.Module, scale: int) -> Network:
    loaded = (
        load_reference("super-resolution model", model, "upscalers", scale=scale)
        if isinstance(model, str)
        else model
    )
    return as_network(loaded, model)
