"""The files that a finished run leaves for its readers."""

import json
import math
from collections.abc import Iterator
from datetime import timedelta
from pathlib import Path

import torch

from robeval.errors import InputError
from robeval.evaluation.certification import CertifiedCurve, CertifiedReport
from robeval.files import user_path, write_whole
from robeval.reports import html, plots
from robeval.runs.opening import OpenedRun
from robeval.runs.results import Results
from robeval.runs.rows import CLEAN
from robeval.runs.store import Store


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


def adversarial_file(results: Results) -> Iterator[bytes]:
    """Streamed, which the safetensors library cannot do, so that no run is too large for it."""
    count, shape = len(results.ids), results.images(CLEAN, results.indices[0]).shape[1:]
    layout = {"ids": ("I64", 8, []), "labels": ("I64", 8, []), "images": ("F32", 4, shape)}
    header, end = {}, 0
    for key, (dtype, width, row) in layout.items():
        start, end = end, end + width * count * math.prod(row)
        header[key] = {"dtype": dtype, "shape": [count, *row], "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    yield len(text).to_bytes(8, "little") + text
    yield torch.tensor(results.ids).numpy().tobytes() + results.labels.numpy().tobytes()
    for images in results.chosen_images():
        yield images.numpy().tobytes()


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
    write_whole(file, [text.encode()])
