import pytest
import torch
import torch.nn.functional as F
import toys
from diffusers import UNet2DModel
from torch import nn

import robeval
from robeval.gradients.traits import probe
from robeval.models.cpu_bfloat16 import ChannelwiseGroupNorm
from robeval.models.denoisers.diffusers import as_denoiser


@pytest.mark.parametrize("shape", [(3, 12, 4, 5), (1, 8, 7)])
@pytest.mark.parametrize("channels_last", [False, True])
def test_the_norm_and_two_derivatives_equal_torchs(shape, channels_last):
    torch.manual_seed(0)
    norm, x = ChannelwiseGroupNorm(4, shape[1]), torch.randn(shape) + 3
    nn.init.normal_(norm.weight), nn.init.normal_(norm.bias)
    x = (x.movedim(1, -1).contiguous().movedim(-1, 1) if channels_last else x).requires_grad_()

    def derivatives(output):
        (first,) = torch.autograd.grad(output.pow(3).sum(), x, create_graph=True)
        return output, first, torch.autograd.grad(toys.projection(first), x)[0]

    expected = derivatives(F.group_norm(x, 4, norm.weight, norm.bias))
    torch.testing.assert_close(derivatives(norm(x)), expected, rtol=1e-3, atol=1e-3)


def test_a_large_mean_costs_few_digits():
    torch.manual_seed(0)
    x = (torch.randn(2, 16, 32, 32) + 20).bfloat16()
    found = ChannelwiseGroupNorm(4, 16).bfloat16()(x).float()
    assert (found - F.group_norm(x.float(), 4)).abs().mean() < 0.05


def attending_denoiser():
    torch.manual_seed(0)
    unet = UNet2DModel(
        block_out_channels=(16,),
        down_block_types=("AttnDownBlock2D",),
        up_block_types=("AttnUpBlock2D",),
        layers_per_block=1,
        norm_num_groups=4,
        attention_head_dim=16,
    )
    return as_denoiser(unet, "tiny")


def test_the_graph_grows_no_faster_than_the_pixels():
    stages = {"diffusion": robeval.VPSDE(model=attending_denoiser()).in_bfloat16()}
    small, large = (probe(stages, torch.rand(1, 3, n, n))[0]["diffusion"] for n in (8, 32))
    assert large.step_bytes <= 16 * small.step_bytes


@pytest.mark.parametrize("side", [4, 8], ids=["plain", "fused"])
def test_a_unet_with_attention_follows_its_float32_form(side):
    denoiser, x = attending_denoiser(), torch.randn(2, 3, side, side, requires_grad=True)
    before = denoiser(x, 50)
    lowered = denoiser.in_bfloat16()(x, 50)
    gradients = (torch.autograd.grad(toys.projection(y), x)[0].flatten() for y in (before, lowered))
    assert F.cosine_similarity(*gradients, dim=0) > 0.999
    assert (lowered - before).norm() < 0.03 * before.norm()
    assert torch.equal(denoiser(x, 50), before)
