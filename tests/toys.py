"""Small models whose right answers are known."""

import torch
from diffusers import DDIMScheduler, UNet2DModel, VQModel
from torch import nn

import robeval
from robeval.attacks.problem import Problem
from robeval.defenses.defense import as_defense
from robeval.gradients.system import System
from robeval.hardware import Plan
from robeval.models.denoisers.diffusers import as_denoiser


def images(count=3, side=8, dtype=torch.float64, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return 0.2 + 0.6 * torch.rand(count, 3, side, side, generator=generator, dtype=dtype)


def keyed(count=3, seed=0):
    return robeval.Noise.keyed(seed, range(count))


def plan(memory_bytes=2**30, precision="float32"):
    return Plan(device="cpu", threads=1, attack_precision=precision, memory_bytes=memory_bytes)


def cosine(a, b):
    return torch.cosine_similarity(a.flatten(), b.flatten(), dim=0).item()


def input_gradient(function, x):
    """Of a fixed random projection of the output."""
    x = x.clone().requires_grad_()
    return torch.autograd.grad(projection(function(x)), x)[0]


def projection(output):
    generator = torch.Generator().manual_seed(1)
    return (output * torch.randn(output.shape, generator=generator).to(output)).sum()


def finite_difference(function, x, direction, h=1e-6):
    with torch.no_grad():
        ahead, behind = (projection(function(x + sign * h * direction)) for sign in (1, -1))
    return (ahead - behind) / (2 * h)


def unet(**options):
    """A random UNet with attention."""
    torch.manual_seed(0)
    defaults = {
        "block_out_channels": (8, 8),
        "layers_per_block": 1,
        "norm_num_groups": 2,
        "attention_head_dim": 4,
        "down_block_types": ("DownBlock2D", "AttnDownBlock2D"),
        "up_block_types": ("AttnUpBlock2D", "UpBlock2D"),
    }
    return UNet2DModel(**defaults | options).eval()


def denoiser(**options):
    return as_denoiser(unet(**options), "toy").double()


def upscaler(scale=2):
    torch.manual_seed(0)
    layers = nn.Conv2d(3, 3 * scale**2, 3, padding=1), nn.Sigmoid(), nn.PixelShuffle(scale)
    return nn.Sequential(*layers).double()


def latent_parts():
    """The parts of a x4 latent-diffusion pipeline."""
    network = unet(in_channels=6)
    autoencoder = VQModel(
        block_out_channels=(4, 4, 4),
        down_block_types=("DownEncoderBlock2D",) * 3,
        up_block_types=("UpDecoderBlock2D",) * 3,
        norm_num_groups=2,
        num_vq_embeddings=64,
    )
    nn.init.normal_(autoencoder.quantize.embedding.weight, std=20)
    scheduler = DDIMScheduler(
        beta_start=0.0015, beta_end=0.0155, beta_schedule="scaled_linear", clip_sample=False
    )
    return {"unet": network, "vqvae": autoencoder.eval(), "scheduler": scheduler}


def saved(parts, folder):
    for name, part in parts.items():
        part.save_pretrained(folder / name)
    return f"diffusers:{folder}"


class Mixture(nn.Module):
    """The ideal noise predictor for pixels drawn evenly from N(+-mean, std^2)."""

    def __init__(self, schedule, mean, std):
        super().__init__()
        self.schedule, self.mean, self.std = schedule, mean, std

    def forward(self, v, timestep):
        alpha_bar = self.schedule.alpha_bar(float(timestep[0]) + 1)
        centre, variance = alpha_bar**0.5 * self.mean, alpha_bar * self.std**2 + 1 - alpha_bar
        score = (centre * torch.tanh(centre * v / variance) - v) / variance
        return -((1 - alpha_bar) ** 0.5) * score


def ideal_denoiser(mean=0.0, std=0.5, levels=1000):
    schedule = robeval.Schedule.linear(levels)
    return robeval.Denoiser(Mixture(schedule, mean, std), schedule=schedule)


def linear_classifier(side=8, classes=2):
    torch.manual_seed(1000)  # With the images' seed, the first images would be the weights.
    layer = nn.Linear(3 * side * side, classes)
    layer.bias.data = -layer.weight.data.sum(1) / 2  # The boundary passes through mid-grey.
    return nn.Sequential(nn.Flatten(), layer)


def labelled(classifier, count, side=8):
    """Images with the labels that `classifier` gives them."""
    x = images(count, side, torch.float32)
    with torch.no_grad():
        return x, classifier(x).argmax(1)


class Function(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def mlp(classes=6, side=8):
    """Curved enough for APGD's step control to matter."""
    torch.manual_seed(1001)
    layers = nn.Linear(3 * side * side, 32), nn.Tanh(), nn.Linear(32, classes)
    layers[0].weight.data *= 8
    layers[0].bias.data = -layers[0].weight.data.sum(1) / 2
    return nn.Sequential(nn.Flatten(), *layers)


def noisy(sigma=0.3):
    return Function(lambda x: x + sigma * torch.randn_like(x))


def sde(t=20):
    return robeval.VPSDE(model=ideal_denoiser(), t=t)


def evaluate(*arguments, **options):
    return robeval.evaluate(*arguments, progress=False, **options)


def diagnostics(report):
    return {check.name: check.passed for check in report.diagnostics}


def problem(attack, classifier, x, labels, threat, defense=None, memory=2**30):
    system = System(as_defense(defense), robeval.load_classifier(classifier), x[:1], plan(memory))
    ids, view = torch.arange(len(x)), attack.view(system)
    return attack.aimed(Problem(x, labels[:, None], ids, threat, keyed(len(x)), system, view))


def last_state(attack, *arguments, **options):
    *_, (_, state) = attack.states(problem(attack, *arguments, **options))
    return state


def linear_optimum(classifier, x, labels, threat):
    """Which images no attack can break."""
    layer = classifier[-1]
    gaps = classifier(x).gather(1, labels[:, None]) - classifier(x)
    reach = (layer.weight[labels, None] - layer.weight).norm(
        1 if threat.norm == "linf" else 2, dim=2
    )
    return (gaps >= threat.eps * reach).all(1)
