import copy
import weakref

import pytest
import torch
import toys
from torch import nn

from robeval.models.lean_activations import use_lean_activations


class Doubling(nn.Module):
    def forward(self, features):
        return features.mul_(2)


def block(*between):
    norm = nn.GroupNorm(32, 128)
    nn.init.normal_(norm.weight), nn.init.normal_(norm.bias)
    return nn.Sequential(norm, *between, nn.SiLU()).requires_grad_(False)


@pytest.mark.parametrize("between", [(), (Doubling(),)], ids=["directly", "changed in place"])
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_two_derivatives_equal_the_plain_ones(between, layout):
    plain = block(*between)
    x = torch.randn(2, 128, 4, 4).contiguous(memory_format=layout).requires_grad_()

    def derivatives(layers):
        (first,) = torch.autograd.grad(layers(x).square().sum(), x, create_graph=True)
        return first, torch.autograd.grad(toys.projection(first), x)[0]

    torch.testing.assert_close(
        derivatives(use_lean_activations(copy.deepcopy(plain))), derivatives(plain)
    )


def test_the_graph_holds_one_tensor_less_and_none_after_the_backward_pass():
    norm, silu = use_lean_activations(block())
    features = 2 * torch.randn(2, 128, 4, 4, requires_grad=True)
    output = silu(normalised := norm(features))
    held, dropped = (weakref.ref(x.untyped_storage()) for x in (features, normalised))
    del features, normalised
    assert held() is not None and dropped() is None
    output.sum().backward()
    assert held() is None
