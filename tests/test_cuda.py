"""A GPU against the CPU."""

import pytest
import torch
import toys

import robeval

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def test_the_noise_is_the_cpus():
    x, noise = toys.images(dtype=torch.float32), toys.keyed()
    assert torch.equal(noise.uniform(x.cuda()).cpu(), noise.uniform(x))
    torch.testing.assert_close(noise.normal(x.cuda()).cpu(), noise.normal(x))


def test_a_run_with_torchs_own_noise_goes_on_on_another_device(tmp_path):
    classifier = toys.linear_classifier()
    options = {"defense": toys.noisy(), "attacks": "null", "out": tmp_path}
    data = toys.labelled(classifier, 4)
    toys.evaluate(classifier, data, n=2, device="cuda", **options)
    assert toys.evaluate(classifier, data, n=4, device="cpu", **options).clean.n == 4


@pytest.mark.parametrize("name", ["pocket", "scoreopt-o"])
def test_a_defenses_logits_and_gradient_are_the_cpus(name):
    x = toys.images(4, 32, torch.float32)

    def outcome(device):
        defense = robeval.load_defense(name, {"diffusion.model": "pocket"})
        model = robeval.DefendedModel(defense, "pocket").to(device)
        with torch.no_grad():
            logits = model(x.to(device))
        return logits.cpu(), toys.input_gradient(model, x.to(device)).cpu()

    (logits, gradient), (expected_logits, expected) = outcome("cuda"), outcome("cpu")
    torch.testing.assert_close(logits, expected_logits, rtol=0, atol=0.02)
    assert toys.cosine(gradient, expected) > 0.95


def test_a_run_gives_the_cpus_verdict_and_leaves_the_modules_where_they_were():
    defense = robeval.load_defense("pocket", {"diffusion.t": 20})
    options = {"defense": defense, "attacks": "null", "n": 8, "draws": 2}
    gpu, cpu = (
        toys.evaluate("pocket", "cifar10-sample", **options, device=d) for d in ("cuda", "cpu")
    )
    assert (gpu.clean, gpu.robust) == (cpu.clean, cpu.robust)
    assert all(weight.is_cpu for weight in defense.parameters())
