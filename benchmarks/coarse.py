"""How far each coarse solve's output lies from the real sampler's, on the same noise."""

import argparse

import torch

import robeval
from robeval.data.references import load_data


@torch.no_grad()
def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--defense", default="diffpure")
    parser.add_argument("-n", type=int, default=4)
    options = parser.parse_args()
    images = load_data("cifar10-sample").read(torch.arange(options.n))
    stage = robeval.load_defense(options.defense).stages["diffusion"]
    noise = robeval.Noise.keyed(0, range(options.n))
    real = stage(images, noise)
    print("| Calls | Held | Extrapolated |\n|---|---|---|")
    for calls in (3, 5, 10):
        outputs = (form(calls, True)(images, noise) for form in (stage.coarse, stage.extrapolated))
        held, extrapolated = (255 * (output - real).square().mean().sqrt() for output in outputs)
        print(f"| {calls} | {held:.1f} | {extrapolated:.1f} |")


if __name__ == "__main__":
    main()
