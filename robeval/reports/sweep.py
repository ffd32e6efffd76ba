"""A sweep's table and plots."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from robeval.errors import InputError
from robeval.evaluation.report import Report, seconds_an_image
from robeval.reports import plots, tables
from robeval.runs.opening import open_results
from robeval.runs.store import Store
from robeval.runs.summary import summarise

Labels = Mapping[str, tables.Cell]
_LAST_COLUMN = "Attack s"


class _Measured(NamedTuple):
    labels: Labels
    report: Report
    seconds: float
    """For one draw of one image through the defense and the classifier."""


def check_sweep_folder(folder: Path) -> None:
    """A sweep replaces its own files, which its table's last column shows, and nobody else's."""
    table = folder / "sweep.csv"
    if not (table.is_file() and _LAST_COLUMN.encode() in table.read_bytes().partition(b"\n")[0]):
        for file in filter(Path.exists, (table.with_suffix(s) for s in (".csv", ".md", ".png"))):
            raise InputError(f"'{file}' is not from a sweep. Move it, or choose another --out.")


def write_sweep(runs: Sequence[tuple[Labels, Path]], folder: Path) -> tables.Table:
    measured = [_measured(labels, run) for labels, run in runs]
    table: tables.Table = [
        {
            **{
                key: label if isinstance(label, int) else str(label)
                for key, label in labels.items()
            },
            **tables.accuracy_cells("Clean", report.clean),
            **tables.accuracy_cells("Robust", report.robust),
            "Defense s": seconds,
            _LAST_COLUMN: seconds_an_image(report.attacks, report.robust.n),
        }
        for labels, report, seconds in measured
    ]
    store = Store(folder)
    with store.claimed("sweep"):
        store.write_text("sweep.csv", tables.as_csv(table))
        store.write_text("sweep.md", tables.as_markdown(table))
        store.write("sweep.png", [_plotted(measured)])
    return table


def _measured(labels: Labels, run: Path) -> _Measured:
    report = summarise(results := open_results(run))
    draws = report.clean.n * (report.spec["draws"] + report.spec["selection_draws"])
    return _Measured(labels, report, results.clean.cost("verdict_cost").seconds / draws)


def _plotted(measured: list[_Measured]) -> bytes:
    """The first key runs along the axis, and each combination of the others is a line."""
    axis, *others = measured[0].labels
    numeric = not any(isinstance(point.labels[axis], str) for point in measured)
    lines = defaultdict(list)
    for point in sorted(measured, key=lambda p: p.labels[axis]) if numeric else measured:
        lines[", ".join(f"{key}={point.labels[key]!s:.28}" for key in others)].append(point)
    with plots.figure(3) as drawing:
        clean, robust, seconds = drawing.axes
        for k, (name, line) in enumerate(lines.items()):
            x = [p.labels[axis] if numeric else str(p.labels[axis]) for p in line]
            style = {"marker": plots.MARKERS[k % len(plots.MARKERS)], "ls": "-" if numeric else ""}
            plots.plot_accuracies(clean, x, [p.report.clean for p in line], label=name, **style)
            plots.plot_accuracies(robust, x, [p.report.robust for p in line], **style)
            seconds.plot(x, [p.seconds for p in line], **style)
        titles = "Clean accuracy (%)", "Robust accuracy (%)", "Defense seconds an image"
        for axes, title in zip(drawing.axes, titles, strict=True):
            axes.set(xlabel=axis, ylabel=title)
            axes.tick_params("x", labelrotation=0 if numeric else 20)
        seconds.set_ylim(bottom=0)
        if others:
            plots.legend(drawing)
        return plots.rendered(drawing, "png")
