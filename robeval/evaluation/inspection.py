"""What each stage does to an image, and whether SR is the projection that PuriFlow takes it for."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
import torch
from pydantic import BaseModel
from torch import Tensor, nn

from robeval.defenses.defense import Defense
from robeval.defenses.diffusion import resized
from robeval.errors import InputError
from robeval.models.network import Network
from robeval.noise import Noise
from robeval.threat import lengths

SCALES = (1 / 16, 1 / 8, 1 / 4, 1 / 2, 1, 2)
Measures = dict[str, Tensor]
"""Each has one row an image."""


class StageEffect(BaseModel):
    name: str
    cross_entropy: float
    accuracy: float
    content_distance: list[float]
    """The mean squared difference from the clean image's features, at each layer."""


class Premises(BaseModel):
    """Of g, which is SR and then the downscale, and its Jacobian J. Means over the images."""

    stage: str
    identity_error: float
    """The root mean square of g(x) - x on clean images."""
    idempotence_error: float
    """|JJu - Ju| / |Ju| for a random u; 0 for a projection."""
    asymmetry: float
    """|Ju - J'u| / |Ju|; 0 for an orthogonal projection."""
    kept_dimensions: float
    """The trace of J over the number of dimensions: 1 for the identity."""
    adversarial_gain: float
    """|g(x + d) - g(x)| / |d|."""
    random_gain: float
    """The same, with the signs of d drawn at random."""
    scales: list[float]
    remainders: list[float]
    """The root mean square of g(x + sd) - g(x) - sJd at each scale s."""
    remainder_order: float | None
    """Its slope against s, in logarithms: 2 for a smooth map."""


class Inspection(BaseModel):
    n: int
    features: str
    layers: list[str]
    stages: list[StageEffect]
    premises: Premises | None


def stage_outputs(
    defense: Defense, clean: Tensor, adversarial: Tensor, noise: Noise
) -> Iterator[tuple[str, Tensor]]:
    """The adversarial images along the defense, and then through each later stage alone."""
    yield from (("clean", clean), ("adversarial", images := adversarial))
    stages = defense.stages
    for name, stage in stages.items():
        yield f"after {name}", (images := stage(images.clone(), noise.child(name)))
    for name in list(stages)[1:]:
        yield f"{name} alone", stages[name](adversarial.clone(), noise.child(name))


def convolutions(network: Network) -> dict[str, nn.Module]:
    layers = {name: m for name, m in network.module.named_modules() if isinstance(m, nn.Conv2d)}
    if not layers:
        raise InputError(f"'{network.source}' has no convolutions. Choose other --features.")
    return {name.removeprefix("network."): layer for name, layer in layers.items()}


def content_distances(network: Network, images: Tensor, clean: Tensor) -> Tensor:
    """images x layers. The pair goes through together, so that no activation has to be kept."""
    layers, distances = convolutions(network), {}

    def note(name: str, layer: nn.Module, inputs: object, output: Tensor) -> None:
        distances[name] = torch.sub(*output.chunk(2)).square().flatten(1).mean(1)

    hooks = [layer.register_forward_hook(partial(note, name)) for name, layer in layers.items()]
    try:
        network(torch.cat([resized(images, clean.shape[2:]), clean]))
    finally:
        for hook in hooks:
            hook.remove()
    return torch.stack([distances.get(name, clean.new_zeros(len(clean))) for name in layers], 1)


def premise_measures(
    g: Callable[[Tensor], Tensor], clean: Tensor, offset: Tensor, noise: Noise
) -> Measures:
    def forward(direction: Tensor) -> Tensor:
        product: Tensor = torch.autograd.functional.jvp(g, clean, direction)[1]
        return product

    def gain(change: Tensor) -> Tensor:
        return lengths(g(clean + change) - output) / lengths(change)

    u, root = noise.normal(clean), clean[0].numel() ** 0.5
    (output, transposed), once, linear = (
        torch.autograd.functional.vjp(g, clean, u),
        forward(u),
        forward(offset),
    )
    remainders = [lengths(g(clean + s * offset) - output - s * linear) / root for s in SCALES]
    measures = {
        "identity_error": lengths(output - clean) / root,
        "idempotence_error": lengths(forward(once) - once) / lengths(once),
        "asymmetry": lengths(once - transposed) / lengths(once),
        "kept_dimensions": (u * once).sum((1, 2, 3), keepdim=True) / lengths(u) ** 2,
        "adversarial_gain": gain(offset),
        "random_gain": gain(offset * noise.child("signs").normal(offset).sign()),
    }
    return {key: m.flatten() for key, m in measures.items()} | {
        "remainders": torch.cat(remainders, 1).flatten(1)
    }


def premises(stage: str, measures: Measures) -> Premises:
    """An image that no attack moved has no gain, and is left out of that mean."""
    means: dict[str, Any] = {
        key: rows.nanmean(0).nan_to_num().tolist() for key, rows in measures.items()
    }
    curved = min(means["remainders"]) > 0
    order = np.polyfit(np.log(SCALES), np.log(means["remainders"]), 1)[0] if curved else None
    return Premises(stage=stage, scales=list(SCALES), remainder_order=order, **means)
