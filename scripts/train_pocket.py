"""Train the pocket networks on CIFAR-10's training images. Repeat a command to resume it."""

import argparse
import time
from functools import partial
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file
from timm.optim.muon import zeropower_via_newtonschulz

import robeval
from robeval.models.architectures import pocket as architectures
from robeval.models.denoisers.diffusers import as_denoiser


class Muon(torch.optim.Optimizer):
    """Orthogonalised momentum in float32; the libraries' bfloat16 form crawls on most CPUs."""

    def __init__(self, filters, lr, weight_decay):
        super().__init__(filters, {"lr": lr, "weight_decay": weight_decay})

    @torch.no_grad()
    def step(self):
        (group,) = self.param_groups
        for weight in group["params"]:
            momentum = self.state[weight].setdefault("momentum", torch.zeros_like(weight))
            momentum.lerp_(weight.grad, 0.1)
            update = zeropower_via_newtonschulz(
                weight.grad.lerp(momentum, 0.9).flatten(1),
                steps=5,
                coefficients=[(3.4445, -4.7750, 2.0315)],
                dtype=torch.float32,
            )
            weight.mul_(1 - group["lr"] * group["weight_decay"])
            weight.sub_(update.reshape(weight.shape), alpha=group["lr"])


def fit(network, batch_loss, checkpoint, *, steps, lr, weight_decay=0.0, final_lr=0.0):
    network.to(memory_format=torch.channels_last).train()
    hidden = [p for p in network.parameters() if p.ndim == 4 and min(p.shape[:2]) > 12]
    others = [p for p in network.parameters() if not any(p is h for h in hidden)]
    optimizers = [Muon(hidden, lr, weight_decay), torch.optim.Adam(others, lr / 5, (0.9, 0.99))]
    parts, first = [network, *optimizers], 0
    if checkpoint.exists():
        first, states = torch.load(checkpoint, weights_only=True)
        for part, state in zip(parts, states, strict=True):
            part.load_state_dict(state)
    losses, started = [], time.monotonic()
    for step in range(first, steps):
        torch.manual_seed(step)
        rate = np.interp(step + 1, [0, 50, 0.3 * steps, steps], [0, 1, 1, final_lr])
        loss = batch_loss()
        network.zero_grad()
        loss.backward()
        for optimizer in optimizers:
            optimizer.param_groups[0]["lr"] = float(rate) * optimizer.defaults["lr"]
            optimizer.step()
        losses.append(loss.item())
        if (step + 1) % 200 == 0 or step + 1 == steps:
            torch.save((step + 1, [p.state_dict() for p in parts]), checkpoint.with_suffix(".tmp"))
            checkpoint.with_suffix(".tmp").replace(checkpoint)
            elapsed = time.monotonic() - started
            print(
                f"{step + 1}/{steps} loss {np.mean(losses[-200:]):.4f} {elapsed:.0f} s", flush=True
            )
    return {key: value.contiguous() for key, value in network.state_dict().items()}


def augmented(images, shift=0):
    flip = torch.rand(len(images), 1, 1, 1) < 0.5
    images = torch.where(flip, images.flip(3), images)
    if shift:
        padded = F.pad(images, (shift,) * 4, mode="reflect")
        corners = torch.randint(2 * shift + 1, (len(images), 2)).tolist()
        images = torch.stack(
            [
                image[:, y : y + 32, x : x + 32]
                for image, (y, x) in zip(padded, corners, strict=True)
            ]
        )
    return images.contiguous(memory_format=torch.channels_last)


def train_upscaler(images, labels, work):
    network = architectures.upscaler()

    def batch_loss():
        sharp = augmented(images[torch.randint(len(images), (32,))])
        small = F.interpolate(sharp, scale_factor=0.5, mode="bicubic", antialias=True).clamp(0, 1)
        return F.l1_loss(network(small), sharp)

    return fit(network, batch_loss, work / "upscaler.pt", steps=3000, lr=0.005)


def train_unet(images, labels, work):
    from diffusers import DDPMScheduler

    network, scheduler = architectures.unet(), DDPMScheduler()

    def batch_loss():
        clean = F.pixel_unshuffle(2 * augmented(images[torch.randint(len(images), (32,))]) - 1, 2)
        clean = clean.contiguous(memory_format=torch.channels_last)
        # Half of the examples lie below level 100, where purification spends its calls.
        index = (400 * torch.rand(len(clean)) ** 2).long()
        noise = torch.randn_like(clean)
        return F.mse_loss(network(scheduler.add_noise(clean, noise, index), index).sample, noise)

    return fit(network, batch_loss, work / "unet.pt", steps=9000, lr=0.01, weight_decay=0.02)


def classification_loss(network, images, labels):
    rows = torch.randint(len(images), (128,))
    mean, std = (
        torch.tensor(values).view(3, 1, 1)
        for values in (architectures.PIXEL_MEAN, architectures.PIXEL_STD)
    )
    logits = network((augmented(images[rows], shift=2) - mean) / std)
    return F.cross_entropy(logits, labels[rows], label_smoothing=0.1)


def pretrain_classifier(images, labels, work):
    network = architectures.classifier()
    return fit(
        network,
        lambda: classification_loss(network, images, labels),
        work / "pretrained.pt",
        steps=3600,
        lr=0.04,
        weight_decay=0.05,
        final_lr=0.3,
    )


@torch.no_grad()
def purify(images, labels, work, *, calls, count, seed):
    """Training images through the pocket defense, with a coarse solve to save time."""
    unet = architectures.unet()
    unet.load_state_dict(load_file(work / "unet.safetensors"))
    defense = robeval.Defense(
        robeval.SuperResolution(model=f"spandrel:{work / 'upscaler.safetensors'}"),
        robeval.VPSDE(model=as_denoiser(unet, "pocket")).coarse(calls, same_noise=False),
        seed=seed,
    )
    return {
        "images": torch.cat(
            [defense(batch).half() for batch in images[:count].split(64)]
        ).contiguous()
    }


def adapt_classifier(images, labels, work, *, start, name, jobs, steps, lr):
    """Clean and purified images: a small classifier is otherwise poor behind the defense."""
    network = architectures.classifier()
    network.load_state_dict(load_file(work / f"{start}.safetensors"))
    copies = [load_file(work / f"{job}.safetensors")["images"] for job in jobs]
    labels = torch.cat([labels, *(labels[: len(copy)] for copy in copies)])
    images = torch.cat([images, *copies])
    return fit(
        network,
        lambda: classification_loss(network, images, labels),
        work / f"{name}.pt",
        steps=steps,
        lr=lr,
        weight_decay=0.03,
    )


JOBS = {
    "unet": train_unet,
    "upscaler": train_upscaler,
    "pretrained": pretrain_classifier,
    "purified": partial(purify, calls=8, count=50_000, seed=0),
    "finer": partial(purify, calls=20, count=12_000, seed=1),
    "adapted": partial(
        adapt_classifier,
        start="pretrained",
        name="adapted",
        jobs=["purified", "finer"],
        steps=2400,
        lr=0.012,
    ),
    "classifier": partial(
        adapt_classifier,
        start="adapted",
        name="classifier",
        jobs=["purified", "finer", "finer"],
        steps=2300,
        lr=0.006,
    ),
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", nargs="+", choices=JOBS, default=list(JOBS))
    parser.add_argument("--data", required=True, help="an .npz of the 50,000 training images")
    parser.add_argument("--work", type=Path, default=Path("pocket-training"))
    arguments = parser.parse_args()
    arguments.work.mkdir(exist_ok=True)
    arrays = np.load(arguments.data)
    images = torch.from_numpy(arrays["images"]).permute(0, 3, 1, 2) / 255
    for job in arguments.jobs:
        if not (result := arguments.work / f"{job}.safetensors").exists():
            torch.manual_seed(0)
            save_file(JOBS[job](images, torch.from_numpy(arrays["labels"]), arguments.work), result)


if __name__ == "__main__":
    main()
