"""Random search, from "Square Attack: a Query-efficient Black-box Adversarial Attack via Random
Search". It needs no gradient, so no masking misleads it.
"""

import math
from bisect import bisect_left

import torch
import torch.nn.functional as F
from pydantic import Field
from torch import Tensor

from robeval.attacks.attack import SURE_MARGIN, Attack, AttackState, register_attack
from robeval.attacks.problem import Problem
from robeval.limits import MOST_STEPS
from robeval.noise import Noise
from robeval.threat import by_row, lengths, unit_length

# The area halves after each of these queries, out of 5,000.
_HALVINGS = (10, 50, 200, 500, 1000, 2000, 4000)
# A random model keeps its draws for this many queries, so that they compare like with like.
_QUERIES_A_DRAW = 20


@register_attack("square")
class Square(Attack):
    """`steps` is the number of queries. On a random model each averages `draws` margins."""

    steps: int = Field(default=5000, ge=0, le=MOST_STEPS)
    area: float = Field(default=0.8, gt=0, le=1)
    """The share of the image that the first squares cover."""

    needs_gradient = False
    length = "at most"

    def start(self, problem: Problem) -> AttackState:
        clean, noise, eps = problem.clean, problem.noise.child("start"), problem.threat.eps
        if problem.threat.norm == "linf":
            offset = eps * _signs(noise, clean[:, :, :1])
        else:
            offset = eps * unit_length(_tiled_bumps(noise, clean))
        margin = clean.new_zeros(len(clean))
        return {"images": (clean + offset).clamp(0, 1), "margin": margin, "done": margin.bool()}

    def step(self, state: AttackState, iteration: int, problem: Problem) -> AttackState:
        block, position = divmod(iteration, _QUERIES_A_DRAW if problem.random else self.steps)
        # New draws set a new bar: a lucky margin on the old ones would block every proposal.
        proposal = (
            self._proposal(state["images"], iteration, problem) if position else state["images"]
        )
        logits = problem.logits(proposal, f"block {block}", self.draws)
        margin = problem.margins(logits).mean(1)
        accepted = (margin >= state["margin"]) | (not position)
        return {
            "images": proposal.where(by_row(accepted), state["images"]),
            "margin": margin.where(accepted, state["margin"]),
            "done": (margin > SURE_MARGIN) & problem.decisive,
        }

    def _proposal(self, images: Tensor, iteration: int, problem: Problem) -> Tensor:
        clean, noise, eps = problem.clean, problem.noise.child(iteration), problem.threat.eps
        share = self.area / 2 ** bisect_left(_HALVINGS, iteration * 5000 / self.steps)
        side = min(max(round(math.sqrt(share * clean[0, 0].numel())), 1), *clean.shape[2:])
        if problem.threat.norm == "l2":
            side = min(max(side, 3) | 1, *clean.shape[2:])
            return (clean + _mass_moved(images - clean, side, eps, noise)).clamp(0, 1)
        inside = _placed(clean.new_ones(side, side), noise.child("place"), clean).bool()
        offset = eps * _signs(noise, clean[:, :, :1, :1])
        proposal, opposite = (
            (clean + s * offset).clamp(0, 1).where(inside, images) for s in (1, -1)
        )
        return proposal.where(lengths(proposal - images) > 0, opposite)


def _signs(noise: Noise, like: Tensor) -> Tensor:
    return (noise.uniform(like) - 0.5).sign()


def _unit_planes(planes: Tensor) -> Tensor:
    return F.normalize(planes.flatten(-2), dim=-1).view_as(planes)


def _placed(patch: Tensor, noise: Noise, like: Tensor) -> Tensor:
    """The square patch at a random place in each image, and 0 around it: N x 1 x H x W."""
    side, corners = len(patch), noise.uniform(like.new_empty(len(like), 2))
    places = []
    for size, share in zip(like.shape[2:], corners.T, strict=True):
        first = (share[:, None] * (size - side + 1)).long()
        places.append((torch.arange(size, device=like.device) - first + 1).clamp(0, side + 1))
    return F.pad(patch, (1, 1, 1, 1))[places[0][:, :, None], places[1][:, None]][:, None]


def _bump(side: int, like: Tensor) -> Tensor:
    """Two peaks of opposite sign, one above the other, with unit length."""
    lobes = []
    for sign, height in ((1, side // 2), (-1, side - side // 2)):
        rows, columns = ((torch.arange(n) - n // 2).abs() for n in (height, side))
        rings = torch.maximum(rows[:, None], columns)
        count = max(height, side) // 2 + 1
        heights = (1 / torch.arange(count, 0, -1) ** 2).cumsum(0).flip(0)
        lobes.append(sign * heights[rings])
    return _unit_planes(torch.cat(lobes)).to(like)


def _tiled_bumps(noise: Noise, like: Tensor) -> Tensor:
    height, width = like.shape[2:]
    side = max(min(height, width) // 5, 1)
    signs = _signs(noise, like[:, :, ::side, ::side])
    return torch.kron(signs, _bump(side, like)[None, None])[:, :, :height, :width]


def _mass_moved(offset: Tensor, side: int, eps: float, noise: Noise) -> Tensor:
    """Empty one window into another, where a bump is added to what was there."""
    bump, ones = _bump(side, offset), offset.new_ones(side, side)
    upright, turned = (_placed(b, noise.child("place"), offset) for b in (bump, bump.T))
    window, donor = (_placed(ones, noise.child(key), offset).bool() for key in ("place", "donor"))
    pattern = upright.where(_signs(noise.child("turn"), offset[:, :1, :1, :1]) > 0, turned)
    old = _unit_planes(offset * window)
    new = _unit_planes(_signs(noise, offset[:, :, :1, :1]) * pattern + old)
    freed = (offset * (window | donor)).square().sum((2, 3), keepdim=True)
    unused = (eps**2 - lengths(offset) ** 2).clamp_min(0) / offset.shape[1]
    return eps * unit_length(offset * ~(window | donor) + new * (freed + unused).sqrt())
