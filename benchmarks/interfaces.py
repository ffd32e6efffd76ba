"""Time one exact gradient, at one draw, through each interface that users attack by."""

import argparse
import subprocess
import sys
import time
from functools import partial

import foolbox
import torch
import torchattacks
from art.attacks.evasion import ProjectedGradientDescent
from art.estimators.classification import PyTorchClassifier

import robeval
from robeval.data.references import load_data
from robeval.integrations.art import as_preprocessor

EPS = 8 / 255


def seconds(action):
    started = time.perf_counter()
    action()
    return time.perf_counter() - started


def interfaces(defense, classifier, images, labels):
    """Each takes a number of PGD steps, and gives the time of that attack."""
    model = robeval.DefendedModel(defense, classifier).eval()
    estimator = PyTorchClassifier(
        classifier,
        torch.nn.CrossEntropyLoss(),
        (3, 32, 32),
        10,
        clip_values=(0, 1),
        preprocessing_defences=as_preprocessor(defense),
    )

    def harness(name, key, steps, **settings):
        attack = robeval.load_attack(name, settings | {key: steps})
        options = {"attacks": attack, "draws": 1, "selection_draws": 1, "progress": False}
        return (
            robeval.evaluate(classifier, (images, labels), defense=defense, **options)
            .attacks[0]
            .seconds
        )

    def by_art(steps):
        attack = ProjectedGradientDescent(
            estimator, eps=EPS, eps_step=EPS / 4, max_iter=steps, verbose=False
        )
        return seconds(lambda: attack.generate(images.numpy(), labels.numpy()))

    def by_foolbox(steps):
        attack, wrapped = foolbox.attacks.LinfPGD(steps=steps), foolbox.PyTorchModel(model, (0, 1))
        return seconds(lambda: attack(wrapped, images, labels, epsilons=EPS))

    return {
        "--attack pgd-eot": partial(harness, "pgd-eot", "steps", draws=1),
        "--attack torchattacks:PGD": partial(harness, "torchattacks:PGD", "steps"),
        "--attack art:ProjectedGradientDescent": partial(
            harness, "art:ProjectedGradientDescent", "max_iter"
        ),
        "--attack foolbox:LinfPGD": partial(harness, "foolbox:LinfPGD", "steps"),
        "torchattacks on DefendedModel": lambda steps: seconds(
            lambda: torchattacks.PGD(model, steps=steps)(images, labels)
        ),
        "foolbox on DefendedModel": by_foolbox,
        "ART with as_preprocessor": by_art,
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("-n", type=int, default=8)
    parser.add_argument("-t", type=int, default=10)
    parser.add_argument("--steps", type=int, default=10)
    options = parser.parse_args()
    data, ids = load_data("cifar10-sample"), torch.arange(options.n)
    defense = robeval.load_defense("pocket", {"diffusion.t": options.t})
    ways = interfaces(defense, robeval.load_classifier("pocket"), data.read(ids), data.labels[ids])
    rounds = [
        {name: (way(1), way(1 + options.steps)) for name, way in ways.items()} for _ in range(3)
    ]
    print("| Interface | ms a gradient an image | Against native | Fixed cost, in gradients |")
    print("|---|---|---|---|")
    native = None
    for name in ways:
        short, long = (min(times[name][k] for times in rounds) for k in (0, 1))
        step = (long - short) / options.steps
        native = native or step
        each, fixed = 1000 * step / options.n, max(short / step - 1, 0)
        print(f"| {name} | {each:.1f} | {step / native - 1:+.0%} | {fixed:.1f} |")
    for command in ("--help", "list"):
        run = partial(
            subprocess.run, [sys.executable, "-m", "robeval", command], capture_output=True
        )
        print(f"robeval {command}: {min(seconds(run) for _ in range(5)):.2f} s")


if __name__ == "__main__":
    main()
