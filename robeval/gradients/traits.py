"""Learning how each stage behaves by running one step of it on one image."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from robeval.cost import unmetered
from robeval.defenses.defense import CLASSIFIER
from robeval.defenses.stage import Solve, Stage
from robeval.errors import InputError, explained, summary
from robeval.hardware import is_out_of_memory
from robeval.models.network import BorrowedNetwork
from robeval.noise import Noise

MISSING, ZERO, NOT_FINITE = "is missing", "is zero", "is not finite"
MISLEADING = "disagrees with finite differences"
# What torch says of code that detaches, goes through NumPy, or has no derivative.
_MISSING_ERRORS = ("not have a grad_fn", "numpy()", "used in the graph", "derivative for")
# A stage that shows no graph still needs working memory.
_LEAST_GRAPH_IN_IMAGES = 32
# Small enough for a ReLU network to be nearly linear, and large enough to cross rounding steps.
_NUDGE, _DITHER, _LEAST_EXPLAINED = 5e-4, 2 / 255, 0.7
_COPIES_BYTES, _MOST_COPIES, _MOST_NUDGES = 2**26, 64, 4


@dataclass(frozen=True)
class Traits:
    random: bool
    replayable: bool
    unkeyed: bool
    """It draws from generators, so an image's noise depends on its batch."""
    shares_noise: bool
    """It draws once for a whole batch, as torchvision's random transforms do."""
    gradient_fault: str | None
    """`MISSING`, `ZERO`, `NOT_FINITE`, or the error that it raised."""
    misleading: bool
    """It has a gradient, which misses much of what the stage does."""
    near_identity: bool
    """So that BPDA's gradient is a fair likeness."""
    step_bytes: int
    """The autograd graph of one step, for one image."""
    example: Tensor
    """The probe image as it reached the stage."""


def probe(stages: Mapping[str, Stage], image: Tensor) -> tuple[dict[str, Traits], Tensor]:
    """The traits of each stage, and what the last one gave."""
    traits = {}
    with unmetered(), torch.inference_mode(False):
        image = image.detach().clone()
        for name, stage in stages.items():
            with explained(
                f"'{name}' cannot take images of shape {tuple(image.shape[1:])}",
                "Check that the data fit the model, and that it runs under torch.no_grad()"
                + (" on a GPU. If it needs a CPU, choose that device." if image.is_cuda else "."),
            ):
                traits[name], image = _probe_stage(name, stage, image)
    return traits, image


def _probe_stage(name: str, stage: Stage, image: Tensor) -> tuple[Traits, Tensor]:
    uses: list[str] = []
    noise = replace(Noise.keyed(0, [0], "probe"), uses=uses)
    with torch.no_grad():
        output, again = (stage(image.clone(), noise, Solve(probing=True)) for _ in range(2))
    _check_output(name, output)
    replayable = torch.allclose(output, again, atol=1e-6)
    with _graph_sizes() as sizes:
        fault = _gradient_fault(stage, image, noise)
    if fault not in (None, MISSING, ZERO, NOT_FINITE):
        fault = _gradient_fault_undisturbed(stage, image, noise)
    step_bytes = max(sum(sizes.values()), _LEAST_GRAPH_IN_IMAGES * image.nbytes)
    unkeyed = "global" in uses or not replayable
    # Many where they are cheap: noise or a branch that seldom shows would go unseen.
    copies = min(max(_COPIES_BYTES // step_bytes, 2), _MOST_COPIES)
    if unkeyed and not fault:
        others = (_gradient_fault(stage, image, noise.child(draw)) for draw in range(copies))
        fault = MISSING if MISSING in others else None
    suspect = not fault and replayable and stage.runs_users_code()
    traits = Traits(
        # A later step may draw noise, though the first did not.
        random=bool(uses) or not replayable or stage.forward_steps > 1,
        replayable=replayable,
        unkeyed=unkeyed,
        shares_noise=unkeyed and _treats_copies_alike(stage, image, copies),
        gradient_fault=fault,
        misleading=suspect and _is_misleading(stage, image, noise, min(copies, _MOST_NUDGES)),
        near_identity=output.shape == image.shape
        and bool((output - image).std() < image.std() / 3),
        step_bytes=step_bytes,
        example=image,
    )
    return traits, output.detach()


def _check_output(name: str, output: Tensor) -> None:
    wanted, dimensions = ("one row of logits", 2) if name == CLASSIFIER else ("one image", 4)
    if output.ndim != dimensions or len(output) != 1:
        raise InputError(
            f"'{name}' gave shape {tuple(output.shape)} for one image. It must give {wanted}: "
            "check the size of the images that reach it."
        )
    if output.isnan().any():
        raise InputError(f"'{name}' gave NaN for a clean image. Check its weights and arithmetic.")


def _treats_copies_alike(stage: Stage, image: Tensor, count: int) -> bool:
    noise = Noise.keyed(0, range(count), "probe")
    try:
        with torch.no_grad():
            outputs = stage(image.repeat(count, 1, 1, 1), noise, Solve(probing=True))
    except Exception as error:
        if count == 1 or not is_out_of_memory(error):
            raise
        return _treats_copies_alike(stage, image, count // 2)
    return torch.allclose(outputs, outputs[:1], atol=1e-5)


def pull_back(
    stage: Stage, images: Tensor, noise: Noise, direction: Tensor | None = None
) -> Tensor:
    """The gradient of one step's output along `direction`, by default a random one."""
    leaf = images.clone().requires_grad_()
    with torch.enable_grad():
        output = stage(leaf.clone(), noise, Solve(kept_share=1, probing=True))
    if direction is None:
        direction = Noise.keyed(0, range(len(images)), "direction").normal(output)
    return torch.autograd.grad(output, leaf, direction)[0]


def _is_misleading(stage: Stage, image: Tensor, noise: Noise, tries: int) -> bool:
    """Does the gradient explain the change that a small nudge makes? A detached branch does not."""
    explained_part = whole = 0.0
    for own in (noise.child(f"nudge {attempt}") for attempt in range(tries)):
        chance = replace(own, uses=None)
        # Off the 8-bit levels, which lie as far from any rounding step as a point can.
        point = image + _DITHER * (2 * chance.uniform(image) - 1) * (image > 0) * (image < 1)
        nudge = _NUDGE * chance.child("direction").normal(image)
        nudge *= (point - 0.5).abs() + nudge.abs() < 0.5  # A clamp has a kink at 0 and at 1.
        point = point.where(nudge != 0, image)
        with torch.no_grad():
            ahead, behind = (stage(point + s * nudge, own, Solve(probing=True)) for s in (1, -1))
        change = (ahead - behind) / 2
        explained_part += float((pull_back(stage, point, own, change) * nudge).sum())
        whole += float(change.square().sum())
    return explained_part < _LEAST_EXPLAINED * whole


def _gradient_fault(stage: Stage, image: Tensor, noise: Noise) -> str | None:
    try:
        gradient = pull_back(stage, image, noise)
    except torch.OutOfMemoryError:
        raise
    except RuntimeError as error:
        missing = any(text in str(error) for text in _MISSING_ERRORS)
        return MISSING if missing else f"raised {summary(error)}"
    if not gradient.isfinite().all():
        return NOT_FINITE
    return None if gradient.any() else ZERO


def _gradient_fault_undisturbed(stage: Stage, image: Tensor, noise: Noise) -> str | None:
    """`torch.func` refuses the measuring hooks, and checkpointing refuses a passing freeze."""
    if _gradient_fault(stage, image, noise) is None:
        return None
    for module in nn.ModuleList(stage.networks()).modules():
        if isinstance(module, BorrowedNetwork):
            module.freezes_weights = False
    return _gradient_fault(stage, image, noise)


@contextmanager
def _graph_sizes() -> Iterator[dict[int, int]]:
    """The size of each storage that autograd saves within the block, weights aside."""
    sizes: dict[int, int] = {}

    def note(tensor: Tensor) -> Tensor:
        base = tensor if tensor._base is None else tensor._base
        if not isinstance(base, nn.Parameter) and tensor.layout == torch.strided:
            sizes[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        yield sizes
