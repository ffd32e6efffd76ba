"""The super-resolution loaders, on small seeded files with the keys of the published ones."""

import json
import sys
from pathlib import Path

import pytest
import spandrel
import torch
from torch import nn

from robeval.errors import InputError
from robeval.models.upscaler import load_upscaler


@pytest.fixture(autouse=True)
def seeded_in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        yield


def real_esrgan_weights(scale, channels=8, growth=32):
    shapes = {"conv_first": (12 if scale == 2 else 3, channels), "conv_last": (channels, 3)}
    for name in ["conv_body", "conv_up1", "conv_up2", "conv_hr"] + ["conv_up3"] * (scale == 8):
        shapes[name] = (channels, channels)
    for block in (f"body.{outer}.rdb{inner}" for outer in (0, 1) for inner in (1, 2, 3)):
        for index in range(5):
            outputs = growth if index < 4 else channels
            shapes[f"{block}.conv{index + 1}"] = (channels + index * growth, outputs)
    weights = {}
    for name, (inputs, outputs) in shapes.items():
        weights[f"{name}.weight"] = torch.randn(outputs, inputs, 3, 3) / (9 * inputs) ** 0.5
        weights[f"{name}.bias"] = torch.rand(outputs) / 4
    return weights


def spandrel_file(checkpoint):
    torch.save(checkpoint, "weights.pth")
    return "spandrel:weights.pth"


def assert_refused(reference, scale, message):
    with pytest.raises(InputError, match=message) as refusal:
        load_upscaler(reference, scale)
    assert "\n" not in str(refusal.value)


def assert_gradient_matches_finite_differences(model):
    model = model.double()
    images = torch.rand(1, 3, 5, 6, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(model, images, eps=1e-8, fast_mode=True)


@pytest.mark.parametrize("scale", [2, 4, 8])
def test_real_esrgan_matches_spandrel_but_keeps_gradients(scale):
    reference = spandrel_file({"params_ema": real_esrgan_weights(scale)})
    model = load_upscaler(reference, scale)
    descriptor = spandrel.ModelLoader().load_from_file("weights.pth")
    assert model.source == reference
    for height, width in [(8, 8), (7, 9)]:
        images = torch.rand(2, 3, height, width)
        output = model(images.contiguous(memory_format=torch.channels_last))
        assert output.shape == (2, 3, height * scale, width * scale)
        assert not torch.equal(output, output.clamp(0, 1))
        torch.testing.assert_close(output.clamp(0, 1), descriptor(images))
    assert_gradient_matches_finite_differences(model)


def test_first_esrgan_layout_keeps_its_model_prefix():
    descriptor = spandrel.ModelLoader().load_from_state_dict(real_esrgan_weights(4))
    model = load_upscaler(spandrel_file(descriptor.model.state_dict()), 4)
    images = torch.rand(1, 3, 8, 8)
    torch.testing.assert_close(model(images).clamp(0, 1), descriptor(images))


@pytest.mark.parametrize("lost", ["body.1.rdb2.conv3.bias", "conv_hr.weight", "conv_last.bias"])
def test_real_esrgan_with_a_missing_key_is_refused(lost):
    weights = real_esrgan_weights(4)
    del weights[lost]
    assert_refused(spandrel_file(weights), 4, "do not fit.*Missing key")


def test_real_esrgan_with_an_unexpected_key_is_refused():
    weights = real_esrgan_weights(4) | {"attention.weight": torch.ones(3)}
    assert_refused(spandrel_file(weights), 4, "1 unexpected.*attention.weight")


def test_spandrel_file_of_another_kind_is_refused():
    assert_refused(spandrel_file({"fc.weight": torch.ones(3)}), 2, "knows no image-to-image")
    assert_refused(spandrel_file(torch.ones(3)), 2, "holds no state dict")


def super_image_folder(kind, scale=2, **options):
    architecture = getattr(pytest.importorskip("super_image"), f"{kind}Model")
    config = architecture.config_class(scale=scale, **options)
    network = architecture(config).eval()
    wrapped = nn.DataParallel(network) if config.data_parallel else network
    Path("model").mkdir()
    torch.save(wrapped.state_dict(), f"model/pytorch_model_{scale}x.pt")
    settings = vars(config) | {"model_type": config.model_type, "scale": 4}
    Path("model/config.json").write_text(json.dumps(settings))
    return network.cpu()


@pytest.mark.parametrize(
    ("kind", "scale", "options"),
    [
        ("Edsr", 3, {"n_resblocks": 2, "n_feats": 8, "res_scale": 0.1}),
        ("Mdsr", 2, {"data_parallel": True}),
        ("Drln", 2, {}),
    ],
)
def test_super_image_folder_matches_super_image(kind, scale, options):
    network = super_image_folder(kind, scale, **options)
    model = load_upscaler("super-image:model", scale)
    images = torch.rand(2, 3, 5, 6, requires_grad=True)
    output, expected = model(images), network.requires_grad_(False)(images)
    assert model.source == "super-image:model"
    assert output.shape == (2, 3, 5 * scale, 6 * scale)
    torch.testing.assert_close(output, expected)
    gradients = [torch.autograd.grad(each.sum(), images) for each in (output, expected)]
    torch.testing.assert_close(*gradients, rtol=1e-3, atol=1e-3)


def test_super_image_folder_is_loaded_strictly():
    weights = super_image_folder("Edsr", n_resblocks=1, n_feats=4).state_dict()
    assert_refused("super-image:model", 4, "no file.*pytorch_model_4x.pt")
    weights["tail.extra"] = weights.pop("head.0.bias")
    torch.save(weights, "model/pytorch_model_2x.pt")
    assert_refused("super-image:model", 2, "1 missing.*1 unexpected")
    Path("model/config.json").write_text('{"model_type": "PAN"}')
    assert_refused("super-image:model", 2, "Choose from: DRLN, EDSR, MDSR")


def test_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "super_image", None)
    assert_refused("super-image:eugenesiow/mdsr", 2, r'pip install "robeval\[super-image\]"')


def test_missing_system_library_is_named(monkeypatch):
    Path("super_image.py").write_text("raise ImportError('libGL.so.1: cannot open')")
    monkeypatch.syspath_prepend(Path.cwd())
    monkeypatch.delitem(sys.modules, "super_image", raising=False)
    assert_refused("super-image:eugenesiow/mdsr", 2, "libGL.so.1.*apt-get install libgl1")
