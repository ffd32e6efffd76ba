"""`timm:NAME`, or `timm:NAME@FILE` with local weights."""

from typing import Any

import timm

from robeval.errors import unknown_name
from robeval.models.classifier import Preprocessed
from robeval.models.network import LoadedNetwork, Network
from robeval.models.weights import downloading, load_strictly, read_weights


def load(reference: str) -> Network:
    name, _, file = reference.partition("@")
    if ":" not in name:
        names = {*timm.list_models(), *timm.list_pretrained()}
        if name not in names:
            raise unknown_name("timm model", name, names)
    if file:
        network = _with_local_weights(name, file)
    else:
        with downloading(f"timm:{name}"):
            network = timm.create_model(name, pretrained=True)
    config = timm.data.resolve_model_data_config(network)
    fixed_size = bool(network.pretrained_cfg.get("fixed_input_size"))
    model = Preprocessed(
        network, config["mean"], config["std"], config["input_size"][1:], fixed_size
    )
    return LoadedNetwork(model, f"timm:{reference}")


def _with_local_weights(name: str, file: str) -> Any:
    weights = read_weights(file)
    network: Any = timm.create_model(name)
    # Distilled networks name two heads.
    heads = network.pretrained_cfg.get("classifier")
    head = weights.get(f"{heads[0] if isinstance(heads, tuple | list) else heads}.weight")
    if head is not None and len(head) != network.num_classes:
        network = timm.create_model(name, num_classes=len(head))
    return load_strictly(network, weights, file)
