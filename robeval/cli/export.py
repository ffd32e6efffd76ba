"""`robeval export`."""

import json
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from robeval.cli.options import option, settings, taking
from robeval.errors import InputError, look_up

SUFFIXES = {".json": "robustbench", ".tex": "latex", ".md": "markdown", ".csv": "csv"}
CREDITS = {
    **{
        field: option(str, "TEXT", "For robustbench.")
        for field in ("name", "authors", "link", "venue", "architecture", "dataset")
    },
    "additional_data": option(bool, None, "For robustbench.", "--additional-data"),
}


@taking(CREDITS)
def export(
    folders: Annotated[list[Path], Argument(metavar="DIR...", help="Finished runs.")],
    form: Annotated[
        str | None,
        Option(
            "--format",
            metavar="F",
            help="robustbench, latex, markdown or csv. Default: by --out, else markdown.",
        ),
    ] = None,
    out: Annotated[Path | None, Option(metavar="FILE", help="Default: print it.")] = None,
    **options: Any,
) -> None:
    """Write runs as a table, or one as RobustBench's model_info JSON."""
    from robeval.evaluation.report import Report
    from robeval.reports import robustbench, tables
    from robeval.reports.files import write_new
    from robeval.runs.opening import OpenedRun
    from robeval.runs.store import Store

    form = form or SUFFIXES.get(out.suffix.lower() if out else "", "markdown")
    writer = look_up("format", form, {**tables.FORMS, "robustbench": None})
    reports = [OpenedRun(Store(folder)).report for folder in folders]
    for folder, report in zip(folders, reports, strict=True):
        if not report.finished:
            raise InputError(f"'{folder}' is unfinished. Repeat its command first.")
    if writer:
        text = writer([row for report in reports for row in tables.report_rows(report)])
    elif len(reports) == 1 and isinstance(reports[0], Report):
        info = robustbench.model_info(reports[0], robustbench.Credits(**settings(None, options)))
        text = json.dumps(info, indent=2) + "\n"
    else:
        raise InputError("A RobustBench file describes one attacked model. Give one run folder.")
    if out:
        write_new(out, text)
    else:
        print(text, end="")
