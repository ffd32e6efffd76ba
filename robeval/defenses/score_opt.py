"""Purifiers that optimise the image, from "Enhancing Adversarial Robustness via Score-Based
Optimization". Their steps are unrolled, so an exact gradient takes second derivatives.
"""

from collections.abc import Sequence
from typing import Any, Literal, Self

import torch
from pydantic import Field, NonNegativeFloat, PositiveFloat
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from robeval.defenses.diffusion import DenoiserSampler
from robeval.defenses.stage import State, register_stage
from robeval.errors import InputError
from robeval.limits import MOST_REPEATS
from robeval.noise import Noise

_BETA_1, _BETA_2, _EPSILON = 0.9, 0.999, 1e-8  # torch.optim.Adam's defaults


class InnerOptimisation(DenoiserSampler):
    """The state is the image and Adam's two moments; a level is an iteration number."""

    sigma: PositiveFloat = 0.25
    """The noise's standard deviation in [-1, 1] units, added without scaling the image."""
    iterations: int = Field(default=5, gt=0, le=MOST_REPEATS)
    learning_rate: PositiveFloat = 0.1
    optimizer: Literal["adam", "sgd"] = "adam"
    """Adam minimises the mean square, as ScoreOpt does; sgd the sum, as PuriFlow prints it."""

    def residuals(self, state: State, context: Tensor, noise: Noise) -> list[Tensor]:
        """The terms whose squares are minimised, as functions of `state[0]`."""
        raise NotImplementedError(f"{type(self).__name__} has no residuals method")

    def levels(self) -> Sequence[int]:
        return range(1, self.iterations + 1)

    def start(self, context: Tensor, noise: Noise) -> State:
        return context, torch.zeros_like(context), torch.zeros_like(context)

    def step(self, state: State, context: Tensor, level: int, noise: Noise) -> State:
        u, mean, square, *fixed = state
        gradient = self._gradient_of_sum(state, context, noise)
        if self.optimizer == "sgd":
            return u - self.learning_rate * gradient, mean, square, *fixed
        gradient = gradient / u[0].numel()
        mean, square = mean.lerp(gradient, 1 - _BETA_1), square.lerp(gradient**2, 1 - _BETA_2)
        # The floor keeps the root's derivative finite where a gradient is exactly zero.
        root = (square / (1 - _BETA_2**level)).clamp_min(1e-30).sqrt()
        update = mean / (1 - _BETA_1**level) / (root + _EPSILON)
        return u - self.learning_rate * update, mean, square, *fixed

    def _gradient_of_sum(self, state: State, context: Tensor, noise: Noise) -> Tensor:
        unrolled = torch.is_grad_enabled() and state[0].requires_grad
        # Only the plain attention kernel has a second derivative.
        with torch.enable_grad(), sdpa_kernel(SDPBackend.MATH):
            # A node of its own, or the first step would also differentiate the context.
            u = state[0].clone() if unrolled else state[0].detach().requires_grad_()
            residuals = self.residuals((u, *state[1:]), context, noise)
            loss = torch.stack([residual.square().sum() for residual in residuals]).sum()
            return torch.autograd.grad(loss, u, create_graph=unrolled)[0]

    def sigmas(self, like: Tensor) -> Tensor:
        return like.new_full((len(like), 1, 1, 1), self.sigma)

    def in_bfloat16(self) -> Self:
        """Unchanged: Adam follows the sign of small gradients, which bfloat16 would scramble."""
        return self


@register_stage("scoreopt-o")
class ScoreOptO(InnerOptimisation):
    """Move the image towards what the denoiser makes of it, under new noise each iteration."""

    jitter: NonNegativeFloat = 0.1
    """Each image's sigma is drawn anew in each iteration, this far either side of `sigma`."""

    def model_post_init(self, _: Any) -> None:
        if self.jitter >= self.sigma:
            raise InputError(f"A jitter of {self.jitter} lets sigma reach 0. Set it below sigma.")

    def residuals(self, state: State, context: Tensor, noise: Noise) -> list[Tensor]:
        u, sigma = state[0], self.sigmas(context)
        sigma = sigma + self.jitter * (2 * noise.child("sigma").uniform(sigma) - 1)
        return [self.model.denoise(u + sigma * noise.normal(u), sigma) - u]


@register_stage("scoreopt-n")
class ScoreOptN(InnerOptimisation):
    """Optimise a noisy image until the denoiser finds in it the noise that was added; denoise."""

    def start(self, context: Tensor, noise: Noise) -> State:
        z = noise.normal(context)
        return *super().start(context + self.sigma * z, noise), z

    def residuals(self, state: State, context: Tensor, noise: Noise) -> list[Tensor]:
        u, z = state[0], state[-1]
        return [(u - self.model.denoise(u, self.sigmas(u))) / self.sigma - z]

    def finish(self, state: State, images: Tensor) -> Tensor:
        return super().finish((self.model.denoise(state[0], self.sigmas(images)),), images)


@register_stage("iterative-one-shot")
class IterativeOneShot(InnerOptimisation):
    """PuriFlow's Algorithm 3: ScoreOpt-O's term, and one that ties the result to the input."""

    shared_noise: bool = True
    """One draw for both terms gives ScoreOpt's regulariser. The algorithm prints two."""

    def residuals(self, state: State, context: Tensor, noise: Noise) -> list[Tensor]:
        u, sigma = state[0], self.sigmas(context)
        z = noise.normal(u)
        input_z = z if self.shared_noise else noise.child("input").normal(u)
        denoised = self.model.denoise(u + sigma * z, sigma)
        denoised_input = self.model.denoise(context + sigma * input_z, sigma)
        return [denoised - u, denoised - denoised_input - sigma * (z - input_z)]
