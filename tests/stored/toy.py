"""The classifier of the stored runs."""

import torch


def classifier():
    layer = torch.nn.Linear(48, 3)
    layer.weight.data = torch.arange(144.0).view(3, 48).square().sin()
    layer.bias.data = -layer.weight.data.sum(1) / 2
    return torch.nn.Sequential(torch.nn.Flatten(), layer)
