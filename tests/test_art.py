import numpy as np
import pytest
import torch
import toys
from art.attacks.evasion import ProjectedGradientDescent
from art.estimators.classification import PyTorchClassifier

import robeval
from robeval.data import cifar10
from robeval.integrations.art import as_preprocessor


def estimator(classifier, defense, shape, classes, **options):
    return PyTorchClassifier(
        classifier,
        torch.nn.CrossEntropyLoss(),
        shape,
        classes,
        clip_values=(0, 1),
        preprocessing_defences=as_preprocessor(defense, **options),
    )


def accuracies(model, x, labels, eps, steps):
    attack = ProjectedGradientDescent(
        model, eps=eps, eps_step=eps / 2, max_iter=steps, verbose=False
    )
    adversarial = attack.generate(x.numpy(), labels.numpy())
    assert np.abs(adversarial - x.numpy()).max() == pytest.approx(eps, rel=1e-4)
    return [(model.predict(y).argmax(1) == labels.numpy()).mean() for y in (x.numpy(), adversarial)]


def test_arts_pgd_attacks_the_pocket_pipeline():
    sample = cifar10.sample()
    defense = robeval.load_defense("pocket", {"diffusion.t": 10})
    model = estimator(robeval.load_classifier("pocket"), defense, (3, 32, 32), 10, eot=2)
    clean, robust = accuracies(model, sample.read(torch.arange(10)), sample.labels[:10], 8 / 255, 4)
    assert clean >= 0.8
    assert robust <= 0.2


def test_arts_pgd_breaks_rounding_by_bpda():
    classifier = toys.linear_classifier()
    rounding = toys.Function(lambda x: (63 * x).round() / 63)
    data = toys.labelled(classifier, 20)
    model = estimator(classifier, rounding, (3, 8, 8), 2, gradient="bpda")
    clean, robust = accuracies(model, *data, eps=0.1, steps=3)
    assert clean >= 0.9
    assert robust == 0


def test_eot_repeats_rows_for_gradients_only():
    defense = robeval.Defense(robeval.VPSDE(model=toys.ideal_denoiser(), t=3))
    preprocessor, x = as_preprocessor(defense, eot=4), toys.images(2)
    purified, labels = preprocessor.forward(x.clone().requires_grad_(), torch.tensor([5, 6]))
    assert labels.tolist() == [5] * 4 + [6] * 4
    assert len(purified.flatten(1).unique(dim=0)) == 8
    assert preprocessor(x.numpy())[0].shape == x.shape
