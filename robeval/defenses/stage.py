"""A stage: a deterministic function of images and a noise source."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Annotated, Any, ClassVar, Self

from pydantic import BeforeValidator
from torch import Tensor, nn

from robeval.models.network import BorrowedNetwork, Network, as_network, frozen
from robeval.models.references import load_reference
from robeval.noise import Noise
from robeval.plugins import Registry
from robeval.settings import Settings

STAGES = Registry("stage type", entry_point_group="robeval.stages")
register_stage = STAGES.register

State = tuple[Tensor, ...]


@dataclass(frozen=True)
class Step:
    """What a per-step loss sees: a sampler's state as it is about to leave `level`."""

    sampler: Any
    level: int
    state: State
    context: Tensor
    start_noise: Noise


StepLoss = Callable[[Step], Tensor | None]
"""Gives one value an image, or None at a level that it skips."""


@dataclass
class Solve:
    """How one pass runs the samplers that it meets. Nothing here changes their output."""

    kept_share: float = 0.0
    """The share of steps whose graph is kept; the others are recomputed in the backward pass."""
    step_loss: StepLoss | None = None
    step_losses: list[Tensor] = field(default_factory=list)
    """Filled with the sum of `step_loss` over each solve."""
    probing: bool = False
    """Stop after one step, for a caller that only wants to know how a stage behaves."""


def _load_network(model: Any) -> Network:
    loaded = load_reference("module", model) if isinstance(model, str) else model
    return as_network(loaded, model)


UserNetwork = Annotated[Network, BeforeValidator(_load_network)]
"""A field that takes a module or a `file.py:factory`, and whose calls are counted."""


class Stage(Settings):
    """One step of a defense, on images in [0, 1] units. Subclasses write `transform`."""

    clamp: bool = False
    """Clamp the output to [0, 1], which zeroes the gradient of saturated pixels."""
    stand_in: UserNetwork | None = None
    """A differentiable module that takes this stage's place in `surrogate` gradients."""

    role: ClassVar[str | None] = None
    """The stage's name in a defense that gives it none."""
    exact_label: ClassVar[str] = "exact"

    def transform(self, images: Tensor, noise: Noise) -> Tensor:
        raise NotImplementedError(f"{type(self).__name__} has no transform method")

    def __call__(self, images: Tensor, noise: Noise, solve: Solve | None = None) -> Tensor:
        with self.controlled(noise.child("global"), images):
            images = self.run(images, noise, solve or Solve())
        return images.clamp(0, 1) if self.clamp else images

    @contextmanager
    def controlled(self, noise: Noise, images: Tensor) -> Iterator[None]:
        """Where users' code runs: generators are seeded, and plain modules in evaluation mode."""
        with ExitStack() as stack:
            stack.enter_context(noise.seeding_generators(images.device))
            for module in self._plain_modules().values():
                stack.enter_context(frozen(module))
            yield

    def _plain_modules(self) -> dict[str, nn.Module]:
        fields = self.values().items()
        return {k: v for k, v in fields if isinstance(v, nn.Module) and not hasattr(v, "identity")}

    def run(self, images: Tensor, noise: Noise, solve: Solve) -> Tensor:
        return self.transform(images, noise)

    @property
    def forward_steps(self) -> int:
        return 1

    @property
    def graph_steps(self) -> int:
        """How many steps' graphs a gradient holds at once, if nothing is recomputed."""
        return self.forward_steps

    def gradient_steps(self, kept_share: float) -> tuple[int, int]:
        """The steps forwards, recomputed ones included, and backwards that a gradient takes."""
        return self.forward_steps, self.forward_steps

    def coarse(self, calls: int, same_noise: bool) -> "Stage | None":
        """A cheap form of this stage with about `calls` network calls, if it has one."""
        return None

    def extrapolated(self, calls: int, same_noise: bool) -> "Stage | None":
        """A second-order coarse form, or else the plain one."""
        return self.coarse(calls, same_noise)

    def surrogate(self) -> "Stage | None":
        """A differentiable likeness of this stage, if it has one."""
        return None if self.stand_in is None else ModuleStage(model=self.stand_in)

    def in_bfloat16(self) -> Self:
        return self

    def networks(self) -> list[nn.Module]:
        return [value for value in self.values().values() if isinstance(value, nn.Module)]

    def runs_users_code(self) -> bool:
        modules = nn.ModuleList(self.networks()).modules()
        borrowed = any(isinstance(module, BorrowedNetwork) for module in modules)
        return borrowed or not type(self).__module__.startswith("robeval.")

    def identity(self) -> dict[str, Any]:
        plain = {key: BorrowedNetwork(m).identity() for key, m in self._plain_modules().items()}
        steps = {"forward_steps": self.forward_steps}
        return STAGES.identify(type(self)) | self.record() | plain | steps


@register_stage("module")
class ModuleStage(Stage):
    """Any `nn.Module`. One that draws from the global generators is replayed from its key."""

    model: UserNetwork
    arguments: dict[str, Any] | None = None
    """What a factory was given to build the module; for the record only."""

    def transform(self, images: Tensor, noise: Noise) -> Tensor:
        output: Tensor = self.model(images)
        return output
