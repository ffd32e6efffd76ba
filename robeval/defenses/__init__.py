"""Stages, samplers and the defense that chains them. Importing this registers the stage types."""

from robeval.defenses import (
    art_preprocessor,
    classical,
    ddim,
    ddpm,
    latent_super_resolution,
    one_shot,
    score_opt,
    super_resolution,
    vp_sde,
)

__all__ = [
    "art_preprocessor",
    "classical",
    "ddim",
    "ddpm",
    "latent_super_resolution",
    "one_shot",
    "score_opt",
    "super_resolution",
    "vp_sde",
]
