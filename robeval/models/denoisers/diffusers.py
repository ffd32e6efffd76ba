"""`diffusers:NAME`: a `UNet2DModel` and its schedule, from the hub or a folder."""

import json
import math
from pathlib import Path
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from robeval.errors import InputError, look_up
from robeval.files import existing_file, user_path
from robeval.models.denoiser import Denoiser, Target
from robeval.models.network import LoadedNetwork
from robeval.models.schedule import Schedule
from robeval.models.weights import downloading, load_strictly, read_weights

TARGETS: dict[str, Target] = {"epsilon": "noise", "sample": "sample", "v_prediction": "v"}


class UNet(nn.Module):
    """A diffusers UNet as a function of tensors. With 3 * p * p channels it sees p x p patches."""

    def __init__(self, unet: Any) -> None:
        super().__init__()
        self.unet = unet
        self.patch = (
            math.isqrt(unet.config.in_channels // 3) if unet.config.in_channels >= 12 else 1
        )
        self.size_multiple: int = self.patch * 2 ** (len(unet.config.block_out_channels) - 1)

    def forward(self, noisy: Tensor, timestep: Tensor) -> Tensor:
        if self.patch == 1:
            output: Tensor = self.unet(noisy, timestep).sample
            return output
        patches = self.unet(F.pixel_unshuffle(noisy, self.patch), timestep).sample
        return F.pixel_shuffle(patches, self.patch)


def as_denoiser(unet: nn.Module, source: str, **options: Any) -> Denoiser:
    network = UNet(unet)
    return Denoiser(LoadedNetwork(network, source), size_multiple=network.size_multiple, **options)


def load(name: str) -> Denoiser:
    from diffusers import UNet2DModel

    folder = pipeline_folder(name)
    config = scheduler_config(folder)
    return as_denoiser(
        load_part(UNet2DModel, folder, "unet"),
        f"diffusers:{name}",
        predicts=look_up("prediction type", config.get("prediction_type", "epsilon"), TARGETS),
        schedule=schedule_from(config),
    )


def pipeline_folder(name: str) -> Path:
    if (folder := user_path(name)).is_dir():
        return folder
    from huggingface_hub import snapshot_download

    with downloading(name):
        for weights in ("*model.safetensors", "*model.bin"):
            folder = Path(snapshot_download(name, allow_patterns=["*.json", weights]))
            if any(folder.rglob(weights)):
                break
    return folder


def _part_file(folder: Path, part: str, name: str) -> Path:
    """Older pipelines keep all their files in one folder."""
    return (folder / part if (folder / part).is_dir() else folder) / name


def load_part(architecture: Any, folder: Path, part: str) -> Any:
    """diffusers' own loader only warns of missing keys."""
    config = json.loads(existing_file(_part_file(folder, part, "config.json")).read_bytes())
    if (found := config.get("_class_name")) != architecture.__name__:
        raise InputError(
            f"'{folder}' holds a {found}, not a {architecture.__name__}. "
            "Use an unconditional pixel model, or wrap this one in FILE.py:FACTORY."
        )
    file = _part_file(folder, part, "diffusion_pytorch_model.safetensors")
    weights = read_weights(file if file.exists() else file.with_suffix(".bin"))
    module = architecture.from_config(config)
    module._fix_state_dict_keys_on_load(weights)
    return load_strictly(module, weights, str(folder))


def scheduler_config(folder: Path) -> dict[str, Any]:
    file = existing_file(_part_file(folder, "scheduler", "scheduler_config.json"))
    config: dict[str, Any] = json.loads(file.read_bytes())
    if not {"beta_schedule", "trained_betas"} & config.keys():
        raise InputError(
            f"The {config.get('_class_name')} of '{folder}' has no betas. "
            "Wrap the network in robeval.Denoiser and name it as FILE.py:FACTORY."
        )
    return config


def schedule_from(config: dict[str, Any]) -> Schedule:
    from diffusers import DDPMScheduler

    keys = ("num_train_timesteps", "beta_start", "beta_end", "beta_schedule", "trained_betas")
    options = {key: config[key] for key in (*keys, "rescale_betas_zero_snr") if key in config}
    return Schedule(DDPMScheduler(**options).betas.tolist())
