import io

import numpy as np
import pytest
import torch
import toys
from PIL import Image
from skimage import restoration

from robeval.data import cifar10
from robeval.defenses.stage import STAGES


@pytest.fixture(scope="module")
def photos():
    x = cifar10.sample().read(torch.arange(2)).double()
    return (x + 0.03 * toys.keyed(2).normal(x)).clamp(0, 1)


def through_pillow(image):
    file = io.BytesIO()
    Image.fromarray(np.rint(255 * image).astype(np.uint8)).save(file, "JPEG", quality=75)
    return np.asarray(Image.open(file)) / 255


ROUTINES = {
    "wavelet": lambda image: restoration.denoise_wavelet(image, channel_axis=2),
    "total-variation": lambda image: restoration.denoise_tv_chambolle(image, channel_axis=2),
    "non-local-means": lambda image: restoration.denoise_nl_means(image, channel_axis=2),
    "jpeg": through_pillow,
    "bit-depth": lambda image: np.rint(15 * image) / 15,
}


@pytest.mark.parametrize("kind", ROUTINES)
def test_the_forward_pass_is_the_library_routine(kind, photos):
    expected = ROUTINES[kind](photos[1].permute(1, 2, 0).numpy())
    output = STAGES.find(kind)()(photos, toys.keyed(2))
    assert np.allclose(output[1].permute(1, 2, 0), expected)


@pytest.mark.parametrize(
    ("kind", "tolerance"), [("wavelet", 1e-6), ("total-variation", 1e-6), ("non-local-means", 0.05)]
)
@pytest.mark.parametrize("crop", [(32, 32), (17, 21)])
def test_a_surrogate_is_close_to_its_routine(kind, tolerance, crop, photos):
    stage, x = STAGES.find(kind)(), photos[:, :, : crop[0], : crop[1]]
    real, likeness = stage(x, toys.keyed(2)), stage.surrogate()(x, toys.keyed(2))
    assert (likeness - real).norm() < tolerance * (real - x).norm()


@pytest.mark.parametrize("kind", ROUTINES)
@pytest.mark.parametrize("channels", [1, 3])
def test_a_flat_image_stays_flat_and_has_a_finite_gradient(kind, channels):
    stage, x = STAGES.find(kind)(), torch.full((1, channels, 8, 8), 0.4)
    assert torch.allclose(stage(x, toys.keyed(1)), x, atol=0.01)
    if surrogate := stage.surrogate():
        assert toys.input_gradient(lambda x: surrogate(x, toys.keyed(1)), x).isfinite().all()
