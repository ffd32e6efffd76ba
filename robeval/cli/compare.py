"""`robeval compare`."""

from pathlib import Path
from typing import Annotated

from typer import Argument


def compare(
    first: Annotated[Path, Argument(metavar="A", help="A run folder.")],
    second: Annotated[Path, Argument(metavar="B", help="Another, on the same images.")],
) -> None:
    """Give the paired difference between two runs, and what differs in their specs."""
    from robeval.reports import comparison

    print(*comparison.compare(first, second).lines(), sep="\n")
