"""The files that a finished run leaves for its readers."""

from datetime import timedelta
from pathlib import Path

from robeval.errors import InputError
from robeval.evaluation.certification import CertifiedCurve, CertifiedReport
from robeval.files import user_path
from robeval.reports import html, plots
from robeval.runs.opening import OpenedRun
from robeval.runs.store import Store
from robeval.runs.summary import adversarial_file


def publish(store: Store) -> OpenedRun:
    with store.claimed("report"):
        report = (run := OpenedRun(store)).report
        if run.results:
            store.write("adversarial.safetensors", adversarial_file(run.results))
        if isinstance(report, CertifiedReport):
            store.write("certified.png", [plots.certified_curves(report, "png")])
            for curve in report.curves:
                store.write_text(f"sigma-{curve.sigma:g}.tsv", cohens_table(curve))
        store.write_text("report.html", html.page(report, run.examples))
        store.write_text("report.json", report.model_dump_json(indent=1))
    return run


def cohens_table(curve: CertifiedCurve) -> str:
    """`correct` is 0 or 1, and radii keep their digits: rounding one up would overstate it."""
    lines = ["idx\tlabel\tpredict\tradius\tcorrect\ttime"]
    for image in curve.images:
        correct, time = int(image.prediction == image.label), timedelta(seconds=image.seconds)
        lines.append(
            f"{image.id}\t{image.label}\t{image.prediction}\t{image.radius}\t{correct}\t{time}"
        )
    return "\n".join(lines) + "\n"


def write_new(file: Path, text: str) -> None:
    if (file := user_path(file)).exists():
        raise InputError(f"'{file}' already exists. Delete it, or choose another name.")
    Store(file.parent).write_text(file.name, text)
