"""The ADM, score_sde and EDM loaders, on small random files with the published key layouts."""

import math
import pickle
import runpy
import sys
import zlib
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from robeval.errors import InputError
from robeval.models.denoiser import load_denoiser

SCHEMES = ["adm", "score-sde", "edm"]
LEVEL = 100

# What each original implementation gives on the weights and images below: the `samples` of its
# output, then of that output's input gradient. The timesteps are 99 and 99.9; EDM's sigma is 0.3.
RECORDED = {
    "adm": [-0.20255, -0.32499, -0.71609, 0.14222, 0.94641, 0.18805, 0.23309, -1.38573],
    "score-sde": [-0.0682, -0.10513, 0.42461, -0.9066, 0.27803, 0.86499, -0.1599, -0.47234],
    "edm": [-0.34759, -0.02306, -0.15722, 0.36215, 0.38011, -0.05035, 1.01594, 0.95538],
}


def seeded(name, shape):
    """NumPy's legacy generator is the one whose stream never changes."""
    values = np.random.RandomState(zlib.crc32(name.encode())).standard_normal(shape)
    return torch.from_numpy(values).float()


def random_weights(shapes, seed=""):
    weights = {}
    for key, shape in shapes.items():
        values = seeded(seed + key, shape)
        if len(shape) > 1:
            weights[key] = values / math.sqrt(math.prod(shape[1:]))
        else:
            weights[key] = 0.2 * values + key.endswith("weight")
    return weights


def layer(name, *shape):
    return {f"{name}.weight": shape, f"{name}.bias": shape[:1]}


def adm_weights():
    """Widths 32 and 128, one block a scale, two heads at the second scale."""

    def block(name, inputs, width):
        return (
            layer(f"{name}.in_layers.0", inputs)
            | layer(f"{name}.in_layers.2", width, inputs, 3, 3)
            | layer(f"{name}.emb_layers.1", 2 * width, 128)
            | layer(f"{name}.out_layers.0", width)
            | layer(f"{name}.out_layers.3", width, width, 3, 3)
            | (layer(f"{name}.skip_connection", width, inputs, 1, 1) if inputs != width else {})
        )

    def attention(name):
        return (
            layer(f"{name}.norm", 128)
            | layer(f"{name}.qkv", 384, 128, 1)
            | layer(f"{name}.proj_out", 128, 128, 1)
        )

    return random_weights(
        layer("time_embed.0", 128, 32)
        | layer("time_embed.2", 128, 128)
        | layer("input_blocks.0.0", 32, 3, 3, 3)
        | block("input_blocks.1.0", 32, 32)
        | block("input_blocks.2.0", 32, 32)
        | block("input_blocks.3.0", 32, 128)
        | attention("input_blocks.3.1")
        | block("middle_block.0", 128, 128)
        | attention("middle_block.1")
        | block("middle_block.2", 128, 128)
        | block("output_blocks.0.0", 256, 128)
        | attention("output_blocks.0.1")
        | block("output_blocks.1.0", 160, 128)
        | attention("output_blocks.1.1")
        | block("output_blocks.1.2", 128, 128)
        | block("output_blocks.2.0", 160, 32)
        | block("output_blocks.3.0", 64, 32)
        | layer("out.0", 32)
        | layer("out.2", 6, 32, 3, 3)
    )


def score_sde_weights(seed=""):
    """Widths 8 and 16, one block a scale, attention at the second scale."""

    def block(index, inputs, width, resizes=False):
        name = f"all_modules.{index}"
        return (
            layer(f"{name}.GroupNorm_0", inputs)
            | layer(f"{name}.Conv_0", width, inputs, 3, 3)
            | layer(f"{name}.Dense_0", width, 32)
            | layer(f"{name}.GroupNorm_1", width)
            | layer(f"{name}.Conv_1", width, width, 3, 3)
            | (layer(f"{name}.Conv_2", width, inputs, 1, 1) if resizes or inputs != width else {})
        )

    def attention(index):
        shapes = layer(f"all_modules.{index}.GroupNorm_0", 16)
        for name in (f"all_modules.{index}.NIN_{i}" for i in range(4)):
            shapes |= {f"{name}.W": (16, 16), f"{name}.b": (16,)}
        return shapes

    return random_weights(
        layer("all_modules.0", 32, 8)
        | layer("all_modules.1", 32, 32)
        | layer("all_modules.2", 8, 3, 3, 3)
        | block(3, 8, 8)
        | block(4, 8, 8, resizes=True)
        | block(5, 8, 16)
        | attention(6)
        | block(7, 16, 16)
        | attention(8)
        | block(9, 16, 16)
        | block(10, 32, 16)
        | block(11, 24, 16)
        | attention(12)
        | block(13, 16, 16, resizes=True)
        | block(14, 24, 8)
        | block(15, 16, 8)
        | layer("all_modules.16", 8)
        | layer("all_modules.17", 3, 8, 3, 3),
        seed,
    )


def score_sde_checkpoint(model):
    """The averages differ from `model`, so reading the wrong set changes the output."""
    averages = list(score_sde_weights("ema").values())
    return {
        "optimizer": {"state": {}, "param_groups": [{"lr": np.float64(2e-4)}]},
        "model": {"sigmas": torch.ones(1000, dtype=torch.float64)} | model,
        "ema": {"decay": 0.9999, "num_updates": 8, "shadow_params": averages},
        "step": 8,
    }


def edm_weights():
    """The same sizes as `score_sde_weights`, for 8 x 8 images."""

    def block(name, inputs, width, attends=False):
        shapes = (
            layer(f"{name}.norm0", inputs)
            | layer(f"{name}.conv0", width, inputs, 3, 3)
            | layer(f"{name}.affine", width, 32)
            | layer(f"{name}.norm1", width)
            | layer(f"{name}.conv1", width, width, 3, 3)
        )
        if inputs != width or name.endswith(("down", "up")):
            shapes |= layer(f"{name}.skip", width, inputs, 1, 1)
        if attends:
            shapes |= layer(f"{name}.norm2", width) | layer(f"{name}.qkv", 3 * width, width, 1, 1)
            shapes |= layer(f"{name}.proj", width, width, 1, 1)
        return shapes

    weights = random_weights(
        {"map_augment.weight": (8, 9)}
        | layer("map_layer0", 32, 8)
        | layer("map_layer1", 32, 32)
        | layer("enc.8x8_conv", 8, 3, 3, 3)
        | block("enc.8x8_block0", 8, 8)
        | block("enc.4x4_down", 8, 8)
        | block("enc.4x4_block0", 8, 16, attends=True)
        | block("dec.4x4_in0", 16, 16, attends=True)
        | block("dec.4x4_in1", 16, 16)
        | block("dec.4x4_block0", 32, 16)
        | block("dec.4x4_block1", 24, 16, attends=True)
        | block("dec.8x8_up", 16, 16)
        | block("dec.8x8_block0", 24, 8)
        | block("dec.8x8_block1", 16, 8)
        | layer("dec.8x8_aux_norm", 8)
        | layer("dec.8x8_aux_conv", 3, 8, 3, 3)
    )
    for name in ("enc.4x4_down.conv0", "enc.4x4_down.skip", "dec.8x8_up.conv0", "dec.8x8_up.skip"):
        weights[f"{name}.resample_filter"] = torch.full((1, 1, 2, 2), 0.25)
    return {f"model.{key}": value for key, value in weights.items()}


@pytest.fixture(scope="module")
def weights():
    return {"adm": adm_weights(), "score-sde": score_sde_weights(), "edm": edm_weights()}


@pytest.fixture(scope="module")
def denoisers(weights, tmp_path_factory):
    folder = tmp_path_factory.mktemp("checkpoints")
    return {scheme: load_denoiser(saved(scheme, weights[scheme], folder)) for scheme in SCHEMES}


def saved(scheme, weights, folder):
    path = folder / ("edm.safetensors" if scheme == "edm" else f"{scheme}.pt")
    if scheme == "edm":
        save_file(weights, path)
    else:
        torch.save(score_sde_checkpoint(weights) if scheme == "score-sde" else weights, path)
    return f"{scheme}:{path}"


def images():
    return seeded("images", (2, 3, 8, 8))


def samples(tensor):
    return tensor.flatten()[:: tensor.numel() // 4 + 7].tolist()


def output_and_gradient(function, inputs):
    output = function(inputs.requires_grad_())
    (gradient,) = torch.autograd.grad(output, inputs, seeded("direction", output.shape))
    return output, gradient


def output_of(denoiser, noisy):
    if denoiser.predicts == "edm":
        return denoiser.denoise(noisy, torch.full((len(noisy), 1, 1, 1), 0.3))
    return torch.cat([part for part in denoiser.predict(noisy, LEVEL) if part is not None], dim=1)


def assert_matches_original(scheme, denoiser):
    output, gradient = output_and_gradient(lambda noisy: output_of(denoiser, noisy), images())
    assert samples(output) + samples(gradient) == pytest.approx(RECORDED[scheme], abs=1e-4)


@pytest.mark.parametrize("scheme", SCHEMES)
def test_output_and_gradient_match_the_original(scheme, denoisers):
    assert_matches_original(scheme, denoisers[scheme])
    assert denoisers[scheme].identity()["source"].startswith(f"{scheme}:")


@pytest.mark.parametrize("scheme", SCHEMES)
def test_odd_sizes_are_padded(scheme, denoisers):
    assert denoisers[scheme].size_multiple == 2
    assert denoisers[scheme](images()[:, :, :7, :5], LEVEL).shape == (2, 3, 7, 5)


@pytest.mark.parametrize("level", [1, 999])
@pytest.mark.parametrize("scheme", SCHEMES)
def test_bfloat16_keeps_the_noise_at_both_ends_of_the_schedule(scheme, level, denoisers):
    exact = denoisers[scheme](images(), level)
    lowered = denoisers[scheme].in_bfloat16()(images(), level)
    assert (lowered - exact).norm() < 0.05 * exact.norm()


@pytest.mark.parametrize("scheme", ["score-sde", "edm"])
def test_ddpmpp_has_a_second_derivative_in_float64(scheme, weights, tmp_path):
    denoiser = load_denoiser(saved(scheme, weights[scheme], tmp_path)).double()
    noisy = images().double().requires_grad_()
    with sdpa_kernel(SDPBackend.MATH):
        assert torch.autograd.gradgradcheck(lambda x: denoiser(x, LEVEL), [noisy], fast_mode=True)


@pytest.mark.parametrize(
    ("scheme", "key"),
    [
        ("adm", "middle_block.1.qkv.bias"),
        ("adm", "input_blocks.0.0.weight"),
        ("score-sde", "all_modules.8.NIN_2.b"),
        ("score-sde", "all_modules.5.Conv_0.weight"),
        ("edm", "model.dec.4x4_in0.qkv.bias"),
        ("edm", "model.dec.8x8_up.skip.resample_filter"),
    ],
)
def test_a_missing_key_is_named_as_in_the_file(scheme, key, weights, tmp_path):
    rest = {name: value for name, value in weights[scheme].items() if name != key}
    with pytest.raises(InputError, match=f"1 missing .*{key.removeprefix('model.')}"):
        load_denoiser(saved(scheme, rest, tmp_path))


@pytest.mark.parametrize(
    ("scheme", "key", "message"),
    [
        *[(scheme, "extra.weight", "1 unexpected .*extra.weight") for scheme in SCHEMES],
        ("adm", "label_emb.weight", "class-conditional"),
        ("adm", "middle_block.1.qkv.bias", "misshapen"),
        ("adm", "input_blocks.3.0.in_layers.2.weight", "heads of 64"),
        ("score-sde", "all_modules.0.W", "NCSN"),
        ("edm", "model.map_label.weight", "class-conditional"),
        ("edm", "model.map_noise.freqs", "NCSN"),
        ("edm", "model.map_layer1.bias", "misshapen"),
        ("edm", "model.enc.4x4_down.skip.resample_filter", "filter other than"),
    ],
)
def test_another_network_is_refused(scheme, key, message, weights, tmp_path):
    with pytest.raises(InputError, match=message):
        load_denoiser(saved(scheme, weights[scheme] | {key: torch.ones(5)}, tmp_path))


@pytest.mark.parametrize(
    ("scheme", "message"), [("adm", "missing"), ("score-sde", "'ema'"), ("edm", "none of the keys")]
)
def test_an_unrelated_state_dict_is_refused(scheme, message, tmp_path):
    torch.save(nn.Linear(2, 2).state_dict(), tmp_path / "linear.pt")
    with pytest.raises(InputError, match=message):
        load_denoiser(f"{scheme}:{tmp_path / 'linear.pt'}")


def test_score_sde_reads_a_file_from_numpy_1_and_data_parallel(weights, tmp_path):
    checkpoint = score_sde_checkpoint(weights["score-sde"])
    checkpoint["model"] = {f"module.{key}": value for key, value in checkpoint["model"].items()}
    path = tmp_path / "checkpoint_8.pth"
    torch.save(checkpoint, path, _use_new_zipfile_serialization=False)
    path.write_bytes(path.read_bytes().replace(b"numpy._core.", b"numpy.core."))
    assert_matches_original("score-sde", load_denoiser(f"score-sde:{path}"))


def test_score_sde_needs_an_average_for_every_parameter(weights, tmp_path):
    checkpoint = score_sde_checkpoint(weights["score-sde"])
    checkpoint["ema"]["shadow_params"].pop()
    torch.save(checkpoint, tmp_path / "short.pth")
    with pytest.raises(InputError, match="EMA tensors"):
        load_denoiser(f"score-sde:{tmp_path / 'short.pth'}")


class MakesFolder:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.mkdir, (self.path,)


@pytest.mark.parametrize(
    ("scheme", "name", "message"),
    [
        ("edm", "network.pkl", "scripts/convert_edm.py"),
        *[(scheme, "renamed.pt", "runs no pickled code") for scheme in SCHEMES],
    ],
)
def test_pickled_code_is_never_run(scheme, name, message, tmp_path):
    (tmp_path / name).write_bytes(pickle.dumps(MakesFolder(tmp_path / "ran"), protocol=2))
    with pytest.raises(InputError, match=message):
        load_denoiser(f"{scheme}:{tmp_path / name}")
    assert not (tmp_path / "ran").exists()


class EDMPrecond:
    """As much of NVIDIA's class as the conversion looks at."""

    def __init__(self, sigma_data=0.5):
        self.sigma_data = sigma_data

    def state_dict(self):
        return edm_weights()


class VPPrecond(EDMPrecond):
    pass


def convert(content, folder, monkeypatch):
    source, target = folder / "network.pkl", folder / "network.safetensors"
    source.write_bytes(content)
    script = str(Path(__file__).parents[1] / "scripts" / "convert_edm.py")
    monkeypatch.setattr(sys, "argv", [script, str(source), str(target)])
    runpy.run_path(script, run_name="__main__")
    return target


def test_a_converted_pickle_loads(tmp_path, monkeypatch):
    target = convert(pickle.dumps({"ema": EDMPrecond()}), tmp_path, monkeypatch)
    assert_matches_original("edm", load_denoiser(f"edm:{target}"))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        pytest.param(pickle.dumps({"ema": VPPrecond()}), "baseline", id="baseline"),
        pytest.param(pickle.dumps({"ema": EDMPrecond(1.0)}), "sigma_data", id="sigma_data"),
        pytest.param(b"cno_such_package\nNetwork\n.", "PYTHONPATH", id="no repository"),
        pytest.param(b"<html>", "Cannot read", id="web page"),
    ],
)
def test_conversion_explains_a_pickle_it_cannot_use(
    content, message, tmp_path, monkeypatch, capsys
):
    with pytest.raises(SystemExit, match="2"):
        convert(content, tmp_path, monkeypatch)
    assert message in capsys.readouterr().err
    assert not (tmp_path / "network.safetensors").exists()
