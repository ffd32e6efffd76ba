"""The catalogs of named defenses and attacks, and TOML files of the same form."""

import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal

from robeval.errors import InputError, explained, look_up
from robeval.files import existing_file, read_text

Kind = Literal["defense", "attack"]
Table = dict[str, Any]

NOTES = ("description", "paper", "departures")
"""Keys for readers; they change nothing."""


def entries(kind: Kind) -> dict[str, Path]:
    package = Path(__file__).parents[1]
    # A wheel has the catalogs inside the package; a checkout has them beside it.
    root = package / "catalogs" if (package / "catalogs").is_dir() else package.parent
    return dict(sorted((file.stem, file) for file in (root / f"{kind}s").glob("*.toml")))


def read_toml(file: str | Path) -> Table:
    path = existing_file(file)
    with explained(f"Cannot read '{file}'", "Save it as TOML in UTF-8."):
        table = tomllib.loads(text := read_text(path, "settings"))
    # It would be valid, and mean no defense or the default run.
    if not text.strip():
        raise InputError(f"'{file}' is empty. Check that it was saved.")
    return table


def read_entry(kind: Kind, name: str | Path) -> tuple[str, Table]:
    """The name and the settings of a catalog entry or a user's file."""
    path = Path(name)
    if not path.suffix and len(path.parts) <= 1:
        path = look_up(kind, str(name), entries(kind))
    return path.stem, {key: value for key, value in read_toml(path).items() if key not in NOTES}


def papers(defense: str, attacks: list[str]) -> list[str]:
    """Those of the names that are in the catalogs."""
    files = [entries("defense").get(defense), *map(entries("attack").get, attacks)]
    titles = (read_toml(file).get("paper", "") for file in files if file)
    return list(dict.fromkeys(title for text in titles for title in text.split("; ") if title))


def parse_assignments(assignments: list[str]) -> Table:
    overrides = {}
    for assignment in assignments:
        key, equals, text = (part.strip() for part in assignment.partition("="))
        if not (key and equals):
            raise InputError(f"Cannot read --set {assignment}. Write it like diffusion.t=50.")
        overrides[key] = parse_value(text)
    return overrides


def parse_value(text: str) -> Any:
    """A value that is not TOML is text."""
    try:
        return tomllib.loads(f"value = {text}")["value"]
    except tomllib.TOMLDecodeError:
        return text


def flattened(table: Mapping[str, Any], prefix: str = "") -> Table:
    """Nested tables as dotted keys."""
    if not isinstance(table, Mapping):
        raise InputError(f"{table!r} is not a table. Write its settings under a [heading].")
    flat: Table = {}
    for key, value in table.items():
        if isinstance(value, Mapping):
            flat |= flattened(value, f"{prefix}{key}.")
        else:
            flat[f"{prefix}{key}"] = value
    return flat
