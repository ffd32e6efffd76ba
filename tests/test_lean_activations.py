import copy
import weakref

import pytest
import torch
import toys
from torch import nn

import robeval
from robeval.gradients.traits import probe
from robeval.models.cpu_bfloat16 import ChannelwiseGroupNorm
from robeval.models.lean_activations import lean_activations, use_lean_activations
from robeval.models.network import LoadedNetwork


class Doubling(nn.Module):
    def forward(self, features):
        return features.mul_(2)


def block(*between):
    norm = nn.GroupNorm(32, 128)
    nn.init.normal_(norm.weight), nn.init.normal_(norm.bias)
    return nn.Sequential(norm, *between, nn.SiLU()).requires_grad_(False)


@pytest.mark.parametrize("between", [(), (Doubling(),)], ids=["directly", "changed in place"])
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize("kind", [nn.GroupNorm, ChannelwiseGroupNorm])
@lean_activations(True)
def test_two_derivatives_equal_the_plain_ones(between, layout, kind):
    plain = block(*between)
    lean = use_lean_activations(copy.deepcopy(plain))
    plain[0].__class__ = lean[0].__class__ = kind
    x = torch.randn(2, 128, 4, 4).contiguous(memory_format=layout).requires_grad_()

    def derivatives(layers):
        (first,) = torch.autograd.grad(layers(x).square().sum(), x, create_graph=True)
        return first, torch.autograd.grad(toys.projection(first), x)[0]

    torch.testing.assert_close(derivatives(lean), derivatives(plain))


@lean_activations(True)
def test_the_graph_holds_one_tensor_less_and_none_after_the_backward_pass():
    norm, silu = use_lean_activations(block())
    features = 2 * torch.randn(2, 128, 4, 4, requires_grad=True)
    output = silu(normalised := norm(features))
    held, dropped = (weakref.ref(x.untyped_storage()) for x in (features, normalised))
    del features, normalised
    assert held() is not None and dropped() is None
    output.sum().backward()
    assert held() is None


def test_only_built_in_samplers_use_it():
    class Own(robeval.Diffusion):
        def step(self, state, context, level, noise):
            output, pull_back = torch.func.vjp(lambda v: self.model(v, level), state[0])
            return pull_back(output)

    class Wide(nn.Sequential):
        def forward(self, images, timesteps):
            return super().forward(images)

    network = Wide(nn.Conv2d(3, 128, 1), *block(), nn.Conv2d(128, 3, 1)).requires_grad_(False)
    plain = robeval.Denoiser(copy.deepcopy(network))
    lean, x = robeval.Denoiser(LoadedNetwork(network, "wide")), torch.rand(1, 3, 8, 8)

    def graph_bytes(stage):
        return probe({"diffusion": stage}, x)[0]["diffusion"].step_bytes

    saved = graph_bytes(robeval.VPSDE(model=plain)) - graph_bytes(robeval.VPSDE(model=lean))
    assert saved == 128 * 8 * 8 * 4
    noise = robeval.Noise.keyed(0, [0])
    torch.testing.assert_close(Own(model=lean, t=2)(x, noise), Own(model=plain, t=2)(x, noise))
