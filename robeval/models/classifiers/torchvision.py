"""`torchvision:NAME` or `torchvision:NAME.VERSION`, with `@FILE` for local weights."""

import re
from typing import Any

import torchvision
from torch import nn

from robeval.errors import look_up, unknown_name
from robeval.models.classifier import Preprocessed
from robeval.models.network import LoadedNetwork, Network
from robeval.models.weights import Weights, downloading, load_strictly, read_weights

# What published defenses were measured with. torchvision's own default moves between releases.
DEFAULT_VERSION = "IMAGENET1K_V1"


def load(reference: str) -> Network:
    name, _, file = reference.partition("@")
    preset = _version(name).transforms()
    weights = read_weights(file) if file else published_weights(name)
    architecture, size = name.partition(".")[0], preset.crop_size[0]
    network = _filled(architecture, size, weights, file or name)
    fixed_size = architecture.startswith(("vit_", "maxvit_"))
    model = Preprocessed(network, preset.mean, preset.std, (size, size), fixed_size)
    return LoadedNetwork(model, f"torchvision:{reference}")


def published_weights(name: str) -> Weights:
    version = _version(name)
    with downloading(f"torchvision:{name}"):
        return dict(version.get_state_dict(check_hash=True, weights_only=True))


def _version(name: str) -> Any:
    architecture, _, version = name.partition(".")
    classifiers = torchvision.models.list_models(torchvision.models)
    if architecture not in classifiers:
        raise unknown_name("torchvision classifier", architecture, classifiers)
    versions = torchvision.models.get_model_weights(architecture).__members__
    default = DEFAULT_VERSION if DEFAULT_VERSION in versions else "DEFAULT"
    return look_up(f"version of {architecture}", version or default, versions)


def _filled(architecture: str, size: int, weights: Weights, source: str) -> nn.Module:
    # torchvision makes these adjustments only for weights that it loads itself.
    options: dict[str, Any] = {}
    if architecture.startswith("vit_"):
        options = {"image_size": size}
    elif architecture in ("googlenet", "inception_v3"):
        auxiliary = any(key.lower().startswith("aux") for key in weights)
        options = {"transform_input": True, "aux_logits": auxiliary, "init_weights": False}
    elif architecture.startswith("densenet"):
        weights = {re.sub(r"(norm|conv)\.([12])\.", r"\1\2.", k): v for k, v in weights.items()}

    network = torchvision.models.get_model(architecture, **options)
    head, published_head = network.state_dict().popitem()
    if head in weights and len(weights[head]) != len(published_head):
        options["num_classes"] = len(weights[head])
        network = torchvision.models.get_model(architecture, **options)
    return load_strictly(network, weights, source)
