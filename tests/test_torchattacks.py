import torch
import torchattacks
import toys
from safetensors.torch import load_file

import robeval


def test_pgd_equals_torchattacks_on_a_deterministic_defense(tmp_path):
    classifier = toys.linear_classifier(classes=5)
    defense = robeval.Defense(toys.Function(lambda x: (20 * x).sin() / 2 + 0.5))
    x, labels = toys.labelled(classifier, 6)
    model = robeval.DefendedModel(defense, classifier)
    theirs = torchattacks.PGD(model, steps=3, random_start=False)(x, labels)
    attack = robeval.load_attack("pgd-eot", {"steps": 3})
    robeval.evaluate(classifier, (x, labels), defense=defense, attacks=attack, out=tmp_path)
    assert torch.allclose(load_file(tmp_path / "adversarial.safetensors")["images"], theirs)
    assert not torch.allclose(theirs, x)
