"""RobustBench's `benchmark`, with robeval's attacks and verdict behind it."""

import json
from pathlib import Path
from typing import Any

import torch
from torch import nn

from robeval.data import cifar10
from robeval.data.references import DataReference
from robeval.errors import InputError, look_up
from robeval.files import write_whole
from robeval.gradients.defended_model import Attackable
from robeval.reports import terminal
from robeval.reports.robustbench import Credits, model_info
from robeval.threat import THREATS
from robeval.workflows.evaluate import evaluate


def benchmark(
    model: nn.Module,
    n_examples: int = 10000,
    dataset: Any = "cifar10",
    threat_model: Any = "Linf",
    to_disk: bool = False,
    model_name: str | None = None,
    data_dir: str = "./data",
    corruptions_data_dir: str | None = None,
    device: str | torch.device | None = None,
    batch_size: int = 32,
    eps: float | None = None,
    log_path: str | Path | None = None,
    preprocessing: str | None = None,
    aa_state_path: str | Path | None = None,
    **options: Any,
) -> tuple[float, float]:
    """Clean and robust accuracy. `options` are those of `evaluate`, such as `attacks`.

    `dataset` may also be any data reference, and `aa_state_path` is the run folder. Batches follow
    the plan, so `batch_size` is not used; nor is `corruptions_data_dir`.
    """
    name, norm = (getattr(choice, "value", choice) for choice in (dataset, threat_model))
    kind = look_up("threat model", norm.lower(), THREATS)
    if eps is None:
        raise InputError("eps is missing. Give the radius, such as 8 / 255.")
    if to_disk and not model_name:
        raise InputError("to_disk needs a model_name.")
    if preprocessing not in (None, "Res256Crop224"):
        raise InputError("Only the preprocessing Res256Crop224 is known. Pass images as tensors.")
    if isinstance(model, Attackable) and model.classifier is not None:
        # Taken apart, so that the ladder sees the stages.
        model, options = model.classifier, {"defense": model.defense} | options
    data, threat = _data(name, Path(data_dir)), kind(eps)
    report = evaluate(
        model, data, threat=threat, n=n_examples, device=device, out=aa_state_path, **options
    )
    if log_path:
        with Path(log_path).open("a", encoding="utf-8") as log:
            terminal.show(report, terminal.plain_console(log))
    if to_disk:
        known = name if isinstance(name, str) else None
        info = model_info(report, Credits(name=model_name, dataset=known))
        folder = Path("model_info", Path(info["dataset"]).name, kind.__name__)
        write_whole(folder / f"{model_name}.json", [json.dumps(info, indent=2).encode()])
    return report.clean.accuracy, report.robust.accuracy


def _data(name: Any, folder: Path) -> DataReference:
    if name in ("cifar10", "cifar100"):
        return cifar10.test_arrays(name, folder)
    reference: DataReference = f"imagenet:{folder}" if name == "imagenet" else name
    return reference
