"""The classifier loaders, on small seeded files with the keys of the published checkpoints."""

import sys
import zlib
from pathlib import Path

import pytest
import timm
import torch
import torch.nn.functional as F
import torchvision
from PIL import Image
from safetensors.torch import load_file, save_file

from robeval.errors import InputError
from robeval.models.architectures.robustbench_zoo import ZOO
from robeval.models.architectures.wide_resnet import wide_resnet, wide_resnet_for
from robeval.models.classifier import load_classifier
from robeval.models.network import LoadedNetwork

WANG = "Wang2023Better_WRN-28-10"
NAMES = {
    "trades": "conv1 block{1}.layer.{2} bn1 conv1 bn2 conv2 convShortcut bn1 fc",
    "deepmind": "init_conv layer.{0}.block.{2} batchnorm_0 conv_0 batchnorm_1 conv_1 shortcut "
    "batchnorm logits",
}
# The first image's first logits, from RobustBench's and DiffPure's own classes on these weights.
RECORDED = {
    "Standard": [4.12806, 2.57922, 1.20419, -0.7078],
    "Wang2023Better_WRN-28-10": [1.25402, -1.9671, 3.93432, -4.3475],
    "DiffPure/wrn-70-16-dropout": [6.0921, 5.05674, 1.90386, -0.35474],
    "DiffPure/wideresnet-70-16": [1.25402, -1.9671, 3.93432, -4.34751],
}


def seeded(name, *shape):
    return torch.rand(shape, generator=torch.Generator().manual_seed(zlib.crc32(name.encode())))


def images(height=32, width=None):
    return seeded("images", 2, 3, height, width or height)


def normalised(batch):
    mean, std = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
    return torchvision.transforms.functional.normalize(batch, mean, std)


def resized(batch, size):
    return F.interpolate(batch, size, mode="bicubic", antialias=True)


def wide_resnet_weights(layout, blocks=2, width=2):
    stem, block, norm1, conv1, norm2, conv2, shortcut, final_norm, head = NAMES[layout].split()
    weights = {}

    def add_weight(name, *shape):
        values = seeded(name, *shape) - 0.5
        weights[f"{name}.weight"] = 4 * values / values[0].numel() ** 0.5

    def add_norm(name, channels):
        for part, offset in {"weight": 1, "bias": 0, "running_mean": 0, "running_var": 1}.items():
            weights[f"{name}.{part}"] = seeded(name + part, channels) - 0.5 + offset

    add_weight(stem, 16, 3, 3, 3)
    channels = 16
    for stage in range(3):
        for index in range(blocks):
            path = block.format(stage, stage + 1, index)
            inputs, channels = channels, 16 * width * 2**stage
            add_norm(f"{path}.{norm1}", inputs)
            add_weight(f"{path}.{conv1}", channels, inputs, 3, 3)
            add_norm(f"{path}.{norm2}", channels)
            add_weight(f"{path}.{conv2}", channels, channels, 3, 3)
            if inputs != channels:
                add_weight(f"{path}.{shortcut}", channels, inputs, 1, 1)
    add_norm(final_norm, channels)
    add_weight(head, 10, channels)
    return weights | {f"{head}.bias": seeded("bias", 10)}


def prefixed(prefix, weights):
    return {prefix + key: value for key, value in weights.items()}


def saved(checkpoint, path="weights.pt"):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    torch.save(checkpoint, path)
    return path


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=1e-4 * expected.abs().max().item())


def assert_attackable(model, batch):
    batch = batch.contiguous(memory_format=torch.channels_last).requires_grad_()
    logits = model(batch)
    assert logits.ndim == 2 and len(logits) == len(batch)
    (gradient,) = torch.autograd.grad(logits[:, 0].sum(), batch)
    assert gradient.isfinite().all() and gradient.flatten(1).any(1).all()


def assert_refused(reference, message):
    with pytest.raises(InputError, match=message) as refusal:
        load_classifier(reference)
    assert "\n" not in str(refusal.value)


@pytest.fixture(autouse=True)
def offline_in_an_empty_folder(tmp_path, monkeypatch):
    def fail(*_, **__):
        raise OSError("no connection")

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(torch.hub, "get_dir", lambda: str(tmp_path / "hub"))
    monkeypatch.setattr(torch.hub, "download_url_to_file", fail)
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        yield


@pytest.mark.parametrize(
    ("name", "layout", "container", "prefix"),
    [
        ("Standard", "trades", "state_dict", ""),
        (WANG, "deepmind", None, ""),
        ("DiffPure/wrn-70-16-dropout", "trades", None, "module."),
        ("DiffPure/wideresnet-70-16", "deepmind", "model_state_dict", "module.0."),
    ],
)
def test_wide_resnets_match_the_published_code(name, layout, container, prefix):
    weights = prefixed(prefix, wide_resnet_weights(layout))
    reference = f"robustbench:{name}@{saved({container: weights} if container else weights)}"
    model = load_classifier(reference)
    assert isinstance(model, LoadedNetwork) and model.source == reference
    assert_close(model(images())[0, :4], torch.tensor(RECORDED[name]))
    for size in [(64, 64), (33, 38), (16, 16)]:
        assert_attackable(model, images(*size))


@pytest.mark.parametrize(
    ("name", "parameters"), [("Standard", 36_479_194), ("Wang2023Better_WRN-70-16", 266_796_506)]
)
def test_wide_resnets_have_their_published_size(name, parameters):
    entry = ZOO[name]
    with torch.device("meta"):
        network = wide_resnet(entry.layout, entry.depth, entry.width)
    assert sum(weight.numel() for weight in network.parameters()) == parameters


def test_a_file_of_the_published_width_needs_all_its_blocks():
    layout = ZOO["Standard"].layout
    with torch.device("meta"):
        shortened = wide_resnet(layout, 22, 10).state_dict()
        assert (
            "block3.layer.3.conv1.weight" in wide_resnet_for(shortened, layout, 28, 10).state_dict()
        )


@pytest.mark.parametrize("lost", ["block3.layer.1.", ".layer.0.", "block2.layer.1.bn1.running_var"])
def test_wide_resnet_with_missing_keys_is_refused(lost):
    weights = {k: v for k, v in wide_resnet_weights("trades").items() if lost not in k}
    assert_refused(f"robustbench:Standard@{saved(weights)}", "missing")


def test_wide_resnet_with_foreign_keys_is_refused():
    weights = wide_resnet_weights("trades")
    assert_refused(f"robustbench:Standard@{saved(weights | {'mu': torch.ones(3)})}", "'mu'")
    assert_refused(f"robustbench:{WANG}@{saved(weights)}", "missing.*unexpected")


def test_robustbench_cache_is_read_by_threat_model():
    saved(wide_resnet_weights("deepmind"), f"models/cifar10/L2/{WANG}.pt")
    logits = load_classifier(f"robustbench:L2/{WANG}")(images())
    assert_close(logits[0, :4], torch.tensor(RECORDED[WANG]))
    assert_refused(f"robustbench:{WANG}", f"Cannot download.*{ZOO[WANG].drive_id}")


def test_a_downloaded_web_page_is_not_kept_but_a_checkpoint_is(monkeypatch):
    answers = [
        lambda path: Path(path).write_text("<!DOCTYPE html>Quota exceeded"),
        lambda path: saved(wide_resnet_weights("trades"), path),
    ]
    monkeypatch.setattr(torch.hub, "download_url_to_file", lambda _, path: answers.pop(0)(path))
    assert_refused("robustbench:Standard", "Google Drive.*Standard@FILE")
    first, second = (load_classifier("robustbench:Standard") for _ in range(2))
    assert first.identity() == second.identity()


def test_imagenet_entry_matches_torchvision():
    network = torchvision.models.resnet18().eval()
    weights = prefixed("module.model.", network.state_dict())
    weights["module.normalizer.new_mean"] = torch.zeros(3, 1, 1)
    model = load_classifier(f"robustbench:Salman2020Do_R18@{saved({'model': weights})}")
    assert_close(model(images()), network(normalised(resized(images(), 224))))


@pytest.mark.parametrize(("version", "classes"), [("", 1000), (".IMAGENET1K_V1", 7)])
def test_torchvision_file_matches_torchvision(version, classes):
    network = torchvision.models.squeezenet1_1(num_classes=classes).eval()
    model = load_classifier(f"torchvision:squeezenet1_1{version}@{saved(network.state_dict())}")
    assert_close(model(images(224, 230)), network(normalised(images(224, 230))))
    assert_attackable(model, images())


def test_torchvision_file_is_loaded_strictly():
    weights = torchvision.models.squeezenet1_1().state_dict()
    weights["extra"] = weights.pop("features.0.bias")
    assert_refused(f"torchvision:squeezenet1_1@{saved(weights)}", "1 missing.*1 unexpected")


@pytest.mark.parametrize(
    ("reference", "file"),
    [
        ("torchvision:resnet50", "resnet50-0676ba61"),
        ("robustbench:Standard_R50", "resnet50-0676ba61"),
        ("torchvision:resnet50.IMAGENET1K_V2", "resnet50-11ad3fa6"),
    ],
)
def test_resnet50_is_the_first_version_unless_named(reference, file, monkeypatch):
    def fail(url, *_, **__):
        raise OSError(url)

    monkeypatch.setattr(torch.hub, "download_url_to_file", fail)
    assert_refused(reference, f"Cannot download.*{file}")


@pytest.mark.parametrize("name", ["test_resnet.r160_in1k", "test_vit.r160_in1k"])
def test_timm_file_matches_timm(name):
    network = timm.create_model(name, num_classes=7).eval()
    weights, config = network.state_dict(), network.pretrained_cfg
    save_file(weights, "weights.safetensors")
    model = load_classifier(f"timm:{name}@weights.safetensors")
    normalise = torchvision.transforms.Normalize(config["mean"], config["std"])
    assert_close(model(images(160)), network(normalise(images(160))))
    assert_attackable(model, images(170, 201))
    weights.popitem()
    assert_refused(f"timm:{name}@{saved(weights)}", "1 missing")


@pytest.mark.parametrize(
    ("name", "size", "mean", "std"),
    [
        ("beit_large_patch16_512", 512, [0.5] * 3, [0.5] * 3),
        ("deit_tiny_distilled_patch16_224", 224, [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]),
    ],
)
def test_timm_transformers_get_their_own_size_and_normalisation(name, size, mean, std, monkeypatch):
    architecture = getattr(timm.models, "Beit" if "beit" in name else "VisionTransformerDistilled")
    construct = architecture.__init__
    narrow = {"embed_dim": 8, "depth": 1, "num_heads": 1}
    monkeypatch.setattr(architecture, "__init__", lambda self, **kw: construct(self, **kw | narrow))
    network = timm.create_model(name, num_classes=7).eval()
    model = load_classifier(f"timm:{name}@{saved(network.state_dict())}")
    normalise = torchvision.transforms.Normalize(mean, std)
    for batch in (images(), images(520)):
        assert_close(model(batch), network(normalise(resized(batch, size))))
    assert_attackable(model, images())


def transformers_folder(kind):
    transformers = pytest.importorskip("transformers")
    if kind == "vit":
        config = transformers.ViTConfig(
            hidden_size=8, num_hidden_layers=1, num_attention_heads=1, intermediate_size=8,
            image_size=32, patch_size=8,
        )  # fmt: skip
        processor = transformers.ViTImageProcessor(
            size=32, image_mean=[0.3, 0.4, 0.5], image_std=[0.2, 0.3, 0.4]
        )
    elif kind == "resnet":
        config = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[8], depths=[1])
        processor = transformers.ConvNextImageProcessor(size=32, crop_pct=1.0)
    else:
        config = transformers.MobileViTV2Config(
            image_size=64, width_multiplier=0.25, initializer_range=0.2
        )
        processor = transformers.MobileViTImageProcessor(size=64, crop_size=64)
    network = transformers.AutoModelForImageClassification.from_config(config).eval()
    network.save_pretrained("model")
    processor.save_pretrained("model")
    return network, processor


@pytest.mark.parametrize(("kind", "size"), [("vit", 32), ("resnet", 32), ("blue first", 64)])
def test_transformers_folder_matches_its_own_processor(kind, size):
    network, processor = transformers_folder(kind)
    pixels = (images(size) * torch.tensor([255, 160, 80]).view(3, 1, 1)).byte()
    pictures = [Image.fromarray(image.permute(1, 2, 0).numpy()) for image in pixels]
    model = load_classifier("hf:model")
    assert model.source == "hf:model"
    assert_close(model(pixels / 255), network(**processor(pictures, return_tensors="pt")).logits)
    assert_attackable(model, images(70, 45))


def test_transformers_folder_is_loaded_strictly():
    transformers_folder("vit")
    weights = load_file("model/model.safetensors")
    weights["extra"] = weights.pop("classifier.bias")
    weights["classifier.weight"] = torch.zeros(5, 8)
    save_file(weights, "model/changed", metadata={"format": "pt"})
    Path("model/changed").replace("model/model.safetensors")
    assert_refused("hf:model", "1 missing.*1 unexpected.*1 mismatched")


def test_transformers_folder_with_custom_code_is_refused():
    transformers_folder("vit")
    Path("model/custom.py").write_text("open('ran', 'w')")
    Path("model/config.json").write_text(
        '{"model_type": "custom", "auto_map": {"AutoConfig": "custom.Config"}}'
    )
    assert_refused("hf:model", "Cannot read the folder")
    assert not Path("ran").exists()


def test_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    assert_refused("hf:facebook/deit-small-patch16-224", r'pip install "robeval\[transformers\]"')


@pytest.mark.parametrize(
    ("reference", "message"),
    [
        ("robustbench:standard", "Did you mean 'Standard'"),
        ("robustbench:DiffPure/wrn-70-16-dropout", "no direct download.*@FILE"),
        ("robustbench:Standard@absent.pt", "no file 'absent.pt'"),
        ("torchvision:resnet5O", "Did you mean 'resnet50'"),
        ("torchvision:resnet50.V3", "Choose from: DEFAULT, IMAGENET1K_V1, IMAGENET1K_V2"),
        ("timm:resnet50.a1_in1", "Did you mean 'resnet50.a1_in1k'"),
    ],
)
def test_bad_references_are_explained(reference, message):
    assert_refused(reference, message)
