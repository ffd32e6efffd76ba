"""robeval's attacks beside AutoAttack `standard`, called directly, on a bare classifier."""

import argparse
import time

import torch
from pyautoattack import AutoAttack

import robeval
from robeval.data.references import load_data
from robeval.plugins import import_object

OURS = {"apgd and apgd-targeted": ["apgd", "apgd-targeted"], "ladder": ["ladder"]}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("classifier", metavar="FILE.py:FACTORY")
    parser.add_argument("--data", default="cifar10")
    parser.add_argument("--eps", default="2/255")
    parser.add_argument("-n", type=int, default=1000)
    options = parser.parse_args()
    data, ids, threat = load_data(options.data), torch.arange(options.n), robeval.Linf(options.eps)
    images, labels = data.read(ids), data.labels[ids]
    # Frozen and channels-last, as robeval runs it.
    model = import_object(options.classifier)().eval().requires_grad_(False)
    model.to(memory_format=torch.channels_last)
    print("| Attack | Robust accuracy | Seconds |\n|---|---|---|")
    for title, attacks in OURS.items():
        started = time.perf_counter()
        report = robeval.evaluate(
            model, (images, labels), threat=threat, attacks=attacks, n=options.n, progress=False
        )
        print(
            f"| {title} | {report.robust.accuracy:.1%} | {time.perf_counter() - started:.0f} |",
            flush=True,
        )
    started = time.perf_counter()
    adversarial, _ = AutoAttack(model, eps=threat.eps, seed=0).run_standard_evaluation(
        images, labels
    )
    accuracy = (model(adversarial).argmax(1) == labels).float().mean()
    print(f"| AutoAttack standard | {accuracy:.1%} | {time.perf_counter() - started:.0f} |")


if __name__ == "__main__":
    main()
