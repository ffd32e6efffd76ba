"""What robeval assumes of a purifier, as a check that its author can run."""

import copy

import torch
from torch import Tensor, nn

from robeval.defenses.defense import as_defense
from robeval.defenses.stage import Solve, Stage
from robeval.errors import InputError
from robeval.gradients.traits import probe
from robeval.noise import Noise

_NUDGE, _TOLERANCE = 1e-7, 1e-3


def check_stage(purifier: nn.Module | Stage, images: Tensor, differentiable: bool = True) -> None:
    """Raise `AssertionError` unless each stage keeps the contract on two or more `images`.

    It works on a copy in float64. Without `differentiable`, the gradient is not looked at.
    """
    defense = copy.deepcopy(as_defense(purifier)).double()
    images, noise = images.double(), Noise.keyed(0, range(len(images)))
    for name, stage in defense.stages.items():
        with torch.no_grad():
            output, fault = _checked_output(name, stage, images, noise)
        if not fault and differentiable:
            fault = _gradient_fault(name, stage, images, noise)
        if fault:
            raise AssertionError(f"The stage '{name}' {fault}.")
        images = output


def _checked_output(
    name: str, stage: Stage, images: Tensor, noise: Noise
) -> tuple[Tensor, str | None]:
    given = images.clone()
    try:
        output = stage(given, noise)
    except InputError as error:
        return given, f"must give one finite image for each: {error}".rstrip(".")
    if output.ndim != 4 or len(output) != len(images) or not output.isfinite().all():
        return output, f"must give one finite image for each, but gave shape {tuple(output.shape)}"
    if not torch.equal(given, images):
        return output, "changes its input in place"
    if not torch.allclose(stage(given, noise), output):
        return (
            output,
            "gives another output on the same noise: use `noise` or torch's global generator",
        )
    # The keys are kept, since a module's global noise follows those of the whole batch.
    others_changed = torch.cat([images[:1], 1 - images[1:]])
    if not torch.allclose(stage(others_changed, noise)[0], output[0], atol=1e-6):
        return output, "lets an image's output depend on the other images of its batch"
    return output, None


def _gradient_fault(name: str, stage: Stage, images: Tensor, noise: Noise) -> str | None:
    if fault := probe({name: stage}, images[:1])[0][name].gradient_fault:
        return f"has a gradient that {fault}"
    leaf, direction = images.clone().requires_grad_(), noise.child("direction").normal(images)
    output = stage(leaf.clone(), noise, Solve(kept_share=0))
    weights = noise.child("weights").normal(output)
    slope = float((torch.autograd.grad(output, leaf, weights)[0] * direction).sum())
    with torch.no_grad():
        ahead, behind = (stage(images + s * _NUDGE * direction, noise) for s in (1, -1))
    measured = float(((ahead - behind) * weights).sum()) / (2 * _NUDGE)
    if abs(slope - measured) > _TOLERANCE * abs(measured):
        return (
            f"has the slope {slope:.6g} by its gradient, but {measured:.6g} by finite differences"
        )
    return None
