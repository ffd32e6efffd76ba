"""The scores that a classifier had before it squashed them with a softmax, a sigmoid or a tanh."""

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from robeval.cost import unmetered
from robeval.models.network import BorrowedNetwork, Network
from robeval.noise import forked_generators


class _LastSquash(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.last: tuple[Tensor, Tensor] | None = None

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = func(*args, **kwargs or {})
        if args and getattr(func, "__name__", "") in ("softmax", "sigmoid", "tanh"):
            self.last = args[0], result
        return result


class _Unsquashed(BorrowedNetwork):
    def call(self, images: Tensor, *conditions: Tensor) -> Any:
        with _LastSquash() as mode:
            output = super().call(images, *conditions)
        return mode.last[0] if mode.last and mode.last[1] is output else output


class _Logarithm(BorrowedNetwork):
    def call(self, images: Tensor, *conditions: Tensor) -> Any:
        return super().call(images, *conditions).clamp_min(1e-37).log()


def are_probabilities(scores: Tensor) -> bool:
    return bool((scores >= 0).all() and ((scores.sum(-1) - 1).abs() < 1e-4).all())


def unsquashed(classifier: Network, images: Tensor) -> Network:
    """The classifier itself, unless it is a user's that squashes its scores on these images."""
    if not isinstance(classifier, BorrowedNetwork):
        return classifier
    with torch.no_grad(), unmetered(), forked_generators(0, images.device), _LastSquash() as mode:
        output = classifier.call(images)
    opened = copy.copy(classifier)
    if mode.last and mode.last[1] is output:
        opened.__class__ = _Unsquashed
    elif isinstance(output, Tensor) and are_probabilities(output):
        opened.__class__ = _Logarithm
    else:
        return classifier
    return opened
