"""The names of work units: a row, such as one attack, on a few images."""

import hashlib
import json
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
    digest = hashlib.sha256(json.dumps(spec, sort_keys=True).encode()).hexdigest()
    return unit_file(f"checks-{digest[:10]}", 0)
