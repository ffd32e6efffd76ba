"""Limits on input: far above real use, so that a slip of the keyboard is refused at once."""

from pathlib import Path

from robeval.errors import InputError

MOST_STEPS = 10**6
"""Of an attack."""
MOST_REPEATS = 10**4
"""Of a purifier, and of its inner optimisation."""
MOST_DRAWS = 10**4
"""For an attack's step, for selection and for a verdict."""
MOST_CERTIFYING_DRAWS = 10**7
MOST_WORKERS = 1024
MOST_SWEEP_POINTS = 1000
LARGEST_SIDE = 4096
"""Of an image that reaches a network."""
MOST_FILE_PIXELS = 2**26
"""Of an image file, before it is resized."""
MOST_BYTES = {"settings": 2**20, "table": 2**30, "image": 2**28, "arrays": 2**36, "weights": 2**36}


def within_size(path: Path, kind: str, size: int | None = None) -> Path:
    """`size` is that of the contents, if the file is compressed."""
    if (path.stat().st_size if size is None else size) > MOST_BYTES[kind]:
        raise InputError(
            f"'{path}' is past the limit of {MOST_BYTES[kind] / 2**20:g} MiB for {kind} files. "
            "Check that it is the right file."
        )
    return path
