"""Losses that an attacker maximises, one value a row."""

import torch
import torch.nn.functional as F
from torch import Tensor

from robeval.gradients.pipeline import Loss


def margin(logits: Tensor, labels: Tensor) -> Tensor:
    """The best wrong logit less the right one: positive on an error."""
    wrong = logits.scatter(-1, labels[..., None], -torch.inf).amax(-1)
    return wrong - logits.gather(-1, labels[..., None])[..., 0]


def cross_entropy(logits: Tensor, labels: Tensor) -> Tensor:
    return F.cross_entropy(logits, labels, reduction="none")


LOSSES: dict[str, Loss] = {"margin": margin, "cross-entropy": cross_entropy}
