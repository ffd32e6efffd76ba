"""The run folder: run.json, one atomic file for each work unit, and what is derived from them."""

import json
import math
import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from pydantic import BaseModel
from safetensors import safe_open
from safetensors.torch import save
from torch import Tensor

from robeval import __version__
from robeval.errors import InputError, explained
from robeval.evaluation.report import FORMAT
from robeval.hardware import Plan

_PARTIAL = ".partial"
_NEW_FOLDER = "Choose another --out, or delete the folder."


class Manifest(BaseModel):
    """run.json: all that decides a run's results."""

    format: int = FORMAT
    version: str = __version__
    spec: dict[str, Any]
    plan: Plan
    unit_size: int
    ids: list[int]
    files: list[str] | None
    classes: int
    masked: dict[str, str]
    """What is wrong with the gradient of each stage that passes none."""
    response: list[float] | None
    """Logits on a probe image, which show a change in users' code that no hash sees."""

    def units(self, ids: Sequence[int] | None = None) -> list[Sequence[int]]:
        ids = self.ids if ids is None else ids
        return [ids[start : start + self.unit_size] for start in range(0, len(ids), self.unit_size)]


class Store:
    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def begin(self, wanted: Manifest) -> Manifest:
        """Start the run, or return the stored manifest of the same run."""
        path = self.folder / "run.json"
        if not path.exists():
            if self.folder.exists() and (self.folder.is_file() or any(self._contents())):
                raise InputError(f"'{self.folder}' exists and is not a run. Choose another --out.")
            self.write("run.json", wanted.model_dump_json(indent=1).encode())
            return wanted
        with explained(f"Cannot read '{path}'", _NEW_FOLDER):
            stored = json.loads(path.read_bytes())
            if stored["format"] > FORMAT:
                raise InputError(f"'{self.folder}' is from a newer robeval. Upgrade to open it.")
            manifest = Manifest(**stored)
        if difference := next(_differences(manifest.spec, wanted.spec, ""), None):
            raise InputError(f"'{self.folder}' holds another run: {difference}. {_NEW_FOLDER}")
        pairs = zip(manifest.response or [], wanted.response or [], strict=False)
        if not all(math.isclose(a, b, rel_tol=1e-3, abs_tol=1e-3) for a, b in pairs):
            raise InputError(
                f"'{self.folder}' holds a run whose models gave other outputs. {_NEW_FOLDER}"
            )
        return manifest

    def _contents(self) -> Iterator[Path]:
        return (p for p in self.folder.iterdir() if p.name[0] != "." and p.suffix != _PARTIAL)

    def has_unit(self, row: str, index: int) -> bool:
        return (self.folder / _unit_name(row, index)).exists()

    def write_unit(
        self, row: str, index: int, tensors: Mapping[str, Tensor], facts: Mapping[str, Any]
    ) -> None:
        self.write_tensors(_unit_name(row, index), tensors, {"facts": json.dumps(facts)})

    def read_unit(
        self, row: str, index: int, keys: Sequence[str]
    ) -> tuple[list[Tensor], dict[str, Any]]:
        path = self.folder / _unit_name(row, index)
        with (
            explained(f"The work unit '{path}' is damaged", "Delete it and repeat the command."),
            safe_open(path, "pt") as file,
        ):
            return [file.get_tensor(key) for key in keys], json.loads(file.metadata()["facts"])

    def write_tensors(
        self, name: str, tensors: Mapping[str, Tensor], metadata: dict[str, str] | None = None
    ) -> None:
        self.write(name, save({k: v.cpu().contiguous() for k, v in tensors.items()}, metadata))

    def write(self, name: str, content: bytes) -> None:
        path = self.folder / name
        partial = path.with_name(f"{path.name}.{os.getpid()}{_PARTIAL}")
        with explained(f"Cannot write '{path}'", "Check the disk, then repeat the command."):
            path.parent.mkdir(parents=True, exist_ok=True)
            with partial.open("wb") as file:
                file.write(content)
                file.flush()
                os.fsync(file.fileno())
            partial.replace(path)


def _unit_name(row: str, index: int) -> str:
    return f"units/{row}/{index:06}.safetensors"


def _differences(stored: Any, wanted: Any, key: str) -> Iterator[str]:
    if isinstance(stored, list) and isinstance(wanted, list):
        names = [[x["name"] for x in side if isinstance(x, dict)] for side in (stored, wanted)]
        if names[0] != names[1]:
            stored, wanted = names
        elif names[0]:
            stored, wanted = ({x["name"]: x for x in side} for side in (stored, wanted))
    if isinstance(stored, dict) and isinstance(wanted, dict):
        # A source is only where a file lay; the hashes beside it say what it held.
        for name in (name for name in stored | wanted if name != "source"):
            yield from _differences(stored.get(name), wanted.get(name), f"{key}.{name}")
    elif stored != wanted:
        yield f"{key[1:]} was {str(stored)[:60]}, and is now {str(wanted)[:60]}"
