"""`robeval purify`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from robeval.cli.options import Assignments, Device


def purify(
    images: Annotated[list[Path], Argument(help="Image files, or folders of them.")],
    out: Annotated[Path, Option(metavar="DIR", help="Where the PNGs go.")] = Path("purified"),
    defense: Annotated[str, Option(metavar="NAME|FILE")] = "pocket",
    assignments: Assignments = None,
    seed: Annotated[int, Option(metavar="S")] = 0,
    device: Device = None,
) -> None:
    """Run image files through a defense, and write the results."""
    from robeval.hardware import usable_device
    from robeval.runs.catalog import parse_assignments
    from robeval.runs.loading import load_defense
    from robeval.runs.purify import destinations, purify_files

    sources, target = destinations(images, out), usable_device(device)
    purify_files(load_defense(defense, parse_assignments(assignments or [])), sources, seed, target)
    print(f"Wrote {len(sources)} purified image{'s' * (len(sources) > 1)} to {out}")
