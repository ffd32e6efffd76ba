"""Time every stage forward and backward, and the part of that spent outside its networks."""

import argparse
import time

import torch
from torch import nn

import robeval
from robeval.data.references import load_data
from robeval.defenses.score_opt import InnerOptimisation
from robeval.defenses.stage import STAGES, Solve
from robeval.gradients.choice import GradientChoice
from robeval.models.denoiser import load_denoiser
from robeval.models.network import Network

STEPS = 4
DIFFUSION = {
    "vp-sde": {"t": STEPS},
    "probability-flow": {"t": STEPS},
    "ddpm": {"t": STEPS},
    "guided-ddpm": {"t": STEPS},
    "ddim": {"t": 25 * STEPS, "interval": 25, "eta": 1},
    "one-shot": {},
    "scoreopt-o": {"iterations": 2},
    "scoreopt-n": {"iterations": 2},
    "iterative-one-shot": {"iterations": 2},
}
CLASSICAL = ("wavelet", "total-variation", "non-local-means", "jpeg", "bit-depth")


class Stopwatch:
    """Adds up the time inside the given networks, in both directions."""

    def __init__(self, networks):
        self.seconds, self.entered = 0.0, 0.0
        self.handles = [network.register_forward_pre_hook(self.enter) for network in networks]
        self.handles += [network.register_forward_hook(self.leave) for network in networks]

    def start(self, *_):
        self.entered = time.perf_counter()

    def stop(self, *_):
        self.seconds += time.perf_counter() - self.entered

    def enter(self, _, inputs):
        images = inputs[0].view_as(inputs[0])
        if images.requires_grad:
            images.register_hook(self.stop)
        self.start()
        return images, *inputs[1:]

    def leave(self, _, inputs, output):
        self.stop()
        if output.requires_grad:
            output.register_hook(self.start)


def fastest(function, stopwatch, repeats):
    """The quickest run's seconds, and the seconds of it inside networks."""
    runs = []
    for _ in range(repeats):
        stopwatch.seconds, started = 0.0, time.perf_counter()
        function()
        runs.append((time.perf_counter() - started, stopwatch.seconds))
    return min(runs)


def row(name, stage, images, repeats):
    noise = robeval.Noise.keyed(0, range(len(images)))
    masked = {name} if name in CLASSICAL else set()
    attacked = GradientChoice().apply({name: stage}, masked)[0][name]
    modules = nn.ModuleList(stage.networks()).modules()
    stopwatch = Stopwatch([module for module in modules if isinstance(module, Network)])

    def gradient():
        x = images.clone().requires_grad_()
        torch.autograd.grad(attacked(x, noise, Solve(kept_share=1)).sum(), x)

    forward, inside = fastest(lambda: stage(images, noise), stopwatch, repeats)
    both, inside_both = fastest(gradient, stopwatch, repeats)
    for handle in stopwatch.handles:
        handle.remove()
    overhead = f"{forward / inside - 1:.1%}" if inside else "-"
    # Hooks cannot bracket a second derivative.
    bracketed = inside and not isinstance(stage, InnerOptimisation)
    overhead += f" / {both / inside_both - 1:.1%}" if bracketed else ""
    return f"{1e3 * forward / len(images):.1f} / {1e3 * both / len(images):.1f} | {overhead}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--denoiser", default="pocket")
    parser.add_argument("--upscaler", default="pocket")
    parser.add_argument("--latent", help="a diffusers: latent super-resolution pipeline")
    parser.add_argument("--only", nargs="+", help="stage types")
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    denoiser = load_denoiser(options.denoiser)
    settings = {"super-resolution": {"model": options.upscaler}}
    settings |= {kind: own | {"model": denoiser} for kind, own in DIFFUSION.items()}
    settings |= {kind: {} for kind in CLASSICAL}
    if options.latent:
        settings["latent-super-resolution"] = {"model": options.latent, "steps": STEPS}
    photos = load_data("cifar10-sample").read(torch.arange(20)).repeat(2, 1, 1, 1)[:32]
    large = photos[:7].repeat(1, 1, 7, 1).permute(1, 2, 0, 3).reshape(1, 3, 224, 224)
    print("| Stage | ms, 32 pixels | Overhead | ms, 224 pixels | Overhead |\n|---|---|---|---|---|")
    for kind in options.only or settings:
        stage = STAGES.find(kind)(**settings[kind])
        cells = [row(kind, stage, images, options.repeats) for images in (photos, large)]
        print(f"| `{kind}` | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
