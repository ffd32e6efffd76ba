"""`hf:NAME`: an image classifier of the transformers library, from the hub or a folder."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

from PIL import Image
from torch import Tensor, nn

from robeval.errors import explained
from robeval.files import user_path
from robeval.models.classifier import Preprocessed
from robeval.models.extras import import_extra
from robeval.models.network import LoadedNetwork, Network
from robeval.models.weights import downloading, refuse_faulty_keys

# These take images of any size. All others get the size of their preprocessor.
_CONVOLUTIONAL = {
    "bit",
    "convnext",
    "convnextv2",
    "mobilenet_v1",
    "mobilenet_v2",
    "regnet",
    "resnet",
}


class BlueFirst(nn.Module):
    def forward(self, images: Tensor) -> Tensor:
        return images.flip(1)


def load(name: str) -> Network:
    transformers = import_extra("transformers")
    folder = user_path(name)
    reading: AbstractContextManager[None]
    if folder.is_dir():
        needs = "It needs config.json, preprocessor_config.json and weights, and no custom code."
        location, reading = str(folder), explained(f"Cannot read the folder '{name}'", needs)
    else:
        location, reading = name, downloading(f"hf:{name}")
    with reading, _quiet(transformers.utils.logging):
        processor = transformers.AutoImageProcessor.from_pretrained(
            location, trust_remote_code=False
        )
        network, loading = transformers.AutoModelForImageClassification.from_pretrained(
            location,
            trust_remote_code=False,
            weights_only=True,
            # Reported below, with the keys that transformers only warns about.
            ignore_mismatched_sizes=True,
            output_loading_info=True,
        )
    kinds = ("missing", "unexpected", "mismatched")
    refuse_faulty_keys({kind: _key_names(loading[f"{kind}_keys"]) for kind in kinds}, name)
    return LoadedNetwork(_preprocessed(network.float(), processor), f"hf:{name}")


def _key_names(keys: Any) -> list[str]:
    return sorted(key if isinstance(key, str) else key[0] for key in keys)


def _preprocessed(network: Any, processor: Any) -> nn.Module:
    """Measured on a black and a white image, as each processor words its settings differently."""
    side = getattr(network.config, "image_size", None)
    side = side if isinstance(side, int) else 32
    probes = [Image.new("RGB", (side, side), colour) for colour in ("black", "white")]
    processed = processor(probes, return_tensors="pt")["pixel_values"]
    height, width = processed.shape[2:]
    black, white = processed[:, :, height // 2, width // 2].double()
    std = 1 / (white - black)
    fixed_size = network.config.model_type not in _CONVOLUTIONAL
    model = Preprocessed(
        network, (-black * std).tolist(), std.tolist(), (height, width), fixed_size
    )
    flips = getattr(processor, "do_flip_channel_order", False)
    return nn.Sequential(BlueFirst(), model) if flips else model


@contextmanager
def _quiet(logging: Any) -> Iterator[None]:
    """transformers prints a table of the faulty keys, where one line of error will do."""
    verbosity = logging.get_verbosity()
    logging.set_verbosity_error()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
