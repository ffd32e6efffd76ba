"""The networks of a diffusers `LDMSuperResolutionPipeline`, which itself gives no gradient."""

from typing import Any

from torch import Tensor, nn

from robeval.errors import InputError, explained
from robeval.models.denoiser import mirrored_to_multiple
from robeval.models.denoisers import diffusers as pipelines
from robeval.models.network import LoadedNetwork
from robeval.models.references import constructing


class _Decoder(nn.Module):
    def __init__(self, autoencoder: Any) -> None:
        super().__init__()
        self.autoencoder = autoencoder

    def forward(self, latents: Tensor) -> Any:
        return self.autoencoder.decode(latents)


class LatentUpscaler(nn.Module):
    def __init__(self, reference: str) -> None:
        from diffusers import DDIMScheduler, UNet2DModel, VQModel

        super().__init__()
        folder = pipelines.pipeline_folder(reference.removeprefix("diffusers:"))
        config = pipelines.scheduler_config(folder)
        unet = pipelines.UNet(pipelines.load_part(UNet2DModel, folder, "unet"))
        autoencoder = pipelines.load_part(VQModel, folder, "vqvae")
        self.unet = LoadedNetwork(unet, reference)
        self.decoder = LoadedNetwork(_Decoder(autoencoder), reference)
        self.size_multiple = unet.size_multiple
        self.latent_channels: int = autoencoder.config.latent_channels
        self.schedule = pipelines.schedule_from(config)
        self.scheduler = DDIMScheduler.from_config(config)
        if self.scheduler.config.prediction_type != "epsilon":
            raise InputError(f"'{reference}' does not predict noise. Use a pipeline that does.")

    def forward(self, conditioned: Tensor, timestep: Tensor) -> Tensor:
        """The noise in the latents, given them stacked on the small image."""
        height, width = conditioned.shape[2:]
        noise: Tensor = self.unet(mirrored_to_multiple(conditioned, self.size_multiple), timestep)
        return noise[:, :, :height, :width]

    def levels(self, steps: int) -> list[int]:
        self.scheduler.set_timesteps(steps)
        return [int(timestep) + 1 for timestep in self.scheduler.timesteps]

    def identity(self) -> dict[str, Any]:
        return self.unet.identity() | {"decoder_sha256": self.decoder.identity()["weights_sha256"]}


def load_latent_upscaler(model: str | LatentUpscaler) -> LatentUpscaler:
    if isinstance(model, LatentUpscaler):
        return model
    with explained(f"Cannot load '{model}'", "Name a diffusers: pipeline."), constructing():
        return LatentUpscaler(model)
