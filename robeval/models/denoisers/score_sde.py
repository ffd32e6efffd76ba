"""`score-sde:FILE`: a score_sde training checkpoint of DDPM++, such as DiffPure's for CIFAR-10.

The file does not record its SDE. It is taken to be the continuous-time VP one.
"""

from collections.abc import Mapping
from itertools import count
from typing import Any

import numpy as np
import torch
from torch import Tensor

from robeval.errors import InputError
from robeval.models.architectures.ddpmpp import DDPMpp, Scale
from robeval.models.denoiser import Denoiser
from robeval.models.key_conversion import (
    Origin,
    Origins,
    load_converted,
    renamed,
    require_keys,
    shape_of,
)
from robeval.models.network import LoadedNetwork
from robeval.models.weights import Weights, read_checkpoint

_BLOCK_LAYERS = {
    "norm1": "GroupNorm_0",
    "conv1": "Conv_0",
    "time": "Dense_0",
    "norm2": "GroupNorm_1",
    "conv2": "Conv_1",
}


def load(reference: str) -> Denoiser:
    weights, averages = _read(reference)
    if any(key == "all_modules.0.W" or ".Conv2d_0." in key for key in weights):
        raise InputError(
            f"'{reference}' is an NCSN++ checkpoint, which is not supported. "
            "Use a DDPM++ one, such as vp/cifar10_ddpmpp_deep_continuous."
        )
    stem_width, channels, *_ = shape_of(weights, "all_modules.2.weight", reference)
    with torch.device("meta"):
        network = DDPMpp(channels, stem_width, _scales(weights, stem_width, reference))
    origins = _origins(network)
    keys = [origin.key for origin in origins.values()]
    require_keys(weights, keys, reference)
    if len(averages) != len(keys):
        raise InputError(
            f"'{reference}' has {len(averages)} EMA tensors for {len(keys)} parameters. "
            "Download it again."
        )
    load_converted(network, dict(zip(keys, averages, strict=True)), origins, reference)
    return Denoiser(
        LoadedNetwork(network, f"score-sde:{reference}"),
        timestep=_timestep,
        size_multiple=network.size_multiple,
    )


def _timestep(levels: Tensor) -> Tensor:
    return 999 * levels / 1000


def _read(reference: str) -> tuple[Weights, list[Tensor]]:
    """The last training step's weights, which have names, and their averages, which have none."""
    # Warm-up leaves the optimizer's learning rate a NumPy scalar. NumPy 2 moved its constructor.
    scalar = np.float64().__reduce__()[0]
    allowed: list[Any] = [np.dtype, np.dtypes.Float64DType]
    allowed += [(scalar, f"numpy.{core}.multiarray.scalar") for core in ("core", "_core")]
    with torch.serialization.safe_globals(allowed):
        checkpoint = read_checkpoint(reference)
    match checkpoint:
        case {"model": Mapping() as model, "ema": {"shadow_params": [*averages]}}:
            weights = {key.removeprefix("module."): value for key, value in model.items()}
            weights.pop("sigmas", None)  # A table that only the VE networks read.
            return weights, averages
    raise InputError(
        f"'{reference}' lacks the 'model' and 'ema' entries of a score_sde checkpoint. "
        "Give the file as training saved it, such as checkpoint_8.pth."
    )


def _scales(weights: Weights, width: int, source: str) -> list[Scale]:
    """Walk the file's flat list of modules, up to the first that takes a skip connection."""
    scales = [Scale(width, 0, attends=False)]
    blocks = []
    for index in count(3):
        prefix = f"all_modules.{index}."
        if f"{prefix}NIN_0.W" in weights:
            continue
        outputs, inputs, *_ = shape_of(weights, f"{prefix}Conv_0.weight", source)
        if inputs != width:
            break
        # A block that keeps its width has a shortcut convolution only if it halves the image.
        halves = inputs == outputs and f"{prefix}Conv_2.weight" in weights
        blocks.append((outputs, halves, f"all_modules.{index + 1}.NIN_0.W" in weights))
        width = outputs
    # The last two are the middle of the U-Net.
    for outputs, halves, attends in blocks[:-2]:
        if halves:
            scales.append(Scale(outputs, 0, attends=False))
        else:
            scales[-1] = Scale(outputs, scales[-1].depth + 1, attends)
    return scales


def _origins(network: DDPMpp) -> Origins:
    """In the order of score_sde's parameters, which is all that identifies the averages."""
    origins = renamed("", "all_modules.", {"embed1": "0", "embed2": "1", "stem": "2"})
    modules = (f"all_modules.{index}" for index in count(3))
    for name, block in network.blocks().items():
        shortcut = {"shortcut": "Conv_2"} if block.shortcut else {}
        origins |= renamed(f"{name}.", f"{next(modules)}.", _BLOCK_LAYERS | shortcut)
        if block.attention:
            origins |= _attention_origins(f"{name}.attention.", f"{next(modules)}.")
    return origins | renamed("", "", {"norm": next(modules), "head": next(modules)})


def _attention_origins(ours: str, theirs: str) -> Origins:
    origins = renamed(ours, theirs, {"norm": "GroupNorm_0"})
    for index, layer in enumerate(("query", "key", "value", "out")):
        origins[f"{ours}{layer}.weight"] = Origin(f"{theirs}NIN_{index}.W", torch.t)
        origins[f"{ours}{layer}.bias"] = Origin(f"{theirs}NIN_{index}.b")
    return origins
