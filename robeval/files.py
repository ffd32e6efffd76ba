"""Users' paths, reading their text files, and writing files whole."""

import os
import uuid
from collections.abc import Iterable
from contextlib import AbstractContextManager
from glob import escape
from pathlib import Path

from robeval.errors import InputError, explained
from robeval.limits import within_size

PARTIAL = ".partial"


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


def write_whole(path: Path, pieces: Iterable[bytes]) -> None:
    """All or nothing, for one writer at a time."""
    with writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        remove_partials(path)
        partial = path.with_name(f"{path.name}.{uuid.uuid4().hex}{PARTIAL}")
        try:
            with partial.open("wb") as file:
                file.writelines(pieces)
                file.flush()
                os.fsync(file.fileno())
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)


def remove_partials(path: Path) -> None:
    for stale in path.parent.glob(f"{escape(path.name)}.*{PARTIAL}"):
        stale.unlink(missing_ok=True)


def writing(path: Path) -> AbstractContextManager[None]:
    return explained(f"Cannot write '{path}'", "Check the disk, then repeat the command.")
