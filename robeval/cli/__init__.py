"""The `robeval` command. Commands import their work when run, so that `--help` is quick."""

import atexit
import gc
import os
import sys
from collections.abc import Sequence
from typing import Annotated

import typer

from robeval import __version__
from robeval.cli import (
    certify,
    compare,
    export,
    inspect,
    leaderboard,
    listing,
    purify,
    report,
    run,
    sweep,
    verify,
)
from robeval.errors import InputError

app = typer.Typer(
    help="Measure how robust an image classifier behind a purification defense is.",
    add_completion=False,
    no_args_is_help=True,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
)
for command in (
    run.run,
    certify.certify,
    sweep.sweep,
    inspect.inspect,
    purify.purify,
    report.report,
    verify.verify,
    compare.compare,
    export.export,
    leaderboard.leaderboard,
):
    app.command()(command)
app.command("list")(listing.list_catalogs)


def _show_version(asked: bool) -> None:
    if asked:
        print(f"robeval {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Print the version.")
    ] = False,
) -> None:
    pass


def main(arguments: Sequence[str] | None = None) -> None:
    # A failed download is reported in one line, not in the hub's log of retries.
    os.environ.setdefault("HF_HUB_VERBOSITY", "error")
    os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", str(not sys.stderr.isatty()))
    # torch reads this at its first allocation. Huge pages spare a CPU run most of its page faults.
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
    # Python would spend over half a second searching torch's objects for cycles as it exits.
    atexit.register(gc.freeze)
    try:
        app(arguments, prog_name="robeval")
    except InputError as error:
        print(f"Error: {' '.join(str(error).splitlines())}", file=sys.stderr)
        sys.exit(2)
