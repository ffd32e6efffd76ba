"""A project's own purifier, which test_robustness.py guards."""

import torch


class NoisyBlur(torch.nn.Module):
    def __init__(self, sigma=0.03):
        super().__init__()
        self.sigma = sigma

    def forward(self, images):
        noisy = images + self.sigma * torch.randn_like(images)
        blurred = torch.nn.functional.avg_pool2d(noisy, 3, 1, 1, count_include_pad=False)
        return (noisy + blurred) / 2
