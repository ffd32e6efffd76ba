"""The one loop that runs every sampler, and gives it exact gradients in bounded memory."""

from collections.abc import Sequence
from functools import partial

import torch
from pydantic import Field
from torch import Tensor

from robeval.cost import unmetered
from robeval.defenses.recompute import recomputed
from robeval.defenses.stage import Solve, Stage, State, Step, StepLoss
from robeval.errors import InputError
from robeval.limits import MOST_REPEATS
from robeval.models.lean_activations import lean_activations
from robeval.noise import Noise


class Sampler(Stage):
    """A stage made of steps. Subclasses write `levels` and `step`."""

    repeats: int = Field(default=1, gt=0, le=MOST_REPEATS)
    """Purify this many times in a row, each time with new noise."""

    _replays: bool | None = None
    _built_in: bool | None = None

    def levels(self) -> Sequence[int]:
        """The level that each step starts from, in order."""
        raise NotImplementedError(f"{type(self).__name__} has no levels method")

    def step(self, state: State, context: Tensor, level: int, noise: Noise) -> State:
        """The next state. `context` is the stage's input; `noise` is this step's own."""
        raise NotImplementedError(f"{type(self).__name__} has no step method")

    def context(self, images: Tensor) -> Tensor:
        return images

    def start(self, context: Tensor, noise: Noise) -> State:
        return (context,)

    def finish(self, state: State, images: Tensor) -> Tensor:
        """The purified images, given the last state and the stage's input."""
        return state[0]

    @property
    def forward_steps(self) -> int:
        return self.repeats * len(self.levels())

    def gradient_steps(self, kept_share: float) -> tuple[int, int]:
        kept = self.repeats * int(kept_share * len(self.levels()))
        return 2 * self.forward_steps - kept, self.forward_steps

    def run(self, images: Tensor, noise: Noise, solve: Solve) -> Tensor:
        for repeat in range(1 if solve.probing else self.repeats):
            own_noise, context = noise.child(repeat), self.context(images)
            state = self.start(context, own_noise.child("start"))
            images = self.finish(self.advance(state, context, own_noise, solve), images)
        return images

    def advance(self, state: State, context: Tensor, noise: Noise, solve: Solve) -> State:
        levels = self.levels()[:1] if solve.probing else self.levels()
        # The last steps keep their graph, which is then freed before any other is rebuilt.
        first_kept = len(levels) - int(solve.kept_share * len(levels))
        wants_gradient = torch.is_grad_enabled() and context.requires_grad
        if not (first_kept and wants_gradient and self._is_replayable(state, context, noise)):
            first_kept = 0
        loss = context.new_zeros(len(context))
        for position, level in enumerate(levels):
            step = partial(self._step_with_loss, position, level, noise, solve.step_loss)
            run = partial(recomputed, step) if position < first_kept else step
            loss, *parts = run(context, loss, *state)
            state = tuple(parts)
        if solve.step_loss:
            solve.step_losses.append(loss)
        return state

    def step_noise(self, noise: Noise, position: int) -> Noise:
        return noise.child(position)

    def _step_with_loss(
        self,
        position: int,
        level: int,
        noise: Noise,
        step_loss: StepLoss | None,
        context: Tensor,
        loss: Tensor,
        *state: Tensor,
    ) -> tuple[Tensor, ...]:
        if self._built_in is None:
            self._built_in = not self.runs_users_code()
        with self.controlled(noise.child(f"global {position}"), context):
            with lean_activations(self._built_in):
                following = self.step(state, context, level, self.step_noise(noise, position))
            term = step_loss and step_loss(Step(self, level, state, context, noise.child("start")))
        if isinstance(following, Tensor):
            raise InputError(f"{type(self).__name__}.step returned a tensor. Return `(tensor,)`.")
        if term is not None and getattr(term, "shape", None) not in (loss.shape, ()):
            raise InputError("A step loss must return a tensor with one value an image, or None.")
        return (loss if term is None else loss + term), *following

    def _is_replayable(self, state: State, context: Tensor, noise: Noise) -> bool:
        """A step with a generator of its own would be recomputed with other noise."""
        if self._replays is None:
            first = partial(
                self._step_with_loss, 0, self.levels()[0], noise, None, context, context
            )
            with torch.no_grad(), unmetered():
                self._replays = all(map(torch.allclose, first(*state), first(*state)))
        return self._replays
