"""Loading a checkpoint that another implementation of the same architecture saved."""

from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial
from typing import NamedTuple

from torch import Tensor, nn

from robeval.errors import explained
from robeval.models.weights import Weights, load_strictly, refuse_faulty_keys


class Origin(NamedTuple):
    """The key under which the file has a parameter, and how to bring it into shape."""

    key: str
    convert: Callable[[Tensor], Tensor] = lambda tensor: tensor


Origins = dict[str, Origin]


def renamed(ours: str, theirs: str, layers: Mapping[str, str]) -> Origins:
    """The origins of the weights and biases of `layers`, which sit under a prefix on each side."""
    return {
        f"{ours}{our_layer}.{kind}": Origin(f"{theirs}{their_layer}.{kind}")
        for our_layer, their_layer in layers.items()
        for kind in ("weight", "bias")
    }


def from_convolution(ours: str, theirs: str) -> Origins:
    """A linear layer that the file has as a 1x1 convolution."""
    return {f"{ours}.{k}": Origin(f"{theirs}.{k}", Tensor.squeeze) for k in ("weight", "bias")}


def from_fused(ours: Sequence[str], theirs: str, run: int) -> Origins:
    """Linear layers that the file has as one 1x1 convolution, taking turns every `run` rows."""

    def share(turn: int, fused: Tensor) -> Tensor:
        return fused.reshape(-1, len(ours), run, *fused.shape[1:])[:, turn].flatten(0, 1).squeeze()

    return {
        f"{layer}.{kind}": Origin(f"{theirs}.{kind}", partial(share, turn))
        for turn, layer in enumerate(ours)
        for kind in ("weight", "bias")
    }


def shape_of(weights: Weights, key: str, source: str) -> tuple[int, ...]:
    refuse_faulty_keys({"missing": [] if key in weights else [key]}, source)
    return tuple(weights[key].shape)


def require_keys(weights: Weights, keys: Collection[str], source: str) -> None:
    faults = {
        "missing": [key for key in keys if key not in weights],
        "unexpected": [key for key in weights if key not in keys],
    }
    refuse_faulty_keys(faults, source)


def load_converted(module: nn.Module, weights: Weights, origins: Origins, source: str) -> nn.Module:
    """Fill a module built on the meta device. Keys are checked under the file's own names."""
    require_keys(weights, dict.fromkeys(origin.key for origin in origins.values()), source)
    converted = {}
    for name, (key, convert) in origins.items():
        with explained(f"'{key}' of '{source}' is misshapen", "Check that it is the right file."):
            converted[name] = convert(weights[key])
    return load_strictly(module.to_empty(device="cpu"), converted, source)
