"""Plot robust accuracy against seconds for the ladder and its rivals, under one verdict.

Each rival is cut down to the ladder's time, and the best ones get four times as long too. All are
rows of one run folder, so the command resumes, and a second copy of it shares the work. Results
that are too dear to repeat are read from --stored.
"""

import argparse
import json
from itertools import count
from pathlib import Path
from statistics import median
from timeit import repeat

import robeval
from robeval.attacks.losses import cross_entropy
from robeval.evaluation.statistics import Accuracy, clopper_pearson
from robeval.evaluation.verdict import correct_shares
from robeval.hardware import following
from robeval.reports import plots, tables
from robeval.reports.comparison import Difference
from robeval.runs.catalog import parse_assignments, read_entry
from robeval.runs.execution import pending, work
from robeval.runs.manifest import differences
from robeval.runs.opening import open_results
from robeval.runs.spec import RunSpec
from robeval.runs.store import Store
from robeval.threat import parse_length
from robeval.workflows.preparing import prepare

# Each rival's attack and settings, and its published steps for each draw, which cutting keeps.
RIVALS = {
    "lee-kim": ("lee-kim", {}, 10),
    "apgd": ("apgd", {"loss": "cross-entropy"}, 5),
    "diffattack": ("diffattack", {"loss": "cross-entropy"}, 5),
    "bpda-eot": ("bpda-eot", {}, 3),
    "autoattack-rand": ("autoattack-rand", {"gradient": "adjoint"}, 5),
    "torchattacks": ("torchattacks:EOTPGD", {}, 5),
}
LONGER, EPS = 4, 8 / 255
SHARED = ("defense", "classifier", "data", "threat", "draws", "selection_draws", "seed")


def seconds_an_image(run, row, account):
    """Of the median unit, so that other work on the machine does not count."""
    units = zip(row.facts, run.manifest.units, strict=True)
    return median(facts[account]["seconds"] / len(ids) for facts, ids in units)


def measure(base):
    """Each attack's results by image. The run's diagnostics are left out."""
    files = sorted(map(str, base.out.glob("*.toml")))
    job = prepare(base.replace(attacks=base.attacks + files))
    job.begin(base.out / "run")
    work(job, [unit for unit in pending(job) if unit.position is not None], show_progress=True)
    run, results = open_results(base.out / "run"), {}
    share = base.selection_draws / (base.selection_draws + base.draws)
    for name, row in zip(run.names, run.attacks, strict=True):
        selection = share * seconds_an_image(run, row, "verdict_cost")
        results[name] = {
            "title": name,
            "seconds": seconds_an_image(run, row, "cost") + selection,
            "selection_seconds": selection,
            "spec": {key: run.manifest.spec[key] for key in SHARED},
            "clean": correct_shares(run.clean.scores.predictions, run.labels).tolist(),
            "robust": run.robust_shares(row).tolist(),
        }
    return results


def fitted(base, rival, seconds):
    """Its settings with the steps and draws that take about this long an image, or more."""
    attack, settings, steps_a_draw = RIVALS[rival]
    foreign = attack.startswith("torchattacks")
    job = prepare(base.replace(attacks=["pgd-eot" if foreign else attack]))
    own, system = next(iter(job.attacks.values())).replace(**settings), job.system
    view, (images, labels) = own.view(system), job.load(job.manifest.units[0])
    noise = robeval.Noise.keyed(0, range(len(images)))

    def affordable_gradients(draws):
        objective = robeval.Objective(cross_entropy, draws)
        with following(job.plan):
            times = repeat(
                lambda: view.slope(images, labels, noise, objective).loss.cpu(), repeat=3, number=1
            )
        return seconds * len(images) / min(times)

    draws = max(round((affordable_gradients(1) / steps_a_draw) ** 0.5), 1)
    # Timed again, since a larger batch is quicker by the row.
    allowed = affordable_gradients(draws) * system.work(view.workload(draws, gradient=True))
    steps = next(
        steps
        for steps in count(1)
        if system.work(own.replace(steps=steps, draws=draws).workload(system)) >= allowed
    )
    table = {"type": attack} if foreign else read_entry("attack", attack)[1]
    if isinstance(own, robeval.PGD):
        # The published step, for this eps; or a larger one, if that could not cross the ball.
        published = EPS / parse_length(own.step_size, EPS)
        table["alpha" if foreign else "step_size"] = f"eps/{max(min(steps / 2.5, published), 1):g}"
    return table | settings | {"steps": steps, "eot_iter" if foreign else "draws": draws}


def enter(base, rival, multiple, ladder):
    # Kept, since another timing would choose other settings and so another run.
    if not (file := base.out / f"{rival}-x{multiple}.toml").exists():
        table = fitted(base, rival, multiple * ladder["seconds"] - ladder["selection_seconds"])
        file.write_text("".join(f"{key} = {json.dumps(value)}\n" for key, value in table.items()))


def show(results, out):
    ladder, rows = results[0], []
    with plots.figure() as drawing:
        (axes,) = drawing.axes
        for k, result in enumerate(results):
            for key, *_ in differences(result["spec"], ladder["spec"]):
                raise SystemExit(f"{result['title']} was run with another {key}.")
            n, total = len(result["robust"]), sum(result["robust"])
            point = Accuracy.model_construct(accuracy=total / n, interval=clopper_pearson(total, n))
            style = {"fmt": plots.MARKERS[k % len(plots.MARKERS)], "label": result["title"]}
            plots.plot_accuracies(axes, [result["seconds"]], [point], **style)
            rows.append(
                {
                    "Attack": result["title"],
                    "Robust accuracy": f"{point.accuracy:.1%}",
                    "Seconds an image": result["seconds"],
                    "Times the ladder's": f"{result['seconds'] / ladder['seconds']:.2f}",
                    "Against the ladder": str(Difference.of(result["robust"], ladder["robust"])),
                }
            )
        plots.log_scale(axes.xaxis)
        axes.set(xlabel="Seconds an image, with selection", ylabel="Robust accuracy (%)")
        plots.legend(drawing)
        (out / "attacks.png").write_bytes(plots.rendered(drawing, "png"))
    (out / "attacks.json").write_text(json.dumps(results))
    print(tables.as_markdown(rows))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    for key in ("defense", "classifier", "data", "norm", "eps", "n", "draws", "threads", "memory"):
        parser.add_argument(f"-{key}" if key == "n" else f"--{key}", default=argparse.SUPPRESS)
    parser.add_argument("--set", action="append", default=[])
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--rivals", nargs="*", choices=RIVALS, default=list(RIVALS))
    parser.add_argument("--best", type=int, default=2, help="how many rivals get longer")
    parser.add_argument("--whole", nargs="*", default=[], help="catalog attacks, run uncut")
    parser.add_argument("--stored", nargs="*", type=Path, default=[])
    options = vars(parser.parse_args())
    rivals, best, whole, stored = map(options.pop, ("rivals", "best", "whole", "stored"))
    options |= {"set": parse_assignments(options["set"]), "attacks": ["ladder", *whole]}
    base = RunSpec(**options, fallback=False)
    results = measure(base)
    for multiple in (1, LONGER) if rivals else ():
        with Store(base.out).claimed("rivals"):
            for rival in rivals:
                enter(base, rival, multiple, results["ladder"])
        results = measure(base)
        rivals = sorted(rivals, key=lambda rival: sum(results[f"{rival}-x1"]["robust"]))[:best]
    others = [json.loads(file.read_text()) for file in stored]
    show([results.pop("ladder"), *results.values(), *others], base.out)


if __name__ == "__main__":
    main()
