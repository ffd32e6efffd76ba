"""`robeval purify`."""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from robeval.cli.options import MODELS, settings, taking


@taking({key: MODELS[key] for key in ("defense", "set", "device")})
def purify(
    images: Annotated[list[Path], Argument(help="Image files, or folders of them.")],
    out: Annotated[Path, Option(metavar="DIR", help="Where the PNGs go.")] = Path("purified"),
    seed: Annotated[int, Option(metavar="S")] = 0,
    **options: Any,
) -> None:
    """Run image files through a defense, and write the results."""
    from robeval.hardware import usable_device
    from robeval.runs.loading import load_defense
    from robeval.workflows.purify import destinations, purify_files

    given = settings(None, options)
    sources, device = destinations(images, out), usable_device(given.get("device"))
    purify_files(
        load_defense(given.get("defense", "pocket"), given.get("set")), sources, seed, device
    )
    print(f"Wrote {len(sources)} purified image{'s' * (len(sources) > 1)} to {out}")
