"""Measure the pocket networks on test images."""

import argparse

import torch
import torch.nn.functional as F
from torch.utils.flop_counter import FlopCounterMode

import robeval
from robeval.data.references import load_data
from robeval.models.denoiser import load_denoiser
from robeval.models.upscaler import load_upscaler


def gflop(network, *inputs):
    with FlopCounterMode(display=False) as counter:
        network(torch.rand(1, 3, 32, 32), *inputs)
    return f"{counter.get_total_flops() / 1e9:.3f} GFLOP"


def psnr(images, truth):
    return -10 * (images.clamp(0, 1) - truth).square().mean((1, 2, 3)).log10().mean().item()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", default="cifar10")
    parser.add_argument("-n", type=int, default=1000, help="images for SR, denoiser and pipeline")
    options = parser.parse_args()
    data = load_data(options.data)
    images, noise = data.read(torch.arange(options.n)), robeval.Noise.keyed(0, range(options.n))

    alone = robeval.evaluate("pocket", options.data, attacks="null", n=1, clean_n=len(data))
    print("classifier:", gflop(robeval.load_classifier("pocket")), alone.clean_large)

    upscaler = load_upscaler("pocket", 2)
    small = F.interpolate(images, scale_factor=0.5, mode="bicubic", antialias=True).clamp(0, 1)
    bicubic = psnr(F.interpolate(small, scale_factor=2, mode="bicubic"), images)
    print(
        f"SR: {gflop(upscaler)}, {psnr(upscaler(small), images):.2f} dB; bicubic {bicubic:.2f} dB"
    )

    denoiser = load_denoiser("pocket")
    print("denoiser:", gflop(denoiser, 100))
    for level in (10, 100, 250, 400):
        noisy, denoised = (
            robeval.load_defense("pocket", {"diffusion.type": "one-shot", "diffusion.t": level})
            .stages["diffusion"]
            .replace(reverse_t=start)(images, noise)
            for start in (0, level)
        )
        print(f"  level {level}: {psnr(noisy, images):.1f} dB to {psnr(denoised, images):.1f} dB")

    behind = robeval.evaluate(
        "pocket", options.data, defense="pocket", attacks="null", n=1, clean_n=options.n
    )
    print("pipeline at t = 100:", behind.clean_large)


if __name__ == "__main__":
    main()
