"""Plots, as files or as SVG that takes a page's colours."""

import io
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from robeval.evaluation.certification import CertifiedReport, certified_counts
from robeval.evaluation.report import Report
from robeval.evaluation.statistics import Accuracy

# No series has this colour, so a page can put its own in its place.
INK = "#333334"
# Okabe and Ito's, which colour-blind readers can tell apart, on white or on black.
_SERIES = ["#2f86c9", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#8f8f8f"]
MARKERS = "osD^vP*"


@contextmanager
def figure(panels: int = 1) -> Iterator[Any]:
    """Without pyplot, which would keep the figure and choose a window system."""
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    inked = (
        "text.color",
        "axes.labelcolor",
        "axes.edgecolor",
        "xtick.color",
        "ytick.color",
        "grid.color",
    )
    style = dict.fromkeys(inked, INK) | {
        "text.parse_math": False,
        "svg.fonttype": "none",
        "svg.hashsalt": "robeval",
        "axes.prop_cycle": f"cycler(color={_SERIES})",
        "axes.spines.top": False,
        "axes.spines.right": False,
        "axes.grid": True,
        "grid.alpha": 0.12,
        "legend.frameon": False,
    }
    with rc_context(style):
        drawing = Figure(figsize=(3 + 3.6 * panels, 3.3), layout="constrained")
        drawing.subplots(1, panels)
        yield drawing


def rendered(drawing: Any, form: str) -> bytes:
    file = io.BytesIO()
    nameless = dict.fromkeys(("Creator", "Date", "Format", "Type")) if form == "svg" else None
    drawing.savefig(file, format=form, dpi=160, transparent=form == "svg", metadata=nameless)
    return file.getvalue()


def plot_accuracies(axes: Any, x: Sequence[Any], results: Sequence[Accuracy], **style: Any) -> None:
    middle = np.array([100 * result.accuracy for result in results])
    bounds = 100 * np.array([result.interval for result in results]).T
    axes.errorbar(x, middle, np.abs(bounds - middle), capsize=3, clip_on=False, **style)
    axes.set_ylim(0, 100)


def log_scale(axis: Any) -> None:
    """Plain numbers: the default labels are mathematical text, which is switched off."""
    axis.axes.set(**{f"{axis.axis_name}scale": "log"})
    axis.set_major_formatter("{x:g}")
    axis.set_minor_formatter("")


def legend(drawing: Any) -> None:
    drawing.legend(*drawing.axes[0].get_legend_handles_labels(), loc="outside right upper")


def accuracy_against_cost(report: Report, form: str) -> bytes:
    with figure() as drawing:
        (axes,), timed = drawing.axes, [a for a in report.attacks if a.iterations]
        axes.axhline(100 * report.clean.accuracy, color=INK, ls=":", label="clean")
        seconds = [attack.seconds / report.clean.n for attack in timed]
        for k, (attack, x) in enumerate(zip(timed, seconds, strict=True)):
            style = {"fmt": MARKERS[k % len(MARKERS)], "label": f"\u200b{attack.name[:28]}"}
            plot_accuracies(axes, [x], [attack.robust], **style)
        log_scale(axes.xaxis)
        axes.set_xlim(min(seconds, default=1) / 10, max(seconds, default=1) * 10)
        axes.set(xlabel="Attack seconds an image", ylabel="Accuracy (%)", ylim=(0, 100))
        legend(drawing)
        return rendered(drawing, form)


def certified_curves(report: CertifiedReport, form: str) -> bytes:
    radii = np.linspace(0, 1.05 * max(c.largest_radius for c in report.curves) or 1, 400).tolist()
    lines = [
        100 * np.array(certified_counts(c.images, radii)) / len(c.images) for c in report.curves
    ]
    with figure() as drawing:
        (axes,) = drawing.axes
        axes.plot(radii, np.max(lines, axis=0), color=INK, lw=5, alpha=0.2, label="envelope")
        for curve, line in zip(report.curves, lines, strict=True):
            axes.plot(radii, line, label=f"sigma {curve.sigma:g}")
        axes.set(
            xlabel="L2 radius", ylabel="Certified accuracy (%)", xlim=(0, radii[-1]), ylim=(0, 100)
        )
        legend(drawing)
        return rendered(drawing, form)
