"""Another run's adversarial images, as an attack on this defense."""

import hashlib
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor

from robeval.attacks.attack import AttackState, Null, register_attack
from robeval.attacks.problem import Problem
from robeval.data.dataset import Dataset
from robeval.errors import InputError, explained
from robeval.files import existing_file, user_path
from robeval.gradients.system import System
from robeval.threat import Threat


@register_attack("transfer")
class Transfer(Null):
    source: Path
    """A run folder, or a file like its adversarial.safetensors."""

    def _file(self) -> Path:
        source = user_path(self.source)
        return existing_file(source / "adversarial.safetensors" if source.is_dir() else source)

    def _read(self, key: str, ids: Tensor) -> Tensor:
        remedy = "Give a finished run folder."
        with (
            explained(f"Cannot read '{self.source}'", remedy),
            safe_open(self._file(), "pt") as file,
        ):
            rows = {image_id: row for row, image_id in enumerate(file.get_tensor("ids").tolist())}
            if missing := [image_id for image_id in ids.tolist() if image_id not in rows]:
                raise InputError(
                    f"'{self.source}' lacks image {missing[0]}. Use the -n and --subset of its run."
                )
            return torch.cat([file.get_slice(key)[rows[i] : rows[i] + 1] for i in ids.tolist()])

    def check(self, system: System, threat: Threat, dataset: Dataset, ids: Tensor) -> None:
        same_shape = self._read("images", ids[:1]).shape == system.example.shape
        if not (same_shape and torch.equal(self._read("labels", ids), dataset.labels[ids])):
            raise InputError(f"'{self.source}' holds other images. Use the data of its run.")

    def start(self, problem: Problem) -> AttackState:
        return {"images": self._read("images", problem.ids).to(problem.clean)}

    def identity(self) -> dict[str, Any]:
        with self._file().open("rb") as file:
            return super().identity() | {"sha256": hashlib.file_digest(file, "sha256").hexdigest()}
