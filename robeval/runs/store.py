"""The run folder: run.json, one atomic file for each work unit, and what is derived from them."""

import hashlib
import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock, Timeout
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

from robeval.errors import InputError, explained
from robeval.evaluation.report import FORMAT
from robeval.files import PARTIAL, remove_partials, user_path, write_whole, writing
from robeval.runs.manifest import Manifest
from robeval.runs.migration import migrated
from robeval.runs.rows import attack_row, unit_file

SLURM_LOGS = "slurm"
NEW_FOLDER = "Choose another --out, or delete the folder."

Tensors = dict[str, Tensor]
Facts = dict[str, Any]


class Store:
    def __init__(self, folder: str | Path) -> None:
        self.folder = user_path(folder)
        self._sound: set[str] = set()

    def is_run(self) -> bool:
        return (self.folder / "run.json").exists()

    def is_free(self) -> bool:
        if not self.folder.is_dir():
            return not self.folder.exists()
        ours = (
            p.name[0] == "." or p.suffix == PARTIAL or p.name == SLURM_LOGS
            for p in self.folder.iterdir()
        )
        return all(ours)

    def manifest(self) -> Manifest:
        if not self.is_run():
            raise InputError(f"'{self.folder}' is not a run folder: it has no run.json.")
        with explained(f"Cannot read '{self.folder / 'run.json'}'", "Restore it from a copy."):
            stored = json.loads((self.folder / "run.json").read_text(encoding="utf-8-sig"))
            if stored["format"] > FORMAT:
                raise InputError(
                    f"'{self.folder}' has format {stored['format']}, from a newer robeval; "
                    f"this one reads up to {FORMAT}. Upgrade to open it."
                )
            if stored["format"] == 1:
                attacks = enumerate(stored["spec"]["attacks"])
                files = {attack["name"]: unit_file(attack_row(k), 0) for k, attack in attacks}
                stored = migrated(
                    stored, {n: self.read(f, [])[1] for n, f in files.items() if self.has(f)}
                )
            return Manifest(**stored)

    @contextmanager
    def claimed(self, name: str, wait: bool = True) -> Iterator[bool]:
        """Whether this process has `name` to itself. The system frees a dead process's claims."""
        lock = FileLock(self.folder / ".locks" / f"{name.replace('/', '-')}.lock", blocking=wait)
        with writing(self.folder):
            (self.folder / ".locks").mkdir(parents=True, exist_ok=True)
            with suppress(Timeout):
                lock.acquire()
        try:
            yield lock.is_locked
        finally:
            lock.release()

    def has_begun(self, row: str) -> bool:
        """Has anyone saved work of this row, or is anyone at it?"""
        for file in self.folder.glob(f".locks/units-{row}-*.lock"):
            with self.claimed(file.stem, wait=False) as mine:
                if not mine:
                    return True
        # Its extra verdicts' rows end in the same number.
        return any(self.folder.glob(f"units/*-{row.rpartition('-')[2]}/*"))

    def has(self, name: str) -> bool:
        """Is the file there and undamaged?"""
        if name not in self._sound:
            try:
                with safe_open(self.folder / name, "pt") as file:
                    metadata, tensors = file.metadata(), _tensors(file, file.keys())
                json.loads(facts := metadata["facts"])
            except (FileNotFoundError, SafetensorError, KeyError, TypeError, ValueError):
                return False
            # Format 1 wrote no digest.
            if len(metadata) > 1 and metadata.get("sha256") != _digest(tensors, facts):
                return False
            self._sound.add(name)
        return True

    def read(self, name: str, keys: Sequence[str] | None = None) -> tuple[Tensors, Facts]:
        """Those of the keys that the file has; by default all."""
        with safe_open(self.folder / name, "pt") as file:
            wanted = [key for key in file.keys() if keys is None or key in keys]  # noqa: SIM118
            return _tensors(file, wanted), json.loads(file.metadata()["facts"])

    def save(self, name: str, tensors: Mapping[str, Tensor], facts: Mapping[str, Any]) -> None:
        plain = {
            key: tensor.detach().to("cpu", memory_format=torch.contiguous_format, copy=True)
            for key, tensor in tensors.items()
        }
        text = json.dumps(facts)
        self.write(name, [save(plain, {"facts": text, "sha256": _digest(plain, text)})])

    def write_text(self, name: str, text: str) -> None:
        self.write(name, [text.encode()])

    def write(self, name: str, pieces: Iterable[bytes]) -> None:
        """The caller holds the claim on the file."""
        write_whole(self.folder / name, pieces)

    def remove(self, name: str) -> None:
        (self.folder / name).unlink(missing_ok=True)
        remove_partials(self.folder / name)


def _tensors(file: Any, keys: Iterable[str]) -> Tensors:
    return {key: file.get_tensor(key) for key in keys}


def _digest(tensors: Tensors, facts: str) -> str:
    digest = hashlib.sha256(facts.encode())
    for key, tensor in sorted(tensors.items()):
        digest.update(f"{key}{tensor.dtype}{list(tensor.shape)}".encode())
        digest.update(tensor.flatten().view(torch.uint8).numpy().data)
    return digest.hexdigest()
