"""`robeval list`."""

from typing import Annotated, get_args

from typer import Argument

from robeval.errors import look_up
from robeval.runs.catalog import Kind, entries, read_toml


def list_catalogs(
    name: Annotated[
        str | None, Argument(help="defenses, attacks, or an entry whose file to print.")
    ] = None,
) -> None:
    """Show the named defenses and attacks."""
    catalogs = {f"{kind}s": entries(kind) for kind in get_args(Kind)}
    files = catalogs["defenses"] | catalogs["attacks"]
    if name in files:
        print(files[name].read_text(encoding="utf-8"), end="")
        return
    if name:
        look_up("catalog or entry", name, {**catalogs, **files})
    width = max(map(len, files))
    for title in [name] if name else catalogs:
        print(f"{title.capitalize()}:")
        for entry, file in catalogs[title].items():
            print(f"  {entry:{width}}  {read_toml(file).get('description', '')}")
