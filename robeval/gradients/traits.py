"""Learning how each stage behaves by running one step of it on one image."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from robeval.cost import unmetered
from robeval.defenses.defense import CLASSIFIER
from robeval.defenses.stage import Solve, Stage
from robeval.errors import InputError, explained
from robeval.noise import Noise

# A stage that shows no graph still needs working memory.
_LEAST_GRAPH_IN_IMAGES = 32
_COPIES_BYTES, _MOST_COPIES = 2**26, 64


@dataclass(frozen=True)
class Traits:
    random: bool
    replayable: bool
    shares_noise: bool
    """It draws once for a whole batch, as torchvision's random transforms do."""
    refuses_gradient: bool
    masked: bool
    """Its gradient is refused, zero or not finite."""
    step_bytes: int
    """The autograd graph of one step, for one image."""
    state_bytes: int


def probe(stages: Mapping[str, Stage], image: Tensor) -> tuple[dict[str, Traits], Tensor]:
    """The traits of each stage, and what the last one gave."""
    traits = {}
    with unmetered(), torch.inference_mode(False):
        image = image.detach().clone()
        for name, stage in stages.items():
            with explained(
                f"'{name}' cannot take images of shape {tuple(image.shape[1:])}",
                "Check that the data fit the model.",
            ):
                traits[name], image = _probe_stage(name, stage, image)
    return traits, image


def _probe_stage(name: str, stage: Stage, image: Tensor) -> tuple[Traits, Tensor]:
    noise = replace(Noise.keyed(0, [0], "probe"), uses=[])
    with torch.no_grad():
        output, again = (stage(image.clone(), noise, Solve(probing=True)) for _ in range(2))
    _check_output(name, output)
    replayable = torch.allclose(output, again, atol=1e-6)
    random = bool(noise.uses) or not replayable
    with _graph_sizes() as sizes:
        gradient = _gradient(stage, image, noise)
    masked = gradient is None or not gradient.any() or not gradient.isfinite().all()
    step_bytes = max(sum(sizes.values()), _LEAST_GRAPH_IN_IMAGES * image.nbytes)
    unkeyed = "global" in (noise.uses or []) or not replayable
    traits = Traits(
        random=random,
        replayable=replayable,
        shares_noise=unkeyed and _treats_copies_alike(stage, image, step_bytes),
        refuses_gradient=gradient is None,
        masked=masked,
        step_bytes=step_bytes,
        state_bytes=image.nbytes,
    )
    return traits, output.detach()


def _treats_copies_alike(stage: Stage, image: Tensor, step_bytes: int) -> bool:
    # Many copies where they are cheap: noise that seldom shows would pass for shared noise.
    count = min(max(_COPIES_BYTES // step_bytes, 2), _MOST_COPIES)
    with torch.no_grad():
        noise = Noise.keyed(0, range(count), "probe")
        outputs = stage(image.repeat(count, 1, 1, 1), noise, Solve(probing=True))
    return torch.allclose(outputs, outputs[:1], atol=1e-5)


def _check_output(name: str, output: Tensor) -> None:
    wanted, dimensions = ("one row of logits", 2) if name == CLASSIFIER else ("one image", 4)
    if output.ndim != dimensions or len(output) != 1:
        raise InputError(
            f"'{name}' gave shape {tuple(output.shape)} for one image. It must give {wanted}: "
            "check the size of the images that reach it."
        )
    if output.isnan().any():
        raise InputError(f"'{name}' gave NaN for a clean image. Check its weights and arithmetic.")


def _gradient(stage: Stage, image: Tensor, noise: Noise) -> Tensor | None:
    leaf = image.clone().requires_grad_()
    try:
        with torch.enable_grad():
            output = stage(leaf.clone(), noise, Solve(kept_share=1, probing=True))
        return torch.autograd.grad(output, leaf, noise.child("direction").normal(output))[0]
    except torch.OutOfMemoryError:
        raise
    except (
        RuntimeError
    ):  # It detaches, goes through NumPy, or uses an operation with no derivative.
        return None


@contextmanager
def _graph_sizes() -> Iterator[dict[int, int]]:
    """The size of each storage that autograd saves within the block, weights aside."""
    sizes: dict[int, int] = {}

    def note(tensor: Tensor) -> Tensor:
        base = tensor if tensor._base is None else tensor._base
        if not isinstance(base, torch.nn.Parameter) and tensor.layout == torch.strided:
            sizes[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        yield sizes
