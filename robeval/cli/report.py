"""`robeval report`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option


def report(
    folder: Annotated[Path, Argument(metavar="DIR", help="A run folder, finished or not.")],
    html: Annotated[Path | None, Option(metavar="FILE", help="Also write the page here.")] = None,
) -> None:
    """Show a run again."""
    from robeval.reports import terminal, wording
    from robeval.reports.files import write_new
    from robeval.reports.html import page
    from robeval.runs.opening import OpenedRun
    from robeval.runs.results import NothingYet
    from robeval.runs.store import Store

    store, console = Store(folder), terminal.plain_console()
    manifest = store.manifest()
    terminal.print_lines(
        console, terminal.labelled(wording.setup(manifest.spec, manifest.plan.record()))
    )
    try:
        terminal.show((run := OpenedRun(store)).report, console)
    except NothingYet as unfinished:
        print(unfinished)
        return
    if html:
        write_new(html, page(run.report, run.examples))
