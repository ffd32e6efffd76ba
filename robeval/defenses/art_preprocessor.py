"""A preprocessor of the Adversarial Robustness Toolbox, as a stage."""

import importlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from robeval.defenses.stage import Stage, register_stage
from robeval.noise import Noise
from robeval.plugins import library_class
from robeval.settings import Forwarding, build, described


@register_stage("art")
class ARTPreprocessor(Stage, Forwarding):
    """One that is written in torch keeps its gradient. One in NumPy is attacked by BPDA."""

    preprocessor: Any
    """The name of its class, whose arguments are then the other settings; or an instance."""

    _built: Any = None

    def implementation(self) -> Callable[..., Any]:
        if isinstance(self.preprocessor, str):
            return library_class("art.defences.preprocessor", self.preprocessor)
        return type(self.preprocessor)

    def model_post_init(self, _: Any) -> None:
        self._built = self.preprocessor
        if isinstance(self.preprocessor, str):
            defaults = self.offered(clip_values=(0, 1), channels_first=True, verbose=False)
            self._built = build(self.implementation(), defaults | self.arguments)

    def transform(self, images: Tensor, noise: Noise) -> Tensor:
        channels_last = not getattr(self._built, "channels_first", True)
        given = (images.permute(0, 2, 3, 1) if channels_last else images).contiguous()
        base = importlib.import_module("art.defences.preprocessor.preprocessor")
        output: Tensor
        if isinstance(self._built, base.PreprocessorPyTorch):
            output = self._built.forward(given)[0]
        else:
            output = torch.from_numpy(self._built(given.detach().cpu().numpy().copy())[0])
        return (output.permute(0, 3, 1, 2) if channels_last else output).to(images)

    def identity(self) -> dict[str, Any]:
        own = {key: described(getattr(self._built, key, None)) for key in self._built.params}
        return super().identity() | {"parameters": own}
