"""A SiLU that does not keep its input, if a group norm can give it again.

That is a third of a UNet's graph, and the norm keeps its own input anyway. More steps then fit in
the memory budget, and fewer are run twice.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks

from robeval.models.cpu_bfloat16 import ChannelwiseGroupNorm

# In narrower networks, the second norm is no longer small beside the convolutions.
_MIN_CHANNELS = 128
_NORM_NODES = ("NativeGroupNormBackward0", "AddcmulBackward0")
_wanted = ContextVar("lean activations", default=False)


@contextmanager
def lean_activations(wanted: bool) -> Iterator[None]:
    """Not for users' code: `torch.func` refuses the hooks, and checkpointing slows under them."""
    token = _wanted.set(wanted)
    try:
        yield
    finally:
        _wanted.reset(token)


class LeanSiLU(nn.SiLU):
    def forward(self, input: Tensor) -> Tensor:
        node: Any = input.grad_fn
        if node is None or (norm := node.metadata.get("norm")) is None:
            return super().forward(input)
        # autograd holds on to the hooks until the whole graph goes, so they must hold no tensor.
        with saved_tensors_hooks(lambda _: _recipe(norm, node), _followed):
            return super().forward(input)


def _recipe(norm: nn.GroupNorm, node: Any) -> Callable[[], Tensor]:
    """The norm's output, from what its own graph keeps."""
    if isinstance(norm, ChannelwiseGroupNorm):
        return partial(norm.scaled, node._saved_tensor1.detach(), node._saved_tensor2.detach())
    return partial(norm.forward, node._saved_input.detach())


@torch.no_grad()
def _followed(recipe: Callable[[], Tensor]) -> Tensor:
    return recipe()


def _sign(norm: nn.Module, inputs: Any, output: Tensor) -> None:
    node: Any = output.grad_fn
    # On a GPU, norms take a far larger share of the time.
    if _wanted.get() and output.is_cpu and node and node.name() in _NORM_NODES:
        node.metadata["norm"] = norm


def use_lean_activations(module: nn.Module) -> nn.Module:
    for layer in module.modules():
        if type(layer) is nn.GroupNorm and layer.num_channels >= _MIN_CHANNELS:
            layer.register_forward_hook(_sign)
        elif type(layer) is nn.SiLU and not layer.inplace:
            layer.__class__ = LeanSiLU
    return module
