"""The names of work units: a row, such as one attack, on a few images."""

from collections.abc import Mapping
from typing import Any

CLEAN, CLEAN_LARGE = "clean", "clean-large"


def unit_file(row: str, index: int) -> str:
    return f"units/{row}/{index:06}.safetensors"


def attack_row(position: int, extra: str | None = None) -> str:
    """By position: an attack's name is the user's text, and may be no good as a folder's."""
    return f"{extra or 'attack'}-{position + 1}"


def sigma_row(position: int) -> str:
    return f"sigma-{position + 1}"


def checks_file(spec: Mapping[str, Any]) -> str:
    """The dear diagnostics depend on all that came before, so a run that grows repeats them."""
    depth = "thorough" if spec["thorough"] else "checks"
    return unit_file(f"{depth}-{spec['n']}-images-{len(spec['attacks'])}-attacks", 0)
