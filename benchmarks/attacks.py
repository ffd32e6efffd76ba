"""Plot robust accuracy against seconds for the ladder and its rivals, under one verdict.

Each rival is cut down to a multiple of the ladder's time. Every attack is a run folder of its own,
so the command resumes. Results that are too dear to repeat are read from --stored.
"""

import argparse
import json
from pathlib import Path

import robeval
from robeval.evaluation.statistics import Accuracy, clopper_pearson
from robeval.reports import plots, tables
from robeval.reports.comparison import Difference
from robeval.runs.catalog import parse_assignments
from robeval.runs.estimate import estimates
from robeval.runs.opening import open_results
from robeval.runs.spec import RunSpec
from robeval.workflows.launching import launch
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


def spec_of(base, attack, settings):
    changes = {f"attack.{key}": value for key, value in settings.items()}
    return base.replace(attacks=[attack], set=base.set | changes)


def measure(base, title, attack, settings):
    spec, folder = spec_of(base, attack, settings), base.out / title.replace(" ", "-")
    report = launch(prepare(spec), spec, folder, progress=True)
    verdict = open_results(folder).attacks[0].cost("verdict_cost").seconds
    selection = verdict * base.selection_draws / (base.selection_draws + base.draws)
    return {
        "title": title,
        "settings": settings,
        "seconds": (report.attacks[0].seconds + selection) / report.robust.n,
        "draws": base.draws,
        "data": report.spec["data"]["sha256"],
        "clean": [image.clean for image in report.images],
        "robust": [image.robust for image in report.images],
    }


def fitted(base, rival, seconds):
    """Its settings with the steps and draws that take about this long an image."""
    attack, settings, steps_a_draw = RIVALS[rival]
    foreign = attack.startswith("torchattacks")
    job = prepare(spec_of(base, "pgd-eot" if foreign else attack, settings))
    (own,), system = job.attacks.values(), job.system

    def time_of(steps, draws):
        workload = own.replace(steps=steps, draws=draws).workload(system)
        part = job.parts()[0]._replace(workload=workload, draws=draws, length="fixed")
        return estimates(system, [part], len(job.manifest.units[0]))[0].seconds

    passes = 10 * seconds / time_of(10, 1)
    draws = max(round((passes / steps_a_draw) ** 0.5), 1)
    steps = max(round(passes / draws), 1)
    # With few steps, the published size could not cross the ball.
    size = "alpha" if foreign else "step_size" if isinstance(own, robeval.PGD) else None
    larger = {size: f"eps/{max(steps / 2.5, 1):g}"} if size and steps < 10 else {}
    return settings | larger | {"steps": steps, "eot_iter" if foreign else "draws": draws}


def rival_result(base, rival, multiple, seconds):
    # Kept, since another timing would choose other settings and so another run.
    file = base.out / f"{rival}-x{multiple}.json"
    if not file.exists():
        file.write_text(json.dumps(fitted(base, rival, multiple * seconds)))
    return measure(base, f"{rival} x{multiple}", RIVALS[rival][0], json.loads(file.read_text()))


def show(results, out):
    ladder, rows = results[0], []
    with plots.figure() as drawing:
        (axes,) = drawing.axes
        for k, result in enumerate(results):
            if (result["data"], result["draws"]) != (ladder["data"], ladder["draws"]):
                raise SystemExit(f"{result['title']} has other images or another verdict.")
            n, total = len(result["robust"]), sum(result["robust"])
            point = Accuracy.model_construct(accuracy=total / n, interval=clopper_pearson(total, n))
            style = {"fmt": plots.MARKERS[k % len(plots.MARKERS)], "label": result["title"]}
            plots.plot_accuracies(axes, [result["seconds"]], [point], **style)
            rows.append(
                {
                    "Attack": result["title"],
                    "Settings": ", ".join(f"{k}={v}" for k, v in result["settings"].items()),
                    "Seconds an image": result["seconds"],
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
    parser.add_argument("--times", nargs="+", type=int, default=[1])
    parser.add_argument("--whole", nargs="*", default=[], help="catalog attacks, run uncut")
    parser.add_argument("--stored", nargs="*", type=Path, default=[])
    options = vars(parser.parse_args())
    rivals, times, whole, stored = map(options.pop, ("rivals", "times", "whole", "stored"))
    base = RunSpec(**options | {"set": parse_assignments(options["set"])})
    results = [ladder := measure(base, "ladder", "ladder", {})]
    results += [measure(base, name, name, {}) for name in whole]
    results += [rival_result(base, r, k, ladder["seconds"]) for k in times for r in rivals]
    show(results + [json.loads(file.read_text()) for file in stored], base.out)


if __name__ == "__main__":
    main()
