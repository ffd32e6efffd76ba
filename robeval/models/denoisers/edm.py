"""`edm:FILE`: the state dict of an unconditional EDM DDPM++, as scripts/convert_edm.py writes it.

From "Elucidating the Design Space of Diffusion-Based Generative Models".
"""

import re
from itertools import count, takewhile

import torch
from torch import Tensor

from robeval.errors import InputError
from robeval.models.architectures.ddpmpp import DDPMpp, Scale
from robeval.models.denoiser import Denoiser
from robeval.models.key_conversion import (
    Origins,
    from_convolution,
    from_fused,
    load_converted,
    renamed,
    require_keys,
    shape_of,
)
from robeval.models.network import LoadedNetwork
from robeval.models.weights import Weights, read_weights

SIGMA_DATA = 0.5

# A key that gives away each kind of EDM network that is not supported.
_OTHER_NETWORKS = {
    "map_label.weight": "a class-conditional",
    "map_noise.freqs": "an NCSN++ (ve)",
    "out_conv.weight": "an ADM",
}
_BLOCK_LAYERS = {
    "norm1": "norm0",
    "conv1": "conv0",
    "time": "affine",
    "norm2": "norm1",
    "conv2": "conv1",
}


class PreconditionedNetwork(LoadedNetwork):
    """D(u, sigma) around the raw U-Net, which alone drops to bfloat16.

    The noise is (u - D) / sigma, so at low sigma any rounding of u or D would swamp it.
    """

    def call(self, images: Tensor, *conditions: Tensor) -> Tensor:
        (sigma,) = conditions
        sigma = sigma.to(images.dtype).view(-1, 1, 1, 1)
        c_in = (sigma**2 + SIGMA_DATA**2).rsqrt()
        raw: Tensor = super().call(c_in * images, sigma.flatten().log() / 4)
        c_skip, c_out = (SIGMA_DATA * c_in) ** 2, sigma * SIGMA_DATA * c_in
        return c_skip * images + c_out * raw.to(images.dtype)


def load(reference: str) -> Denoiser:
    weights = _read(reference)
    sizes = _sizes(weights, reference)
    stem_width, channels, *_ = shape_of(weights, f"enc.{sizes[0]}_conv.weight", reference)
    scales = [_scale(weights, size, reference) for size in sizes]
    with torch.device("meta"):
        network = DDPMpp(channels, stem_width, scales)
    origins = _origins(network, sizes, scales)
    load_converted(network, _without_filters(weights, sizes, reference), origins, reference)
    return Denoiser(
        PreconditionedNetwork(network, f"edm:{reference}"),
        predicts="edm",
        size_multiple=network.size_multiple,
    )


def _read(reference: str) -> Weights:
    if reference.lower().endswith((".pkl", ".pickle")):
        raise InputError(
            f"'{reference}' is a pickle, and opening it would run the code inside. Convert it "
            "once with `python scripts/convert_edm.py FILE.pkl FILE.safetensors` from robeval's "
            "repository, and give the result."
        )
    weights = {key.removeprefix("model."): value for key, value in read_weights(reference).items()}
    for key, kind in _OTHER_NETWORKS.items():
        if key in weights:
            raise InputError(
                f"'{reference}' holds {kind} network, which is not supported. "
                "Use an unconditional DDPM++ one, such as edm-cifar10-32x32-uncond-vp."
            )
    weights.pop("map_augment.weight", None)  # Augmentation labels are zero outside training.
    return weights


def _sizes(weights: Weights, source: str) -> list[str]:
    """The resolutions after which the keys are named, largest first: '32x32', '16x16', '8x8'."""
    sides = {int(found[1]) for key in weights if (found := re.match(r"enc\.(\d+)x\1_", key))}
    if not sides:
        raise InputError(
            f"'{source}' has none of the keys of an EDM network. "
            "Give a file that scripts/convert_edm.py wrote."
        )
    return [f"{side}x{side}" for side in sorted(sides, reverse=True)]


def _scale(weights: Weights, size: str, source: str) -> Scale:
    blocks = (f"enc.{size}_block{index}.conv0.weight" for index in count())
    return Scale(
        width=shape_of(weights, f"enc.{size}_block0.conv0.weight", source)[0],
        depth=len(list(takewhile(weights.__contains__, blocks))),
        attends=f"enc.{size}_block0.qkv.weight" in weights,
    )


def _without_filters(weights: Weights, sizes: list[str], source: str) -> Weights:
    """The file spells out its resampling filters, which must be the 2 x 2 box of `DDPMpp`."""
    blocks = [f"enc.{size}_down" for size in sizes[1:]] + [f"dec.{size}_up" for size in sizes[:-1]]
    keys = [f"{block}.{layer}.resample_filter" for block in blocks for layer in ("conv0", "skip")]
    require_keys({key: weights[key] for key in keys if key in weights}, keys, source)
    if any(weights[key].flatten().tolist() != [0.25] * 4 for key in keys):
        raise InputError(
            f"'{source}' resamples with a filter other than [1, 1], which is not supported. "
            "Use a DDPM++ network, such as edm-cifar10-32x32-uncond-vp."
        )
    return {key: value for key, value in weights.items() if key not in keys}


def _block_names(sizes: list[str], scales: list[Scale]) -> list[str]:
    """The file's names for the blocks, in the order in which they run."""
    encoder: list[str] = []
    decoder: list[str] = []
    for size, scale in zip(sizes, scales, strict=True):
        entry = [] if size == sizes[0] else ["down"]
        encoder += [f"enc.{size}_{name}" for name in entry + _numbered(scale.depth)]
        entry = ["in0", "in1"] if size == sizes[-1] else ["up"]
        decoder = [f"dec.{size}_{name}" for name in entry + _numbered(scale.depth + 1)] + decoder
    return encoder + decoder


def _numbered(depth: int) -> list[str]:
    return [f"block{index}" for index in range(depth)]


def _origins(network: DDPMpp, sizes: list[str], scales: list[Scale]) -> Origins:
    ends = {
        "embed1": "map_layer0",
        "embed2": "map_layer1",
        "stem": f"enc.{sizes[0]}_conv",
        "norm": f"dec.{sizes[0]}_aux_norm",
        "head": f"dec.{sizes[0]}_aux_conv",
    }
    origins = renamed("", "", ends)
    blocks = network.blocks().items()
    for (ours, block), theirs in zip(blocks, _block_names(sizes, scales), strict=True):
        shortcut = {"shortcut": "skip"} if block.shortcut else {}
        origins |= renamed(f"{ours}.", f"{theirs}.", _BLOCK_LAYERS | shortcut)
        if block.attention:
            origins |= _attention_origins(f"{ours}.attention.", f"{theirs}.")
    return origins


def _attention_origins(ours: str, theirs: str) -> Origins:
    # Its one head's rows alternate for each channel, as heads of width 1 would.
    return (
        renamed(ours, theirs, {"norm": "norm2"})
        | from_convolution(f"{ours}out", f"{theirs}proj")
        | from_fused([f"{ours}{name}" for name in ("query", "key", "value")], f"{theirs}qkv", 1)
    )
