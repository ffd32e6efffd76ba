"""The wrappers through which every network is called: frozen, counted and identified."""

import copy
import hashlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Self

import torch
from torch import Tensor, nn

from robeval.cost import count_call
from robeval.errors import InputError
from robeval.models.cpu_bfloat16 import use_quick_bfloat16
from robeval.models.lean_activations import use_lean_activations
from robeval.models.winograd import use_winograd
from robeval.plugins import source_digest


class Network(nn.Module):
    """A module with a source, whose calls are counted under the name of its stage."""

    def __init__(self, module: nn.Module, source: str) -> None:
        super().__init__()
        self.module = module
        self.source = source
        self.stage = "network"
        self.training = False

    def train(self, mode: bool = True) -> Self:
        """Ignored: attack libraries switch the mode of whatever they are given."""
        return self

    def forward(self, images: Tensor, *conditions: Tensor) -> Tensor:
        output = self.call(images, *conditions)
        if not isinstance(output, Tensor):
            output = getattr(output, "logits", getattr(output, "sample", output))
        if not isinstance(output, Tensor) or output.ndim == 0:
            raise InputError(
                f"'{self.source}' returned {type(output).__name__}, not a batch. "
                "Make it return one tensor with a row for each image."
            )
        if len(images) == 1 and output.ndim in (1, 3):  # The module ends in `.squeeze()`.
            output = output[None]
        if len(images) > 1 and len(output) != len(images):
            raise InputError(
                f"'{self.source}' gave {len(output)} rows for {len(images)} images. "
                "Make it return a row for each image."
            )
        # A view, so that the hook never lands on a tensor that the caller owns.
        output = output.to(images.dtype).view_as(output)
        count_call(self.stage, output)
        return output

    def call(self, images: Tensor, *conditions: Tensor) -> Any:
        raise NotImplementedError

    def in_bfloat16(self) -> "Network":
        raise NotImplementedError

    def identity(self) -> dict[str, Any]:
        digest = hashlib.sha256()
        for key, value in sorted(self.module.state_dict().items()):
            if isinstance(value, Tensor):
                digest.update(key.encode())
                digest.update(value.cpu().flatten().view(torch.uint8).numpy().data)
        return {"source": self.source, "weights_sha256": digest.hexdigest()}


class LoadedNetwork(Network):
    """A library architecture that robeval built itself, and so may tune in place."""

    def __init__(self, module: nn.Module, source: str) -> None:
        module.eval().requires_grad_(False)
        for layer in module.modules():
            if isinstance(layer, nn.Conv2d):
                layer.weight.data = layer.weight.contiguous(memory_format=torch.channels_last)
        super().__init__(use_lean_activations(use_winograd(module)), source)
        self.input_dtype: torch.dtype | None = None

    def call(self, images: Tensor, *conditions: Tensor) -> Any:
        images = images.to(dtype=self.input_dtype).contiguous(memory_format=torch.channels_last)
        return self.module(images, *conditions)

    def in_bfloat16(self) -> Network:
        # A second set of weights: autocast would convert frozen ones anew on every call.
        lowered = nn.Module.bfloat16(copy.deepcopy(self))
        lowered.input_dtype = torch.bfloat16
        if all(weight.is_cpu for weight in lowered.parameters()):
            use_quick_bfloat16(lowered)
        return lowered


class BorrowedNetwork(Network):
    """A user's module. It is frozen for the length of each call, and otherwise left alone."""

    def __init__(self, module: nn.Module, source: str | None = None) -> None:
        if not isinstance(module, nn.Module):
            raise InputError(
                f"'{source or module}' gives {type(module).__name__}, not a torch.nn.Module. "
                "Wrap it in one."
            )
        super().__init__(module, source or type(module).__name__)
        self.code_digest = source_digest(self.source)
        self.autocast = False
        self.freezes_weights = True
        self.layout = torch.channels_last

    def call(self, images: Tensor, *conditions: Tensor) -> Any:
        with (
            frozen(self.module, self.freezes_weights),
            torch.autocast(images.device.type, torch.bfloat16, enabled=self.autocast),
        ):
            try:
                # A copy, as the module may work in place.
                return self.module(images.clone(memory_format=self.layout), *conditions)
            except RuntimeError as error:
                # Code that calls `.view` on activations needs the default layout.
                if self.layout == torch.contiguous_format or "view size" not in str(error):
                    raise
        self.layout = torch.contiguous_format
        return self.call(images, *conditions)

    def in_bfloat16(self) -> Network:
        lowered = copy.copy(self)
        lowered.autocast = True
        return lowered

    def identity(self) -> dict[str, Any]:
        return super().identity() | {"code_sha256": self.code_digest}


def as_network(module: nn.Module, reference: object = None) -> Network:
    """A user's module is borrowed, under the name of the reference that gave it if there is one."""
    if isinstance(module, Network):
        return module
    return BorrowedNetwork(module, reference if isinstance(reference, str) else None)


def _in_training(module: nn.Module) -> Iterator[nn.Module]:
    if module.training:
        yield module
        for child in module.children():
            yield from _in_training(child)


@contextmanager
def frozen(module: nn.Module, weights: bool = True) -> Iterator[None]:
    """A module in evaluation mode keeps its children's modes: test-time dropout is deliberate."""
    training = list(_in_training(module))
    trainable = [weight for weight in module.parameters() if weights and weight.requires_grad]

    def switch(on: bool) -> None:
        for part in training:
            part.training = on
        for weight in trainable:
            weight.requires_grad_(on)

    switch(False)
    try:
        yield
    finally:
        switch(True)


def name_networks(owner: nn.Module, stage: str) -> None:
    for module in owner.modules():
        if isinstance(module, Network):
            module.stage = stage
