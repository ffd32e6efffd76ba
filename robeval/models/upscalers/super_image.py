"""`super-image:NAME`: EDSR, MDSR and DRLN, from the hub or a folder."""

import json

from robeval.errors import explained, look_up
from robeval.models.extras import import_extra
from robeval.models.network import LoadedNetwork, Network
from robeval.models.weights import load_strictly, read_weights, repository_file

_CLASSES = {"DRLN": "DrlnModel", "EDSR": "EdsrModel", "MDSR": "MdsrModel"}
_OPENCV_REMEDY = "Its OpenCV needs system libraries: `apt-get install libgl1 libglib2.0-0`."


def load(reference: str, scale: int) -> Network:
    super_image = import_extra("super-image", _OPENCV_REMEDY)
    config_file = repository_file(reference, "config.json")
    with explained(f"Cannot read '{config_file}'", "It must be JSON with a model_type."):
        config = json.loads(config_file.read_bytes())
        kind = look_up("super-image model type", config["model_type"], _CLASSES)
    weights_file = repository_file(reference, f"pytorch_model_{scale}x.pt")
    # Not `from_pretrained`: it accepts missing keys, and may wrap the network in DataParallel.
    architecture = getattr(super_image, kind)
    # One config serves all the scales of a repository, whichever of them it names.
    network = architecture(architecture.config_class(**config | {"scale": scale}))
    load_strictly(network, read_weights(weights_file), str(weights_file))
    return LoadedNetwork(network, f"super-image:{reference}")
