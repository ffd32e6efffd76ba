import pickle

import numpy as np
import pytest
import torch
import torchvision
from PIL import Image
from torchvision import transforms

from robeval import InputError
from robeval.data.image_files import read_image
from robeval.data.references import load_data

PIXELS = np.random.default_rng(0).integers(0, 256, (4, 6, 5, 3), dtype=np.uint8)
EXPECTED = torch.tensor(PIXELS).permute(0, 3, 1, 2) / 255
LABELS = np.array([2, 0, 1, 2])


def everything(dataset):
    return dataset.read(torch.arange(len(dataset))), dataset.labels.tolist()


def write(folder, names):
    for name, pixels in zip(names, PIXELS, strict=False):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(folder / name, "PNG")


@pytest.mark.parametrize(
    "arrays",
    [
        {"images": PIXELS, "labels": LABELS},
        {"images": PIXELS.astype(np.int64), "labels": LABELS[:, None]},
        {"x": EXPECTED.numpy(), "y": np.eye(3)[LABELS]},
        {"x_test": PIXELS / 255, "y_test": LABELS.astype(np.uint8)},
    ],
)
def test_arrays_in_every_usual_form(arrays, tmp_path):
    np.savez(tmp_path / "data.npz", **arrays)
    for reference in (str(tmp_path / "data.npz"), tuple(arrays.values())):
        images, labels = everything(load_data(reference))
        assert torch.allclose(images, EXPECTED, atol=1e-7)
        assert labels == LABELS.tolist()


def test_the_sample_is_the_first_20_test_images():
    images, labels = everything(load_data("cifar10-sample"))
    assert labels == [3, 8, 8, 0, 6, 6, 1, 6, 3, 1, 0, 9, 5, 7, 9, 8, 5, 7, 8, 6]
    assert images.shape == (20, 3, 32, 32)
    assert (255 * images[0, :, 0, 0]).round().tolist() == [158, 112, 49]


def test_cifar10_is_read_from_the_official_layout(tmp_path, monkeypatch):
    pixels = np.random.default_rng(0).integers(0, 256, (2, 3072), dtype=np.uint8)
    folder = tmp_path / "hub/robeval/cifar-10-batches-py"
    folder.mkdir(parents=True)
    (folder / "test_batch").write_bytes(pickle.dumps({"data": pixels, "labels": [3, 8]}))
    (folder / "batches.meta").write_bytes(pickle.dumps({"label_names": list("abcdefghij")}))
    monkeypatch.setenv("TORCH_HOME", str(tmp_path))
    monkeypatch.setattr(torchvision.datasets.cifar, "check_integrity", lambda *_: True)
    images, labels = everything(load_data("cifar10"))
    assert torch.equal(images, torch.tensor(pixels).view(2, 3, 32, 32) / 255)
    assert labels == [3, 8]


def test_published_subsets():
    dataset = load_data((torch.zeros(10000, 3, 1, 1), torch.arange(10000) // 2500))
    assert dataset.choose("first", None).tolist() == list(range(512))
    assert dataset.choose("one-per-class", None).tolist() == [0, 2500, 5000, 7500]
    lee_kim = dataset.choose("lee-kim", None).tolist()
    assert lee_kim[:5] == [9394, 898, 2398, 5906, 2343]
    assert lee_kim == np.random.RandomState(0).choice(10000, 512, replace=False).tolist()


@pytest.mark.parametrize("prefix", ["imagenet:", ""])
def test_imagenet_folders_keep_their_true_indices_and_the_published_resizing(prefix, tmp_path):
    names = ["n01440764/a.JPEG", "n01682714/b.JPEG", "n15075141/it's é.JPEG"]
    write(tmp_path, names)
    dataset = load_data(f"{prefix}{tmp_path}")
    images, labels = everything(dataset)
    steps = [transforms.Resize(256), transforms.CenterCrop(224), transforms.ToTensor()]
    assert torch.equal(images[1], transforms.Compose(steps)(Image.fromarray(PIXELS[1])))
    assert (labels, dataset.names) == ([0, 40, 999], names)


@pytest.mark.parametrize(
    ("classes", "labels"), [(["cat", "dog"], [0, 1]), (["10", "2"], [10, 2])], ids=str
)
def test_class_folders(classes, labels, tmp_path):
    write(tmp_path, [f"{classes[0]}/a.PNG", f"{classes[1]}/b.png", ".thumbnails/c.png"])
    (tmp_path / classes[0] / "._a.png").write_text("a resource fork")
    images, found = everything(load_data(tmp_path))
    assert torch.equal(images, EXPECTED[:2])
    assert found == labels


@pytest.mark.parametrize(
    "text",
    [
        "path,label\nset/a b.png,7\nset/é.png,3\n",
        "set/a b.png,7\nset/é.png,3",
        "set/a b.png,7.000e+00\nset/e\u0301.png,3E0",
        '\ufeffLabel;File\r\n7;"set\\a b.png"\r\n;\r\n3;set\\é.png\r\n',
        "My images\n\nid\tfile\tClass index\n1\tset/a b.png\t7.0\n2\tset/é.png\t 3\n",
        "path, label\na b.png, 7\né.png, 3\n",
    ],
)
def test_a_csv_as_people_save_it(text, tmp_path):
    write(tmp_path, ["set/a b.png", "set/é.png"])
    (tmp_path / "set.csv").write_bytes(text.encode())
    images, labels = everything(load_data(tmp_path / "set.csv"))
    assert torch.equal(images, EXPECTED[:2])
    assert labels == [7, 3]


def test_class_names_are_one_in_either_form_of_an_accent_and_are_shown_if_too_many(tmp_path):
    write(tmp_path, ["a.png"])
    names = ["élan", "e\u0301lan", "fox", "Fox"]
    (tmp_path / "set.csv").write_bytes("".join(f"a.png,{name}\n" for name in names).encode())
    data = load_data(tmp_path / "set.csv")
    assert data.labels.tolist() == [2, 2, 1, 0]
    with pytest.raises(InputError, match="'Fox', 'fox', 'élan'"):
        data.check_labels(torch.tensor([2, 3]), 2)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("a.png,1\nb.png,2", "Line 2 .* no file"),
        ("path,label\na.png,1\na.png,", "Line 3 .* label is missing"),
        ("a.png,1,2", "label column"),
        ("a.png,1\na.png,cat", "label 'cat'"),
        ("a.png,0.5", "label '0.5'"),
        ("a.png,-1", "label '-1'"),
        ("hello", "names no image"),
    ],
)
def test_an_ambiguous_csv_is_refused(text, cause, tmp_path):
    write(tmp_path, ["a.png"])
    (tmp_path / "set.csv").write_text(text)
    with pytest.raises(InputError, match=cause):
        load_data(tmp_path / "set.csv")


def test_files_of_mixed_sizes_need_an_image_size(tmp_path):
    write(tmp_path, ["0/a.png"])
    Image.new("RGB", (9, 9)).save(tmp_path / "0/b.png")
    with pytest.raises(InputError, match="--image-size"):
        everything(load_data(tmp_path))
    assert everything(load_data(tmp_path, image_size=7))[0].shape == (2, 3, 7, 7)


def test_image_modes_and_rotation(tmp_path):
    grey = PIXELS[0, :, :, 0]
    pictures = {f"{m}.tif": Image.fromarray(grey).convert(m) for m in ("L", "P", "RGBA", "CMYK")}
    pictures["16.png"] = Image.fromarray(grey.astype(np.uint16) * 257)
    pictures["float.tif"] = Image.fromarray(grey / np.float32(255))
    for name, picture in pictures.items():
        picture.save(tmp_path / name)
        assert torch.equal(read_image(tmp_path / name), EXPECTED[0, :1].expand(3, -1, -1)), name
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(np.rot90(PIXELS[0])).save(tmp_path / "turned.png", exif=exif)
    assert torch.equal(read_image(tmp_path / "turned.png"), EXPECTED[0])


def test_a_photo_that_cannot_be_read_is_not_passed_over(tmp_path):
    write(tmp_path, ["0/a.png", "1/b.png", "1/notes.txt"])
    assert len(load_data(tmp_path)) == 2
    (tmp_path / "1/IMG_1.HEIC").touch()
    with pytest.raises(InputError, match=r"IMG_1\.HEIC.*Convert"):
        load_data(tmp_path)
