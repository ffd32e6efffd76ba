import copy

import pytest
import torch
import toys
from torch import nn

from robeval.models.winograd import use_winograd


@pytest.mark.parametrize("shape", [(2, 128, 16, 20), (9, 128, 32, 32)])
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_values_and_two_derivatives_equal_the_direct_convolution(shape, layout):
    direct = nn.Conv2d(128, 136, 3, padding=1).requires_grad_(False)
    fast = use_winograd(copy.deepcopy(direct))
    x = torch.randn(shape).contiguous(memory_format=layout).requires_grad_()

    def derivatives(layer):
        output = layer(x).add_(1)
        (first,) = torch.autograd.grad(output.square().sum(), x, create_graph=True)
        return output, first, torch.autograd.grad(toys.projection(first), x)[0]

    for ours, theirs in zip(derivatives(fast), derivatives(direct), strict=True):
        assert 0 < (ours - theirs).norm() / theirs.norm() < 1e-5


def test_new_weights_take_effect():
    first, second = (nn.Conv2d(128, 128, 3, padding=1).requires_grad_(False) for _ in range(2))
    x = torch.randn(1, 128, 32, 32)
    use_winograd(first)(x)
    first.load_state_dict(second.state_dict())
    assert torch.allclose(first(x), second(x), atol=1e-4)


def test_other_sizes_and_types_take_the_direct_route():
    direct = nn.Conv2d(128, 128, 3, padding=1).requires_grad_(False)
    fast, x = use_winograd(copy.deepcopy(direct)), torch.randn(1, 128, 30, 32)
    assert torch.equal(fast(x), direct(x))
    x = torch.randn(1, 128, 32, 32, dtype=torch.float64)
    assert torch.equal(fast.double()(x), direct.double()(x))
