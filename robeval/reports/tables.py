"""Tables for papers and spreadsheets, in which users' names stay text."""

import csv
import io
import re
from collections.abc import Callable, Iterator, Sequence

from robeval.evaluation.certification import CertifiedReport
from robeval.evaluation.report import Report
from robeval.evaluation.statistics import Accuracy
from robeval.reports import wording

Cell = str | int | float
"""A float is shown with one decimal in a paper, and whole in a CSV."""
Table = list[dict[str, Cell]]

_LATEX = {char: f"\\{char}" for char in "&%$#_{}"} | {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "[": "{[}",
    "*": "{*}",
    "∞": r"$_\infty$",
}


def accuracy_cells(title: str, result: Accuracy) -> dict[str, Cell]:
    low, high = result.interval
    return {
        f"{title} (%)": 100 * result.accuracy,
        f"{title} low": 100 * low,
        f"{title} high": 100 * high,
    }


def report_rows(report: Report | CertifiedReport) -> Iterator[dict[str, Cell]]:
    spec = report.spec
    models = {
        "Defense": spec["defense"]["name"],
        "Classifier": wording.short(spec["classifier"]["source"]),
    }
    if isinstance(report, CertifiedReport):
        lines = {f"{c.sigma:g}": c.accuracy for c in report.curves} | {"envelope": report.envelope}
        for sigma, shares in lines.items():
            cells = {
                f"r = {r:g}": 100 * share for r, share in zip(report.radii, shares, strict=True)
            }
            yield {**models, "Images": spec["n"], "Sigma": sigma, **cells}
        return
    rows = [(attack.name, attack.robust, attack.seconds) for attack in report.attacks]
    if len(rows) > 1:
        rows.append(("all together", report.robust, sum(seconds for *_, seconds in rows)))
    for name, robust, seconds in rows:
        yield {
            **models,
            "Threat": wording.threat_title(spec["threat"]),
            "Attack": name,
            "Images": robust.n,
            "Clean (%)": 100 * report.clean.accuracy,
            **accuracy_cells("Robust", robust),
            "Seconds an image": seconds / robust.n,
        }


def _grid(
    table: Table, escaped: Callable[[str], str], number: Callable[[float], str]
) -> list[list[str]]:
    def text(cell: Cell) -> str:
        return (
            escaped(cell)
            if isinstance(cell, str)
            else number(cell)
            if isinstance(cell, float)
            else str(cell)
        )

    titles = list({title: None for row in table for title in row})
    rows: list[Sequence[Cell]] = [
        titles,
        *([row.get(title, "") for title in titles] for row in table),
    ]
    return [[text(cell) for cell in row] for row in rows]


def _rounded(number: float) -> str:
    return f"{number:.1f}" if number >= 1 or not number else f"{number:.2g}"


def as_text(table: Table) -> list[list[str]]:
    return _grid(table, str, _rounded)


def as_csv(table: Table) -> str:
    """A spreadsheet takes text that starts like a formula for one, unless a quote comes first."""
    file = io.StringIO()
    rows = _grid(table, lambda text: re.sub(r"^(?=\s*[=+\-@]|[\t\r])", "'", text), "{:.6g}".format)
    csv.writer(file, lineterminator="\n").writerows(rows)
    return file.getvalue()


def as_markdown(table: Table) -> str:
    def escaped(text: str) -> str:
        return re.sub(r"[\\`*_\[\]<>|&~$]", r"\\\g<0>", " ".join(text.split()))

    titles, *rows = _grid(table, escaped, _rounded)
    return "".join(f"| {' | '.join(row)} |\n" for row in (titles, ["---"] * len(titles), *rows))


def as_latex(table: Table) -> str:
    """For the booktabs package."""
    grid = _grid(
        table, lambda text: " ".join(text.split()).translate(str.maketrans(_LATEX)), _rounded
    )
    titles, *rows = (" & ".join(row) + r" \\" for row in grid)
    texts = [isinstance(cell, str) for cell in table[0].values()] + [False] * len(grid[0])
    columns = "".join("l" if is_text else "r" for is_text in texts[: len(grid[0])])
    lines = [rf"\begin{{tabular}}{{{columns}}}", r"\toprule", titles, r"\midrule", *rows]
    return "\n".join([*lines, r"\bottomrule", r"\end{tabular}", ""])


FORMS = {"markdown": as_markdown, "latex": as_latex, "csv": as_csv}
