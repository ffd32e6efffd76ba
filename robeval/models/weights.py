"""Fetching and reading checkpoints, strictly and without running code."""

import hashlib
from collections.abc import Mapping
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import torch
from safetensors.torch import load_file
from torch import Tensor, nn

from robeval.errors import InputError, explained
from robeval.files import existing_file, user_path
from robeval.limits import within_size

Weights = dict[str, Tensor]


def downloading(name: str) -> AbstractContextManager[None]:
    return explained(
        f"Cannot download '{name}'", "Check the name and the connection, or give a local copy."
    )


def repository_file(repository: str, name: str) -> Path:
    """A file of a local folder, or of a Hugging Face repository."""
    if (folder := user_path(repository)).is_dir():
        return existing_file(folder / name)
    from huggingface_hub import hf_hub_download

    with downloading(f"{repository}/{name}"):
        return Path(hf_hub_download(repository, name))


def locate(source: str) -> Path:
    """A local path for `FILE`, `hf://OWNER/REPOSITORY/FILE` or `https://...`."""
    if source.startswith("hf://"):
        parts = source.removeprefix("hf://").split("/")
        return repository_file("/".join(parts[:2]), "/".join(parts[2:]))
    if not source.startswith("https://"):
        return existing_file(source)
    folder = Path(torch.hub.get_dir(), "robeval", hashlib.sha256(source.encode()).hexdigest()[:12])
    path = folder / Path(urlsplit(source).path).name
    if not path.exists():
        with downloading(source):
            folder.mkdir(parents=True, exist_ok=True)
            torch.hub.download_url_to_file(source, str(path))
    return path


def read_checkpoint(source: str | Path) -> Any:
    path = within_size(locate(str(source)), "weights")
    with path.open("rb") as file:
        if file.read(64).lstrip().lower().startswith((b"<!doctype", b"<html")):
            raise InputError(f"'{path}' is a web page, not a checkpoint. Download it again.")
    with explained(
        f"Cannot read '{path}' as plain tensors",
        "Download it again, or save only its state dict: robeval runs no pickled code.",
    ):
        if path.suffix.lower() == ".safetensors":
            return load_file(path)
        return torch.load(path, map_location="cpu", weights_only=True)


def read_weights(source: str | Path) -> Weights:
    """A checkpoint's state dict, without the wrappers that training scripts leave around it."""
    weights = read_checkpoint(source)
    for key in ("params_ema", "params", "state_dict", "model_state_dict", "model", "net"):
        if isinstance(weights, Mapping) and isinstance(weights.get(key), Mapping):
            weights = weights[key]
    if not (isinstance(weights, Mapping) and any(isinstance(v, Tensor) for v in weights.values())):
        raise InputError(f"'{source}' holds no state dict. Save `model.state_dict()` instead.")
    for prefix in ("module.", "model."):
        if all(key.startswith(prefix) for key in weights):
            weights = {key.removeprefix(prefix): value for key, value in weights.items()}
    return dict(weights)


def load_strictly(module: nn.Module, weights: Weights, source: str) -> nn.Module:
    """Some libraries' own `load_state_dict` accepts missing keys and leaves random weights."""
    expected = module.state_dict()
    faults = {
        "missing": [k for k in expected if k not in weights and "num_batches_tracked" not in k],
        "unexpected": [k for k in weights if k not in expected],
        "misshapen": [
            k for k in expected if k in weights and weights[k].shape != expected[k].shape
        ],
    }
    refuse_faulty_keys(faults, source)
    expected.update(weights)
    nn.Module.load_state_dict(module, expected)
    return module


def refuse_faulty_keys(faults: Mapping[str, list[str]], source: str) -> None:
    found = [f"{len(keys)} {kind} (such as '{keys[0]}')" for kind, keys in faults.items() if keys]
    if found:
        raise InputError(
            f"The keys of '{source}' do not fit the architecture: {', '.join(found)}. "
            "Check that it is the checkpoint of this model."
        )
