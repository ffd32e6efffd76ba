"""A step that keeps only its inputs, and runs again when its gradient is wanted.

`torch.utils.checkpoint` will not do: its reentrant form refuses `torch.autograd.grad`, and the
other form builds every step's graph and repeats a step that takes a gradient of its own.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from robeval.hardware import arithmetic

Function = Callable[..., tuple[Tensor, ...]]


class _Recomputed(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, function: Function, *inputs: Tensor) -> tuple[Tensor, ...]:
        ctx.function = function
        ctx.precision = "tf32" if torch.backends.cuda.matmul.allow_tf32 else "float32"
        ctx.save_for_backward(*inputs)
        return function(*(tensor.detach() for tensor in inputs))

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        inputs = [x.detach().requires_grad_(x.is_floating_point()) for x in ctx.saved_tensors]
        with torch.enable_grad(), arithmetic(ctx.precision):
            outputs = ctx.function(*inputs)
        pairs = [(y, g) for y, g in zip(outputs, gradients, strict=True) if y.requires_grad]
        if pairs:
            torch.autograd.backward(
                [y for y, _ in pairs],
                [g for _, g in pairs],
                inputs=[x for x in inputs if x.requires_grad],
            )
        return None, *(x.grad for x in inputs)


def recomputed(function: Function, *inputs: Tensor) -> tuple[Tensor, ...]:
    outputs: tuple[Tensor, ...] = _Recomputed.apply(function, *inputs)
    return outputs
