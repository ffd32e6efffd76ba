"""`robustbench:NAME`, or `robustbench:NAME@FILE` with local weights, without that package."""

import re
from pathlib import Path

from robeval.errors import InputError, look_up
from robeval.models.architectures.robustbench_zoo import ZOO, CifarEntry, Entry
from robeval.models.architectures.wide_resnet import wide_resnet_for
from robeval.models.classifier import Preprocessed
from robeval.models.network import LoadedNetwork, Network
from robeval.models.weights import Weights, load_strictly, locate, read_weights

# Without `confirm`, Google Drive answers for a large file with a warning page.
_DRIVE_DOWNLOAD = "https://drive.usercontent.google.com/download?id={}&export=download&confirm=t"
# Training wrappers: DataParallel, a Sequential of one, and the `robustness` library's, which
# also saves its normalisation and a second copy of the network.
_WRAPPER_PREFIX = re.compile(r"^(module\.)?(model\.|0\.)?")
_WRAPPER_STATE = ("normalizer.", "attacker.")


def load(reference: str) -> Network:
    name, _, file = reference.partition("@")
    entry = look_up("RobustBench model", name, ZOO)
    weights = _unwrapped(read_weights(file) if file else _published_weights(name, entry))
    if isinstance(entry, CifarEntry):
        network = wide_resnet_for(weights, entry.layout, entry.depth, entry.width)
    else:
        from torchvision.models import get_model

        network = get_model(entry.architecture)
    load_strictly(network, weights, file or name)
    model = Preprocessed(network, entry.mean, entry.std, (entry.size, entry.size))
    return LoadedNetwork(model, f"robustbench:{reference}")


def _unwrapped(weights: Weights) -> Weights:
    bare = {_WRAPPER_PREFIX.sub("", key): value for key, value in weights.items()}
    return {key: value for key, value in bare.items() if not key.startswith(_WRAPPER_STATE)}


def _published_weights(name: str, entry: Entry) -> Weights:
    if name == "Standard_R50":
        from robeval.models.classifiers.torchvision import published_weights

        return published_weights("resnet50.IMAGENET1K_V1")
    if entry.drive_id is None:
        raise InputError(
            f"'{name}' has no direct download. "
            f"Get it from the link in DiffPure's README, and give robustbench:{name}@FILE."
        )
    threat, _, stem = name.rpartition("/")
    cached = Path("models", entry.dataset, threat or "Linf", f"{stem}.pt")
    return read_weights(cached) if cached.is_file() else _download(name, entry.drive_id)


def _download(name: str, drive_id: str) -> Weights:
    path = locate(_DRIVE_DOWNLOAD.format(drive_id))
    try:
        return read_weights(path)
    except InputError as error:
        # Over its quota, Google Drive sends a web page, which must not block the next attempt.
        path.unlink(missing_ok=True)
        raise InputError(
            f"Google Drive sent no readable checkpoint for '{name}'. Try later, or save "
            f"https://drive.google.com/file/d/{drive_id} and give robustbench:{name}@FILE."
        ) from error
