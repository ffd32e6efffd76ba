"""The paths and text files that users give."""

import os
from pathlib import Path

from robeval.errors import InputError
from robeval.limits import within_size


def user_path(name: str | Path) -> Path:
    """As in a shell, a `~name` that is no user stays as it is. `Path.expanduser` would raise."""
    return Path(os.path.expanduser(name))  # noqa: PTH111


def existing_file(name: str | Path) -> Path:
    if not (path := user_path(name)).is_file():
        raise InputError(f"There is no file '{name}'. Check the path; it starts from {Path.cwd()}.")
    return path


def read_text(path: Path, kind: str) -> str:
    """UTF-8, or what a byte order mark says. `kind` names the limit on its size."""
    import webencodings

    text: str = webencodings.decode(within_size(path, kind).read_bytes(), "utf-8", "strict")[0]
    return text.replace("\r\n", "\n").replace("\r", "\n")
