"""Reading users' text files."""

from pathlib import Path

import webencodings

from robeval.limits import within_size


def read_text(path: Path, kind: str) -> str:
    """UTF-8, or what a byte order mark says. `kind` names the limit on its size."""
    text: str = webencodings.decode(within_size(path, kind).read_bytes(), "utf-8", "strict")[0]
    return text.replace("\r\n", "\n").replace("\r", "\n")
