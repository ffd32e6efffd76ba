"""Losses that an attacker maximises, one value a row.

`classes` holds each row's label, and beside it a target class if the attack has one.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from robeval.gradients.pipeline import Loss


def _logit(logits: Tensor, classes: Tensor) -> Tensor:
    return logits.gather(-1, classes[..., None])[..., 0]


def margin(logits: Tensor, labels: Tensor) -> Tensor:
    """The best wrong logit less the right one: positive on an error."""
    return logits.scatter(-1, labels[..., None], -torch.inf).amax(-1) - _logit(logits, labels)


def cross_entropy(logits: Tensor, labels: Tensor) -> Tensor:
    return F.cross_entropy(logits, labels, reduction="none")


def gap(logits: Tensor, classes: Tensor) -> Tensor:
    """The target's logit less the label's: for any error, by way of one class."""
    return _logit(logits, classes[:, 1]) - _logit(logits, classes[:, 0])


def _spread(logits: Tensor, last_rank: int) -> Tensor | float:
    """From the top logit to the mean of ranks 3 to `last_rank`; 1 without that many classes."""
    if logits.shape[1] < last_rank:
        return 1.0
    top = logits.topk(last_rank).values
    return top[:, 0] - top[:, 2:].mean(1) + 1e-12


def dlr(logits: Tensor, labels: Tensor) -> Tensor:
    return margin(logits, labels) / _spread(logits, 3)


def targeted_dlr(logits: Tensor, classes: Tensor) -> Tensor:
    return gap(logits, classes) / _spread(logits, 4)


_UNTARGETED: dict[str, Loss] = {"margin": margin, "cross-entropy": cross_entropy, "dlr": dlr}


def loss_named(name: str) -> Loss:
    """Away from the label; or, given a target, the same loss turned round on that class."""
    if name == "targeted-dlr":
        return targeted_dlr

    def loss(logits: Tensor, classes: Tensor) -> Tensor:
        value = _UNTARGETED[name](logits, classes[:, -1])
        return value if classes.shape[1] == 1 else -value

    return loss


def likeliest_wrong_classes(logits: Tensor, labels: Tensor, count: int) -> Tensor:
    wrong = logits.scatter(1, labels[:, None], -torch.inf)
    return wrong.topk(min(count, logits.shape[1] - 1)).indices
