"""Time a 100-step input gradient beside torchsde's adjoint, used as DiffPure uses it.

Every method gets the same images and the same noise, so each can be compared with the exact one.
"""

import argparse
import resource
import time
import timeit

import torch
import torch.nn.functional as F
import torchsde
from diffusers import UNet2DModel
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import robeval
from robeval.data.references import load_data
from robeval.models.denoiser import load_denoiser
from robeval.noise import CallNoise
from robeval.runs.spec import Resources


class ReverseSDE(torch.nn.Module):
    """DiffPure's equation on its clock, 1 - t. As there, the weights stay trainable."""

    noise_type, sde_type = "diagonal", "ito"

    def __init__(self, unet, shape):
        super().__init__()
        self.unet, self.shape = unet, shape

    def f(self, clock, y):
        t = 1 - clock
        noise = self.unet(y.view(self.shape), (1000 * t - 1).clamp_min(0)).sample.flatten(1)
        score = -noise / (1 - torch.exp(-0.1 * t - 9.95 * t**2)).sqrt()
        return (0.1 + 19.9 * t) * (y / 2 + score)

    def g(self, clock, y):
        return (0.1 + 19.9 * (1 - clock)).sqrt().expand_as(y)


class GivenPath:
    """Hands torchsde the draws that robeval uses, in place of those of a BrownianInterval."""

    levy_area_approximation = "none"

    def __init__(self, draws):
        self.draws, self.shape = draws, draws[0].shape
        self.dtype, self.device = draws[0].dtype, draws[0].device

    def __call__(self, start, end, **_):
        position = len(self.draws) - 1 - int(1000 * (1 - (start + end) / 2))
        return (end - start).sqrt() * self.draws[min(max(position, 0), len(self.draws) - 1)]


def peer(solve, unet, classifier, t):
    def logits(x):
        noise = CallNoise(0).next(len(x)).draws(1).child("diffusion").child(0)
        draws = [noise.child(position).normal(x).flatten(1) for position in range(t)]
        alpha_bar = (1 - torch.linspace(1e-4, 0.02, 1000))[:t].prod().item()
        v = alpha_bar**0.5 * (2 * x - 1) + (1 - alpha_bar) ** 0.5 * noise.child("start").normal(x)
        purified = solve(ReverseSDE(unet, x.shape), v.flatten(1), draws)
        return classifier((purified.view(x.shape) + 1) / 2)

    return logits


def adjoint(sde, y, draws):
    clock = torch.tensor([1 - len(draws) / 1000, 1 - 1e-5], device=y.device)
    return torchsde.sdeint_adjoint(sde, y, clock, bm=GivenPath(draws), method="euler")[-1]


def checkpointed(sde, y, draws):
    for level, z in zip(range(len(draws), 0, -1), draws, strict=True):
        clock = torch.tensor(1 - level / 1000, dtype=torch.float64, device=y.device)
        h = min(1e-3, level / 1000 - 1e-5)
        drift = checkpoint(sde.f, clock, y, use_reentrant=False)
        y = y + h * drift + h**0.5 * sde.g(clock, y).float() * z
    return y


def methods(options, classifier, plan):
    overrides = {"diffusion.model": f"diffusers:{options.model}", "diffusion.t": options.t}
    defense = robeval.load_defense("diffpure", overrides).to(plan.device)

    def ours(**choice):
        return lambda x: robeval.DefendedModel(defense, classifier, plan=plan, **choice)(x)

    if options.alone:
        return {"robeval exact": ours(gradient="exact")}
    unet = UNet2DModel.from_pretrained(options.model).to(plan.device)
    frozen = UNet2DModel.from_pretrained(options.model).to(plan.device).requires_grad_(False)
    return {
        "each step checkpointed, float32": peer(checkpointed, frozen, classifier, options.t),
        "torchsde.sdeint_adjoint": peer(adjoint, unet, classifier, options.t),
        "robeval exact": ours(gradient="exact"),
        "robeval surrogate, 10 calls": ours(gradient="surrogate"),
        "robeval bpda": ours(gradient="bpda"),
    }


@torch.no_grad()
def floor(options, plan):
    """Seconds an image, if the counted arithmetic ran at the rate of a large matrix product."""
    denoiser = load_denoiser(f"diffusers:{options.model}").to(plan.device)
    if plan.attack_precision == "bfloat16":  # Which takes no Winograd route, and so counts more.
        denoiser = denoiser.in_bfloat16()
    images = torch.randn(options.n, 3, 32, 32, device=plan.device)
    with FlopCounterMode(display=False) as counter:
        denoiser(images, 1)
    side = 8192 if images.is_cuda else 2048
    square = torch.randn(side, side, device=plan.device).to(getattr(torch, plan.attack_precision))
    quickest = min(timeit.repeat(lambda: float((square @ square)[0, 0]), number=1))
    rate = 2 * len(square) ** 3 / quickest
    # With frozen weights, the backward pass has as much arithmetic as the forward one.
    work = 2 * options.t * counter.get_total_flops() / options.n
    return f"{work / 1e12:.2f} TFLOP an image at {rate / 1e12:.2f} TFLOP/s: {work / rate:.3g} s"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="google/ddpm-cifar10-32")
    parser.add_argument("--classifier", default="pocket")
    parser.add_argument("-n", type=int, default=4)
    parser.add_argument("-t", type=int, default=100)
    parser.add_argument("--memory", help="the budget for graphs, as in 12GiB")
    parser.add_argument("--alone", action="store_true", help="only exact, for its peak memory")
    parser.add_argument("--again", action="store_true", help="time all twice, not only exact")
    options = parser.parse_args()
    plan = Resources(memory=options.memory).plan()
    ids = torch.arange(options.n) % len(data := load_data("cifar10-sample"))
    images, labels = data.read(ids).to(plan.device), data.labels[ids].to(plan.device)
    classifier = robeval.load_classifier(options.classifier).to(plan.device)
    print(plan)
    results, runs = {}, {}
    for name, logits in methods(options, classifier, plan).items():
        runs[name] = logits
        if options.again or (name == "robeval exact" and not options.alone):
            runs[f"{name}, again"] = logits
    for name, logits in runs.items():
        x, started = images.clone().requires_grad_(), time.perf_counter()
        gradient = torch.autograd.grad(F.cross_entropy(logits(x), labels), x)[0].cpu()
        results[name] = (time.perf_counter() - started) / options.n, gradient.flatten(1).double()
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
        print(f"{name}: {results[name][0]:.3g} s an image; the peak so far is {peak:.2f} GB")
    if options.alone:
        return
    print("The floor:", floor(options, plan))
    exact = next(iter(results.values()))[1]
    rival = min(seconds for name, (seconds, _) in results.items() if "adjoint" in name)
    print("| Method | Seconds an image | Speed against the adjoint | Cosine with exact |")
    print("|---|---|---|---|")
    for name, (seconds, gradient) in results.items():
        cosines = F.cosine_similarity(gradient, exact, eps=1e-300)
        spread = f"{cosines.mean():.3f} ({cosines.min():.3f} to {cosines.max():.3f})"
        print(f"| {name} | {seconds:.3g} | {rival / seconds:.2f}x | {spread} |")


if __name__ == "__main__":
    main()
