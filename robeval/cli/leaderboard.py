"""`robeval leaderboard`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option


def leaderboard(
    sources: Annotated[
        list[Path],
        Argument(
            metavar="DIR...", help="Run folders, RobustBench JSON files, or folders of either."
        ),
    ],
    out: Annotated[Path, Option(metavar="SITE", help="The site's folder.")] = Path("leaderboard"),
    title: Annotated[str, Option(metavar="TEXT")] = "Robustness leaderboard",
    pages: Annotated[bool, Option(help="Add each run's page, which holds six images.")] = True,
) -> None:
    """Build a static site that ranks comparable runs."""
    from robeval.reports.leaderboard import write_leaderboard

    count = write_leaderboard(sources, out, title, pages)
    print(f"Wrote {count} {'entry' if count == 1 else 'entries'} to {out / 'index.html'}")
